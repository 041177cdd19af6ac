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

use super::{Ca, CaSigner, Next, Retiring, Source};
use crate::{
    config::Config,
    pki::{self, CaKeyPair, Cert},
};

/// Past this share of the signer's lifetime, the switch no longer waits for everyone to have the new root.
const FORCED_SWITCH_AGE: f64 = 0.95;
/// The kubelet takes up to a minute and a half to bring a changed ConfigMap to a pod.
const PROPAGATION: Duration = Duration::from_mins(2);
const MAX_FORMER_ISSUERS: usize = 16;

#[derive(Clone, Debug)]
pub struct Schedule {
    /// Only the operator's own webhook configurations trust the serving CA, so it can safely be replaced.
    pub is_serving: bool,
    /// Where the admin wants signers to come from.
    pub source: Source,
    root_lifetime: Duration,
    intermediate_lifetime: Duration,
    /// How long everyone needs to learn of a new root, and to stop using the old one.
    overlap: Duration,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    RenewIntermediate,
    /// Proposes a new built-in root.
    Begin,
    /// Takes a signer that the source offers.
    Propose,
    Schedule,
    Switch,
    Retire,
    /// Drops the stored CA at once, on the admin's word.
    SetAside,
}

/// What the leader has found out about a root that is being published.
#[derive(Clone, Copy, Debug, Default)]
pub struct Progress {
    /// Everyone who must trust the CA has been given all of its roots.
    pub is_published: bool,
    /// For how long the old signer has been unable to sign since then.
    pub unable_for: Duration,
}

impl Schedule {
    /// Within the longest lifetime, every renewer fetches the roots and every old leaf expires.
    /// The margin is for replicas that hear of a step late.
    pub fn workload(config: &Config) -> Self {
        let longest = config.lifetimes().max;
        Self {
            is_serving: false,
            source: Source::from(&config.issuer()),
            root_lifetime: config.ca.root_lifetime,
            intermediate_lifetime: config.ca.intermediate_lifetime,
            overlap: longest + (longest / 10).min(Duration::from_mins(5)),
        }
    }

    /// API servers and replicas follow by watch, so minutes are plenty.
    pub fn serving(config: &Config) -> Self {
        Self {
            is_serving: true,
            source: Source::BuiltIn,
            root_lifetime: config.ca.serving_root_lifetime,
            intermediate_lifetime: config.ca.intermediate_lifetime,
            overlap: (config.ca.serving_root_lifetime / 10).min(Duration::from_mins(10)),
        }
    }

    pub fn is_built_in(&self) -> bool {
        self.source == Source::BuiltIn
    }

    pub fn is_past_overlap(&self, time: Timestamp, now: Timestamp) -> bool {
        time > now + self.overlap
    }

    /// With an overlap that lasts at least until `time`.
    pub fn with_overlap_until(&self, time: Option<Timestamp>, now: Timestamp) -> Self {
        let left = time.and_then(|time| Duration::try_from(time.duration_since(now)).ok());
        Self { overlap: self.overlap.max(left.unwrap_or_default()), ..self.clone() }
    }

    /// A new CA with no earlier roots. Unless it is built in, it has no signer until its source proposes one.
    pub fn create(&self, now: Timestamp) -> Result<Ca, pki::Error> {
        Ok(Ca::new(if self.is_built_in() {
            self.built_in(self.root(now)?, now)?
        } else {
            CaSigner::Absent { roots: Vec::new() }
        }))
    }

