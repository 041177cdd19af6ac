//! Takes the steps of [`crate::policy::rotation`] as they fall due.

use std::{
    convert::Infallible,
    time::{Duration, Instant},
};

use jiff::Timestamp;
use tokio::sync::watch;

use super::backoff::Backoff;
use crate::{
    cluster::{
        self, Retry, Retryable,
        ca_store::{CaStore, Result},
        events::Events,
    },
    issuer::LiveIssuer,
    pki::{Ca, CaSigner, Cert},
    policy::rotation::{self, Progress, Schedule, Step},
};

/// A tick makes no API call unless a step is due.
const TICK: Duration = Duration::from_secs(1);
/// Asking whether a root is published lists trust bundles, and asking whether step-ca can sign calls it.
const PROGRESS_CHECK: Duration = Duration::from_secs(3);

#[derive(Clone)]
pub struct Rotator {
    pub store: CaStore,
    pub schedule: Schedule,
    pub ca: watch::Receiver<Ca>,
    pub issuer: LiveIssuer,
    pub events: Events,
}

/// Everyone who must trust the CA.
pub trait Audience {
    async fn has(&self, roots: &[Cert]) -> cluster::Result<bool>;

    /// For how long someone may go on with what they have now, beyond the usual overlap.
    async fn old_certs_in_use_until(&self) -> cluster::Result<Option<Timestamp>>;
}

impl Rotator {
    pub async fn run(&self, audience: &impl Audience) -> Infallible {
        let (mut backoff, mut unable_since) = (Backoff::default(), None);
        loop {
            let ca = self.ca.borrow().clone();
            match self.advance(&ca, audience, &mut unable_since).await {
                Err(error) if error.retry() != Retry::AtOnce => {
                    let note = format!("can't rotate the CA in {}: {error}", self.store);
                    self.events.warning("RotationStalled", &note).await;
                    backoff.wait().await;
                }
                _ => backoff = Backoff::default(),
            }
            tokio::time::sleep(TICK).await;
        }
    }

    /// Starts the change to a signer from the configured source.
    pub async fn propose(&self, signer: &CaSigner, audience: &impl Audience) -> Result<()> {
        let now = Timestamp::now();
        let Some(after) = self.schedule.propose(&self.ca.borrow(), signer.clone(), now) else {
            return Ok(());
        };
        let held = if after.retiring.is_some() { audience.old_certs_in_use_until().await? } else { None };
        let schedule = self.schedule.with_overlap_until(held, now);
        if let Some(ca) =
            self.store.update(|stored| Ok(schedule.propose(stored, signer.clone(), now))).await?
        {
            self.announce(&format!("{} signs, and {}", ca.signer, rotation::describe(&ca))).await;
        }
        Ok(())
    }

    async fn advance(
        &self,
        seen: &Ca,
        audience: &impl Audience,
        unable_since: &mut Option<Instant>,
    ) -> Result<()> {
        let mut step = self.schedule.due(seen, Progress::default(), Timestamp::now());
        if step.is_none() {
            step =
                self.schedule.due(seen, self.progress(seen, audience, unable_since).await?, Timestamp::now());
        }
        let Some(step) = step else {
            if seen
                .next
                .as_ref()
                .is_some_and(|next| next.switch_at.is_none() || matches!(seen.signer, CaSigner::StepCa(_)))
            {
                tokio::time::sleep(PROGRESS_CHECK).await;
            }
            return Ok(());
        };
        let mut schedule = self.schedule;
        if matches!(step, Step::Schedule | Step::Switch) {
            let held = match audience.old_certs_in_use_until().await {
                Err(_) if Schedule::is_urgent(seen, Timestamp::now()) => {
                    seen.signer.limit().map(|cert| cert.not_after)
                }
                held => held?,
            };
            schedule = schedule.with_overlap_until(held, Timestamp::now());
        }
        // If the Secret has moved on, the watch brings it and the next tick decides again.
        let take = |stored: &Ca| {
            Ok(if stored == seen { schedule.take(step, stored, Timestamp::now())? } else { None })
        };
        if let Some(ca) = self.store.update(take).await? {
            self.announce(&match step {
                Step::RenewIntermediate => "the intermediate is renewed".into(),
                Step::Retire => "the old root has retired".into(),
                _ => rotation::describe(&ca),
            })
            .await;
        }
        Ok(())
    }

    async fn progress(
        &self,
        ca: &Ca,
        audience: &impl Audience,
        unable_since: &mut Option<Instant>,
    ) -> Result<Progress> {
        let (since, signer) = (unable_since.take(), self.issuer.borrow().signer.clone());
        let Some(next) = &ca.next else { return Ok(Progress::default()) };
        if next.switch_at.is_none() {
            return Ok(Progress { is_published: audience.has(&ca.roots()).await?, ..Progress::default() });
        }
        if signer.can_sign().await {
            return Ok(Progress::default());
        }
        if since.is_none() {
            let note = format!(
                "the old issuer can't sign, so there are no new certificates for now; unless it comes back, {} takes over within two minutes, when pods have the new root",
                next.signer
            );
            self.events.warning("OldIssuerCannotSign", &note).await;
        }
        Ok(Progress {
            is_published: true,
            unable_for: unable_since.insert(since.unwrap_or_else(Instant::now)).elapsed(),
        })
    }

    async fn announce(&self, what: &str) {
        self.events.normal("CARotation", &format!("{}: {what}", self.store)).await;
    }
}
