//! Reads and writes webhook configurations of both kinds.

use k8s_openapi::api::admissionregistration::v1::{
    MutatingWebhookConfiguration, ValidatingWebhookConfiguration,
};
use kube::{
    Api, Client,
    api::{ApiResource, DynamicObject, Patch, PatchParams, PostParams},
};

use super::ClusterError;
use crate::{
    policy::webhooks::{Configuration, ConfigurationId, ConfigurationKind},
    wellknown::{FIELD_MANAGER, Installation},
};

pub struct ConfigurationApi {
    pub api: Api<DynamicObject>,
    pub name: String,
}

impl ConfigurationApi {
    pub fn new(client: &Client, installation: &Installation, id: ConfigurationId) -> Self {
        let resource = match id.kind() {
            ConfigurationKind::Mutating => ApiResource::erase::<MutatingWebhookConfiguration>(&()),
            ConfigurationKind::Validating => ApiResource::erase::<ValidatingWebhookConfiguration>(&()),
        };
        Self { api: Api::all_with(client.clone(), &resource), name: id.name(installation) }
    }

    pub async fn get(&self) -> Result<Option<Configuration>, ClusterError> {
        self.api.get_opt(&self.name).await?.map(convert).transpose()
    }

    /// Uses server-side apply, because RBAC can't restrict a POST to one name.
    pub async fn create(&self, configuration: &Configuration) -> Result<(), ClusterError> {
        self.api.patch(&self.name, &PatchParams::apply(FIELD_MANAGER), &Patch::Apply(configuration)).await?;
        Ok(())
    }

    /// Uses PUT, because an apply would keep the hooks and fields that others have added.
    pub async fn replace(&self, configuration: &Configuration) -> Result<(), ClusterError> {
        let params = PostParams { field_manager: Some(FIELD_MANAGER.into()), ..PostParams::default() };
        self.api.replace(&self.name, &params, &convert(configuration)?).await?;
        Ok(())
    }
}

fn convert<T: serde::de::DeserializeOwned>(from: impl serde::Serialize) -> Result<T, ClusterError> {
    Ok(serde_json::from_value(serde_json::to_value(from)?)?)
}
