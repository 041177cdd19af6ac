//! For how long admissions fail when the node of one of the two replicas is cut off.

use std::time::{Duration, Instant};

use crate::{
    load,
    support::{
        cluster::Cluster,
        kube::{Kube, pod},
        kubernetes,
        node::{SecondNode, tell},
    },
    table::{Table, show},
};

const SPACING: Duration = Duration::from_millis(500);
const AT_ONCE: usize = 8;
/// Longer than Kubernetes takes to give up on a node.
const WATCHED: Duration = Duration::from_secs(75);

pub fn measure(table: &mut Table) {
    for (leader, whose) in [("second", "the leader's"), ("node", "the other replica's")] {
        let (cluster, _second) = (Cluster::empty(), SecondNode::start(&kubernetes()));
        cluster.upgrade("config: {enrollment: serviceAccount}");
        SecondNode::spread(&cluster, leader);
        let (space, kube): (_, &Kube) = (cluster.space("nodes"), &cluster);
        let pods = space.at("pods");
        let admit = || kube.dry_run(&pods, &pod("web", "localhost")).is_ok();
        // The API server keeps its connections, so this leaves it with some to each replica.
        load::in_parallel(320, |_| assert!(admit()));

        tell("cut-off-second");
        let cut = Instant::now();
        let failed: Vec<_> = std::thread::scope(|scope| {
            let mut calls = Vec::new();
            while cut.elapsed() < WATCHED {
                calls.extend((0..AT_ONCE).map(|_| (cut.elapsed(), scope.spawn(admit))));
                std::thread::sleep(SPACING);
            }
            calls.into_iter().filter_map(|(sent, call)| (!call.join().unwrap()).then_some(sent)).collect()
        });
        let last = failed.last().copied().unwrap_or_default();
        table.aside(
            &format!("From cutting off {whose} node until the last admission that fails"),
            &format!("{} ({} fail, at 16 a second)", show(last), failed.len()),
        );
    }
}
