//! All that a CA's Secret holds.

use std::collections::BTreeMap;

use jiff::Timestamp;

use super::{
    Ca, CaSigner,
    notes::{Note, Notes},
};
use crate::pki::Error;

const UNUSED_PREFIX: &str = "unused-";

pub type Data = BTreeMap<String, Vec<u8>>;

#[derive(Clone, PartialEq)]
pub struct Stored {
    pub ca: Ca,
    pub notes: Notes,
    /// The entries of CAs that were set aside. They are kept, and never read.
    pub unused: Data,
}

impl Stored {
    pub fn new(ca: Ca) -> Self {
        Self { ca, notes: Notes::default(), unused: Data::new() }
    }

    pub fn decode(mut data: Data, notes: Notes) -> Result<Self, Error> {
        let ca = Ca::decode(|key| data.get(key).map(Vec::as_slice))?;
        data.retain(|key, _| key.starts_with(UNUSED_PREFIX));
        Ok(Self { ca, notes, unused: data })
    }

    pub fn encode(&self) -> Data {
        self.ca
            .encode()
            .into_iter()
            .map(|(key, text)| (key, text.into()))
            .chain(self.unused.clone())
            .collect()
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
