//! Moving off cert-manager while its certificates are in use. The tests do cert-manager's part with openssl.

use std::{
    net::TcpListener,
    path::Path,
    process::Command,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use serde_json::{Value, json};

use crate::{
    ca_injection::{VALIDATING, call, configuration, identity, serve},
    secrets::{SANS, asking},
    service_secrets::{await_new, entry, path},
    support::{
        Scratch, assert_has, base64, eventually, has,
        kube::{Kube, annotated, at, with},
        openssl::{self, CA, P256, Pair},
        process::{feed, gatehouse, run, tool},
        project,
        site::Site,
        traffic::without_failure,
        unbase64, until,
    },
};

const INJECTION: &str = "config: {caInjection: {enabled: true}}";

/// A webhook behind the Service of its name. It goes on serving its first certificate for every other call, like a
/// replica that does not reload, until it `has_restarted`.
struct Hook {
    name: &'static str,
    port: u16,
    root: Pair,
    old: Pair,
    has_restarted: Arc<AtomicBool>,
}

impl Hook {
    fn start(site: &Site, name: &'static str) -> Self {
        // Most charts have a self-signed leaf with an empty subject.
        let root = (name != "hook-first")
            .then(|| openssl::certificate(&format!("/CN=CA of {name}"), None, &[P256, CA]));
        let old = issue(site, name, root.as_ref());
        let root = root.unwrap_or_else(|| old.clone());
        let spec = json!({"type": "ExternalName", "externalName": site.plane.address});
        site.create(&at("shop", "services"), &json!({"metadata": {"name": name}, "spec": spec})).unwrap();
        let listener = TcpListener::bind((site.plane.address.as_str(), 0)).unwrap();
        let hook = Self {
            name,
            port: listener.local_addr().unwrap().port(),
            root,
            old,
            has_restarted: Arc::default(),
        };
        let (kube, old, has_restarted) = (Kube::clone(site), hook.old.clone(), hook.has_restarted.clone());
        std::thread::spawn(move || {
            for (socket, is_stale) in listener.incoming().flatten().zip([true, false].into_iter().cycle()) {
                let is_stale = is_stale && !has_restarted.load(Ordering::Relaxed);
                serve(socket, &if is_stale { old.clone() } else { identity(&kube, name) }).ok();
            }
        });
        hook
    }

    fn configuration(&self) -> Value {
        let service = json!({"namespace": "shop", "name": self.name, "port": self.port});
        let hook = with(
            configuration("")["webhooks"][0].take(),
            &json!({"clientConfig": {"url": null, "service": service}}),
        );
        let annotations = json!({"cert-manager.io/inject-ca-from": format!("shop/{}", self.name)});
        let metadata = json!({"name": self.name, "annotations": annotations});
        json!({"apiVersion": "admissionregistration.k8s.io/v1", "kind": "ValidatingWebhookConfiguration", "metadata": metadata, "webhooks": [hook]})
    }

    /// What its chart has.
    fn manifests(&self) -> String {
        let object = |kind, spec| json!({"apiVersion": "cert-manager.io/v1", "kind": kind, "metadata": {"name": self.name}, "spec": spec});
        let spec = json!({"secretName": self.name, "issuerRef": {"name": self.name}, "dnsNames": [self.name, format!("{}.shop.svc", self.name)]});
        format!(
            "{}\n---\n{}\n---\n{}\n",
            object("Issuer", json!({"selfSigned": {}})),
            object("Certificate", spec),
            self.configuration()
        )
    }

    /// The converted Secret, and the converted configuration.
    fn converted(&self) -> [String; 2] {
        let (manifests, notes) = feed(gatehouse().arg("convert"), self.manifests()).unwrap();
        assert_has(notes, &["needs a grant", "label namespace shop", "caInjection.enabled"]);
        manifests.split("---\n").skip(1).map(String::from).collect::<Vec<_>>().try_into().unwrap()
    }

    fn inject_as_cert_manager(&self, site: &Site) {
        let change = json!([{"op": "add", "path": "/webhooks/0/clientConfig/caBundle", "value": base64(&self.root.pem)}]);
        site.patch(&format!("{VALIDATING}/{}", self.name), &change).unwrap();
    }

    fn bundle(&self, site: &Site) -> String {
        let hook = site.get(&format!("{VALIDATING}/{}", self.name)).unwrap()["webhooks"][0].take();
        hook["clientConfig"].get("caBundle").map(unbase64).unwrap_or_default()
    }
}

/// Makes the Secret `name`, with a certificate for the Service of that name.
fn issue(site: &Site, name: &str, root: Option<&Pair>) -> Pair {
    let names = format!("subjectAltName=critical,DNS:{name}.shop.svc");
    let extensions = ["-addext", &names, "-addext", "basicConstraints=critical,CA:FALSE"];
    let leaf = openssl::certificate("/", root, &[P256, &extensions]);
    let data = json!({"tls.crt": leaf.pem, "tls.key": leaf.key, "ca.crt": root.unwrap_or(&leaf).pem});
    site.create(
        &at("shop", "secrets"),
        &json!({"metadata": {"name": name}, "type": "kubernetes.io/tls", "stringData": data}),
    )
    .unwrap();
    leaf
}

fn progress(site: &Site, secret: &str) -> Value {
    let noted = site.get(&path(secret)).unwrap()["metadata"]["annotations"]["gatehouse.dev/takeover"].take();
    noted.as_str().unwrap_or_default().parse().unwrap_or_default()
}

/// Shortens the time that kubelets get, since there is none.
fn skip_sync(site: &Site, secret: &str) {
    let scheduled = eventually("the schedule", || {
        Some(progress(site, secret)).filter(|it| it["switchAt"].is_string()).ok_or("none")
    });
    let due =
        with(scheduled, &json!({"switchAt": jiff::Timestamp::now() + Duration::from_secs(2)})).to_string();
    site.patch(&path(secret), &annotated(json!({}), &[("gatehouse.dev/takeover", &due)])).unwrap();
}

#[test]
fn a_live_webhook_fails_no_call_in_whichever_order_its_objects_are_applied() {
    let (site, operator) = Site::start(INJECTION);
    let hooks = ["secret-first", "hook-first"].map(|name| Hook::start(&site, name));
    for hook in &hooks {
        site.apply(&hook.configuration().to_string(), &[]).unwrap();
        hook.inject_as_cert_manager(&site);
    }
    let both = || call(&site).and_then(|count| (count == 2).then_some(()).ok_or("not called".into()));
    eventually("the hooks", both);
    let (ours, apply) =
        (site.bundle("shop"), |manifest: &str| site.apply(manifest, &["--namespace=shop"]).unwrap());

    let _operator = without_failure(both, || {
        let [[first_secret, late_hook], [late_secret, first_hook]] = hooks.each_ref().map(Hook::converted);
        apply(&first_secret);
        apply(&first_hook);
        site.await_event(
            "shop",
            "TakeoverWaiting",
            &["ValidatingWebhookConfiguration secret-first lacks Gatehouse's root"],
        );
        assert_eq!(entry(&site, "secret-first", "ca.crt"), hooks[0].root.pem.clone() + &ours);
        until("our root", || hooks[1].bundle(&site).starts_with(&ours));

        operator.stop();
        let operator = site.replica(&[]);
        apply(&late_hook);
        apply(&late_secret);
        until("a schedule", || progress(&site, "hook-first")["switchAt"].is_string());
        operator.stop();
        let operator = site.replica(&[]);
        for hook in &hooks {
            assert_eq!(entry(&site, hook.name, "tls.key"), hook.old.key);
            skip_sync(&site, hook.name);
            openssl::verify(&await_new(&site, hook.name, &hook.old.key).1, &ours).unwrap();
            assert_eq!(entry(&site, hook.name, "ca.crt"), ours.clone() + &hook.root.pem);
            assert_eq!(site.get(&path(hook.name)).unwrap()["type"], "kubernetes.io/tls");
        }
        site.await_renewals(1);

        // What one namespace says about another's server counts for nothing.
        site.enabled_namespace("other");
        let forged = site.get(&path("hook-first")).unwrap()["metadata"]["annotations"].take();
        let forged =
            with(asking("it", &[]), &json!({"metadata": {"namespace": "other", "annotations": forged}}));
        let ended = [("gatehouse.dev/former-ca-until", "2020-01-01T00:00:00Z")];
        site.create(&at("other", "secrets"), &annotated(forged, &ended)).unwrap();
        hooks[0].has_restarted.store(true, Ordering::Relaxed);
        let look_again = |hook: &Hook| {
            let annotation = annotated(json!({}), &[("look", "again")]);
            site.patch(&format!("{VALIDATING}/{}", hook.name), &annotation).unwrap();
        };
        look_again(&hooks[1]);
        site.await_renewals(2);
        site.patch(&path("secret-first"), &annotated(json!({}), &ended)).unwrap();
        look_again(&hooks[0]);
        until("the old CA to go", || {
            hooks[0].bundle(&site) == ours && entry(&site, "secret-first", "ca.crt") == ours
        });
        assert!(hooks[1].bundle(&site).ends_with(&hooks[1].root.pem));
        operator
    });
}

#[test]
fn helm_3_and_4_move_a_chart_through_the_post_renderer() {
    let (site, _operator) = Site::start(INJECTION);
    let (home, binary) = (Scratch::new(), gatehouse().get_program().to_owned());
    let helm = |program: &str| {
        let mut command: Command = site.aimed(tool(program));
        let folder = Path::new(&binary).parent().unwrap().display();
        let search = format!("{folder}:{}:{}", project(".tools/bin"), std::env::var("PATH").unwrap());
        command.env("PATH", search).env("HELM_DATA_HOME", home.path(""));
        command
    };
    run(helm("helm").args(["plugin", "install", &project("examples/helm-plugin")])).unwrap();
    for (count, (program, name)) in (1..).zip([("helm3", "three"), ("helm", "four")]) {
        let (hook, chart) = (Hook::start(&site, name), Scratch::new());
        chart.write("Chart.yaml", "{apiVersion: v2, name: it, version: 1.0.0}");
        std::fs::create_dir(chart.path("templates")).unwrap();
        let upgrade = |flags: &[&str]| {
            run(helm(program).args(["upgrade", "--install", "-n", "shop", name, &chart.path("")]).args(flags))
                .unwrap()
        };
        // This cluster has no CRDs for the rest.
        chart.write("templates/it.yaml", hook.configuration().to_string());
        upgrade(&[]);
        hook.inject_as_cert_manager(&site);
        let called = || call(&site).and_then(|seen| (seen == count).then_some(()).ok_or("not called".into()));
        eventually("the hook", called);

        without_failure(called, || {
            chart.write("templates/it.yaml", hook.manifests());
            let flags =
                ["--take-ownership", "--post-renderer", "gatehouse", "--post-renderer-args", "convert"];
            upgrade(&flags);
            skip_sync(&site, name);
            let (key, _) = await_new(&site, name, &hook.old.key);
            upgrade(&flags);
            site.await_renewals(1);
            assert_eq!(entry(&site, name, "tls.key"), key);
        });
    }
}

#[test]
fn the_old_key_stays_for_whatever_would_reject_the_new_one() {
    let root = openssl::certificate("/CN=Database CA", None, &[P256, CA]);
    let (site, _operator) =
        Site::start(&json!({"config": {"trust": {"additionalRoots": [root.pem]}}}).to_string());
    let label = |name: &str, more: &[(&str, &str)]| {
        let change = annotated(asking(name, &[(SANS, &format!("{name}.shop.svc"))]), more);
        site.patch(&path(name), &change).unwrap();
    };
    let [db, client] = ["db", "client"].map(|name| issue(&site, name, Some(&root)));
    label("db", &[]);
    site.await_event("shop", "TakeoverWaiting", &["Secret `client` trusts the old CA"]);
    label("client", &[(SANS, "db.billing.svc")]);
    site.await_event("shop", "CertificateRefused", &["namespace `billing`"]);
    assert_eq!(entry(&site, "client", "ca.crt"), root.pem);

    label("client", &[(SANS, "other.shop.svc")]);
    site.await_event("shop", "TakeoverWaiting", &["clients may call `client.shop.svc`"]);
    site.patch(&path("client"), &json!({"stringData": {"keystore.jks": "old"}})).unwrap();
    site.await_event("shop", "TakeoverWaiting", &["the app may read `keystore.jks`"]);
    site.patch(&path("client"), &json!({"data": {"keystore.jks": null}})).unwrap();
    label("client", &[("gatehouse.dev/inject-ca", "true")]);
    eventually("the cause", || {
        has(
            site.gatehouse(&["list", "-n", "shop"])?,
            &["`caInjection.enabled` is off", "is being taken over"],
        )
    });
    site.gatehouse(&["ca", "rotate"]).unwrap();
    until("the next root", || {
        ["db", "client"].map(|name| openssl::count(&entry(&site, name, "ca.crt"))) == [3, 3]
    });
    skip_sync(&site, "db");
    let (_, chain) = await_new(&site, "db", &db.key);
    openssl::verify(&chain, &entry(&site, "client", "ca.crt")).unwrap();
    openssl::verify(&entry(&site, "client", "tls.crt"), &entry(&site, "db", "ca.crt")).unwrap();
    assert_eq!(entry(&site, "client", "tls.key"), client.key);
    site.gatehouse(&["renew", "shop/secret/client"]).unwrap();
    await_new(&site, "client", &client.key);
}

#[test]
fn a_client_that_holds_only_the_old_ca_keeps_it_for_as_long_as_its_server_may_need_it() {
    let (site, _operator) = Site::start("");
    let root = openssl::certificate("/CN=Database CA", None, &[P256, CA]);
    let others = openssl::certificate("/CN=Public", None, &[P256, CA]).pem.repeat(100);
    issue(&site, "db", Some(&root));
    let client = json!({"metadata": {"name": "client"}, "stringData": {"ca.crt": others + &root.pem}});
    site.create(&at("shop", "secrets"), &client).unwrap();
    let label =
        |name: &str| site.patch(&path(name), &asking(name, &[(SANS, &format!("{name}.shop.svc"))])).unwrap();
    label("db");
    site.await_event("shop", "TakeoverWaiting", &["Secret `client` trusts the old CA"]);
    label("client");
    await_new(&site, "client", "");
    assert_has(entry(&site, "client", "ca.crt"), &[&root.pem, &site.bundle("shop")]);
    site.await_event("shop", "TakeoverScheduled", &["beside the old CA"]);
}

#[test]
fn the_old_ca_comes_back_when_the_apply_that_moves_a_hook_empties_its_placeholder() {
    let (site, _operator) = Site::start(INJECTION);
    let hook = Hook::start(&site, "placeholder");
    let mut shipped = hook.configuration();
    shipped["webhooks"][0]["clientConfig"]["caBundle"] = "Cg==".into();
    site.apply(&shipped.to_string(), &[]).unwrap();
    hook.inject_as_cert_manager(&site);
    site.await_renewals(2);
    site.apply(&hook.converted()[1], &[]).unwrap();
    let ours = site.bundle("shop");
    eventually("both CAs", || has(hook.bundle(&site), &[&ours, &hook.root.pem]));
    site.await_event("default", "FormerCAKept", &["`CA of placeholder`"]);
}
