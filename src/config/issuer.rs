//! Which issuer a config names. This is the one place that works it out.

use std::path::PathBuf;

use super::{BaseUrl, Config, VaultConfig};

#[derive(Clone, Debug)]
pub enum IssuerConfig {
    /// A CA that the operator makes and rotates.
    BuiltIn,
    /// The user's CA, in a Secret that the operator only reads.
    Supplied {
        secret_name: String,
    },
    Vault(Box<VaultConfig>),
    /// An intermediate that a person has had signed.
    Imported,
    StepCa(StepCaConfig),
}

#[derive(Clone, Debug)]
pub struct StepCaConfig {
    pub url: BaseUrl,
    pub root_path: PathBuf,
    pub password_path: PathBuf,
    /// These two come from flags.
    pub provisioner_name: Option<String>,
    pub provisioner_kid: Option<String>,
}

impl Config {
    pub fn issuer(&self) -> IssuerConfig {
        // The defaults are where autocert's manifests mount these files.
        let path = |given: &Option<PathBuf>, default: &str| given.clone().unwrap_or_else(|| default.into());
        match (&self.ca_url, &self.ca.secret_name) {
            (Some(url), _) => IssuerConfig::StepCa(StepCaConfig {
                url: url.clone(),
                root_path: path(&self.root_ca_path, "/home/step/certs/root_ca.crt"),
                password_path: path(&self.provisioner_password_path, "/home/step/password/password"),
                provisioner_name: None,
                provisioner_kid: None,
            }),
            (None, Some(name)) => IssuerConfig::Supplied { secret_name: name.clone() },
            _ if let Some(vault) = &self.ca.vault => IssuerConfig::Vault(vault.clone().into()),
            _ if self.ca.imported => IssuerConfig::Imported,
            (None, None) => IssuerConfig::BuiltIn,
        }
    }
}

impl IssuerConfig {
    /// Whether it can't sign a bare public key.
    pub fn needs_csr(&self) -> bool {
        matches!(self, Self::StepCa(_))
    }

    /// Where pods redeem their one-time tokens, if that is not at the operator.
    pub fn remote_url(&self) -> Option<&BaseUrl> {
        match self {
            Self::BuiltIn | Self::Supplied { .. } | Self::Vault(_) | Self::Imported => None,
            Self::StepCa(step_ca) => Some(&step_ca.url),
        }
    }
}
