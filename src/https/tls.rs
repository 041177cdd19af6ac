//! A listener's certificate and client CA, both of which can change while it runs.

use std::sync::Arc;

use parking_lot::RwLock;
use rustls::{
    DistinguishedName, Error, OtherError, ServerConfig,
    client::{WebPkiServerVerifier, danger::ServerCertVerifier},
    pki_types::{CertificateDer, ServerName, UnixTime},
    server::{
        ClientHello, NoServerSessionStorage, ResolvesServerCert, WebPkiClientVerifier,
        danger::{ClientCertVerified, ClientCertVerifier},
    },
    sign::CertifiedKey,
};

use super::{PROVIDER, root_store, verify_handshake_signatures};
use crate::pki::{Cert, Name, PrivateKey};

/// A listener's TLS state. Until it has a certificate, every handshake fails. Until it trusts a CA, it asks for no
/// client certificate.
#[derive(Debug, Default)]
pub struct ServerTls {
    identity: RwLock<Option<Arc<CertifiedKey>>>,
    clients: RwLock<Clients>,
}

#[derive(Clone, Debug, Default)]
struct Clients {
    under_roots: Option<Arc<dyn ClientCertVerifier>>,
    of_issuers: Option<Arc<dyn ClientCertVerifier>>,
}

impl ServerTls {
    pub fn present(&self, chain: &[Cert], key: &PrivateKey) -> Result<(), Error> {
        let identity = CertifiedKey::from_der(
            chain.iter().map(|cert| cert.der().clone()).collect(),
            key.der().clone_key(),
            &PROVIDER,
        )?;
        *self.identity.write() = Some(Arc::new(identity));
        Ok(())
    }

    pub fn has_certificate(&self) -> bool {
        self.identity.read().is_some()
    }

    /// Accepts any chain to one of `roots`, and any leaf that one of `issuers` has signed itself.
    pub fn trust_clients_of(&self, roots: &[Cert], issuers: &[Cert]) -> Result<(), Error> {
        let verifier = |anchors: &[Cert]| {
            let build =
                || WebPkiClientVerifier::builder_with_provider(root_store(anchors), PROVIDER.clone()).build();
            (!anchors.is_empty())
                .then(build)
                .transpose()
                .map_err(|error| Error::Other(OtherError(Arc::new(error))))
        };
        *self.clients.write() = Clients { under_roots: verifier(roots)?, of_issuers: verifier(issuers)? };
        Ok(())
    }

    pub(super) fn config(self: &Arc<Self>) -> Result<ServerConfig, Error> {
        let mut config = ServerConfig::builder_with_provider(PROVIDER.clone())
            .with_safe_default_protocol_versions()?
            .with_client_cert_verifier(self.clone())
            .with_cert_resolver(self.clone());
        // A resumed session would vouch for a client certificate without checking it again.
        config.session_storage = Arc::new(NoServerSessionStorage {});
        config.send_tls13_tickets = 0;
        config.alpn_protocols = vec![b"http/1.1".to_vec()];
        Ok(config)
    }

    fn clients(&self) -> Clients {
        self.clients.read().clone()
    }
}

/// Checks a serving certificate the way that its clients will.
pub fn verify_server(chain: &[Cert], roots: &[Cert], name: &Name) -> Result<(), Error> {
    let chain: Vec<_> = chain.iter().map(|cert| cert.der().clone()).collect();
    let (leaf, intermediates) = chain.split_first().ok_or(Error::NoCertificatesPresented)?;
    let name = ServerName::try_from(name.to_string()).map_err(|_| Error::UnsupportedNameType)?;
    let verifier = WebPkiServerVerifier::builder_with_provider(root_store(roots), PROVIDER.clone()).build();
    verifier.map_err(|error| Error::Other(OtherError(Arc::new(error))))?.verify_server_cert(
        leaf,
        intermediates,
        &name,
        &[],
        UnixTime::now(),
    )?;
    Ok(())
}

impl ResolvesServerCert for ServerTls {
    fn resolve(&self, _: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        self.identity.read().clone()
    }
}

impl ClientCertVerifier for ServerTls {
    fn offer_client_auth(&self) -> bool {
        let Clients { under_roots, of_issuers } = self.clients();
        under_roots.or(of_issuers).is_some()
    }

    /// Each route decides whether it needs a certificate.
    fn client_auth_mandatory(&self) -> bool {
        false
    }

    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        &[]
    }

    fn verify_client_cert(
        &self,
        leaf: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        now: UnixTime,
    ) -> Result<ClientCertVerified, Error> {
        let Clients { under_roots, of_issuers } = self.clients();
        let intermediates = intermediates.get(..crate::pki::MAX_INTERMEDIATES).unwrap_or(intermediates);
        let direct = of_issuers
            .ok_or(Error::NoCertificatesPresented)
            .and_then(|it| it.verify_client_cert(leaf, &[], now));
        match under_roots {
            Some(verifier) if direct.is_err() => verifier.verify_client_cert(leaf, intermediates, now),
            _ => direct,
        }
    }

    verify_handshake_signatures!();
}
