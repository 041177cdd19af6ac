//! Annotations on the CA's Secret, through which the operator and the CLI exchange messages.

use std::collections::BTreeMap;

use kube::{
    api::{Patch, PatchParams, PostParams},
    core::ObjectMeta,
};
use serde_json::{Value, json};

use super::ca_store::{CaStore, Result};
use crate::pki::{Ca, Cert};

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
pub struct Notes(BTreeMap<String, String>);

impl Note {
    pub fn key(self) -> &'static str {
        match self {
            Self::Problem => "gatehouse.dev/problem",
            Self::Request => "gatehouse.dev/request",
            Self::Import => "gatehouse.dev/import",
            Self::ImportRefused => "gatehouse.dev/import-refused",
            Self::Stalled => "gatehouse.dev/stalled",
            Self::WaitsFor => "gatehouse.dev/waits-for",
            Self::InDoubt => "gatehouse.dev/in-doubt",
            Self::SetAside => "gatehouse.dev/set-aside",
        }
    }
}

impl Notes {
    pub fn of(secret: &ObjectMeta) -> Self {
        Self(secret.annotations.clone().unwrap_or_default())
    }

    pub fn get(&self, note: Note) -> Option<&str> {
        self.0.get(note.key()).map(String::as_str)
    }

    pub fn set(&mut self, note: Note, text: Option<&str>) {
        match text {
            Some(text) => self.0.insert(note.key().into(), text.into()),
            None => self.0.remove(note.key()),
        };
    }

    /// Whether the note is the fingerprint of the root that signs, as we or `openssl x509 -fingerprint` print it.
    pub fn names_root_of(&self, note: Note, ca: &Ca) -> bool {
        let named = self.get(note).map(|text| text.trim().replace(':', "").to_ascii_lowercase());
        named.is_some() && named == ca.signer.roots().first().map(Cert::fingerprint)
    }

    pub(super) fn put_in(self, secret: &mut ObjectMeta) {
        secret.annotations = Some(self.0).filter(|all| !all.is_empty());
    }
}

impl CaStore {
    /// What [`Note::InDoubt`] means, and the command that answers it.
    pub fn explain_doubt(&self, fingerprint: &str) -> String {
        format!(
            "the operator can't tell whether pods still trust the CA in {self}, so that CA signs until the configured \
             issuer takes over in the usual way. If pods trust only the configured issuer, run \
             `kubectl -n {} annotate --overwrite secret {} {}={fingerprint}`",
            self.api.namespace().unwrap_or_default(),
            self.name,
            Note::SetAside.key(),
        )
    }

    /// Reads the Secret's notes, and none of its keys.
    pub async fn notes(&self) -> Result<Notes> {
        Ok(Notes::of(&self.api.get_metadata(&self.name).await?.metadata))
    }

    /// Sets or removes notes, without reading any key.
    pub async fn write_notes(&self, notes: &[(Note, Option<&str>)]) -> Result<()> {
        let annotations: Value = notes.iter().map(|(note, text)| (note.key(), *text)).collect();
        let patch = Patch::Merge(json!({"metadata": {"annotations": annotations}}));
        self.api.patch_metadata(&self.name, &PatchParams::default(), &patch).await?;
        Ok(())
    }

    /// Like [`Self::write_notes`], for the operator, which may update the Secret but not patch it.
    pub async fn replace_notes(&self, notes: &[(Note, Option<&str>)]) -> Result<()> {
        let before = self.api.get(&self.name).await?;
        let mut secret = before.clone();
        let mut all = Notes::of(&before.metadata);
        for (note, text) in notes {
            all.set(*note, *text);
        }
        all.put_in(&mut secret.metadata);
        if secret != before {
            self.api.replace(&self.name, &PostParams::default(), &secret).await?;
        }
        Ok(())
    }
}
