//! Measures the release build on the node of `hack/with-node`, and prints one table. A request that
//! gets the wrong answer ends the run; a missed target is only reported, as machines are noisy.

#[path = "../../tests/support/mod.rs"]
mod support;

mod admission;
mod agents;
mod issuance;
mod kubelet;
mod large;
mod load;
mod nodes;
mod pods;
mod process;
mod recovery;
mod renewals;
mod scale;
mod secrets;
mod table;
mod teams;

use support::{cluster::Cluster, kube::NAMESPACES};
use table::Table;

type Part = (&'static str, fn(&mut Table));

const PARTS: [Part; 13] = [
    ("admission", admission::measure),
    ("starts", pods::measure_starts),
    ("pods", pods::measure),
    ("kubelet", kubelet::measure),
    ("issuance", issuance::measure),
    ("renewals", renewals::measure),
    ("secrets", secrets::measure),
    ("asking", secrets::fill_those_that_ask),
    ("recovery", recovery::measure),
    ("nodes", nodes::measure),
    ("scale", scale::measure),
    ("teams", teams::measure),
    // Last, as it leaves the cluster full.
    ("large", large::measure),
];

/// Arguments choose among the parts.
fn main() {
    let chosen: Vec<_> = std::env::args().skip(1).filter(|arg| !arg.starts_with('-')).collect();
    let names = PARTS.map(|(name, _)| name);
    assert!(chosen.iter().all(|name| names.contains(&name.as_str())), "choose from {names:?}");
    let mut table = Table::default();
    for (name, measure) in PARTS {
        if chosen.is_empty() || chosen.iter().any(|wanted| wanted == name) {
            await_empty_cluster();
            eprintln!("Measuring {name}");
            measure(&mut table);
        }
    }
    print!("{table}");
}

/// The namespaces of the last part take a while to go, and the operator would hold their objects in memory.
fn await_empty_cluster() {
    let cluster = Cluster::empty();
    let terminating = format!("{NAMESPACES}?fieldSelector=status.phase=Terminating");
    load::wait("the last part's namespaces to go", || cluster.list(&terminating).is_empty());
}
