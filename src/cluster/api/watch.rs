//! Watches that log their errors, and reconnect by themselves.

use futures::{Stream, StreamExt};
use kube_runtime::{WatchStreamExt, watcher};
use tracing::{debug, warn};

use crate::{
    cluster::{self, Error},
    telemetry::with_causes,
};

/// A watch with its errors logged and left out; it reconnects by itself.
pub fn logged<T>(what: &str, watch: impl Stream<Item = watcher::Result<T>>) -> impl Stream<Item = T> {
    watch
        .backoff(cluster::watch_backoff())
        .filter_map(move |event| std::future::ready(event.map_err(|error| log_watch_error(what, error)).ok()))
}

/// The start of every watch of many objects.
pub fn in_pages() -> watcher::Config {
    watcher::Config::default().page_size(cluster::PAGE_SIZE)
}

fn log_watch_error(what: &str, error: watcher::Error) {
    use watcher::Error::{InitialListFailed, WatchFailed, WatchStartFailed};
    match error {
        InitialListFailed(error) | WatchStartFailed(error) | WatchFailed(error) => {
            warn!("can't watch {what}: {}", Error::from(error));
        }
        // An expired watch is routine: the watcher lists again.
        watcher::Error::WatchError(status) if status.code == 410 => debug!("the watch of {what} has expired"),
        other => warn!("can't watch {what}: {}", with_causes(&other)),
    }
}
