//! What the leader writes next, given what is stored and what it has found out.

use std::time::Duration;

use jiff::Timestamp;

use super::{
    Ca, CaSigner, SignerSource, Stored,
    deadline::Evidence,
    holdup::LastingSecret,
    import,
    notes::Note,
    rotation::{self, RotationProgress, RotationStep, Schedule},
};
use crate::pki::{Cert, Name, PkiError};

pub struct CaFacts<'a> {
    /// The name by which pods reach the operator.
    pub authority: &'a Name,
    /// Whether the leader is of the Deployment's current rollout. This is needed only if its config is not the wanted one.
    pub is_current: bool,
    pub offer: Offer,
    pub is_published: bool,
    pub unable_for: Option<Duration>,
    /// This is the evidence for the goal of the root's stage. This is needed only if there is a deadline.
    pub evidence: Evidence,
    /// Whether every certificate is under the intermediate that has replaced a withdrawn one.
    pub has_moved: bool,
    /// The Secret whose certificate expires last. This is needed only if the change begins a wait.
    pub lasting: Option<LastingSecret>,
}

/// The last answer of the source in the leader's config.
#[derive(Clone)]
pub enum Offer {
    /// It has not answered yet.
    Unknown,
    NothingNew,
    Signer(CaSigner),
    /// It has revoked this intermediate.
    Revoked(Cert),
    Failed(String),
}

/// One write to the Secret.
pub struct CaChange {
    pub stored: Stored,
    /// This is `None` if the signers and the roots stay as they are.
    pub step: Option<RotationStep>,
}

pub fn decide(
    own: &Schedule,
    before: &Stored,
    facts: &CaFacts<'_>,
    now: Timestamp,
) -> Result<Option<CaChange>, PkiError> {
    let mut stored = before.clone();
    if facts.is_current && !own.is_serving {
        stored.want(&own.wanted, now);
    }
    if let Offer::Revoked(cert) = &facts.offer {
        stored.withdraw(cert, true);
    }
    let canceled = stored.cancel_unwanted().then_some(RotationStep::Cancel);
    let schedule = &own.following(&stored, facts.lasting.as_ref().map(|it| it.until));

    // A leader from an older rollout asks a source that is no longer wanted. An import needs no source.
    let is_wanted = schedule.wanted.source == own.wanted.source;
    let is_heard = is_wanted || schedule.wanted.source == SignerSource::Imported;
    let offer = if is_heard { hear_source(schedule, &mut stored, facts, now) } else { Offer::Unknown };
    let renewed = if is_wanted { None } else { renew_in_place(schedule, &mut stored, &facts.offer, now) };
    let source_works = matches!(offer, Offer::NothingNew | Offer::Signer(_));
    let ends_wait = ends_wait(before, facts, now) && canceled.is_none();
    let progress = RotationProgress {
        is_published: facts.is_published,
        unable_for: facts.unable_for,
        source_works,
        ends_wait,
    };
    let step = take_step(schedule, &mut stored, offer, progress, now)?.or(renewed).or(canceled);
    stored.note_retired(&before.ca);
    stored.advance_withdrawn(schedule, facts.has_moved, now);
    // A deadline is for the root that it was set for.
    stored
        .deadline
        .take_if(|_| !stored.ca.is_changing() || stored.ca.newest().roots() != before.ca.newest().roots());

    if schedule.wanted.source == SignerSource::Imported {
        import::request(&mut stored)?;
    } else {
        stored.notes.set(Note::Request, None);
        stored.notes.set(Note::Imported, None);
    }
    if !own.is_serving {
        date_stage(&before.ca, &mut stored, now);
    }
    explain_waits(schedule, before, &mut stored, step, facts, now);
    Ok((stored != *before).then_some(CaChange { stored, step }))
}

fn ends_wait(stored: &Stored, facts: &CaFacts<'_>, now: Timestamp) -> bool {
    stored.deadline.is_some_and(|it| it.ends_stage(&stored.ca, facts.evidence, now))
}

/// Notes whether the source works, and returns what it has for us.
fn hear_source(schedule: &Schedule, stored: &mut Stored, facts: &CaFacts<'_>, now: Timestamp) -> Offer {
    if schedule.wanted.source == SignerSource::Imported {
        return import::accept(stored, facts.authority, now).map_or(Offer::NothingNew, Offer::Signer);
    }
    match &facts.offer {
        Offer::Unknown | Offer::Revoked(_) => {}
        Offer::Failed(why) => stored.notes.set(Note::Problem, Some(why)),
        Offer::NothingNew | Offer::Signer(_) => stored.notes.set(Note::Problem, None),
    }
    facts.offer.clone()
}

