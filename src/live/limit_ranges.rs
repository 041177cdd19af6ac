//! Keeps every namespace's LimitRanges in memory, so that admission needs no call for them.

use std::{convert::Infallible, pin::pin};

use futures::StreamExt;
use k8s_openapi::api::core::v1::LimitRange;
use kube::Client;
use kube_runtime::watcher::{Event, watcher};
use tokio::sync::watch;

use crate::{
    cluster::api::{
        fields,
        watch::{in_pages, logged},
    },
    workload::pod::LimitRanges,
};

/// `current` is `None` until the first list is complete.
pub async fn follow(client: Client, current: watch::Sender<Option<LimitRanges>>) -> Infallible {
    let ranges = watcher(fields::LIMIT_RANGE.all::<LimitRange>(&client), in_pages());
    let mut changes = pin!(logged("LimitRanges", ranges));
    let mut listed = LimitRanges::default();
    while let Some(change) = changes.next().await {
        match change {
            Event::Init => listed = LimitRanges::default(),
            Event::InitApply(range) => listed.insert(&range),
            Event::InitDone => drop(current.send_replace(Some(std::mem::take(&mut listed)))),
            Event::Apply(range) => current.send_modify(|all| all.get_or_insert_default().insert(&range)),
            Event::Delete(range) => current.send_modify(|all| all.get_or_insert_default().remove(&range)),
        }
    }
    std::future::pending().await
}
