//! How a client decides whether to accept a server's certificate.

use std::sync::{Arc, OnceLock};

use jiff::Timestamp;
use rustls::{
    CertificateError, RootCertStore,
    client::{
        danger::{ServerCertVerified, ServerCertVerifier},
        verify_server_cert_signed_by_trust_anchor, verify_server_name,
    },
    pki_types::{CertificateDer, ServerName, UnixTime},
    server::ParsedCertificate,
};

use super::{PROVIDER, root_store, verify_handshake_signatures};
use crate::pki::{Cert, MAX_INTERMEDIATES, Usage, verify_chain};

/// Accepts what rustls does, and also the chains that only [`verify_chain`] can read.
#[derive(Debug)]
pub(super) struct UnderRoots {
    roots: Vec<Cert>,
    store: Arc<RootCertStore>,
    /// Whether the server may present one of `roots` itself, as one with a self-signed certificate does.
    may_be_a_root: bool,
}

impl UnderRoots {
    pub fn new(roots: &[Cert], may_be_a_root: bool) -> Arc<Self> {
        Self { roots: roots.to_vec(), store: root_store(roots), may_be_a_root }.into()
    }
}

impl ServerCertVerifier for UnderRoots {
    fn verify_server_cert(
        &self,
        leaf: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        _: &[u8],
        time: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        let (parsed, now) = (ParsedCertificate::try_from(leaf)?, Timestamp::now());
        let algorithms = PROVIDER.signature_verification_algorithms.all;
        if let Err(error) =
            verify_server_cert_signed_by_trust_anchor(&parsed, &self.store, intermediates, time, algorithms)
        {
            let chain = [leaf].into_iter().chain(intermediates.iter().take(MAX_INTERMEDIATES));
            let chain: Vec<_> =
                chain.map_while(|der| Cert::from_der(der.clone().into_owned()).ok()).collect();
            match chain.first() {
                Some(leaf) if self.may_be_a_root && self.roots.contains(leaf) => {
                    if !(leaf.not_before..=leaf.not_after).contains(&now) {
                        return Err(error);
                    }
                    // No other certificate would do, so one that names no host needs no name.
                    if leaf.subject().sans.is_empty() {
                        return Ok(ServerCertVerified::assertion());
                    }
                }
                Some(leaf) if leaf.is_self_signed() && !self.roots.contains(leaf) => {
                    return Err(CertificateError::UnknownIssuer.into());
                }
                _ => match verify_chain(&chain, &self.roots, Usage::Server, now) {
                    Ok(_) => {}
                    Err(webpki::Error::UnknownIssuer) => return Err(CertificateError::UnknownIssuer.into()),
                    Err(_) => return Err(error),
                },
            }
        }
        verify_server_name(&parsed, name).map(|()| ServerCertVerified::assertion())
    }

    verify_handshake_signatures!();
}

/// Accepts any server, and keeps the first certificate that it is shown.
#[derive(Debug, Default)]
pub(super) struct AnyServer(pub OnceLock<CertificateDer<'static>>);

impl ServerCertVerifier for AnyServer {
    fn verify_server_cert(
        &self,
        leaf: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        self.0.get_or_init(|| leaf.clone().into_owned());
        Ok(ServerCertVerified::assertion())
    }

    verify_handshake_signatures!();
}
