//! Everything rotates at once, while two pods keep making new mTLS connections.

use std::collections::HashSet;

use reqwest::{Certificate, blocking::Client, tls::TlsInfo};

use crate::{
    availability::admit,
    support::{
        assert_has,
        cluster::Cluster,
        kube::MUTATING,
        openssl,
        space::{CERTS, app, gated, running},
        text,
        traffic::without_failure,
        unbase64, until,
    },
};

const VALUES: &str = "
config:
  maxCertLifetime: 20s
  ca: {intermediateLifetime: 50s, servingRootLifetime: 100s, servingCertLifetime: 15s}
";

/// Both ends read their files anew for each connection. They take turns on two ports, so that the
/// client never meets a listener that is about to close.
fn each_connection(command: &str) -> String {
    let files =
        "-cert $g/site.crt -cert_chain $g/site.crt -key $g/site.key -CAfile $g/root.crt -verify_return_error";
    format!(
        "cd {CERTS}; tls() {{ g=$(readlink ..data); openssl \"$@\" {files} 2>&1; }}
        while true; do for port in 8443 8444; do {command}; done; done"
    )
}

const SERVER: &str = "tls s_server -accept $port -naccept 1 -rev -quiet -Verify 2 || true";
const CLIENT: &str = r#"
    out='Connection refused'
    while echo "$out" | grep -q 'Connection refused'; do
        sleep 0.2
        out=$(printf 'hello\nCLOSE\n' | tls s_client -connect $SERVER:$port -brief -ign_eof -verify_hostname server.rotation.svc) || true
    done
    if echo "$out" | grep -q olleh; then echo ok; else echo "FAILED: $out"; fi"#;

#[test]
fn no_handshake_or_admission_fails_while_every_certificate_rotates() {
    let cluster = Cluster::alone(VALUES);
    let space = cluster.space("rotation");
    space.create(&gated(app("early", "early.rotation.svc")));
    let server = space.run(&running(app("server", "server.rotation.svc"), &each_connection(SERVER)));
    let script = format!("SERVER={}; {}", text(&server["status"]["podIP"]), each_connection(CLIENT));
    space.run(&running(app("client", "client.rotation.svc"), &script));

    // The API server keeps its connections, so new ones are made here, with the trust that it has.
    let serving_roots =
        || unbase64(&cluster.get(MUTATING).unwrap()["webhooks"][0]["clientConfig"]["caBundle"]);
    let (url, mut serving_leaves) =
        (format!("https://{}/healthz", cluster.service_address()), HashSet::new());
    let handshake = || {
        let roots = Certificate::from_pem_bundle(serving_roots().as_bytes())?;
        let response =
            Client::builder().no_proxy().tls_certs_only(roots).tls_info(true).build()?.get(&url).send()?;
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
        until("the old root to retire", || !cluster.bundle("rotation").contains(&old_root));
        for pod in ["server", "client"] {
            until("the pod to follow", || space.read(pod, "root.crt") == cluster.bundle("rotation"));
        }
        until("the old serving root to retire", || !serving_roots().contains(&old_serving_root));
        let connections = || space.logs("client", "app").matches("ok\n").count();
        let so_far = connections();
        until("connections after the rotation", || connections() > so_far + 10);
    };
    without_failure(|| admit(&cluster, &space), || without_failure(handshake, rotate));

    let log = space.logs("client", "app");
    assert!(log.lines().all(|line| line == "ok"), "{}", log.replace("ok\n", ""));
    assert!(serving_leaves.len() > cluster.replicas().len(), "no serving certificate was replaced");
    assert!(cluster.replicas().iter().all(|pod| pod["status"]["containerStatuses"][0]["restartCount"] == 0));

    // Its token and its fingerprint are of the retired root.
    space.release("early");
    space.await_started("early");
    assert_eq!(openssl::sans(&space.first_chain("early")), "DNS:early.rotation.svc");
}
