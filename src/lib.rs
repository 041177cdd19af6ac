//! Gatehouse is a Kubernetes operator that gives pods short-lived TLS certificates and guards what
//! must not be deleted. The library is the binary's inside; its one public item is [`run`].
//!
//! Imports point down this list, and the services don't import each other.

// Wiring: arguments and output, and the operator's start-up order and tasks.
mod cli;
mod operator;

// Services: gather facts, and carry out what the decisions say.
mod agent;
mod authority;
mod controller;
mod live;
mod rotation;
mod status;
mod webhook;

// The core: the one path from a request to a certificate.
mod issuance;

// Adapters: the API server, the issuer, HTTP, the allocator, logs and metrics.
mod cluster;
mod https;
mod issuer;
mod memory;
mod telemetry;

// Decisions: no async, clock, files or client.
mod apiserver_config;
mod ca;
mod config;
mod convert;
mod files;
mod inject;
mod policy;
mod workload;

// Primitives.
mod object;
mod pki;
mod recent;
mod text;
mod token;
mod wellknown;

#[cfg(feature = "fuzzing")]
#[doc(hidden)]
pub mod fuzzing;
#[cfg(test)]
mod properties;
#[cfg(test)]
mod simulation;

pub use cli::run;
