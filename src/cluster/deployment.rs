//! The operator's own Deployment, and which of its rollouts a replica belongs to.

use k8s_openapi::api::{
    apps::v1::{Deployment, ReplicaSet},
    core::v1::Pod,
};
use kube::{Api, Client, core::ObjectMeta};

use super::ClusterError;
use crate::{
    policy::{annotation, registration::Rollout},
    wellknown::Installation,
};

pub async fn uid(
    client: &Client,
    Installation { namespace, name }: &Installation,
) -> Result<Option<String>, ClusterError> {
    Ok(Api::<Deployment>::namespaced(client.clone(), namespace).get_metadata(name).await?.metadata.uid)
}

/// Returns `None` outside a Deployment. A rollback reuses the old ReplicaSet, but gives it the Deployment's newest
/// revision.
pub async fn rollout(
    client: &Client,
    namespace: &str,
    pod: Option<&str>,
) -> Result<Option<Rollout>, ClusterError> {
    let Some(pod) = pod else { return Ok(None) };
    let pod = Api::<Pod>::namespaced(client.clone(), namespace).get_metadata(pod).await?;
    let Some(replica_set) = owner(&pod.metadata, "ReplicaSet") else { return Ok(None) };
    let own = Api::<ReplicaSet>::namespaced(client.clone(), namespace).get_metadata(&replica_set).await?;
    let Some(deployment) = owner(&own.metadata, "Deployment") else { return Ok(None) };
    let deployment =
        Api::<Deployment>::namespaced(client.clone(), namespace).get_metadata(&deployment).await?;

    let revision = |object| annotation(object, "deployment.kubernetes.io/revision")?.parse::<u64>().ok();
    // The ReplicaSet gets its revision a moment before the Deployment does.
    Ok(Some(Rollout { replica_set, is_current: revision(&own.metadata) >= revision(&deployment.metadata) }))
}

/// This goes by the owner reference, since the name of a pod is cut short when its ReplicaSet's is long.
pub async fn replica_set_of(
    client: &Client,
    namespace: &str,
    pod: &str,
) -> Result<Option<String>, ClusterError> {
    let pod = Api::<Pod>::namespaced(client.clone(), namespace).get_metadata_opt(pod).await?;
    Ok(pod.and_then(|pod| owner(&pod.metadata, "ReplicaSet")))
}

fn owner(object: &ObjectMeta, kind: &str) -> Option<String> {
    object.owner_references.iter().flatten().find(|owner| owner.kind == kind).map(|owner| owner.name.clone())
}
