//! The operator's side of `gatehouse ca request` and `ca import`. They exchange only annotations, so the
//! key is made here and stays here.

use std::convert::Infallible;

use jiff::Timestamp;
use tracing::warn;

use super::Proposer;
use crate::{
    ca::{
        Ca, CaSigner, HeldKey, KeySource,
        notes::{Note, Notes},
    },
    cluster::api::backoff::Backoff,
    issuer::store,
    pki::{self, BadCa, Cert, Csr, KeyType, Name, PrivateKey, chain},
    rotation::leader::Audience,
};

const WAITING: &str = "`ca.imported` is set, and nothing is imported yet; run `gatehouse ca request`, have it signed, and run `gatehouse ca import`";

impl<A: Audience> Proposer<'_, A> {
    pub(super) async fn serve_imports(&self) -> Infallible {
        let (mut changes, mut backoff) = (self.rotator.notes.clone(), Backoff::default());
        loop {
            if let Err(error) = self.import_step().await {
                warn!("can't process imports: {error}");
                backoff.wait().await;
            } else if changes.changed().await.is_err() {
                return std::future::pending().await;
            }
        }
    }

    async fn import_step(&self) -> store::Result<()> {
        let store = &self.rotator.store;
        let Some(secret) = store.get().await? else { return Ok(()) };
        let (ca, notes) = (store.decode(&secret)?, Notes::of(&secret.metadata));
        if imported(&ca.signer).is_some() && imported(ca.newest()).is_none() {
            // The config is back to `ca.imported`, so cancel the pending change to another source.
            self.propose(Some(&ca.signer)).await;
        }
        let mut answer = Vec::new();
        let refusal = match notes.get(Note::Import).map(|pem| signer_for(pem, &ca, &self.authority)) {
            Some(Ok(held)) => {
                self.propose(Some(&CaSigner::Key(held))).await;
                None
            }
            verdict => verdict.and_then(Result::err).map(|why| why.to_string()),
        };
        if notes.get(Note::Import).is_some() {
            answer.extend([(Note::Import, None), (Note::ImportRefused, refusal.as_deref())]);
        }

        // Keep the CSR's key until its intermediate is in use, so that canceling a change of issuer loses no key.
        let with_new_key = |ca: &Ca| {
            let is_used = ca
                .request_key
                .as_ref()
                .is_none_or(|key| imported(&ca.signer).is_some_and(|held| held.key == *key));
            let key = is_used.then(|| PrivateKey::generate(KeyType::EcP256)).transpose()?;
            Ok(key.map(|key| Ca { request_key: Some(key), ..ca.clone() }))
        };
        store.update(with_new_key).await?;
        let Some(ca) = store.load().await? else { return Ok(()) };
        let shown = notes.get(Note::Request).and_then(|pem| Csr::from_pem(pem.as_bytes()).ok());
        let outdated = ca.request_key.as_ref().filter(|key| shown.is_none_or(|csr| !csr.is_for(key)));
        let request = outdated.map(Csr::for_intermediate).transpose()?.map(|csr| csr.to_pem());
        answer.extend(request.as_deref().map(|pem| (Note::Request, Some(pem))));
        answer.push((Note::Problem, imported(ca.newest()).is_none().then_some(WAITING)));
        store.replace_notes(&answer).await
    }
}

fn imported(signer: &CaSigner) -> Option<&HeldKey> {
    if let CaSigner::Key(held @ HeldKey { source: KeySource::Imported, .. }) = signer {
        Some(held)
    } else {
        None
    }
}

/// Certificates that are in use already may be left out, and the same file may be imported twice.
fn signer_for(pem: &str, ca: &Ca, authority: &Name) -> Result<HeldKey, pki::Error> {
    let mut pool = Cert::all_from_pem(pem.as_bytes())?;
    pool.truncate(chain::MAX_CERTS);
    let held = [ca.newest(), &ca.signer].map(imported);
    let mut keys = ca.request_key.iter().chain(held.iter().flatten().map(|held| &held.key));
    let key = keys.find(|key| pool.iter().any(|cert| cert.certifies(*key))).ok_or(BadCa::NotRequested)?;
    pool.extend(held.iter().flatten().flat_map(|held| held.chain.clone()).chain(ca.roots()));
    let (chain, root) = chain::order(key, &pool)?;
    HeldKey::checked(KeySource::Imported, key.clone(), chain, vec![root], authority, Timestamp::now())
}
