//! Each row of the internal-domain table, and each gap that Gardener's own validator has.

use serde_json::{Value, json};

use crate::{
    limits::Caller,
    support::{
        kube::{assert_refused, at, await_refusal, with},
        project,
        site::Site,
    },
};

const DOMAIN: &str = "dns.gardener.cloud/domain";
const PROVIDER: &str = "dns.gardener.cloud/provider";
const SHOOTS: &str = "/apis/core.gardener.cloud/v1beta1/namespaces/shop/shoots";

fn secret(name: &str) -> Value {
    json!({"metadata": {"name": name, "labels": {"gardener.cloud/role": "internal-domain"}, "annotations": {DOMAIN: "a.example.com", PROVIDER: "aws"}}})
}

fn annotations(annotations: &Value) -> Value {
    json!({"metadata": {"annotations": annotations}})
}

#[test]
fn a_namespace_has_one_complete_secret() {
    let site = Site::install("");
    for name in ["garden", "seed-a", "seed-old"] {
        site.namespace(name, &json!({}));
    }
    site.create(&at("seed-old", "secrets"), &with(secret("broken"), &annotations(&Value::Null))).unwrap();
    let _operator = site.replica(&[]);

    for namespace in ["garden", "seed-a"] {
        let (secrets, first) = (at(namespace, "secrets"), at(namespace, "secrets/first"));
        let plain =
            site.create(&secrets, &with(secret("plain"), &json!({"metadata": {"labels": null}}))).unwrap();
        assert_refused(
            site.create(&secrets, &with(secret("first"), &annotations(&Value::Null))),
            422,
            &[DOMAIN, PROVIDER],
        );
        assert_refused(
            site.create(&secrets, &with(secret("first"), &annotations(&json!({DOMAIN: ""})))),
            422,
            &[DOMAIN],
        );
        assert_refused(
            site.create(&secrets, &with(secret("first"), &annotations(&json!({PROVIDER: null})))),
            422,
            &[PROVIDER],
        );
        site.create(&secrets, &secret("first")).unwrap();

        assert_refused(site.create(&secrets, &secret("first")), 409, &["already exists"]);
        assert_refused(site.create(&secrets, &secret("plain")), 409, &["already exists"]);
        assert_refused(
            site.create(&secrets, &secret("second")),
            403,
            &["already has the internal-domain Secret `first`"],
        );
        assert_refused(
            site.replace(&at(namespace, "secrets/plain"), &with(plain, &secret("plain"))),
            403,
            &["only one"],
        );
        for key in [DOMAIN, PROVIDER] {
            assert_refused(site.patch(&first, &annotations(&json!({key: null}))), 422, &[key]);
        }
        // There is no Shoot kind, so nothing depends on the domain.
        site.patch(&first, &annotations(&json!({DOMAIN: "b.example.com"}))).unwrap();
        site.delete(&first).unwrap();
        site.patch(&at(namespace, "secrets/plain"), &secret("plain")).unwrap();
    }

    site.define("core.gardener.cloud", "Shoot", &[("v1beta1", true)]);
    site.create(SHOOTS, &json!({"apiVersion": "core.gardener.cloud/v1beta1", "kind": "Shoot", "metadata": {"name": "s"}, "spec": {"seedName": "old"}})).unwrap();
    site.patch(&at("seed-old", "secrets/broken"), &secret("broken")).unwrap();
    for name in ["one", "two"] {
        site.create(&at("shop", "secrets"), &with(secret(name), &annotations(&Value::Null))).unwrap();
    }
}

#[test]
fn the_domain_stays_while_shoots_use_it() {
    let (site, _operator) = Site::start("");
    site.kubectl(&["apply", "-f", &project("examples/internal-domain.yaml")]).unwrap();
    for namespace in ["seed-a", "seed-b"] {
        site.namespace(namespace, &json!({}));
        site.create(&at(namespace, "secrets"), &secret("internal-domain")).unwrap();
    }
    site.define("core.gardener.cloud", "Shoot", &[("v1", false), ("v1beta1", true)]);
    site.create(SHOOTS, &json!({"apiVersion": "core.gardener.cloud/v1beta1", "kind": "Shoot", "metadata": {"name": "dev"}, "spec": {"seedName": "a"}})).unwrap();
    let path = |namespace| at(namespace, "secrets/internal-domain");
    let (other_domain, no_label) =
        (annotations(&json!({DOMAIN: "b.example.com"})), json!({"metadata": {"labels": null}}));

    for (namespace, place) in [("garden", "exist,"), ("seed-a", "on seed `a`")] {
        assert_refused(site.delete(&path(namespace)), 403, &["can't delete", place, "shop/dev"]);
        assert_refused(site.delete(&at(namespace, "secrets")), 403, &["can't delete"]);
        assert_refused(site.patch(&path(namespace), &other_domain), 403, &["can't change the domain", place]);
        assert_refused(site.patch(&path(namespace), &no_label), 403, &["can't remove the label", place]);
        site.patch(&path(namespace), &annotations(&json!({PROVIDER: "gcp", "dns.gardener.cloud/zone": "z"})))
            .unwrap();
    }
    site.patch(&path("seed-b"), &other_domain).unwrap();
    site.delete(&path("seed-b")).unwrap();

    site.delete(&format!("{SHOOTS}/dev")).unwrap();
    site.patch(&path("seed-a"), &no_label).unwrap();
    let rules = site.revoke("list", "shoots");
    assert_refused(
        site.delete(&path("garden")),
        500,
        &["can't look up shoots.core.gardener.cloud", "forbidden"],
    );
    site.set_rules(&rules);
    crate::support::eventually("the delete", || site.delete(&path("garden")));
}

/// The selectors keep these from a real API server's calls, so they are sent directly.
#[test]
fn allows_what_is_not_its_business_and_denies_what_it_cannot_read() {
    let (site, _operator) = Site::start("");
    let caller = Caller::new(&site, None);
    let incomplete = json!({"kind": {"kind": "Secret"}, "namespace": "garden", "object": {"metadata": {"labels": {"gardener.cloud/role": "internal-domain"}}}});
    for (change, code) in [
        (json!({}), json!(422)),
        (json!({"kind": {"kind": "ConfigMap"}}), Value::Null),
        (json!({"subResource": "status"}), Value::Null),
        (json!({"namespace": "shop"}), Value::Null),
        (json!({"operation": "CONNECT"}), Value::Null),
        (json!({"object": {"metadata": 3}}), json!(500)),
        (json!({"operation": "DELETE"}), json!(500)),
    ] {
        let response = caller
            .review("/webhooks/admission/validate-internal-domain", &with(incomplete.clone(), &change))
            .unwrap();
        assert_eq!(
            (&response["allowed"], &response["status"]["code"]),
            (&json!(code.is_null()), &code),
            "{change}"
        );
    }
}

#[test]
fn guards_whatever_the_config_names() {
    let guard = "{labelKey: role, labelValue: zone, domainAnnotation: name, providerAnnotation: dns, namespace: shop, dependents: {resource: services}}";
    let (site, _operator) = Site::start(&format!("config: {{internalDomain: {guard}}}"));
    let secret =
        json!({"metadata": {"name": "zone", "labels": {"role": "zone"}, "annotations": {"name": "a"}}});
    await_refusal(&["the annotation `dns`"], || site.dry_run(&at("shop", "secrets"), &secret));
    site.create(&at("shop", "secrets"), &with(secret, &annotations(&json!({"dns": "b"})))).unwrap();
    assert_refused(
        site.delete(&at("shop", "secrets/zone")),
        403,
        &["while services exist", "default/kubernetes"],
    );
}
