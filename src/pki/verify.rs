//! Checks a chain the way that a TLS peer will.

use std::time::Duration;

use jiff::Timestamp;
use rustls::pki_types::UnixTime;
use webpki::{EndEntityCert, KeyUsage};

use super::{Cert, NameConstraints, Usage};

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
            Err(webpki::Error::UnknownIssuer) => {}
            Err(error) => failure = error,
        }
    }
    Err(failure)
}

fn is_within_constraints(chain: &[Cert], root: &Cert) -> bool {
    let Some((leaf, intermediates)) = chain.split_first() else { return false };
    let constraints = NameConstraints::of(intermediates.iter().chain([root]));
    leaf.subject().sans.iter().all(|name| constraints.check(name).is_ok())
}
