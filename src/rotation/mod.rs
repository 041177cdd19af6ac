//! Keeps a CA in its Secret. It gathers the facts for [`crate::ca`], and writes what that decides.
//!
//! ```text
//!            open ─▶ the Secret ─ follow ─▶ LiveIssuer ─▶ whatever signs, or publishes roots
//!                        ▲                      │
//! source ─ Offer ─▶ leader ◀────────────────────┤
//!                        ▲                      │
//!                        └──── evidence ◀───────┘
//! ```
//!
//! Every replica runs `open` and `follow`. Only the leader runs the others.

pub mod additional_roots;
pub mod evidence;
mod follow;
mod leader;
pub mod listener_cert;
mod open;
mod source;
mod vault;

use std::cell::Cell;

use kube::Client;
pub use leader::Audience;

use crate::{
    ca::{
        Stored, recovery,
        rotation::{self, RotationStep, Schedule},
    },
    cluster::{ClusterError, api::backoff::Backoff, deployment, events::Events},
    config::{BaseUrl, IssuerConfig},
    issuer::store::CaStore,
};

const EVENT_ATTEMPTS: usize = 6;

/// One of the two CAs, as this replica is configured to keep it.
pub struct Keeper {
    pub client: Client,
    pub store: CaStore,
    pub schedule: Schedule,
    pub config: IssuerConfig,
    /// Where pods reach the operator.
    pub authority: BaseUrl,
    pub pod_name: Option<String>,
    pub has_seen_its_pod: Cell<bool>,
    pub events: Events,
}

impl Keeper {
    /// Whether this replica's config is the admin's latest. Outside a Deployment, it has to assume so.
    async fn is_current(&self) -> Result<bool, ClusterError> {
        let rollout =
            deployment::rollout(&self.client, &self.store.namespace, self.pod_name.as_deref()).await;
        match rollout {
            // Roles that were written for an earlier release may not allow the look.
            Err(error) if error.code() == Some(403) => Ok(true),
            // A pod that was never there runs in another cluster, and one that is gone has been replaced.
            Err(error) if error.is_not_found() => Ok(!self.has_seen_its_pod.get()),
            rollout => {
                let rollout = rollout?;
                self.has_seen_its_pod.set(true);
                Ok(rollout.is_none_or(|rollout| rollout.is_current))
            }
        }
    }

    async fn announce(&self, step: RotationStep, before: &Stored, after: &Stored) {
        let (signer, stage) = (&after.ca.signer, rotation::describe(after));
        let what = match step {
            RotationStep::SetAside => {
                return self.report_set_aside(before, after, recovery::ON_REQUEST).await;
            }
            RotationStep::RenewIntermediate => "the intermediate is renewed".into(),
            RotationStep::Retire => "the old root has retired".into(),
            RotationStep::Cancel => {
                format!("the change to {} is called off, and {signer} signs", before.ca.newest())
            }
            RotationStep::Propose => format!("{signer} signs, and {stage}"),
            RotationStep::Begin | RotationStep::Schedule | RotationStep::Switch => stage,
        };
        self.events.normal("CARotation", &format!("{}: {what}", self.store)).await;
    }

    async fn report_set_aside(&self, before: &Stored, after: &Stored, why: &str) {
        let signer = &after.ca.signer;
        let what =
            format!("is set aside in {} and no longer trusted, because {why}; {signer} signs", self.store);
        for root in before.ca.roots().iter().filter(|root| !signer.roots().contains(root)) {
            // The Secret is written, so no later pass would send this Event.
            let mut backoff = Backoff::default();
            for _ in 0..EVENT_ATTEMPTS {
                if self.events.audit("CASetAside", root, &what).await {
                    break;
                }
                backoff.wait().await;
            }
        }
    }
}
