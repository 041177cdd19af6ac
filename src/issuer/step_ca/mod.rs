//! A real step-ca as the issuer. The operator holds a provisioner's key and mints its tokens.

mod connector;

use std::{path::PathBuf, sync::Arc, time::Duration};

pub use connector::read_access;
use http::StatusCode;
use jiff::Timestamp;
use secrecy::{ExposeSecret, SecretString};

use super::IssuerError;
use crate::{
    config::{BaseUrl, duration},
    https::{
        client::HttpsError,
        step::{SignRequest, StepClient},
    },
    pki::{Cert, CertificateSpec, Csr, Usage},
    token::{ProvisionerKey, TokenClaims, TokenError},
};

#[derive(Clone)]
pub struct StepCa {
    client: StepClient,
    /// The error says why no provisioner has been found yet.
    provisioner: Result<Arc<Provisioner>, Arc<StepCaError>>,
}

struct Provisioner {
    name: String,
    key: ProvisionerKey,
    /// A hash of what the key came from, since decrypting it again would be slow.
    origin: String,
}

#[derive(Debug, thiserror::Error)]
pub enum StepCaError {
    #[error("`{key}` {}: {source}", .path.display())]
    File { key: &'static str, path: PathBuf, source: Box<dyn std::error::Error + Send + Sync> },
    #[error("step-ca's address or roots are not usable: {0}")]
    Access(#[source] Box<dyn std::error::Error + Send + Sync>),
    #[error("step-ca at {0} has not answered yet")]
    NotConnected(BaseUrl),
    #[error("wrong root: the certificate of step-ca at {url} is not under the root in `rootCAPath`")]
    WrongRoot { url: BaseUrl, source: HttpsError },
    #[error("wrong provisioner: step-ca at {url} has no JWK provisioner {wanted}")]
    NoProvisioner { url: BaseUrl, wanted: String },
    #[error("provisioner `{name}`, password file {}: {source}", .password_path.display())]
    ProvisionerKey { name: String, password_path: PathBuf, source: TokenError },
    #[error("decrypting the provisioner's key was cut short: {0}")]
    Interrupted(#[from] tokio::task::JoinError),
    #[error("step-ca refused: {0}")]
    Refused(#[source] HttpsError),
    #[error("step-ca at {url} is not available: {source}")]
    Unavailable { url: BaseUrl, source: HttpsError },
}

impl StepCaError {
    fn of_call(source: HttpsError, url: &BaseUrl) -> Self {
        match source {
            HttpsError::Refused { status: StatusCode::BAD_REQUEST | StatusCode::FORBIDDEN, .. } => {
                Self::Refused(source)
            }
            HttpsError::UntrustedServer(_) => Self::WrongRoot { url: url.clone(), source },
            _ => Self::Unavailable { url: url.clone(), source },
        }
    }
}

impl StepCa {
    pub fn url(&self) -> &BaseUrl {
        &self.client.url
    }

    pub async fn answers(&self) -> bool {
        self.provisioner.is_ok() && self.client.get::<serde::de::IgnoredAny>("/health").await.is_ok()
    }

    pub fn mint(&self, claims: TokenClaims) -> Result<SecretString, IssuerError> {
        let provisioner = self.provisioner.clone()?;
        let (iss, aud) = (provisioner.name.clone(), format!("{}/1.0/sign", self.client.url));
        Ok(provisioner.key.mint(&TokenClaims { iss, aud, secret: None, ..claims })?)
    }

    /// Has step-ca sign a request that the operator has checked.
    pub async fn sign(&self, csr: &Csr, spec: &CertificateSpec) -> Result<Vec<Cert>, IssuerError> {
        let id = format!("{:032x}", fastrand::u128(..));
        let [o, ou] = [false, true].map(|is_unit| {
            spec.attributes.iter().filter(|it| it.is_unit() == is_unit).map(|it| it.value().into()).collect()
        });
        let claims = TokenClaims::new(&id, &spec.subject, Duration::from_mins(1), Timestamp::now());
        let token = self.mint(TokenClaims { o, ou, ..claims })?;
        let usages = match spec.usage {
            Usage::Server => &["serverAuth"][..],
            Usage::Client => &["clientAuth"],
            Usage::Both => &["serverAuth", "clientAuth"],
        };
        let request = SignRequest {
            csr: csr.to_pem(),
            ott: Some(token.expose_secret().to_owned()),
            not_after: Some(duration::display(spec.lifetime).to_string()),
            not_before: None,
            template_data: Some(serde_json::json!({"extKeyUsage": usages})),
        };
        let signed = self.client.sign("/1.0/sign", None, &request).await;
        Ok(signed.map_err(|error| Arc::new(StepCaError::of_call(error, &self.client.url)))?)
    }
}
