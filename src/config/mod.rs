//! The config file: autocert's keys and ours. A [`Config`] from [`Config::parse`] is consistent.

pub mod delivery;
pub mod duration;
mod error;
mod grant;
mod issuer;
mod sections;
mod trust;
mod url;
mod vault;
pub mod yaml;

use std::{collections::BTreeMap, path::PathBuf, time::Duration};

pub use error::{ConfigError, InvalidValue};
pub use grant::Grant;
pub use issuer::{IssuerConfig, StepCaConfig};
use k8s_openapi::api::core::v1::{Container, LocalObjectReference, Volume};
pub use sections::{
    CaConfig, CaInjection, CsrConfig, GroupResource, InternalDomain, NamespaceProtection, Registration,
    ServiceSecrets, TokenCollector,
};
use serde::Deserialize;
pub use vault::VaultConfig;

pub use self::{trust::Trust, url::BaseUrl};
use crate::wellknown::{is_dns_label, is_object_name};

/// The most that a ConfigMap can hold.
pub const MAX_SIZE: usize = 1 << 20;

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Config {
    pub log_format: LogFormat,
    address: Option<String>,
    pub service: Option<String>,
    cluster_domain: Option<String>,
    trust_domain: Option<String>,

    pub ca: CaConfig,
    ca_url: Option<BaseUrl>,
    #[serde(rename = "rootCAPath")]
    root_ca_path: Option<PathBuf>,
    provisioner_password_path: Option<PathBuf>,

    #[serde(deserialize_with = "duration::optional")]
    cert_lifetime: Option<Duration>,
    #[serde(deserialize_with = "duration::optional")]
    min_cert_lifetime: Option<Duration>,
    #[serde(deserialize_with = "duration::optional")]
    max_cert_lifetime: Option<Duration>,
    #[serde(deserialize_with = "duration::optional")]
    token_lifetime: Option<Duration>,

    name_policy: Option<NamePolicy>,
    restrict_certificates_to_namespace: Option<bool>,
    pub allowed_names: BTreeMap<String, Vec<Grant>>,

    pub enrollment: Enrollment,
    pub bootstrapper: Container,
    pub renewer: Container,
    pub certs_volume: Option<Volume>,
    pub image_pull_secrets: Vec<LocalObjectReference>,

    service_secrets: ServiceSecrets,
    pub ca_injection: CaInjection,
    pub trust: Trust,

    pub token_collector: TokenCollector,
    pub registration: Registration,
    pub internal_domain: InternalDomain,
    pub namespace_protection: NamespaceProtection,
    pub csr: CsrConfig,
}

#[derive(Clone, Copy, Debug, Default, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum LogFormat {
    #[default]
    Json,
    Text,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "camelCase")]
#[value(rename_all = "camelCase")]
pub enum Enrollment {
    #[default]
    TokenSecret,
    ServiceAccount,
    PodCertificate,
    /// `PodCertificate` where the cluster can do that, and else `ServiceAccount`.
    Auto,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum NamePolicy {
    Open,
    Namespace,
    Strict,
}

#[derive(Clone, Copy, Debug)]
pub struct Lifetimes {
    pub default: Duration,
    pub min: Duration,
    pub max: Duration,
    max_key: &'static str,
}

#[derive(Debug, thiserror::Error)]
#[error(
    "a lifetime of {} is out of range; choose from {} (`minCertLifetime`) to {} (`{}`)",
    duration::display(*.asked), duration::display(.allowed.min), duration::display(.allowed.max), .allowed.max_key
)]
pub struct LifetimeOutOfRange {
    asked: Duration,
    allowed: Lifetimes,
}

impl Config {
    pub fn parse(bytes: &[u8]) -> Result<Self, ConfigError> {
        let config: Self = yaml::settings(bytes)?;
        config.check_names()?;
        config.check_issuing()?;
        config.internal_domain.check()?;
        config.csr.check()?;
        config.trust.check()?;
        config
            .namespace_protection
            .kinds
            .iter()
            .try_for_each(|kind| kind.check("namespaceProtection.kinds"))?;
        Ok(config)
    }

    /// The port of autocert's `address`.
    pub fn port(&self) -> Option<u16> {
        self.address.as_ref()?.rsplit_once(':')?.1.parse().ok()
    }

    pub fn cluster_domain(&self) -> String {
        self.cluster_domain.as_deref().unwrap_or("cluster.local").trim_matches('.').to_ascii_lowercase()
    }

    pub fn trust_domain(&self) -> String {
        self.trust_domain.clone().unwrap_or_else(|| self.cluster_domain())
    }

    pub fn name_policy(&self) -> NamePolicy {
        self.name_policy.or(self.restriction()).unwrap_or(NamePolicy::Open)
    }

    pub fn token_lifetime(&self) -> Duration {
        self.token_lifetime.unwrap_or(Duration::from_mins(5))
    }