    pub fn due(&self, ca: &Ca, progress: Progress, now: Timestamp) -> Option<Step> {
        let is_steady = ca.next.is_none() && ca.retiring.is_none();
        let wants_root = match ca.newest() {
            CaSigner::BuiltIn { root, .. } => is_steady && now >= root.cert.renewal_due(),
            _ => true,
        };
        match (ca.next.as_ref().filter(|next| !has_expired(next, now)), &ca.retiring, &ca.signer) {
            _ if self.is_built_in() && wants_root => Some(Step::Begin),
            (Some(_), ..) if Self::is_urgent(ca, now) => Some(Step::Switch),
            (Some(Next { switch_at: Some(at), .. }), ..)
                if now >= *at || progress.unable_for >= PROPAGATION.min(self.overlap) =>
            {
                Some(Step::Switch)
            }
            (Some(Next { switch_at: None, .. }), ..) if progress.is_published => Some(Step::Schedule),
            (_, Some(old), _) if now >= old.retire_at => Some(Step::Retire),
            // An intermediate that ends with its root can't be replaced by a longer one.
            (.., CaSigner::BuiltIn { root, intermediate: Some(CaKeyPair { cert, .. }) })
                if now >= cert.renewal_due() && cert.not_after.max(now) < root.cert.not_after =>
            {
                Some(Step::RenewIntermediate)
            }
            _ => None,
        }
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

    /// After the overlap, or sooner if the old signer would not last, so that its leaves can be renewed in time.
    fn switch_time(&self, ca: &Ca, now: Timestamp) -> Timestamp {
        let latest = ca.signer.limit().map_or(Timestamp::MAX, |cert| {
            cert.at_age(FORCED_SWITCH_AGE).max(cert.not_after - self.overlap / 2)
        });
        (now + self.overlap).min(latest.max(now + PROPAGATION))
    }

    /// `None` when the step does not apply to the stage.
    pub fn take(&self, step: Step, ca: &Ca, now: Timestamp) -> Result<Option<Ca>, pki::Error> {
        let mut after = ca.clone();
        match (step, &ca.signer, &mut after.next) {
            (Step::RenewIntermediate, CaSigner::BuiltIn { root, .. }, _) => {
                after.signer = self.built_in(root.clone(), now)?;
            }
            (Step::Begin, CaSigner::BuiltIn { .. }, Some(next))
                if !matches!(next.signer, CaSigner::BuiltIn { .. }) =>
            {
                after.next = None;
            }
            (Step::Begin, CaSigner::BuiltIn { .. }, _) if ca.next.is_some() || ca.retiring.is_some() => {
                return Ok(None);
            }
            (Step::Begin, signer, _) if signer.roots().is_empty() => {
                after.signer = self.built_in(self.root(now)?, now)?;
            }
            (Step::Begin, ..) => {
                after.next = Some(Next {
                    signer: CaSigner::BuiltIn { root: self.root(now)?, intermediate: None },
                    switch_at: None,
                });
            }
            (Step::Schedule, _, Some(next)) => next.switch_at = Some(self.switch_time(ca, now)),
            (Step::Switch, _, Some(Next { signer, .. })) => {
                let signer = match signer.clone() {
                    // After a very long outage, the root that was waiting has expired as well.
                    CaSigner::BuiltIn { root, .. } if root.cert.not_after <= now => {
                        self.built_in(self.root(now)?, now)?
                    }
                    CaSigner::BuiltIn { root, .. } => self.built_in(root, now)?,
                    other => other,
                };
                after = self.switch(after, signer, now);
            }
            (Step::Retire, ..) if ca.retiring.is_some() => {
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
        } else if is_trusted(ca, &signer) {
            self.switch(ca.clone(), signer, now)
        } else {
            let same_roots = ca
                .next
                .as_ref()
                .filter(|next| signer.roots().iter().all(|root| next.signer.roots().contains(root)));
            Ca {
                next: Some(Next { switch_at: same_roots.and_then(|next| next.switch_at), signer }),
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
        // No leaf outlives its root, and the next built-in rotation can't begin until this one ends.
        let ends = dropped.iter().map(|root| root.not_after.min(now + self.overlap));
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

    fn root(&self, now: Timestamp) -> Result<CaKeyPair, pki::Error> {
        CaKeyPair::new_ca(&format!("{} Root", self.title()), None, self.root_lifetime, now)
    }

    fn built_in(&self, root: CaKeyPair, now: Timestamp) -> Result<CaSigner, pki::Error> {
        let title = format!("{} Intermediate", self.title());
        Ok(CaSigner::BuiltIn {
            intermediate: Some(CaKeyPair::new_ca(&title, Some(&root), self.intermediate_lifetime, now)?),
            root,
        })
    }
}

/// An expired built-in root is generated again at the switch. Any other pending signer must be renewed by its source.
pub fn has_expired(next: &Next, now: Timestamp) -> bool {
    matches!(next.signer, CaSigner::Key(_)) && next.signer.limit().is_some_and(|cert| cert.not_after <= now)
}

/// When the current stage ends, if it is only waiting for that time.
pub fn end_of_wait(ca: &Ca) -> Option<Timestamp> {
    ca.next.as_ref().map_or_else(|| ca.retiring.as_ref().map(|old| old.retire_at), |next| next.switch_at)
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
pub fn describe(ca: &Ca) -> String {
    let from = |next: &Next| match (&ca.signer, &next.signer) {
        (CaSigner::BuiltIn { .. }, CaSigner::BuiltIn { .. }) => String::new(),
        (_, signer) => format!(", for {signer}"),
    };
    match (&ca.next, &ca.retiring) {
        (None, None) => "no rotation is under way".into(),
        (Some(next @ Next { switch_at: None, .. }), _) => {
            format!("a new root is being published{}", from(next))
        }
        (Some(next @ Next { switch_at: Some(at), .. }), _) => {
            format!("a new root is published{}, and signs from {at:.0}", from(next))
        }
        (None, Some(old)) => format!("the new root signs, and the old one retires at {:.0}", old.retire_at),
    }
}

#[cfg(test)]
mod tests;
