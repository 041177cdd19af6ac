//! Leader election on a Lease. Each replica goes by its own monotonic clock, so skew is harmless:
//! the leader stops `RENEW_DEADLINE` after it sent its last renewal, and another starts no sooner than
//! `DURATION` after it saw that renewal.

use std::{convert::Infallible, time::Duration};

use jiff::Timestamp;
use k8s_openapi::{api::coordination::v1::Lease, apimachinery::pkg::apis::meta::v1::MicroTime};
use kube::{Api, Client, api::PostParams};
use tokio::{
    sync::watch,
    time::{Instant, sleep, timeout_at},
};
use tracing::{info, warn};

use super::{ClusterError, api};
use crate::{
    telemetry::metrics,
    wellknown::{Installation, is_dns_label},
};

const DURATION_SECONDS: u8 = 15;
const DURATION: Duration = Duration::from_secs(DURATION_SECONDS as u64);
const RENEW_DEADLINE: Duration = Duration::from_secs(10);
const INTERVAL: Duration = Duration::from_secs(2);

pub struct Election {
    api: Api<Lease>,
    name: String,
    identity: String,
    observed: ObservedLease,
    last_version: Option<u64>,
    /// The pod that holds the Lease, if that is not this one.
    pub other_leader: watch::Sender<Option<String>>,
}

/// The last version seen of another's Lease, and when it was first seen.
#[derive(Default)]
struct ObservedLease(Option<(Option<String>, Instant)>);

impl ObservedLease {
    /// Whether a Lease that is not ours may be taken.
    fn is_free(&mut self, lease: &Lease, now: Instant) -> bool {
        if holder(lease).is_some() {
            let version = &lease.metadata.resource_version;
            self.0.take_if(|(seen, _)| seen != version);
            self.0.get_or_insert_with(|| (version.clone(), now));
        }
        // The holder of a deleted Lease still acts as the leader until it notices, so wait out the duration.
        let is_released = holder(lease).is_none() && lease.metadata.uid.is_some();
        is_released || self.0.as_ref().is_none_or(|(_, since)| now >= *since + DURATION)
    }
}

impl Election {
    pub fn new(client: Client, installation: &Installation, instance: &str) -> Self {
        Self {
            api: Api::namespaced(client, &installation.namespace),
            name: installation.name.clone(),
            // The random suffix tells apart two processes with the same instance name.
            identity: format!("{instance}_{:08x}", fastrand::u32(..)),
            observed: ObservedLease::default(),
            last_version: None,
            other_leader: watch::Sender::new(None),
        }
    }

    /// Takes the Lease whenever it can, and announces whether this replica holds it.
    pub async fn campaign(&mut self, is_leader: &watch::Sender<bool>) -> Infallible {
        loop {
            let asked = Instant::now();
            match self.claim().await {
                Ok(true) => {
                    info!(identity = self.identity, "became the leader");
                    metrics::leading(true);
                    is_leader.send_replace(true);
                    self.hold(asked).await;
                    is_leader.send_replace(false);
                    warn!("lost the Lease, and stopped the reconcilers");
                    metrics::leading(false);
                }
                Ok(false) => {}
                Err(error) => warn!("can't reach the Lease: {error}"),
            }
            sleep(INTERVAL).await;
        }
    }

    /// Lets another replica take over at once. Call it once the reconcilers have stopped.
    pub async fn resign(&self) -> Result<(), ClusterError> {
        metrics::leading(false);
        // A renewal that was in flight can land between the read and the write.
        for _ in 0..2 {
            let Some(mut lease) =
                self.api.get_opt(&self.name).await?.filter(|lease| holder(lease) == Some(&self.identity))
            else {
                break;
            };
            lease.spec.get_or_insert_default().holder_identity = None;
            if self.write(&lease).await? {
                break;
            }
        }
        Ok(())
    }

    async fn hold(&mut self, mut renewed: Instant) {
        loop {
            let attempt = async {
                sleep(INTERVAL).await;
                (Instant::now(), self.claim().await)
            };
            match timeout_at(renewed + RENEW_DEADLINE, attempt).await {
                Ok((asked, Ok(true))) => renewed = asked,
                Ok((_, Err(error))) => warn!("can't renew the Lease: {error}"),
                Ok((_, Ok(false))) | Err(_) => return,
            }
        }
    }

