//! Adds the roots of `trust` to the issuer's, and follows the ConfigMap that holds some of them.

use std::{convert::Infallible, pin::pin, sync::Arc};

use futures::{StreamExt, stream};
use k8s_openapi::api::core::v1::ConfigMap;
use kube::{Api, Client};
use kube_runtime::watcher::watch_object;
use tokio::sync::watch;

use crate::{
    cluster::{self, api::watch::logged, bundle::Bundle, events::Events},
    config::Trust,
    issuer::LiveIssuer,
    pki::Cert,
    wellknown::Installation,
};

pub struct AdditionalRoots {
    api: Api<ConfigMap>,
    name: Option<String>,
    fixed: Vec<Cert>,
    events: Events,
}

impl AdditionalRoots {
    pub fn new(client: &Client, installation: &Installation, trust: &Trust, events: &Events) -> Self {
        Self {
            api: Api::namespaced(client.clone(), &installation.namespace),
            name: trust.config_map.clone(),
            fixed: trust.roots(),
            events: events.clone(),
        }
    }

    /// Call this before anything is published, so that a restart does not briefly remove a root.
    pub async fn read(&self) -> cluster::Result<Vec<Cert>> {
        let Some(name) = &self.name else { return Ok(Vec::new()) };
        let map = self.api.get_opt(name).await?;
        let (client, namespace) = (self.api.clone().into_client(), self.api.namespace().unwrap_or_default());
        let published = Bundle::read(&client, namespace).await?.unwrap_or_default().additional_roots();
        Ok(self.parse(name, map, published).await)
    }

    /// The issuer with these roots, and the job that keeps it current.
    pub fn add_to(
        self,
        mut issuer: LiveIssuer,
        mut found: Vec<Cert>,
    ) -> (LiveIssuer, impl Future<Output = Infallible>) {
        let current = watch::Sender::new(Arc::new(
            issuer.borrow_and_update().with_additional_roots(self.fixed.iter().chain(&found)),
        ));
        let combined = current.subscribe();
        let follow = async move {
            let watch = self
                .name
                .as_ref()
                .map(|name| logged(name, watch_object(self.api.clone(), name)).map(move |map| (name, map)));
            let mut versions = pin!(stream::iter(watch).flatten());
            loop {
                tokio::select! {
                    Some((name, map)) = versions.next() => match self.parse(name, map, found.clone()).await {
                        roots if roots == found => continue,
                        roots => found = roots,
                    },
                    Ok(()) = issuer.changed() => {}
                    else => return std::future::pending().await,
                }
                current.send_replace(Arc::new(
                    issuer.borrow_and_update().with_additional_roots(self.fixed.iter().chain(&found)),
                ));
            }
        };
        (combined, follow)
    }

    /// If an entry is invalid, the roots in `last` are kept, and those of the valid entries are added to them.
    async fn parse(&self, name: &str, map: Option<ConfigMap>, last: Vec<Cert>) -> Vec<Cert> {
        let (mut roots, problem) = Trust::read(name, map);
        if let Some(problem) = problem {
            self.events.warning("AdditionalRootsUnusable", &problem.to_string()).await;
            roots.retain(|root| !last.contains(root));
            roots.splice(..0, last);
        }
        roots
    }
}
