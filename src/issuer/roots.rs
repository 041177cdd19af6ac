//! The roots that an issuer has everyone trust.

use crate::{
    ca::Ca,
    pki::{Cert, Usage, verify_chain},
};

pub struct Roots {
    /// The issuer's own, then the additional ones.
    published: Vec<Cert>,
    own: usize,
    built_in: Vec<Cert>,
    issuers: Vec<Cert>,
    fingerprint: String,
}

impl Roots {
    pub(super) fn new(ca: &Ca, additional: &[Cert]) -> Self {
        let mut published = ca.roots();
        let (own, fingerprint) =
            (published.len(), published.first().map(Cert::fingerprint).unwrap_or_default());
        for root in additional {
            if !published.contains(root) {
                published.push(root.clone());
            }
        }
        // Naming a built-in intermediate too saves checking its signature at each renewal.
        let mut issuers = ca.issuers();
        issuers.extend(ca.signer.issuing_cert().filter(|cert| !issuers.contains(cert)).cloned());
        Self { published, own, built_in: ca.built_in_roots(), issuers, fingerprint }
    }

    /// The roots in the trust bundles and in `root.crt`.
    pub fn published(&self) -> &[Cert] {
        &self.published
    }

    /// The roots that sign, are about to, or are retiring. The one that signs comes first.
    pub fn own(&self) -> &[Cert] {
        &self.published[..self.own]
    }

    /// Pods trust these roots, and the authority and the API server never do.
    pub fn additional(&self) -> &[Cert] {
        &self.published[self.own..]
    }

    /// What authenticates a renewal: any chain to one of the built-in roots (the first list), or a leaf
    /// signed directly by one of our issuing certificates (the second). A company's root is not enough, as
    /// others issue under it too. step-ca's certificates never count, as they name no pod.
    pub fn for_renewal(&self) -> (&[Cert], &[Cert]) {
        (&self.built_in, &self.issuers)
    }

    pub fn accept_renewals(&self) -> bool {
        !self.built_in.is_empty() || !self.issuers.is_empty()
    }

    /// The fingerprint of the root that a chain is under. The signer may have changed since it was issued.
    pub fn fingerprint_of(&self, chain: &[Cert]) -> String {
        let verify = |leaf: &Cert| verify_chain(chain, self.own(), Usage::Server, leaf.renewal_due()).ok();
        chain
            .first()
            .filter(|_| self.own > 1)
            .and_then(verify)
            .map_or_else(|| self.fingerprint.clone(), Cert::fingerprint)
    }

    /// The fingerprint of the root that signs.
    pub fn fingerprint(&self) -> &str {
        &self.fingerprint
    }
}
