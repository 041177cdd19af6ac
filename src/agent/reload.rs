//! Tells the app that its files have changed.

use std::{collections::HashMap, fs, path::Path, time::Duration};

use backon::{ExponentialBuilder, Retryable};
use http::{Request, StatusCode};
use rustix::process::{self, Pid};
use tracing::info;

use super::{Credentials, Settings};
use crate::{
    config::delivery::{LoopbackUrl, Signal},
    https::client::{Client, HttpsError},
};

#[derive(Debug, thiserror::Error)]
pub enum ReloadError {
    #[error(transparent)]
    Call(#[from] HttpsError),
    #[error("the URL answered {0}")]
    Status(StatusCode),
    #[error("can't list the processes: {0}")]
    Processes(#[source] std::io::Error),
    #[error("no process is named `{0}`")]
    NoProcess(String),
    #[error("can't signal `{name}`: {source}")]
    Signal { name: String, source: rustix::io::Errno },
}

/// Sends the signal and calls the URL, whichever of them are configured.
pub async fn notify(settings: &Settings, credentials: Option<&Credentials>) -> Result<(), ReloadError> {
    let backoff = ExponentialBuilder::new().with_min_delay(Duration::from_millis(250)).with_max_times(4);
    let told = |()| info!("told the app to reload");
    let mut result = Ok(());
    if let Some(name) = &settings.reload_process {
        result = (async || signal(name, settings.reload_signal)).retry(backoff).await.map(told);
    }
    if let Some(url) = &settings.reload_url {
        result = result.and((|| call(url, credentials)).retry(backoff).await.map(told));
    }
    result
}

/// The app's certificate is not verified: the call never leaves the pod, and the app may still serve an
/// expired one. If the app asks for a client certificate, it gets the pod's own.
async fn call(LoopbackUrl(url): &LoopbackUrl, credentials: Option<&Credentials>) -> Result<(), ReloadError> {
    let request = Request::post(url.as_str()).header(http::header::CONTENT_LENGTH, 0).body(Vec::new());
    let identity = credentials.map(|own| (own.chain.as_slice(), &own.key));
    let send = async { Client::unverified(identity)?.send(request).await };
    let status = send.await?.status();
    if status.is_success() { Ok(()) } else { Err(ReloadError::Status(status)) }
}

/// Signals each process of that name, but not its workers, which it reloads itself.
fn signal(name: &str, signal: Signal) -> Result<(), ReloadError> {
    let signal = match signal {
        Signal::Hup => process::Signal::HUP,
        Signal::Usr1 => process::Signal::USR1,
        Signal::Usr2 => process::Signal::USR2,
        Signal::Int => process::Signal::INT,
        Signal::Term => process::Signal::TERM,
    };
    let pids = fs::read_dir("/proc")
        .map_err(ReloadError::Processes)?
        .flatten()
        .filter_map(|entry| entry.file_name().to_str()?.parse().ok());
    let others = pids.filter(|&pid| Pid::from_raw(pid) != Some(process::getpid()));
    let parents: HashMap<i32, i32> =
        others.filter_map(|pid| Some((pid, parent_if_named(pid, name)?))).collect();
    let masters = parents
        .iter()
        .filter(|(_, parent)| !parents.contains_key(parent))
        .filter_map(|(pid, _)| Pid::from_raw(*pid));
    let results: Vec<_> = masters.map(|pid| process::kill_process(pid, signal)).collect();
    match results.first() {
        None => Err(ReloadError::NoProcess(name.into())),
        Some(Err(error)) if results.iter().all(Result::is_err) => {
            Err(ReloadError::Signal { name: name.into(), source: *error })
        }
        Some(_) => Ok(()),
    }
}

/// Returns the parent of `pid`, if it has that name. The kernel cuts names at 15 bytes, so `argv[0]` counts too.
fn parent_if_named(pid: i32, name: &str) -> Option<i32> {
    let status = fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
    let field = |key: &str| status.lines().find_map(|line| line.strip_prefix(key)).map(str::trim);
    let command = fs::read_to_string(format!("/proc/{pid}/cmdline")).unwrap_or_default();
    let program = command.split('\0').next().and_then(|first| Path::new(first).file_name());
    field("PPid:")
        .filter(|_| field("Name:") == Some(name) || program.is_some_and(|program| program == name))?
        .parse()
        .ok()
}
