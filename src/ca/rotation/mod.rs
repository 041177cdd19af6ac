//! The state machine of a CA. Whatever the source of a new root, it is introduced in an order that fails no handshake:
//!
//! ```text
//! steady ─ propose ─▶ publishing ─ Schedule, wait, Switch ─▶ retiring ─ wait, Retire ─▶ steady
//! ```
//!
//! A signer under a root that is trusted already takes over at once. Each step is one write to the
//! Secret, so whoever leads next carries on from there.

use std::time::Duration;

use jiff::Timestamp;

pub use super::state::PROPAGATION;
use super::{
    Ca, CaSigner, NextSigner, Retiring, SignerSource, Stored,
    stored::{LONGEST_MARGIN, Wanted},
};
use crate::{
    config::{CaConfig, Config},
    pki::{CaKeyPair, Cert, PkiError},
};

/// Past this share of the signer's lifetime, the switch no longer waits for everyone to have the new root.
const FORCED_SWITCH_AGE: f64 = 0.95;
/// This is several times what a node drain takes.
const LONGEST_OUTAGE: Duration = Duration::from_mins(30);
const MAX_FORMER_ISSUERS: usize = 16;

#[derive(Clone, Debug)]
pub struct Schedule {
    /// Only the operator's own webhook configurations trust the serving CA, so it can safely be replaced.
    pub is_serving: bool,
    pub wanted: Wanted,
    root_lifetime: Duration,
    intermediate_lifetime: Duration,
    issued_until: Option<Timestamp>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RotationStep {
    RenewIntermediate,
    /// Proposes a new built-in root.
    Begin,
    /// Withdraws a signer from a source that is no longer wanted.
    Cancel,
    /// Takes a signer that the source offers.
    Propose,
    Schedule,
    Switch,
    Retire,
    /// Drops the stored CA at once, on the admin's word.
    SetAside,
}

/// What the leader has found out about a change of root.
#[derive(Clone, Copy, Debug, Default)]
pub struct RotationProgress {
    /// Everyone who must trust the CA has been given all of its roots.
    pub is_published: bool,
    /// How long the old signer has been unable to sign since then. `None` while it can.
    pub unable_for: Option<Duration>,
    /// The source of the new signer has answered, and reports no problem.
    pub source_works: bool,
    /// The admin has set a deadline, and either that has come or everyone has followed.
    pub ends_wait: bool,
}

impl Schedule {
    pub fn workload(config: &Config) -> Self {
        // It is stored in whole seconds.
        let longest =
            Duration::from_secs((config.lifetimes().max + Duration::from_nanos(999_999_999)).as_secs());
        let wanted = Wanted { source: SignerSource::from(&config.issuer()), longest };
        let CaConfig { root_lifetime, intermediate_lifetime, .. } = config.ca;
        Self { is_serving: false, wanted, root_lifetime, intermediate_lifetime, issued_until: None }
    }

    /// API servers and replicas follow by watch, and replace the listener's certificate at once, so minutes are plenty.
    pub fn serving(config: &Config) -> Self {
        let root_lifetime = config.ca.serving_root_lifetime;
        let wanted = Wanted {
            source: SignerSource::BuiltIn,
            longest: (root_lifetime / 10).min(Duration::from_mins(10)),
        };
        Self { is_serving: true, wanted, root_lifetime, ..Self::workload(config) }
    }

    /// Takes the source and the waits from the Secret, and not from this replica's config. `seen` is the expiry of a
    /// certificate that the Secret may not account for, such as one from an earlier release.
    pub fn following(&self, stored: &Stored, seen: Option<Timestamp>) -> Self {
        let wanted = stored.wanted.clone().unwrap_or_else(|| Wanted {
            source: stored.ca.newest().source().unwrap_or(self.wanted.source.clone()),
            longest: self.wanted.longest,
        });
        Self { wanted, issued_until: stored.issued_until.max(seen), ..*self }
    }

    pub fn is_built_in(&self) -> bool {
        self.wanted.source == SignerSource::BuiltIn
    }

    /// How long a wait lasts if only pods have certificates. The margin is for replicas and pods that hear of a step late.
    pub fn overlap(&self) -> Duration {
        let margin = (self.wanted.longest / 10).clamp(PROPAGATION, LONGEST_MARGIN);
        self.wanted.longest + if self.is_serving { Duration::ZERO } else { margin }
    }

