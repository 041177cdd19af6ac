//! What every part of a replica is built from.

use std::time::Duration;

use anyhow::{Context as _, Result};
use kube::Client;

use super::Flags;
use crate::{
    cluster::{self, ClusterError, deployment, events::Events},
    config::{BaseUrl, Config, dns_label},
    live::addresses::FixedNames,
    pki::Name,
    wellknown::Installation,
};

pub struct Context {
    pub flags: Flags,
    pub config: Config,
    pub installation: Installation,
    /// This replica's name in the Lease and in Events.
    pub instance: String,
    /// The reconcilers use this client. Admission and the authority have their own, so none waits for another.
    pub client: Client,
    pub events: Events,
    pub cluster: kube::Config,
}

impl Context {
    pub async fn new(flags: Flags, config: Config) -> Result<Self> {
        let cluster = cluster::infer_config().await?;
        let autocerts = std::env::var("NAMESPACE").ok().filter(|namespace| !namespace.is_empty());
        let namespace =
            flags.namespace.clone().or(autocerts).unwrap_or_else(|| cluster.default_namespace.clone());
        let installation = Installation {
            namespace: dns_label(&namespace).with_context(|| format!("NAMESPACE is `{namespace}`"))?,
            name: flags.service_name.clone().or(config.service.clone()).unwrap_or_else(|| "gatehouse".into()),
        };
        let instance = flags.pod_name.clone().unwrap_or_else(|| format!("process-{}", std::process::id()));
        let client = cluster::connect_for_lists(&cluster, Duration::from_secs(15))?;
        let uid = deployment::uid(&client, &installation).await.unwrap_or_default();
        let events =
            Events::new(cluster::connect(&cluster, Duration::from_secs(2))?, &installation, uid, &instance);
        Ok(Self { flags, config, installation, instance, client, events, cluster })
    }

    pub fn connect(&self, deadline: Duration) -> Result<Client, ClusterError> {
        cluster::connect(&self.cluster, deadline)
    }

    pub fn names(&self) -> FixedNames {
        let Self { flags, config, installation, cluster, .. } = self;
        let service = Name::Dns(installation.host());
        FixedNames {
            installation: installation.clone(),
            config: config.clone(),
            webhook: flags.webhook_url.as_ref().map_or(service.clone(), |url| url.host.clone()),
            authority: flags
                .authority_url
                .clone()
                .unwrap_or_else(|| BaseUrl::new(service, flags.authority_port)),
            service_port: flags.authority_url.is_none().then_some(flags.authority_port),
            api_server: cluster
                .cluster_url
                .host()
                .and_then(|host| host.trim_matches(['[', ']']).parse().ok()),
        }
    }
}
