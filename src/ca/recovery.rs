//! What a starting replica does with the Secret that it finds, or with the lack of one.
//!
//! Release 6d79b97 did not update the Secret when its issuer changed, so it may hold a CA that went out of use long ago.
//! The teams' trust bundles would tell, but then a team could choose the cluster's CA. So only the admin's word counts,
//! and what is in the operator's namespace.

use jiff::Timestamp;

use super::{Ca, CaSigner, Source, Stored, notes::Note, rotation::Schedule};
use crate::pki::{self, Cert};

pub const ON_REQUEST: &str = "the admin asked for that";

/// Whether pods still trust the stored CA.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Verdict {
    Keep,
    /// They don't, for this reason.
    SetAside(&'static str),
    InDoubt,
}

/// A new CA. Unless it is built in, it has no signer until its source offers one, and trusts the roots that this
/// installation last `published`.
pub fn create(schedule: &Schedule, published: Vec<Cert>, now: Timestamp) -> Result<Stored, pki::Error> {
    let ca = if schedule.is_built_in() {
        schedule.create(now)?
    } else {
        Ca::new(CaSigner::Absent { roots: published })
    };
    Ok(Stored { wanted: Some(schedule.wanted.clone()).filter(|_| !schedule.is_serving), ..Stored::new(ca) })
}

/// Whether a replica can start although its source is unusable. A built-in CA that an earlier release wrote may be one
/// that it left behind.
pub fn can_start_without_source(stored: &Stored) -> bool {
    stored.ca.signer.source().is_some_and(|source| source != Source::BuiltIn || stored.wanted.is_some())
}

/// `served` are the roots of the replicas that are running, if one has answered.
pub fn judge(stored: &Stored, configured: &CaSigner, published: &[Cert], served: Option<&[Cert]>) -> Verdict {
    let roots = stored.ca.roots();
    let is_stored = |others: &[Cert]| roots.iter().any(|root| others.contains(root));
    match served {
        _ if roots.is_empty() || roots == configured.roots() => Verdict::Keep,
        _ if stored.notes.names_root_of(Note::SetAside, &stored.ca) => Verdict::SetAside(ON_REQUEST),
        _ if is_stored(configured.roots()) || is_stored(published) || served.is_some_and(is_stored) => {
            Verdict::Keep
        }
        Some(_) => Verdict::SetAside("the running replicas don't use it"),
        None => Verdict::InDoubt,
    }
}

/// `configured` is the config's signer, if it can be read without a call to a remote CA. Only a replica of the current
/// rollout speaks for the admin.
pub fn start(
    schedule: &Schedule,
    mut stored: Stored,
    configured: Option<(&CaSigner, Verdict)>,
    is_current: bool,
    now: Timestamp,
) -> Stored {
    if !is_current || schedule.is_serving {
        return stored;
    }
    stored.want(&schedule.wanted, now);
    stored.cancel_unwanted();
    let (schedule, Stored { ca, notes, .. }) = (schedule.following(&stored, None), &mut stored);
    match configured {
        Some((signer, Verdict::SetAside(_))) => stored.set_aside(signer.clone(), now),
        Some((_, Verdict::InDoubt)) => {
            notes.set(Note::InDoubt, ca.roots().first().map(Cert::fingerprint).as_deref());
        }
        // Any other change is for the leader, which first checks that the new signer works.
        Some((signer, Verdict::Keep)) if ca.signer.source().is_none() => {
            *ca = schedule.propose(ca, signer.clone(), now).unwrap_or(ca.clone());
        }
        _ => {}
    }
    stored
}