    /// When everything that was issued up to now will have expired. By then every app has also loaded today's roots.
    pub fn end_of_overlap(&self, now: Timestamp) -> Timestamp {
        let margin = self.overlap().saturating_sub(self.wanted.longest);
        (now + self.wanted.longest).max(self.issued_until.unwrap_or(now)) + margin
    }

    /// A new built-in CA.
    pub fn create(&self, now: Timestamp) -> Result<Ca, PkiError> {
        Ok(Ca::new(self.built_in(self.root(now)?, now)?))
    }

    pub fn due(&self, ca: &Ca, progress: RotationProgress, now: Timestamp) -> Option<RotationStep> {
        let needs_root = match (ca.newest(), &ca.next) {
            (CaSigner::BuiltIn { root, .. }, None) => now >= root.cert.renewal_due(),
            // It has waited so long that another would have to follow at once.
            (CaSigner::BuiltIn { root, .. }, Some(_)) => now >= root.cert.overdue_at(),
            _ => true,
        };
        match (&ca.next, &ca.retiring, &ca.signer) {
            _ if self.is_built_in() && needs_root => Some(RotationStep::Begin),
            (Some(next), ..) if self.may_switch(ca, next, progress, now) => Some(RotationStep::Switch),
            (Some(next @ NextSigner { switch_at: None, .. }), ..)
                if progress.is_published && !has_expired(next, now) =>
            {
                Some(RotationStep::Schedule)
            }
            (next, Some(old), _) if now >= old.retire_at || progress.ends_wait && next.is_none() => {
                Some(RotationStep::Retire)
            }
            // An intermediate that ends with its root can't be replaced by a longer one.
            (.., CaSigner::BuiltIn { root, intermediate: Some(CaKeyPair { cert, .. }) })
                if now >= cert.renewal_due() && cert.not_after.max(now) < root.cert.not_after =>
            {
                Some(RotationStep::RenewIntermediate)
            }
            _ => None,
        }
    }

    /// The switch destroys the old key, so the new signer has to work.
    fn may_switch(&self, ca: &Ca, next: &NextSigner, progress: RotationProgress, now: Timestamp) -> bool {
        let is_gone = next.switch_at.and(progress.unable_for).is_some_and(|time| time >= self.patience(ca));
        let cannot_wait = is_gone || Self::is_urgent(ca, now);
        let works = match next.signer {
            CaSigner::BuiltIn { .. } => true,
            // A key can sign without its source, but nothing would renew it.
            CaSigner::Key(_) => progress.source_works || cannot_wait || now >= self.latest_switch(ca),
            CaSigner::StepCa(_) | CaSigner::Absent { .. } => progress.source_works,
        };
        let is_time = cannot_wait || next.switch_at.is_some_and(|at| now >= at || progress.ends_wait);
        is_time && works && self.lasts((!is_gone).then_some(&ca.signer), &next.signer, now)
    }

    /// Whether `new` has enough of its life left to take over from `old`.
    fn lasts(&self, old: Option<&CaSigner>, new: &CaSigner, now: Timestamp) -> bool {
        let old_end = match old {
            None | Some(CaSigner::Absent { .. }) => now,
            Some(old) => old.limit().map_or(Timestamp::MAX, |cert| cert.not_after.max(now)),
        };
        new.limit()
            .is_none_or(|cert| now < cert.overdue_at() || cert.not_after > old_end.min(now + self.overlap()))
    }

    /// How long an old signer that can't sign is waited for. A step-ca may come back, unless it now has another root.
    /// Certificates are renewed with a third of their life left, so running pods can bear an outage of a quarter.
    pub fn patience(&self, ca: &Ca) -> Duration {
        let may_return =
            matches!(ca.signer, CaSigner::StepCa(_)) && ca.signer.source() != ca.newest().source();
        (self.wanted.longest / 4).min(if may_return { LONGEST_OUTAGE } else { PROPAGATION })
    }

