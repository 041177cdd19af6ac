//! Finds out whether pods trust the stored CA. Release 6d79b97 did not update the CA's Secret when its issuer changed,
//! so the Secret may hold a CA that went out of use long ago.
//!
//! The teams' trust bundles would tell, but then a team could choose the cluster's CA. So only the admin's word counts,
//! and what is in the operator's namespace.

use std::time::Duration;

use k8s_openapi::api::core::v1::Secret;
use kube::Client;

use crate::{
    ca::{
        Ca, CaSigner,
        notes::{Note, Notes},
    },
    cluster::{self, api::backoff::Backoff, bundle::Bundle, events::Events},
    config::BaseUrl,
    https::{self, step::StepClient},
    issuer::store::{CaStore, Result},
    pki::Cert,
};

pub const ON_REQUEST: &str = "the admin asked for that";
/// After a reinstall, no replica is there to answer.
const ANSWER_DEADLINE: Duration = Duration::from_secs(3);
const EVENT_ATTEMPTS: usize = 6;

pub struct Evidence {
    pub client: Client,
    /// The operator's.
    pub namespace: String,
    /// During an upgrade, the old replicas answer here.
    pub authority: BaseUrl,
}

pub enum Verdict {
    Keep,
    /// With the reason.
    SetAside(&'static str),
    /// With the fingerprint of the stored root.
    InDoubt(String),
}

impl Evidence {
    /// The issuer's roots, as this installation last published them.
    pub async fn published(&self) -> cluster::Result<Vec<Cert>> {
        Ok(Bundle::read(&self.client, &self.namespace).await?.unwrap_or_default().own_roots())
    }

    pub async fn judge(&self, stored: &Ca, notes: &Notes, configured: &CaSigner) -> cluster::Result<Verdict> {
        let is_stored = |roots: &[Cert]| stored.roots().iter().any(|root| roots.contains(root));
        if notes.names_root_of(Note::SetAside, stored) {
            return Ok(Verdict::SetAside(ON_REQUEST));
        }
        if is_stored(configured.roots()) || is_stored(&self.published().await?) {
            return Ok(Verdict::Keep);
        }
        Ok(match self.served(&[&stored.roots(), configured.roots()].concat()).await {
            Some(roots) if is_stored(&roots) => Verdict::Keep,
            Some(_) => Verdict::SetAside("the running replicas don't use it"),
            None => Verdict::InDoubt(stored.roots().first().map(Cert::fingerprint).unwrap_or_default()),
        })
    }

    /// The roots of the replicas that are running, if they prove to be under one of the admin's `roots`.
    async fn served(&self, roots: &[Cert]) -> Option<Vec<Cert>> {
        let client = https::client::Client::new(roots, None).ok()?;
        let authority = StepClient { url: self.authority.clone(), client };
        tokio::time::timeout(ANSWER_DEADLINE, authority.roots()).await.ok()?.ok()
    }
}

/// Lets `signer` take over at once from the CA in `secret`, whose roots are then no longer trusted.
pub async fn set_aside(
    store: &CaStore,
    events: &Events,
    secret: Secret,
    signer: &CaSigner,
    why: &str,
) -> Result<Ca> {
    let (old, new) = (store.decode(&secret)?, Ca::new(signer.clone()));
    store.set_aside(secret, &new).await?;
    let what = format!("is set aside in {store} and no longer trusted, because {why}; {signer} signs");
    for root in old.roots().iter().filter(|root| !signer.roots().contains(root)) {
        // The Secret is written, so no later pass would send this Event.
        let mut backoff = Backoff::default();
        for _ in 0..EVENT_ATTEMPTS {
            if events.audit("CASetAside", root, &what).await {
                break;
            }
            backoff.wait().await;
        }
    }
    Ok(new)
}
