//! Watches that log their errors, and reconnect by themselves.

use std::{fmt::Debug, future::ready, time::Duration};

use futures::{Stream, StreamExt, stream};
use kube::{Api, Resource};
use kube_runtime::{
    WatchStreamExt,
    watcher::{self, Config, Event, ExponentialBackoff, watcher},
};
use serde::de::DeserializeOwned;
use tokio::sync::Notify;
use tracing::{debug, warn};

use super::{error::ClusterError, pager::PAGE_SIZE};
use crate::telemetry::with_causes;

static START_OVER: Notify = Notify::const_new();

/// Chooses every object, and lists them a page at a time.
pub fn all() -> Config {
    Config::default().page_size(PAGE_SIZE)
}

pub fn objects<K>(api: Api<K>, chosen: Config) -> impl Stream<Item = Event<K>>
where
    K: Resource + Clone + DeserializeOwned + Debug + Send + 'static,
{
    with_failures(api, chosen).filter_map(ready)
}

/// Works like [`objects`], and yields a `None` for each error.
pub fn with_failures<K>(api: Api<K>, chosen: Config) -> impl Stream<Item = Option<Event<K>>>
where
    K: Resource + Clone + DeserializeOwned + Debug + Send + 'static,
{
    let what = api.resource_url().to_owned();
    // kube's default grows to a minute, which is too long to be blind after an API server restart.
    let delays = backon::ExponentialBuilder::new().with_min_delay(Duration::from_millis(200));
    let delays = delays.with_max_delay(Duration::from_secs(2)).with_jitter().without_max_times();
    let attempt = move || watcher(api.clone(), chosen.clone()).take_until(START_OVER.notified());
    let events = stream::repeat_with(attempt).flatten().backoff(ExponentialBackoff::from(delays));
    events.map(move |event| event.map_err(|error| log(&what, error)).ok())
}

/// Yields at the start, and whenever the object may have changed.
pub fn changes<K>(api: Api<K>, name: &str) -> impl Stream<Item = ()> + use<K>
where
    K: Resource + Clone + DeserializeOwned + Debug + Send + 'static,
{
    let events = objects(api, Config::default().fields(&format!("metadata.name={name}")));
    events.filter(|event| ready(!matches!(event, Event::Init | Event::InitApply(_)))).map(drop)
}

/// Makes every watch of this process list again. After etcd was restored, one that resumed would wait for a version that
/// is now in the future, and report nothing.
pub fn start_over() {
    START_OVER.notify_waiters();
}

fn log(what: &str, error: watcher::Error) {
    use watcher::Error::{InitialListFailed, WatchFailed, WatchStartFailed};
    match error {
        InitialListFailed(error) | WatchStartFailed(error) | WatchFailed(error) => {
            warn!("can't watch {what}: {}", ClusterError::from(error));
        }
        // An expired watch is routine: the watcher lists again.
        watcher::Error::WatchError(status) if status.code == 410 => debug!("the watch of {what} has expired"),
        other => warn!("can't watch {what}: {}", with_causes(&other)),
    }
}
