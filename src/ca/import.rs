//! The operator's side of `gatehouse ca request` and `ca import`. They exchange only annotations, so the
//! key is made here and stays here.

use jiff::Timestamp;

use super::{Ca, CaSigner, HeldKey, Material, SignerSource, Stored, notes::Note};
use crate::pki::{BadCa, Cert, Csr, KeyType, Name, PkiError, PrivateKey};

const WAITING: &str = "`ca.imported` is set, and nothing is imported yet; run `gatehouse ca request`, have it signed, and run `gatehouse ca import`";

/// Answers the import that is waiting, if there is one, and returns its signer unless it is refused.
pub fn accept(Stored { ca, notes, .. }: &mut Stored, authority: &Name, now: Timestamp) -> Option<CaSigner> {
    let verdict = signer_for(notes.get(Note::Import)?, ca, authority, now);
    notes.set(Note::Import, None);
    notes.set(Note::ImportRefused, verdict.as_ref().err().map(ToString::to_string).as_deref());
    verdict.ok().map(CaSigner::Key)
}

/// Keeps a CSR ready. Its key stays until its intermediate is in use, so that canceling a change of issuer loses no key.
pub fn request(Stored { ca, notes, .. }: &mut Stored) -> Result<(), PkiError> {
    let unused = ca.request_key.take().filter(|key| imported(&ca.signer).is_none_or(|held| held.key != *key));
    let key = ca.request_key.insert(unused.map_or_else(|| PrivateKey::generate(KeyType::EcP256), Ok)?);
    if !notes
        .get(Note::Request)
        .is_some_and(|pem| Csr::from_pem(pem.as_bytes()).is_ok_and(|csr| csr.is_for(key)))
    {
        notes.set(Note::Request, Some(&Csr::for_intermediate(key)?.to_pem()));
    }
    let newest = imported(ca.newest()).and_then(|held| held.chain.first());
    notes.set(Note::Imported, newest.map(Cert::fingerprint).as_deref());
    notes.set(Note::Problem, newest.is_none().then_some(WAITING));
    Ok(())
}

fn imported(signer: &CaSigner) -> Option<&HeldKey> {
    signer.held().filter(|held| held.source == SignerSource::Imported)
}

/// Certificates that are in use already may be left out, and the same file may be imported twice.
fn signer_for(pem: &str, ca: &Ca, authority: &Name, now: Timestamp) -> Result<HeldKey, PkiError> {
    let certs = Cert::all_from_pem(pem.as_bytes())?;
    let held = [ca.newest(), &ca.signer].map(imported);
    let mut keys = ca.request_key.iter().chain(held.iter().flatten().map(|held| &held.key));
    let key = keys.find(|key| certs.iter().any(|cert| cert.certifies(*key))).ok_or(BadCa::NotRequested)?;
    let (mut material, in_use) = (Material::new(SignerSource::Imported, key.clone(), certs), ca.in_use());
    material.assemble(&in_use, authority, now).or_else(|_| {
        let known = in_use.intermediates.iter().chain(&in_use.roots);
        material.certs.extend(known.filter(|cert| !cert.certifies(key)).cloned());
        material.assemble(&in_use, authority, now)
    })
}
