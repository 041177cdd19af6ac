//! Gatehouse is a Kubernetes operator that gives pods short-lived TLS certificates and guards what
//! must not be deleted. The library is the binary's inside; its one public item is [`run`].
//!
//! Imports point down this list, and the services don't import each other.

// Wiring: subcommands, start-up order, supervision.
mod cli;

// Services: gather facts, and carry out what the decisions say.
mod agent;
mod authority;
mod controller;
mod webhook;

// Adapters: the API server, the issuer, HTTP, logs and metrics.
mod cluster;
mod https;
mod issuer;
mod telemetry;

// Decisions: no async, clock, files or client.
mod apiserver_config;
mod config;
mod inject;
mod policy;

// Primitives.
mod pki;
mod token;
mod wellknown;

#[cfg(test)]
mod properties;

pub use cli::run;
