//! The reconcilers. Each runs until it is dropped, and retries what fails. Every replica runs `pod_certificates` and
//! `peers`, and only the leader runs the rest.

pub mod ca_injection;
pub mod cluster_trust_bundle;
pub mod csr;
pub mod expiry;
pub mod peers;
pub mod pod_certificates;
pub mod queue;
pub mod registration;
pub mod secrets;
pub mod token_gc;
pub mod trust_bundle;
pub mod write_limit;
