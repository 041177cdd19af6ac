//! What `gatehouse ca rotate` changes in the CA's Secret. The leader does the rest.

use std::time::Duration;

use jiff::Timestamp;

use super::{
    CaSigner, SignerSource, Stored,
    deadline::Deadline,
    notes::Note,
    rotation::{RotationStep, Schedule},
};
use crate::pki::PkiError;

#[derive(Debug, thiserror::Error)]
pub enum OrderRefusal {
    #[error("the CA is your own (`ca.secretName`); to rotate it, put the new CA in that Secret")]
    SuppliedRoot,
    #[error(
        "Vault holds the root, so rotate it there; Gatehouse notices the new default issuer within a minute"
    )]
    VaultsRoot,
    #[error(
        "the root is your own (`ca.imported`); to change it, have the new root sign the CSR from `gatehouse ca request`, then run `gatehouse ca import`"
    )]
    ImportedRoot,
    #[error("step-ca is the issuer, so its root and its intermediate are managed there")]
    StepCa,
    #[error("no rotation is under way")]
    NothingToCancel,
    #[error(
        "the new root signs already, so it can't be withdrawn; to give pods more time to follow, run the command with a longer --within"
    )]
    SignsAlready,
    #[error("the root is due for replacement, so the operator would start another rotation at once")]
    RootIsDue,
    #[error(
        "the new root is that of {0}, and the operator would publish it again; undo the change there, or in the chart's values"
    )]
    StillOffered(String),
    #[error(
        "the CA is changing to {0}, which replaces the intermediate too; to hurry that, run `gatehouse ca rotate --within 15m`"
    )]
    ChangeUnderWay(String),
    #[error("there is no intermediate yet; `gatehouse status` says why")]
    NoIntermediate,
    #[error(transparent)]
    Pki(#[from] PkiError),
}

/// Starts a rotation unless one is under way, and returns whether it did.
pub fn rotate(
    schedule: &Schedule,
    stored: &mut Stored,
    within: Option<Duration>,
    now: Timestamp,
) -> Result<bool, OrderRefusal> {
    let is_new = !stored.ca.is_changing();
    if is_new {
        match schedule.following(stored, None).wanted.source {
            SignerSource::BuiltIn => {}
            SignerSource::Supplied(_) => return Err(OrderRefusal::SuppliedRoot),
            SignerSource::Vault(_) => return Err(OrderRefusal::VaultsRoot),
            SignerSource::Imported => return Err(OrderRefusal::ImportedRoot),
            SignerSource::StepCa(_) => return Err(OrderRefusal::StepCa),
        }
        if let Some(begun) = schedule.take(RotationStep::Begin, &stored.ca, now)? {
            stored.ca = begun;
        }
    }
    // The same command again must not move the deadline.
    if let Some(within) =
        within.filter(|within| is_new || stored.deadline.is_none_or(|it| it.within != *within))
    {
        stored.deadline = Some(Deadline::new(within, now));
    }
    Ok(is_new)
}

/// Withdraws a root that does not sign yet.
pub fn cancel(Stored { ca, deadline, notes, .. }: &mut Stored, now: Timestamp) -> Result<(), OrderRefusal> {
    match (&ca.signer, ca.next.as_ref().map(|next| &next.signer)) {
        (_, None) if ca.retiring.is_some() => return Err(OrderRefusal::SignsAlready),
        (_, None) => return Err(OrderRefusal::NothingToCancel),
        (CaSigner::BuiltIn { root, .. }, Some(CaSigner::BuiltIn { .. })) => {
            if now >= root.cert.renewal_due() {
                return Err(OrderRefusal::RootIsDue);
            }
        }
        (_, Some(next)) if next.source() == Some(SignerSource::Imported) => {}
        (_, Some(next)) => return Err(OrderRefusal::StillOffered(next.to_string())),
    }
    (ca.next, *deadline) = (None, None);
    notes.set(Note::WaitsFor, None);
    Ok(())
}

pub fn replace_intermediate(stored: &mut Stored) -> Result<(), OrderRefusal> {
    let ca = &stored.ca;
    if ca.next.is_some()
        && [&ca.signer, ca.newest()].iter().any(|it| it.source() != Some(SignerSource::BuiltIn))
    {
        return Err(OrderRefusal::ChangeUnderWay(ca.newest().to_string()));
    }
    if matches!(ca.signer, CaSigner::StepCa(_)) {
        return Err(OrderRefusal::StepCa);
    }
    let cert = ca.signer.issuing_cert().ok_or(OrderRefusal::NoIntermediate)?.clone();
    // The key of the open request was stored beside the old one. A second run keeps the new request.
    if !stored.is_withdrawn(&ca.signer) && stored.ca.request_key.take().is_some() {
        stored.notes.set(Note::Request, None);
    }
    stored.withdraw(&cert, false);
    Ok(())
}
