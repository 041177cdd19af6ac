//! The leader's loop: it gathers the facts, and writes what [`ca::decide`] makes of them.

use std::{
    cell::RefCell,
    convert::Infallible,
    time::{Duration, Instant},
};

use futures::future::OptionFuture;
use jiff::Timestamp;

use super::{Keeper, evidence::Surveyed};
use crate::{
    ca::{
        self, Ca, CaChange, CaFacts, CaSigner, NextSigner, Offer, Stored,
        deadline::Evidence,
        holdup::{Holdup, LastingSecret},
        notes::Note,
        rotation::{self, RotationStep, Schedule},
    },
    cluster::{ClusterError, Retry, Retryable, api::backoff::Backoff, survey::Survey},
    config::duration,
    issuer::{Issuer, LiveIssuer, store::StoreError},
    telemetry::metrics::Counts,
    text::message,
};

/// A tick makes no API call unless a step is due.
const TICK: Duration = Duration::from_millis(500);
/// Asking whether a root is published reads the objects that must have it, and asking whether step-ca can sign calls it.
const PROGRESS_CHECK: Duration = Duration::from_secs(4);

/// Everyone who must trust the CA.
pub trait Audience {
    /// Returns the objects that don't have its roots yet, and must.
    async fn awaited(&self, ca: &Ca) -> Result<Vec<Holdup>, ClusterError>;

    async fn lasting_secret(&self, ca: &Ca) -> Result<Option<LastingSecret>, ClusterError>;

    /// Returns `None` if no pod or Secret has a certificate from this CA.
    fn survey(&self) -> Option<&Survey>;
}

/// What the leader has found out about the signer that is next.
#[derive(Default)]
struct Findings {
    awaited: Vec<Holdup>,
    unable_since: Option<Instant>,
}

impl Keeper {
    pub async fn lead(&self, issuer: &LiveIssuer, audience: &impl Audience) -> Infallible {
        let (offer, surveyed) = (RefCell::new(Offer::Unknown), Surveyed::default());
        let surveys = OptionFuture::from(audience.survey().map(|survey| surveyed.keep_up(survey, issuer)));
        tokio::select! {
            never = self.ask_source(issuer, &offer) => never,
            Some(never) = surveys => never,
            never = self.take_steps(issuer, audience, &offer, &surveyed) => never,
        }
    }

    async fn take_steps(
        &self,
        issuer: &LiveIssuer,
        audience: &impl Audience,
        offer: &RefCell<Offer>,
        surveyed: &Surveyed,
    ) -> Infallible {
        let (mut backoff, mut findings, mut holdups) =
            (Backoff::default(), Findings::default(), Counts::rotation_holdups());
        let mut reported = Vec::new();
        loop {
            let seen = issuer.borrow().clone();
            let Stored { ca, notes, .. } = &seen.stored;
            for warning in ca.newest().warnings() {
                if !reported.contains(&warning) {
                    self.events.warning("CAFlawed", &warning).await;
                    reported.push(warning);
                }
            }
            let outcome =
                self.advance(&seen, audience, offer, surveyed.evidence(&seen.stored), &mut findings).await;
            let stalled = outcome.as_ref().err().filter(|error| error.retry() != Retry::AtOnce).map(message);
            let others = [
                ("secret", seen.stored.long_wait(Timestamp::now()).is_some()),
                (
                    "next_issuer",
                    ca.next.as_ref().is_some_and(|next| rotation::awaits_signer(next, Timestamp::now())),
                ),
                ("deadline", seen.stored.deadline.is_some_and(|it| it.at < Timestamp::now())),
                ("error", stalled.is_some()),
            ];
            let others = others.into_iter().filter_map(|(label, holds)| holds.then_some(label));
            holdups.set(findings.awaited.iter().map(Holdup::label).chain(others).map(|label| (label, 1)));
            if notes.get(Note::Stalled) != stalled.as_deref() {
                let note = |stored: &mut Stored| {
                    stored.notes.set(Note::Stalled, stalled.as_deref());
                    Ok(())
                };
                // If this fails too, the Event remains, and the next tick tries again.
                self.store.update(note).await.ok();
            }
            if let Some(error) = stalled {
                self.events
                    .warning("RotationStalled", &format!("can't rotate the CA in {}: {error}", self.store))
                    .await;
                backoff.wait().await;
            } else {
                backoff = Backoff::default();
            }
            tokio::time::sleep(outcome.unwrap_or(TICK)).await;
        }
    }

