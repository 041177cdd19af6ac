//! A renewed Secret for a Service.

use serde_json::{Value, json};

use crate::support::{
    Scratch, assert_has, base64, eventually, has,
    kube::{NAMESPACES, WORKLOAD_CA, annotated, at, await_refusal, pod, with},
    openssl,
    process::{run, tool},
    project,
    site::{OPERATOR_USER, Site},
    step_ca::StepCa,
    text,
    traffic::without_failure,
    unbase64, until,
};

const SECRET: &str = "gatehouse.dev/secret";
const SANS: &str = "autocert.step.sm/sans";
const DURATION: &str = "autocert.step.sm/duration";

pub fn service(name: &str, secret: &str) -> Value {
    let metadata = json!({"name": name, "namespace": "shop", "annotations": {SECRET: secret}});
    json!({"apiVersion": "v1", "kind": "Service", "metadata": metadata, "spec": {"ports": [{"port": 443}]}})
}

fn annotate(site: &Site, service: &str, key: &str, value: Option<&str>) {
    site.patch(
        &at("shop", &format!("services/{service}")),
        &json!({"metadata": {"annotations": {key: value}}}),
    )
    .unwrap();
}

pub fn path(secret: &str) -> String {
    at("shop", &format!("secrets/{secret}"))
}

pub fn entry(site: &Site, secret: &str, key: &str) -> String {
    unbase64(&site.await_object(&path(secret))["data"][key])
}

/// Waits for a key other than `old`. Returns it and its chain, which is checked against the roots beside it.
#[track_caller]
pub fn await_new(site: &Site, secret: &str, old: &str) -> (String, String) {
    let data = eventually("a new key", || {
        let data = site.await_object(&path(secret))["data"].take();
        Some(data)
            .filter(|data| data["tls.key"].is_string() && unbase64(&data["tls.key"]) != old)
            .ok_or("the old one")
    });
    let [key, chain, roots] = ["tls.key", "tls.crt", "ca.crt"].map(|name| unbase64(&data[name]));
    openssl::verify(&chain, &roots).unwrap();
    assert!(openssl::is_key_of(&key, &chain));
    (key, chain)
}

