//! The checks behind `gatehouse status`. They run with the user's rights, and write nothing.

mod authority;
mod cas;
pub mod certificates;
mod dry_run;
pub mod installation;
mod kubelets;
pub mod pod;
pub mod progress;
mod replicas;
pub mod secret;
mod trust;

use std::fmt::Display;

use serde::Serialize;

use crate::{
    cluster::{ClusterError, installed::InstalledConfigError},
    config::yaml::YamlError,
    issuer::store::StoreError,
};

#[derive(Default)]
pub struct Report {
    pub checks: Vec<Check>,
}

#[derive(Serialize)]
pub struct Check {
    pub name: String,
    pub result: Outcome,
    pub detail: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Outcome {
    Ok,
    Warning,
    Failed,
    /// The user lacks a right that the check needs.
    Skipped,
}

/// Why a check could not be made.
#[derive(Debug, thiserror::Error)]
pub enum CheckError {
    #[error(transparent)]
    Api(#[from] ClusterError),
    #[error(transparent)]
    Ca(#[from] StoreError),
    #[error(transparent)]
    Config(#[from] InstalledConfigError),
    #[error(transparent)]
    Json(#[from] serde_json::Error),
    #[error(transparent)]
    Request(#[from] http::Error),
    #[error(transparent)]
    Manifest(#[from] YamlError),
    #[error("{0} does not exist")]
    NoSecret(String),
    #[error("there is no {holder} in namespace `{namespace}` that `gatehouse list` would show")]
    NoHolder { namespace: String, holder: String },
    #[error("there is no pod {namespace}/{name}; if it was denied, see `kubectl -n {namespace} get events`")]
    NoPod { namespace: String, name: String },
}

impl From<kube::Error> for CheckError {
    fn from(error: kube::Error) -> Self {
        Self::Api(error.into())
    }
}

impl CheckError {
    fn is_forbidden(&self) -> bool {
        matches!(self, Self::Api(error) | Self::Ca(StoreError::Api(error)) | Self::Config(InstalledConfigError::Api(error)) if error.code() == Some(403))
    }
}

/// The outcome and detail of one check. An error counts as a failure, and the other checks go on.
type Finding = Result<(Outcome, String), CheckError>;

impl Outcome {
    #[expect(clippy::unnecessary_wraps, reason = "it is the last expression of checks that use `?`")]
    fn with(self, detail: impl Display) -> Finding {
        Ok((self, detail.to_string()))
    }
}

impl Report {
    pub fn is_healthy(&self) -> bool {
        self.checks.iter().all(|check| check.result != Outcome::Failed)
    }

    fn add(&mut self, name: impl Display, finding: Finding) {
        let (result, detail) = finding.unwrap_or_else(|error| {
            (if error.is_forbidden() { Outcome::Skipped } else { Outcome::Failed }, error.to_string())
        });
        self.checks.push(Check { name: name.to_string(), result, detail });
    }
}