    /// Returns when to look again.
    async fn advance(
        &self,
        issuer: &Issuer,
        audience: &impl Audience,
        offer: &RefCell<Offer>,
        [evidence, moved]: [Evidence; 2],
        findings: &mut Findings,
    ) -> Result<Duration, StoreError> {
        let (seen, offer) = (&issuer.stored, offer.borrow().clone());
        let decide = |facts: &CaFacts<'_>| ca::decide(&self.schedule, seen, facts, Timestamp::now());
        let is_wanted = self.schedule.is_serving || seen.wanted.as_ref() == Some(&self.schedule.wanted);
        let is_current = !is_wanted && self.is_current().await?;
        let authority = &self.authority.host;
        let mut facts = CaFacts {
            authority,
            is_current,
            offer,
            is_published: false,
            unable_for: None,
            evidence,
            has_moved: moved.is_complete,
            lasting: None,
        };
        // Each further fact costs calls, which may fail, so it is gathered only if the decision depends on it.
        let mut change = decide(&facts)?;
        if seen.ca.next.is_none() {
            *findings = Findings::default();
        } else if change.is_none() {
            self.look(issuer, audience, findings, &mut facts).await?;
            change = decide(&facts)?;
        }
        let new_end = change.as_ref().and_then(|change| change.stored.ca.end_of_wait());
        if new_end.is_some() && new_end != seen.ca.end_of_wait() {
            facts.lasting = match audience.lasting_secret(&seen.ca).await {
                Err(_) if Schedule::is_urgent(&seen.ca, Timestamp::now()) => None,
                found => found?,
            };
            change = decide(&facts)?;
        }
        let Some(change) = change else {
            let calls =
                |next: &NextSigner| next.switch_at.is_none() || matches!(seen.ca.signer, CaSigner::StepCa(_));
            return Ok(if !is_wanted || seen.ca.next.as_ref().is_some_and(calls) {
                PROGRESS_CHECK
            } else {
                TICK
            });
        };
        if self.write(seen, &change).await? && !evidence.is_complete && seen.deadline.is_some() {
            self.report_stragglers(change.step).await;
        }
        Ok(TICK)
    }

    /// Finds out whether the new root is published, or after that, whether the old signer still works.
    async fn look(
        &self,
        issuer: &Issuer,
        audience: &impl Audience,
        findings: &mut Findings,
        facts: &mut CaFacts<'_>,
    ) -> Result<(), StoreError> {
        let (since, ca) = (std::mem::take(findings).unable_since, &issuer.stored.ca);
        match &ca.next {
            Some(NextSigner { switch_at: None, .. }) => {
                findings.awaited = audience.awaited(ca).await?;
                facts.is_published = findings.awaited.is_empty();
            }
            Some(next) if !issuer.can_sign().await => {
                if since.is_none() {
                    let patience =
                        duration::display(self.schedule.following(&issuer.stored, None).patience(ca));
                    let note = format!(
                        "the old issuer can't sign, so there are no new certificates for now; unless it comes back, {} takes over in {patience}, or sooner with `gatehouse ca rotate --within`",
                        next.signer
                    );
                    self.events.warning("OldIssuerCannotSign", &note).await;
                }
                facts.unable_for =
                    Some(findings.unable_since.insert(since.unwrap_or_else(Instant::now)).elapsed());
            }
            _ => {}
        }
        Ok(())
    }

    /// If the Secret has moved on from `seen`, nothing is written, and a later tick decides again.
    async fn write(
        &self,
        seen: &Stored,
        CaChange { stored: after, step }: &CaChange,
    ) -> Result<bool, StoreError> {
        let replace = |stored: &mut Stored| {
            if stored == seen {
                stored.clone_from(after);
            }
            Ok(())
        };
        let is_written = self.store.update(replace).await?.is_some();
        if let Some(step) = step.filter(|_| is_written) {
            self.announce(step, seen, after).await;
        }
        Ok(is_written)
    }

    async fn report_stragglers(&self, step: Option<RotationStep>) {
        let what = match step {
            Some(RotationStep::Switch) => {
                "the new root signs, though not every pod and Secret was seen to have it"
            }
            Some(RotationStep::Retire) => {
                "the old root has retired, though not every pod and Secret was seen to leave it"
            }
            _ => return,
        };
        self.events.warning("RotationDeadline", &format!("{what}; run `gatehouse status`")).await;
    }
}
