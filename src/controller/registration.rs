//! Registers the webhook configurations, and repairs any drift.

use std::{convert::Infallible, time::Duration};

use futures::{StreamExt, stream};
use k8s_openapi::api::{apps::v1::Deployment, rbac::v1::ClusterRole};
use kube::{Api, Client, Resource, core::PartialObjectMeta};
use tokio::sync::watch::Receiver;
use tracing::warn;

use crate::{
    cluster::{
        self, ClusterError, Retry, Retryable,
        api::{backoff::Backoff, watch},
        configurations::ConfigurationApi,
        deployment,
        events::Events,
        lease,
    },
    config::yaml::YamlError,
    pki::Cert,
    policy::{
        registration::{self, ROLLOUT_ANNOTATION, RegistrationAction},
        webhooks::{Configuration, ConfigurationId, WebhookSettings},
    },
    telemetry::metrics,
    wellknown::{Installation, is_object_name},
};

/// Keeps a fight with another controller from becoming a flood of writes.
const MIN_REPAIR_INTERVAL: Duration = Duration::from_millis(500);

#[derive(Debug, thiserror::Error)]
pub enum RegistrationError {
    #[error(transparent)]
    Api(#[from] ClusterError),
    #[error(transparent)]
    Manifest(#[from] YamlError),
    #[error(
        "{configuration} belongs to the running Gatehouse installation {owner}; a cluster needs only one, so use that \
         installation, or uninstall it first"
    )]
    OtherInstallation { configuration: String, owner: Installation },
}

impl From<kube::Error> for RegistrationError {
    fn from(error: kube::Error) -> Self {
        Self::Api(error.into())
    }
}

impl Retryable for RegistrationError {
    fn retry(&self) -> Retry {
        if let Self::Api(error) = self { error.retry() } else { Retry::Never }
    }
}

pub struct Registrar {
    pub client: Client,
    pub settings: WebhookSettings,
    pub roots: Receiver<Vec<Cert>>,
    pub keep_selector_keys: Vec<String>,
    /// When this ClusterRole is deleted, Kubernetes deletes the configurations.
    pub owner: Option<String>,
    pub pod_name: Option<String>,
    pub events: Events,
}

impl Registrar {
    /// One pass over all configurations. Returns those that it wrote.
    pub async fn reconcile(&self) -> Result<Vec<ConfigurationId>, RegistrationError> {
        let live = read_own(&self.client, &self.settings.installation).await?;
        let rollout = deployment::rollout(
            &self.client,
            &self.settings.installation.namespace,
            self.pod_name.as_deref(),
        )
        .await?;
        let in_charge =
            registration::is_in_charge(rollout.as_ref(), live.first().and_then(|(_, live)| live.as_ref()));
        let owner = match &self.owner {
            Some(name) => Api::<ClusterRole>::all(self.client.clone()).get(name).await?.owner_ref(&()),
            None => None,
        };

        let (roots, mut written) = (self.roots.borrow().clone(), Vec::new());
        for (id, live) in live {
            let mut desired = self.settings.render(id, &roots)?;
            if let Some(Configuration { metadata, .. }) = &mut desired {
                metadata.owner_references = owner.clone().map(|owner| vec![owner]);
                let stamp = rollout
                    .iter()
                    .filter(|_| in_charge)
                    .map(|rollout| (ROLLOUT_ANNOTATION.into(), rollout.replica_set.clone()));
                metadata.annotations.get_or_insert_default().extend(stamp);
            }
            let handle = self.api(id);
            match (
                registration::decide(id, desired, live.as_ref(), in_charge, &self.keep_selector_keys),
                &live,
            ) {
                (Some(RegistrationAction::Create(configuration)), _) => handle.create(&configuration).await?,
                (Some(RegistrationAction::Replace(configuration)), _) => {
                    handle.replace(&configuration).await?;
                }
                (Some(RegistrationAction::Delete), Some(live)) => {
                    cluster::delete_unchanged(&handle.api, &live.metadata).await?;
                }
                _ => continue,
            }
            written.push(id);
        }
        Ok(written)
    }

