//! `gatehouse ca rotate` with a deadline: each stage ends on evidence, or when its share of the time is up.

use serde_json::{Value, json};

use crate::{
    issuer_changes::{Peers, supply_new_root, upgrade},
    local_pod::LocalPod,
    service_secrets::{entry, service},
    support::{
        assert_has, eventually, has,
        kube::{WORKLOAD_CA, annotated, assert_refused, at, pod, with},
        openssl,
        process::{Daemon, gatehouse},
        site::Site,
        until,
    },
};

fn rotate(site: &Site, flags: &[&str]) -> Result<String, String> {
    site.gatehouse(&[&["ca", "rotate"], flags].concat())
}

fn dates(output: &str) -> Vec<&str> {
    output.split_whitespace().filter(|word| word.starts_with("20") && word.contains('T')).collect()
}

#[test]
fn each_stage_ends_once_every_pod_and_secret_has_followed() {
    let (site, operator) = Site::start("");
    site.create(&at("shop", "services"), &service("web", "web-tls")).unwrap();
    let (peers, old_root) = (Peers::start(&site), site.bundle("shop"));
    assert_eq!(openssl::lifetime(&entry(&site, "web-tls", "tls.crt")), 90 * 86400);

    let stored = site.get(WORKLOAD_CA).unwrap();
    let patient = ["changes nothing", "takes about 90 days", "Secret shop/web-tls", "done in about 180 days"];
    assert_has(rotate(&site, &["--dry-run"]).unwrap(), &patient);
    let hurried = [
        "the kubelets bring the new root",
        "agents renew (2), and Secrets are issued again (1)",
        "No pod needs a restart",
    ];
    assert_has(rotate(&site, &["--dry-run", "--within=1h"]).unwrap(), &hurried);
    assert_has(rotate(&site, &["--dry-run", "--within=1m"]).unwrap(), &["some pods may be cut off"]);
    assert_eq!(site.get(WORKLOAD_CA).unwrap(), stored);

    peers.without_failure(|| {
        let first = rotate(&site, &["--within=1h"]).unwrap();
        let waiting = "waiting for shop/client, shop/server: its agent has not confirmed the new root";
        site.await_status(&[
            "1 of 3 pods and Secrets have the new root",
            waiting,
            "once everyone has followed",
        ]);
        let second = rotate(&site, &["--within=1h"]).unwrap();
        assert_has(&second, &["already under way"]);
        assert_eq!((dates(&first).len(), dates(&first)), (1, dates(&second)));

        operator.stop();
        let _operator = site.replica(&[]);
        peers.pods[0].0.sync_volume();
        site.await_status(&["2 of 3 pods and Secrets have the new root", "waiting for shop/client:"]);
        assert!(site.bundle("shop").starts_with(&old_root));

        peers.pods[1].0.sync_volume();
        site.await_status(&[
            "1 of 3 pods and Secrets have left the old root",
            "its agent has not renewed yet",
        ]);
        assert_has(rotate(&site, &["--cancel"]).unwrap_err(), &["signs already"]);
        // Whoever has the old root's key could forge such a certificate.
        assert_refused(site.ca().renew(&peers.pods[0].0.credentials()), 401, &["whose root is retiring"]);
        peers.sync_until("the old root to go", || !site.bundle("shop").contains(&old_root));
        peers.sync_until("the pods to drop it", || {
            peers.pods.iter().all(|(pod, _)| pod.certs.read("root.crt") == site.bundle("shop"))
        });
        peers.assert_under(&site.bundle("shop"));
        openssl::verify(&entry(&site, "web-tls", "tls.crt"), &site.bundle("shop")).unwrap();
        assert!(!site.status().contains("rotation  "), "{}", site.status());
    });
    assert_eq!(site.events("gatehouse", "RotationDeadline"), [] as [Value; 0]);
    assert_eq!(site.events("shop", "SupersededCertificate"), [] as [Value; 0]);
    assert_eq!(site.get(WORKLOAD_CA).unwrap()["data"]["deadline.json"], Value::Null);
}

#[test]
fn a_root_can_be_withdrawn_and_a_straggler_does_not_outlast_the_deadline() {
    let (site, _operator) = Site::start("");
    let old_root = site.bundle("shop");
    let once = annotated(pod("once", "localhost"), &[("autocert.step.sm/bootstrapper-only", "true")]);
    LocalPod::create(&site, &once).bootstrap().unwrap();

    assert_has(rotate(&site, &["--cancel"]).unwrap_err(), &["no rotation is under way"]);
    assert_has(rotate(&site, &["--restart"]).unwrap_err(), &["needs --within"]);
    assert_has(rotate(&site, &["--within=2d"]).unwrap_err(), &["the largest unit is `h`"]);
    let plan = rotate(&site, &["--within=1h"]).unwrap();
    assert_has(plan, &["takes about 30 minutes", "shop/once: it has no renewer; it has no controller"]);
    site.await_status(&["0 of 1 pods and Secrets have the new root", "shop/once: it has no renewer"]);
    assert_has(rotate(&site, &["--cancel", "--dry-run"]).unwrap(), &["would be withdrawn"]);
    assert_has(rotate(&site, &["--cancel"]).unwrap(), &["is withdrawn"]);
    until("the new root to go", || site.bundle("shop") == old_root);

    // A deadline also hurries a rotation that began with none.
    let patient = [(); 2].map(|()| rotate(&site, &[]).unwrap());
    assert_eq!(patient[0].split_once('\n').unwrap().1, patient[1].split_once('\n').unwrap().1);
    rotate(&site, &["--within=20s"]).unwrap();
    site.await_event("gatehouse", "RotationDeadline", &["the new root signs", "the old root has retired"]);
    site.await_status(&["no rotation is under way", "shop/once (Untrusted)"]);
    assert!(!site.bundle("shop").contains(&old_root));
}

