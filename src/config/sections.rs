//! The sections of the config file, with their defaults.

use std::{fmt, time::Duration};

use serde::Deserialize;

use super::{ConfigError, VaultConfig, duration};
use crate::wellknown::{is_dns_label, is_object_name};

const DAY: Duration = Duration::from_hours(24);

#[derive(Clone, Debug, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct CaConfig {
    /// The Secret with the user's own CA, which replaces the CA that the operator would generate.
    pub(super) secret_name: Option<String>,
    pub(super) vault: Option<VaultConfig>,
    /// Whether the intermediate comes from `gatehouse ca import`.
    pub(super) imported: bool,
    #[serde(deserialize_with = "duration::deserialize")]
    pub root_lifetime: Duration,
    #[serde(deserialize_with = "duration::deserialize")]
    pub intermediate_lifetime: Duration,
    #[serde(deserialize_with = "duration::deserialize")]
    pub serving_root_lifetime: Duration,
    #[serde(deserialize_with = "duration::deserialize")]
    pub serving_cert_lifetime: Duration,
}

impl Default for CaConfig {
    fn default() -> Self {
        Self {
            secret_name: None,
            vault: None,
            imported: false,
            root_lifetime: 3650 * DAY,
            intermediate_lifetime: 365 * DAY,
            serving_root_lifetime: 3650 * DAY,
            serving_cert_lifetime: 90 * DAY,
        }
    }
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ServiceSecrets {
    pub(super) enabled: Option<bool>,
    #[serde(deserialize_with = "duration::optional")]
    pub(super) cert_lifetime: Option<Duration>,
    #[serde(deserialize_with = "duration::optional")]
    pub(super) max_cert_lifetime: Option<Duration>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct CaInjection {
    pub enabled: bool,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(default)]
pub struct TokenCollector {
    pub enabled: bool,
}

impl Default for TokenCollector {
    fn default() -> Self {
        Self { enabled: true }
    }
}

#[derive(Clone, Debug, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Registration {
    /// A platform may add `namespaceSelector` expressions on these keys.
    pub keep_selector_keys: Vec<String>,
}

impl Default for Registration {
    fn default() -> Self {
        Self { keep_selector_keys: vec!["control-plane".into(), "kubernetes.azure.com/managedby".into()] }
    }
}

#[derive(Clone, Debug, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct InternalDomain {
    pub enabled: bool,
    pub label_key: String,
    pub label_value: String,
    pub domain_annotation: String,
    pub provider_annotation: String,
    pub namespace: String,
    pub seed_namespace_prefix: String,
    pub seed_field: String,
    pub dependents: GroupResource,
}

impl Default for InternalDomain {
    fn default() -> Self {
        Self {
            enabled: true,
            label_key: "gardener.cloud/role".into(),
            label_value: "internal-domain".into(),
            domain_annotation: "dns.gardener.cloud/domain".into(),
            provider_annotation: "dns.gardener.cloud/provider".into(),
            namespace: "garden".into(),
            seed_namespace_prefix: "seed-".into(),
            seed_field: "spec.seedName".into(),
            dependents: GroupResource { group: "core.gardener.cloud".into(), resource: "shoots".into() },
        }
    }
}

impl InternalDomain {
    /// These values end up in selectors and in a CEL expression.
    pub(super) fn check(&self) -> Result<(), ConfigError> {
        let word = |text: &str| {
            !text.is_empty() && text.bytes().all(|c| c.is_ascii_alphanumeric() || b"-_.".contains(&c))
        };
        let key = |text: &str| text.splitn(2, '/').all(word);
        for (name, value, valid, expected) in [
            ("labelKey", &self.label_key, key(&self.label_key), "a label key"),
            ("labelValue", &self.label_value, word(&self.label_value), "a label value"),
            ("domainAnnotation", &self.domain_annotation, key(&self.domain_annotation), "an annotation key"),
            (
                "providerAnnotation",
                &self.provider_annotation,
                key(&self.provider_annotation),
                "an annotation key",
            ),
            ("namespace", &self.namespace, is_dns_label(&self.namespace), "a namespace name"),
            ("seedField", &self.seed_field, word(&self.seed_field), "a field path"),
            (
                "seedNamespacePrefix",
                &self.seed_namespace_prefix,
                is_dns_label(self.seed_namespace_prefix.trim_end_matches('-')),
                "the start of a namespace name",
            ),
        ] {
            if !valid {
                return Err(ConfigError::at(
                    &format!("internalDomain.{name}"),
                    format!("`{value}` is not {expected}"),
                ));
            }
        }
        self.dependents.check("internalDomain.dependents")
    }
}

#[derive(Clone, Debug, Deserialize)]
#[serde(default)]
pub struct NamespaceProtection {
    pub kinds: Vec<GroupResource>,
}

impl Default for NamespaceProtection {
    fn default() -> Self {
        Self {
            kinds: vec![GroupResource {
                group: "terraform.appvia.io".into(),
                resource: "configurations".into(),
            }],
        }
    }
}

#[derive(Clone, Debug, Deserialize)]
#[serde(default)]
pub struct CsrConfig {
    pub enabled: bool,
    /// Signers besides our own whose requests may be approved.
    pub signers: Vec<String>,
}

impl Default for CsrConfig {
    fn default() -> Self {
        Self { enabled: true, signers: Vec::new() }
    }
}

impl CsrConfig {
    pub(super) fn check(&self) -> Result<(), ConfigError> {
        for signer in &self.signers {
            let why = match signer.to_ascii_lowercase().split_once('/') {
                Some((domain, _)) if domain == "kubernetes.io" || domain.ends_with(".kubernetes.io") => {
                    "is one of Kubernetes' own, whose certificates can make the requester cluster admin; remove it"
                }
                Some((domain, name)) if is_object_name(domain) && is_object_name(name) => continue,
                _ => "is not a signer name such as `example.com/serving`",
            };
            return Err(ConfigError::at("csr.signers", format!("`{signer}` {why}")));
        }
        Ok(())
    }
}

/// A kind of object with no version: discovery picks one that is served.
#[derive(Clone, Debug, Deserialize)]
pub struct GroupResource {
    /// The API group, which is empty for the core group.
    #[serde(default)]
    pub group: String,
    pub resource: String,
}

impl GroupResource {
    /// A kind that isn't installed blocks nothing, so a misspelling would switch a guard off.
    pub(super) fn check(&self, key: &str) -> Result<(), ConfigError> {
        let Self { group, resource } = self;
        if !is_dns_label(resource) {
            return Err(ConfigError::at(
                key,
                format!(
                    "`{resource}` is not a resource; write the lower-case plural, such as `persistentvolumeclaims`"
                ),
            ));
        }
        if matches!(group.as_str(), "core" | "v1") || !(group.is_empty() || is_object_name(group)) {
            return Err(ConfigError::at(
                key,
                format!(
                    "`{group}` is not an API group; leave out the version, and write \"\" for the core group"
                ),
            ));
        }
        Ok(())
    }
}

impl fmt::Display for GroupResource {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let dot = if self.group.is_empty() { "" } else { "." };
        write!(f, "{}{dot}{}", self.resource, self.group)
    }
}
