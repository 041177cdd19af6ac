//! Decisions: each takes facts and returns a verdict or a plan. None reads a clock or a client.

pub mod ca_injection;
pub mod csr;
pub mod csr_delivery;
pub mod internal_domain;
pub mod names;
pub mod namespace;
pub mod pod_certificate;
pub mod registration;
pub mod webhooks;

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::Secret;
use kube::core::ObjectMeta;

use crate::{
    config::{Config, Lifetimes},
    pki::Name,
    wellknown::ENABLED_LABEL,
};

/// Who may have which certificate. Admission, the authority and the CSR signer share one.
#[derive(Clone, Debug)]
pub struct Rules {
    pub names: names::Policy,
    pub lifetimes: Lifetimes,
    pub secret_lifetimes: Lifetimes,
}

impl Rules {
    /// Nobody gets a name that covers one in `reserved`.
    pub fn new(config: &Config, reserved: Vec<Name>) -> Self {
        Self {
            names: names::Policy::new(config, reserved),
            lifetimes: config.lifetimes(),
            secret_lifetimes: config.secret_lifetimes(config.issuer().needs_csr()),
        }
    }
}

/// A refusal, with the status that the API server passes on to the user.
#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize, thiserror::Error)]
#[error("{message}")]
pub struct Denial {
    pub code: u16,
    pub message: String,
}

impl Denial {
    pub fn forbidden(message: impl Into<String>) -> Self {
        Self { code: 403, message: message.into() }
    }

    pub fn invalid(message: impl Into<String>) -> Self {
        Self { code: 422, message: message.into() }
    }

    /// The denial for a failed look-up, after which the request is denied to be safe.
    pub fn undecided(message: impl Into<String>) -> Self {
        Self { code: 500, message: message.into() }
    }
}

/// The value of a label or an annotation. An empty one counts as absent.
pub fn value_of<'a>(map: Option<&'a BTreeMap<String, String>>, key: &str) -> Option<&'a str> {
    map?.get(key).map(|value| value.trim()).filter(|value| !value.is_empty())
}

pub fn annotation<'a>(object: &'a ObjectMeta, key: &str) -> Option<&'a str> {
    value_of(object.annotations.as_ref(), key)
}

pub fn field<'a>(secret: &'a Secret, key: &str) -> Option<&'a [u8]> {
    secret.data.as_ref()?.get(key).map(|bytes| bytes.0.as_slice())
}

/// Whether the mutating webhook's selector leaves `namespace` out, even if it is enabled.
pub fn is_exempt(namespace: &str, own_namespace: &str) -> bool {
    namespace == own_namespace || namespace == "kube-system"
}

/// Why nothing in a namespace gets a certificate.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum ClosedNamespace {
    #[error("pods in namespace `{0}` never get a certificate; use another namespace")]
    Exempt(String),
    #[error("Secrets in Gatehouse's own namespace `{0}` never get a certificate; use another namespace")]
    Own(String),
    #[error(
        "namespace `{0}` is not enabled; run `kubectl label namespace {0} {key}={value}`",
        key = ENABLED_LABEL.0, value = ENABLED_LABEL.1
    )]
    NotEnabled(String),
}
