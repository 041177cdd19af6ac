//! Where the `caBundle` fields are in a webhook configuration, a CRD or an APIService.

use k8s_openapi::ByteString;
use serde::Deserialize;
use serde_json::{Value, json};

/// The few fields that injection reads from any of those kinds. The rest is skipped: a CRD's schema can be megabytes.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Target {
    metadata: Metadata,
    webhooks: Vec<Webhook>,
    spec: Spec,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Metadata {
    resource_version: String,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Webhook {
    client_config: Option<ClientConfig>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct ClientConfig {
    ca_bundle: Option<ByteString>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Spec {
    conversion: Conversion,
    service: Option<serde::de::IgnoredAny>,
    ca_bundle: Option<ByteString>,
    #[serde(rename = "insecureSkipTLSVerify")]
    insecure: bool,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Conversion {
    webhook: Webhook,
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum CannotInject {
    #[error(
        "it has no webhook and no Service, so there is no `caBundle` to keep up to date; remove the annotation"
    )]
    NoField,
    #[error("it has `insecureSkipTLSVerify`, which can't be combined with a `caBundle`; remove that field")]
    Insecure,
    #[error(
        "it is one of Gatehouse's own webhook configurations, which trust a separate serving CA; remove the annotation"
    )]
    Ours,
}

impl Target {
    /// A JSON patch, or `None` if every field is current. The patch fails if the object changed after it was read.
    pub fn patch(&self, pem: &str) -> Result<Option<Value>, CannotInject> {
        let hooks =
            self.webhooks.iter().enumerate().map(|(index, hook)| (format!("/webhooks/{index}"), hook));
        let hooks = hooks.chain([("/spec/conversion/webhook".into(), &self.spec.conversion.webhook)]);
        let fields: Vec<_> = hooks
            .filter_map(|(path, hook)| {
                Some((path + "/clientConfig", &hook.client_config.as_ref()?.ca_bundle))
            })
            .chain(self.spec.service.map(|_| ("/spec".into(), &self.spec.ca_bundle)))
            .collect();
        if self.spec.insecure {
            return Err(CannotInject::Insecure);
        }
        if fields.is_empty() {
            return Err(CannotInject::NoField);
        }
        let wanted = ByteString(pem.into());
        let stale = fields.into_iter().filter(|(_, found)| found.as_ref() != Some(&wanted));
        let mut patch: Vec<_> = stale
            .map(|(path, _)| json!({"op": "add", "path": path + "/caBundle", "value": wanted}))
            .collect();
        Ok((!patch.is_empty()).then(|| {
            patch.push(json!({"op": "replace", "path": "/metadata/resourceVersion", "value": self.metadata.resource_version}));
            patch.into()
        }))
    }
}
