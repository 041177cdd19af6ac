//! Reads a list with only one page of it in memory at a time.

use std::fmt::Debug;

use futures::{Stream, TryStreamExt, stream};
use kube::{
    Api,
    api::{ListParams, ObjectList},
};
use serde::de::DeserializeOwned;

use super::error::ClusterError;

/// A list takes this many times the memory that a shape keeps of one object.
pub const PAGE_SIZE: u32 = 100;

pub fn listed<K: Clone + DeserializeOwned + Debug>(
    api: Api<K>,
    params: ListParams,
) -> impl Stream<Item = Result<K, ClusterError>> {
    paged(params, move |params| {
        let api = api.clone();
        async move { Ok(api.list(&params).await?) }
    })
}

/// Calls `fetch` for each page.
pub fn paged<T: Clone, F: Future<Output = Result<ObjectList<T>, ClusterError>>>(
    params: ListParams,
    fetch: impl Fn(ListParams) -> F,
) -> impl Stream<Item = Result<T, ClusterError>> {
    let first = ListParams { limit: params.limit.or(Some(PAGE_SIZE)), ..params };
    let pages = stream::try_unfold(Some(first), move |params| {
        let request = params.map(|params| (fetch(params.clone()), params));
        async move {
            let Some((page, params)) = request else { return Ok::<_, ClusterError>(None) };
            let page = page.await?;
            let token = page.metadata.continue_.filter(|token| !token.is_empty());
            Ok(Some((
                stream::iter(page.items.into_iter().map(Ok)),
                token.map(|it| params.continue_token(&it)),
            )))
        }
    });
    pages.try_flatten()
}