#[test]
fn is_made_and_replaced_when_it_must_be_and_never_written_otherwise() {
    let (site, operator) = Site::start("config: {allowedNames: {shop: [shop.example.com]}}");
    let example = std::fs::read_to_string(project("examples/recipes/ingress.yaml")).unwrap();
    assert_eq!(site.apply(&example, &[]).unwrap(), "");
    let (mut key, chain) = await_new(&site, "web-tls", "");
    assert_eq!(
        openssl::sans(&chain),
        "DNS:web.shop.svc, DNS:web.shop.svc.cluster.local, DNS:shop.example.com"
    );
    assert_eq!(openssl::lifetime(&chain), 90 * 86400);
    let (secret, web) = (site.get(&path("web-tls")).unwrap(), site.get(&at("shop", "services/web")).unwrap());
    assert_eq!(secret["type"], "kubernetes.io/tls");
    assert_eq!(secret["metadata"]["ownerReferences"][0]["uid"], web["metadata"]["uid"]);
    operator.await_log(&[r#""outcome":"issued","credential":"service""#, r#""service":"shop/web""#]);
    assert_has(
        site.gatehouse(&["list", "-n", "shop"]).unwrap(),
        &["service/web", "Valid", "shop.example.com"],
    );

    let edit = |change: Value| drop(site.patch(&path("web-tls"), &change).unwrap());
    site.delete(&path("web-tls")).unwrap();
    key = await_new(&site, "web-tls", &key).0;
    edit(json!({"metadata": {"labels": {"team": "a"}}, "data": {"theirs": base64("kept")}}));
    for damage in
        [json!({"tls.crt": base64("junk")}), json!({"ca.crt": null}), json!({"tls.crt": base64(&chain)})]
    {
        edit(json!({"data": damage}));
        key = await_new(&site, "web-tls", &key).0;
    }
    annotate(&site, "web", SANS, Some("www.{namespace}.svc"));
    let (key, chain) = await_new(&site, "web-tls", &key);
    assert_has(openssl::sans(&chain), &["DNS:www.shop.svc"]);

    let options = [("gatehouse.dev/formats", "pkcs12, combined-pem"), ("gatehouse.dev/pkcs12-alias", "user")];
    site.patch(&at("shop", "services/web"), &annotated(json!({}), &options)).unwrap();
    let secret = eventually("the stores", || {
        site.get(&path("web-tls")).ok().filter(|it| it["data"]["keystore.p12"].is_string()).ok_or("none")
    });
    assert_eq!(unbase64(&secret["data"]["site.pem"]), key + &chain);
    assert_eq!(
        (unbase64(&secret["data"]["theirs"]).as_str(), text(&secret["metadata"]["labels"]["team"])),
        ("kept", "a")
    );
    let dir = Scratch::new();
    openssl::filter(
        &["base64", "-d", "-A", "-out", &dir.path("store")],
        text(&secret["data"]["keystore.p12"]),
    );
    let listed =
        run(tool("keytool").args(["-list", "-storepass", "changeit", "-keystore", &dir.path("store")]));
    assert_has(listed.unwrap(), &["user,", "PrivateKeyEntry"]);

    operator.stop();
    let _operator = site.replica(&[]);
    let headless = annotated(
        with(service("db", "db-tls"), &json!({"spec": {"clusterIP": "None"}})),
        &[("gatehouse.dev/key-type", "rsa")],
    );
    site.create(&at("shop", "services"), &headless).unwrap();
    let (_, chain) = await_new(&site, "db-tls", "");
    assert_has(openssl::show(&chain), &["DNS:*.db.shop.svc, DNS:*.db.shop.svc.cluster.local", "2048 bit"]);
    until("the operator to fall quiet", || {
        let calls = || site.requests(&[r#"resource="secrets""#]);
        let before = calls();
        site.await_renewals(2);
        calls() == before
    });
    assert_eq!(site.get(&path("web-tls")).unwrap(), secret);

    site.delete(&at("shop", "services/db")).unwrap();
    site.await_gone(&path("db-tls"));
}

#[test]
fn is_renewed_with_a_new_key_and_raises_the_alarm_when_it_is_not() {
    let (site, operator) = Site::start("config: {minCertLifetime: 5s}");
    site.create(&at("shop", "services"), &annotated(service("web", "web-tls"), &[(DURATION, "15s")]))
        .unwrap();
    let (key, _) = await_new(&site, "web-tls", "");
    let (key, _) = await_new(&site, "web-tls", &key);

    let relabel = |value| {
        site.patch(
            &format!("{NAMESPACES}/shop"),
            &json!({"metadata": {"labels": {"autocert.step.sm": value}}}),
        )
        .unwrap()
    };
    relabel("disabled");
    until("the metric", || operator.metric(r#"gatehouse_secret_certificates{state="expired"}"#) == 1);
    site.await_event("shop", "CertificateExpired", &["gatehouse list -n shop"]);
    assert_has(
        site.gatehouse(&["list", "-n", "shop"]).unwrap(),
        &["Expired", "CertificateRefused", "is not enabled"],
    );
    assert_has(site.gatehouse(&["status"]).unwrap_err(), &["FAILED", "service/web in shop"]);
    relabel("enabled");
    until("the renewal", || operator.metric(r#"gatehouse_secret_certificates{state="valid"}"#) == 1);
    await_new(&site, "web-tls", &key);
}

#[test]
fn a_refusal_is_a_warning_and_an_event_and_takes_nothing_from_anyone() {
    let (site, operator) = Site::start("");
    let theirs = site
        .create(&at("shop", "secrets"), &json!({"metadata": {"name": "theirs"}, "stringData": {"a": "b"}}))
        .unwrap();
    site.create(&at("shop", "services"), &service("first", "shared")).unwrap();
    let (key, _) = await_new(&site, "shared", "");
    for (name, secret, annotation, reason) in [
        ("foreign", "theirs", (SANS, ""), "Gatehouse did not make it"),
        ("second", "shared", (SANS, ""), "belongs to Service `first`"),
        ("greedy", "greedy", (SANS, "db.billing.svc"), "belongs to namespace `billing`"),
        ("long", "long", (DURATION, "9000h"), "`serviceSecrets.maxCertLifetime`"),
        ("addresses", "addresses", (SANS, "{podIPs}"), "the only placeholder is"),
        ("format", "format", ("gatehouse.dev/formats", "jks"), "choose from"),
        ("path", "../x", (SANS, ""), "write a Secret's name"),
    ] {
        assert_has(
            site.apply(&annotated(service(name, secret), &[annotation]).to_string(), &[]).unwrap(),
            &["will refuse", reason],
        );
        site.await_event("shop", "CertificateRefused", &[reason]);
        assert_has(site.gatehouse(&["list", "-n", "shop"]).unwrap(), &[reason]);
    }
    let misplaced = annotated(service("misplaced", ""), &[("autocert.step.sm/name", "web.shop.svc")]);
    assert_has(site.apply(&misplaced.to_string(), &[]).unwrap(), &["no effect on a Service"]);
    operator.await_log(&[r#""outcome":"refused","credential":"service""#]);
    assert_eq!(site.list(&at("shop", "secrets")).len(), 2);
    assert_eq!(
        (site.get(&path("theirs")).unwrap(), entry(&site, "shared", "tls.key")),
        (theirs, key.clone())
    );

    annotate(&site, "first", SECRET, Some("renamed"));
    assert_has(openssl::sans(&await_new(&site, "shared", &key).1), &["DNS:second.shop.svc"]);
    let (key, _) = await_new(&site, "renamed", "");
    annotate(&site, "first", SANS, Some("db.billing.svc"));
    eventually("the record", || {
        has(site.get(&path("renamed")).unwrap(), &["last-failure", "belongs to namespace"])
    });
    annotate(&site, "first", SECRET, None);
    site.await_event("shop", "SecretReleased", &["`renamed` is no longer renewed"]);
    assert_eq!(entry(&site, "renamed", "tls.key"), key);

    let quota = json!({"metadata": {"name": "full"}, "spec": {"hard": {"count/secrets": "0"}}});
    site.create(&at("shop", "resourcequotas"), &quota).unwrap();
    await_refusal(&["exceeded quota"], || {
        site.dry_run(&at("shop", "secrets"), &json!({"metadata": {"name": "any"}}))
    });
    let issued = || operator.metric(r#"gatehouse_issuances_total{credential="service",outcome="issued"}"#);
    let before = issued();
    site.create(&at("shop", "services"), &service("late", "late")).unwrap();
    until("three tries", || operator.log().matches("exceeded quota").count() >= 3);
    site.delete(&at("shop", "resourcequotas/full")).unwrap();
    await_new(&site, "late", "");
    assert_eq!(issued(), before + 1);

    let account = site.impersonating(OPERATOR_USER);
    let tls = json!({"metadata": {"name": "users"}, "type": "kubernetes.io/tls", "data": {"tls.crt": "", "tls.key": ""}});
    await_refusal(&["TLS Secrets that have and keep the label"], || {
        account.dry_run(&at("shop", "secrets"), &tls)
    });
    let labeled = with(
        site.create(&at("shop", "secrets"), &tls).unwrap(),
        &json!({"metadata": {"labels": {"gatehouse.dev/service-secret": "renewed"}}}),
    );
    assert_has(account.replace(&path("users"), &labeled).unwrap_err().message, &["have and keep the label"]);
}

#[test]
fn a_rotation_renews_the_secrets_and_waits_for_apps_that_never_reload() {
    let (site, _operator) =
        Site::start("config: {maxCertLifetime: 5s, serviceSecrets: {maxCertLifetime: 2160h}}");
    site.create(&at("shop", "services"), &service("web", "web-tls")).unwrap();
    let ((key, _), old_root) = (await_new(&site, "web-tls", ""), site.bundle("shop"));
    // Neither a Secret that can't be written nor a forged record holds it up for longer than the maximum.
    site.create(&at("shop", "services"), &service("stuck", "stuck")).unwrap();
    let record =
        text(&site.await_object(&path("stuck"))["metadata"]["annotations"]["gatehouse.dev/certificate"])
            .to_owned();
    let forged = with(record.parse().unwrap(), &json!({"notAfter": "9999-01-01T00:00:00Z"})).to_string();
    annotate(&site, "stuck", "gatehouse.dev/formats", Some("jks"));
    eventually("the refusal", || has(site.get(&path("stuck")).unwrap(), &["last-failure"]));
    site.patch(
        &path("stuck"),
        &json!({"immutable": true, "metadata": {"annotations": {"gatehouse.dev/certificate": forged}}}),
    )
    .unwrap();
    assert_has(
        site.gatehouse(&["ca", "rotate"]).unwrap(),
        &["takes about 90 days", "the Service's Secret shop/"],
    );

    let end_wait = |field: &str| {
        let time = eventually(field, || {
            site.get(WORKLOAD_CA).unwrap()["data"].get(field).map(unbase64).ok_or("not set")
        });
        let left = time.parse::<jiff::Timestamp>().unwrap().duration_since(jiff::Timestamp::now());
        assert!((90 * 24 - 1..=90 * 24 + 1).contains(&left.as_hours()), "{field} is in {left:#}");
        site.patch(WORKLOAD_CA, &json!({"data": {field: base64("2020-01-01T00:00:00Z")}})).unwrap();
    };
    until("both roots", || openssl::count(&entry(&site, "web-tls", "ca.crt")) == 2);
    assert_eq!(entry(&site, "web-tls", "tls.key"), key);
    end_wait("switch-at");
    let (key, chain) = await_new(&site, "web-tls", &key);
    openssl::verify(&chain, &old_root).unwrap_err();
    end_wait("retire-at");
    until("the old root to go", || !entry(&site, "web-tls", "ca.crt").contains(&old_root));
    assert_eq!(entry(&site, "web-tls", "tls.key"), key);
}

#[test]
fn step_ca_signs_it_and_an_install_without_rights_on_secrets_says_why_not() {
    let site = Site::empty();
    let step_ca = StepCa::init(&site.plane.address, 9443);
    step_ca.store_password(&site);
    site.upgrade(&step_ca.values(json!({})));
    let (_process, operator) = (step_ca.start(), site.replica(&[]));
    site.create(&at("shop", "services"), &service("web", "web-tls")).unwrap();
    let (_, chain) = await_new(&site, "web-tls", "");
    openssl::verify(&chain, &step_ca.api.roots).unwrap();
    assert_eq!(openssl::sans(&chain), "DNS:web.shop.svc, DNS:web.shop.svc.cluster.local");

    operator.stop();
    site.upgrade(include_str!("../../examples/values-no-secret-access.yaml"));
    let _operator = site.replica(&[]);
    assert_has(
        site.apply(&service("db", "db-tls").to_string(), &[]).unwrap(),
        &["`serviceSecrets.enabled` off"],
    );
}

#[test]
fn a_secret_that_cannot_be_kept_up_to_date_is_not_listed_as_valid() {
    let (site, operator) = Site::start("");
    for name in ["frozen", "edited", "replaced"] {
        site.create(&at("shop", "services"), &service(name, name)).unwrap();
        await_new(&site, name, "");
    }
    site.patch(&path("frozen"), &json!({"immutable": true})).unwrap();
    let saved = with(site.get(&path("replaced")).unwrap(), &json!({"metadata": {"resourceVersion": null}}));
    // One tool keeps only the data as it wants it, and the other the annotations too.
    let revert = || {
        site.patch(&path("edited"), &json!({"data": {"tls.crt": base64("reverted")}}))?;
        site.replace(&path("replaced"), &saved).map(drop)
    };
    without_failure(revert, || {
        site.gatehouse(&["ca", "rotate"]).unwrap();
        let row = |name: &str, parts: &[&str]| {
            eventually(name, || {
                let list = site.gatehouse(&["list", "-n", "shop"])?;
                has(list.lines().find(|line| line.contains(&format!("service/{name}"))).unwrap(), parts)
            });
        };
        row("frozen", &["Failing", "the Secret is immutable"]);
        row("edited", &["Failing", "something else keeps changing it"]);
        row("replaced", &["Stale", "differs from the trust bundle"]);
        let count = |state| operator.metric(&format!(r#"gatehouse_secret_certificates{{state="{state}"}}"#));
        until("the metric", || count("failing") + count("stale") == 3 && count("valid") == 0);
        let status = || site.gatehouse(&["status"]).unwrap_or_else(|report| report);
        eventually("status", || has(status(), &["frozen in shop (Failing)", "replaced in shop (Stale)"]));
    });
}

#[test]
fn status_and_renew_take_the_names_that_list_prints() {
    let (site, _operator) = Site::start("");
    site.make_admin("shop", "alice");
    let alice = |args: &[&str]| site.gatehouse_as("alice", args).map(|(output, _)| output);
    site.apply(&service("web", "web-tls").to_string(), &[]).unwrap();
    site.apply(&annotated(service("bad", "bad-tls"), &[(SANS, "db.billing.svc")]).to_string(), &[]).unwrap();
    let (mut key, _) = await_new(&site, "web-tls", "");
    site.patch(&path("web-tls"), &json!({"metadata": {"labels": {"team": "shop"}}})).unwrap();

    for name in [&["service/web", "-n", "shop"][..], &["shop/service/web"], &["shop/secret/web-tls"]] {
        assert_has(alice(&[&["status"], name].concat()).unwrap(), &["web.shop.svc", "valid until"]);
        assert_has(
            alice(&[&["renew"], name].concat()).unwrap(),
            &["Secret shop/secret/web-tls was issued serial"],
        );
        (key, _) = await_new(&site, "web-tls", &key);
    }
    assert_eq!(site.get(&path("web-tls")).unwrap()["metadata"]["labels"]["team"], "shop");
    eventually("the cause", || {
        has(alice(&["status", "shop/service/bad"]).unwrap_err(), &["namespace `billing`"])
    });
    assert_has(alice(&["renew", "shop/service/bad"]).unwrap_err(), &["no Secret to renew"]);
    assert_has(
        site.gatehouse(&["status", "service/web"]).unwrap_err(),
        &["no service/web in namespace `default`"],
    );

    // The same words have always meant this pod.
    site.namespace("service", &json!({}));
    site.create(&at("service", "pods"), &pod("web", "")).unwrap();
    assert_has(site.gatehouse(&["status", "service/web"]).unwrap_err(), &["the pod asks for no certificate"]);
}

#[test]
fn a_replicated_copy_is_left_alone_and_is_not_reported() {
    let (site, operator) = Site::start("");
    site.create(&at("shop", "services"), &service("web", "web-tls")).unwrap();
    let original = site.await_object(&path("web-tls"));
    site.enabled_namespace("edge");
    site.create(
        &at("edge", "services"),
        &json!({"metadata": {"name": "web"}, "spec": {"ports": [{"port": 443}]}}),
    )
    .unwrap();
    let annotations = &original["metadata"]["annotations"];
    let copies =
        [("edge", "web-tls", annotations), ("edge", "bare", &Value::Null), ("shop", "second", annotations)];
    let copies = copies.map(|(namespace, name, annotations)| {
        let metadata =
            json!({"name": name, "labels": original["metadata"]["labels"], "annotations": annotations});
        let copy = json!({"metadata": metadata, "type": original["type"], "data": original["data"]});
        (at(namespace, &format!("secrets/{name}")), site.create(&at(namespace, "secrets"), &copy).unwrap())
    });

    site.create(&at("shop", "services"), &service("later", "later-tls")).unwrap();
    until("both to count", || operator.metric(r#"gatehouse_secret_certificates{state="valid"}"#) == 2);
    site.await_status(&["ok       Services' Secrets", "2 valid"]);
    assert!(!site.gatehouse(&["list", "-A"]).unwrap().contains("secret/"));
    for (path, created) in copies {
        assert_eq!(site.get(&path).unwrap(), created);
    }
}
