//! Only a pod's newest certificate is a credential.

use serde_json::json;

use crate::{
    local_pod::LocalPod,
    support::{
        assert_has,
        authority::chain,
        kube::{assert_refused, pod},
        openssl::{self, P256, Pair},
        process::{Daemon, gatehouse},
        site::Site,
        until,
    },
};

const SUPERSEDED: &str = "only the pod's newest certificate is a credential";

/// Certificates are dated in whole seconds.
fn start(chain: &str) -> String {
    openssl::filter(&["x509", "-noout", "-startdate"], chain)
}

#[test]
fn a_copied_key_stops_working_at_the_next_renewal() {
    let (site, operator) = Site::start("");
    let (ca, web) = (site.ca(), LocalPod::create(&site, &pod("web", "web.shop.svc")));
    web.sync_volume();
    let agent = web.renewer();
    agent.await_log(&["will renew"]);
    let copy = web.credentials();
    let mut renew = Daemon::start(site.aimed(gatehouse()).args(["renew", "web", "-n", "shop"]));
    until("the renewal", || {
        web.sync_volume();
        !renew.is_running()
    });
    assert_has(renew.log(), &["Pod shop/web was issued"]);
    let newest = web.await_certificate(&copy.pem);

    let request = openssl::request("/", &[P256]);
    let rekey = |held: &Pair| ca.post("/rekey", Some(held), &json!({"csr": request.pem}));
    assert_refused(ca.renew(&copy), 401, &[SUPERSEDED]);
    assert_refused(rekey(&copy), 401, &[SUPERSEDED]);
    site.await_event(
        "shop",
        "SupersededCertificate",
        &["was presented from 127.", "key may have been copied"],
    );
    assert_eq!(operator.metric("gatehouse_superseded_certificates_total"), 2);
    assert_has(site.gatehouse(&["list", "-n", "shop"]).unwrap(), &["Valid"]);

    // The agent sees on the record that a thief has renewed first, and locks them out in turn.
    let mut stolen = web.credentials();
    until("a later certificate", || {
        stolen = Pair { pem: chain(&rekey(&stolen).unwrap()), key: request.key.clone() };
        start(&stolen.pem) != start(&newest)
    });
    web.sync_volume();
    web.await_certificate(&newest);
    assert_eq!(operator.metric("gatehouse_superseded_certificates_total"), 3);
    assert_refused(ca.renew(&stolen), 401, &[SUPERSEDED]);
}

/// autocert's renewer calls `/renew`, and has no other credential.
#[test]
fn a_lost_answer_or_an_unwritten_record_locks_no_renewer_out() {
    let (site, _operator) = Site::start("");
    let (ca, web) = (site.ca(), LocalPod::create(&site, &pod("web", "web.shop.svc")));
    let renew = |held: &Pair| Pair { key: held.key.clone(), pem: chain(&ca.renew(held).unwrap()) };
    let first = ca.sign(&site.token_of(&web.object)).unwrap();
    let (lost, _, second) = (renew(&first), renew(&first), renew(&first));
    let third = renew(&second);
    for old in [&first, &lost] {
        assert_refused(ca.renew(old), 401, &[SUPERSEDED]);
    }

    let rules = site.revoke("patch", "pods/status");
    let mut unrecorded = renew(&third);
    until("a later certificate", || {
        unrecorded = renew(&third);
        start(&unrecorded.pem) != start(&third.pem)
    });
    let unrecorded = renew(&unrecorded);
    site.set_rules(&rules);
    renew(&unrecorded);
}
