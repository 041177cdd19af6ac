//! Finding an installation from a kubeconfig.

use std::{path::PathBuf, time::Duration};

use anyhow::Result;
use kube::{
    Client,
    config::{KubeConfigOptions, Kubeconfig},
};

use crate::{
    cluster::{self, installed::Installed},
    config::dns_label,
    wellknown::Installation,
};

/// This is longer than a webhook may take, so that a dry run shows the webhook's failure and not ours.
const DEADLINE: Duration = Duration::from_secs(15);

#[derive(clap::Args)]
pub struct ConnectionArgs {
    /// The kubeconfig [default: the one that kubectl uses]
    #[arg(long, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,
    /// The context in the kubeconfig
    #[arg(long)]
    context: Option<String>,
}

#[derive(clap::Args)]
pub struct Target {
    /// The operator's namespace [default: gatehouse]
    #[arg(short, long, value_parser = dns_label)]
    pub namespace: Option<String>,
    /// The name of the operator's Service and Deployment
    #[arg(long, default_value = "gatehouse", value_parser = dns_label)]
    service_name: String,
    #[command(flatten)]
    connection: ConnectionArgs,
}

impl ConnectionArgs {
    pub async fn client(&self) -> Result<Client> {
        let options = KubeConfigOptions { context: self.context.clone(), ..KubeConfigOptions::default() };
        let config = match &self.kubeconfig {
            Some(path) => {
                kube::Config::from_custom_kubeconfig(Kubeconfig::read_from(path)?, &options).await?
            }
            None if self.context.is_some() => kube::Config::from_kubeconfig(&options).await?,
            None => cluster::infer_config().await?,
        };
        Ok(cluster::connect_for_lists(&config, DEADLINE)?)
    }
}

impl Target {
    pub fn installation(&self) -> Installation {
        let namespace = self.namespace.clone().unwrap_or("gatehouse".into());
        Installation { namespace, name: self.service_name.clone() }
    }

    pub async fn connect(&self) -> Result<Installed> {
        Ok(Installed { client: self.connection.client().await?, installation: self.installation() })
    }
}
