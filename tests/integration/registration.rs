//! The operator registers its webhooks, keeps them right, and leaves none behind.

use serde_json::{Value, json};

use crate::support::{
    assert_has, eventually, items,
    kube::{MUTATING, PROTECTION, SERVING_CA, VALIDATING, WORKLOAD_CA, at},
    site::{DEPLOYMENT, OPERATOR_USER, Site},
    text, unbase64, until,
};

const PROTECTED: &str = "namespaceProtection: {enabled: true}";

fn hooks(site: &Site, path: &str) -> Value {
    site.get(path).unwrap()["webhooks"].clone()
}

fn writes(site: &Site) -> u64 {
    ["POST", "PUT", "PATCH", "APPLY", "DELETE"]
        .iter()
        .map(|verb| site.requests(&["webhookconfigurations", verb]))
        .sum()
}

#[test]
fn every_hook_names_the_service_by_the_time_it_is_ready() {
    let site = Site::install(&format!("{PROTECTED}\nextraArgs: [--service-port=8443]"));
    let operator = site.launch_with(|command| command).ready();
    let root = unbase64(&site.get(SERVING_CA).unwrap()["data"]["root.crt"]);
    let mut paths = Vec::new();
    for hook in
        [MUTATING, VALIDATING, PROTECTION].into_iter().flat_map(|path| items(&hooks(&site, path)).to_vec())
    {
        let service = &hook["clientConfig"]["service"];
        assert_eq!(
            (text(&service["name"]), text(&service["namespace"]), &service["port"]),
            ("gatehouse", "gatehouse", &json!(8443))
        );
        assert_eq!(unbase64(&hook["clientConfig"]["caBundle"]), root);
        paths.push(text(&service["path"]).to_owned());
    }
    assert_eq!(
        paths,
        [
            "/mutate",
            "/webhooks/admission/validate-internal-domain",
            "/validate/workloads",
            "/validate/namespaces"
        ]
    );

    operator.stop();
    site.upgrade("");
    let _operator = site.launch(&[]).ready();
    assert_eq!(site.get(PROTECTION).unwrap_err().code, 404);
}