    /// Whether the signer is so close to expiry that the switch can't wait. With an external CA, the last 5%
    /// of the lifetime can be months and a normal change may begin in it, so there only the last minutes
    /// count.
    pub fn is_urgent(ca: &Ca, now: Timestamp) -> bool {
        let is_built_in =
            matches!((&ca.signer, ca.newest()), (CaSigner::BuiltIn { .. }, CaSigner::BuiltIn { .. }));
        ca.signer.limit().is_some_and(|cert| {
            now >= cert.at_age(FORCED_SWITCH_AGE) && (is_built_in || now + PROPAGATION >= cert.not_after)
        })
    }

    /// The last moment at which the old signer's leaves can still be renewed in good time.
    fn latest_switch(&self, ca: &Ca) -> Timestamp {
        let latest = |cert: &Cert| cert.at_age(FORCED_SWITCH_AGE).max(cert.not_after - self.overlap() / 2);
        ca.signer.limit().map_or(Timestamp::MAX, latest)
    }

    /// The switch comes after the overlap, or sooner if the old signer or a new built-in root would not last.
    fn switch_time(&self, ca: &Ca, now: Timestamp) -> Timestamp {
        let time = self.end_of_overlap(now).min(self.latest_switch(ca).max(now + PROPAGATION));
        if let CaSigner::BuiltIn { root, .. } = ca.newest() {
            time.min(root.cert.renewal_due())
        } else {
            time
        }
    }

    /// Returns `None` when the step does not apply to the stage.
    pub fn take(&self, step: RotationStep, ca: &Ca, now: Timestamp) -> Result<Option<Ca>, PkiError> {
        let mut after = ca.clone();
        match (step, &ca.signer, &mut after.next) {
            (RotationStep::RenewIntermediate, CaSigner::BuiltIn { root, .. }, _) => {
                after.signer = self.built_in(root.clone(), now)?;
            }
            (RotationStep::Begin, signer, _) if signer.roots().is_empty() => {
                after.signer = self.built_in(self.root(now)?, now)?;
            }
            (RotationStep::Begin, ..) => {
                let signer = CaSigner::BuiltIn { root: self.root(now)?, intermediate: None };
                after.next = Some(NextSigner { signer, switch_at: None });
            }
            (RotationStep::Schedule, _, Some(next)) => next.switch_at = Some(self.switch_time(ca, now)),
            (RotationStep::Switch, _, Some(NextSigner { signer, .. })) => {
                let signer = match signer.clone() {
                    CaSigner::BuiltIn { root, .. } => self.built_in(root, now)?,
                    other => other,
                };
                after = self.switch(after, signer, now);
            }
            (RotationStep::Retire, ..) if ca.retiring.is_some() => {
                (after.retiring, after.former_token_key) = (None, None);
                forget_issuers(&mut after, now);
            }
            _ => return Ok(None),
        }
        Ok(Some(after))
    }

    /// Starts the change to an external signer. `None` if that signer is current or pending already.
    pub fn propose(&self, ca: &Ca, signer: CaSigner, now: Timestamp) -> Option<Ca> {
        let after = if signer == ca.signer {
            Ca { next: None, ..ca.clone() }
        } else if is_trusted(ca, &signer) && self.lasts(Some(&ca.signer), &signer, now) {
            self.switch(ca.clone(), signer, now)
        } else {
            let same_roots = ca
                .next
                .as_ref()
                .filter(|next| signer.roots().iter().all(|root| next.signer.roots().contains(root)));
            Ca {
                next: Some(NextSigner { switch_at: same_roots.and_then(|next| next.switch_at), signer }),
                ..ca.clone()
            }
        };
        (after != *ca).then_some(after)
    }

    fn switch(&self, mut ca: Ca, signer: CaSigner, now: Timestamp) -> Ca {
        let old = std::mem::replace(&mut ca.signer, signer);
        let earlier = ca.retiring.take();
        ca.next = None;
        let root_key = match (&old, &ca.signer, &earlier) {
            (CaSigner::BuiltIn { root, .. }, CaSigner::BuiltIn { .. }, None) => Some(root.key.clone()),
            _ => None,
        };
        if root_key.is_none() {
            ca.former_issuers.splice(..0, old.issuing_cert().cloned());
            ca.former_token_key = old
                .token_key()
                .filter(|key| Some(key) != ca.signer.token_key().as_ref())
                .or(ca.former_token_key);
        }

        let is_dropped = |root: &&Cert| !ca.signer.roots().contains(root);
        let dropped: Vec<_> = old.roots().iter().filter(is_dropped).collect();
        // No leaf outlives its root.
        let ends = dropped.iter().map(|root| root.not_after.min(self.end_of_overlap(now)));
        let retire_at = ends.chain(earlier.as_ref().map(|it| it.retire_at)).max();
        let roots: Vec<_> = dropped
            .into_iter()
            .chain(earlier.iter().flat_map(|it| &it.roots).filter(is_dropped))
            .cloned()
            .collect();
        ca.retiring =
            retire_at.filter(|_| !roots.is_empty()).map(|retire_at| Retiring { roots, root_key, retire_at });
        forget_issuers(&mut ca, now);
        ca
    }

