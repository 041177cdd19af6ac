//! Reads the fields of pods that Gatehouse needs, and writes the record of their certificates.

use std::pin::pin;

use futures::{Stream, TryStreamExt};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::{Pod as WholePod, PodCondition};
use kube::{
    Client,
    api::{GetParams, ListParams, Patch, PostParams},
    core::{self, PartialObjectMeta},
};
use serde::{
    Deserialize,
    de::{DeserializeOwned, IgnoredAny},
};
use serde_json::{Value, json, value::RawValue};

use super::{
    ClusterError,
    api::{
        fields,
        index::Key,
        pager::{listed, paged},
        patch,
    },
    found,
};
use crate::{
    pki::PodRef,
    wellknown::RECORDED_LABEL,
    workload::{annotations, pod::Pod},
};

/// The field selector for pods that are running or about to.
pub const UNFINISHED: &str = "status.phase!=Succeeded,status.phase!=Failed";

/// The condition that says that the pod is ready, if it is.
pub fn readiness(pod: &WholePod) -> Option<&PodCondition> {
    pod.status.as_ref()?.conditions.as_ref()?.iter().find(|it| it.type_ == "Ready" && it.status == "True")
}

/// The label selector for pods that have a record of their certificate.
pub fn recorded() -> String {
    format!("{RECORDED_LABEL}=true")
}

/// The metadata of every unfinished pod that has a record.
pub fn records(client: &Client) -> impl Stream<Item = Result<PartialObjectMeta<WholePod>, ClusterError>> {
    listed(fields::RECORD.all(client), ListParams::default().labels(&recorded()).fields(UNFINISHED))
}

/// Reads what a certificate for the pod depends on, and none of its containers. The names must be valid.
pub async fn get(client: &Client, namespace: &str, name: &str) -> Result<Option<Pod>, ClusterError> {
    read(&fields::POD.client(client), namespace, name).await
}

/// Also returns the full pod, for the CLI. Both are needed: the full type is that of the oldest supported
/// Kubernetes, and lacks newer fields that our own type reads.
pub async fn get_whole(
    client: &Client,
    namespace: &str,
    name: &str,
) -> Result<Option<(Pod, WholePod)>, ClusterError> {
    let json: Option<Value> = read(client, namespace, name).await?;
    json.map(|json| Ok((Pod::deserialize(&json)?, WholePod::deserialize(&json)?))).transpose()
}

/// Hands over each pod of a namespace, or of all, reading a page at a time.
pub async fn for_each(
    client: &Client,
    namespace: Option<&str>,
    mut visit: impl FnMut(Pod),
) -> Result<(), ClusterError> {
    let fetch = async |params| Ok(client.request(collection(namespace).list(&params)?).await?);
    let mut pods = pin!(paged::<Box<RawValue>, _>(ListParams::default(), fetch));
    while let Some(pod) = pods.try_next().await? {
        // A pod past our limits was never admitted with a certificate, and must not hide the others.
        serde_json::from_str(pod.get()).map(&mut visit).ok();
    }
    Ok(())
}

/// Merges labels and annotations through the status subresource, which can't touch the spec.
pub async fn patch_metadata(client: &Client, pod: &PodRef, mut metadata: Value) -> Result<(), ClusterError> {
    // With the UID, the write fails on a successor of the same name.
    metadata["uid"] = pod.uid.as_str().into();
    let api = fields::IDENTITY.within::<PartialObjectMeta<WholePod>>(client, &pod.namespace);
    api.patch_status(&pod.name, &patch::params(), &Patch::Merge(json!({"metadata": metadata}))).await?;
    Ok(())
}

/// Asks the pod's agent for a new key and certificate, as `gatehouse renew` does.
pub async fn ask_to_renew(client: &Client, Key { namespace, name }: &Key) -> Result<(), ClusterError> {
    let request = json!({"metadata": {"annotations": {annotations::RENEW: Timestamp::now()}}});
    let api = fields::IDENTITY.within::<PartialObjectMeta<WholePod>>(client, namespace);
    found(api.patch_status(name, &patch::params(), &Patch::Merge(request)).await).map(drop)
}

/// The API server answers 429 if a disruption budget forbids it for now.
pub async fn evict(client: &Client, pod: &PodRef, is_dry_run: bool) -> Result<(), ClusterError> {
    let eviction = json!({
        "apiVersion": "policy/v1",
        "kind": "Eviction",
        "metadata": {"name": pod.name},
        "deleteOptions": {"preconditions": {"uid": pod.uid}},
    });
    let params = PostParams { dry_run: is_dry_run, ..PostParams::default() };
    let request = collection(Some(&pod.namespace)).create_subresource(
        "eviction",
        &pod.name,
        &params,
        eviction.to_string().into(),
    )?;
    found(client.request::<IgnoredAny>(request).await).map(drop)
}

async fn read<T: DeserializeOwned>(
    client: &Client,
    namespace: &str,
    name: &str,
) -> Result<Option<T>, ClusterError> {
    found(client.request(collection(Some(namespace)).get(name, &GetParams::default())?).await)
}

fn collection(namespace: Option<&str>) -> core::Request {
    core::Request::new(
        namespace.map_or("/api/v1/pods".into(), |name| format!("/api/v1/namespaces/{name}/pods")),
    )
}
