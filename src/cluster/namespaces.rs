//! The namespaces that have opted in.

use std::{collections::BTreeSet, convert::Infallible, future::ready, sync::Arc};

use futures::{Stream, StreamExt, TryStreamExt};
use k8s_openapi::api::core::v1::Namespace;
use kube::{
    Client,
    api::ListParams,
    core::{ObjectMeta, PartialObjectMeta},
};
use kube_runtime::watcher::Event;

use super::{
    Result,
    api::{
        fields,
        index::{Index, Key},
        pager::listed,
        watch,
    },
};
use crate::{
    policy::{self, ClosedNamespace, value_of},
    wellknown::{ENABLED_LABEL, ENABLED_SELECTOR},
};

/// The enabled namespaces as a watch shows them, which saves a call for each of a pod's certificates.
#[derive(Clone, Default)]
pub struct EnabledNamespaces(Arc<Index<()>>);

impl EnabledNamespaces {
    pub async fn follow(self, client: Client) -> Infallible {
        self.0.follow(watch_enabled(&client), |_| Some(())).count().await;
        std::future::pending().await
    }

    /// A refusal still asks the API server, since the label may have been added a moment ago.
    pub async fn check_open(
        &self,
        client: &Client,
        name: &str,
        own_namespace: &str,
    ) -> Result<Result<(), ClosedNamespace>> {
        if self.0.get(&Key::new("", name)).is_some() && !policy::is_exempt(name, own_namespace) {
            return Ok(Ok(()));
        }
        check_open(client, name, own_namespace).await
    }
}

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