#[test]
fn a_deadline_hurries_a_change_of_issuer() {
    let (site, operator) = Site::start("");
    let (peers, old_root) = (Peers::start(&site), site.bundle("shop"));
    supply_new_root(&site);
    let _operator = upgrade(&site, operator, "config: {ca: {secretName: own}}");
    site.await_status(&["0 of 2 pods and Secrets have the new root", "`gatehouse ca rotate --within`"]);
    assert_has(rotate(&site, &["--cancel"]).unwrap_err(), &["Secret `own`", "would publish it again"]);
    peers.without_failure(|| {
        rotate(&site, &["--within=1h"]).unwrap();
        peers.sync_until("the old root to go", || !site.bundle("shop").contains(&old_root));
    });
    peers.assert_under(&site.bundle("shop"));
    assert_has(rotate(&site, &["--within=1h"]).unwrap_err(), &["put the new CA in that Secret"]);
}

/// No controller runs here, so the test writes what the kubelet and the budget's controller would.
#[test]
fn restart_evicts_with_the_callers_rights_and_within_the_disruption_budget() {
    const BUDGETS: &str = "/apis/policy/v1/namespaces/shop/poddisruptionbudgets";
    let (site, _operator) = Site::start("");
    let (old_root, labels) = (site.bundle("shop"), json!({"app": "web"}));
    site.create(&at("shop", "services"), &service("web", "web-tls")).unwrap();
    entry(&site, "web-tls", "tls.crt");
    let owner = site.create(&at("shop", "configmaps"), &json!({"metadata": {"name": "owner"}})).unwrap();
    let owner = json!({"apiVersion": "v1", "kind": "ConfigMap", "name": "owner", "uid": owner["metadata"]["uid"], "controller": true});
    let start = |name: &str| {
        let volumes = json!([{"name": "tls", "secret": {"secretName": "web-tls"}}]);
        let change =
            json!({"metadata": {"labels": labels, "ownerReferences": [owner]}, "spec": {"volumes": volumes}});
        let created = site.create(&at("shop", "pods"), &with(pod(name, ""), &change)).unwrap();
        let status = json!({"phase": "Running", "startTime": created["metadata"]["creationTimestamp"], "conditions": [{"type": "Ready", "status": "True"}]});
        site.patch(&at("shop", &format!("pods/{name}/status")), &json!({"status": status})).unwrap();
    };
    start("first");
    let budget = json!({"metadata": {"name": "web"}, "spec": {"minAvailable": 1, "selector": {"matchLabels": labels}}});
    site.create(BUDGETS, &budget).unwrap();
    let allow = |count: u8| {
        let status = json!({"observedGeneration": 1, "disruptionsAllowed": count, "currentHealthy": 1, "desiredHealthy": 1, "expectedPods": 1});
        site.patch(&format!("{BUDGETS}/web/status"), &json!({"status": status})).unwrap();
    };
    allow(0);

    site.kubectl(&[
        "create",
        "clusterrole",
        "keys",
        "--verb=get,list,update",
        "--resource=secrets,configmaps,pods,namespaces",
    ])
    .unwrap();
    site.kubectl(&["create", "clusterrolebinding", "keys", "--clusterrole=keys", "--user=carol"]).unwrap();
    let command = ["ca", "rotate", "--within=1h", "--restart"];
    eventually("the refusal", || {
        has(
            site.gatehouse_as("carol", &command).unwrap_err(),
            &["nothing was changed", "may not evict pod shop/first"],
        )
    });
    assert_eq!(site.get(WORKLOAD_CA).unwrap()["data"]["next-root.crt"], Value::Null);

    let mut command = Daemon::start(site.aimed(gatehouse()).args(command));
    command.await_log(&[
        "are evicted before the new root signs",
        "Can't evict shop/first yet",
        "disruption budget",
    ]);
    assert!(site.get(&at("shop", "pods/first")).is_ok() && site.bundle("shop").starts_with(&old_root));
    allow(2);
    command.await_log(&["Evicted shop/first"]);
    // Its replacement starts after the Secret has the new root, so only the second stage evicts it.
    start("second");
    command.await_log(&["Evicted shop/second"]);
    assert!(!site.bundle("shop").starts_with(&old_root));
    assert!(command.await_exit().success());
    assert_has(command.log(), &["It is over"]);
    until("the old root to go", || !site.bundle("shop").contains(&old_root));
}
