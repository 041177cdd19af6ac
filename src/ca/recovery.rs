//! What a starting replica does with the Secret that it finds, or with the lack of one.
//!
//! Release 6d79b97 did not update the Secret when its issuer changed, so it may hold a CA that went out of use long ago.
//! The teams' trust bundles would tell, but then a team could choose the cluster's CA. So only the admin's word counts,
//! and what is in the operator's namespace.

use jiff::Timestamp;

use super::{Ca, CaSigner, Stored, notes::Note, rotation::Schedule};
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

/// `configured` is the config's signer, if it can be read without a call to a remote CA. `published` are the roots that
/// this installation last gave to pods.
pub fn create(
    schedule: &Schedule,
    configured: Option<&CaSigner>,
    published: Vec<Cert>,
    now: Timestamp,
) -> Result<Stored, pki::Error> {
    let ca = if schedule.is_built_in() {
        schedule.create(now)?
    } else {
        Ca::new(CaSigner::Absent { roots: published })
    };
    Ok(Stored::new(configured.and_then(|signer| schedule.propose(&ca, signer.clone(), now)).unwrap_or(ca)))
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

/// The configured signer takes over now if it needs no overlap of roots. Otherwise the leader switches to it later.
pub fn resume(
    schedule: &Schedule,
    mut stored: Stored,
    configured: &CaSigner,
    verdict: Verdict,
    now: Timestamp,
) -> Stored {
    let Stored { ca, notes, .. } = &mut stored;
    match verdict {
        Verdict::SetAside(_) => stored.set_aside(configured.clone(), now),
        Verdict::InDoubt => notes.set(Note::InDoubt, ca.roots().first().map(Cert::fingerprint).as_deref()),
        Verdict::Keep
            if ca.signer.roots().is_empty()
                || ca.next.is_none() && ca.signer.roots() == configured.roots() =>
        {
            *ca = schedule.propose(ca, configured.clone(), now).unwrap_or(ca.clone());
        }
        Verdict::Keep => {}
    }
    stored
}
