//! A small HTTP client for talking to a CA.

use std::{sync::Arc, time::Duration};

use actix_web::web::Bytes;
use http::{Request, StatusCode};
use http_body_util::{BodyExt, Full, Limited};
use hyper_rustls::{HttpsConnector, HttpsConnectorBuilder};
use hyper_util::{
    client::legacy::{self, connect::HttpConnector},
    rt::TokioExecutor,
};
use rustls::{
    ClientConfig, ConfigBuilder, WantsVerifier,
    client::danger::{ServerCertVerified, ServerCertVerifier},
    pki_types::{CertificateDer, ServerName, UnixTime},
};

use super::{PROVIDER, root_store, verify_handshake_signatures};
use crate::{
    pki::{Cert, PrivateKey},
    telemetry::with_causes,
};

const DEADLINE: Duration = Duration::from_secs(10);
const MAX_ANSWER: usize = 4 << 20;

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    #[error("{0}")]
    Unreachable(String),
    #[error("{message} (HTTP {status})")]
    Refused { status: u16, message: String },
    #[error("the answer is not usable: {0}")]
    Garbled(String),
}

impl From<rustls::Error> for Error {
    fn from(error: rustls::Error) -> Self {
        Self::Unreachable(error.to_string())
    }
}

impl From<crate::pki::Error> for Error {
    fn from(error: crate::pki::Error) -> Self {
        Self::Garbled(error.to_string())
    }
}

#[derive(Clone)]
pub struct Client(legacy::Client<HttpsConnector<HttpConnector>, Full<Bytes>>);

impl Client {
    pub fn new(roots: &[Cert], identity: Option<(&[Cert], &PrivateKey)>) -> Result<Self, Error> {
        let config = builder()?.with_root_certificates(root_store(roots));
        Ok(Self::with(match identity {
            Some((chain, key)) => config.with_client_auth_cert(
                chain.iter().map(|cert| cert.der().clone()).collect(),
                key.der().clone_key(),
            )?,
            None => config.with_no_client_auth(),
        }))
    }

    /// Believes any server, so it is only for an answer that is checked by other means.
    pub(super) fn unverified() -> Result<Self, Error> {
        Ok(Self::with(
            builder()?
                .dangerous()
                .with_custom_certificate_verifier(Arc::new(AnyServer))
                .with_no_client_auth(),
        ))
    }

    pub async fn send(&self, request: http::Result<Request<Vec<u8>>>) -> Result<(StatusCode, Bytes), Error> {
        let request = request.map_err(|error| Error::Unreachable(error.to_string()))?.map(Full::from);
        let exchange = async {
            let response =
                self.0.request(request).await.map_err(|error| Error::Unreachable(with_causes(&error)))?;
            let status = response.status();
            let body = Limited::new(response.into_body(), MAX_ANSWER).collect().await;
            Ok((status, body.map_err(|error| Error::Unreachable(with_causes(&*error)))?.to_bytes()))
        };
        tokio::time::timeout(DEADLINE, exchange)
            .await
            .map_err(|_| Error::Unreachable("no answer within 10 s".into()))?
    }

    fn with(config: ClientConfig) -> Self {
        let mut tcp = HttpConnector::new();
        tcp.enforce_http(false);
        tcp.set_nodelay(true);
        tcp.set_connect_timeout(Some(Duration::from_secs(3)));
        let connector = HttpsConnectorBuilder::new()
            .with_tls_config(config)
            .https_or_http()
            .enable_http1()
            .wrap_connector(tcp);
        Self(legacy::Client::builder(TokioExecutor::new()).build(connector))
    }
}

fn builder() -> Result<ConfigBuilder<ClientConfig, WantsVerifier>, rustls::Error> {
    ClientConfig::builder_with_provider(PROVIDER.clone()).with_safe_default_protocol_versions()
}

#[derive(Debug)]
struct AnyServer;

impl ServerCertVerifier for AnyServer {
    fn verify_server_cert(
        &self,
        _: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        Ok(ServerCertVerified::assertion())
    }

    verify_handshake_signatures!();
}
