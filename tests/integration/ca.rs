//! The CAs are made once, survive accidents and rotate; users can bring their own.

use serde_json::{Value, json};

use crate::{
    local_pod::LocalPod,
    support::{
        assert_has, base64, eventually,
        kube::{MUTATING, NAMESPACES, SERVING_CA, WORKLOAD_CA, annotated, assert_refused, at, pod},
        openssl::{self, CA, P256, Pair},
        site::Site,
        unbase64, until,
    },
};

fn issue(site: &Site, name: &str) -> String {
    let pod = site.create(&at("shop", "pods"), &pod(name, "web.shop.svc")).unwrap();
    site.ca().sign(&site.token_of(&pod)).unwrap().pem
}

pub fn tls_secret(name: &str, chain: &str, key: &str, roots: &str) -> String {
    let data = json!({"tls.crt": base64(chain), "tls.key": base64(key), "ca.crt": base64(roots)});
    json!({"apiVersion": "v1", "kind": "Secret", "type": "kubernetes.io/tls", "metadata": {"name": name, "namespace": "gatehouse"}, "data": data}).to_string()
}

#[test]
fn replicas_that_start_together_share_both_cas() {
    let site = Site::install("");
    let replicas = [(); 3].map(|()| site.launch(&[]));
    let replicas = replicas.map(crate::support::operator::Operator::ready);
    let [workload, serving] =
        [WORKLOAD_CA, SERVING_CA].map(|path| unbase64(&site.get(path).unwrap()["data"]["root.crt"]));
    assert_ne!(workload, serving);
    for replica in &replicas {
        assert_eq!(
            eventually("the roots", || site.ca().at(&replica.authority).get("/roots"))["crts"],
            json!([workload])
        );
        let webhooks = crate::support::authority::Authority {
            url: format!("https://{}", replica.webhooks),
            roots: serving.clone(),
        };
        assert_eq!(webhooks.get("/healthz").unwrap(), "ok\n");
    }
}

#[test]
fn a_damaged_ca_is_an_error_and_is_never_overwritten() {
    let (site, operator) = Site::start("");
    let roots = site.bundle("shop");
    let damaged = site.patch(WORKLOAD_CA, &json!({"data": {"root.key": base64("junk")}})).unwrap();
    site.await_event("gatehouse", "CAUnusable", &["Secret gatehouse/gatehouse-ca is damaged", "root.key"]);
    openssl::verify(&issue(&site, "web"), &roots).unwrap();

    operator.stop();
    site.launch(&[]).assert_fails_with(&[
        "Secret gatehouse/gatehouse-ca is damaged: root.key: no PEM block",
        "restore it",
    ]);
    assert_eq!(site.get(WORKLOAD_CA).unwrap(), damaged);
}

