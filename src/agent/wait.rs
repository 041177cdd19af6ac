//! Holds a container back until what it needs is there.

use std::{path::Path, time::Duration};

use http::Request;
use jiff::Timestamp;
use tokio::time::{Instant, sleep};

use super::{
    AgentError,
    credentials::{CredentialsDefect, Expected},
    files,
};
use crate::{config::BaseUrl, files::Layout, https::client::Client};

/// Runs as a hook or a probe, so that the app doesn't start on files that are missing or from an earlier sandbox.
/// `expected` is `None` for a pod that has the roots alone.
pub async fn for_files(
    dir: &Path,
    layout: &Layout,
    expected: Option<&Expected>,
    patience: Duration,
) -> Result<(), AgentError> {
    let check = async || match expected {
        Some(expected) => files::load(dir, layout)?.check(expected, Timestamp::now()),
        None => files::load_roots(dir, layout).map(drop).ok_or(CredentialsDefect::Incomplete),
    };
    until_ok(patience, check).await.map_err(|source| AgentError::NotYet { dir: dir.into(), source })
}

/// A Service starts to route a moment after its pods are ready. Any answer will do, so TLS is not verified.
pub async fn for_authority(url: &BaseUrl, patience: Duration) -> Result<(), AgentError> {
    let call = async || {
        Client::unverified(None)?.send(Request::get(format!("{url}/health")).body(Vec::new())).await.map(drop)
    };
    until_ok(patience, call).await.map_err(|source| AgentError::NoAuthority { url: url.clone(), source })
}

async fn until_ok<E>(patience: Duration, attempt: impl AsyncFn() -> Result<(), E>) -> Result<(), E> {
    let deadline = Instant::now() + patience;
    loop {
        match attempt().await {
            Err(_) if Instant::now() < deadline => sleep(Duration::from_millis(20)).await,
            done => return done,
        }
    }
}
