//! Where and how to have Vault or OpenBao sign an intermediate.

use std::{path::PathBuf, time::Duration};

use serde::Deserialize;

use super::{BaseUrl, ConfigError, duration};
use crate::{pki::Cert, wellknown::is_object_name};

#[derive(Clone, Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct VaultConfig {
    pub address: BaseUrl,
    /// The role to log in as, with Vault's Kubernetes auth method.
    pub role: String,
    #[serde(default = "pki")]
    pki_path: String,
    #[serde(default = "kubernetes")]
    auth_path: String,
    #[serde(default)]
    pub namespace: String,
    /// The CA certificates of the Vault server, as PEM. If empty, the server's certificate must be publicly trusted.
    #[serde(default)]
    pub ca_bundle: String,
    /// The name or ID of the engine's issuer. If empty, its default issuer signs.
    #[serde(default)]
    issuer: String,
    /// A `kubernetes.io/tls` Secret, for a listener that asks for a client certificate.
    #[serde(default)]
    client_cert_secret_name: String,
    /// The audience of the ServiceAccount token that the chart projects for Vault.
    #[serde(default = "vault")]
    pub audience: String,
    #[serde(default = "token_path")]
    pub token_path: PathBuf,
    #[serde(default = "week", deserialize_with = "duration::deserialize")]
    pub lifetime: Duration,
}

fn pki() -> String {
    "pki".into()
}

fn kubernetes() -> String {
    "kubernetes".into()
}

fn vault() -> String {
    "vault".into()
}

fn token_path() -> PathBuf {
    "/var/run/gatehouse/vault/token".into()
}

fn week() -> Duration {
    Duration::from_hours(7 * 24)
}

impl VaultConfig {
    pub fn pki_path(&self) -> &str {
        self.pki_path.trim_matches('/')
    }

    pub fn auth_path(&self) -> &str {
        let path = self.auth_path.trim_matches('/');
        path.strip_prefix("auth/").unwrap_or(path)
    }

    pub fn issuer(&self) -> Option<&str> {
        Some(self.issuer.as_str()).filter(|name| !name.is_empty())
    }

    pub fn client_cert_secret(&self) -> Option<&str> {
        Some(self.client_cert_secret_name.as_str()).filter(|name| !name.is_empty())
    }

    /// The URL of the PKI engine, which identifies it in the stored CA.
    pub fn place(&self) -> String {
        let parts = [self.address.as_str(), "v1", self.namespace.trim_matches('/'), self.pki_path()];
        parts.into_iter().filter(|part| !part.is_empty()).collect::<Vec<_>>().join("/")
    }

    /// The paths are checked because they end up in URLs and in a header.
    pub(super) fn check(&self) -> Result<(), ConfigError> {
        let is_word = |part: &str| {
            !part.is_empty()
                && !part.starts_with('.')
                && part.bytes().all(|c| c.is_ascii_alphanumeric() || b"-_.".contains(&c))
        };
        let namespace = Some(self.namespace.trim_matches('/')).filter(|name| !name.is_empty());
        for (key, path) in [
            ("pkiPath", Some(self.pki_path())),
            ("authPath", Some(self.auth_path())),
            ("namespace", namespace),
        ] {
            if let Some(path) = path.filter(|path| !path.split('/').all(is_word)) {
                return Err(ConfigError::at(
                    &format!("ca.vault.{key}"),
                    format!("`{path}` is not a path of letters, digits, `-`, `_` and `/`"),
                ));
            }
        }
        if let Some(name) = self.issuer().filter(|name| !is_word(name)) {
            return Err(ConfigError::at(
                "ca.vault.issuer",
                format!("`{name}` is not a name of letters, digits, `-` and `_`"),
            ));
        }
        if let Some(name) = self.client_cert_secret().filter(|name| !is_object_name(name)) {
            return Err(ConfigError::at(
                "ca.vault.clientCertSecretName",
                format!("`{name}` is not a Secret name"),
            ));
        }
        if !self.ca_bundle.is_empty() {
            Cert::all_from_pem(self.ca_bundle.as_bytes())
                .map_err(|why| ConfigError::at("ca.vault.caBundle", why))?;
        }
        Ok(())
    }
}