/// A rollout can be stuck for longer than the current signer lasts, so an older leader still renews that.
fn renew_in_place(
    schedule: &Schedule,
    Stored { ca, notes, .. }: &mut Stored,
    offer: &Offer,
    now: Timestamp,
) -> Option<RotationStep> {
    let Offer::Signer(signer) = offer else { return None };
    let is_renewal =
        signer.source() == ca.signer.source() && signer.roots() == ca.signer.roots() && *signer != ca.signer;
    let renewed = is_renewal
        .then(|| schedule.propose(ca, signer.clone(), now))?
        .filter(|after| after.signer == *signer)?;
    *ca = Ca { next: ca.next.take(), ..renewed };
    // A switch that the signer's expiry had brought forward can wait again.
    ca.next.as_mut().and_then(|next| next.switch_at.take_if(|at| Some(*at) < notes.time(Note::TrustedBy)));
    Some(RotationStep::RenewIntermediate)
}

fn take_step(
    schedule: &Schedule,
    stored: &mut Stored,
    offer: Offer,
    progress: RotationProgress,
    now: Timestamp,
) -> Result<Option<RotationStep>, PkiError> {
    let ca = &stored.ca;
    if ca.next.is_some()
        && ca.newest().source() != Some(SignerSource::BuiltIn)
        && stored.notes.names_root_of(Note::SetAside, ca)
    {
        stored.set_aside(ca.newest().clone(), now);
        return Ok(Some(RotationStep::SetAside));
    }
    let proposed = if let Offer::Signer(signer) = offer { schedule.propose(ca, signer, now) } else { None };
    let (step, after) = match proposed {
        Some(after) => (RotationStep::Propose, Some(after)),
        None if let Some(step) = schedule.due(ca, progress, now) => (step, schedule.take(step, ca, now)?),
        None if stored.is_withdrawn(&ca.signer) && ca.signer.limit().is_some_and(|it| it.not_after > now) => {
            (RotationStep::RenewIntermediate, schedule.take(RotationStep::RenewIntermediate, ca, now)?)
        }
        None => return Ok(None),
    };
    Ok(after.map(|after| {
        stored.ca = after;
        step
    }))
}

/// A pod that starts after a stage has begun has followed it.
fn date_stage(before: &Ca, Stored { ca, notes, .. }: &mut Stored, now: Timestamp) {
    let stage = |ca: &Ca| ca.end_of_wait().map(|_| (ca.next.is_some(), ca.newest().roots().to_vec()));
    let since = notes.time(Note::StageSince).filter(|_| stage(before) == stage(ca)).unwrap_or(now);
    notes.set_time(Note::StageSince, ca.end_of_wait().map(|_| since));
}

/// Keeps the notes from which `gatehouse status` tells why a wait is long, or that one was cut short.
fn explain_waits(
    schedule: &Schedule,
    before: &Stored,
    after: &mut Stored,
    step: Option<RotationStep>,
    facts: &CaFacts<'_>,
    now: Timestamp,
) {
    let Stored { ca, notes, .. } = after;
    let end = ca.end_of_wait();
    if end != before.ca.end_of_wait() {
        let sets_it =
            |it: &&LastingSecret| it.until > now + schedule.overlap() && before.is_last_to_expire(it.until);
        let lasting = facts.lasting.as_ref().filter(sets_it);
        notes.set(Note::WaitsFor, end.and(lasting).map(|it| it.name.as_str()));
    }
    if ca.next.is_none() && step.is_some() {
        notes.set(Note::InDoubt, None);
    }

    let is_scheduled = |ca: &Ca| ca.next.as_ref().is_some_and(|next| next.switch_at.is_some());
    let trusted_by = if is_scheduled(&before.ca) {
        notes.time(Note::TrustedBy)
    } else {
        Some(schedule.end_of_overlap(now))
    };
    notes.set_time(Note::TrustedBy, trusted_by.filter(|_| is_scheduled(ca)));
    // An app that lacks the new root has a certificate from an old one, unless it is only just starting.
    let last_app = ca.retiring.as_ref().map(|old| old.retire_at).max(Some(now + schedule.overlap()));
    let is_new_root = step == Some(RotationStep::Switch) && !rotation::is_trusted(&before.ca, &ca.signer);
    // A deadline is the admin's word that there are no such apps.
    let cut_short = trusted_by
        .min(last_app)
        .filter(|_| is_new_root && !ends_wait(before, facts, now))
        .max(notes.time(Note::CutShort));
    notes.set_time(Note::CutShort, cut_short.filter(|until| *until > now));
}

/// The signer that a leader with this config has to keep fresh, if any.
pub fn in_care_of<'a>(own: &Schedule, stored: &'a Stored) -> Option<&'a CaSigner> {
    if own.following(stored, None).wanted.source == own.wanted.source {
        return Some(stored.ca.newest());
    }
    Some(&stored.ca.signer).filter(|signer| signer.source().as_ref() == Some(&own.wanted.source))
}

/// Whether to ask Vault for an intermediate to follow `newest`. That is due when a third of its life is left, counted to
/// the earliest expiry in the chain, since Vault may sign an intermediate that outlives its issuer.
pub fn needs_intermediate(newest: &CaSigner, vault: &SignerSource, now: Timestamp) -> bool {
    let life = newest.issuing_cert().zip(newest.limit()).filter(|_| newest.source().as_ref() == Some(vault));
    life.is_none_or(|(issuing, limit)| {
        now >= limit.not_after - limit.not_after.duration_since(issuing.not_before) / 3
    })
}
