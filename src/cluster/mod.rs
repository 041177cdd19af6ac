//! The API server. `api` has what all kinds of object share, and each other module reads or writes one kind.

pub mod api;
pub mod bundle;
pub mod ca_bundles;
pub mod certificate_apis;
pub mod configurations;
pub mod consumers;
pub mod deployment;
pub mod events;
pub mod installed;
pub mod lease;
pub mod lookup;
pub mod namespaces;
pub mod pod_certificate_requests;
pub mod pods;
pub mod secrets;
pub mod services;
pub mod signing_keys;
pub mod survey;

pub use api::{
    Watchable,
    client::{connect, connect_for_lists, infer_config},
    error::{ClusterError, Retry, Retryable, found},
    patch::delete_unchanged,
};
