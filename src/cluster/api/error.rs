//! Why a call has failed, and whether to try it again.

use kube::core::Status;

use crate::telemetry::with_causes;

#[derive(Debug, thiserror::Error)]
pub enum ClusterError {
    /// The API server said no.
    #[error("{}", .0.message.trim())]
    Refused(Box<Status>),
    #[error("no answer from the API server: {}", with_causes(.0))]
    Unreachable(#[source] Box<kube::Error>),
    #[error("no cluster to talk to; set KUBECONFIG ({})", with_causes(.0))]
    NoCluster(#[source] Box<kube::config::InferConfigError>),
    #[error("it is not a namespaced kind; take it out of the config")]
    NotNamespaced,
    #[error(transparent)]
    Json(#[from] serde_json::Error),
    #[error(transparent)]
    Request(#[from] kube::core::request::Error),
}

/// When to try again what has failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Retry {
    /// Somebody else wrote first, which is routine.
    AtOnce,
    Later,
    /// Retrying won't help until someone fixes the cause.
    Never,
}

pub trait Retryable: std::error::Error + Send + Sync + 'static {
    fn retry(&self) -> Retry;
}

impl ClusterError {
    /// The HTTP status of the API server's answer, if there was one.
    pub fn code(&self) -> Option<u16> {
        if let Self::Refused(status) = self { Some(status.code) } else { None }
    }

    pub fn is_not_found(&self) -> bool {
        self.code() == Some(404)
    }

    /// Whether the API server has looked at the request and turned it down, so that waiting may never help.
    pub fn is_rejection(&self) -> bool {
        self.code().is_some_and(|code| !matches!(code, 401 | 429 | 502..))
    }

    pub fn is_conflict(&self) -> bool {
        self.code() == Some(409)
    }
}

impl Retryable for ClusterError {
    fn retry(&self) -> Retry {
        match self {
            _ if self.is_conflict() => Retry::AtOnce,
            Self::Refused(_) | Self::Unreachable(_) => Retry::Later,
            Self::NoCluster(_) | Self::NotNamespaced | Self::Json(_) | Self::Request(_) => Retry::Never,
        }
    }
}

impl From<kube::Error> for ClusterError {
    fn from(error: kube::Error) -> Self {
        match error {
            kube::Error::Api(status) => Self::Refused(status),
            other => Self::Unreachable(Box::new(other)),
        }
    }
}

/// Turns "not found" into `None`.
pub fn found<T>(result: Result<T, impl Into<ClusterError>>) -> Result<Option<T>, ClusterError> {
    match result.map_err(Into::into) {
        Err(error) if error.is_not_found() => Ok(None),
        other => other.map(Some),
    }
}
