//! The API server: clients with deadlines, and the reads and writes that several services share.

pub mod ca_store;
pub mod configurations;
pub mod events;
pub mod lease;
pub mod lookup;
pub mod namespaces;
pub mod services;

use std::{fmt::Debug, time::Duration};

use kube::{
    Api, Client,
    api::{DeleteParams, Preconditions},
    client::ClientBuilder,
    core::ObjectMeta,
};
use kube_runtime::{utils::Backoff, watcher::ExponentialBackoff};
use serde::de::DeserializeOwned;
use tower::timeout::TimeoutLayer;

use crate::{config, pki, telemetry::with_causes};

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The API server said no.
    #[error("{message}")]
    Refused { code: u16, message: String },
    /// There was no answer, for now.
    #[error("{0}")]
    Unavailable(String),
    /// Something in the cluster is wrong in a way that only a person can put right.
    #[error("{0}")]
    Unusable(String),
}

impl Error {
    pub fn is_not_found(&self) -> bool {
        matches!(self, Self::Refused { code: 404, .. })
    }

    /// Somebody else wrote first.
    pub fn is_conflict(&self) -> bool {
        matches!(self, Self::Refused { code: 409, .. })
    }
}

impl From<kube::Error> for Error {
    fn from(error: kube::Error) -> Self {
        match error {
            kube::Error::Api(status) => {
                Self::Refused { code: status.code, message: status.message.trim().to_owned() }
            }
            other => Self::Unavailable(format!("no answer from the API server: {}", with_causes(&other))),
        }
    }
}

macro_rules! unusable {
    ($($source:ty),*) => {$(
        impl From<$source> for Error {
            fn from(error: $source) -> Self {
                Self::Unusable(error.to_string())
            }
        }
    )*};
}
unusable!(pki::Error, config::Error, serde_json::Error, kube::core::request::Error);

/// A client with its own connections, on which no call waits longer than `deadline` for an answer.
pub fn connect(config: &kube::Config, deadline: Duration) -> Result<Client> {
    let mut config = config.clone();
    // kube would retry even a POST, for minutes. Each caller knows better what is safe.
    config.default_retry = false;
    config.connect_timeout = Some(deadline);
    // For a body that stalls. A quiet watch lasts up to 290 s, so this can't be less.
    config.read_timeout = Some(Duration::from_secs(310));
    config.reset_reader_on_write = true;
    Ok(ClientBuilder::try_from(config)?.with_layer(&TimeoutLayer::new(deadline)).build())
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
