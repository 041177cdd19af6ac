//! What a rotation can be waiting for, beyond its usual overlaps.

use std::fmt;

use jiff::Timestamp;

use crate::wellknown::{BUNDLE_CONFIG_MAP, CLUSTER_TRUST_BUNDLE};

/// Something that must have the new root before its signer's time is set.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Holdup {
    /// The bundle in this namespace.
    TrustBundle(String),
    ClusterTrustBundle,
    /// The kind and the name of an object that has a `caBundle`.
    CaBundle(String),
    /// Our own configurations, which hold the serving CA.
    WebhookConfigurations,
}

/// An app that never reloads keeps what is in this Secret today until the certificate expires.
pub struct LastingSecret {
    /// The Secret's namespace and name.
    pub name: String,
    pub until: Timestamp,
}

impl Holdup {
    /// The value of the metric's label.
    pub fn label(&self) -> &'static str {
        match self {
            Self::TrustBundle(_) => "trust_bundle",
            Self::ClusterTrustBundle => "cluster_trust_bundle",
            Self::CaBundle(_) => "ca_bundle",
            Self::WebhookConfigurations => "webhook_configuration",
        }
    }
}

impl fmt::Display for Holdup {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::TrustBundle(namespace) => write!(f, "ConfigMap {namespace}/{BUNDLE_CONFIG_MAP}"),
            Self::ClusterTrustBundle => write!(f, "ClusterTrustBundle {CLUSTER_TRUST_BUNDLE}"),
            Self::CaBundle(object) => f.write_str(object),
            Self::WebhookConfigurations => f.write_str("the webhook configurations"),
        }
    }
}
