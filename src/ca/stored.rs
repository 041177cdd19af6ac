//! All that a CA's Secret holds.

use std::{collections::BTreeMap, time::Duration};

use jiff::Timestamp;
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use serde_json::json;

use super::{
    Ca, CaSigner, NextSigner, SignerSource,
    deadline::Deadline,
    notes::{Note, Notes},
    state::PROPAGATION,
};
use crate::{
    config::duration,
    pki::{Cert, PkiError},
};

pub const LONGEST_MARGIN: Duration = Duration::from_mins(5);
/// The most by which `issued_until` is raised ahead of need.
const RESERVE: Duration = Duration::from_hours(1);
const WANTED: &str = "wanted.json";
const ISSUED_UNTIL: &str = "issued-until";
const DEADLINE: &str = "deadline.json";
const WITHDRAWN: &str = "withdrawn.json";
const RETIRED: &str = "retired.json";
const MAX_RETIRED: usize = 32;
const UNUSED_PREFIX: &str = "unused-";

pub type Data = BTreeMap<String, Vec<u8>>;

#[derive(Clone, PartialEq)]
pub struct Stored {
    pub ca: Ca,
    /// This is `None` for the serving CA, and after an earlier release has written the Secret.
    pub wanted: Option<Wanted>,
    /// Whatever was issued for longer than `wanted` allows will have expired by then.
    pub issued_until: Option<Timestamp>,
    pub deadline: Option<Deadline>,
    /// The latest first.
    pub withdrawn: Vec<Withdrawn>,
    /// The fingerprints of roots that are no longer trusted, the latest first. A built-in one is known by its name.
    pub retired: Vec<String>,
    pub notes: Notes,
    /// The entries of CAs that were set aside. They are kept, and never read.
    pub unused: Data,
}

/// An intermediate that is replaced ahead of its time.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Withdrawn {
    pub cert: Cert,
    /// A revoked intermediate signs nothing more, even if there is no other.
    #[serde(rename = "revoked")]
    pub is_revoked: bool,
    pub replaced_at: Option<Timestamp>,
    #[serde(rename = "left")]
    pub is_left: bool,
}

/// What the config of the current rollout asks for.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Wanted {
    pub source: SignerSource,
    /// A certificate of up to this lifetime can be issued without a write to the Secret.
    #[serde(rename = "maxCertLifetime", with = "duration")]
    pub longest: Duration,
}

fn parse<T: DeserializeOwned>(data: &Data, key: &str) -> Option<T> {
    serde_json::from_slice(data.get(key)?).ok()
}

fn has_built_in_name(root: &Cert) -> bool {
    root.name().starts_with("Gatehouse ")
}

impl Stored {
    pub fn new(ca: Ca) -> Self {
        let (wanted, issued_until, deadline, withdrawn, retired, notes, unused) = Default::default();
        Self { ca, wanted, issued_until, deadline, withdrawn, retired, notes, unused }
    }

    /// An optional entry that can't be read counts as absent, since a later release may have written it.
    pub fn decode(mut data: Data, notes: Notes) -> Result<Self, PkiError> {
        let ca = Ca::decode(|key| data.get(key).map(Vec::as_slice))?;
        let (wanted, deadline) = (parse(&data, WANTED), parse(&data, DEADLINE));
        let withdrawn = parse(&data, WITHDRAWN).unwrap_or_default();
        let retired = parse(&data, RETIRED).unwrap_or_default();
        let issued_until =
            data.get(ISSUED_UNTIL).and_then(|time| str::from_utf8(time).ok()?.trim().parse().ok());
        data.retain(|key, _| key.starts_with(UNUSED_PREFIX));
        Ok(Self { ca, wanted, issued_until, deadline, withdrawn, retired, notes, unused: data })
    }

    pub fn encode(&self) -> Data {
        let mut entries = self.ca.encode();
        entries.extend(self.wanted.as_ref().map(|wanted| (WANTED.into(), json!(wanted).to_string())));
        entries.extend(self.issued_until.map(|time| (ISSUED_UNTIL.into(), time.to_string())));
        entries.extend(self.deadline.map(|deadline| (DEADLINE.into(), json!(deadline).to_string())));
        if !self.withdrawn.is_empty() {
            entries.insert(WITHDRAWN.into(), json!(self.withdrawn).to_string());
        }
        if !self.retired.is_empty() {
            entries.insert(RETIRED.into(), json!(self.retired).to_string());
        }
        entries.into_iter().map(|(key, text)| (key, text.into())).chain(self.unused.clone()).collect()
    }

