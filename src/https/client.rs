//! A small HTTP client for talking to a CA.

use std::{
    sync::{Arc, OnceLock},
    time::Duration,
};

use actix_web::web::Bytes;
use http::{Request, Response, StatusCode};
use http_body_util::{BodyExt, Full, Limited};
use hyper_rustls::{HttpsConnector, HttpsConnectorBuilder};
use hyper_util::{
    client::legacy::{self, connect::HttpConnector},
    rt::TokioExecutor,
};
use rustls::{
    ClientConfig, ConfigBuilder, WantsVerifier,
    client::{
        WantsClientCert,
        danger::{ServerCertVerified, ServerCertVerifier},
    },
    pki_types::{CertificateDer, ServerName, UnixTime},
};
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt};
use tokio_rustls::TlsConnector;

use super::{PROVIDER, root_store, verify_handshake_signatures};
use crate::{
    pki::{self, Cert, Name, PrivateKey},
    telemetry::with_causes,
};

const DEADLINE: Duration = Duration::from_secs(10);
const MAX_ANSWER: usize = 4 << 20;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The server's certificate does not lead to a root that the client trusts.
    #[error("{}", with_causes(.0))]
    UntrustedServer(#[source] legacy::Error),
    #[error("{}", with_causes(.0.as_ref()))]
    Transport(#[source] Box<dyn std::error::Error + Send + Sync>),
    #[error("no answer within {} s", DEADLINE.as_secs())]
    Timeout,
    #[error(transparent)]
    Tls(#[from] rustls::Error),
    #[error(transparent)]
    Request(#[from] http::Error),
    #[error("{message} (HTTP {})", .status.as_u16())]
    Refused { status: StatusCode, message: String, retry_after: Option<Duration> },
    #[error("the answer is not usable: {0}")]
    Json(#[from] serde_json::Error),
    #[error("the answer is not usable: {0}")]
    Pem(#[from] pki::Error),
    #[error("the answer is not usable: the root does not have the expected fingerprint")]
    WrongFingerprint,
}

impl From<legacy::Error> for Error {
    fn from(error: legacy::Error) -> Self {
        use rustls::CertificateError::{BadSignature, UnknownIssuer};
        match tls_cause(&error) {
            Some(rustls::Error::InvalidCertificate(UnknownIssuer | BadSignature)) => {
                Self::UntrustedServer(error)
            }
            _ => Self::Transport(error.into()),
        }
    }
}

fn tls_cause<'a>(error: &'a (dyn std::error::Error + 'static)) -> Option<&'a rustls::Error> {
    // An I/O error's `source` skips the error that it wraps.
    match error.downcast_ref::<std::io::Error>() {
        Some(wrapper) => tls_cause(wrapper.get_ref()?),
        None => error.downcast_ref().or_else(|| tls_cause(error.source()?)),
    }
}

#[derive(Clone)]
pub struct Client(legacy::Client<HttpsConnector<HttpConnector>, Full<Bytes>>);

impl Client {
    pub fn new(roots: &[Cert], identity: Option<(&[Cert], &PrivateKey)>) -> Result<Self, Error> {
        Self::with(builder()?.with_root_certificates(root_store(roots)), identity)
    }

    /// Does not verify the server, so use it only if the answer is checked by other means, or doesn't matter.
    pub fn unverified(identity: Option<(&[Cert], &PrivateKey)>) -> Result<Self, Error> {
        Self::with(
            builder()?.dangerous().with_custom_certificate_verifier(Arc::<AnyServer>::default()),
            identity,
        )
    }

    pub async fn send(&self, request: http::Result<Request<Vec<u8>>>) -> Result<Response<Bytes>, Error> {
        let request = request?.map(Full::from);
        let exchange = async {
            let (head, body) = self.0.request(request).await?.into_parts();
            let body = Limited::new(body, MAX_ANSWER).collect().await;
            Ok(Response::from_parts(head, body.map_err(Error::Transport)?.to_bytes()))
        };
        tokio::time::timeout(DEADLINE, exchange).await.map_err(|_| Error::Timeout)?
    }

    fn with(
        config: ConfigBuilder<ClientConfig, WantsClientCert>,
        identity: Option<(&[Cert], &PrivateKey)>,
    ) -> Result<Self, Error> {
        let config = identified(config, identity)?;
        let mut tcp = HttpConnector::new();
        tcp.enforce_http(false);
        tcp.set_nodelay(true);
        tcp.set_connect_timeout(Some(Duration::from_secs(3)));
        let connector = HttpsConnectorBuilder::new()
            .with_tls_config(config)
            .https_or_http()
            .enable_http1()
            .wrap_connector(tcp);
        Ok(Self(legacy::Client::builder(TokioExecutor::new()).build(connector)))
    }
}

/// Completes a TLS handshake over `stream` as an agent would.
pub async fn handshake(
    stream: impl AsyncRead + AsyncWrite + Unpin,
    roots: &[Cert],
    name: &Name,
) -> Result<(), Error> {
    let config = builder()?.with_root_certificates(root_store(roots)).with_no_client_auth();
    let name = ServerName::try_from(name.to_string()).map_err(|_| rustls::Error::UnsupportedNameType)?;
    let connect = TlsConnector::from(Arc::new(config)).connect(name, stream);
    let connected = tokio::time::timeout(DEADLINE, connect).await.map_err(|_| Error::Timeout)?;
    connected.map(drop).map_err(|error| Error::Transport(error.into()))
}

/// Returns the certificate that a server presents, even if it goes on to reject ours.
pub async fn served_certificate(
    stream: impl AsyncRead + AsyncWrite + Unpin,
    name: ServerName<'static>,
    identity: (&[Cert], &PrivateKey),
) -> Result<CertificateDer<'static>, Error> {
    let server = Arc::<AnyServer>::default();
    let config =
        identified(builder()?.dangerous().with_custom_certificate_verifier(server.clone()), Some(identity))?;
    // A proper close keeps an error out of the app's log.
    let visit = async { TlsConnector::from(Arc::new(config)).connect(name, stream).await?.shutdown().await };
    match (tokio::time::timeout(DEADLINE, visit).await, server.0.get()) {
        (_, Some(presented)) => Ok(presented.clone()),
        (Ok(Err(error)), None) => Err(Error::Transport(error.into())),
        _ => Err(Error::Timeout),
    }
}

fn identified(
    config: ConfigBuilder<ClientConfig, WantsClientCert>,
    identity: Option<(&[Cert], &PrivateKey)>,
) -> Result<ClientConfig, rustls::Error> {
    let Some((chain, key)) = identity else { return Ok(config.with_no_client_auth()) };
    config.with_client_auth_cert(chain.iter().map(|cert| cert.der().clone()).collect(), key.der().clone_key())
}

fn builder() -> Result<ConfigBuilder<ClientConfig, WantsVerifier>, rustls::Error> {
    ClientConfig::builder_with_provider(PROVIDER.clone()).with_safe_default_protocol_versions()
}

/// Accepts any server, and keeps the first certificate that it is shown.
#[derive(Debug, Default)]
struct AnyServer(OnceLock<CertificateDer<'static>>);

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
