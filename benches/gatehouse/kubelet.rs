//! `enrollment: podCertificate`: a full node's start, and a backlog of requests.

use std::time::{Duration, Instant};

use serde_json::{Value, json};

use crate::{
    load,
    process::Process,
    support::{
        cluster::Cluster,
        kube::{pod, with},
        kubelet::{request, requests},
        space::{Space, is_ready},
        text, until,
    },
    table::Table,
};

const VALUES: &str = "{replicaCount: 1, config: {enrollment: podCertificate}}";
const BURST: usize = 110;
const BACKLOG: usize = 1000;

pub fn measure(table: &mut Table) {
    let cluster = Cluster::alone(VALUES);
    let space = cluster.space("kubelet");
    let plain = burst(&cluster, &space, "");
    delete_pods(&cluster, &space);
    let ours = burst(&cluster, &space, "localhost");
    table.ratio(
        "110 pods at once until all are Ready, `podCertificate`, against plain pods",
        ours,
        plain,
        1.2,
    );
    let mut made = cluster.list(&requests(&space.name));
    made.retain(|request| text(&request["spec"]["podName"]).starts_with("burst-"));
    table.aside("110 pods at once: their requests", &waits(&made));
    delete_pods(&cluster, &space);
    backlog(&cluster, &space, table);
}

fn burst(cluster: &Cluster, space: &Space<'_>, common_name: &str) -> Duration {
    let started = Instant::now();
    load::create(cluster, &space.at("pods"), BURST, |index| pod(&format!("burst-{index}"), common_name));
    while !cluster.list(&space.at("pods")).iter().all(is_ready) {
        assert!(started.elapsed() < Duration::from_mins(5), "the pods do not start");
        std::thread::sleep(Duration::from_millis(500));
    }
    started.elapsed()
}

fn delete_pods(cluster: &Cluster, space: &Space<'_>) {
    cluster.delete(&space.at("pods")).unwrap();
    until("the pods to go", || cluster.list(&space.at("pods")).is_empty());
}

/// Tells the kubelet's share of a burst from the operator's. The API's times are in whole seconds.
fn waits(requests: &[Value]) -> String {
    assert_eq!(requests.len(), BURST);
    let second = |time: &Value| text(time).parse::<jiff::Timestamp>().unwrap().as_second();
    let made = |request: &Value| second(&request["metadata"]["creationTimestamp"]);
    let wait =
        |request: &Value| second(&request["status"]["conditions"][0]["lastTransitionTime"]) - made(request);
    let span = requests.iter().map(made).max().unwrap() - requests.iter().map(made).min().unwrap();
    let longest = requests.iter().map(wait).max().unwrap();
    format!("the kubelet makes them over {span} s, and the slowest is answered in {longest} s")
}

/// The pods are bound to a node that has no kubelet, so the requests are made here.
fn backlog(cluster: &Cluster, space: &Space<'_>, table: &mut Table) {
    let status = json!({"nodeInfo": cluster.get("/api/v1/nodes/node").unwrap()["status"]["nodeInfo"]});
    cluster.create("/api/v1/nodes", &json!({"metadata": {"name": "absent"}, "status": status})).unwrap();
    let elsewhere = json!({"spec": {"nodeName": "absent", "terminationGracePeriodSeconds": 0, "tolerations": [{"operator": "Exists"}]}});
    load::create(cluster, &space.at("pods"), BACKLOG, |index| {
        with(pod(&format!("far-{index}"), "localhost"), &elsewhere)
    });
    let (pods, collection) = (cluster.list(&space.at("pods")), requests(&space.name));
    cluster.scale(0);
    // The requests of the earlier pods outlive them, and would be counted.
    cluster.delete(&collection).unwrap();
    load::create(cluster, &collection, BACKLOG, |index| {
        with(request(&pods[index]), &json!({"spec": {"nodeName": "absent"}}))
    });

    let started = Instant::now();
    cluster.scale(1);
    let is_issued = |request: &Value| request["status"]["certificateChain"].is_string();
    until("the answers", || cluster.list(&collection).iter().filter(|it| is_issued(it)).count() == BACKLOG);
    let (peak, detail) = (
        Process::operator(cluster).mebibytes("VmHWM"),
        format!("in {:.1?}, its start included", started.elapsed()),
    );
    table.at_most("Operator RSS at the peak of signing 1,000 pending requests", peak, 37.0, " MiB", &detail);
    cluster.delete("/api/v1/nodes/absent").unwrap();
}
