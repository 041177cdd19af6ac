//! Why the agent has no certificate.

use std::{io, path::PathBuf, time::Duration};

use http::StatusCode;

use super::credentials::CredentialsDefect;
use crate::{config::BaseUrl, files::FilesError, https::client::HttpsError, pki::PkiError, text::summarize};

#[derive(Debug, thiserror::Error)]
pub enum AgentError {
    /// Every credential was tried, and none worked.
    #[error("{}", summarize(.0, "; "))]
    Attempts(Vec<FailedAttempt>),
    #[error(transparent)]
    Call(#[from] HttpsError),
    #[error("the trust bundle has not reached this pod yet; `gatehouse status` says whether there is a CA")]
    NoRoots,
    #[error("can't read the token file: {0}")]
    ReadToken(#[source] io::Error),
    #[error(transparent)]
    Key(#[from] PkiError),
    #[error("the CA's answer can't be used: {0}")]
    Defect(#[from] CredentialsDefect),
    #[error(transparent)]
    Pkcs12(#[from] FilesError),
    #[error("can't write to {}: {source}", .dir.display())]
    Write { dir: PathBuf, source: io::Error },
    #[error("there is no certificate in {} yet: {source}", .dir.display())]
    NotYet { dir: PathBuf, source: CredentialsDefect },
    #[error("nothing answers at {url}: {source}")]
    NoAuthority { url: BaseUrl, source: HttpsError },
}

#[derive(Debug, thiserror::Error)]
#[error("{credential} at {url}: {source}")]
pub struct FailedAttempt {
    pub credential: &'static str,
    pub url: BaseUrl,
    pub source: Box<AgentError>,
}

impl AgentError {
    /// Whether the error arose inside the pod, where the operator can't see it.
    pub fn is_local(&self) -> bool {
        matches!(self, Self::Key(_) | Self::Defect(_) | Self::Pkcs12(_) | Self::Write { .. })
    }

    /// Whether the operator is too old to know such a request.
    pub fn is_not_understood(&self) -> bool {
        matches!(
            self,
            Self::Call(HttpsError::Refused { status: StatusCode::BAD_REQUEST | StatusCode::NOT_FOUND, .. })
        )
    }

    /// Whether the CA may have issued a certificate all the same.
    pub fn may_have_issued(&self) -> bool {
        match self {
            Self::Attempts(attempts) => attempts.iter().any(|it| it.source.may_have_issued()),
            Self::Call(error) => !matches!(error, HttpsError::Refused { .. }),
            _ => self.is_local(),
        }
    }

    /// The delay that a busy CA asked for. Its answer may not be the last, as an outdated address may be tried next.
    pub fn retry_after(&self) -> Option<Duration> {
        match self {
            Self::Attempts(attempts) => attempts.iter().rev().find_map(|it| it.source.retry_after()),
            Self::Call(HttpsError::Refused {
                status: StatusCode::TOO_MANY_REQUESTS, retry_after, ..
            }) => *retry_after,
            _ => None,
        }
    }

    /// Whether the CA has refused the pod itself, so that trying again soon is pointless.
    pub fn is_permanent(&self) -> bool {
        match self {
            Self::Attempts(attempts) => attempts.last().is_some_and(|last| last.source.is_permanent()),
            Self::Call(HttpsError::Refused { status, .. }) => *status == StatusCode::FORBIDDEN,
            _ => false,
        }
    }
}
