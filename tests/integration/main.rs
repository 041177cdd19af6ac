//! The binary against a real etcd and kube-apiserver, under the chart's RBAC. Each test has a
//! control plane of its own, because webhook configurations are cluster-wide.

#[path = "../support/mod.rs"]
mod support;

mod agent;
mod apiserver_config;
mod authority;
mod ca;
mod ca_injection;
mod cli;
mod company_ca;
mod conformance;
mod csr;
mod deadline;
mod faults;
mod fitting;
mod floods;
mod healing;
mod imported_ca;
mod intermediate;
mod internal_domain;
mod issuer_changes;
mod large_objects;
mod limits;
mod links;
mod local_pod;
mod mutator;
mod namespaces;
mod odd_cas;
mod platforms;
mod pod_certificates;
mod pod_key;
mod reconcilers;
mod records;
mod registration;
mod released;
mod secrets;
mod service_secrets;
mod step_ca;
mod stolen_account;
mod takeover;
mod teams;
mod trust;
mod unusual_changes;
mod vault;
mod vault_setups;
mod verify_port;
