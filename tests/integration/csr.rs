//! Owned CSRs are approved on their merits, signed and delivered; all others are left alone.

use serde_json::{Value, json};

use crate::support::{
    assert_has, base64, eventually, has, items,
    kube::{Kube, at, with},
    openssl::{self, CA, P256, Pair},
    project,
    site::Site,
    text, unbase64, until,
};

const CSRS: &str = "/apis/certificates.k8s.io/v1/certificatesigningrequests";
const TARGET: &str = "quarks.cloudfoundry.org/cert-secret-name";

fn path(name: &str) -> String {
    format!("{CSRS}/{name}")
}

/// A valid request whose certificate goes to the Secret of the same name in `shop`.
pub fn submit(kube: &Kube, name: &str, request: &Pair, change: &Value) -> Value {
    let annotations = json!({TARGET: name, "quarks.cloudfoundry.org/quarks-secret-namespace": "shop", "quarks.cloudfoundry.org/monitored-id": "default"});
    let spec = json!({"signerName": "gatehouse.dev/workload", "usages": ["digital signature", "server auth"], "request": base64(&request.pem)});
    kube.create(
        CSRS,
        &with(json!({"metadata": {"name": name, "annotations": annotations}, "spec": spec}), change),
    )
    .unwrap()
}

pub fn valid_request() -> Pair {
    openssl::request("/CN=db.shop.svc", &[P256])
}

pub fn store_key(site: &Site, name: &str, key: &str) {
    site.create(
        &at("shop", "secrets"),
        &json!({"metadata": {"name": format!("{name}-csr-private-key")}, "stringData": {"private_key": key}}),
    )
    .unwrap();
}

#[track_caller]
fn await_condition(site: &Site, name: &str, type_: &str) -> Value {
    eventually(type_, || {
        let status = site.get(&path(name)).unwrap()["status"].clone();
        items(&status["conditions"])
            .iter()
            .find(|condition| condition["type"] == type_)
            .cloned()
            .ok_or(status)
    })
}

#[track_caller]
fn assert_delivered(site: &Site, name: &str, request: &Pair) {
    site.await_gone(&path(name));
    let data = site.get(&at("shop", &format!("secrets/{name}"))).unwrap()["data"].clone();
    assert_eq!(unbase64(&data["private_key"]), request.key);
    assert!(openssl::is_key_of(&request.key, &unbase64(&data["certificate"])));
    assert_eq!(site.get(&at("shop", &format!("secrets/{name}-csr-private-key"))).unwrap_err().code, 404);
}

