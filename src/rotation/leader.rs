//! Takes the steps of [`crate::policy::rotation`] as they fall due.

use std::{
    convert::Infallible,
    time::{Duration, Instant},
};

use jiff::Timestamp;
use tokio::sync::watch;

use super::in_use;
use crate::{
    ca::{
        Ca, CaSigner,
        notes::{Note, Notes},
        rotation::{self, Holdup, LastingSecret, Progress, Schedule, Step},
    },
    cluster::{self, Retry, Retryable, api::backoff::Backoff, events::Events},
    issuer::{
        LiveIssuer,
        store::{CaStore, Result},
    },
    pki::Cert,
    telemetry::metrics::Counts,
    text::message,
};

/// A tick makes no API call unless a step is due.
const TICK: Duration = Duration::from_secs(1);
/// Asking whether a root is published reads the objects that must have it, and asking whether step-ca can sign calls it.
const PROGRESS_CHECK: Duration = Duration::from_secs(3);

#[derive(Clone)]
pub struct Rotator {
    pub store: CaStore,
    pub schedule: Schedule,
    pub ca: watch::Receiver<Ca>,
    pub notes: watch::Receiver<Notes>,
    pub issuer: LiveIssuer,
    pub events: Events,
}

/// Everyone who must trust the CA.
pub trait Audience {
    /// Those that don't have these roots yet, and must.
    async fn awaited(&self, roots: &[Cert]) -> cluster::Result<Vec<Holdup>>;

    async fn lasting_secret(&self, ca: &Ca) -> cluster::Result<Option<LastingSecret>>;
}

/// What the leader has found out since the last step.
#[derive(Default)]
struct Findings {
    awaited: Vec<Holdup>,
    unable_since: Option<Instant>,
}

impl Rotator {
    pub async fn run(&self, audience: &impl Audience) -> Infallible {
        let (mut backoff, mut findings, mut holdups) =
            (Backoff::default(), Findings::default(), Counts::rotation_holdups());
        loop {
            let (ca, notes) = (self.ca.borrow().clone(), self.notes.borrow().clone());
            let error = self.advance(&ca, &notes, audience, &mut findings).await.err();
            let stalled = error.filter(|error| error.retry() != Retry::AtOnce).map(|error| message(&error));
            let others = [
                ("secret", notes.get(Note::WaitsFor).and(rotation::end_of_wait(&ca)).is_some()),
                (
                    "next_issuer",
                    ca.next.as_ref().is_some_and(|next| rotation::has_expired(next, Timestamp::now())),
                ),
                ("error", stalled.is_some()),
            ];
            let others = others.into_iter().filter_map(|(label, holds)| holds.then_some(label));
            holdups.set(findings.awaited.iter().map(Holdup::label).chain(others).map(|label| (label, 1)));
            if notes.get(Note::Stalled) != stalled.as_deref() {
                // If this fails too, the Event remains, and the next tick tries again.
                self.store.replace_notes(&[(Note::Stalled, stalled.as_deref())]).await.ok();
            }
            if let Some(error) = stalled {
                self.events
                    .warning("RotationStalled", &format!("can't rotate the CA in {}: {error}", self.store))
                    .await;
                backoff.wait().await;
            } else {
                backoff = Backoff::default();
            }
            tokio::time::sleep(TICK).await;
        }
    }

    /// Starts the change to a signer from the configured source.
    pub async fn propose(&self, signer: &CaSigner, audience: &impl Audience) -> Result<()> {
        let (before, now) = (self.ca.borrow().clone(), Timestamp::now());
        let Some(after) = self.schedule.propose(&before, signer.clone(), now) else { return Ok(()) };
        let lasting = if after.retiring.is_some() { audience.lasting_secret(&before).await? } else { None };
        let schedule = self.schedule.with_overlap_until(lasting.as_ref().map(|it| it.until), now);
        if let Some(ca) =
            self.update(lasting, |stored| Ok(schedule.propose(stored, signer.clone(), now))).await?
        {
            self.announce(&format!("{} signs, and {}", ca.signer, rotation::describe(&ca))).await;
        }
        Ok(())
    }

    async fn advance(
        &self,
        seen: &Ca,
        notes: &Notes,
        audience: &impl Audience,
        findings: &mut Findings,
    ) -> Result<()> {
        if notes.names_root_of(Note::SetAside, seen)
            && let signer @ (CaSigner::Key(_) | CaSigner::StepCa(_)) = seen.newest()
            && seen.next.is_some()
            && let Some(secret) = self.store.get().await?
            && self.store.decode(&secret)? == *seen
        {
            return in_use::set_aside(&self.store, &self.events, secret, signer, in_use::ON_REQUEST)
                .await
                .map(drop);
        }
        let mut step = self.schedule.due(seen, Progress::default(), Timestamp::now());
        if step.is_none() {
            step = self.schedule.due(seen, self.progress(seen, audience, findings).await?, Timestamp::now());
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
        let (mut lasting, mut until) = (None, None);
        if matches!(step, Step::Schedule | Step::Switch) {
            match audience.lasting_secret(seen).await {
                Err(_) if Schedule::is_urgent(seen, Timestamp::now()) => {
                    until = seen.signer.limit().map(|cert| cert.not_after);
                }
                found => lasting = found?,
            }
        }
        let schedule =
            self.schedule.with_overlap_until(lasting.as_ref().map(|it| it.until).or(until), Timestamp::now());
        // If the Secret has moved on, the watch brings it and the next tick decides again.
        let take = |stored: &Ca| {
            Ok(if stored == seen { schedule.take(step, stored, Timestamp::now())? } else { None })
        };
        if let Some(ca) = self.update(lasting, take).await? {
            self.announce(&match step {
                Step::RenewIntermediate => "the intermediate is renewed".into(),
                Step::Retire => "the old root has retired".into(),
                _ => rotation::describe(&ca),
            })
            .await;
        }
        Ok(())
    }

    /// If the change begins a wait, it also notes whether the `lasting` Secret has lengthened that.
    async fn update(
        &self,
        lasting: Option<LastingSecret>,
        change: impl FnOnce(&Ca) -> Result<Option<Ca>>,
    ) -> Result<Option<Ca>> {
        let lasting = lasting.filter(|it| self.schedule.is_past_overlap(it.until, Timestamp::now()));
        let change = |before: &Ca, notes: &mut Notes| {
            let Some(after) = change(before)? else { return Ok(None) };
            let end = rotation::end_of_wait(&after);
            if end != rotation::end_of_wait(before) {
                notes.set(Note::WaitsFor, end.and(lasting.as_ref()).map(|it| it.name.as_str()));
            }
            if after.next.is_none() {
                notes.set(Note::InDoubt, None);
            }
            Ok(Some(after))
        };
        self.store.update_with_notes(change).await
    }

    async fn progress(&self, ca: &Ca, audience: &impl Audience, findings: &mut Findings) -> Result<Progress> {
        let (since, signer) = (std::mem::take(findings).unable_since, self.issuer.borrow().signer.clone());
        let Some(next) = &ca.next else { return Ok(Progress::default()) };
        if next.switch_at.is_none() {
            findings.awaited = audience.awaited(&ca.roots()).await?;
            return Ok(Progress { is_published: findings.awaited.is_empty(), ..Progress::default() });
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
            unable_for: findings.unable_since.insert(since.unwrap_or_else(Instant::now)).elapsed(),
        })
    }

    async fn announce(&self, what: &str) {
        self.events.normal("CARotation", &format!("{}: {what}", self.store)).await;
    }
}
