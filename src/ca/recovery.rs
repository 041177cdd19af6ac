//! What a starting replica does with the Secret that it finds, or with the lack of one.
//!
//! Release 0.1.0 did not update the Secret when its issuer changed, so it may hold a CA that went out of use long ago.
//! The teams' trust bundles would tell, but then a team could choose the cluster's CA. So only the admin's word counts,
//! and what is in the operator's namespace.

use jiff::Timestamp;

use super::{Ca, CaSigner, SignerSource, Stored, notes::Note, rotation::Schedule};
use crate::pki::{Cert, PkiError};

pub const ON_REQUEST: &str = "the admin asked for that";

/// Whether pods still trust the stored CA.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum RecoveryVerdict {
    Keep,
    /// They don't, for this reason.
    SetAside(&'static str),
    InDoubt,
}

/// The config's signer, if it is read from a Secret or from files.
pub struct Configured {
    pub signer: CaSigner,
    pub verdict: RecoveryVerdict,
    /// Whether it is known to be able to sign. This is needed only if it [`has_same_roots`].
    pub works: bool,
}

/// A new CA. Unless it is built in, it has no signer until its source offers one, and trusts the roots that this
/// installation last `published`.
pub fn create(schedule: &Schedule, published: Vec<Cert>, now: Timestamp) -> Result<Stored, PkiError> {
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
    stored.ca.signer.source().is_some_and(|source| source != SignerSource::BuiltIn || stored.wanted.is_some())
}

/// `served` are the roots of the replicas that are running, if one has answered.
pub fn judge(
    stored: &Stored,
    configured: &CaSigner,
    published: &[Cert],
    served: Option<&[Cert]>,
) -> RecoveryVerdict {
    let roots = stored.ca.roots();
    let is_stored = |others: &[Cert]| roots.iter().any(|root| others.contains(root));
    match served {
        _ if roots.is_empty() || roots == configured.roots() => RecoveryVerdict::Keep,
        _ if stored.notes.names_root_of(Note::SetAside, &stored.ca) => RecoveryVerdict::SetAside(ON_REQUEST),
        _ if is_stored(configured.roots()) || is_stored(published) || served.is_some_and(is_stored) => {
            RecoveryVerdict::Keep
        }
        Some(_) => RecoveryVerdict::SetAside("the running replicas don't use it"),
        None => RecoveryVerdict::InDoubt,
    }
}

/// Whether the signer needs no overlap to take over, such as a renewed intermediate or another provisioner.
pub fn has_same_roots(stored: &Stored, signer: &CaSigner) -> bool {
    *signer != stored.ca.signer && stored.ca.next.is_none() && stored.ca.signer.roots() == signer.roots()
}

/// Only a replica of the current rollout speaks for the admin.
pub fn start(
    schedule: &Schedule,
    mut stored: Stored,
    configured: Option<Configured>,
    is_current: bool,
    now: Timestamp,
) -> Stored {
    if !is_current || schedule.is_serving {
        return stored;
    }
    stored.want(&schedule.wanted, now);
    stored.cancel_unwanted();
    let Some(Configured { signer, verdict, works }) = configured else { return stored };
    match verdict {
        RecoveryVerdict::SetAside(_) => stored.set_aside(signer, now),
        RecoveryVerdict::InDoubt => {
            stored.notes.set(Note::InDoubt, stored.ca.roots().first().map(Cert::fingerprint).as_deref());
        }
        RecoveryVerdict::Keep
            if stored.ca.signer.source().is_none() || works && has_same_roots(&stored, &signer) =>
        {
            stored.ca =
                schedule.following(&stored, None).propose(&stored.ca, signer, now).unwrap_or(stored.ca);
        }
        // Any other change is for the leader.
        RecoveryVerdict::Keep => {}
    }
    stored
}
