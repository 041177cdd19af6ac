//! Why there is no certificate. Callers decide by the kind, and each requester has causes of its own.

use std::time::Duration;

use crate::{cluster::ClusterError, issuer::IssuerError};

#[derive(Debug, thiserror::Error)]
#[error("{source}")]
pub struct IssuanceError {
    pub kind: ErrorKind,
    /// Whether refusals like this one are arriving faster than honest callers would cause them.
    pub is_in_flood: bool,
    /// How long the caller should wait, if the operator is too busy for any request, whatever its credential.
    pub retry_after: Option<Duration>,
    source: Box<dyn std::error::Error + Send + Sync>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ErrorKind {
    Malformed,
    /// The credential is not valid, but another one may be.
    Unauthenticated,
    /// The requester may not have what it asks for, with any credential.
    Forbidden,
    /// Too many requests are under way. This request was neither approved nor denied.
    Busy,
    /// A look-up or the signing has failed. The request was neither approved nor denied.
    Unavailable,
}

impl IssuanceError {
    pub fn new(kind: ErrorKind, cause: impl std::error::Error + Send + Sync + 'static) -> Self {
        Self { kind, is_in_flood: false, retry_after: None, source: Box::new(cause) }
    }

    /// The cause, if it is of type `T`.
    pub fn cause_as<T: std::error::Error + 'static>(&self) -> Option<&T> {
        self.source.downcast_ref()
    }

    pub(super) fn in_flood(self, is_in_flood: bool) -> Self {
        // A caller that is turned away unchecked may be honest, and must learn when to retry.
        Self { is_in_flood: is_in_flood && self.retry_after.is_none(), ..self }
    }

    pub(super) fn retry_after(self, wait: Duration) -> Self {
        Self { retry_after: Some(wait), ..self }
    }

    pub fn forbidden(cause: impl std::error::Error + Send + Sync + 'static) -> Self {
        Self::new(ErrorKind::Forbidden, cause)
    }
}

#[derive(Debug, thiserror::Error)]
#[error("can't check the request: {0}")]
struct LookUpFailed(#[source] ClusterError);

impl From<ClusterError> for IssuanceError {
    fn from(error: ClusterError) -> Self {
        Self::new(ErrorKind::Unavailable, LookUpFailed(error))
    }
}

impl From<kube::Error> for IssuanceError {
    fn from(error: kube::Error) -> Self {
        ClusterError::from(error).into()
    }
}

impl From<IssuerError> for IssuanceError {
    fn from(error: IssuerError) -> Self {
        Self::new(if error.is_permanent() { ErrorKind::Forbidden } else { ErrorKind::Unavailable }, error)
    }
}
