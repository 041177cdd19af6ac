//! What Gatehouse adds to a pod: time to create it, time until it is ready, and memory.

use std::time::{Duration, Instant};

use serde_json::{Value, json};

use crate::{
    admission::{SERVICE_ACCOUNT, typical_pod},
    process::Process,
    support::{
        cluster::Cluster,
        kube::{VALIDATING, annotated, at, pod, with},
        space::{Space, gated, is_ready},
        until,
    },
    table::{Table, percentile, show},
};

const UNHOOKED: &str = "unhooked";

pub fn measure(table: &mut Table) {
    let cluster = Cluster::alone(SERVICE_ACCOUNT);
    let space = cluster.space("pods");
    agent(&space, table);
    creation(&cluster, &space, table);
}

fn creation(cluster: &Cluster, space: &Space<'_>, table: &mut Table) {
    let create = |namespace: &str, pod: &Value| {
        let (path, started) = (at(namespace, "pods"), Instant::now());
        cluster.create(&path, pod).unwrap();
        started.elapsed()
    };
    let asking = with(gated(typical_pod(&space.name, 2)), &json!({"metadata": {"namespace": null}}));
    let plain = with(asking.clone(), &json!({"metadata": {"annotations": null}}));
    let admitted = cluster.dry_run(&space.at("pods"), &asking).unwrap();
    let injected = with(
        asking.clone(),
        &json!({"metadata": {"annotations": admitted["metadata"]["annotations"]}, "spec": admitted["spec"]}),
    );
    unhook(cluster);

    let before = cluster.metric("gatehouse_admissions_total");
    (0..200).for_each(|_| _ = create(&space.name, &plain));
    let calls = cluster.metric("gatehouse_admissions_total") - before;
    table.at_most("Calls to the operator for 200 pods with no annotation", calls, 0.0, "", "");

    // The cases take turns, so that all meet the same noise.
    let cases = [
        ("no webhook", UNHOOKED, &plain),
        ("no annotation", &space.name, &plain),
        ("already injected, no webhook", UNHOOKED, &injected),
        ("already injected, so a call but no patch", &space.name, &injected),
        ("injected by the webhook", &space.name, &asking),
    ];
    let rounds: Vec<_> = (0..500).map(|_| cases.map(|(_, namespace, pod)| create(namespace, pod))).collect();
    let time = |case: usize, percent| percentile(rounds.iter().map(|round| round[case]).collect(), percent);
    let ratio = time(4, 50).div_duration_f64(time(0, 50));
    table.aside("Pod creation, p50, `serviceAccount`, against no webhook", &format!("{ratio:.2}×"));
    for (case, (name, ..)) in cases.iter().enumerate() {
        let result = format!("p50 {}, p99 {}", show(time(case, 50)), show(time(case, 99)));
        table.aside(&format!("Pod creation: {name}"), &result);
    }
}

/// Makes a namespace that no hook selects. The one that warns sees every namespace, and the API server
/// spends time on its match condition even when it makes no call.
fn unhook(cluster: &Cluster) {
    cluster.namespace(UNHOOKED, &json!({"pod-security.kubernetes.io/enforce": "restricted"}));
    let others = json!({"key": "kubernetes.io/metadata.name", "operator": "NotIn", "values": [UNHOOKED]});
    let mut hooks = cluster.get(VALIDATING).unwrap()["webhooks"].take();
    for hook in hooks.as_array_mut().unwrap() {
        hook["namespaceSelector"] = json!({"matchExpressions": [others]});
    }
    let paused = json!({"annotations": {"gatehouse.dev/pause-repair": "true"}});
    cluster.patch(VALIDATING, &json!({"metadata": paused, "webhooks": hooks})).unwrap();
}

pub fn measure_starts(table: &mut Table) {
    let cluster = Cluster::alone("");
    let space = cluster.space("starts");
    let modes = ["tokenSecret", "serviceAccount", "podCertificate"];
    let time_to_ready = |mode: Option<&str>| {
        let asking = |mode| annotated(pod("timed", "localhost"), &[("gatehouse.dev/enrollment", mode)]);
        let started = Instant::now();
        space.create(&mode.map_or_else(|| pod("timed", ""), asking));
        while !is_ready(&space.get("timed")) {
            assert!(started.elapsed() < Duration::from_mins(1), "the pod does not start");
            std::thread::sleep(Duration::from_millis(20));
        }
        let took = started.elapsed();
        cluster.delete(&space.at("pods/timed")).unwrap();
        cluster.await_gone(&space.at("pods/timed"));
        // The kubelet looks at its containers once a second, and a deletion ends just after a look.
        std::thread::sleep(Duration::from_millis(fastrand::u64(..1000)));
        took
    };
    // The modes take turns, so that all meet the same noise.
    let rounds: Vec<_> =
        (0..15).map(|_| (time_to_ready(None), modes.map(|mode| time_to_ready(Some(mode))))).collect();
    table
        .aside("Create to Ready, a plain pod", &show(percentile(rounds.iter().map(|it| it.0).collect(), 50)));
    for (index, mode) in modes.iter().enumerate() {
        let median = percentile(rounds.iter().map(|it| it.1[index]).collect(), 50);
        table.aside(&format!("Create to Ready, `{mode}`"), &show(median));
    }
}

fn agent(space: &Space<'_>, table: &mut Table) {
    let running = space.run(&annotated(pod("idle", "localhost"), &[("autocert.step.sm/duration", "1h")]));
    let agent = Process::of(&running["status"]["initContainerStatuses"][0]);
    until("the agent to idle", || space.logs("idle", "gatehouse-renewer").contains("will renew"));
    // Past two of its looks at the files and the trust bundle.
    std::thread::sleep(Duration::from_secs(25));
    table.at_most("Agent, idle: private memory", agent.mebibytes("RssAnon"), 1.0, " MiB", "");
    table.at_most("Agent, idle: threads", agent.status("Threads"), 1.0, "", "");
}
