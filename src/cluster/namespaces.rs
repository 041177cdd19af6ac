//! The namespaces that have opted in.

use std::{collections::BTreeSet, convert::Infallible, future::ready, sync::Arc, time::Duration};

use futures::{Stream, StreamExt, TryStreamExt};
use k8s_openapi::api::core::v1::Namespace;
use kube::{
    Client,
    api::ListParams,
    core::{ObjectMeta, PartialObjectMeta},
};
use kube_runtime::watcher::Event;
use tokio::time::sleep;

use super::{
    ClusterError,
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

const RELIST_PAUSE: Duration = Duration::from_secs(5);

/// The enabled namespaces as a watch shows them, which saves a call for each of a pod's certificates.
#[derive(Clone, Default)]
pub struct EnabledNamespaces(Arc<Index<()>>);

impl EnabledNamespaces {
    pub async fn follow(self, client: Client) -> Infallible {
        loop {
            let enabled = watch::all().labels(ENABLED_SELECTOR);
            self.follow_until_error(watch::with_failures(fields::IDENTITY.all(&client), enabled)).await;
            sleep(RELIST_PAUSE).await;
        }
    }

    /// A watch that fails could miss a label's removal, so every check then asks the API server.
    async fn follow_until_error(
        &self,
        events: impl Stream<Item = Option<Event<PartialObjectMeta<Namespace>>>>,
    ) {
        self.0.follow(events.scan((), |(), event| ready(event)), |_| Some(())).count().await;
        self.0.clear();
    }

    /// A refusal still asks the API server, since the label may have been added a moment ago.
    pub async fn check_open(
        &self,
        client: &Client,
        name: &str,
        own_namespace: &str,
    ) -> Result<Result<(), ClosedNamespace>, ClusterError> {
        if self.0.get(&Key::new("", name)).is_some() && !policy::is_exempt(name, own_namespace) {
            return Ok(Ok(()));
        }
        check_open(client, name, own_namespace).await
    }
}

pub async fn is_enabled(client: &Client, name: &str) -> Result<bool, ClusterError> {
    let namespace = fields::NAMESPACE.all::<Namespace>(client).get_metadata_opt(name).await?;
    let (key, value) = ENABLED_LABEL;
    Ok(namespace.is_some_and(|it| value_of(it.metadata.labels.as_ref(), key) == Some(value)))
}

/// Whether pods in the namespace get certificates, and if not, why.
pub async fn check_open(
    client: &Client,
    name: &str,
    own_namespace: &str,
) -> Result<Result<(), ClosedNamespace>, ClusterError> {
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
) -> Result<Result<(), ClosedNamespace>, ClusterError> {
    Ok(if name == own_namespace {
        Err(ClosedNamespace::Own(name.into()))
    } else if is_enabled(client, name).await? {
        Ok(())
    } else {
        Err(ClosedNamespace::NotEnabled(name.into()))
    })
}

/// Leaves out those that are being deleted.
pub async fn enabled(client: &Client) -> Result<BTreeSet<String>, ClusterError> {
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

#[cfg(test)]
mod tests {
    use futures::{FutureExt, channel::mpsc};
    use kube::core::PartialObjectMetaExt;

    use super::*;

    #[test]
    fn forgets_every_namespace_when_the_watch_fails() {
        let namespaces = EnabledNamespaces::default();
        let (send, events) = mpsc::unbounded();
        let mut following = Box::pin(namespaces.follow_until_error(events));
        let shop = ObjectMeta { name: Some("shop".into()), ..ObjectMeta::default() };

        send.unbounded_send(Some(Event::Apply(shop.into_response_partial()))).unwrap();
        assert_eq!(following.as_mut().now_or_never(), None);
        assert_eq!(namespaces.0.keys(), [Key::new("", "shop")]);

        send.unbounded_send(None).unwrap();
        assert_eq!(following.now_or_never(), Some(()));
        assert_eq!(namespaces.0.keys(), []);
    }
}