    /// Lifetimes that are not set adjust to fit those that are. With `certLifetime: 720h` alone, the maximum
    /// becomes 720h.
    pub fn lifetimes(&self) -> Lifetimes {
        let (day, short) = (Duration::from_hours(24), Duration::from_mins(5));
        let unless_set = day
            .max(self.min_cert_lifetime.unwrap_or(short))
            .min(self.max_cert_lifetime.unwrap_or(Duration::MAX));
        let default = self.cert_lifetime.unwrap_or(unless_set);
        Lifetimes {
            default,
            min: self.min_cert_lifetime.unwrap_or(short.min(default)),
            max: self.max_cert_lifetime.unwrap_or(day.max(default)),
            max_key: "maxCertLifetime",
        }
    }

    /// This is on by default only if the CSR signer and the token collector are both on. Together they have the same
    /// permissions on Secrets, so an upgrade grants no new ones. The chart's template
    /// `gatehouse.serviceSecrets` must agree.
    pub fn has_service_secrets(&self) -> bool {
        self.service_secrets.enabled.unwrap_or(self.csr.enabled && self.token_collector.enabled)
    }

    /// Service Secrets last long by default, for apps that never reload. step-ca would refuse such lifetimes, so with
    /// step-ca the pods' lifetimes apply.
    pub fn secret_lifetimes(&self, step_ca_signs: bool) -> Lifetimes {
        let (pods, days) = (self.lifetimes(), |count: u64| Duration::from_hours(24 * count));
        let usual = if step_ca_signs { (pods.default, pods.max) } else { (days(90), days(365)) };
        let ServiceSecrets { cert_lifetime, max_cert_lifetime, .. } = self.service_secrets;
        let default = cert_lifetime.unwrap_or(usual.0.min(max_cert_lifetime.unwrap_or(Duration::MAX)));
        Lifetimes {
            default,
            min: pods.min.min(default),
            max: max_cert_lifetime.unwrap_or(usual.1.max(default)),
            max_key: "serviceSecrets.maxCertLifetime",
        }
    }

    fn restriction(&self) -> Option<NamePolicy> {
        self.restrict_certificates_to_namespace
            .map(|on| if on { NamePolicy::Namespace } else { NamePolicy::Open })
    }

    fn check_names(&self) -> Result<(), ConfigError> {
        if self.restriction().is_some_and(|restriction| restriction != self.name_policy()) {
            return Err(ConfigError::at(
                "namePolicy",
                "it conflicts with `restrictCertificatesToNamespace`; keep one of the two",
            ));
        }
        if self.ca_injection.enabled && self.name_policy() == NamePolicy::Open {
            return Err(ConfigError::at(
                "caInjection.enabled",
                "under `namePolicy: open` any pod could get a webhook's name and pose as it; set `namePolicy: strict`",
            ));
        }
        for (key, domain) in [("clusterDomain", self.cluster_domain()), ("trustDomain", self.trust_domain())]
        {
            if !is_object_name(&domain) {
                return Err(ConfigError::at(
                    key,
                    format!("`{domain}` is not a domain such as `cluster.local`"),
                ));
            }
        }
        if let Some(key) = self.allowed_names.keys().find(|key| *key != "*" && !is_dns_label(key)) {
            return Err(ConfigError::at(
                "allowedNames",
                format!("`{key}` is neither a namespace name nor \"*\""),
            ));
        }
        if let Some(address) = self.address.as_ref().filter(|_| self.port().is_none()) {
            return Err(ConfigError::at("address", format!("`{address}` is not an address such as `:4443`")));
        }
        if let Some(service) = self.service.as_ref().filter(|service| !is_dns_label(service)) {
            return Err(ConfigError::at("service", format!("`{service}` is not a Service name")));
        }
        Ok(())
    }

    fn check_issuing(&self) -> Result<(), ConfigError> {
        let lifetimes = self.lifetimes();
        if lifetimes.min > lifetimes.max {
            return Err(ConfigError::at("minCertLifetime", "it is longer than `maxCertLifetime`"));
        }
        lifetimes.check(lifetimes.default).map_err(|why| ConfigError::at("certLifetime", why))?;
        let secrets = self.secret_lifetimes(self.ca_url.is_some());
        secrets.check(secrets.default).map_err(|why| ConfigError::at("serviceSecrets.certLifetime", why))?;
        let issuers = [
            ("caUrl", self.ca_url.is_some()),
            ("ca.secretName", self.ca.secret_name.is_some()),
            ("ca.vault", self.ca.vault.is_some()),
            ("ca.imported", self.ca.imported),
        ];
        let mut named = issuers.into_iter().filter(|(_, is_set)| *is_set);
        if let (Some((first, _)), Some((second, _))) = (named.next(), named.next()) {
            return Err(ConfigError::at(
                second,
                format!("`{first}` names an issuer too, and there can be only one; remove one of the two"),
            ));
        }
        self.ca.vault.iter().try_for_each(VaultConfig::check)?;
        match &self.ca.secret_name {
            Some(name) if !is_object_name(name) => {
                Err(ConfigError::at("ca.secretName", format!("`{name}` is not a Secret name")))
            }
            _ => Ok(()),
        }
    }
}

/// Parses a flag that names a namespace or a Service.
pub fn dns_label(text: &str) -> Result<String, InvalidValue> {
    is_dns_label(text)
        .then(|| text.to_owned())
        .ok_or(InvalidValue("use up to 63 lower-case letters, digits and `-`"))
}

