//! An installation as the CLI sees it, from outside the operator.

use k8s_openapi::api::{coordination::v1::Lease, core::v1::ConfigMap};
use kube::{Api, Client};

use crate::{
    config::{self, Config},
    wellknown::Installation,
};

pub struct Installed {
    pub client: Client,
    pub installation: Installation,
}

#[derive(Debug, thiserror::Error)]
pub enum ConfigError {
    #[error(transparent)]
    Api(#[from] super::Error),
    #[error("ConfigMap {installation}: {source}")]
    Invalid { installation: Installation, source: config::Error },
}

impl Installed {
    /// Whether the chart is installed there, or an operator has ever run there.
    pub async fn exists(&self) -> super::Result<bool> {
        let (client, Installation { namespace, name }) = (&self.client, &self.installation);
        Ok(Api::<ConfigMap>::namespaced(client.clone(), namespace).get_metadata_opt(name).await?.is_some()
            || Api::<Lease>::namespaced(client.clone(), namespace).get_metadata_opt(name).await?.is_some())
    }

    /// The config that the chart installed, or the defaults if there is none.
    pub async fn config(&self) -> Result<Config, ConfigError> {
        let Installation { namespace, name } = &self.installation;
        let map = Api::<ConfigMap>::namespaced(self.client.clone(), namespace).get_opt(name).await;
        let text = map.map_err(super::Error::from)?.and_then(|map| map.data?.remove("config.yaml"));
        Config::parse(text.unwrap_or_default().as_bytes())
            .map_err(|source| ConfigError::Invalid { installation: self.installation.clone(), source })
    }
}