#[test]
fn the_example_is_approved_signed_delivered_and_cleaned_up() {
    let (site, operator) = Site::start("");
    let request = openssl::request("/O=Dropped/CN=db.payments.svc", &[P256]);
    let example = std::fs::read_to_string(project("examples/csr.yaml")).unwrap();
    let example =
        example.replace("KEY_BASE64", &base64(&request.key)).replace("REQUEST_BASE64", &base64(&request.pem));
    site.enabled_namespace("payments");
    site.make_admin("payments", "admin");
    site.kubectl(&[
        "create",
        "clusterrolebinding",
        "it",
        "--clusterrole=gatehouse-csr-requester",
        "--user=admin",
    ])
    .unwrap();
    eventually("the right", || site.kubectl(&["auth", "can-i", "create", "csr", "--as=admin"]));
    site.apply(&example, &["--as=admin"]).unwrap();
    site.await_gone(&path("payments-db"));

    let [secret] = site.list(&at("payments", "secrets")).try_into().unwrap();
    assert_eq!((text(&secret["metadata"]["name"]), text(&secret["type"])), ("db-tls", "Opaque"));
    assert_eq!(secret["metadata"]["labels"]["quarks.cloudfoundry.org/secret-kind"], "generated");
    let [ca, certificate, key, is_ca] =
        ["ca", "certificate", "private_key", "is_ca"].map(|key| unbase64(&secret["data"][key]));
    openssl::verify(&certificate, &ca).unwrap();
    assert_eq!((key, is_ca.as_str(), openssl::lifetime(&certificate)), (request.key.clone(), "false", 3600));
    let shown = openssl::show(&certificate);
    assert!(
        shown.contains("DNS:db.payments.svc")
            && !shown.contains("Dropped")
            && !shown.contains("Client Authentication"),
        "{shown}"
    );
    site.await_event("default", "Approved", &["db.payments.svc"]);
    site.await_event("default", "Signed", &["serial"]);
    site.await_event("payments", "Delivered", &["payments/db-tls"]);
    assert_eq!(operator.metric(r#"gatehouse_csr_decisions_total{decision="delivered"}"#), 1);

    // A generated Secret is replaced, and its QuarksSecret owns it.
    site.define("quarks.cloudfoundry.org", "QuarksSecret", &[("v1alpha1", true)]);
    let owner = json!({"apiVersion": "quarks.cloudfoundry.org/v1alpha1", "kind": "QuarksSecret", "metadata": {"name": "db"}});
    let owner =
        site.create("/apis/quarks.cloudfoundry.org/v1alpha1/namespaces/shop/quarkssecrets", &owner).unwrap();
    for request in [valid_request(), valid_request()] {
        store_key(&site, "db", &request.key);
        submit(
            &site,
            "db",
            &request,
            &json!({"metadata": {"annotations": {"quarks.cloudfoundry.org/quarks-secret-name": "db"}}}),
        );
        assert_delivered(&site, "db", &request);
        let owners = site.get(&at("shop", "secrets/db")).unwrap()["metadata"]["ownerReferences"].clone();
        assert_eq!((items(&owners).len(), &owners[0]["uid"]), (1, &owner["metadata"]["uid"]));
    }
}

#[test]
fn denies_with_every_reason() {
    let (site, _operator) = Site::start("");
    site.create(&at("shop", "secrets"), &json!({"metadata": {"name": "precious"}})).unwrap();
    let named = |subject: &str, extra: &[&str]| openssl::request(subject, &[P256, extra]);
    let annotation = |key: &str, value: &str| json!({"metadata": {"annotations": {key: value}}});
    let many = format!(
        "subjectAltName={}",
        (0..101).map(|n| format!("DNS:n{n}.shop.svc")).collect::<Vec<_>>().join(",")
    );
    let cases = [
        (
            "foreign",
            named("/CN=db.shop.svc", &["-addext", "subjectAltName=DNS:db.billing.svc"]),
            json!({}),
            &["belongs to namespace `billing`"][..],
        ),
        (
            "all",
            named("/O=system:masters/CN=kubernetes", CA),
            json!({"spec": {"usages": ["cert sign"], "expirationSeconds": 90_000}}),
            &["`system:`", "reserved", "CA certificate", "`cert sign`", "25h"],
        ),
        ("weak", openssl::request("/CN=db.shop.svc", &[&["-newkey", "rsa:1024"]]), json!({}), &["1024 bits"]),
        ("many", named("/", &["-addext", &many]), json!({}), &["limit of 100 SANs"]),
        ("nameless", named("/", &[]), json!({}), &["neither a common name nor a SAN"]),
        ("precious", valid_request(), json!({}), &["is not a generated one"]),
        (
            "disabled",
            valid_request(),
            annotation("quarks.cloudfoundry.org/quarks-secret-namespace", "default"),
            &["`default` is not enabled"],
        ),
        ("path", valid_request(), annotation(TARGET, "../pods/x"), &["not a valid name"]),
    ];
    for (name, request, change, reasons) in cases {
        submit(&site, name, &request, &change);
        assert_has(&await_condition(&site, name, "Denied")["message"], reasons);
    }

    site.kubectl(&["create", "clusterrole", "ask", "--verb=create", "--resource=csr"]).unwrap();
    site.kubectl(&["create", "clusterrolebinding", "ask", "--clusterrole=ask", "--user=mallory"]).unwrap();
    until("the right", || site.kubectl(&["auth", "can-i", "create", "csr", "-A", "--as=mallory"]).is_ok());
    submit(&site.impersonating("mallory"), "mallory", &valid_request(), &annotation(TARGET, "precious"));
    let message = await_condition(&site, "mallory", "Denied")["message"].to_string();
    assert_has(
        &message,
        &[
            "may not create Secret shop/precious",
            "may not update",
            "may not get",
            "may not delete Secret shop/mallory-csr-private-key",
        ],
    );
    assert!(!message.contains("generated"), "the denial tells that the Secret exists");
    site.await_event("default", "Denied", &["mallory may not"]);
    assert_eq!(site.list(&at("shop", "secrets")).len(), 1);
}

#[test]
fn a_plain_csr_that_someone_has_approved_is_signed_or_fails() {
    let (site, _operator) = Site::start("");
    let approved = |name, request: Pair| {
        submit(&site, name, &request, &json!({"metadata": {"annotations": null}}));
        site.kubectl(&["certificate", "approve", name]).unwrap();
    };
    submit(&site, "pending", &valid_request(), &json!({"metadata": {"annotations": null}}));
    approved("reserved", openssl::request("/CN=kubernetes.default.svc", &[P256]));
    approved("ca", openssl::request("/CN=db.shop.svc", &[P256, CA]));
    approved("plain", openssl::request("/CN=example.com", &[P256]));
    assert_has(await_condition(&site, "reserved", "Failed"), &["is reserved"]);
    assert_has(await_condition(&site, "ca", "Failed"), &["asks for a CA certificate"]);
    let status = |name| site.get(&path(name)).unwrap()["status"].take();
    until("the certificate", || status("plain")["certificate"].is_string());
    openssl::verify(&unbase64(&status("plain")["certificate"]), &site.bundle("shop")).unwrap();
    assert_eq!(status("pending"), json!({}));

    submit(&site, "owned", &openssl::request("/CN=example.com", &[P256]), &json!({}));
    site.await_event("shop", "Denied", &["example.com", "is not a name of namespace"]);
}

#[test]
fn leaves_other_requests_alone() {
    let site = Site::install("config: {csr: {signers: [example.com/listed]}}");
    let signer = |name: &str| json!({"spec": {"signerName": name, "usages": ["client auth"]}});
    let others = [
        ("other-id", json!({"metadata": {"annotations": {"quarks.cloudfoundry.org/monitored-id": "other"}}})),
        ("no-target", json!({"metadata": {"annotations": {TARGET: null}}})),
        ("admin", signer("kubernetes.io/kube-apiserver-client")),
        ("unlisted", signer("example.com/other")),
        ("unfit", with(signer("example.com/listed"), &json!({"spec": {"expirationSeconds": 90_000}}))),
        ("denied", json!({})),
    ];
    for (name, change) in &others {
        submit(&site, name, &valid_request(), change);
    }
    site.kubectl(&["certificate", "deny", "denied"]).unwrap();
    let before = site.list(CSRS);

    let _operator = site.replica(&[]);
    site.await_event(
        "default",
        "LeftAlone",
        &["kubernetes.io/kube-apiserver-client", "example.com/other", "25h"],
    );
    let request = valid_request();
    submit(&site, "z-listed", &request, &signer("example.com/listed"));
    assert_eq!(await_condition(&site, "z-listed", "Approved")["reason"], "AutoApproved");
    let after = site.list(CSRS);
    assert_eq!(
        (&after[..others.len()], &after[others.len()]["status"]["certificate"]),
        (&before[..], &Value::Null)
    );

    // The listed signer answers, and the certificate is delivered like any other.
    let root = openssl::certificate("/CN=Theirs", None, &[P256, CA]);
    let files = [site.files.write("ca.crt", &root.pem), site.files.write("ca.key", &root.key)];
    let leaf = openssl::filter(&["x509", "-req", "-CA", &files[0], "-CAkey", &files[1]], &request.pem);
    store_key(&site, "z-listed", &request.key);
    site.patch(&path("z-listed/status"), &json!({"status": {"certificate": base64(&leaf)}})).unwrap();
    assert_delivered(&site, "z-listed", &request);

    // Marking it as delivered must not take the right to sign for that signer.
    submit(&site, "z-keyless", &request, &signer("example.com/listed"));
    await_condition(&site, "z-keyless", "Approved");
    site.patch(&path("z-keyless/status"), &json!({"status": {"certificate": base64(&leaf)}})).unwrap();
    assert_eq!(await_condition(&site, "z-keyless", "Delivered")["message"], "shop/z-keyless");
}

#[test]
fn checks_again_at_signing_and_at_delivery() {
    let site = Site::install("");
    submit(&site, "vouched", &openssl::request("/CN=db.billing.svc", &[P256]), &json!({}));
    site.kubectl(&["certificate", "approve", "vouched"]).unwrap();
    let _operator = site.replica(&[]);
    assert_has(&await_condition(&site, "vouched", "Failed")["message"], &["belongs to namespace `billing`"]);
    assert_eq!(site.get(&path("vouched")).unwrap()["status"]["certificate"], Value::Null);

    store_key(&site, "mismatch", &valid_request().key);
    submit(&site, "mismatch", &valid_request(), &json!({}));
    assert_has(&await_condition(&site, "mismatch", "Failed")["message"], &["does not match the certificate"]);
    site.get(&at("shop", "secrets/mismatch-csr-private-key")).unwrap();

    submit(&site, "keyless", &valid_request(), &json!({}));
    let data = site.await_object(&at("shop", "secrets/keyless"))["data"].clone();
    assert_eq!(data.as_object().unwrap().keys().collect::<Vec<_>>(), ["ca", "certificate"]);
    let moved = json!({"metadata": {"annotations": {"quarks.cloudfoundry.org/quarks-secret-namespace": "kube-system"}}});
    site.patch(&path("keyless"), &moved).unwrap();
    assert_has(&await_condition(&site, "keyless", "Failed")["message"], &["`kube-system` is not enabled"]);
    assert_eq!(site.get(&at("kube-system", "secrets/keyless")).unwrap_err().code, 404);
}

#[test]
fn a_fault_is_retried_and_a_kill_between_any_two_steps_loses_no_key() {
    let site = Site::install("");
    let request = valid_request();
    store_key(&site, "db", &request.key);
    submit(&site, "db", &request, &json!({}));

    // Each missing right stops the operator just before one step, where it is killed.
    for (verb, resource) in [
        ("create", "subjectaccessreviews"),
        ("patch", "certificatesigningrequests/status"),
        ("create", "secrets"),
        ("delete", "secrets"),
        ("delete", "certificatesigningrequests"),
    ] {
        let rules = site.revoke(verb, resource);
        let operator = site.launch(&[]).ready();
        eventually("the step to fail", || {
            has(
                operator.log(),
                &["will try the CSR again", &format!(r#"cannot {verb} resource \"{resource}\""#)],
            )
        });
        site.await_event("default", "Delayed", &[&format!(r#"cannot {verb} resource "{resource}""#)]);
        drop(operator);
        site.delete(crate::support::kube::LEASE).unwrap();
        site.set_rules(&rules);
        assert_has(site.get(&at("shop", "secrets")).unwrap(), &[&base64(&request.key)]);
    }
    let _operator = site.replica(&[]);
    assert_delivered(&site, "db", &request);
}

#[test]
fn each_of_several_csrs_for_one_secret_is_delivered() {
    let (site, operator) = Site::start("");
    operator.await_lead();
    // Several of these are signed within the same second.
    for (index, request) in [(); 6].map(|()| valid_request()).iter().enumerate() {
        let name = format!("db-{index}");
        submit(&site, &name, request, &json!({"metadata": {"annotations": {TARGET: "db"}}}));
        assert_eq!(await_condition(&site, &name, "Delivered")["message"], "shop/db");
        let delivered = unbase64(&site.get(&at("shop", "secrets/db")).unwrap()["data"]["certificate"]);
        assert!(openssl::is_key_of(&request.key, &delivered), "{name} was not delivered");
    }
}

#[test]
fn a_csr_costs_15_calls_and_an_idle_operator_none() {
    let (site, operator) = Site::start("");
    operator.await_lead();
    site.await_renewals(1);
    let resources = [
        "certificatesigningrequests",
        "subjectaccessreviews",
        "secrets",
        "events",
        "namespaces",
        "webhookconfigurations",
        "pods",
        "configmaps",
    ];
    let calls = || resources.iter().map(|name| site.requests(&[&format!("{name}\",scope")])).sum::<u64>();
    let (request, before) = (valid_request(), calls());
    store_key(&site, "db", &request.key);
    submit(&site, "db", &request, &json!({}));
    until("the clean-up", || site.requests(&["certificatesigningrequests", "DELETE"]) == 1);
    site.await_renewals(1);
    assert_eq!(calls() - before - 2, 15, "two calls are this test's");

    // A key Secret that comes late gets one more look.
    submit(&site, "late", &request, &json!({}));
    submit(&site, "keyless", &request, &json!({}));
    for name in ["late", "keyless"] {
        await_condition(&site, name, "Delivered");
    }
    store_key(&site, "late", &request.key);
    assert_delivered(&site, "late", &request);
    site.await_renewals(1);
    let before = calls();
    site.await_renewals(16);
    assert_eq!(calls(), before);
}
