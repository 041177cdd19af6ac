//! Background loops and reconcilers. Each runs until it is dropped, and retries what fails.
//!
//! Every replica runs `additional_roots`, `ca_source`, `discovery`, `limit_ranges`, `listener_cert`, `live_issuer`, `pod_certificates` and
//! `supplied_tls`. Only the leader runs the rest.

pub mod additional_roots;
pub mod backoff;
pub mod ca_in_use;
pub mod ca_injection;
pub mod ca_rotation;
pub mod ca_source;
pub mod cluster_trust_bundle;
pub mod csr;
pub mod discovery;
pub mod expiry;
pub mod limit_ranges;
pub mod listener_cert;
pub mod live_issuer;
pub mod pod_certificates;
pub mod queue;
pub mod registration;
pub mod service_secrets;
pub mod sources;
pub mod supplied_tls;
pub mod token_gc;
pub mod trust_bundle;
pub mod write_limit;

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
fn in_pages() -> watcher::Config {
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
