//! Gets a CA from its Secret at start, and follows the Secret from then on.

use std::{convert::Infallible, pin::pin};

use futures::StreamExt;
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Secret;
use kube::core::ObjectMeta;
use kube_runtime::watcher::watch_object;
use tokio::sync::watch;
use tracing::info;

use super::in_use::{self, Evidence, Verdict};
use crate::{
    ca::{
        Ca, CaSigner,
        notes::{Note, Notes},
        rotation::Schedule,
    },
    cluster::{
        api::{backoff::Backoff, watch::logged},
        bundle,
        events::Events,
    },
    issuer::store::{CaStore, Error, Result},
    pki::{self, BadLayout},
};

pub struct CaSource {
    pub store: CaStore,
    pub schedule: Schedule,
    /// `None` for the serving CA, which can safely be replaced, since the operator itself tells the API server what
    /// to trust.
    pub evidence: Option<Evidence>,
    pub events: Events,
}

/// The last valid contents of the Secret.
pub struct LoadedCa {
    pub ca: watch::Sender<Ca>,
    pub notes: watch::Sender<Notes>,
}

impl CaSource {
    /// `configured` is the signer in the config, if it can be read without a call to a remote CA. It takes
    /// over now if it needs no overlap of roots. Otherwise the leader switches to it later.
    pub async fn open(&self, configured: Option<&CaSigner>) -> Result<LoadedCa> {
        let ca = match self.store.get().await?.map(|secret| (self.store.decode(&secret), secret)) {
            None => self.create(configured).await?,
            Some((Err(error), secret)) if self.may_replace(&error) => {
                let ca = self.schedule.create(Timestamp::now())?;
                self.store.overwrite(secret.metadata, &ca).await?;
                self.events
                    .warning("CARestored", &format!("{} was damaged, and holds a new CA", self.store))
                    .await;
                ca
            }
            Some((ca, secret)) => self.resume(ca?, secret, configured).await?,
        };
        Ok(LoadedCa { ca: watch::Sender::new(ca), notes: watch::Sender::default() })
    }

    /// On a conflict another replica was first, and the next attempt reads what it made.
    async fn create(&self, configured: Option<&CaSigner>) -> Result<Ca> {
        let now = Timestamp::now();
        let ca = match &self.evidence {
            // A new root would break every pod, when there may be a backup of the old one.
            Some(Evidence { client, namespace, .. })
                if self.schedule.is_built_in()
                    && let Some(namespace) = bundle::any_holder(client, namespace).await? =>
            {
                return Err(Error::Lost { secret: self.store.to_string(), namespace });
            }
            Some(evidence) if !self.schedule.is_built_in() => {
                Ca::new(CaSigner::Absent { roots: evidence.published().await? })
            }
            _ => self.schedule.create(now)?,
        };
        let ca = configured.and_then(|signer| self.schedule.propose(&ca, signer.clone(), now)).unwrap_or(ca);
        self.store.create(&ca).await?;
        info!("created a CA in {}", self.store);
        Ok(ca)
    }

    async fn resume(&self, ca: Ca, secret: Secret, configured: Option<&CaSigner>) -> Result<Ca> {
        let now = Timestamp::now();
        let proposed = |ca: &Ca| configured.and_then(|signer| self.schedule.propose(ca, signer.clone(), now));
        let has_same_roots = |signer: &CaSigner| ca.next.is_none() && ca.signer.roots() == signer.roots();
        if ca.signer.roots().is_empty() || configured.is_some_and(has_same_roots) {
            return Ok(self
                .store
                .update(|stored| Ok(proposed(stored).filter(|_| *stored == ca)))
                .await?
                .unwrap_or(ca));
        }
        let Some((evidence, signer)) = self.evidence.as_ref().zip(configured) else { return Ok(ca) };
        let why = match evidence.judge(&ca, &Notes::of(&secret.metadata), signer).await? {
            Verdict::Keep => return Ok(ca),
            Verdict::SetAside(why) => why,
            Verdict::InDoubt(fingerprint) => {
                self.store.replace_notes(&[(Note::InDoubt, Some(&fingerprint))]).await?;
                self.events.warning("CAInDoubt", &self.store.explain_doubt(&fingerprint)).await;
                return Ok(ca);
            }
        };
        in_use::set_aside(&self.store, &self.events, secret, signer, why).await
    }

    /// Whatever happens to the Secret, the replica keeps the last CA that was valid.
    pub async fn follow(&self, loaded: &LoadedCa) -> Infallible {
        let mut versions =
            pin!(logged(&self.store.name, watch_object(self.store.api.clone(), &self.store.name)));
        while let Some(version) = versions.next().await {
            let last = loaded.ca.borrow().clone();
            match version.map(|secret| (self.store.decode(&secret), secret)) {
                Some((Ok(ca), secret)) => {
                    if ca != last {
                        loaded.ca.send_replace(ca);
                    }
                    loaded.notes.send_replace(Notes::of(&secret.metadata));
                }
                Some((Err(error), secret)) if self.may_replace(&error) => {
                    self.restore(&last, Some(secret.metadata)).await;
                }
                Some((Err(error), _)) => {
                    self.events
                        .warning("CAUnusable", &format!("{error}. The last valid CA stays in use"))
                        .await;
                }
                None => self.restore(&last, None).await,
            }
        }
        std::future::pending().await
    }

    /// A damaged serving CA can be replaced, since only our own webhook configurations trust it. A format
    /// that a later release wrote does not count as damage.
    fn may_replace(&self, error: &Error) -> bool {
        let is_damage = matches!(error, Error::Damaged { source, .. } if !matches!(source, pki::Error::Layout(BadLayout::Format(_))));
        is_damage && self.evidence.is_none()
    }

    /// Writes the last valid CA over a `damaged` Secret, or in place of a deleted one.
    async fn restore(&self, ca: &Ca, damaged: Option<ObjectMeta>) {
        let (store, what) = (&self.store, if damaged.is_some() { "damaged" } else { "deleted" });
        let write = async || match damaged.clone() {
            Some(metadata) => store.overwrite(metadata, ca).await,
            None => store.create(ca).await,
        };
        let mut backoff = Backoff::default();
        while let Err(error) = write().await {
            // The Secret has changed again, and the watch will say how.
            if matches!(&error, Error::Api(error) if error.is_conflict() || (error.is_not_found() && damaged.is_some()))
            {
                return;
            }
            self.events
                .warning("CAMissing", &format!("{store} was {what}, and can't be restored: {error}"))
                .await;
            backoff.wait().await;
        }
        self.events.warning("CARestored", &format!("{store} was {what}, and is restored from memory")).await;
    }
}
