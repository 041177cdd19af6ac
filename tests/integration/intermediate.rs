//! `gatehouse ca rotate --intermediate`

use serde_json::Value;

use crate::{
    imported_ca::import_under,
    issuer_changes::Peers,
    local_pod::LocalPod,
    service_secrets::{entry, service},
    support::{
        assert_has,
        kube::{WORKLOAD_CA, annotated, assert_refused, at, await_refusal, pod},
        openssl::{self, CA, P256},
        site::Site,
        unbase64, until,
    },
};

pub const ROTATE: [&str; 3] = ["ca", "rotate", "--intermediate"];

/// The last certificate of a chain.
pub fn issuer_of(chain: &str) -> String {
    chain[chain.rfind("-----BEGIN").unwrap()..].into()
}

/// Returns once both peers have a certificate from another intermediate than `old`.
pub fn await_move(peers: &Peers<'_>, old: &str) {
    peers.sync_until("the pods to move", || {
        peers.pods.iter().all(|(pod, _)| issuer_of(&pod.certs.read("site.crt")) != old)
    });
}

#[test]
fn every_certificate_moves_and_the_old_ones_are_no_credentials() {
    let (site, _operator) = Site::start("");
    site.create(&at("shop", "services"), &service("web", "web-tls")).unwrap();
    let (peers, root) = (Peers::start(&site), site.bundle("shop"));
    let once = LocalPod::create(
        &site,
        &annotated(pod("once", "localhost"), &[("autocert.step.sm/bootstrapper-only", "true")]),
    );
    once.bootstrap().unwrap();
    let (old, stored) = (issuer_of(&entry(&site, "web-tls", "tls.crt")), site.get(WORKLOAD_CA).unwrap());
    assert_has(
        site.gatehouse(&[&ROTATE[..], &["--dry-run"]].concat()).unwrap(),
        &["shop/once: it has no renewer"],
    );
    assert_eq!(site.get(WORKLOAD_CA).unwrap(), stored);

    peers.without_failure(|| {
        let output = site.gatehouse(&ROTATE).unwrap();
        assert_has(
            output,
            &["A new intermediate is issued", "Peers still accept whatever the old intermediate signs"],
        );
        await_move(&peers, &old);
    });
    site.await_status(&[
        "3 of 4 pods and Secrets are under the new intermediate",
        "shop/once: it has no renewer",
    ]);
    let data = site.get(WORKLOAD_CA).unwrap()["data"].take();
    assert_eq!(issuer_of(&entry(&site, "web-tls", "tls.crt")), unbase64(&data["intermediate.crt"]));
    assert_eq!((site.bundle("shop"), unbase64(&data["format"])), (root, "1".into()));
    // It is still that pod's newest certificate.
    assert_refused(site.ca().renew(&once.credentials()), 401, &["an intermediate that has been withdrawn"]);

    site.delete(&once.path()).unwrap();
    until("the move to end", || !site.status().contains("new intermediate"));
}

#[test]
fn an_imported_intermediate_is_replaced_by_a_new_request() {
    let site = Site::install("config: {ca: {imported: true}}");
    let _operator = site.replica(&[]);
    let root = openssl::certificate("/CN=Root", None, &[P256, CA]);
    let old = import_under(&site, &root);
    let peers = Peers::start(&site);
    let (copied, request) = (peers.pods[0].0.credentials(), || site.gatehouse(&["ca", "request"]).unwrap());
    let exposed = request();

    assert_has(site.gatehouse(&ROTATE).unwrap(), &["signs until you have the new CSR", "Peers still accept"]);
    let fresh = request();
    assert_ne!(fresh, exposed);
    site.gatehouse(&ROTATE).unwrap();
    assert_eq!(request(), fresh);
    site.await_status(&["has withdrawn it, and it signs until"]);

    peers.without_failure(|| {
        import_under(&site, &root);
        await_move(&peers, &old);
    });
    await_refusal(&["an intermediate that has been withdrawn"], || site.ca().renew(&copied));
    assert_eq!(site.get(WORKLOAD_CA).unwrap()["data"]["former-token-key"], Value::Null);
}
