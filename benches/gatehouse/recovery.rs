//! How long the operator takes to put things right.

use std::time::{Duration, Instant};

use crate::{
    support::{
        cluster::{Cluster, signal_container},
        kube::MUTATING,
        text,
    },
    table::{Table, percentile},
};

pub fn measure(table: &mut Table) {
    let cluster = Cluster::alone("");
    let repair = |_| -> Duration {
        cluster.delete(MUTATING).unwrap();
        let started = Instant::now();
        cluster.await_object(MUTATING);
        started.elapsed()
    };
    table.seconds(
        "Repair of a deleted webhook configuration, slowest of 20",
        percentile((0..20).map(repair).collect(), 99),
        5.0,
        "",
    );

    let leader = cluster.leading_pod();
    signal_container(text(&leader["status"]["containerStatuses"][0]["containerID"]), "KILL").unwrap();
    let started = Instant::now();
    cluster.bundle(&cluster.space("failover").name);
    table.seconds("From `kill -9` of the leader until its work resumes", started.elapsed(), 30.0, "");
}
