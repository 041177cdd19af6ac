//! Secrets: one, many, and what other objects cost.

use std::time::{Duration, Instant};

use serde_json::{Value, json};

use crate::{
    load,
    process::Process,
    support::{cluster::Cluster, until},
    table::{Table, percentile},
};

const VALUES: &str = "{replicaCount: 1, config: {caInjection: {enabled: true}}}";
const SERVICES: usize = 2000;

/// Headless, so that kube-proxy has no rules to write on the same two cores.
pub fn service(name: &str) -> Value {
    json!({"metadata": {"name": name, "annotations": {"gatehouse.dev/secret": name}}, "spec": {"clusterIP": "None"}})
}

pub fn measure(table: &mut Table) {
    let cluster = Cluster::alone(VALUES);
    let space = cluster.space("secrets");
    let time_one = |index| {
        let (name, started) = (format!("one-{index}"), Instant::now());
        cluster.create(&space.at("services"), &service(&name)).unwrap();
        cluster.await_object(&space.at(&format!("secrets/{name}")));
        started.elapsed()
    };
    table.seconds(
        "From a Service to its Secret, p50",
        percentile((0..15).map(time_one).collect(), 50),
        2.0,
        "",
    );

    let idle = Process::operator(&cluster).mebibytes("VmHWM");
    let padding = "x".repeat(500_000);
    load::create(
        &cluster,
        &space.at("secrets"),
        100,
        |index| json!({"metadata": {"name": format!("large-{index}")}, "stringData": {"data": padding}}),
    );
    load::create(&cluster, "/apis/apiextensions.k8s.io/v1/customresourcedefinitions", 20, |index| {
        let schema = json!({"openAPIV3Schema": {"type": "object", "description": padding}});
        let spec = json!({"group": format!("g{index}.example.com"), "scope": "Namespaced", "names": {"kind": "Thing", "plural": "things"},
            "versions": [{"name": "v1", "served": true, "storage": true, "schema": schema}]});
        json!({"metadata": {"name": format!("things.g{index}.example.com")}, "spec": spec})
    });
    cluster.scale(0);
    cluster.scale(1);
    let added = (Process::operator(&cluster).mebibytes("VmHWM") - idle).max(0.0);
    table.at_most("Operator RSS added by 100 Secrets and 20 CRDs of 500 KB each", added, 2.0, " MiB", "");
    cluster.kubectl(&["delete", "crds", "--all"]).unwrap();

    cluster.scale(0);
    let many = cluster.space("many");
    load::create(&cluster, &many.at("services"), SERVICES, |index| service(&format!("web-{index}")));
    let started = Instant::now();
    cluster.scale(1);
    until("the Secrets", || {
        std::thread::sleep(Duration::from_millis(500));
        cluster.get(&many.at("secrets?limit=1")).unwrap()["metadata"]["remainingItemCount"] == SERVICES - 1
    });
    table.seconds("Starting, and making the Secrets of 2,000 Services", started.elapsed(), 60.0, "");
    table.at_most(
        "Operator RSS at the peak of making the Secrets of 2,000 Services",
        Process::operator(&cluster).mebibytes("VmHWM"),
        48.0,
        " MiB",
        "",
    );
}

pub fn fill_those_that_ask(table: &mut Table) {
    let cluster = Cluster::alone(VALUES);
    cluster.scale(0);
    let asking = cluster.space("asking");
    load::create(&cluster, &asking.at("secrets"), SERVICES, |index| {
        let annotations = json!({"autocert.step.sm/sans": format!("web-{index}.{{namespace}}.svc")});
        json!({"metadata": {"name": format!("web-{index}"), "labels": {"gatehouse.dev/issue": "true"}, "annotations": annotations}})
    });
    let started = Instant::now();
    cluster.scale(1);
    until("the certificates", || {
        std::thread::sleep(Duration::from_millis(500));
        cluster.metric(r#"gatehouse_secret_certificates{state="valid"}"#) >= 2000.0
    });
    let (took, peak) = (started.elapsed(), Process::operator(&cluster).mebibytes("VmHWM"));
    table.seconds("Starting, and filling 2,000 Secrets that ask for themselves", took, 30.0, "");
    table.at_most("Operator RSS at the peak of filling them", peak, 48.0, " MiB", "");
}