#[test]
fn repairs_drift_but_keeps_what_others_may_add() {
    let (site, operator) = Site::start(PROTECTED);
    let valid = hooks(&site, MUTATING);
    let add_expression = |key| json!({"op": "add", "path": "/webhooks/0/namespaceSelector/matchExpressions/-", "value": {"key": key, "operator": "DoesNotExist"}});
    let fail_open = json!([{"op": "replace", "path": "/webhooks/0/failurePolicy", "value": "Ignore"}]);

    for path in [MUTATING, VALIDATING, PROTECTION] {
        let before = hooks(&site, path);
        site.delete(path).unwrap();
        assert_eq!(site.await_object(path)["webhooks"], before);
    }
    site.patch(MUTATING, &json!({"metadata": {"labels": {"team": "a"}, "annotations": {"note": "b"}}}))
        .unwrap();
    site.patch(MUTATING, &json!([fail_open[0], add_expression("other")])).unwrap();
    until("the repair", || hooks(&site, MUTATING) == valid);
    let metadata = site.get(MUTATING).unwrap()["metadata"].clone();
    assert_eq!((text(&metadata["labels"]["team"]), text(&metadata["annotations"]["note"])), ("a", "b"));
    until("the metric", || {
        operator.metric(r#"gatehouse_registration_repairs_total{configuration="mutating"}"#) == 2
    });
    site.await_event("gatehouse", "RegistrationRepaired", &["gatehouse-mutating"]);

    site.patch(MUTATING, &json!([add_expression("kubernetes.azure.com/managedby")])).unwrap();
    site.patch(VALIDATING, &json!({"metadata": {"annotations": {"gatehouse.dev/pause-repair": "true"}}}))
        .unwrap();
    site.patch(VALIDATING, &fail_open).unwrap();
    site.await_renewals(1);
    let before = writes(&site);
    site.await_renewals(2);
    assert!(before > 0 && writes(&site) == before, "the operator wrote in steady state");
    assert_has(hooks(&site, MUTATING), &["kubernetes.azure.com/managedby"]);
    assert_eq!(hooks(&site, VALIDATING)[0]["failurePolicy"], "Ignore");

    site.patch(VALIDATING, &json!({"metadata": {"annotations": {"gatehouse.dev/pause-repair": null}}}))
        .unwrap();
    until("the repair", || hooks(&site, VALIDATING)[0]["failurePolicy"] == "Fail");
}

#[test]
fn leaves_a_live_installation_alone_and_replaces_a_dead_one() {
    let (site, operator) = Site::start("");
    site.bundle("shop");
    operator.stop();
    site.namespace("other", &json!({}));
    let client = json!({"service": {"name": "gatehouse", "namespace": "other"}});
    site.patch(MUTATING, &json!([{"op": "replace", "path": "/webhooks/0/clientConfig", "value": client}]))
        .unwrap();
    let leases = "/apis/coordination.k8s.io/v1/namespaces/other/leases";
    let renewed = |at: jiff::Timestamp| json!({"metadata": {"name": "gatehouse"}, "spec": {"holderIdentity": "x", "renewTime": format!("{at:.6}")}});
    site.create(leases, &renewed(jiff::Timestamp::now() + std::time::Duration::from_hours(1))).unwrap();

    // A second installation has no CA of its own yet, and finds the first one's trust bundles.
    site.delete(WORKLOAD_CA).unwrap();
    site.launch(&[]).assert_fails_with(&[
        "gatehouse-mutating belongs to the running Gatehouse installation other/gatehouse",
    ]);
    site.gatehouse(&["ca", "init"]).unwrap();
    assert_eq!(hooks(&site, MUTATING)[0]["clientConfig"]["service"]["namespace"], "other");
    site.patch(&format!("{leases}/gatehouse"), &renewed(jiff::Timestamp::UNIX_EPOCH)).unwrap();
    let _operator = site.replica(&[]);
    assert_has(&hooks(&site, MUTATING)[0]["clientConfig"]["url"], &[&site.webhooks.url()]);
}

/// With a long release name, a pod's name is cut short before the part that tells its ReplicaSet.
pub fn pod_of(rollout: &str) -> String {
    format!("a-long-name-of-a-release-{rollout}")
}

/// Does what the Deployment controller does on a rollout and on a rollback.
pub fn roll_to(site: &Site, name: &str, revision: &str) {
    let sets = "/apis/apps/v1/namespaces/gatehouse/replicasets";
    if site.get(&format!("{sets}/{name}")).is_err() {
        let owner = |object: &Value| json!([{"apiVersion": "apps/v1", "kind": object["kind"], "name": object["metadata"]["name"], "uid": object["metadata"]["uid"]}]);
        let deployment = site.get(DEPLOYMENT).unwrap();
        let spec =
            json!({"selector": deployment["spec"]["selector"], "template": deployment["spec"]["template"]});
        let set = json!({"metadata": {"name": name, "ownerReferences": owner(&deployment)}, "spec": spec});
        let set = site.create(sets, &set).unwrap();
        let pod = json!({"metadata": {"name": pod_of(name), "ownerReferences": owner(&set)}, "spec": spec["template"]["spec"]});
        site.create(&at("gatehouse", "pods"), &pod).unwrap();
    }
    let patch = json!({"metadata": {"annotations": {"deployment.kubernetes.io/revision": revision}}});
    site.patch(&format!("{sets}/{name}"), &patch).and_then(|_| site.patch(DEPLOYMENT, &patch)).unwrap();
}

#[test]
fn the_current_rollout_wins_and_a_rollback_turns_it_around() {
    let site = Site::install(PROTECTED);
    let replica = |name: &str| {
        site.replica(&[
            &format!("--pod-name={}", pod_of(name)),
            &format!("--enable-namespace-protection={}", name == "on"),
        ])
    };
    let holds = |exists: bool| {
        let before = site.get(PROTECTION);
        site.await_renewals(2);
        assert_eq!((before.is_ok(), &before), (exists, &site.get(PROTECTION)));
    };

    roll_to(&site, "off", "1");
    let off = replica("off");
    off.await_lead();
    roll_to(&site, "on", "2");
    let on = replica("on");
    holds(true);
    // The rollout stalls here, with the old replica still the leader.
    site.delete(PROTECTION).unwrap();
    let valid = site.await_object(PROTECTION)["webhooks"].take();
    site.patch(
        PROTECTION,
        &json!([{"op": "replace", "path": "/webhooks/0/failurePolicy", "value": "Ignore"}]),
    )
    .unwrap();
    until("the repair", || hooks(&site, PROTECTION) == valid);
    assert!(off.leads());

    off.stop();
    on.await_lead();
    // A paused configuration still says which rollout is in charge.
    site.patch(MUTATING, &json!({"metadata": {"annotations": {"gatehouse.dev/pause-repair": "true"}}}))
        .unwrap();
    roll_to(&site, "off", "3");
    let _off = replica("off");
    holds(false);
    // An outdated replica that restarts doesn't undo it either.
    let _restarted = replica("on");
    holds(false);
}

#[test]
fn uninstalling_with_a_dead_operator_leaves_only_the_ca() {
    let (site, operator) = Site::start(PROTECTED);
    let ca = site.get(WORKLOAD_CA).unwrap();
    drop(operator);
    site.helm(&["uninstall", "gatehouse"]).unwrap();
    for path in [MUTATING, VALIDATING, PROTECTION] {
        site.await_gone(path);
    }

    site.upgrade("");
    let _operator = site.replica(&[]);
    assert_eq!(site.get(WORKLOAD_CA).unwrap(), ca);
    assert_eq!(site.ca().get("/roots").unwrap()["crts"][0], unbase64(&ca["data"]["root.crt"]));
}

#[test]
fn without_registration_the_manifests_are_applied_by_hand() {
    let site = Site::install("webhooks: {register: false}");
    let _operator = site.launch(&[]).ready();
    assert_eq!(site.get(MUTATING).unwrap_err().code, 404);
    assert_eq!(site.impersonating(OPERATOR_USER).get(MUTATING).unwrap_err().code, 403);

    let manifests = site
        .gatehouse(&["manifests", "--enable-namespace-protection", "--webhook-url", &site.webhooks.url()])
        .unwrap();
    site.apply(&manifests, &[]).unwrap();
    site.await_hooks();
    site.get(PROTECTION).unwrap();
}

#[test]
fn is_not_ready_until_it_has_registered() {
    let site = Site::install("");
    let rules = site.revoke("create", "mutatingwebhookconfigurations");
    let operator = site.launch(&[]);
    operator.await_log(&["gatehouse-mutating", "forbidden"]);
    assert_eq!(
        (operator.probe("/healthz").is_ok(), operator.probe("/readyz").unwrap_err().code),
        (true, 503)
    );

    operator.link.set_cut(true);
    site.set_rules(&rules);
    operator.await_log(&["no answer from the API server"]);
    operator.link.set_cut(false);
    eventually("readiness", || operator.probe("/readyz"));
    site.get(MUTATING).unwrap();
}
