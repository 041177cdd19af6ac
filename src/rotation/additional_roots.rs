//! The roots of `trust`, some of which are in a ConfigMap.

use futures::{Stream, StreamExt, stream};
use k8s_openapi::api::core::v1::ConfigMap;
use kube::Api;

use super::Keeper;
use crate::{
    cluster::{ClusterError, api::watch, bundle::Bundle, events::Events},
    config::Trust,
    pki::Cert,
};

const MAX_EVENTS: usize = 10;

pub struct AdditionalRoots {
    trust: Trust,
    maps: Api<ConfigMap>,
    events: Events,
    published: Vec<Cert>,
}

impl AdditionalRoots {
    /// It starts from the roots that were published, so that a restart does not remove one whose entry is invalid.
    pub async fn read(
        Keeper { client, store, events, .. }: &Keeper,
        trust: &Trust,
    ) -> Result<Self, ClusterError> {
        let maps = Api::namespaced(client.clone(), &store.namespace);
        let mut roots = Self { trust: trust.clone(), maps, events: events.clone(), published: Vec::new() };
        if trust.is_set() {
            roots.published =
                Bundle::read(client, &store.namespace).await?.unwrap_or_default().additional_roots();
            roots.refresh().await?;
        }
        Ok(roots)
    }

    pub(super) fn all(&self) -> &[Cert] {
        &self.published
    }

    pub(super) fn changes(&self) -> impl Stream<Item = ()> + use<> {
        stream::iter(self.trust.config_map.as_ref().map(|name| watch::changes(self.maps.clone(), name)))
            .flatten()
    }

    pub(super) async fn refresh(&mut self) -> Result<(), ClusterError> {
        let map = match &self.trust.config_map {
            Some(name) => self.maps.get_opt(name).await?,
            None => None,
        };
        let found = self.trust.read(map, &self.published);
        for problem in found.faults.iter().chain(&found.warnings).take(MAX_EVENTS) {
            self.events.warning("AdditionalRootsUnusable", problem).await;
        }
        self.published = found.roots;
        Ok(())
    }
}
