//! Keeps every namespace's LimitRanges in memory, so that admission needs no call for them.

use std::{convert::Infallible, future::ready, sync::Arc};

use futures::StreamExt;
use k8s_openapi::api::core::v1::LimitRange;
use kube::Client;

use crate::{
    cluster::api::{fields, index::Index, watch},
    workload::pod::LimitRule,
};

pub async fn follow(client: Client, ranges: Arc<Index<Vec<LimitRule>>>) -> Infallible {
    let events = watch::objects(fields::LIMIT_RANGE.all::<LimitRange>(&client), watch::all());
    ranges.follow(events, |range| Some(LimitRule::all_of(&range))).for_each(|_| ready(())).await;
    std::future::pending().await
}
