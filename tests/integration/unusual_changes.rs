//! Changes to the CA that are called off, come at a bad moment, or follow a fault. `src/simulation` has far more
//! of them. These check that the operator gathers the right facts, and writes what was decided.

use jiff::Timestamp;
use serde_json::{Value, json};

use crate::{
    ca::tls_secret,
    issuer_changes::{supply_new_root, upgrade},
    local_pod::LocalPod,
    registration::{pod_of, roll_to},
    service_secrets::{entry, service},
    support::{
        assert_has, base64, eventually, has,
        kube::{WORKLOAD_CA, annotated, at, pod},
        openssl::{self, CA, P256},
        site::Site,
        step_ca::StepCa,
        unbase64, until,
    },
};

const SUPPLIED: &str = "config: {ca: {secretName: own}}";
const ISSUER_EXPIRY: &str = r#"gatehouse_ca_expiry_timestamp_seconds{certificate="workload_issuer"}"#;

fn stored(site: &Site, entry: &str) -> Value {
    site.get(WORKLOAD_CA).unwrap()["data"][entry].take()
}

fn status(site: &Site) -> String {
    site.gatehouse(&["status"]).unwrap_or_else(|report| report)
}

#[track_caller]
fn hours_until(site: &Site, field: &str) -> i64 {
    until(field, || stored(site, field).is_string());
    unbase64(&stored(site, field)).parse::<Timestamp>().unwrap().duration_since(Timestamp::now()).as_hours()
}

#[test]
fn lowering_a_lifetime_does_not_shorten_the_wait_for_what_was_issued() {
    let values = |pods, secrets| {
        format!("config: {{maxCertLifetime: {pods}, serviceSecrets: {{maxCertLifetime: {secrets}}}}}")
    };
    let (site, operator) = Site::start(&values("100h30m", "200h30m"));
    let operator = upgrade(&site, operator, &values("1h", "200h30m"));
    site.gatehouse(&["ca", "rotate"]).unwrap();
    assert_eq!(hours_until(&site, "switch-at"), 100);
    assert_has(status(&site), &["a long-lived certificate that was issued earlier"]);

    // An app may still hold the certificate that the Secret had before.
    site.create(&at("shop", "services"), &service("web", "web-tls")).unwrap();
    let long = entry(&site, "web-tls", "tls.crt");
    let _operator = upgrade(&site, operator, &values("1h", "1h"));
    until("a shorter certificate", || entry(&site, "web-tls", "tls.crt") != long);
    site.end_wait("switch-at");
    assert_eq!(hours_until(&site, "retire-at"), 201);
}

