//! The namespaces that have opted in.

use std::{collections::BTreeSet, future::ready};

use futures::{Stream, TryStreamExt};
use k8s_openapi::api::core::v1::Namespace;
use kube::{
    Client,
    api::ListParams,
    core::{ObjectMeta, PartialObjectMeta},
};
use kube_runtime::watcher::Event;

use super::{
    Result,
    api::{fields, pager::listed, watch},
};
use crate::{
    policy::{self, ClosedNamespace, value_of},
    wellknown::{ENABLED_LABEL, ENABLED_SELECTOR},
};

/// Read live, so that taking the label off has effect at once.
pub async fn is_enabled(client: &Client, name: &str) -> Result<bool> {
    let namespace = fields::NAMESPACE.all::<Namespace>(client).get_metadata_opt(name).await?;
    let (key, value) = ENABLED_LABEL;
    Ok(namespace.is_some_and(|it| value_of(it.metadata.labels.as_ref(), key) == Some(value)))
}

/// Whether pods in the namespace get certificates, and if not, why.
pub async fn check_open(
    client: &Client,
    name: &str,
    own_namespace: &str,
) -> Result<Result<(), ClosedNamespace>> {
    if policy::is_exempt(name, own_namespace) {
        return Ok(Err(ClosedNamespace::Exempt(name.into())));
    }
    check_open_to_secrets(client, name, own_namespace).await
}

/// The same for Secrets, which `kube-system` may have too, since no pod's creation waits for one.
pub async fn check_open_to_secrets(
    client: &Client,
    name: &str,
    own_namespace: &str,
) -> Result<Result<(), ClosedNamespace>> {
    Ok(if name == own_namespace {
        Err(ClosedNamespace::Own(name.into()))
    } else if is_enabled(client, name).await? {
        Ok(())
    } else {
        Err(ClosedNamespace::NotEnabled(name.into()))
    })
}

/// Leaves out those that are being deleted.
pub async fn enabled(client: &Client) -> Result<BTreeSet<String>> {
    let name = |namespace: PartialObjectMeta<Namespace>| {
        let ObjectMeta { name, deletion_timestamp, .. } = namespace.metadata;
        ready(Ok(name.filter(|_| deletion_timestamp.is_none())))
    };
    listed(fields::IDENTITY.all(client), ListParams::default().labels(ENABLED_SELECTOR))
        .try_filter_map(name)
        .try_collect()
        .await
}

pub fn watch_enabled(client: &Client) -> impl Stream<Item = Event<PartialObjectMeta<Namespace>>> {
    watch::objects(fields::IDENTITY.all(client), watch::all().labels(ENABLED_SELECTOR))
}