impl Lifetimes {
    pub fn check(&self, asked: Duration) -> Result<Duration, LifetimeOutOfRange> {
        if (self.min..=self.max).contains(&asked) {
            Ok(asked)
        } else {
            Err(LifetimeOutOfRange { asked, allowed: *self })
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn an_empty_file_gives_the_defaults() {
        let config = Config::parse(b"# nothing\n").unwrap();
        let Lifetimes { default, min, max, .. } = config.lifetimes();
        assert_eq!([default, min, max].map(|lifetime| lifetime.as_secs()), [86400, 300, 86400]);
        assert_eq!((config.name_policy(), config.enrollment), (NamePolicy::Open, Enrollment::TokenSecret));
    }

    /// The field names of a struct, as serde has them.
    fn keys<T: serde::de::DeserializeOwned>() -> &'static [&'static str] {
        serde_aux::serde_introspection::serde_introspect::<T>()
    }

    #[test]
    fn the_reference_lists_exactly_these_keys() {
        let expand = |key: &&str| {
            match *key {
                "ca" => keys::<CaConfig>(),
                "caInjection" => keys::<CaInjection>(),
                "serviceSecrets" => keys::<ServiceSecrets>(),
                "trust" => keys::<Trust>(),
                "csr" => keys::<CsrConfig>(),
                "internalDomain" => keys::<InternalDomain>(),
                "namespaceProtection" => keys::<NamespaceProtection>(),
                "registration" => keys::<Registration>(),
                "tokenCollector" => keys::<TokenCollector>(),
                _ => &[""],
            }
            .iter()
            .map(|inner| format!("{key}.{inner}").trim_end_matches('.').to_owned())
            .collect::<Vec<_>>()
        };
        let rows = include_str!("../../docs/reference/configuration.md")
            .lines()
            .filter_map(|row| row.strip_prefix("| `")?.split('`').next());
        let documented: BTreeSet<_> = rows.filter(|key| !key.starts_with("--")).map(String::from).collect();
        let vault = keys::<VaultConfig>().iter().map(|key| format!("ca.vault.{key}"));
        let known = keys::<Config>().iter().flat_map(expand).filter(|key| key != "ca.vault");
        assert_eq!(documented, known.chain(vault).collect());
    }

    #[test]
    fn unset_lifetimes_adjust_to_those_that_are_set() {
        let lifetimes = |text: &str| Config::parse(text.as_bytes()).unwrap().lifetimes();
        assert_eq!(lifetimes("certLifetime: 720h").max, Duration::from_hours(720));
        assert_eq!(lifetimes("maxCertLifetime: 1h").default, Duration::from_hours(1));
        assert_eq!(lifetimes("certLifetime: 1m").min, Duration::from_mins(1));
    }

    #[test]
    fn a_bad_file_gets_the_key_and_the_reason() {
        for (text, expected) in [
            ("certLifetme: 1h", "unknown key `certLifetme`"),
            ("renewer: {resources: {limts: {}}}", "unknown key `renewer.resources.limts`"),
            ("certLifetime: 1d", "`certLifetime`: `1d` is not usable"),
            ("tokenLifetime: 300", "`tokenLifetime`: `300` is not usable"),
            ("{certLifetime: 2h, maxCertLifetime: 1h}", "`certLifetime`: a lifetime of 2h is out of range"),
            ("enrollment: secret", "`enrollment`: unknown variant `secret`"),
            ("{namePolicy: strict, restrictCertificatesToNamespace: true}", "conflicts"),
            ("allowedNames: {shop: ['a b']}", "`allowedNames.shop[0]`: `a b` is not a valid name"),
            ("caInjection: {enabled: true}", "under `namePolicy: open` any pod could"),
            ("trust: {additionalRoots: [ca.crt]}", "`trust.additionalRoots[0]`: it holds no certificate"),
            (
                "serviceSecrets: {certLifetime: 2h, maxCertLifetime: 1h}",
                "to 1h (`serviceSecrets.maxCertLifetime`)",
            ),
            ("ca: {imported: true, secretName: own}", "`ca.imported`: `ca.secretName` names an issuer too"),
            ("ca: {vault: {address: vault, role: it, pkiPath: 'pki/../sys'}}", "`ca.vault.pkiPath`"),
            ("caUrl: http://ca", "`caUrl`: `http://ca` is not a URL"),
            ("csr: {signers: [kubernetes.io/kube-apiserver-client]}", "cluster admin"),
            ("csr: {signers: ['example.com/*']}", "not a signer name"),
            ("namespaceProtection: {kinds: [{resource: PersistentVolumeClaim}]}", "lower-case plural"),
            (
                "namespaceProtection: {kinds: [{group: apps/v1, resource: deployments}]}",
                "leave out the version",
            ),
            ("internalDomain: {namespace: \"a' || true\"}", "`internalDomain.namespace`"),
        ] {
            let error = Config::parse(text.as_bytes()).unwrap_err().to_string();
            assert!(error.contains(expected), "{text}: {error}");
        }
    }
}
