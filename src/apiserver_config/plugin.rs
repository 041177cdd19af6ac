//! One plugin's config file and kubeconfig. Each type names the fields that are checked or set, and
//! passes the rest through.

use base64::{Engine, prelude::BASE64_STANDARD};
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use serde_json::{Map, Value};

use super::{API_VERSION, error::PluginError};
use crate::{
    config::yaml,
    pki::{Cert, PkiError, PrivateKey},
};

const WEBHOOK_KIND: &str = "WebhookAdmissionConfiguration";

/// The config and the kubeconfig may each be written in place, or as a block of text.
#[derive(Deserialize)]
pub struct Plugin {
    pub name: String,
    config: Option<Value>,
    kubeconfig: Option<Value>,
}

#[derive(Serialize)]
#[serde(untagged)]
pub enum PluginConfig {
    Webhook(WebhookConfig),
    ImagePolicy(ImagePolicyConfig),
    Other(Map<String, Value>),
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct WebhookConfig {
    #[serde(default)]
    api_version: String,
    #[serde(default)]
    kind: String,
    #[serde(flatten)]
    settings: KubeconfigHolder,
}

#[derive(Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ImagePolicyConfig {
    image_policy: KubeconfigHolder,
    #[serde(flatten)]
    other: Map<String, Value>,
}

/// The part of a config that may name a kubeconfig.
#[derive(Default, Serialize, Deserialize)]
struct KubeconfigHolder(Map<String, Value>);

#[derive(Deserialize)]
struct Kubeconfig {
    users: Vec<KubeconfigEntry>,
    #[serde(default)]
    clusters: Vec<KubeconfigEntry>,
}

#[derive(Deserialize)]
struct KubeconfigEntry {
    #[serde(default, rename = "user", alias = "cluster")]
    data: InlineData,
}

#[derive(Default, Deserialize)]
struct InlineData {
    #[serde(rename = "client-certificate-data")]
    certificate: Option<String>,
    #[serde(rename = "client-key-data")]
    key: Option<String>,
    #[serde(rename = "certificate-authority-data")]
    ca: Option<String>,
}

impl Plugin {
    /// The plugin's file, if it needs one. Where a plugin can read a kubeconfig, that is always ours
    /// or none, so that nobody can point the API server at a file of their choice.
    pub fn config(&self, kubeconfig_path: Option<&str>) -> Result<Option<PluginConfig>, PluginError> {
        let given = self.config.as_ref().map(|config| map("config", config)).transpose()?;
        let path = kubeconfig_path.unwrap_or_default();
        Ok(match self.name.as_str() {
            _ if given.is_none() && kubeconfig_path.is_none() => None,
            "ValidatingAdmissionWebhook" | "MutatingAdmissionWebhook" => {
                let mut config = given.map(WebhookConfig::read).transpose()?.unwrap_or_default();
                config.settings.set_kubeconfig(path);
                Some(PluginConfig::Webhook(config))
            }
            "ImagePolicyWebhook" => {
                let given = given.map(|given| typed(given).map_err(|_| PluginError::NoImagePolicy));
                let mut config: ImagePolicyConfig = given.transpose()?.unwrap_or_default();
                config.other.retain(|key, _| !is_spelling_of("imagepolicy", key));
                config.image_policy.set_kubeconfig(path);
                Some(PluginConfig::ImagePolicy(config))
            }
            _ => given.map(PluginConfig::Other),
        })
    }

    pub fn kubeconfig(&self) -> Result<Option<Value>, PluginError> {
        let Some(given) = &self.kubeconfig else { return Ok(None) };
        let whole = Value::Object(map("kubeconfig", given)?);
        if whole.get("kind").is_some_and(|kind| kind != "Config") || !whole["users"].is_array() {
            return Err(PluginError::NotAKubeconfig);
        }
        let Kubeconfig { users, clusters } =
            yaml::typed(&whole).map_err(|source| PluginError::Yaml { key: "kubeconfig", source })?;
        // The API server would only find out at its first call, and fail every admission from then on.
        for KubeconfigEntry { data } in users.into_iter().chain(clusters) {
            check_pem("client-certificate-data", data.certificate, Cert::from_pem)?;
            check_pem("client-key-data", data.key, PrivateKey::from_pem)?;
            check_pem("certificate-authority-data", data.ca, Cert::from_pem)?;
        }
        Ok(Some(whole))
    }
}

impl Default for WebhookConfig {
    fn default() -> Self {
        Self {
            api_version: API_VERSION.into(),
            kind: WEBHOOK_KIND.into(),
            settings: KubeconfigHolder::default(),
        }
    }
}

impl WebhookConfig {
    fn read(given: Map<String, Value>) -> Result<Self, PluginError> {
        let config: Self =
            typed(given).map_err(|error| PluginError::Yaml { key: "config", source: error.into() })?;
        match (config.api_version.as_str(), config.kind.as_str()) {
            (API_VERSION, WEBHOOK_KIND) | ("apiserver.config.k8s.io/v1alpha1", "WebhookAdmission") => {
                Ok(config)
            }
            _ => Err(PluginError::WrongKind { api_version: config.api_version, kind: config.kind }),
        }
    }
}

impl KubeconfigHolder {
    fn set_kubeconfig(&mut self, path: &str) {
        self.0.retain(|key, _| !is_spelling_of("kubeconfigfile", key));
        self.0.insert("kubeConfigFile".into(), path.into());
    }
}

/// Go's JSON reader matches keys under Unicode case folding, in which the Kelvin sign is a `k`.
fn is_spelling_of(lower_case: &str, key: &str) -> bool {
    key.to_lowercase() == lower_case
}

fn map(key: &'static str, value: &Value) -> Result<Map<String, Value>, PluginError> {
    match value {
        Value::Object(entries) => Ok(entries.clone()),
        Value::String(text) => {
            yaml::settings(text.as_bytes()).map_err(|source| PluginError::Yaml { key, source })
        }
        _ => Err(PluginError::NotAMap(key)),
    }
}

fn typed<T: DeserializeOwned>(entries: Map<String, Value>) -> serde_json::Result<T> {
    serde_json::from_value(entries.into())
}

fn check_pem<T>(
    key: &'static str,
    data: Option<String>,
    parse: fn(&[u8]) -> Result<T, PkiError>,
) -> Result<(), PluginError> {
    let Some(data) = data else { return Ok(()) };
    let pem =
        BASE64_STANDARD.decode(data.replace(['\r', '\n'], "")).map_err(|_| PluginError::NotBase64(key))?;
    parse(&pem).map(drop).map_err(|source| PluginError::Pem { key, source })
}
