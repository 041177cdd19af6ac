//! The roots of `trust`, some of which are in a ConfigMap.

use futures::{Stream, StreamExt, stream};
use k8s_openapi::api::core::v1::ConfigMap;
use kube::Api;

use super::Keeper;
use crate::{
    cluster::{self, api::watch, bundle::Bundle, events::Events},
    config::Trust,
    pki::Cert,
};

#[derive(Default)]
pub struct AdditionalRoots {
    fixed: Vec<Cert>,
    found: Vec<Cert>,
    config_map: Option<(Api<ConfigMap>, String, Events)>,
}

impl AdditionalRoots {
    /// It starts from the roots that were published, so that a restart does not remove one whose entry is invalid.
    pub async fn read(Keeper { client, store, events, .. }: &Keeper, trust: &Trust) -> cluster::Result<Self> {
        let mut roots = Self { fixed: trust.roots(), ..Self::default() };
        if let Some(name) = trust.config_map.clone() {
            roots.config_map =
                Some((Api::namespaced(client.clone(), &store.namespace), name, events.clone()));
            roots.found =
                Bundle::read(client, &store.namespace).await?.unwrap_or_default().additional_roots();
            roots.refresh().await?;
        }
        Ok(roots)
    }

    pub(super) fn all(&self) -> Vec<Cert> {
        [&self.fixed[..], &self.found].concat()
    }

    pub(super) fn changes(&self) -> impl Stream<Item = ()> + use<> {
        stream::iter(self.config_map.as_ref().map(|(api, name, _)| watch::changes(api.clone(), name)))
            .flatten()
    }

    /// If an entry is invalid, the last roots are kept, and those of the valid entries are added to them.
    pub(super) async fn refresh(&mut self) -> cluster::Result<()> {
        let Some((api, name, events)) = &self.config_map else { return Ok(()) };
        let (mut roots, problem) = Trust::read(name, api.get_opt(name).await?);
        if let Some(problem) = problem {
            events.warning("AdditionalRootsUnusable", &problem.to_string()).await;
            roots.retain(|root| !self.found.contains(root));
            roots.splice(..0, self.found.clone());
        }
        self.found = roots;
        Ok(())
    }
}
