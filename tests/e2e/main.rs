//! The packaged chart and the image, with real pods. `hack/with-node` provides the cluster.

#[path = "../support/mod.rs"]
mod support;

mod availability;
mod chart;
mod delivery;
mod manual;
mod pods;
mod rotation;
mod step_ca;
mod tokenless;
