//! Vault as companies run it: behind a standby, with mTLS, with several issuers, and set up wrongly.

use serde_json::json;

use crate::{
    ca::tls_secret,
    support::{
        assert_has,
        openssl::{self, CA, P256},
        site::Site,
        standby::Standby,
        text, until,
        vault::Vault,
    },
    vault::{await_failure, install, intermediate},
};

#[test]
fn follows_a_standby_through_passing_errors_and_only_to_a_node_that_it_can_verify() {
    let site = Site::empty();
    let (vault, host) = (Vault::start(&site.plane), &site.plane.address);
    let name = ["-addext", &format!("subjectAltName=IP:{host}")];
    let node = |ca| openssl::certificate("/CN=node", ca, &[P256, &name]);
    let standby = Standby::start(host, &node(Some(&vault.server_ca)), &[412, 500, 307]);
    let [stranger, circle] = [None, Some(&vault.server_ca)].map(|ca| Standby::start(host, &node(ca), &[307]));
    circle.point_to(&circle.url);
    standby.point_to(&vault.url.replace("https", "http"));
    install(&site, &vault, &json!({"address": standby.url}));
    let _operator = site.replica(&[]);
    await_failure(&site, &["Vault redirects to `http://", "which is not HTTPS"]);
    standby.point_to(&stranger.url);
    await_failure(&site, &[&format!("redirects to `{}`", stranger.url), "is not trusted"]);
    standby.point_to(&circle.url);
    await_failure(&site, &["keeps redirecting", "api_addr"]);
    standby.point_to(&vault.url);
    until("an intermediate", || !intermediate(&site).is_empty());
    assert_eq!(vault.count("pki"), 2, "the root and one intermediate");
}

#[test]
fn takes_a_self_signed_listener_a_client_certificate_and_a_named_issuer() {
    let site = Site::empty();
    let vault = Vault::empty(&site.plane.address, true).set_up(&site.plane);
    let request =
        json!({"common_name": "Named Root", "key_type": "ec", "ttl": "8760h", "issuer_name": "clusters"});
    let named = vault.write("pki/root/rotate/internal", &request)["data"]["certificate"].take();
    vault.allow("pki/issuer/clusters/sign-intermediate");
    let other = openssl::certificate("/CN=Vault server CA", None, &[P256, CA]).pem;
    for (change, cause) in
        [(json!({"caBundle": other}), "is not trusted"), (json!({}), "ca.vault.clientCertSecretName")]
    {
        install(&site, &vault, &change);
        let operator = site.replica(&[]);
        await_failure(&site, &[cause]);
        operator.stop();
    }

    install(&site, &vault, &json!({"issuer": "clusters", "clientCertSecretName": "to-vault"}));
    let _operator = site.replica(&[]);
    await_failure(&site, &["Secret gatehouse/to-vault", "does not exist"]);
    let usage = ["-addext", "extendedKeyUsage=clientAuth"];
    let client = openssl::certificate("/CN=gatehouse", Some(&vault.server_ca), &[P256, &usage]);
    site.apply(&tls_secret("to-vault", &client.pem, &client.key, ""), &[]).unwrap();
    assert_eq!(site.bundle("shop").trim(), text(&named));
    until("the fault to clear", || !site.status().contains("CA source"));
}

#[test]
fn blames_the_role_only_when_it_is_the_cause_and_leaves_one_useless_certificate() {
    let site = Site::empty();
    let vault = Vault::start(&site.plane);
    let shallow = json!({"common_name": "Shallow", "key_type": "ec", "ttl": "8760h", "max_path_length": 0});
    let shallow = vault.write("pki/root/rotate/internal", &shallow);
    vault.write("pki/config/issuers", &json!({"default": shallow["data"]["issuer_id"]}));
    vault.review_with(&site.plane, &site.token("default", "default", &["no longer accepted"], None));
    install(&site, &vault, &json!({}));
    let operator = site.replica(&[]);
    await_failure(&site, &["could not check the operator's token", "token_reviewer_jwt"]);
    vault.review_with(&site.plane, &site.token("default", "default", &[], None));
    await_failure(&site, &["has a path length of 0"]);
    assert!(!operator.log().contains("role `"), "{}", operator.log());

    // The engine's issuer is an intermediate, and the engine lacks the root.
    let root = openssl::certificate("/CN=Offline", None, &[P256, CA]);
    let issuer = openssl::certificate("/CN=In Vault", Some(&root), &[P256, CA]);
    let imported = vault.write("pki/issuers/import/bundle", &json!({"pem_bundle": issuer.key + &issuer.pem}));
    let before = vault.count("pki");
    vault.write("pki/config/issuers", &json!({"default": imported["data"]["imported_issuers"][0]}));
    await_failure(
        &site,
        &["the certificate that signed `In Vault` is missing", "asked again only after 10m"],
    );
    let checks = || operator.log().matches("checked Vault").count();
    let so_far = checks();
    until("the next check", || checks() > so_far);
    site.await_renewals(1);
    assert_eq!(vault.count("pki"), before + 1);

    vault.write("pki/issuers/import/cert", &json!({"pem_bundle": root.pem}));
    assert_eq!(site.bundle("shop"), root.pem);
    assert_has(openssl::show(&intermediate(&site)), &["In Vault"]);
}
