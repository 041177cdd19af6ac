//! The parts of cert-manager's objects that a conversion reads.

use std::{collections::BTreeMap, fmt};

use serde::Deserialize;
use serde_json::Value;

use super::ConvertError;
use crate::config::yaml;

/// The namespace is empty for a ClusterIssuer.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Id {
    pub namespace: String,
    pub name: String,
}

pub struct Certificate {
    /// Its place among the input's objects.
    pub index: usize,
    pub id: Id,
    pub spec: CertManagerSpec,
}

pub struct CertManagerIssuer {
    pub index: usize,
    pub id: Id,
    pub source: IssuerSource,
}

pub enum IssuerSource {
    SelfSigned,
    /// The name of the CA's Secret.
    Ca(String),
    /// Any other issuer, such as ACME or Vault.
    Other,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct CertManagerSpec {
    pub secret_name: String,
    issuer_ref: IssuerRef,
    #[serde(rename = "isCA")]
    pub is_ca: bool,
    pub common_name: String,
    pub dns_names: Vec<String>,
    pub ip_addresses: Vec<String>,
    pub uris: Vec<String>,
    pub email_addresses: Vec<String>,
    pub subject: BTreeMap<String, Value>,
    pub usages: Vec<String>,
    pub duration: Option<String>,
    pub private_key: PrivateKeySpec,
    pub keystores: BTreeMap<String, Keystore>,
    pub secret_template: SecretTemplate,
    #[serde(flatten)]
    pub rest: BTreeMap<String, Value>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct IssuerRef {
    name: String,
    kind: String,
    group: String,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct PrivateKeySpec {
    pub algorithm: String,
    pub size: u32,
    pub encoding: String,
    pub rotation_policy: String,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Keystore {
    pub create: bool,
    pub password: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct SecretTemplate {
    pub labels: BTreeMap<String, String>,
    pub annotations: BTreeMap<String, String>,
}

/// Its kind, if it is one of cert-manager's objects.
pub fn kind(object: &Value) -> Option<&str> {
    object["apiVersion"].as_str()?.strip_prefix("cert-manager.io/").and(object["kind"].as_str())
}

impl Id {
    pub fn of(object: &Value, default_namespace: &str) -> Self {
        let text = |key: &str| object["metadata"][key].as_str().filter(|text| !text.is_empty());
        let namespace = if object["kind"] == "ClusterIssuer" {
            ""
        } else {
            text("namespace").unwrap_or(default_namespace)
        };
        Self::new(namespace, text("name").unwrap_or_default())
    }

    pub fn new(namespace: &str, name: &str) -> Self {
        Self { namespace: namespace.into(), name: name.into() }
    }
}

impl fmt::Display for Id {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}{}", self.namespace, if self.namespace.is_empty() { "" } else { "/" }, self.name)
    }
}

impl Certificate {
    pub fn read(index: usize, object: &Value, default_namespace: &str) -> Result<Self, ConvertError> {
        let id = Id::of(object, default_namespace);
        match yaml::typed::<CertManagerSpec>(&object["spec"]) {
            Ok(spec) if spec.secret_name.is_empty() => Err(ConvertError::NoSecretName(id)),
            Ok(spec) => Ok(Self { index, id, spec }),
            Err(source) => Err(ConvertError::Certificate { id, source }),
        }
    }

    /// Returns `None` for an issuer of another project.
    pub fn issuer(&self) -> Option<Id> {
        let IssuerRef { name, kind, group } = &self.spec.issuer_ref;
        let namespace = if kind == "ClusterIssuer" { "" } else { &self.id.namespace };
        ["", "cert-manager.io"].contains(&&**group).then(|| Id::new(namespace, name))
    }

    pub fn issuer_name(&self) -> &str {
        &self.spec.issuer_ref.name
    }

    pub fn secret(&self) -> Id {
        Id::new(&self.id.namespace, &self.spec.secret_name)
    }

    pub fn has_usage(&self, usage: &str) -> bool {
        self.spec.usages.iter().any(|it| it == usage)
    }

    /// One that lists no usage for TLS is good for both. It is taken for a client's if it names no server, or somebody.
    pub fn is_for_clients(&self) -> bool {
        let CertManagerSpec { dns_names, ip_addresses, uris, email_addresses, .. } = &self.spec;
        let names_somebody =
            dns_names.len() + ip_addresses.len() == 0 || uris.len() + email_addresses.len() > 0;
        self.has_usage("client auth")
            || self.has_usage("any")
            || !self.has_usage("server auth") && names_somebody
    }
}

impl CertManagerIssuer {
    pub fn read(index: usize, object: &Value, default_namespace: &str) -> Self {
        let spec = &object["spec"];
        let source = match spec["ca"]["secretName"].as_str() {
            Some(secret) => IssuerSource::Ca(secret.into()),
            None if spec.get("selfSigned").is_some() => IssuerSource::SelfSigned,
            None => IssuerSource::Other,
        };
        Self { index, id: Id::of(object, default_namespace), source }
    }
}
