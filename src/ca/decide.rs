//! What the leader writes next, given what is stored and what it has found out.

use jiff::Timestamp;

use super::{
    Ca, CaSigner, Source, Stored,
    holdup::LastingSecret,
    import,
    notes::Note,
    rotation::{self, Progress, Schedule, Step},
};
use crate::pki::{self, Name};

pub struct Facts<'a> {
    /// The name by which pods reach the operator.
    pub authority: &'a Name,
    pub offer: Offer,
    pub progress: Progress,
    /// This is needed only if the change begins a wait.
    pub lasting: Option<LastingSecret>,
}

/// The last answer of the source in the leader's config.
#[derive(Clone)]
pub enum Offer {
    /// It has not answered yet.
    Unknown,
    NothingNew,
    Signer(CaSigner),
    Failed(String),
}

/// One write to the Secret.
pub struct Change {
    pub stored: Stored,
    /// `None` if the signers and the roots stay as they are.
    pub step: Option<Step>,
}

pub fn decide(
    schedule: &Schedule,
    before: &Stored,
    facts: &Facts<'_>,
    now: Timestamp,
) -> Result<Option<Change>, pki::Error> {
    let mut stored = before.clone();
    let lasting = facts.lasting.as_ref().filter(|it| schedule.is_past_overlap(it.until, now));
    let schedule = &schedule.with_overlap_until(lasting.map(|it| it.until), now);

    let offered = hear_source(schedule, &mut stored, facts, now);
    let step = take_step(schedule, &mut stored, offered, facts.progress, now)?;
    if schedule.source == Source::Imported {
        import::request(&mut stored)?;
    } else {
        stored.notes.set(Note::Request, None);
    }

    let end = rotation::end_of_wait(&stored.ca);
    if end != rotation::end_of_wait(&before.ca) {
        stored.notes.set(Note::WaitsFor, end.and(lasting).map(|it| it.name.as_str()));
    }
    if stored.ca.next.is_none() && step.is_some() {
        stored.notes.set(Note::InDoubt, None);
    }
    Ok((stored != *before).then_some(Change { stored, step }))
}

/// Notes whether the source works, and returns the signer that it has for us.
fn hear_source(
    schedule: &Schedule,
    stored: &mut Stored,
    facts: &Facts<'_>,
    now: Timestamp,
) -> Option<CaSigner> {
    if schedule.source == Source::Imported {
        let [current, newest] =
            [&stored.ca.signer, stored.ca.newest()].map(|it| it.source() == Some(Source::Imported));
        let back = (current && !newest).then(|| stored.ca.signer.clone());
        return import::accept(stored, facts.authority, now).or(back);
    }
    match &facts.offer {
        Offer::Unknown => {}
        Offer::Failed(why) => stored.notes.set(Note::Problem, Some(why)),
        Offer::NothingNew | Offer::Signer(_) => stored.notes.set(Note::Problem, None),
    }
    if let Offer::Signer(signer) = &facts.offer { Some(signer.clone()) } else { None }
}

fn take_step(
    schedule: &Schedule,
    stored: &mut Stored,
    offered: Option<CaSigner>,
    progress: Progress,
    now: Timestamp,
) -> Result<Option<Step>, pki::Error> {
    let ca = &stored.ca;
    if ca.next.is_some()
        && ca.newest().source() != Some(Source::BuiltIn)
        && stored.notes.names_root_of(Note::SetAside, ca)
    {
        stored.set_aside(ca.newest().clone(), now);
        return Ok(Some(Step::SetAside));
    }
    let (step, after) = match offered.and_then(|signer| schedule.propose(ca, signer, now)) {
        Some(after) => (Step::Propose, Some(after)),
        None if let Some(step) = schedule.due(ca, progress, now) => (step, schedule.take(step, ca, now)?),
        None => return Ok(None),
    };
    Ok(after.map(|after| {
        stored.ca = after;
        step
    }))
}

/// Whether a step-ca has to answer before it is offered. One with a new root has to, since every pod will trust it.
pub fn needs_proof(ca: &Ca, step_ca: &CaSigner) -> bool {
    step_ca != ca.newest() && !rotation::is_trusted(ca, step_ca)
}

/// Whether to ask Vault for an intermediate to follow `newest`. That is due when a third of its life is left, counted to
/// the earliest expiry in the chain, since Vault may sign an intermediate that outlives its issuer.
pub fn needs_intermediate(newest: &CaSigner, vault: &Source, now: Timestamp) -> bool {
    let life = newest.issuing_cert().zip(newest.limit()).filter(|_| newest.source().as_ref() == Some(vault));
    life.is_none_or(|(issuing, limit)| {
        now >= limit.not_after - limit.not_after.duration_since(issuing.not_before) / 3
    })
}
