//! The API server: clients with deadlines, and the reads and writes that several services share.

pub mod api;
pub mod bundle;
pub mod ca_bundles;
pub mod certificate_apis;
pub mod configurations;
pub mod consumers;
pub mod events;
pub mod installed;
pub mod lease;
pub mod lookup;
pub mod namespaces;
pub mod pod_certificate_requests;
pub mod pods;
pub mod service_secrets;
pub mod services;
pub mod signing_keys;

use std::{fmt::Debug, time::Duration};

pub use api::client::{connect, connect_for_lists};
use futures::{Stream, TryStreamExt, stream};
use kube::{
    Api, Resource,
    api::{DeleteParams, ListParams, Preconditions},
    core::{ObjectMeta, Status},
};
use kube_runtime::{utils::Backoff, watcher::ExponentialBackoff};
use serde::de::DeserializeOwned;

use crate::telemetry::with_causes;

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Times the most that a shape keeps of an object, this is the memory that a list takes.
pub const PAGE_SIZE: u32 = 100;

/// A kind of object that can be watched.
pub trait Kind: Resource<DynamicType = ()> + Clone + Debug + DeserializeOwned + Send + 'static {}

impl<K: Resource<DynamicType = ()> + Clone + Debug + DeserializeOwned + Send + 'static> Kind for K {}

#[derive(Debug, thiserror::Error)]
pub enum Error {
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

impl Error {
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

impl Retryable for Error {
    fn retry(&self) -> Retry {
        match self {
            _ if self.is_conflict() => Retry::AtOnce,
            Self::Refused(_) | Self::Unreachable(_) => Retry::Later,
            Self::NoCluster(_) | Self::NotNamespaced | Self::Json(_) | Self::Request(_) => Retry::Never,
        }
    }
}

impl From<kube::Error> for Error {
    fn from(error: kube::Error) -> Self {
        match error {
            kube::Error::Api(status) => Self::Refused(status),
            other => Self::Unreachable(Box::new(other)),
        }
    }
}

pub async fn infer_config() -> Result<kube::Config> {
    kube::Config::infer().await.map_err(|error| Error::NoCluster(Box::new(error)))
}

/// kube's default grows to a minute, which is too long to be blind after an API server restart.
pub fn watch_backoff() -> impl Backoff + 'static {
    let builder = backon::ExponentialBuilder::new().with_min_delay(Duration::from_millis(200));
    ExponentialBackoff::from(builder.with_max_delay(Duration::from_secs(2)).with_jitter().without_max_times())
}

/// Turns "not found" into `None`.
pub fn found<T>(result: Result<T, impl Into<Error>>) -> Result<Option<T>> {
    match result.map_err(Into::into) {
        Err(error) if error.is_not_found() => Ok(None),
        other => other.map(Some),
    }
}

/// The objects of a list, with only a page of them in memory at a time.
fn listed<K: Clone + DeserializeOwned + Debug>(
    api: Api<K>,
    params: ListParams,
) -> impl Stream<Item = Result<K>> {
    let params = ListParams { limit: params.limit.or(Some(PAGE_SIZE)), ..params };
    let pages = stream::try_unfold((api, Some(params)), async |(api, params)| {
        let Some(params) = params else { return Ok::<_, Error>(None) };
        let page = api.list(&params).await?;
        let next = page
            .metadata
            .continue_
            .filter(|token| !token.is_empty())
            .map(|token| params.continue_token(&token));
        Ok(Some((stream::iter(page.items.into_iter().map(Ok)), (api, next))))
    });
    pages.try_flatten()
}

/// Deletes the object only as it was seen, and not a successor or an edited version.
/// Returns whether it was still there.
pub async fn delete_unchanged<K: Clone + DeserializeOwned + Debug>(
    api: &Api<K>,
    seen: &ObjectMeta,
) -> Result<bool> {
    let preconditions =
        Preconditions { uid: seen.uid.clone(), resource_version: seen.resource_version.clone() };
    let params = DeleteParams::default().preconditions(preconditions);
    Ok(found(api.delete(seen.name.as_deref().unwrap_or_default(), &params).await)?.is_some())
}