    fn title(&self) -> &'static str {
        if self.is_serving { "Gatehouse Webhook" } else { "Gatehouse" }
    }

    fn root(&self, now: Timestamp) -> Result<CaKeyPair, PkiError> {
        CaKeyPair::new_ca(&format!("{} Root", self.title()), None, self.root_lifetime, now)
    }

    fn built_in(&self, root: CaKeyPair, now: Timestamp) -> Result<CaSigner, PkiError> {
        let title = format!("{} Intermediate", self.title());
        Ok(CaSigner::BuiltIn {
            intermediate: Some(CaKeyPair::new_ca(&title, Some(&root), self.intermediate_lifetime, now)?),
            root,
        })
    }
}

/// Whether the pending signer has to be renewed by its source. A built-in root is replaced before it comes to that.
fn has_expired(next: &NextSigner, now: Timestamp) -> bool {
    matches!(next.signer, CaSigner::Key(_)) && next.signer.limit().is_some_and(|cert| cert.not_after <= now)
}

/// Whether the switch is held up by the new signer.
pub fn awaits_signer(next: &NextSigner, now: Timestamp) -> bool {
    has_expired(next, now) || next.switch_at.is_some_and(|at| now >= at + Duration::from_secs(10))
}

/// Whether pods have all of its roots already, or trust nothing yet.
pub fn is_trusted(ca: &Ca, signer: &CaSigner) -> bool {
    let is_old =
        |root| ca.signer.roots().contains(root) || ca.retiring.iter().any(|old| old.roots.contains(root));
    ca.signer.roots().is_empty() || signer.roots().iter().all(is_old)
}

/// Drops former issuers that have expired or no longer chain to a published root, so that their leaves can't
/// renew. While a root retires, the chain to it is no longer stored, so only expired ones are dropped.
fn forget_issuers(ca: &mut Ca, now: Timestamp) {
    let mut above = ca.roots();
    if let CaSigner::Key(held) = &ca.signer {
        above.extend(held.chain.iter().skip(1).cloned());
    }
    let current = ca.signer.issuing_cert();
    ca.former_issuers.retain(|cert| {
        cert.not_after > now
            && Some(cert) != current
            && (ca.retiring.is_some() || above.iter().any(|parent| cert.is_signed_by(parent)))
    });
    ca.former_issuers.truncate(MAX_FORMER_ISSUERS);
}

/// The stage in words, for Events and `gatehouse status`.
pub fn describe(Stored { ca, deadline, .. }: &Stored) -> String {
    let from = |next: &NextSigner| match (&ca.signer, &next.signer) {
        (CaSigner::BuiltIn { .. }, CaSigner::BuiltIn { .. }) => String::new(),
        (_, signer) => format!(", for {signer}"),
    };
    let when = |usual: Timestamp, latest: Option<Timestamp>, word| match latest {
        Some(latest) => format!("once everyone has followed, or else {word} {:.0}", latest.min(usual)),
        None => format!("{word} {usual:.0}"),
    };
    match (&ca.next, &ca.retiring) {
        (None, None) => "no rotation is under way".into(),
        (Some(next @ NextSigner { switch_at: None, .. }), _) => {
            format!("a new root is being published{}", from(next))
        }
        (Some(next @ NextSigner { switch_at: Some(at), .. }), _) => {
            format!(
                "a new root is published{}, and signs {}",
                from(next),
                when(*at, deadline.map(|it| it.switch_by()), "from")
            )
        }
        (None, Some(old)) => format!(
            "the new root signs, and the old one retires {}",
            when(old.retire_at, deadline.map(|it| it.retire_by()), "at")
        ),
    }
}

#[cfg(test)]
mod tests;