    /// Takes or renews the Lease, unless it is another's and still good.
    async fn claim(&mut self) -> Result<bool, ClusterError> {
        let mut lease = self.api.get_opt(&self.name).await?.unwrap_or_default();
        // The Lease changes every few seconds, so its version is the first sign of a restored etcd.
        let version = lease.metadata.resource_version.as_ref().and_then(|version| version.parse().ok());
        if version < std::mem::replace(&mut self.last_version, version) {
            warn!(
                "the Lease is gone or older than before, so etcd may have been restored; everything is read again"
            );
            api::watch::start_over();
        }
        let is_ours = holder(&lease) == Some(&self.identity);
        let other = holder(&lease).filter(|_| !is_ours).map(pod_of);
        self.other_leader.send_if_modified(|known| std::mem::replace(known, other.clone()) != other);
        if !is_ours && !self.observed.is_free(&lease, Instant::now()) {
            return Ok(false);
        }

        let now = Some(MicroTime(Timestamp::now()));
        lease.metadata.name = Some(self.name.clone());
        let spec = lease.spec.get_or_insert_default();
        if !is_ours {
            spec.holder_identity = Some(self.identity.clone());
            spec.acquire_time.clone_from(&now);
            spec.lease_transitions = Some(spec.lease_transitions.map_or(0, |count| count.saturating_add(1)));
        }
        spec.lease_duration_seconds = Some(DURATION_SECONDS.into());
        spec.renew_time = now;
        self.write(&lease).await
    }

    /// Returns false if another replica wrote first.
    async fn write(&self, lease: &Lease) -> Result<bool, ClusterError> {
        let written = match lease.metadata.uid {
            Some(_) => self.api.replace(&self.name, &PostParams::default(), lease).await,
            None => self.api.create(&PostParams::default(), lease).await,
        };
        match written.map_err(ClusterError::from) {
            Err(error) if error.is_conflict() => Ok(false),
            other => other.map(|_| true),
        }
    }
}

/// The pod that leads an installation, if its Lease was renewed lately. It is empty between two leaders.
pub async fn live_leader(
    client: &Client,
    installation: &Installation,
) -> Result<Option<String>, ClusterError> {
    if !is_dns_label(&installation.namespace) || !is_dns_label(&installation.name) {
        return Ok(None);
    }
    let lease =
        Api::<Lease>::namespaced(client.clone(), &installation.namespace).get_opt(&installation.name).await?;
    let renewed = |lease: &Lease| Some(lease.spec.as_ref()?.renew_time.as_ref()?.0);
    let lease = lease.filter(|lease| renewed(lease).is_some_and(|at| at > Timestamp::now() - 3 * DURATION));
    Ok(lease.map(|lease| holder(&lease).map(pod_of).unwrap_or_default()))
}

fn pod_of(identity: &str) -> String {
    identity.split('_').next().unwrap_or_default().to_owned()
}

fn holder(lease: &Lease) -> Option<&str> {
    lease.spec.as_ref()?.holder_identity.as_deref().filter(|identity| !identity.is_empty())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn is_free_once_released_or_unchanged_for_its_duration() {
        let lease = |version, holder| {
            let lease = json!({"metadata": {"uid": "1", "resourceVersion": version}, "spec": {"holderIdentity": holder}});
            serde_json::from_value(lease).unwrap()
        };
        let (mut observed, start) = (ObservedLease::default(), Instant::now());
        for (seconds, lease, is_free) in [
            (0, Lease::default(), true),
            (0, lease("1", "other"), false),
            (14, lease("2", "other"), false),
            (28, lease("2", "other"), false),
            (29, lease("2", "other"), true),
            (30, lease("3", "other"), false),
            (31, Lease::default(), false),
            (32, lease("4", ""), true),
        ] {
            assert_eq!(
                observed.is_free(&lease, start + Duration::from_secs(seconds)),
                is_free,
                "after {seconds} s"
            );
        }
    }
}
