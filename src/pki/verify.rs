//! Checks a chain the way that a TLS peer will.

use std::time::Duration;

use jiff::Timestamp;
use rustls::pki_types::UnixTime;
use webpki::{EndEntityCert, KeyUsage};

use super::{Cert, Flaw, NameConstraints, Usage, flaw::flaws};

/// webpki builds no longer path than this. With more intermediates, a crafted chain could keep it busy for a second.
pub const MAX_INTERMEDIATES: usize = 6;

/// Returns the root that `chain` leads to. The leaf must come first.
pub fn verify_chain<'a>(
    chain: &[Cert],
    roots: &'a [Cert],
    usage: Usage,
    now: Timestamp,
) -> Result<&'a Cert, webpki::Error> {
    let (leaf, intermediates) = chain.split_first().ok_or(webpki::Error::BadDer)?;
    let leaf = EndEntityCert::try_from(leaf.der())?;
    let intermediates: Vec<_> =
        intermediates.iter().take(MAX_INTERMEDIATES).map(|cert| cert.der().clone()).collect();
    let algorithms = rustls::crypto::aws_lc_rs::default_provider().signature_verification_algorithms.all;
    let time = UnixTime::since_unix_epoch(Duration::from_secs(now.as_second().try_into().unwrap_or(0)));
    let usages = match usage {
        Usage::Server => &[KeyUsage::server_auth()][..],
        Usage::Client => &[KeyUsage::client_auth()],
        Usage::Both => &[KeyUsage::server_auth(), KeyUsage::client_auth()],
    };

    let mut failure = webpki::Error::UnknownIssuer;
    for root in roots {
        let Ok(anchor) = webpki::anchor_from_trusted_cert(root.der()) else { continue };
        let anchors = [anchor];
        let verify = |usage| {
            leaf.verify_for_usage(algorithms, &anchors, &intermediates, time, usage, None, None).map(drop)
        };
        match usages.iter().copied().try_for_each(verify) {
            Ok(()) => return Ok(root),
            // webpki rejects every URI SAN if there is a URI constraint. It checks constraints last, so all
            // else has passed.
            Err(webpki::Error::NameConstraintViolation) if is_within_constraints(chain, root) => {
                return Ok(root);
            }
            // webpki knows no critical extension about policies. The issuing CA stands in as its root, which may have any.
            Err(webpki::Error::UnsupportedCriticalExtension) if chain.len() > 1 => {
                if leads_to(chain, root, now) {
                    return verify_chain(&chain[..1], &chain[1..2], usage, now).map(|_| root);
                }
            }
            Err(webpki::Error::UnknownIssuer) => {}
            Err(error) => failure = error,
        }
    }
    Err(failure)
}

/// Checks everything above the leaf, which must be in order.
fn leads_to(chain: &[Cert], root: &Cert, now: Timestamp) -> bool {
    let parents = chain.iter().skip(2).chain([root]);
    let mut links = (0..).zip(chain.iter().skip(1).zip(parents));
    chain.len() <= MAX_INTERMEDIATES + 1
        && links.all(|(depth, (ca, parent))| {
            ca.is_signed_by(parent) && flaws(ca, depth, false, now).iter().all(Flaw::is_minor)
        })
        && is_within_constraints(chain, root)
}

fn is_within_constraints(chain: &[Cert], root: &Cert) -> bool {
    let above = |index: usize| chain.iter().skip(index + 1).chain([root]);
    let has_unchecked = |ca| flaws(ca, 0, true, ca.not_before).contains(&Flaw::DirectoryConstraint);
    !above(0).any(has_unchecked)
        && chain
            .iter()
            .enumerate()
            .all(|(index, cert)| NameConstraints::of(above(index)).permit_names_of(cert))
}
