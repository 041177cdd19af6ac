//! What Gatehouse adds to a pod: time to create it, time until it is ready, and memory.

use std::time::{Duration, Instant};

use serde_json::{Value, json};

use crate::{
    admission::{SERVICE_ACCOUNT, typical_pod},
    process::Process,
    support::{
        cluster::Cluster,
        kube::{annotated, at, pod, with},
        space::{Space, gated, is_ready},
        text, until,
    },
    table::{Table, percentile, show},
};

pub fn measure(table: &mut Table) {
    let cluster = Cluster::alone(SERVICE_ACCOUNT);
    let space = cluster.space("pods");
    start(&cluster, &space, table);
    agent(&space, table);
    creation(&cluster, &space, table);
}

fn creation(cluster: &Cluster, space: &Space<'_>, table: &mut Table) {
    cluster.namespace("unhooked", &json!({"pod-security.kubernetes.io/enforce": "restricted"}));
    let asking = gated(typical_pod(&space.name, 2));
    let plain =
        |namespace| with(gated(typical_pod(namespace, 2)), &json!({"metadata": {"annotations": null}}));
    let create = |pod: &Value| {
        let (path, started) = (at(text(&pod["metadata"]["namespace"]), "pods"), Instant::now());
        cluster.create(&path, pod).unwrap();
        started.elapsed()
    };

    let before = cluster.metric("gatehouse_admissions_total");
    let unannotated = plain(&space.name);
    (0..200).for_each(|_| _ = create(&unannotated));
    let calls = cluster.metric("gatehouse_admissions_total") - before;
    table.at_most("Calls to the operator for 200 pods with no annotation", calls, 0.0, "", "");

    let unhooked = plain("unhooked");
    let (ours, base): (Vec<_>, Vec<_>) = (0..1000).map(|_| (create(&asking), create(&unhooked))).unzip();
    let [[p50, p99], [base_p50, base_p99]] =
        [ours, base].map(|times| [50, 99].map(|at| percentile(times.clone(), at)));
    let detail =
        format!("{} against {}; p99 {} against {}", show(p50), show(base_p50), show(p99), show(base_p99));
    table.at_most(
        "Pod creation, p50, `serviceAccount`, against no webhook",
        p50.div_duration_f64(base_p50),
        1.3,
        "×",
        &detail,
    );
}

fn start(cluster: &Cluster, space: &Space<'_>, table: &mut Table) {
    let time_to_ready = |common_name: &str| {
        let started = Instant::now();
        space.create(&pod("timed", common_name));
        while !is_ready(&space.get("timed")) {
            std::thread::sleep(Duration::from_millis(20));
        }
        let took = started.elapsed();
        cluster.delete(&space.at("pods/timed")).unwrap();
        cluster.await_gone(&space.at("pods/timed"));
        // The kubelet looks at its containers once a second, and a deletion ends just after a look.
        std::thread::sleep(Duration::from_millis(fastrand::u64(..1000)));
        took
    };
    let (ours, plain) = (0..15).map(|_| (time_to_ready("localhost"), time_to_ready(""))).unzip();
    let (ours, plain) = (percentile(ours, 50), percentile(plain, 50));
    let detail = format!("{} against {}", show(ours), show(plain));
    table.seconds(
        "Create to Ready, `serviceAccount`, more than a plain pod",
        ours.saturating_sub(plain),
        1.2,
        &detail,
    );
}

fn agent(space: &Space<'_>, table: &mut Table) {
    let running = space.run(&annotated(pod("idle", "localhost"), &[("autocert.step.sm/duration", "1h")]));
    let agent = Process::of(&running["status"]["initContainerStatuses"][0]);
    until("the agent to idle", || space.logs("idle", "gatehouse-renewer").contains("will renew"));
    // Past two of its looks at the files and the trust bundle.
    std::thread::sleep(Duration::from_secs(25));
    table.at_most("Agent, idle: private memory", agent.mebibytes("RssAnon"), 1.3, " MiB", "");
    table.at_most("Agent, idle: threads", agent.status("Threads"), 1.0, "", "");
}
