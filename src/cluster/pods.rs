//! Reads the fields of pods that Gatehouse needs, and writes the record of their certificates.

use http::header::ACCEPT;
use k8s_openapi::api::core::v1::Pod as WholePod;
use kube::{
    Client,
    api::{GetParams, ListParams, Patch},
    core::{self, ListMeta},
};
use serde::{Deserialize, de::IgnoredAny};
use serde_json::{Value, json};

use super::{
    PAGE_SIZE, Result,
    api::{patch, raw::send},
    found,
};
use crate::{pki::PodRef, workload::pod::Pod};

#[derive(Deserialize)]
struct Page {
    metadata: ListMeta,
    items: Vec<Box<serde_json::value::RawValue>>,
}

/// The names must be valid.
pub async fn get(client: &Client, namespace: &str, name: &str) -> Result<Option<Pod>> {
    found(send(client, collection(Some(namespace)).get(name, &GetParams::default())?).await)
}

/// Also returns the full pod, for the CLI. Both are needed: the full type is that of the oldest supported
/// Kubernetes, and lacks newer fields that our own type reads.
pub async fn get_whole(client: &Client, namespace: &str, name: &str) -> Result<Option<(Pod, WholePod)>> {
    let json: Option<Value> =
        found(send(client, collection(Some(namespace)).get(name, &GetParams::default())?).await)?;
    json.map(|json| Ok((Pod::deserialize(&json)?, WholePod::deserialize(&json)?))).transpose()
}

/// Hands over each pod of a namespace, or of all, reading a page at a time.
pub async fn for_each(client: &Client, namespace: Option<&str>, mut visit: impl FnMut(Pod)) -> Result<()> {
    let mut params = ListParams::default().limit(PAGE_SIZE);
    loop {
        let page: Page = send(client, collection(namespace).list(&params)?).await?;
        // A pod past our limits was never admitted with a certificate, and must not hide the others.
        page.items.iter().filter_map(|pod| serde_json::from_str(pod.get()).ok()).for_each(&mut visit);
        params.continue_token = page.metadata.continue_.filter(|token| !token.is_empty());
        if params.continue_token.is_none() {
            return Ok(());
        }
    }
}

/// Merges labels and annotations through the status subresource, which can't touch the spec.
pub async fn patch_metadata(client: &Client, pod: &PodRef, mut metadata: Value) -> Result<()> {
    // With the UID, the write fails on a successor of the same name.
    metadata["uid"] = pod.uid.as_str().into();
    let params = patch::params();
    let patch = Patch::Merge(json!({"metadata": metadata}));
    let mut request =
        collection(Some(&pod.namespace)).patch_subresource("status", &pod.name, &params, &patch)?;
    let metadata_only = "application/json;as=PartialObjectMetadata;g=meta.k8s.io;v=v1";
    request.headers_mut().insert(ACCEPT, http::HeaderValue::from_static(metadata_only));
    send::<IgnoredAny>(client, request).await.map(drop)
}

fn collection(namespace: Option<&str>) -> core::Request {
    core::Request::new(
        namespace.map_or("/api/v1/pods".into(), |name| format!("/api/v1/namespaces/{name}/pods")),
    )
}
