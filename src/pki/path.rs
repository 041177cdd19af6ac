//! Finds the paths from a CA's key to a root, in certificates of any order.
//!
//! webpki's builder stops at the first path that works, does not look at a root's validity, and can't say why a path
//! fails. This one ranks every path, the broken ones too.

use std::{cmp::Reverse, collections::VecDeque, time::Duration};

use jiff::Timestamp;

use super::{Cert, Flaw, FlawedCert, MAX_INTERMEDIATES, PrivateKey, flaw::flaws};

/// A path that lasts this long cuts no certificate short, so something else may decide for it.
const LONG_ENOUGH: Duration = Duration::from_hours(180 * 24);
/// This is far more than real hierarchies take. CAs that all cross-sign each other have too many paths, and the short
/// ones come first.
const MAX_STEPS: usize = 200;

/// What pods rely on already. A flaw in one of these is a warning, since a refusal would help nobody.
#[derive(Clone, Default)]
pub struct InUse {
    pub roots: Vec<Cert>,
    pub intermediates: Vec<Cert>,
}

#[derive(Debug, PartialEq)]
pub struct Path {
    /// These go from the certificate for the key up to the root, which may be one and the same.
    pub certs: Vec<Cert>,
    pub refusal: Option<FlawedCert>,
    pub warnings: Vec<FlawedCert>,
    is_complete: bool,
}

/// Returns the best path first. `listed` are the certificates that the admin has named as roots.
pub fn paths(key: &PrivateKey, pool: &[Cert], listed: &[Cert], in_use: &InUse, now: Timestamp) -> Vec<Path> {
    let pool = Cert::sorted(pool.iter().chain(listed));
    let mut open: VecDeque<_> =
        pool.iter().filter(|cert| cert.certifies(key)).map(|cert| vec![cert.clone()]).collect();
    let mut found = Vec::new();
    for _ in 0..MAX_STEPS {
        let Some(certs) = open.pop_front() else { break };
        let Some(top) = certs.last() else { continue };
        let is_root = top.is_self_signed();
        let parents: Vec<_> = pool
            .iter()
            .filter(|it| !is_root && certs.len() <= MAX_INTERMEDIATES && top.may_be_signed_by(it))
            .filter(|it| !certs.iter().any(|below| below.is_twin_of(it)))
            .collect();
        open.extend(parents.iter().map(|&parent| [&certs[..], std::slice::from_ref(parent)].concat()));
        if parents.is_empty() || in_use.roots.contains(top) {
            let gap = (!is_root).then(|| missing_issuer(top, &pool));
            found.push(Path::judge(certs, gap, in_use, now));
        }
    }
    found.sort_by_cached_key(|path| path.rank(listed, in_use, now));
    found
}

impl Path {
    fn judge(certs: Vec<Cert>, mut gap: Option<Flaw>, in_use: &InUse, now: Timestamp) -> Self {
        let (is_complete, mut refusal, mut warnings) = (gap.is_none(), None, Vec::new());
        let mut parents = certs.iter().skip(1);
        for (depth, cert) in (0..).zip(&certs) {
            let is_top = certs.last() == Some(cert);
            let is_in_use = in_use.roots.contains(cert) || !is_top && in_use.intermediates.contains(cert);
            let link = match parents.next() {
                Some(parent) => (!cert.identifies(parent)).then(|| Flaw::OtherCopy(parent.name())),
                None => gap.take(),
            };
            for flaw in flaws(cert, depth, is_top, now).into_iter().chain(link) {
                if flaw.is_minor() || is_in_use && !flaw.is_about_time() {
                    warnings.push(flaw.of(cert));
                } else {
                    refusal.get_or_insert(flaw.of(cert));
                }
            }
        }
        Self { certs, refusal, warnings, is_complete }
    }

    /// A lower rank is better. A path through a cross-signed root serves the clients of both roots, so it wins while it
    /// lasts.
    fn rank(&self, listed: &[Cert], in_use: &InUse, now: Timestamp) -> impl Ord + use<> {
        let mut ends: Vec<_> = self.certs.iter().map(|cert| cert.not_after).collect();
        ends.sort();
        let end = ends.first().copied();
        let flaws = self.warnings.iter().filter(|it| !it.flaw.is_minor()).count();
        let served = self
            .certs
            .iter()
            .filter(|cert| listed.iter().any(|it| it.is_twin_of(cert) && it.is_self_signed()));
        let keeps_root =
            self.certs.last().is_some_and(|root| in_use.roots.iter().any(|it| it.is_twin_of(root)));
        (
            (self.refusal.is_some(), !self.is_complete, flaws),
            Reverse((end.min(Some(now + LONG_ENOUGH)), served.count(), keeps_root, end)),
            (self.certs.len(), Reverse(ends), self.warnings.len()),
            self.certs.iter().map(Cert::fingerprint).collect::<Vec<_>>(),
        )
    }
}

fn missing_issuer(top: &Cert, pool: &[Cert]) -> Flaw {
    let name = top.issuer_name();
    let namesakes: Vec<_> = pool.iter().filter(|it| *it != top && it.name() == name).collect();
    match namesakes.iter().find(|it| top.has_signature_of(it)) {
        Some(signer) if !top.names_as_issuer(signer) => Flaw::IssuerEncoding(name),
        None if !namesakes.is_empty() => Flaw::OtherKey(name),
        _ => Flaw::NoIssuer(name),
    }
}
