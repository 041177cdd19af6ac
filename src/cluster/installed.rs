//! An installation as the CLI sees it, from outside the operator.

use k8s_openapi::api::{coordination::v1::Lease, core::v1::ConfigMap};
use kube::{Api, Client};

use super::ClusterError;
use crate::{
    config::{Config, ConfigError},
    wellknown::Installation,
};

pub struct Installed {
    pub client: Client,
    pub installation: Installation,
}

#[derive(Debug, thiserror::Error)]
pub enum InstalledConfigError {
    #[error(transparent)]
    Api(#[from] ClusterError),
    #[error("ConfigMap {installation}: {source}")]
    Invalid { installation: Installation, source: ConfigError },
}

impl Installed {
    /// Whether the chart is installed there, or an operator has ever run there.
    pub async fn exists(&self) -> Result<bool, ClusterError> {
        let (client, Installation { namespace, name }) = (&self.client, &self.installation);
        Ok(Api::<ConfigMap>::namespaced(client.clone(), namespace).get_metadata_opt(name).await?.is_some()
            || Api::<Lease>::namespaced(client.clone(), namespace).get_metadata_opt(name).await?.is_some())
    }

    /// The config that the chart installed, or the defaults if there is none.
    pub async fn config(&self) -> Result<Config, InstalledConfigError> {
        let Installation { namespace, name } = &self.installation;
        let map = Api::<ConfigMap>::namespaced(self.client.clone(), namespace).get_opt(name).await;
        let text = map.map_err(ClusterError::from)?.and_then(|map| map.data?.remove("config.yaml"));
        Config::parse(text.unwrap_or_default().as_bytes()).map_err(|source| InstalledConfigError::Invalid {
            installation: self.installation.clone(),
            source,
        })
    }
}
