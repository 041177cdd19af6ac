//! Keeps a CA in its Secret. It gathers the facts for [`crate::ca`], and writes what that decides.
//!
//! ```text
//!            open ─▶ the Secret ─ follow ─▶ LiveIssuer ─▶ whatever signs, or publishes roots
//!                        ▲                      │
//! source ─ Offer ─▶ leader ◀────────────────────┘
//! ```
//!
//! Every replica runs `open` and `follow`. Only the leader runs the other two.

pub mod additional_roots;
mod follow;
mod leader;
pub mod listener_cert;
mod open;
mod source;

pub use leader::Audience;

use kube::Client;

use crate::{
    ca::{Stored, rotation::Schedule},
    cluster::{api::backoff::Backoff, events::Events},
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
    pub events: Events,
}

impl Keeper {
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