    /// Records the config of the current rollout.
    pub fn want(&mut self, wanted: &Wanted, now: Timestamp) {
        let Some(Wanted { longest: before, .. }) = self.wanted.replace(wanted.clone()) else { return };
        if before > wanted.longest {
            self.issued_until = self.issued_until.max(Some(now + before));
        } else if before < wanted.longest
            && let Some(next) = &mut self.ca.next
        {
            // A pod that does not have the new root yet can now get a certificate that outlasts the wait.
            next.switch_at.take_if(|at| *at < now + wanted.longest + PROPAGATION);
        }
    }

    /// Remembers each root that was retiring `before` and is now gone.
    pub fn note_retired(&mut self, before: &Ca) {
        let trusted = self.ca.roots();
        let gone = before.retiring.iter().flat_map(|old| &old.roots).filter(|root| !trusted.contains(root));
        self.retired.splice(..0, gone.filter(|root| !has_built_in_name(root)).map(Cert::fingerprint));
        self.retired.truncate(MAX_RETIRED);
    }

    pub fn has_retired(&self, root: &Cert) -> bool {
        has_built_in_name(root) && !self.ca.roots().contains(root)
            || self.retired.contains(&root.fingerprint())
    }

    /// Calls off a change to a source that is no longer wanted, and returns whether there was one.
    pub fn cancel_unwanted(&mut self) -> bool {
        let is_unwanted = |next: &mut NextSigner| {
            self.wanted.as_ref().is_some_and(|it| next.signer.source().as_ref() != Some(&it.source))
        };
        self.ca.next.take_if(is_unwanted).is_some()
    }

    /// Whether the Secret accounts for a certificate that is issued now and expires at `end`.
    pub fn covers(&self, end: Timestamp, now: Timestamp) -> bool {
        Some(end) <= self.issued_until
            || self.wanted.as_ref().is_some_and(|wanted| end <= now + wanted.longest)
    }

    /// Accounts for such a certificate from a replica that has `seen` this or an earlier CA. It adds a reserve, so that
    /// the next ones need no write.
    pub fn cover(&mut self, seen: &Ca, end: Timestamp, now: Timestamp) {
        if !self.covers(end, now) {
            self.issued_until = Some(end + (end.duration_since(now) / 10).unsigned_abs().min(RESERVE));
        }
        // A wait may have begun that the replica has not heard of, and that has to outlast this certificate too.
        let (known, Ca { next, retiring, .. }) = (seen.roots(), &mut self.ca);
        if let Some(next) =
            next.as_mut().filter(|next| next.signer.roots().iter().any(|root| !known.contains(root)))
        {
            next.switch_at.take_if(|at| *at < end);
        }
        if let Some(old) =
            retiring.as_mut().filter(|old| known.first().is_some_and(|root| old.roots.contains(root)))
        {
            old.retire_at = old.retire_at.max(end);
        }
    }

    /// Whether no certificate that was issued lasts much longer than one that expires at `end`.
    pub fn is_last_to_expire(&self, end: Timestamp) -> bool {
        Some(end + RESERVE + PROPAGATION) >= self.issued_until
    }

    /// The end of the current wait, if a long-lived certificate has put that off.
    pub fn long_wait(&self, now: Timestamp) -> Option<Timestamp> {
        let is_long =
            |end: &Timestamp| self.wanted.as_ref().is_some_and(|it| *end > now + it.longest + LONGEST_MARGIN);
        self.ca
            .end_of_wait()
            .filter(|_| self.deadline.is_none())
            .filter(|end| is_long(end) || self.notes.get(Note::WaitsFor).is_some())
    }

    /// Lets `signer` take over at once from a CA that nobody trusts any more. The old entries stay under other names,
    /// so that no key is destroyed.
    pub fn set_aside(&mut self, signer: CaSigner, now: Timestamp) {
        let time = if self.unused.is_empty() { String::new() } else { format!("{}-", now.as_second()) };
        let old = std::mem::replace(&mut self.ca, Ca::new(signer)).encode();
        self.unused
            .extend(old.into_iter().map(|(key, text)| (format!("{UNUSED_PREFIX}{time}{key}"), text.into())));
        for note in [Note::InDoubt, Note::SetAside, Note::WaitsFor] {
            self.notes.set(note, None);
        }
    }
}
