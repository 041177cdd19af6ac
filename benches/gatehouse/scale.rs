//! The operator in a large cluster: bursts, backlogs, and objects that are not its business.

use std::time::Instant;

use serde_json::json;

use crate::{
    admission::{TOKEN_SECRET, typical_pod},
    load,
    process::Process,
    support::{cluster::Cluster, space::gated, traffic::without_failure, until},
    table::Table,
};

pub fn measure(table: &mut Table) {
    let cluster = Cluster::alone(TOKEN_SECRET);
    let space = cluster.space("scale");
    let pod = gated(typical_pod(&space.name, 2));
    cluster.bundle(&space.name);
    let idle = Process::operator(&cluster).mebibytes("VmRSS");
    table.at_most("Operator RSS, idle", idle, 26.0, " MiB", "");

    let secret = |index| json!({"metadata": {"name": format!("unrelated-{index}")}, "stringData": {"data": "x".repeat(1000)}});
    load::create(&cluster, &space.at("secrets"), 30_000, secret);
    let running = Process::operator(&cluster).mebibytes("VmHWM");
    cluster.scale(0);
    cluster.scale(1);
    let growth = running.max(Process::operator(&cluster).mebibytes("VmHWM")) - idle;
    table.at_most("Operator RSS added by 30,000 unrelated Secrets", growth.max(0.0), 2.0, " MiB", "");

    let operator = Process::operator(&cluster);
    let burst = |count: u32| {
        let create = || load::create(&cluster, &space.at("pods"), count as usize, |_| pod.clone());
        (count, operator.cpu_per(1, create))
    };
    table.growth("the CPU for a burst of pods, `tokenSecret`", [500, 1500, 5000].map(burst));
    table.aside(
        "Operator RSS at the peak of those bursts",
        &format!("{:.1} MiB", operator.mebibytes("VmHWM")),
    );

    cluster.scale(0);
    let backlog = cluster.space("backlog");
    let token = |index| {
        let annotations = json!({"gatehouse.dev/expires-at": "2020-01-01T00:00:00Z"});
        json!({"metadata": {"name": format!("token-{index}"), "labels": {"autocert.step.sm/token": "true"}, "annotations": annotations}})
    };
    load::create(&cluster, &backlog.at("secrets"), 5000, token);
    let started = Instant::now();
    cluster.scale(1);
    without_failure(
        || cluster.dry_run(&space.at("pods"), &pod).map(drop),
        || until("the collector", || cluster.list(&backlog.at("secrets?limit=1")).is_empty()),
    );
    table.seconds(
        "Starting, and collecting 5,000 expired token Secrets, with no admission failing",
        started.elapsed(),
        30.0,
        "",
    );
}
