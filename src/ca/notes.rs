//! Annotations on the CA's Secret, through which the operator and the CLI exchange messages.

use std::collections::BTreeMap;

use jiff::Timestamp;

use super::Ca;
use crate::pki::Cert;

#[derive(Clone, Copy)]
pub enum Note {
    /// Why the configured source gives no signer.
    Problem,
    /// The CSR for an intermediate.
    Request,
    /// Its signed chain, until the operator has looked at it.
    Import,
    /// Why that chain was not taken.
    ImportRefused,
    /// The fingerprint of the imported intermediate that signs, or is about to.
    Imported,
    /// When the new root was in every bundle, or after the switch, when it began to sign.
    StageSince,
    /// When every app will have loaded the new root.
    TrustedBy,
    /// A root began to sign before that time, so some apps may lack it until then.
    CutShort,
    /// Why a step of a rotation that is due has failed.
    Stalled,
    /// The Service's Secret whose certificate has lengthened the current wait.
    WaitsFor,
    /// The fingerprint of a stored root that pods may no longer trust.
    InDoubt,
    /// The admin's answer to that, with the same fingerprint.
    SetAside,
}

#[derive(Clone, Default, PartialEq)]
pub struct Notes(pub BTreeMap<String, String>);

impl Note {
    pub fn key(self) -> &'static str {
        match self {
            Self::Problem => "gatehouse.dev/problem",
            Self::Request => "gatehouse.dev/request",
            Self::Import => "gatehouse.dev/import",
            Self::ImportRefused => "gatehouse.dev/import-refused",
            Self::Imported => "gatehouse.dev/imported",
            Self::StageSince => "gatehouse.dev/stage-since",
            Self::TrustedBy => "gatehouse.dev/trusted-by",
            Self::CutShort => "gatehouse.dev/cut-short",
            Self::Stalled => "gatehouse.dev/stalled",
            Self::WaitsFor => "gatehouse.dev/waits-for",
            Self::InDoubt => "gatehouse.dev/in-doubt",
            Self::SetAside => "gatehouse.dev/set-aside",
        }
    }
}

impl Notes {
    pub fn get(&self, note: Note) -> Option<&str> {
        self.0.get(note.key()).map(String::as_str)
    }

    pub fn set(&mut self, note: Note, text: Option<&str>) {
        match text {
            Some(text) => self.0.insert(note.key().into(), text.into()),
            None => self.0.remove(note.key()),
        };
    }

    pub fn time(&self, note: Note) -> Option<Timestamp> {
        self.get(note)?.parse().ok()
    }

    pub fn set_time(&mut self, note: Note, time: Option<Timestamp>) {
        self.set(note, time.map(|time| time.to_string()).as_deref());
    }

    /// Whether the note is the fingerprint of the root that signs, as we or `openssl x509 -fingerprint` print it.
    pub fn names_root_of(&self, note: Note, ca: &Ca) -> bool {
        let named = self.get(note).map(|text| text.trim().replace(':', "").to_ascii_lowercase());
        named.is_some() && named == ca.signer.roots().first().map(Cert::fingerprint)
    }
}
