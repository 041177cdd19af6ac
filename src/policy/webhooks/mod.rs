//! The webhook configurations that an installation should have, made from the embedded manifests.

use k8s_openapi::{
    ByteString,
    api::admissionregistration::v1::{MatchCondition, MutatingWebhook},
    apimachinery::pkg::apis::meta::v1::LabelSelector,
};
use kube::core::ObjectMeta;
use serde::{Deserialize, Serialize};

use crate::{
    config::{BaseUrl, InternalDomain, yaml, yaml::YamlError},
    pki::Cert,
    wellknown::{Installation, route},
};

/// Names the installation that owns a configuration, even when its hooks have a URL and no Service.
pub const INSTALLATION_ANNOTATION: &str = "gatehouse.dev/installation";

/// A webhook configuration of either kind. A validating hook is a mutating one less a field.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Configuration {
    pub api_version: String,
    pub kind: ConfigurationKind,
    pub metadata: ObjectMeta,
    #[serde(default)]
    pub webhooks: Vec<MutatingWebhook>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum ConfigurationKind {
    #[serde(rename = "MutatingWebhookConfiguration")]
    Mutating,
    #[serde(rename = "ValidatingWebhookConfiguration")]
    Validating,
}

/// The three configurations of an installation, in the order in which they are written.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ConfigurationId {
    Mutating,
    Validating,
    NamespaceProtection,
}

/// The values that are filled into the embedded manifests.
#[derive(Clone, Debug)]
pub struct WebhookSettings {
    pub installation: Installation,
    pub service_port: u16,
    pub url: Option<BaseUrl>,
    pub internal_domain: InternalDomain,
    pub namespace_protection: bool,
}

impl ConfigurationId {
    pub const ALL: [Self; 3] = [Self::Mutating, Self::Validating, Self::NamespaceProtection];

    pub fn name(self, installation: &Installation) -> String {
        format!("{}-{}", installation.name, self.suffix())
    }

    pub fn suffix(self) -> &'static str {
        match self {
            Self::Mutating => "mutating",
            Self::Validating => "validating",
            Self::NamespaceProtection => "namespace-protection",
        }
    }

    pub fn kind(self) -> ConfigurationKind {
        if self == Self::Mutating { ConfigurationKind::Mutating } else { ConfigurationKind::Validating }
    }

    fn manifest(self) -> &'static [u8] {
        match self {
            Self::Mutating => include_bytes!("../../../manifests/webhooks/mutating.yaml"),
            Self::Validating => include_bytes!("../../../manifests/webhooks/validating.yaml"),
            Self::NamespaceProtection => {
                include_bytes!("../../../manifests/webhooks/namespace-protection.yaml")
            }
        }
    }
}

impl WebhookSettings {
    /// Returns `None` for a configuration that should not exist.
    pub fn render(&self, id: ConfigurationId, roots: &[Cert]) -> Result<Option<Configuration>, YamlError> {
        if id == ConfigurationId::NamespaceProtection && !self.namespace_protection {
            return Ok(None);
        }
        let mut configuration: Configuration = yaml::settings(id.manifest())?;
        configuration.metadata.name = Some(id.name(&self.installation));
        configuration.metadata.labels = Some([("app.kubernetes.io/name".into(), "gatehouse".into())].into());
        configuration.metadata.annotations =
            Some([(INSTALLATION_ANNOTATION.into(), self.installation.to_string())].into());
        configuration.webhooks =
            configuration.webhooks.into_iter().filter_map(|hook| self.complete(hook, roots)).collect();
        Ok(Some(configuration))
    }

    fn complete(&self, mut hook: MutatingWebhook, roots: &[Cert]) -> Option<MutatingWebhook> {
        let mut service = hook.client_config.service.take()?;
        let path = service.path.clone()?;
        match path.as_str() {
            route::PODS => self.leave_out_own_namespace(&mut hook),
            route::INTERNAL_DOMAIN if !self.internal_domain.enabled => return None,
            route::INTERNAL_DOMAIN => self.select_internal_domain(&mut hook),
            _ => {}
        }
        hook.client_config.ca_bundle = Some(ByteString(Cert::bundle(roots).into()));
        if let Some(url) = &self.url {
            hook.client_config.url = Some(format!("{url}{path}"));
        } else {
            service.name.clone_from(&self.installation.name);
            service.namespace.clone_from(&self.installation.namespace);
            service.port = Some(self.service_port.into());
            hook.client_config.service = Some(service);
        }
        Some(hook)
    }

    fn leave_out_own_namespace(&self, hook: &mut MutatingWebhook) {
        let expressions = hook
            .namespace_selector
            .iter_mut()
            .flat_map(|selector| selector.match_expressions.iter_mut().flatten());
        for excluded in expressions.filter_map(|expression| expression.values.as_mut()) {
            excluded.push(self.installation.namespace.clone());
            excluded.dedup();
        }
    }

    fn select_internal_domain(&self, hook: &mut MutatingWebhook) {
        // The config's checks keep quotes out of these values.
        let InternalDomain { label_key, label_value, namespace, seed_namespace_prefix: prefix, .. } =
            &self.internal_domain;
        if namespace == "kube-system" || "kube-system".starts_with(prefix) {
            hook.namespace_selector = Some(LabelSelector::default());
        }
        let match_labels = Some([(label_key.clone(), label_value.clone())].into());
        hook.object_selector = Some(LabelSelector { match_labels, match_expressions: None });
        hook.match_conditions = Some(vec![MatchCondition {
            name: "in-a-guarded-namespace".into(),
            expression: format!(
                "request.namespace == '{namespace}' || request.namespace.startsWith('{prefix}')"
            ),
        }]);
    }
}

impl Configuration {
    /// Whether every hook trusts all of `roots`.
    pub fn trusts(&self, roots: &[Cert]) -> bool {
        self.webhooks.iter().all(|hook| {
            let bundle =
                hook.client_config.ca_bundle.as_ref().and_then(|bundle| Cert::all_from_pem(&bundle.0).ok());
            bundle.is_some_and(|bundle| roots.iter().all(|root| bundle.contains(root)))
        })
    }

    /// The installation that the hooks call.
    pub fn installation(&self) -> Option<Installation> {
        if let Some(service) = self.webhooks.iter().find_map(|hook| hook.client_config.service.as_ref()) {
            return Some(Installation { namespace: service.namespace.clone(), name: service.name.clone() });
        }
        let (namespace, name) =
            super::value_of(self.metadata.annotations.as_ref(), INSTALLATION_ANNOTATION)?.split_once('/')?;
        Some(Installation { namespace: namespace.into(), name: name.into() })
    }
}

#[cfg(test)]
mod tests;
