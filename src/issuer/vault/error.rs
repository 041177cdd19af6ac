//! Why Vault gave no intermediate, in words that point at the real cause.

use std::{io, path::PathBuf};

use http::StatusCode;
use rustls::AlertDescription::{
    BadCertificate, CertificateExpired, CertificateRequired, HandshakeFailure, UnknownCA,
};

use crate::{config::VaultConfig, https::client::HttpsError, pki::PkiError, text::cut};

#[derive(Debug, thiserror::Error)]
pub enum VaultError {
    #[error("can't read the token for Vault, {}: {source}", .path.display())]
    Token { path: PathBuf, source: io::Error },
    #[error(
        "can't read the client certificate for Vault from {secret}, which `ca.vault.clientCertSecretName` names: {why}"
    )]
    Identity { secret: String, why: String },
    #[error("Vault's certificate is not trusted; put its CA in `ca.vault.caBundle`: {0}")]
    Untrusted(#[source] HttpsError),
    #[error("Vault's certificate is not valid; renew it, or use an address that it names: {0}")]
    Invalid(#[source] HttpsError),
    #[error(
        "Vault refused the TLS handshake; if it asks for a client certificate, name one that it trusts in `ca.vault.clientCertSecretName`: {0}"
    )]
    Handshake(#[source] HttpsError),
    #[error("Vault is not available: {0}")]
    Unavailable(#[source] HttpsError),
    #[error("Vault is sealed, or can't answer at present: {0}")]
    Sealed(VaultRefusal),
    #[error("Vault keeps failing, as it does during an election or when it can't reach what it needs: {0}")]
    Failing(VaultRefusal),
    #[error("Vault redirects to `{}`, which is not HTTPS; correct the active node's `api_addr`", cut(.0, 200))]
    InsecureRedirect(String),
    #[error("Vault keeps redirecting, last to `{}`; set each node's `api_addr` to its own address, and not to a load balancer's", cut(.0, 200))]
    RedirectLoop(String),
    #[error("a standby node redirects to `{}`, and there {source}", cut(.to, 200))]
    AfterRedirect { to: String, source: Box<Self> },
    #[error(
        "Vault refused the login as role `{role}`, which must be bound to the operator's ServiceAccount and the audience `{audience}`: {refusal}"
    )]
    Role { role: String, audience: String, refusal: VaultRefusal },
    #[error(
        "Vault could not check the operator's token; see whether `token_reviewer_jwt` in auth/{path}/config has expired, whether Vault reaches the API server, and whether `ca.vault.authPath` is right: {refusal}"
    )]
    Review { path: String, refusal: VaultRefusal },
    #[error("Vault refused to sign; role `{role}` needs `update` on {path}: {refusal}")]
    Policy { role: String, path: String, refusal: VaultRefusal },
    #[error(
        "Vault's issuer has a path length of 0, so it can't sign an intermediate; name one that can in `ca.vault.issuer`: {0}"
    )]
    PathLength(VaultRefusal),
    #[error("Vault refused the request to {path}: {refusal}")]
    Refused { path: String, refusal: VaultRefusal },
    #[error("Vault refused to show {path}, so a revocation or a new root would go unnoticed: {refusal}")]
    Read { path: String, refusal: VaultRefusal },
    #[error("Vault's PKI engine has no default issuer, so the intermediate can't be renewed")]
    NoIssuer,
    #[error("Vault's answer was lost, though it may have signed: {0}")]
    Lost(#[source] Box<Self>),
    #[error("the intermediate from Vault is not usable: {0}")]
    Unusable(#[from] PkiError),
}

#[derive(Debug, thiserror::Error)]
#[error("{} (HTTP {})", cut(.errors, 400), .status.as_u16())]
pub struct VaultRefusal {
    pub status: StatusCode,
    pub errors: String,
}

impl From<HttpsError> for VaultError {
    fn from(error: HttpsError) -> Self {
        match error.of_tls() {
            _ if matches!(error, HttpsError::UntrustedServer(_)) => Self::Untrusted(error),
            Some(rustls::Error::InvalidCertificate(_)) => Self::Invalid(error),
            Some(rustls::Error::AlertReceived(
                BadCertificate | CertificateExpired | CertificateRequired | HandshakeFailure | UnknownCA,
            )) => Self::Handshake(error),
            _ => Self::Unavailable(error),
        }
    }
}

// Vault gives the same status for different causes, so its words have to tell them apart.
impl VaultError {
    pub(super) fn of_login(config: &VaultConfig, path: String, refusal: VaultRefusal) -> Self {
        if ["role", "not authorized", "audience"].iter().any(|words| refusal.errors.contains(words)) {
            Self::Role { role: config.role.clone(), audience: config.audience.clone(), refusal }
        } else if refusal.status == StatusCode::FORBIDDEN {
            Self::Review { path: config.auth_path().into(), refusal }
        } else {
            Self::Refused { path, refusal }
        }
    }

    pub(super) fn of_signing(config: &VaultConfig, path: String, refusal: VaultRefusal) -> Self {
        if refusal.status == StatusCode::FORBIDDEN {
            Self::Policy { role: config.role.clone(), path, refusal }
        } else if ["path length of zero", "pathLenConstraint of 0"]
            .iter()
            .any(|words| refusal.errors.contains(words))
        {
            Self::PathLength(refusal)
        } else {
            Self::Refused { path, refusal }
        }
    }

    /// Whether Vault may have done what was asked, and only its answer went missing.
    pub(super) fn is_in_doubt(&self) -> bool {
        match self {
            Self::Unavailable(error) => error.may_have_arrived(),
            Self::Failing(refusal) => {
                [StatusCode::BAD_GATEWAY, StatusCode::GATEWAY_TIMEOUT].contains(&refusal.status)
            }
            Self::AfterRedirect { source, .. } => source.is_in_doubt(),
            _ => false,
        }
    }

    /// Whether the attempt may have left a certificate in Vault, which keeps each for good.
    pub fn is_costly(&self) -> bool {
        matches!(self, Self::Unusable(_) | Self::Lost(_))
    }
}
