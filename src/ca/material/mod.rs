//! Makes a signer of a key and a set of certificates, whether they are supplied, imported or from Vault.

use jiff::Timestamp;

use super::{HeldKey, SignerSource};
use crate::{
    pki::{
        BadCa, Cert, Flaw, Name, PkiError, PrivateKey, SigningCa,
        path::{self, InUse, Path},
    },
    text::{quote, summarize},
};

/// With more roots than this beside its own, `ca.crt` is taken for a bundle that the right root merely happens to be in.
const MAX_OTHER_ROOTS: usize = 10;
const MAX_WARNINGS: usize = 10;

#[derive(Clone)]
pub struct Material {
    pub source: SignerSource,
    pub key: PrivateKey,
    pub certs: Vec<Cert>,
    /// The certificates in `ca.crt`. They count for the path as the others do, and any further roots are trusted too.
    pub listed: Vec<Cert>,
    /// What was wrong with the files.
    pub warnings: Vec<String>,
}

impl Material {
    pub fn new(source: SignerSource, key: PrivateKey, certs: Vec<Cert>) -> Self {
        Self { source, key, certs, listed: Vec::new(), warnings: Vec::new() }
    }

    /// Takes the best path that can sign for pods now. `authority` is the name by which they reach the operator.
    pub fn assemble(&self, in_use: &InUse, authority: &Name, now: Timestamp) -> Result<HeldKey, PkiError> {
        let mut first_refusal = None;
        for path in path::paths(&self.key, &self.certs, &self.listed, in_use, now) {
            match self.try_path(path, in_use, authority, now) {
                Ok(held) => return Ok(held),
                Err(refusal) => first_refusal = first_refusal.or(Some(refusal)),
            }
        }
        // What is missing may be in the part of a file that was left out.
        let refusal = first_refusal.unwrap_or(BadCa::WrongKey.into());
        Err(self.warnings.iter().take(1).fold(refusal, PkiError::within))
    }

    fn try_path(
        &self,
        path: Path,
        in_use: &InUse,
        authority: &Name,
        now: Timestamp,
    ) -> Result<HeldKey, PkiError> {
        if let Some(refusal) = path.refusal {
            return Err(BadCa::Flawed(refusal).into());
        }
        let (root, below) = path.certs.split_last().ok_or(BadCa::Empty)?;
        let chain = if below.is_empty() { &path.certs } else { below }.to_vec();
        SigningCa::new(self.key.clone(), chain.clone(), vec![root.clone()])?.self_test(authority, now)?;

        let mut warnings = self.warnings.clone();
        warnings.extend(path.warnings.iter().map(ToString::to_string));
        let others = self.other_roots(root, below, in_use, &mut warnings);
        warnings.truncate(MAX_WARNINGS);
        let roots = [root.clone()].into_iter().chain(others).collect();
        Ok(HeldKey { source: self.source.clone(), key: self.key.clone(), chain, roots, warnings })
    }

    fn other_roots(
        &self,
        root: &Cert,
        below: &[Cert],
        in_use: &InUse,
        warnings: &mut Vec<String>,
    ) -> Vec<Cert> {
        let adds_nothing = |cert: &Cert| {
            if cert.is_self_signed() {
                cert.is_twin_of(root) && cert.not_after <= root.not_after
            } else {
                below.iter().chain([root]).any(|it| it.is_twin_of(cert))
                    || !in_use.roots.contains(cert) && self.listed.iter().any(|it| cert.is_signed_by(it))
            }
        };
        let mut others = Cert::sorted(self.listed.iter().filter(|cert| !adds_nothing(cert)));
        if others.len() > MAX_OTHER_ROOTS {
            let count = others.len();
            others.retain(|cert| in_use.roots.contains(cert));
            let fate = match others.len() {
                0 => "none of which is published".into(),
                kept => {
                    format!("and pods go on trusting {kept} of them, so that each can vouch for any peer")
                }
            };
            warnings.push(format!(
                "ca.crt has {count} certificates beside the CA's own root, {fate}; keep only that root there, and use `trust.additionalRoots` or the format `public-roots` for others"
            ));
            return others;
        }
        others.retain(|cert| {
            let flaw = match cert.defect() {
                Some(defect) => defect.into(),
                None if !cert.may_be_ca() => Flaw::NotACa,
                None if !cert.is_self_signed() => Flaw::NotARoot,
                None => return true,
            };
            let is_kept = in_use.roots.contains(cert);
            let fate = if is_kept { "stays published because pods trust it already" } else { "is left out" };
            warnings.push(format!("a root in ca.crt {fate}: {}", flaw.of(cert)));
            is_kept
        });
        if let Some(top) = below.last()
            && others.iter().any(|copy| copy.is_twin_of(root) && !top.identifies(copy))
        {
            let why = Flaw::OtherCopy(root.name()).of(top);
            warnings.push(format!("the copy of the root that lasts longer can't be used: {why}"));
        }
        let public = if others.is_empty() { Vec::new() } else { Cert::public_roots() };
        let public: Vec<_> = others
            .iter()
            .filter(|it| public.contains(it))
            .map(|it| format!("`{}`", quote(&it.name())))
            .collect();
        if !public.is_empty() {
            warnings.push(format!(
                "ca.crt has the public roots {}, so pods accept any customer of those CAs as a peer; use the format `public-roots` instead",
                summarize(&public, ", ")
            ));
        }
        others
    }
}

#[cfg(test)]
mod tests;
