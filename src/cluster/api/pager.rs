//! Reads a list with only one page of it in memory at a time.

use std::fmt::Debug;

use futures::{Stream, TryStreamExt, stream};
use kube::{
    Api,
    api::{ListParams, ObjectList},
};
use serde::de::DeserializeOwned;

use super::error::Result;

/// A list takes this many times the memory that a shape keeps of one object.
pub const PAGE_SIZE: u32 = 100;

pub fn listed<K: Clone + DeserializeOwned + Debug>(
    api: Api<K>,
    params: ListParams,
) -> impl Stream<Item = Result<K>> {
    paged(params, move |params| {
        let api = api.clone();
        async move { Ok(api.list(&params).await?) }
    })
}

/// Calls `fetch` for each page.
pub fn paged<T: Clone, F: Future<Output = Result<ObjectList<T>>>>(
    params: ListParams,
    fetch: impl Fn(ListParams) -> F,
) -> impl Stream<Item = Result<T>> {
    let first = ListParams { limit: params.limit.or(Some(PAGE_SIZE)), ..params };
    let pages = stream::try_unfold(Some(first), move |params| {
        let request = params.map(|params| (fetch(params.clone()), params));
        async move {
            let Some((page, params)) = request else { return Result::<_>::Ok(None) };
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
