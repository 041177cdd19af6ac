//! The rules that managed platforms enforce, each enforced here by the same means.

use serde_json::{Value, json};

use crate::support::{
    assert_has, eventually, items,
    kube::{MUTATING, VALIDATING, at, await_refusal, pod, with},
    site::{DEPLOYMENT, OPERATOR_USER, Site},
    space::with_container,
};

/// OpenShift's `restricted-v2` refuses a user outside the namespace's range.
const USER_RANGE: &str = r#"
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata: {name: range}
spec:
  matchConstraints:
    resourceRules: [{apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [CREATE]}]
  validations:
    - message: the user is outside the range
      expression: >-
        object.spec.?securityContext.?runAsUser.orValue(1000680000) >= 1000680000 &&
        (object.spec.containers + object.spec.?initContainers.orValue([])).all(container,
          container.?securityContext.?runAsUser.orValue(1000680000) >= 1000680000)
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata: {name: range}
spec: {policyName: range, validationActions: [Deny]}
"#;

#[test]
fn neither_operator_nor_agent_names_a_user_outside_an_assigned_range() {
    let (site, _operator) = Site::start("");
    site.apply(USER_RANGE, &[]).unwrap();
    await_refusal(&["outside the range"], || site.dry_run(&at("shop", "pods"), &pod("web", "localhost")));

    for user in [Value::Null, json!(1_000_680_000)] {
        let pod = with_container(pod("web", "localhost"), &json!({"securityContext": {"runAsUser": user}}));
        assert_has(site.dry_run(&at("shop", "pods"), &pod).unwrap(), &["gatehouse-renewer"]);
    }
    let template = site.get(DEPLOYMENT).unwrap()["spec"]["template"].take();
    site.dry_run(&at("gatehouse", "pods"), &with(template, &json!({"metadata": {"name": "operator"}})))
        .unwrap();
}

#[test]
fn autopilots_exclusions_stay_and_no_hook_on_secrets_covers_kube_system() {
    let (site, operator) = Site::start("");
    operator.await_lead();
    let exclusion = |hook: &Value| {
        items(&hook["namespaceSelector"]["matchExpressions"]).iter().position(|it| it["operator"] == "NotIn")
    };
    let hook = || site.get(MUTATING).unwrap()["webhooks"][0].take();
    let values = format!("/namespaceSelector/matchExpressions/{}/values", exclusion(&hook()).unwrap());
    let add = |namespace| json!({"op": "add", "path": format!("/webhooks/0{values}/-"), "value": namespace});
    let fail_open = json!({"op": "replace", "path": "/webhooks/0/failurePolicy", "value": "Ignore"});
    for (namespace, stays) in [("gke-managed-system", true), ("shop", false)] {
        site.patch(MUTATING, &json!([add(namespace), fail_open])).unwrap();
        let repaired = eventually("the repair", || {
            Some(hook()).filter(|it| it["failurePolicy"] == "Fail").ok_or("open")
        });
        assert_eq!(
            items(repaired.pointer(&values).unwrap()).contains(&json!(namespace)),
            stays,
            "{repaired}"
        );
    }

    let validating = site.get(VALIDATING).unwrap();
    let on_secrets =
        items(&validating["webhooks"]).iter().find(|it| it["rules"].to_string().contains("secrets")).unwrap();
    assert_has(
        &on_secrets["namespaceSelector"]["matchExpressions"][exclusion(on_secrets).unwrap()],
        &["kube-system"],
    );
}

/// Some platforms' validators take a rule with no resources for a mistake.
const RULES_NAME_RESOURCES: &str = r#"
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata: {name: rules}
spec:
  matchConstraints:
    resourceRules: [{apiGroups: [rbac.authorization.k8s.io], apiVersions: [v1], resources: [clusterroles], operations: [CREATE]}]
  validations: [{message: a rule names no resource, expression: "object.rules.all(rule, has(rule.resources))"}]
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata: {name: rules}
spec: {policyName: rules, validationActions: [Deny]}
"#;

#[test]
fn installs_where_no_role_may_name_a_url_and_still_reads_the_signing_keys() {
    let site = Site::empty();
    site.apply(RULES_NAME_RESOURCES, &[]).unwrap();
    let role =
        json!({"metadata": {"name": "urls"}, "rules": [{"nonResourceURLs": ["/healthz"], "verbs": ["get"]}]});
    await_refusal(&["names no resource"], || {
        site.dry_run("/apis/rbac.authorization.k8s.io/v1/clusterroles", &role)
    });
    // Hardened clusters remove the default that lets every ServiceAccount read the keys.
    site.kubectl(&["delete", "clusterrolebinding", "system:service-account-issuer-discovery"]).unwrap();
    site.upgrade("");
    eventually("the keys", || site.impersonating(OPERATOR_USER).get("/openid/v1/jwks"));
}
