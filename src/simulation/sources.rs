//! The four sources outside the operator, and the admin who looks after them.

use jiff::Timestamp;

use super::world::{Outside, World};
use crate::{
    ca::{
        self, CaSigner, HeldKey, Offer, SignerSource, StepCaAccess, Stored, notes::Note, rotation::Schedule,
    },
    pki::{CaKeyPair, Cert, KeyType, PrivateKey},
};

impl Outside {
    fn certify(&self, key: Option<PrivateKey>, now: Timestamp) -> HeldKey {
        let key = key.unwrap_or_else(|| PrivateKey::generate(KeyType::EcP256).unwrap());
        let CaKeyPair { cert, key } =
            CaKeyPair::certify(key, "Issuing", Some(&self.root), self.intermediate_lifetime, now).unwrap();
        HeldKey {
            source: self.source.clone(),
            key,
            chain: vec![cert],
            roots: vec![self.root.cert.clone()],
            warnings: Vec::new(),
        }
    }

    fn is_current(&self, signer: &CaSigner, stored: &Stored, now: Timestamp) -> bool {
        !stored.is_withdrawn(signer)
            && signer.roots().first() == Some(&self.root.cert)
            && !ca::needs_intermediate(signer, &self.source, now)
    }
}

impl World {
    /// Returns the source, whose root its admin replaces in good time. `None` for the built-in CA.
    pub fn outside(&mut self, source: &SignerSource) -> Option<&mut Outside> {
        if *source == SignerSource::BuiltIn {
            return None;
        }
        if self.sources.iter().all(|it| it.source != *source) {
            // Some sources share their root, as a company's do.
            let shared = self.sources.first().map(|it| it.root.clone()).filter(|_| self.rng.u8(..4) == 0);
            let (root, intermediate_lifetime) =
                (shared.unwrap_or_else(|| self.new_root()), self.intermediate_lifetime());
            let (source, fails_until) = (source.clone(), Timestamp::MIN);
            self.sources.push(Outside { source, root, intermediate_lifetime, fails_until, supplied: None });
        }
        let index = self.sources.iter().position(|it| it.source == *source)?;
        if self.now >= self.sources[index].root.cert.renewal_due() {
            self.sources[index].root = self.new_root();
        }
        self.sources.get_mut(index)
    }

    pub fn new_root(&mut self) -> CaKeyPair {
        let root = CaKeyPair::new_ca("Company", None, self.root_lifetime(), self.now).unwrap();
        self.supplied_roots.push(root.cert.clone());
        root
    }

    pub fn is_down(&self, source: &SignerSource) -> bool {
        self.sources.iter().any(|it| it.source == *source && self.now < it.fails_until)
    }

    /// When the signer's certificates end. `None` if it can't sign now.
    pub fn signs_until(&self, signer: &CaSigner) -> Option<Timestamp> {
        let source = signer.source()?;
        let answers = |it: &Outside| {
            it.source == source && signer.roots().contains(&it.root.cert) && self.now >= it.fails_until
        };
        if matches!(signer, CaSigner::StepCa(_)) && !self.sources.iter().any(answers) {
            return None;
        }
        let end =
            signer.issuing_cert().into_iter().chain(signer.roots().first()).map(|cert| cert.not_after).min();
        end.filter(|end| *end > self.now)
    }

    /// What a replica finds in the user's Secret, or in step-ca's files.
    pub fn read_signer(&mut self, source: &SignerSource) -> Result<Option<CaSigner>, ()> {
        let (now, is_down, stored) = (self.now, self.is_down(source), self.stored.clone());
        let Some(outside) = self.outside(source) else { return Ok(None) };
        Ok(match source {
            SignerSource::Supplied(_) if is_down => return Err(()),
            SignerSource::Supplied(_) => {
                if !outside.supplied.as_ref().is_some_and(|signer| outside.is_current(signer, &stored, now)) {
                    outside.supplied = Some(CaSigner::Key(outside.certify(None, now)));
                }
                outside.supplied.clone()
            }
            SignerSource::StepCa(url) => Some(CaSigner::StepCa(StepCaAccess {
                url: url.clone(),
                roots: vec![outside.root.cert.clone()],
                provisioner_name: None,
                provisioner_kid: None,
                password: String::new(),
                password_path: "password".into(),
            })),
            _ => None,
        })
    }

    pub fn ask(&mut self, own: &Schedule, seen: &Stored, last: Offer) -> Offer {
        let source = &own.wanted.source;
        let (now, failed) = (self.now, Offer::Failed("it is down".into()));
        let is_due =
            |newest: &CaSigner| ca::needs_intermediate(newest, source, now) || seen.is_withdrawn(newest);
        let own_cert =
            seen.ca.signer.issuing_cert().filter(|_| seen.ca.signer.source().as_ref() == Some(source));
        if let Some(cert) =
            own_cert.filter(|it| self.revoked.contains(it) && !seen.is_revoked(it) && !self.is_down(source))
        {
            return Offer::Revoked(cert.clone());
        }
        match (source, self.read_signer(source)) {
            (SignerSource::Vault(_), _) if !ca::in_care_of(own, seen).is_some_and(is_due) => {
                Offer::NothingNew
            }
            (SignerSource::Vault(_), _) if matches!(&last, Offer::Signer(signer) if !is_due(signer)) => last,
            (SignerSource::Vault(_), _) if self.is_down(source) => failed,
            (SignerSource::Vault(_), _) => {
                Offer::Signer(CaSigner::Key(self.outside(source).unwrap().certify(None, now)))
            }
            (SignerSource::StepCa(_), Ok(Some(signer)))
                if signer != seen.ca.signer && self.is_down(source) =>
            {
                failed
            }
            (_, Ok(signer)) => signer.map_or(Offer::NothingNew, Offer::Signer),
            (_, Err(())) => failed,
        }
    }

    /// The admin has the request signed whenever the imported intermediate is missing or getting old.
    pub fn import(&mut self) {
        let (now, stored) = (self.now, self.stored.clone());
        if self.deployed.schedule.wanted.source != SignerSource::Imported
            || self.is_down(&SignerSource::Imported)
        {
            return;
        }
        let outside = self.outside(&SignerSource::Imported).unwrap();
        let is_done =
            stored.notes.get(Note::Import).is_some() || outside.is_current(stored.ca.newest(), &stored, now);
        if let Some(key) = stored.ca.request_key.clone().filter(|_| !is_done) {
            let HeldKey { chain, roots, .. } = outside.certify(Some(key), now);
            self.edit(|stored| stored.notes.set(Note::Import, Some(&Cert::bundle(&[chain, roots].concat()))));
        }
    }
}
