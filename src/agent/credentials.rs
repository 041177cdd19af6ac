//! What the agent holds, and the one invariant that it keeps: the files are complete, the key matches,
//! the chain verifies under the roots beside it, and the certificate is the one that the pod should have.

use std::net::IpAddr;

use jiff::Timestamp;

use crate::pki::{self, Cert, Name, PrivateKey, Usage};

/// A key, a chain whose leaf certifies it, and the roots to trust.
#[derive(Clone, Debug, PartialEq)]
pub struct Credentials {
    pub key: PrivateKey,
    pub chain: Vec<Cert>,
    pub leaf: Cert,
    pub roots: Vec<Cert>,
    /// The [`Expected::request`] that the certificate was fetched for.
    pub request: Option<String>,
}

/// What the pod asks for now.
#[derive(Clone, Debug, Default)]
pub struct Expected {
    /// A hash of the annotations that decide the certificate, if the kubelet provides them.
    pub request: Option<String>,
    /// The pod's IP addresses. They change with a new sandbox, and the API server learns of that a moment later.
    pub addresses: Vec<IpAddr>,
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum CredentialsDefect {
    #[error("the files are not written yet, or one is missing or damaged")]
    Incomplete,
    #[error("the certificate does not match the private key")]
    WrongKey,
    #[error("the certificate does not verify under the roots: {0}")]
    Untrusted(webpki::Error),
    #[error("the pod's annotations have changed")]
    OtherRequest,
    #[error("the certificate lacks the pod's address {0}")]
    MissingAddress(IpAddr),
}

impl Credentials {
    pub fn new(
        key: PrivateKey,
        chain: Vec<Cert>,
        roots: Vec<Cert>,
        request: Option<String>,
    ) -> Result<Self, CredentialsDefect> {
        let leaf =
            chain.first().filter(|leaf| leaf.certifies(&key)).ok_or(CredentialsDefect::WrongKey)?.clone();
        Ok(Self { key, chain, leaf, roots, request })
    }

    pub fn check(&self, expected: &Expected, now: Timestamp) -> Result<(), CredentialsDefect> {
        use webpki::Error::{
            CertExpired, InvalidSignatureForPublicKey, UnknownIssuer,
            UnsupportedSignatureAlgorithmForPublicKeyContext,
        };

        // Verify at a time within the chain's validity: this node's clock may be off, and renewal deals with expiry.
        let start = self.chain.iter().map(|cert| cert.not_before).max().unwrap_or(now);
        // Other errors are about features that webpki lacks and the app's library may have, such as URI constraints.
        if let Err(
            error @ (UnknownIssuer
            | InvalidSignatureForPublicKey
            | UnsupportedSignatureAlgorithmForPublicKeyContext(_)
            | CertExpired { .. }),
        ) = pki::verify_chain(
            &self.chain,
            &self.roots,
            Usage::Server,
            now.min(self.leaf.not_after).max(start),
        ) {
            return Err(CredentialsDefect::Untrusted(error));
        }
        if self.request.as_ref().zip(expected.request.as_ref()).is_some_and(|(then, now)| then != now) {
            return Err(CredentialsDefect::OtherRequest);
        }
        let missing = expected.addresses.iter().find(|ip| !self.leaf.has_name(&Name::Ip(ip.to_canonical())));
        missing.map_or(Ok(()), |ip| Err(CredentialsDefect::MissingAddress(*ip)))
    }
}