#[test]
fn a_pod_that_the_admin_cuts_off_is_untrusted_everywhere() {
    let (site, operator) = Site::start("");
    let once = annotated(pod("once", "once.shop.svc"), &[("autocert.step.sm/bootstrapper-only", "true")]);
    LocalPod::create(&site, &once).bootstrap().unwrap();
    let count = |state| operator.metric(&format!(r#"gatehouse_pod_certificates{{state="{state}"}}"#));
    until("the metric", || count("valid") == 1);
    assert_has(status(&site), &["ok       pods' certificates"]);

    site.gatehouse(&["ca", "rotate"]).unwrap();
    site.end_wait("switch-at");
    assert_has(status(&site), &["the new root began to sign early", "restart such apps"]);
    site.end_wait("retire-at");
    site.await_event("shop", "CertificateUntrusted", &["peers no longer trust", "status shop/once"]);
    until("the metric", || (count("valid"), count("untrusted")) == (0, 1));
    eventually("the list", || has(site.gatehouse(&["list", "-n", "shop"])?, &["Untrusted"]));
    assert_has(
        site.gatehouse(&["status"]).unwrap_err(),
        &["FAILED   pods' certificates", "shop/once (Untrusted)"],
    );
    let described = site.kubectl(&["-n", "gatehouse", "describe", "deployment", "gatehouse"]).unwrap();
    assert_has(described, &["CARotation", "the old root has retired"]);
}

#[test]
fn an_abandoned_issuer_does_not_take_over_and_an_older_leader_does_not_undo_a_change() {
    let site = Site::install("");
    let roll_out = |name, revision, values| {
        site.upgrade(values);
        roll_to(&site, name, revision);
        site.replica(&[&format!("--pod-name={}", pod_of(name))])
    };
    let built_in = roll_out("built-in", "1", "");
    let root = site.bundle("shop");
    built_in.stop();
    supply_new_root(&site);
    let supplied = roll_out("supplied", "2", SUPPLIED);
    hours_until(&site, "switch-at");

    // The old replica stays the leader, and still has its signer on offer.
    let imported = roll_out("imported", "3", "config: {ca: {imported: true}}");
    site.await_event("gatehouse", "CARotation", &["your own CA from Secret `own` is called off"]);
    until("the built-in root alone", || site.bundle("shop") == root);
    site.await_renewals(3);
    assert!(supplied.leads() && stored(&site, "next-signer.json").is_null());

    // A rollback makes it current again, with no restart.
    imported.stop();
    site.upgrade(SUPPLIED);
    roll_to(&site, "supplied", "4");
    hours_until(&site, "switch-at");
}

#[test]
fn a_step_ca_that_is_down_at_the_switch_does_not_take_over_until_it_is_back() {
    let (site, operator) = Site::start("");
    let (root, step_ca) = (site.bundle("shop"), StepCa::init(&site.plane.address, 9443));
    step_ca.store_password(&site);
    let process = step_ca.start();
    let operator = upgrade(&site, operator, &step_ca.values(json!({})));
    hours_until(&site, "switch-at");
    drop(process);
    eventually("the fault", || has(status(&site), &["FAILED   CA source", "is not available"]));
    site.patch(WORKLOAD_CA, &json!({"data": {"switch-at": base64("2020-01-01T00:00:00Z")}})).unwrap();
    until("the metric", || operator.metric(r#"gatehouse_rotation_holdups{cause="next_issuer"}"#) == 1);
    assert_has(status(&site), &["it waits for step-ca at"]);
    let web = LocalPod::create(&site, &pod("web", "web.shop.svc"));
    web.bootstrap().unwrap();
    openssl::verify(&web.certs.read("site.crt"), &root).unwrap();
    assert_ne!(operator.metric(ISSUER_EXPIRY), 0);

    let _process = step_ca.start();
    until("the switch", || site.bundle("shop").starts_with(&step_ca.api.roots));
    until("the old issuer's expiry to go", || operator.metric(ISSUER_EXPIRY) == 0);
}

#[test]
fn a_replica_starts_with_the_stored_signer_while_the_users_secret_is_unusable() {
    let site = Site::install(SUPPLIED);
    let [root, other] = ["/CN=Root", "/CN=Other"].map(|name| openssl::certificate(name, None, &[P256, CA]));
    let supply = |key: &str| site.apply(&tls_secret("own", &root.pem, key, &root.pem), &[]).unwrap();
    supply(&root.key);
    site.replica(&[]).stop();
    supply(&other.key);
    let _operator = site.replica(&[]);
    eventually("the fault", || has(status(&site), &["FAILED   CA source", "the key does not belong"]));
    let web = LocalPod::create(&site, &pod("web", "web.shop.svc"));
    web.bootstrap().unwrap();
    openssl::verify(&web.certs.read("site.crt"), &root.pem).unwrap();
    supply(&root.key);
    until("the fault to clear", || !status(&site).contains("CA source"));
}

#[test]
fn every_replica_follows_a_restored_etcd() {
    let (site, leader) = Site::start("");
    let (standby, root) = (site.replica(&[]), site.bundle("shop"));
    site.plane.command("save-etcd");
    site.gatehouse(&["ca", "rotate"]).unwrap();
    site.end_wait("switch-at");
    site.end_wait("retire-at");
    until("the new root alone", || !site.bundle("shop").contains(&root));
    // After the restore, the cluster would take many minutes to get this far again.
    for index in 0..500 {
        let change = json!({"metadata": {"annotations": {"count": index.to_string()}}});
        site.patch(WORKLOAD_CA, &change).unwrap();
    }

    site.plane.command("restore-etcd");
    assert_eq!(unbase64(&stored(&site, "root.crt")), root);
    for replica in [&leader, &standby] {
        let authority = crate::support::authority::Authority {
            url: format!("https://{}", replica.authority),
            roots: root.clone(),
        };
        assert_eq!(eventually("the restored root", || authority.get("/roots"))["crts"], json!([root]));
    }
    site.await_hooks();
    let web = LocalPod::create(&site, &pod("web", "web.shop.svc"));
    web.sync_volume();
    web.bootstrap().unwrap();
    site.enabled_namespace("later");
    assert_eq!(site.bundle("later"), root);
}

#[test]
fn an_import_that_another_overtakes_says_so() {
    let (site, operator) = Site::start("config: {ca: {imported: true}}");
    let (root, request) =
        (openssl::certificate("/CN=Root", None, &[P256, CA]), site.gatehouse(&["ca", "request"]).unwrap());
    let waiting = || site.get(WORKLOAD_CA).unwrap()["metadata"]["annotations"]["gatehouse.dev/import"].take();
    operator.stop();
    let [first, second] = std::thread::scope(|scope| {
        let imports = ["first", "second"].map(|name| {
            let signed = openssl::sign_as_ca(&request, &root, "basicConstraints = critical,CA:TRUE");
            let (file, before, site) = (site.files.write(name, signed + &root.pem), waiting(), &site);
            let import = scope.spawn(move || site.gatehouse(&["ca", "import", &file]));
            until("the import to be written", || waiting() != before);
            import
        });
        let _operator = site.launch(&[]);
        imports.map(|import| import.join().unwrap())
    });
    assert_has(first.unwrap_err(), &["nothing was imported", "another import"]);
    assert_has(second.unwrap(), &["Imported"]);
}
