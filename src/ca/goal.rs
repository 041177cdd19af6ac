//! What pods and Secrets have to do now, so that a change of root or of intermediate can go on.

use std::fmt;

use jiff::Timestamp;

use super::{Stored, notes::Note};
use crate::pki::Cert;

#[derive(Clone, Debug, PartialEq)]
pub struct Goal {
    pub aim: Aim,
    /// When the new root was in every bundle, or the new signer took over.
    pub since: Timestamp,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Aim {
    TrustNewRoot,
    /// The fingerprints of the roots that retire.
    LeaveRoots(Vec<String>),
    /// The fingerprint of the intermediate that signs.
    UseIntermediate(String),
}

impl Stored {
    /// `None` also while a new root is still being written to the bundles.
    pub fn root_goal(&self) -> Option<Goal> {
        let aim = match (&self.ca.next, &self.ca.retiring) {
            (Some(next), _) => next.switch_at.map(|_| Aim::TrustNewRoot)?,
            (None, old) => Aim::leave(&old.as_ref()?.roots),
        };
        Some(Goal { aim, since: self.notes.time(Note::StageSince)? })
    }

    pub fn intermediate_goal(&self) -> Option<Goal> {
        let issuing = self.ca.signer.issuing_cert().filter(|_| !self.is_withdrawn(&self.ca.signer))?;
        let since = self.withdrawn.iter().filter(|it| !it.is_left).filter_map(|it| it.replaced_at).max()?;
        Some(Goal { aim: Aim::UseIntermediate(issuing.fingerprint()), since })
    }

    /// The goal of the root's stage, if a deadline lets that stage end early.
    pub fn hurried_root_goal(&self) -> Option<Goal> {
        self.deadline.and_then(|_| self.root_goal())
    }
}

impl Aim {
    pub fn leave(roots: &[Cert]) -> Self {
        Self::LeaveRoots(roots.iter().map(Cert::fingerprint).collect())
    }
}

/// Completes "3 of 5 pods and Secrets".
impl fmt::Display for Aim {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::TrustNewRoot => "have the new root",
            Self::LeaveRoots(_) => "have left the old root",
            Self::UseIntermediate(_) => "are under the new intermediate",
        })
    }
}
