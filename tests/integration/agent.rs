//! The agent, run with the environment that the webhook gave it.

use std::os::unix::fs::PermissionsExt;

use rustix::process::Signal;

use crate::{
    local_pod::LocalPod,
    support::{
        assert_has,
        kube::{NAME, annotated, at, pod},
        openssl,
        process::{Daemon, run, tool},
        site::Site,
        until,
    },
};

#[test]
fn writes_every_key_type_in_every_format() {
    let (site, _operator) = Site::start("");
    for (key_type, shown) in
        [("", "P-256"), ("ec-p384", "P-384"), ("rsa-2048", "(2048 bit)"), ("ed25519", "ED25519")]
    {
        let annotations = [
            ("gatehouse.dev/key-type", key_type),
            ("gatehouse.dev/formats", "pkcs12, Combined-PEM,"),
            ("gatehouse.dev/pkcs12-password", "s3$(cret)"),
            ("autocert.step.sm/mode", "0640"),
        ];
        let pod = LocalPod::create(
            &site,
            &annotated(pod(&format!("web-{key_type}1"), "web.shop.svc"), &annotations),
        );
        pod.bootstrap().unwrap();
        let [chain, key, roots] = ["site.crt", "site.key", "root.crt"].map(|name| pod.certs.read(name));
        openssl::verify(&chain, &roots).unwrap();
        assert_has(openssl::show(&chain), &[shown]);
        assert!(openssl::is_key_of(&key, &chain));
        assert_eq!(pod.certs.read("site.pem"), format!("{key}{chain}"));
        assert_eq!(
            std::fs::metadata(pod.certs.path("site.key")).unwrap().permissions().mode() & 0o777,
            0o640
        );

        let [keys, trust] = ["keystore.p12", "truststore.p12"].map(|name| pod.certs.path(name));
        let open = |store: &str| {
            run(tool("openssl").args(["pkcs12", "-noenc", "-passin", "pass:s3$(cret)", "-in", store]))
                .unwrap()
        };
        assert!(openssl::is_key_of(&open(&keys), &chain) && openssl::count(&open(&keys)) == 2);
        assert_has(open(&trust), &[&roots]);
        let keytool = |action: &[&str], store: &str| {
            run(tool("keytool").args(action).args(["-storepass", "s3$(cret)", "-keystore", store])).unwrap()
        };
        assert_has(keytool(&["-list", "-v"], &keys), &["PrivateKeyEntry", "chain length: 2"]);
        // Only a command that uses the key shows that Java can read it.
        assert_has(keytool(&["-certreq", "-alias", "site"], &keys), &["CERTIFICATE REQUEST"]);
        assert_has(keytool(&["-list"], &trust), &["trustedCertEntry"]);
    }
}

#[test]
fn renews_with_a_new_key_on_sighup_and_stops_on_sigterm() {
    let (site, operator) = Site::start("");
    let pod = LocalPod::create(&site, &pod("web", "web.shop.svc"));
    // What a bootstrapper that was cut short leaves behind.
    pod.certs.write("site.crt", openssl::certificate("/CN=half", None, &[openssl::P256]).pem);
    let (half, mut renewer) = (pod.certs.read("site.crt"), pod.renewer());
    let first = pod.await_certificate(&half);
    renewer.await_log(&["got a certificate"]);
    let old_key = pod.certs.read("site.key");

    renewer.signal(Signal::HUP);
    let second = pod.await_certificate(&first);
    assert!(
        !openssl::is_key_of(&old_key, &second) && openssl::is_key_of(&pod.certs.read("site.key"), &second)
    );
    assert_eq!(operator.metric(r#"gatehouse_issuances_total{credential="certificate",outcome="issued"}"#), 1);
    renewer.signal(Signal::TERM);
    assert!(renewer.await_exit().success());
}

#[test]
fn says_why_it_has_no_certificate() {
    let (site, _operator) = Site::start("");
    let pod = LocalPod::create(&site, &pod("web", "web.shop.svc"));
    let other_root =
        run(pod.command("bootstrap").env("STEP_FINGERPRINT", "abcd").env("GATEHOUSE_PATIENCE", "0s"));
    assert_has(other_root.unwrap_err(), &["no root has this fingerprint"]);

    site.authority.set_cut(true);
    let mut waiting = Daemon::start(&mut pod.command("bootstrap"));
    until("a retry", || waiting.log().matches("can't get a certificate yet").count() > 1);
    waiting.signal(Signal::TERM);
    assert!(!waiting.await_exit().success());
    site.authority.set_cut(false);

    site.patch(
        &at("shop", "pods/web"),
        &serde_json::json!({"metadata": {"annotations": {NAME: "db.billing.svc"}}}),
    )
    .unwrap();
    assert_has(pod.bootstrap().unwrap_err(), &["belongs to namespace `billing`"]);
}

#[test]
fn recovers_from_an_outage_longer_than_a_certificate_lives() {
    let (site, _operator) = Site::start("config: {certLifetime: 6s}");
    let pod = LocalPod::create(&site, &pod("web", "web.shop.svc"));
    let mut renewer = pod.renewer();
    pod.await_certificate(&pod.await_certificate(""));

    site.authority.set_cut(true);
    assert!(!renewer.await_exit().success());
    let expired = pod.certs.read("site.crt");
    until("the expiry", || {
        openssl::verify(&expired, &site.bundle("shop")).is_err_and(|why| why.contains("expired"))
    });
    // The kubelet starts it again, and now it holds on.
    let mut renewer = pod.renewer();
    until("retries", || renewer.log().matches("can't get a certificate yet").count() > 2);
    site.authority.set_cut(false);
    pod.await_certificate(&expired);
    assert!(renewer.is_running());
}
