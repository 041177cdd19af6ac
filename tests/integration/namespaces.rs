//! The namespace protector.

use serde_json::json;

use crate::support::{
    eventually,
    kube::{NAMESPACES, assert_refused, at, await_refusal},
    project,
    site::Site,
};

fn path(name: &str) -> String {
    format!("{NAMESPACES}/{name}")
}

fn protected_site(values: &str) -> (Site, crate::support::operator::Operator) {
    let (site, operator) = Site::start(values);
    await_refusal(&["holds Gatehouse and its CA"], || site.dry_delete(&path("gatehouse")));
    (site, operator)
}

#[test]
fn the_label_and_the_example_kinds_protect_a_namespace() {
    let (site, _operator) = protected_site(
        &std::fs::read_to_string(project("examples/values-namespace-protection.yaml")).unwrap(),
    );
    site.kubectl(&["apply", "-f", &project("examples/namespace-protection.yaml")]).unwrap();
    let allow = json!({"metadata": {"annotations": {"gatehouse.dev/allow-deletion": "true"}}});

    site.patch(&path("billing"), &allow).unwrap();
    assert_refused(
        site.delete(&path("billing")),
        403,
        &["kubectl label namespace billing gatehouse.dev/protected-"],
    );
    site.patch(&path("billing"), &json!({"metadata": {"labels": {"gatehouse.dev/protected": null}}}))
        .unwrap();
    site.delete(&path("billing")).unwrap();

    assert_refused(
        site.delete(&path("archive")),
        403,
        &["persistentvolumeclaims (ledgers)", "gatehouse.dev/allow-deletion=true"],
    );
    site.patch(&path("archive"), &allow).unwrap();
    site.delete(&path("archive")).unwrap();
    site.await_gone(&path("archive"));
    site.await_gone(&at("archive", "persistentvolumeclaims/ledgers"));
}

#[test]
fn configurations_protect_a_namespace_at_whichever_version_is_served() {
    let (site, _operator) = protected_site("namespaceProtection: {enabled: true}");
    site.dry_delete(&path("shop")).unwrap();
    site.define("terraform.appvia.io", "Configuration", &[("v1alpha1", false), ("v2", true)]);
    site.dry_delete(&path("shop")).unwrap();

    site.namespace("infra", &json!({}));
    for name in ["a", "b", "c", "d"] {
        let configuration = json!({"apiVersion": "terraform.appvia.io/v2", "kind": "Configuration", "metadata": {"name": name}});
        site.create("/apis/terraform.appvia.io/v2/namespaces/infra/configurations", &configuration).unwrap();
    }
    assert_refused(
        site.delete(&path("infra")),
        403,
        &["configurations.terraform.appvia.io (a, b, c and more)"],
    );

    let rules = site.revoke("list", "configurations");
    assert_refused(
        site.delete(&path("shop")),
        500,
        &["can't tell whether namespace `shop` holds configurations", "forbidden"],
    );
    site.set_rules(&rules);
    eventually("the delete", || site.delete(&path("shop")));
}

#[test]
fn a_failed_discovery_denies() {
    let (site, _operator) = protected_site("namespaceProtection: {enabled: true}");
    // An aggregated API whose Service does not exist.
    let spec = json!({"group": "terraform.appvia.io", "version": "v1", "groupPriorityMinimum": 1, "versionPriority": 1, "service": {"namespace": "shop", "name": "absent"}});
    site.create(
        "/apis/apiregistration.k8s.io/v1/apiservices",
        &json!({"metadata": {"name": "v1.terraform.appvia.io"}, "spec": spec}),
    )
    .unwrap();
    await_refusal(&["can't tell whether namespace `shop` holds", "unavailable"], || {
        site.dry_delete(&path("shop"))
    });
}