#[test]
fn a_deleted_ca_is_restored_and_a_lost_one_is_not_replaced() {
    let (site, operator) = Site::start("");
    let (backup, roots) = (site.get(WORKLOAD_CA).unwrap()["data"].clone(), site.bundle("shop"));
    site.delete(WORKLOAD_CA).unwrap();
    assert_eq!(site.await_object(WORKLOAD_CA)["data"], backup);
    assert_has(site.gatehouse(&["ca", "init"]).unwrap_err(), &["exists"]);

    assert_has(
        site.gatehouse(&["ca", "init", "-n", "shop"]).unwrap_err(),
        &["no installation shop/gatehouse"],
    );

    let lose = |operator: crate::support::operator::Operator| {
        operator.stop();
        site.delete(WORKLOAD_CA).unwrap();
        let waiting = site.launch(&[]);
        waiting.await_log(&["the workload CA is lost", "gatehouse ca init"]);
        site.await_event("gatehouse", "NotReady", &["the workload CA is lost", "namespace `shop`"]);
        assert_refused(waiting.probe("/readyz"), 503, &["starting"]);
        assert_refused(site.get(WORKLOAD_CA), 404, &[r#"secrets "gatehouse-ca" not found"#]);
        waiting
    };
    let waiting = lose(operator);
    site.create(&at("gatehouse", "secrets"), &json!({"metadata": {"name": "gatehouse-ca"}, "data": backup}))
        .unwrap();
    let operator = waiting.ready();
    openssl::verify(&issue(&site, "restored"), &roots).unwrap();

    let waiting = lose(operator);
    assert_has(
        site.gatehouse(&["ca", "init"]).unwrap(),
        &["Created a new root in Secret gatehouse/gatehouse-ca"],
    );
    let _operator = waiting.ready();
    until("a new bundle", || site.bundle("shop") != roots);
    let chain = issue(&site, "new");
    openssl::verify(&chain, &site.bundle("shop")).unwrap();
    assert_has(openssl::verify(&chain, &roots).unwrap_err(), &["unable to get local issuer certificate"]);
    assert_eq!(site.bundle("shop"), unbase64(&site.get(WORKLOAD_CA).unwrap()["data"]["root.crt"]));
}

#[test]
fn a_rotation_survives_a_kill_and_waits_for_every_bundle() {
    let (site, operator) = Site::start("config: {maxCertLifetime: 10s}");
    let old = site.bundle("shop");
    let early = LocalPod::create(&site, &pod("early", "early.shop.svc"));
    let once = annotated(pod("once", "once.shop.svc"), &[("autocert.step.sm/bootstrapper-only", "true")]);
    LocalPod::create(&site, &once).bootstrap().unwrap();
    let stored = |key: &str| site.get(WORKLOAD_CA).unwrap()["data"][key].clone();

    let rules = site.revoke("patch", "configmaps");
    let report = site.gatehouse(&["ca", "rotate"]).unwrap();
    assert!(report.contains("shop/once") && !report.contains("shop/early"), "{report}");
    assert_has(site.gatehouse(&["ca", "rotate"]).unwrap(), &["already under way"]);
    until("three refusals", || operator.log().matches("can't publish the trust bundle").count() >= 3);
    site.await_event("gatehouse", "TrustBundleFailed", &["namespace `shop`", "forbidden"]);
    let new = unbase64(&stored("next-root.crt"));
    until("the metric", || operator.metric(r#"gatehouse_rotation_holdups{cause="trust_bundle"}"#) == 1);
    assert_has(
        site.gatehouse(&["status"]).unwrap_err(),
        &["ConfigMap gatehouse/gatehouse-ca-bundle, shop, which holds up the rotation"],
    );

    // These never get the new root. They must neither hide the others nor hold up the rotation.
    for index in 0..5 {
        let namespace = format!("abandoned-{index}");
        site.create(NAMESPACES, &json!({"metadata": {"name": namespace}})).unwrap();
        let bundle = json!({"metadata": {"name": "gatehouse-ca-bundle"}, "data": {"ca.crt": old}});
        site.create(&at(&namespace, "configmaps"), &bundle).unwrap();
    }
    // The rotation checks every four seconds, and the Lease is renewed every two.
    site.await_renewals(5);
    assert_eq!(stored("switch-at"), Value::Null, "the switch was set before the bundle had the root");

    site.set_rules(&rules);
    until("the schedule", || stored("switch-at").is_string());
    until("both roots", || site.bundle("shop") == format!("{old}{new}"));
    drop(operator);
    let _operator = site.replica(&[]);
    site.shorten_wait("switch-at", 3);
    let retire_at = site.shorten_wait("retire-at", 5);
    until("the retirement", || site.bundle("shop") == new);
    assert!(jiff::Timestamp::now() >= retire_at);
    assert_eq!(site.bundle("abandoned-0"), old);

    // Its fingerprint and its token are both of the retired root.
    early.enrollment.write("ca.crt", &new);
    early.bootstrap().unwrap();
    assert_eq!(early.certs.read("root.crt"), new);
}

#[test]
fn signs_with_a_users_ca_in_each_key_format() {
    let site = Site::install("config: {ca: {secretName: own}}");
    let root = openssl::certificate("/O=Example/CN=Root", None, &[P256, CA]);
    let intermediate = |subject, key: &[&str]| openssl::certificate(subject, Some(&root), &[key, CA]);
    let traditional =
        |pair: Pair| Pair { key: openssl::filter(&["pkey", "-traditional"], &pair.key), ..pair };
    let store = |ca: &Pair| site.apply(&tls_secret("own", &ca.pem, &ca.key, &root.pem), &[]).unwrap();

    store(&openssl::certificate("/CN=Leaf", Some(&root), &[P256]));
    site.launch(&[]).assert_fails_with(&["Secret gatehouse/own is not a usable CA", "is not a CA"]);
    store(&root);
    let _operator = site.replica(&[]);
    assert_eq!(site.bundle("shop"), root.pem);
    let pod = LocalPod::create(&site, &pod("web", "web.shop.svc"));
    let issue = || site.ca().enroll(&pod.enrollment.read("token")).unwrap().pem;

    for (ca, label) in [
        (intermediate("/CN=PKCS8", P256), "BEGIN PRIVATE KEY"),
        (
            traditional(intermediate("/CN=SEC1", &["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-384"])),
            "BEGIN EC PRIVATE KEY",
        ),
        (traditional(intermediate("/CN=PKCS1", &["-newkey", "rsa:2048"])), "BEGIN RSA PRIVATE KEY"),
    ] {
        assert_has(&ca.key, &[label]);
        store(&Pair { key: format!("\u{feff}{}", ca.key.replace('\n', "\r\n")), ..ca.clone() });
        let stored = site.get(&at("gatehouse", "secrets/own")).unwrap();
        until("the new intermediate", || issue().ends_with(&ca.pem));
        openssl::verify(&issue(), &root.pem).unwrap();
        assert_eq!(site.get(&at("gatehouse", "secrets/own")).unwrap(), stored);
    }
    assert_eq!(site.bundle("shop"), root.pem);
}

#[test]
fn serves_a_supplied_certificate_and_reloads_it() {
    let site = Site::empty();
    let make = |name: &str| {
        let root = openssl::certificate("/CN=Serving", None, &[P256, CA]);
        (
            openssl::certificate(
                "/CN=webhook",
                Some(&root),
                &[P256, &["-addext", &format!("subjectAltName={name}")]],
            ),
            root,
        )
    };
    let ((wrong, wrong_root), address) = (make("DNS:other"), format!("IP:{}", site.plane.address));
    site.apply(&tls_secret("serving", &wrong.pem, &wrong.key, &wrong_root.pem), &[]).unwrap();
    site.upgrade("webhooks: {tlsSecretName: serving}");
    site.launch(&[]).assert_fails_with(&["tls.crt is not valid for", &site.plane.address]);

    let (first, first_root) = make(&address);
    site.apply(&tls_secret("serving", &first.pem, &first.key, &first_root.pem), &[]).unwrap();
    let operator = site.replica(&[]);
    let (second, root) = make(&address);
    let write =
        |name: &str, pem: &str| site.files.write(&format!("var/run/gatehouse/webhook-tls/{name}"), pem);
    write("tls.crt", &second.pem);
    operator.await_log(&["the previous files stay in use"]);
    site.webhooks.drop_connections();
    site.await_hooks();

    write("tls.key", &second.key);
    write("ca.crt", &root.pem);
    until("the new bundle", || {
        unbase64(&site.get(MUTATING).unwrap()["webhooks"][0]["clientConfig"]["caBundle"]) == root.pem
    });
    site.webhooks.drop_connections();
    site.await_hooks();
    assert_eq!(site.get(SERVING_CA).unwrap_err().code, 404);
}

#[test]
fn an_emptied_serving_ca_is_written_again() {
    let (site, operator) = Site::start("");
    let (before, emptied) = (site.get(SERVING_CA).unwrap()["data"].take(), json!({"data": null}));
    site.patch(SERVING_CA, &emptied).unwrap();
    until("the same CA", || site.get(SERVING_CA).unwrap()["data"] == before);
    site.await_event("gatehouse", "CARestored", &["was damaged, and is restored from memory"]);

    operator.stop();
    site.patch(SERVING_CA, &emptied).unwrap();
    let operator = site.replica(&[]);
    site.await_event("gatehouse", "CARestored", &["was damaged, and holds a new CA"]);
    assert_ne!(site.get(SERVING_CA).unwrap()["data"]["root.crt"], before["root.crt"]);

    // What a later release has stored is not damage.
    operator.stop();
    let later = site.patch(SERVING_CA, &json!({"data": {"format": base64("3")}})).unwrap();
    site.launch(&[]).assert_fails_with(&["it has format `3`"]);
    assert_eq!(site.get(SERVING_CA).unwrap(), later);
}
