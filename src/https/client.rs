//! A small HTTP client for talking to a CA.

use std::{sync::Arc, time::Duration};

use actix_web::web::Bytes;
use http::{Request, Response, StatusCode};
use http_body_util::{BodyExt, Full, Limited};
use hyper_rustls::{HttpsConnector, HttpsConnectorBuilder};
use hyper_util::{
    client::legacy::{self, connect::HttpConnector},
    rt::TokioExecutor,
};
use rustls::{
    ClientConfig, ConfigBuilder,
    client::{WantsClientCert, danger::ServerCertVerifier},
    pki_types::{CertificateDer, ServerName},
};
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt};
use tokio_rustls::TlsConnector;

use super::{
    PROVIDER,
    verifier::{AnyServer, UnderRoots},
};
use crate::{
    pki::{Cert, Name, PkiError, PrivateKey},
    telemetry::with_causes,
};

const DEADLINE: Duration = Duration::from_secs(10);
const MAX_ANSWER: usize = 4 << 20;

#[derive(Debug, thiserror::Error)]
pub enum HttpsError {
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
    Pem(#[from] PkiError),
    #[error("the answer is not usable: the root does not have the expected fingerprint")]
    WrongFingerprint,
}

impl From<legacy::Error> for HttpsError {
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

impl HttpsError {
    /// Whether the server may have got the request.
    pub fn may_have_arrived(&self) -> bool {
        match self {
            Self::Transport(cause) => !cause.downcast_ref().is_some_and(legacy::Error::is_connect),
            other => matches!(other, Self::Timeout),
        }
    }

    /// What went wrong in the handshake, if anything did.
    pub fn of_tls(&self) -> Option<&rustls::Error> {
        tls_cause(self)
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
    pub fn new(roots: &[Cert], identity: Option<(&[Cert], &PrivateKey)>) -> Result<Self, HttpsError> {
        Self::with(builder(UnderRoots::new(roots, false))?, identity)
    }

    /// Builds a client that also accepts a server whose own certificate is one of `roots`.
    pub fn pinning(roots: &[Cert], identity: Option<(&[Cert], &PrivateKey)>) -> Result<Self, HttpsError> {
        Self::with(builder(UnderRoots::new(roots, true))?, identity)
    }

    /// Does not verify the server, so use it only if the answer is checked by other means, or doesn't matter.
    pub fn unverified(identity: Option<(&[Cert], &PrivateKey)>) -> Result<Self, HttpsError> {
        Self::with(builder(Arc::<AnyServer>::default())?, identity)
    }

    pub async fn send(&self, request: http::Result<Request<Vec<u8>>>) -> Result<Response<Bytes>, HttpsError> {
        let request = request?.map(Full::from);
        let exchange = async {
            let (head, body) = self.0.request(request).await?.into_parts();
            let body = Limited::new(body, MAX_ANSWER).collect().await;
            Ok(Response::from_parts(head, body.map_err(HttpsError::Transport)?.to_bytes()))
        };
        tokio::time::timeout(DEADLINE, exchange).await.map_err(|_| HttpsError::Timeout)?
    }

    fn with(
        config: ConfigBuilder<ClientConfig, WantsClientCert>,
        identity: Option<(&[Cert], &PrivateKey)>,
    ) -> Result<Self, HttpsError> {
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
) -> Result<(), HttpsError> {
    let config = builder(UnderRoots::new(roots, false))?.with_no_client_auth();
    let name = ServerName::try_from(name.to_string()).map_err(|_| rustls::Error::UnsupportedNameType)?;
    let connect = TlsConnector::from(Arc::new(config)).connect(name, stream);
    let connected = tokio::time::timeout(DEADLINE, connect).await.map_err(|_| HttpsError::Timeout)?;
    connected.map(drop).map_err(|error| HttpsError::Transport(error.into()))
}

/// Returns the certificate that a server presents, even if it goes on to reject ours.
pub async fn served_certificate(
    stream: impl AsyncRead + AsyncWrite + Unpin,
    name: ServerName<'static>,
    identity: (&[Cert], &PrivateKey),
) -> Result<CertificateDer<'static>, HttpsError> {
    let server = Arc::<AnyServer>::default();
    let config = identified(builder(server.clone())?, Some(identity))?;
    // A proper close keeps an error out of the app's log.
    let visit = async { TlsConnector::from(Arc::new(config)).connect(name, stream).await?.shutdown().await };
    match (tokio::time::timeout(DEADLINE, visit).await, server.0.get()) {
        (_, Some(presented)) => Ok(presented.clone()),
        (Ok(Err(error)), None) => Err(HttpsError::Transport(error.into())),
        _ => Err(HttpsError::Timeout),
    }
}

fn identified(
    config: ConfigBuilder<ClientConfig, WantsClientCert>,
    identity: Option<(&[Cert], &PrivateKey)>,
) -> Result<ClientConfig, rustls::Error> {
    let Some((chain, key)) = identity else { return Ok(config.with_no_client_auth()) };
    config.with_client_auth_cert(chain.iter().map(|cert| cert.der().clone()).collect(), key.der().clone_key())
}

fn builder(
    verifier: Arc<dyn ServerCertVerifier>,
) -> Result<ConfigBuilder<ClientConfig, WantsClientCert>, rustls::Error> {
    let builder =
        ClientConfig::builder_with_provider(PROVIDER.clone()).with_safe_default_protocol_versions()?;
    Ok(builder.dangerous().with_custom_certificate_verifier(verifier))
}
