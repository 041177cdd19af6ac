//! A team fills its namespace with objects of one kind at Kubernetes' size limit. The leader must stay under 128 MiB and
//! go on serving `shop`, both as they come and when it starts again. `LARGE_OBJECTS` sets how many there are.

use std::time::{Duration, Instant};

use serde_json::{Value, json};

use crate::{
    csr, pod_certificates,
    reconcilers::{PAST, token},
    service_secrets::service,
    support::{
        base64, etcd, items,
        kube::{NAMESPACES, WORKLOAD_CA, annotated, at, pod, with},
        kubelet::{hand_written, request, requests},
        operator::Operator,
        site::Site,
    },
    teams::team,
};

const MAX_MEMORY: u64 = 128;
/// Keeping the objects would cost more than this, even as few as are made by default.
const MAX_GROWTH: u64 = 32;
const TEAM: &str = "a-team";
/// With what else the object holds, this is just under etcd's 1.5 MiB.
const FULL: usize = 1_200_000;
/// JSON takes six bytes for it.
const ESCAPED: &str = "<";

fn count() -> usize {
    std::env::var("LARGE_OBJECTS").map_or(48, |count| count.parse().unwrap())
}

fn many(count: usize, prefix: &str) -> Value {
    (0..count).map(|index| (format!("{prefix}{index:x}"), "")).collect()
}

/// Fills the object with labels up to `size` bytes. Its annotations are at their own limit. By turns, they are as many
/// as fit, or the one that the operator reads.
fn enlarged(object: Value, index: usize, read: &str, size: usize) -> Value {
    let annotations = if index.is_multiple_of(2) {
        many(13_000, "gatehouse.dev/")
    } else {
        json!({read: ESCAPED.repeat(250_000)})
    };
    let labels = many(size.saturating_sub(320_000) / 10, "");
    with(object, &json!({"metadata": {"annotations": annotations, "labels": labels}}))
}

/// By turns, as many entries as fit, or one that the operator reads.
fn entries(index: usize, read: &str) -> Value {
    if index.is_multiple_of(2) { many(80_000, "") } else { json!({read: ESCAPED.repeat(1_000_000)}) }
}

/// `fill` makes the team's first two objects, and returns what to copy for the rest. `ask` makes one for `shop`
/// that is listed after them, and `is_served` tells whether the operator has dealt with that.
fn try_with(
    (site, mut operator): (Site, Operator),
    fill: impl Fn(&Site, &str, usize) -> Vec<Value>,
    ask: impl Fn(&Site, &str),
    is_served: impl Fn(&Site, &Operator, &str) -> bool,
) -> (Site, Operator) {
    team(&site, &[TEAM]);
    let before = operator.memory("VmHWM");
    let name = |index| format!("large-{index:04}");
    for (first, objects) in [0, 1].map(|index| (index, fill(&site, &name(index), index))) {
        etcd::copy(&site.plane, &objects, &name(first), (first + 2..count()).step_by(2).map(name));
    }
    for name in ["while-running", "with-a-restart"] {
        if name == "with-a-restart" {
            operator.stop();
            ask(&site, name);
            operator = site.launch(&[]).ready();
        } else {
            ask(&site, name);
        }
        patiently(&format!("`shop` to be served {name}"), || is_served(&site, &operator, name));
        site.await_renewals(2);
        let peak = check_memory(&operator, name);
        assert!(peak < before + MAX_GROWTH, "{peak} MiB {name}, and {before} MiB without the objects");
    }
    (site, operator)
}

#[track_caller]
fn check_memory(operator: &Operator, when: &str) -> u64 {
    let peak = operator.memory("VmHWM");
    eprintln!("{peak} MiB {when}");
    assert!(peak < MAX_MEMORY, "{peak} MiB {when}");
    peak
}

/// Waits longer than `until` does, as the API server takes about a second for each object.
#[track_caller]
fn patiently(what: &str, condition: impl Fn() -> bool) {
    let started = Instant::now();
    while !condition() {
        assert!(started.elapsed() < Duration::from_secs(120 + count() as u64), "gave up waiting for {what}");
        std::thread::sleep(Duration::from_millis(300));
    }
}

#[track_caller]
fn create(site: &Site, plural: &str, object: &Value) -> Value {
    site.impersonating("team").create(&at(TEAM, plural), object).unwrap()
}

fn asking(name: &str) -> Value {
    with(service(name, name), &json!({"metadata": {"namespace": null}, "spec": {"clusterIP": "None"}}))
}

