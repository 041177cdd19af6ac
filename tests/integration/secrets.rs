//! A Secret that asks for its own certificate.

use serde_json::{Value, json};

use crate::{
    csr,
    service_secrets::{await_new, entry, path, service},
    support::{
        Scratch, assert_has, base64, eventually, has,
        kube::{NAME, NAMESPACES, annotated, at, await_refusal, pod, with},
        openssl::{self, P256},
        process::{run, tool},
        project,
        site::{OPERATOR_USER, Site},
        text, unbase64, until,
    },
};

pub const SANS: &str = "autocert.step.sm/sans";
const SUBJECT: &str = "gatehouse.dev/subject";

pub fn asking(name: &str, annotations: &[(&str, &str)]) -> Value {
    let metadata = json!({"name": name, "namespace": "shop", "labels": {"gatehouse.dev/issue": "true"}});
    annotated(json!({"apiVersion": "v1", "kind": "Secret", "metadata": metadata}), annotations)
}

#[test]
fn is_filled_with_what_it_asks_for_and_keeps_what_is_its_owners() {
    let grants = json!({"shop": ["streaming_replica", "O=Example, Inc.", "OU=readers"], "*": ["*.{namespace}", "OU={namespace}"]});
    let (site, operator) = Site::start(&json!({"config": {"allowedNames": grants}}).to_string());
    let login = [
        (NAME, "streaming_replica"),
        ("gatehouse.dev/usages", "client"),
        (SUBJECT, r"O=Example\, Inc., OU=readers, OU=shop"),
    ];
    let theirs = json!({"metadata": {"labels": {"team": "a"}}, "data": {"truststore.p12": base64("theirs")}});
    let created = site.create(&at("shop", "secrets"), &with(asking("login", &login), &theirs)).unwrap();
    let (key, chain) = await_new(&site, "login", "");
    let shown = openssl::show(&chain);
    assert_has(
        &shown,
        &[r#"Subject: O = "Example, Inc.", OU = readers, OU = shop, CN = streaming_replica"#, "Client Auth"],
    );
    assert!(!shown.contains("Server Auth"), "{shown}");
    operator.await_log(&[
        r#""credential":"secret""#,
        r#""secret":"shop/login""#,
        text(&created["metadata"]["uid"]),
    ]);
    assert_has(site.gatehouse(&["list", "-n", "shop"]).unwrap(), &["secret/login", "Valid", "OU=readers"]);
    assert_has(site.gatehouse(&["status", "shop/secret/login"]).unwrap(), &["valid until"]);

    site.make_admin("shop", "alice");
    site.gatehouse_as("alice", &["renew", "shop/secret/login"]).unwrap();
    let (key, chain) = await_new(&site, "login", &key);
    let renewed = site.get(&path("login")).unwrap();
    for kept in
        ["/type", "/metadata/uid", "/metadata/labels", "/metadata/ownerReferences", "/data/truststore.p12"]
    {
        assert_eq!(renewed.pointer(kept), created.pointer(kept), "{kept}");
    }

    assert_has(site.gatehouse(&["ca", "rotate", "--within=10m", "--dry-run"]).unwrap(), &["Secret"]);
    site.gatehouse(&["ca", "rotate"]).unwrap();
    until("both roots", || openssl::count(&entry(&site, "login", "ca.crt")) == 2);
    assert_eq!(entry(&site, "login", "tls.crt"), chain);
    site.end_wait("switch-at");
    await_new(&site, "login", &key);
    until("the metric", || operator.metric(r#"gatehouse_secret_certificates{state="valid"}"#) == 1);

    let year = [(SANS, "web.shop, web.{namespace}.svc"), ("autocert.step.sm/duration", "8760h")];
    let tls = json!({"type": "kubernetes.io/tls", "data": {"tls.crt": "", "tls.key": ""}});
    site.upgrade(
        &json!({"config": {"allowedNames": grants, "ca": {"intermediateLifetime": "4000h"}}}).to_string(),
    );
    operator.stop();
    let _operator = site.replica(&[]);
    site.gatehouse(&["ca", "rotate", "--intermediate"]).unwrap();
    site.create(&at("shop", "secrets"), &with(asking("web", &year), &tls)).unwrap();
    assert_eq!(openssl::sans(&await_new(&site, "web", "").1), "DNS:web.shop, DNS:web.shop.svc");
    site.await_event("shop", "LifetimeShortened", &["does not last 8760h"]);
}

#[test]
fn no_way_of_applying_it_causes_drift_or_a_new_key() {
    let (site, _operator) = Site::start("");
    let example = std::fs::read_to_string(project("examples/secret.yaml")).unwrap();
    for (name, command) in [
        ("client", &["kubectl", "apply"][..]),
        ("server", &["kubectl", "apply", "--server-side"]),
        ("three", &["helm3", "upgrade", "--install", "three"]),
        ("four", &["helm", "upgrade", "--install", "four"]),
    ] {
        let chart = Scratch::new();
        chart.write("Chart.yaml", "{apiVersion: v2, name: it, version: 1.0.0}");
        std::fs::create_dir(chart.path("templates")).unwrap();
        let file = chart.write("templates/it.yaml", example.replace("web-tls", name));
        let source = if command[0] == "kubectl" { format!("--filename={file}") } else { chart.path("") };
        let apply = || {
            run(site.aimed(tool(command[0])).args(&command[1..]).args(["--namespace=shop", &source])).unwrap()
        };
        apply();
        await_new(&site, name, "");
        let filled = site.get(&path(name)).unwrap();
        apply();
        assert_eq!(site.get(&path(name)).unwrap()["data"], filled["data"], "{name}");
        if command[0] == "kubectl" {
            assert_eq!(site.kubectl(&[&["diff", &source], &command[2..]].concat()).unwrap(), "");
        }
    }
}

#[test]
fn a_refusal_names_its_cause_and_its_team() {
    let (site, operator) = Site::start("config: {allowedNames: {'*': ['*.{namespace}']}}");
    let own = (SANS, "web.shop.svc");
    for (name, annotations, reason) in [
        ("greedy", &[(SANS, "db.billing.svc")][..], "belongs to namespace `billing`"),
        ("short", &[(SANS, "db.billing")], "not a name of namespace `shop`"),
        ("login", &[(NAME, "postgres")], "`postgres` is not a name"),
        ("group", &[own, (SUBJECT, "O=admins")], "needs a grant"),
        ("usage", &[own, ("gatehouse.dev/usages", "ca")], "write `server`"),
        ("nameless", &[], "names no certificate"),
    ] {
        site.create(&at("shop", "secrets"), &asking(name, annotations)).unwrap();
        site.await_event("shop", "CertificateRefused", &[reason]);
        assert_has(site.gatehouse(&["status", &format!("shop/secret/{name}")]).unwrap_err(), &[reason]);
        assert_eq!(site.get(&path(name)).unwrap()["data"], Value::Null);
    }
    let failing =
        r#"gatehouse_troubled_certificates{kind="secret",state="failing",certificate_namespace="shop"}"#;
    until("the metric", || operator.metric(failing) == 5);

    let token = annotated(asking("token", &[own]), &[("kubernetes.io/service-account.name", "default")]);
    site.create(
        &at("shop", "secrets"),
        &with(token, &json!({"type": "kubernetes.io/service-account-token"})),
    )
    .unwrap();
    site.await_event("shop", "CertificateRefused", &["can't hold a certificate"]);
    site.create(&at("shop", "secrets"), &json!({"metadata": {"name": "private"}})).unwrap();
    let label = json!({"metadata": {"labels": {"gatehouse.dev/issue": "true", "a": "b"}}});
    for name in ["token", "private"] {
        await_refusal(&["have and keep the label"], || {
            site.impersonating(OPERATOR_USER).patch(&path(name), &label)
        });
    }

    // A label with no names is consent for a Service.
    site.create(&at("shop", "services"), &service("web", "nameless")).unwrap();
    assert_has(openssl::sans(&await_new(&site, "nameless", "").1), &["DNS:web.shop.svc"]);
    assert_has(
        site.apply(&service("other", "greedy").to_string(), &[]).unwrap(),
        &["a certificate of its own"],
    );

    let spec = json!({"defaultBackend": {"service": {"name": "web", "port": {"number": 443}}}});
    let ingress = json!({"apiVersion": "networking.k8s.io/v1", "kind": "Ingress", "metadata": {"name": "web", "namespace": "shop"}, "spec": spec});
    assert_eq!(site.apply(&ingress.to_string(), &[]).unwrap(), "");
    let misplaced = annotated(ingress, &[("gatehouse.dev/secret", "web-tls")]).to_string();
    assert_has(site.apply(&misplaced, &[]).unwrap(), &["no effect on an Ingress"]);
}

#[test]
fn kube_system_gets_secrets_once_it_is_enabled_and_its_pods_stay_as_they_are() {
    let (site, _operator) = Site::start("");
    for namespace in ["kube-system", "gatehouse"] {
        let secret = with(
            asking("it", &[(SANS, "metrics.{namespace}.svc")]),
            &json!({"metadata": {"namespace": namespace}}),
        );
        site.create(&at(namespace, "secrets"), &secret).unwrap();
    }
    site.await_event("kube-system", "CertificateRefused", &["is not enabled"]);
    for namespace in ["kube-system", "gatehouse"] {
        site.patch(
            &format!("{NAMESPACES}/{namespace}"),
            &json!({"metadata": {"labels": {"autocert.step.sm": "enabled"}}}),
        )
        .unwrap();
    }
    eventually("the certificate", || site.gatehouse(&["status", "kube-system/secret/it"]));
    assert_has(site.gatehouse(&["status", "gatehouse/secret/it"]).unwrap_err(), &["own namespace"]);
    let admitted = eventually("a pod", || site.create(&at("kube-system", "pods"), &pod("web", "localhost")));
    assert_eq!(admitted["spec"]["initContainers"], Value::Null);
}

#[test]
fn a_csr_keeps_the_subject_that_it_may_have_and_can_be_traced() {
    let (site, operator) = Site::start("config: {allowedNames: {shop: [OU=readers, OU=writers]}}");
    let request = openssl::request("/C=US/O=admins/OU=readers/OU=writers/CN=db.shop.svc", &[P256]);
    csr::store_key(&site, "db-1", &request.key);
    let created = csr::submit(&site, "db-1", &request, &json!({}));
    let chain = unbase64(&site.await_object(&path("db-1"))["data"]["certificate"]);
    assert_has(openssl::show(&chain), &["Subject: OU = readers, OU = writers, CN = db.shop.svc"]);
    site.await_event("shop", "SubjectDropped", &["`O=admins`", "needs a grant"]);
    operator.await_log(&[r#""secret":"shop/db-1","csr":"db-1""#, text(&created["metadata"]["uid"])]);
    eventually("the list", || {
        has(site.gatehouse(&["list", "-A"])?, &["secret/db-1", "Valid", "from CSR db-1"])
    });
    assert_has(site.gatehouse(&["renew", "shop/secret/db-1"]).unwrap_err(), &["create another CSR"]);
}
