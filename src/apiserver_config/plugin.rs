//! One plugin's config file and kubeconfig.

use base64::{Engine, prelude::BASE64_STANDARD};
use serde::Deserialize;
use serde_json::{Map, Value, json};

use crate::{
    config::{Error, yaml},
    pki::{Cert, PrivateKey},
};

/// Both may be written in place, or as a block of text.
#[derive(Deserialize)]
pub struct Plugin {
    pub name: String,
    config: Option<Value>,
    kubeconfig: Option<Value>,
}

impl Plugin {
    /// The plugin's file, if it needs one. Where a plugin can read a kubeconfig, that is always ours
    /// or none, so that nobody can point the API server at a file of their choice.
    pub fn config(&self, kubeconfig_path: Option<&str>) -> Result<Option<Value>, Error> {
        let given = self.config.as_ref().map(|config| map("config", config)).transpose()?;
        let is_webhook =
            matches!(self.name.as_str(), "ValidatingAdmissionWebhook" | "MutatingAdmissionWebhook");
        let default = match self.name.as_str() {
            _ if is_webhook => {
                json!({"apiVersion": "apiserver.config.k8s.io/v1", "kind": "WebhookAdmissionConfiguration"})
            }
            "ImagePolicyWebhook" => json!({"imagePolicy": {}}),
            _ => return Ok(given.map(Value::Object)),
        };
        let Some(mut config) = given.or_else(|| kubeconfig_path.and(default.as_object().cloned())) else {
            return Ok(None);
        };
        let holder = if is_webhook {
            check_webhook_kind(&config)?;
            &mut config
        } else {
            config.retain(|key, _| key == "imagePolicy" || !is_spelling_of("imagepolicy", key));
            let policy = config.get_mut("imagePolicy").and_then(Value::as_object_mut);
            policy.ok_or_else(|| Error::at("config", "it needs a map under `imagePolicy`"))?
        };
        holder.retain(|key, _| !is_spelling_of("kubeconfigfile", key));
        holder.insert("kubeConfigFile".into(), kubeconfig_path.unwrap_or_default().into());
        Ok(Some(config.into()))
    }

    pub fn kubeconfig(&self) -> Result<Option<String>, Error> {
        let Some(given) = &self.kubeconfig else { return Ok(None) };
        let kubeconfig = Value::Object(map("kubeconfig", given)?);
        if kubeconfig.get("kind").is_some_and(|kind| kind != "Config") || !kubeconfig["users"].is_array() {
            return Err(Error::at("kubeconfig", "expected `kind: Config` with a list of `users`"));
        }
        // The API server would only find out at its first call, and fail every admission from then on.
        for (list, entry, field) in [
            ("users", "user", "client-certificate-data"),
            ("users", "user", "client-key-data"),
            ("clusters", "cluster", "certificate-authority-data"),
        ] {
            for data in
                kubeconfig[list].as_array().into_iter().flatten().filter_map(|item| item[entry].get(field))
            {
                let text = data.as_str().unwrap_or("?").replace(['\r', '\n'], "");
                let pem =
                    BASE64_STANDARD.decode(text).map_err(|_| Error::at(field, "it is not PEM in base64"))?;
                let parsed = if field == "client-key-data" {
                    PrivateKey::from_pem(&pem).map(drop)
                } else {
                    Cert::from_pem(&pem).map(drop)
                };
                parsed.map_err(|error| Error::at(field, error))?;
            }
        }
        yaml::to_string(&kubeconfig).map(Some)
    }
}

/// Go's JSON reader matches keys under Unicode case folding, in which `K` (Kelvin) is a `k`.
fn is_spelling_of(lower_case: &str, key: &str) -> bool {
    key.to_lowercase() == lower_case
}

fn map(key: &str, value: &Value) -> Result<Map<String, Value>, Error> {
    match value {
        Value::Object(entries) => Ok(entries.clone()),
        Value::String(text) => yaml::settings(text.as_bytes()).map_err(|error| Error::at(key, error)),
        _ => Err(Error::at(key, "expected keys with values")),
    }
}

fn check_webhook_kind(config: &Map<String, Value>) -> Result<(), Error> {
    let text = |key| config.get(key).and_then(Value::as_str).unwrap_or_default();
    match (text("apiVersion"), text("kind")) {
        ("apiserver.config.k8s.io/v1", "WebhookAdmissionConfiguration")
        | ("apiserver.config.k8s.io/v1alpha1", "WebhookAdmission") => Ok(()),
        (version, kind) => Err(Error::at(
            "config",
            format!(
                "the kind is `{kind}` in `{version}`; expected `WebhookAdmissionConfiguration` in `apiserver.config.k8s.io/v1`"
            ),
        )),
    }
}
