//! Why a Secret is not as it should be.

use crate::{
    cluster::{ClusterError, secrets::NameTaken},
    controller::write_limit::TooManyWrites,
    files::FilesError,
    issuance::{ErrorKind, IssuanceError},
    policy::Denial,
    text::{cut, quote},
    workload::secret::dependents::Waiting,
};

#[derive(Debug, thiserror::Error)]
pub enum SecretError {
    #[error(transparent)]
    Annotation(#[from] Denial),
    #[error(transparent)]
    NameTaken(#[from] NameTaken),
    #[error(transparent)]
    Issuance(#[from] IssuanceError),
    #[error(transparent)]
    Files(#[from] FilesError),
    #[error(
        "the Secret is immutable, so it can get neither a new certificate nor a new root; replace it with one that is not"
    )]
    Immutable,
    #[error("a Secret of type `{}` can't hold a certificate; use `Opaque` or `kubernetes.io/tls`", quote(.0))]
    Type(String),
    #[error("the old key stays for now, since {0}. `gatehouse renew` replaces it regardless")]
    Takeover(#[from] Waiting),
    #[error("can't keep the Secret up to date: {0}")]
    TooManyWrites(#[from] TooManyWrites),
    #[error("can't read or write the Secret: {0}")]
    Api(#[from] ClusterError),
}

impl From<kube::Error> for SecretError {
    fn from(error: kube::Error) -> Self {
        Self::Api(error.into())
    }
}

impl SecretError {
    pub fn is_refusal(&self) -> bool {
        match self {
            Self::Annotation(_) | Self::Immutable | Self::Type(_) => true,
            Self::Issuance(error) => error.kind == ErrorKind::Forbidden,
            Self::NameTaken(_)
            | Self::Takeover(_)
            | Self::TooManyWrites(_)
            | Self::Files(_)
            | Self::Api(_) => false,
        }
    }

    pub fn is_conflict(&self) -> bool {
        matches!(self, Self::Api(error) if error.is_conflict())
    }

    pub fn note(&self) -> (&'static str, String) {
        (self.reason(), cut(&self.to_string(), 600).to_string())
    }

    pub fn reason(&self) -> &'static str {
        match self {
            Self::Takeover(_) => "TakeoverWaiting",
            Self::NameTaken(_) => "CertificateRefused",
            _ if self.is_refusal() => "CertificateRefused",
            _ => "RenewalFailed",
        }
    }
}
