//! Intermediates that are replaced ahead of their time, because the admin has asked for that or Vault has revoked them.
//!
//! ```text
//! withdrawn ─ the source gives another ─▶ replaced ─ every certificate has moved ─▶ left ─ it expires ─▶ forgotten
//! ```

use jiff::Timestamp;

use super::{CaSigner, Stored, rotation::Schedule, stored::Withdrawn};
use crate::pki::Cert;

const MAX_WITHDRAWN: usize = 16;

impl Withdrawn {
    /// It goes by the key, since a new certificate for the same key replaces nothing.
    fn is_of(&self, signer: &CaSigner) -> bool {
        signer.issuing_key().is_some_and(|key| self.cert.certifies(key))
    }
}

impl Stored {
    pub fn withdraw(&mut self, cert: &Cert, is_revoked: bool) {
        if let Some(known) = self.withdrawn.iter_mut().find(|it| it.cert == *cert) {
            known.is_revoked |= is_revoked;
            return;
        }
        self.withdrawn
            .insert(0, Withdrawn { cert: cert.clone(), is_revoked, replaced_at: None, is_left: false });
        self.withdrawn.truncate(MAX_WITHDRAWN);
    }

    pub fn is_withdrawn(&self, signer: &CaSigner) -> bool {
        self.withdrawn.iter().any(|it| it.is_of(signer))
    }

    pub fn is_revoked(&self, cert: &Cert) -> bool {
        self.withdrawn.iter().any(|it| it.is_revoked && it.cert == *cert)
    }

    pub fn has_revoked_signer(&self) -> bool {
        self.ca.signer.issuing_cert().is_some_and(|cert| self.is_revoked(cert))
    }

    /// Whether the leaf is no credential any more, because its signer's key may be in other hands. That goes for a withdrawn
    /// intermediate once it is replaced, and for an old root that retires by a deadline.
    pub fn has_disowned(&self, leaf: &Cert) -> bool {
        let is_hurried = self.deadline.is_some() && self.ca.retiring.is_some();
        self.is_under_withdrawn(leaf)
            || is_hurried && self.ca.signer.issuing_cert().is_none_or(|it| !leaf.is_signed_by(it))
    }

    fn is_under_withdrawn(&self, leaf: &Cert) -> bool {
        self.withdrawn.iter().any(|it| !it.is_of(&self.ca.signer) && leaf.is_signed_by(&it.cert))
    }

    /// Whether the leaf has to be issued again at once. While certificates move, those from any earlier intermediate do.
    pub fn must_reissue(&self, leaf: &Cert) -> bool {
        let current = self.intermediate_goal().and(self.ca.signer.issuing_cert());
        current.map_or_else(|| self.is_under_withdrawn(leaf), |issuing| !leaf.is_signed_by(issuing))
    }

    /// Takes each withdrawn intermediate to its next state. `has_moved` says that every certificate has left them.
    pub(super) fn advance_withdrawn(&mut self, schedule: &Schedule, has_moved: bool, now: Timestamp) {
        let Self { ca, withdrawn, .. } = self;
        for old in withdrawn.iter_mut() {
            match old.replaced_at {
                Some(since) => old.is_left |= has_moved || now >= since + schedule.overlap(),
                None if old.is_of(&ca.signer) || old.is_of(ca.newest()) => {}
                // Whoever has the old key could make one-time tokens with it.
                None => (old.replaced_at, ca.former_token_key) = (Some(now), None),
            }
        }
        withdrawn.retain(|old| !old.is_left || old.cert.not_after > now);
    }
}
