//! Finding an installation from a kubeconfig.

use std::{path::PathBuf, time::Duration};

use anyhow::{Context, Result};
use k8s_openapi::api::{coordination::v1::Lease, core::v1::ConfigMap};
use kube::{
    Api, Client,
    config::{KubeConfigOptions, Kubeconfig},
};

use super::dns_label;
use crate::{cluster, config::Config, telemetry::with_causes, wellknown::Installation};

/// Longer than a webhook may take, so that a dry run shows the webhook's failure and not ours.
const DEADLINE: Duration = Duration::from_secs(15);

#[derive(clap::Args)]
pub struct Connection {
    /// The kubeconfig [default: as kubectl finds it]
    #[arg(long, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,
    /// The context in the kubeconfig
    #[arg(long)]
    context: Option<String>,
}

#[derive(clap::Args)]
pub struct Target {
    /// The operator's namespace
    #[arg(short, long, default_value = "gatehouse", value_parser = dns_label)]
    namespace: String,
    /// The name of the operator's Service and Deployment
    #[arg(long, default_value = "gatehouse", value_parser = dns_label)]
    service_name: String,
    #[command(flatten)]
    connection: Connection,
}

pub struct Installed {
    pub client: Client,
    pub installation: Installation,
}

impl Connection {
    pub async fn client(&self) -> Result<Client> {
        let options = KubeConfigOptions { context: self.context.clone(), ..KubeConfigOptions::default() };
        let config = match &self.kubeconfig {
            Some(path) => {
                kube::Config::from_custom_kubeconfig(Kubeconfig::read_from(path)?, &options).await?
            }
            None if self.context.is_some() => kube::Config::from_kubeconfig(&options).await?,
            None => infer().await?,
        };
        Ok(cluster::connect(&config, DEADLINE)?)
    }
}

pub async fn infer() -> Result<kube::Config> {
    kube::Config::infer()
        .await
        .map_err(|error| anyhow::anyhow!("no cluster to talk to; set KUBECONFIG ({})", with_causes(&error)))
}

impl Target {
    pub async fn connect(&self) -> Result<Installed> {
        let installation =
            Installation { namespace: self.namespace.clone(), name: self.service_name.clone() };
        Ok(Installed { client: self.connection.client().await?, installation })
    }
}

impl Installed {
    /// Whether the chart is installed there, or an operator has ever run there.
    pub async fn exists(&self) -> cluster::Result<bool> {
        let (client, Installation { namespace, name }) = (&self.client, &self.installation);
        Ok(Api::<ConfigMap>::namespaced(client.clone(), namespace).get_metadata_opt(name).await?.is_some()
            || Api::<Lease>::namespaced(client.clone(), namespace).get_metadata_opt(name).await?.is_some())
    }

    /// The config that the chart installed, or the defaults if there is none.
    pub async fn config(&self) -> Result<Config> {
        let Installation { namespace, name } = &self.installation;
        let map = Api::<ConfigMap>::namespaced(self.client.clone(), namespace)
            .get_opt(name)
            .await
            .map_err(cluster::Error::from)?;
        let text = map.and_then(|map| map.data?.remove("config.yaml")).unwrap_or_default();
        Config::parse(text.as_bytes()).with_context(|| format!("ConfigMap {}", self.installation))
    }
}