    pub async fn run(&self) -> Infallible {
        let watches = ConfigurationId::ALL.map(|id| {
            let ConfigurationApi { api, name } = self.api(id);
            watch::changes(api, &name).boxed_local()
        });
        // A rollout or a rollback changes which replica is in charge.
        let Installation { namespace, name } = &self.settings.installation;
        let rollouts = self.pod_name.as_ref().map(|_| {
            let api = Api::<PartialObjectMeta<Deployment>>::namespaced(self.client.clone(), namespace);
            watch::changes(api, name).boxed_local()
        });
        let mut changes = stream::select_all(watches.into_iter().chain(rollouts)).ready_chunks(64);
        let (mut roots, mut backoff) = (self.roots.clone(), Backoff::default());
        loop {
            let retry = self.repair(&mut backoff).await;
            tokio::time::sleep(MIN_REPAIR_INTERVAL).await;
            tokio::select! {
                Some(_) = changes.next() => {}
                Ok(()) = roots.changed() => {}
                () = tokio::time::sleep(retry.unwrap_or_default()), if retry.is_some() => {}
                else => return std::future::pending().await,
            }
        }
    }

    /// Repairs the configurations while the leader belongs to another rollout. A leader from an older rollout
    /// stops repairing once a newer one has registered, and if that rollout stalls, it may stay the leader.
    pub async fn repair_during_rollout(&self, mut leader: Receiver<Option<String>>) -> Infallible {
        loop {
            let pod = leader.borrow_and_update().clone();
            let repair = async {
                let mut backoff = Backoff::default();
                loop {
                    match self.is_of_another_rollout(pod.as_deref()).await {
                        Ok(true) => return self.run().await,
                        Ok(false) => return std::future::pending().await,
                        Err(error) => warn!("can't tell which rollout the leader belongs to: {error}"),
                    }
                    backoff.wait().await;
                }
            };
            tokio::select! {
                never = repair => match never {},
                Ok(()) = leader.changed() => {}
            }
        }
    }

    async fn is_of_another_rollout(&self, pod: Option<&str>) -> Result<bool, RegistrationError> {
        let Some((own, other)) = self.pod_name.as_deref().zip(pod.filter(|pod| is_object_name(pod))) else {
            return Ok(false);
        };
        let replica_set =
            |pod| deployment::replica_set_of(&self.client, &self.settings.installation.namespace, pod);
        let (own, other) = (replica_set(own).await?, replica_set(other).await?);
        Ok(own.zip(other).is_some_and(|(own, other)| own != other))
    }

    /// Returns when to try again, if it has failed.
    async fn repair(&self, backoff: &mut Backoff) -> Option<Duration> {
        match self.reconcile().await {
            Ok(written) => {
                self.report(&written).await;
                *backoff = Backoff::default();
                None
            }
            Err(error) if error.retry() == Retry::AtOnce => Some(Duration::ZERO),
            Err(error) => {
                self.events.warning("RegistrationFailed", &error.to_string()).await;
                Some(backoff.next_delay())
            }
        }
    }

    /// Whether the API server has been told to trust all of `roots`.
    pub async fn has_published(&self, roots: &[Cert]) -> Result<bool, ClusterError> {
        for id in ConfigurationId::ALL {
            if self.api(id).get().await?.is_some_and(|live| !live.trusts(roots)) {
                return Ok(false);
            }
        }
        Ok(true)
    }

    fn api(&self, id: ConfigurationId) -> ConfigurationApi {
        ConfigurationApi::new(&self.client, &self.settings.installation, id)
    }

    async fn report(&self, written: &[ConfigurationId]) {
        for id in written {
            metrics::repair(id.suffix());
            self.events
                .normal(
                    "RegistrationRepaired",
                    &format!("brought {} up to date", id.name(&self.settings.installation)),
                )
                .await;
        }
    }
}

/// The configurations as they are, or an error if one belongs to another running installation.
pub async fn read_own(
    client: &Client,
    installation: &Installation,
) -> Result<Vec<(ConfigurationId, Option<Configuration>)>, RegistrationError> {
    // A newer rollout stamps the first one before it touches the others. Reading in the
    // opposite order, we can't see its changes and miss its stamp.
    let mut found = Vec::new();
    for id in ConfigurationId::ALL.into_iter().rev() {
        let live = ConfigurationApi::new(client, installation, id).get().await?;
        if let Some(other) =
            live.as_ref().and_then(Configuration::installation).filter(|other| other != installation)
        {
            match lease::live_leader(client, &other).await {
                Ok(Some(_)) => {
                    return Err(RegistrationError::OtherInstallation {
                        configuration: id.name(installation),
                        owner: other,
                    });
                }
                // We may read only Leases of our own name, and no other installation uses these names.
                Err(error) if error.code() != Some(403) => return Err(error.into()),
                Ok(None) | Err(_) => {}
            }
        }
        found.insert(0, (id, live));
    }
    Ok(found)
}
