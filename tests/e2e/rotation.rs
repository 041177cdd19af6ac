//! Everything rotates at once, while two pods keep making new mTLS connections.

use std::collections::HashSet;

use reqwest::tls::TlsInfo;

use crate::{
    availability::admit,
    support::{
        assert_has,
        authority::client,
        cluster::Cluster,
        kube::MUTATING,
        mtls, openssl,
        space::{app, gated},
        traffic::without_failure,
        unbase64, until,
    },
};

const VALUES: &str = "
config:
  maxCertLifetime: 20s
  ca: {intermediateLifetime: 50s, servingRootLifetime: 100s, servingCertLifetime: 15s}
";

#[test]
fn no_handshake_or_admission_fails_while_every_certificate_rotates() {
    let cluster = Cluster::alone(VALUES);
    let space = cluster.space("rotation");
    space.create(&gated(app("early", "early.rotation.svc")));
    let server = mtls::serve(&space, app("server", "server.rotation.svc"));
    mtls::connect(&space, app("client", "client.rotation.svc"), &server);

    // The API server keeps its connections, so new ones are made here, with the trust that it has.
    let serving_roots =
        || unbase64(&cluster.get(MUTATING).unwrap()["webhooks"][0]["clientConfig"]["caBundle"]);
    let (url, mut serving_leaves) = (cluster.service_url(&space, 443) + "/healthz", HashSet::new());
    let handshake = || {
        let response = client(&serving_roots(), None).get(&url).send()?;
        serving_leaves
            .extend(response.extensions().get().and_then(TlsInfo::peer_certificate).map(<[u8]>::to_vec));
        reqwest::Result::Ok(())
    };

    let (old_root, old_serving_root) = (cluster.bundle("rotation"), serving_roots());
    let intermediate = || space.read("server", "site.crt").rsplit("BEGIN").next().unwrap().to_owned();
    let rotate = || {
        let old_intermediate = intermediate();
        until("a new intermediate", || intermediate() != old_intermediate);
        assert_eq!(cluster.bundle("rotation"), old_root);
        assert_has(
            cluster.gatehouse(&["ca", "rotate"]).unwrap(),
            &["Rotation started", "No pod needs a restart"],
        );
        // These pods reload, and their certificates last 20 s.
        for field in ["switch-at", "retire-at"] {
            cluster.shorten_wait(field, 22);
        }
        until("the old root to retire", || !cluster.bundle("rotation").contains(&old_root));
        for pod in ["server", "client"] {
            until("the pod to follow", || space.read(pod, "root.crt") == cluster.bundle("rotation"));
        }
        until("the old serving root to retire", || !serving_roots().contains(&old_serving_root));
        mtls::assert_no_failure(&space, "client");
    };
    without_failure(|| admit(&cluster, &space), || without_failure(handshake, rotate));

    assert!(serving_leaves.len() > cluster.replicas().len(), "no serving certificate was replaced");
    assert!(cluster.replicas().iter().all(|pod| pod["status"]["containerStatuses"][0]["restartCount"] == 0));

    // Its token and its fingerprint are of the retired root.
    space.release("early");
    space.await_started("early");
    assert_eq!(openssl::sans(&space.first_chain("early")), "DNS:early.rotation.svc");
}
