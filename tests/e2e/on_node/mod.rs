//! Tests that need more of `hack/node` than its API server: its container runtime, its network, its
//! kubelet or an image that only it holds.

mod crashes;
mod deadline;
mod nodes;
mod pod_certificates;
mod recipes;
mod slow;
mod step_ca;
mod tasks;
mod upgrade;
mod vault;
