//! All that a CA's Secret holds.

use std::{collections::BTreeMap, time::Duration};

use jiff::Timestamp;
use serde::{Deserialize, Serialize, Serializer};
use serde_json::json;

use super::{
    Ca, CaSigner, Next, Source,
    notes::{Note, Notes},
};
use crate::{config::duration, pki::Error};

/// The kubelet takes up to a minute and a half to bring a changed ConfigMap to a pod.
pub const PROPAGATION: Duration = Duration::from_mins(2);
pub const LONGEST_MARGIN: Duration = Duration::from_mins(5);
/// The most by which `issued_until` is raised ahead of need.
const RESERVE: Duration = Duration::from_hours(1);
const WANTED: &str = "wanted.json";
const ISSUED_UNTIL: &str = "issued-until";
const UNUSED_PREFIX: &str = "unused-";

pub type Data = BTreeMap<String, Vec<u8>>;

#[derive(Clone, PartialEq)]
pub struct Stored {
    pub ca: Ca,
    /// `None` for the serving CA, and after an earlier release has written the Secret.
    pub wanted: Option<Wanted>,
    /// Whatever was issued for longer than `wanted` allows will have expired by then.
    pub issued_until: Option<Timestamp>,
    pub notes: Notes,
    /// The entries of CAs that were set aside. They are kept, and never read.
    pub unused: Data,
}

/// What the config of the current rollout asks for.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Wanted {
    pub source: Source,
    /// A certificate of up to this lifetime can be issued without a write to the Secret.
    #[serde(
        rename = "maxCertLifetime",
        serialize_with = "as_text",
        deserialize_with = "duration::deserialize"
    )]
    pub longest: Duration,
}

fn as_text<S: Serializer>(lifetime: &Duration, to: S) -> Result<S::Ok, S::Error> {
    to.collect_str(&duration::display(*lifetime))
}

impl Stored {
    pub fn new(ca: Ca) -> Self {
        Self { ca, wanted: None, issued_until: None, notes: Notes::default(), unused: Data::new() }
    }

    /// An optional entry that can't be read counts as absent, since a later release may have written it.
    pub fn decode(mut data: Data, notes: Notes) -> Result<Self, Error> {
        let ca = Ca::decode(|key| data.get(key).map(Vec::as_slice))?;
        let wanted = data.get(WANTED).and_then(|json| serde_json::from_slice(json).ok());
        let issued_until =
            data.get(ISSUED_UNTIL).and_then(|time| str::from_utf8(time).ok()?.trim().parse().ok());
        data.retain(|key, _| key.starts_with(UNUSED_PREFIX));
        Ok(Self { ca, wanted, issued_until, notes, unused: data })
    }

    pub fn encode(&self) -> Data {
        let mut entries = self.ca.encode();
        entries.extend(self.wanted.as_ref().map(|wanted| (WANTED.into(), json!(wanted).to_string())));
        entries.extend(self.issued_until.map(|time| (ISSUED_UNTIL.into(), time.to_string())));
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

    /// Calls off a change to a source that is no longer wanted, and returns whether there was one.
    pub fn cancel_unwanted(&mut self) -> bool {
        let is_unwanted = |next: &mut Next| {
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
        self.ca.end_of_wait().filter(|end| is_long(end) || self.notes.get(Note::WaitsFor).is_some())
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