fn ask_for_secret(site: &Site, name: &str) {
    site.create(&at("shop", "services"), &asking(name)).unwrap();
}

fn has_secret(site: &Site, name: &str) -> bool {
    site.get(&at("shop", &format!("secrets/{name}"))).is_ok()
}

#[test]
fn services() {
    let fill = |site: &Site, name: &str, index| {
        vec![create(site, "services", &enlarged(asking(name), index, "autocert.step.sm/sans", FULL))]
    };
    try_with(Site::start(""), fill, ask_for_secret, |site, _, name| has_secret(site, name));
}

/// Every watch of Secrets selects these, and the operator reads and writes each for its Service.
#[test]
fn secrets() {
    let fill = |site: &Site, name: &str, index| {
        let metadata = json!({"labels": {"gatehouse.dev/service-secret": "renewed"}, "annotations": {"gatehouse.dev/service": name}});
        let data = with(entries(index, "ca.crt"), &json!({"tls.crt": "", "tls.key": ""}));
        let secret = json!({"metadata": metadata, "type": "kubernetes.io/tls", "stringData": data});
        let secret = with(token(name, Some("9000-01-01T00:00:00Z")), &secret);
        let secret = create(site, "secrets", &enlarged(secret, index, "gatehouse.dev/certificate", 0));
        vec![secret, create(site, "services", &asking(name))]
    };
    let ask = |site: &Site, name: &str| {
        ask_for_secret(site, name);
        site.create(&at("shop", "secrets"), &token(&format!("token-{name}"), PAST)).unwrap();
    };
    let (site, operator) = try_with(Site::start(""), fill, ask, |site, operator, name| {
        let is_counted = operator.metric(r#"gatehouse_secret_certificates{state="valid"}"#) > count() as u64;
        is_counted && has_secret(site, name) && !has_secret(site, &format!("token-{name}"))
    });
    // A rotation reads the certificate in each.
    site.gatehouse(&["ca", "rotate"]).unwrap();
    patiently("the rotation", || site.get(WORKLOAD_CA).unwrap()["data"]["switch-at"].is_string());
    check_memory(&operator, "in a rotation");
}

#[test]
fn pods() {
    let recorded = |name: &str| {
        with(pod(name, ""), &json!({"metadata": {"labels": {"gatehouse.dev/has-certificate": "true"}}}))
    };
    let fill = |site: &Site, name: &str, index| {
        let sources = vec![json!({"secret": {"name": "s".repeat(253)}}); 9];
        let volumes: Value =
            (0..130).map(|it| json!({"name": format!("v{it}"), "projected": {"sources": sources}})).collect();
        let pod = with(recorded(name), &json!({"spec": {"volumes": volumes}}));
        vec![create(site, "pods", &enlarged(pod, index, "gatehouse.dev/certificate", FULL - 330_000))]
    };
    let ask = |site: &Site, name: &str| {
        let uid = site.create(&at("shop", "pods"), &recorded(name)).unwrap()["metadata"]["uid"].take();
        let record = json!({"podUid": uid, "serial": "1", "names": "", "root": "", "notAfter": PAST, "overdueAt": PAST});
        let change = annotated(json!({}), &[("gatehouse.dev/certificate", &record.to_string())]);
        site.patch(&at("shop", &format!("pods/{name}")), &change).unwrap();
    };
    let (site, operator) = try_with(Site::start(""), fill, ask, |_, operator, _| {
        operator.metric(r#"gatehouse_pod_certificates{state="expired"}"#) > 0
    });
    // A rotation with a deadline reads the volumes of each. It switches once a survey has found nobody to wait for.
    let before = operator.memory("VmHWM");
    site.gatehouse(&["ca", "rotate", "--within=1h"]).unwrap();
    patiently("the switch", || site.get(WORKLOAD_CA).unwrap()["data"]["retire-at"].is_string());
    assert!(check_memory(&operator, "in a rotation") < before + MAX_GROWTH);
}

/// A namespace's admin can't create these, unless the cluster's admin grants that too.
#[test]
fn csrs() {
    let request = csr::valid_request();
    let fill = |site: &Site, name: &str, index: usize| {
        let change = if index.is_multiple_of(2) {
            enlarged(json!({}), index, "", FULL)
        } else {
            json!({"spec": {"request": base64(&format!("{}{}", request.pem, " ".repeat(FULL)))}})
        };
        vec![csr::submit(site, name, &request, &change)]
    };
    let ask = |site: &Site, name: &str| drop(csr::submit(site, name, &request, &json!({})));
    try_with(Site::start(""), fill, ask, |site, operator, name| {
        let log = operator.log();
        let is_refused = log.matches("larger than the limit of 96 KiB").count() >= count() / 2;
        has_secret(site, name) && (is_refused || name == "with-a-restart")
    });
}

/// The kubelet creates these, for the team's pods. They stay pending, and are tried again and again.
#[test]
fn pod_certificate_requests() {
    let fill = |site: &Site, name: &str, index| {
        create(site, "pods", &hand_written(pod(name, "")));
        let refused = annotated(json!({}), &[("autocert.step.sm/name", "db.billing.svc")]);
        let pod = site.patch(&at(TEAM, &format!("pods/{name}")), &refused).unwrap();
        let request = with(request(&pod), &json!({"metadata": {"name": name}}));
        let request = enlarged(request, index, "gatehouse.dev/certificate", FULL);
        vec![pod, site.create(&requests(TEAM), &request).unwrap()]
    };
    let ask = |site: &Site, name: &str| {
        // With no operator, a pod that has our volume is not admitted.
        let pod = site
            .get(&at("shop", "pods/web"))
            .or_else(|_| site.create(&at("shop", "pods"), &hand_written(pod("web", ""))));
        pod_certificates::ask(site, &pod.unwrap(), &json!({"metadata": {"name": name}}));
    };
    try_with(pod_certificates::start(""), fill, ask, |site, _, name| {
        site.get(&format!("{}/{name}", requests("shop"))).unwrap()["status"]["certificateChain"].is_string()
    });
}

fn enable(site: &Site, namespace: Value) -> Value {
    site.create(
        NAMESPACES,
        &with(namespace, &json!({"metadata": {"labels": {"autocert.step.sm": "enabled"}}})),
    )
    .unwrap()
}

fn ask_for_bundle(site: &Site, name: &str) {
    enable(site, json!({"metadata": {"name": name}}));
}

fn has_bundle(site: &Site, _: &Operator, name: &str) -> bool {
    site.get(&at(name, "configmaps/gatehouse-ca-bundle")).is_ok()
}

/// Each is the trust bundle of a namespace of its own, and can't be repaired.
#[test]
fn config_maps() {
    let fill = |site: &Site, name: &str, index| {
        site.create(NAMESPACES, &json!({"metadata": {"name": name}})).unwrap();
        let bundle = json!({"metadata": {"name": "gatehouse-ca-bundle"}, "immutable": true, "data": entries(index, "ca.crt")});
        let bundle = site.create(&at(name, "configmaps"), &enlarged(bundle, index, "gatehouse.dev/any", 0));
        let enabled = json!({"metadata": {"labels": {"autocert.step.sm": "enabled"}}});
        vec![bundle.unwrap(), site.patch(&format!("{NAMESPACES}/{name}"), &enabled).unwrap()]
    };
    try_with(Site::start(""), fill, ask_for_bundle, has_bundle);
}

/// Some platforms let a team edit its Namespace and its LimitRanges, though the role `admin` does not.
#[test]
fn namespaces() {
    let fill = |site: &Site, name: &str, index| {
        vec![enable(site, enlarged(json!({"metadata": {"name": name}}), index, "gatehouse.dev/any", FULL))]
    };
    try_with(Site::start(""), fill, ask_for_bundle, has_bundle);
}

#[test]
fn limit_ranges() {
    let fill = |site: &Site, name: &str, index: usize| {
        let limit = |index| json!({"type": format!("a.b/{index:x}"), "max": {"cpu": "1"}});
        let limits: Value = (0..if index.is_multiple_of(2) { 40_000 } else { 1 }).map(limit).collect();
        let range = json!({"metadata": {"name": name}, "spec": {"limits": limits}});
        let range =
            if index.is_multiple_of(2) { range } else { enlarged(range, index, "gatehouse.dev/any", FULL) };
        vec![site.create(&at(TEAM, "limitranges"), &range).unwrap()]
    };
    let ask = |site: &Site, name: &str| {
        let limit = json!({"type": "Container", "min": {"memory": "48Mi"}, "default": {"memory": "64Mi"}});
        site.create(
            &at("shop", "limitranges"),
            &json!({"metadata": {"name": name}, "spec": {"limits": [limit]}}),
        )
        .unwrap();
    };
    try_with(Site::start(""), fill, ask, |site, _, _| {
        let admitted = site.dry_run(&at("shop", "pods"), &pod("web", "localhost")).unwrap_or_default();
        let agent = items(&admitted["spec"]["initContainers"]).first();
        agent.is_some_and(|agent| agent["resources"]["limits"]["memory"] == "48Mi")
    });
}
