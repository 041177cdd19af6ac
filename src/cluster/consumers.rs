//! What holds the workload roots beside the trust bundles, and so has a say in how fast they can change.

use std::{pin::pin, time::Duration};

use futures::TryStreamExt;
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Secret;
use kube::{Client, ResourceExt};

use super::{ClusterError, api::fields, ca_bundles, certificate_apis::CertificateApis, namespaces, secrets};
use crate::{
    ca::{
        Ca,
        holdup::{Holdup, LastingSecret},
    },
    config::Config,
    pki::Cert,
    workload::secret,
};

#[derive(Clone)]
pub struct Consumers {
    client: Client,
    /// This is `None` if there are no Secrets for Services.
    longest_secret: Option<Duration>,
    ca_bundles: bool,
}

impl Consumers {
    pub fn new(client: &Client, config: &Config) -> Self {
        Self {
            client: client.clone(),
            longest_secret: config.has_service_secrets().then(|| config.secret_lifetimes(false).max),
            ca_bundles: config.ca_injection.enabled,
        }
    }

    /// The cluster-wide objects that don't have these roots yet. The ClusterTrustBundle needs only those that are
    /// `signing`, since the API server may refuse another for good.
    pub async fn behind(
        &self,
        apis: &CertificateApis,
        roots: &[Cert],
        signing: &[Cert],
    ) -> Result<Vec<Holdup>, ClusterError> {
        let mut behind = Vec::new();
        if !apis.has_trust_bundle(&self.client, signing).await? {
            behind.push(Holdup::ClusterTrustBundle);
        }
        if self.ca_bundles {
            behind.extend(ca_bundles::stale(&self.client, roots).await?.into_iter().map(Holdup::CaBundle));
        }
        Ok(behind)
    }

    /// Finds the renewed Secret whose certificate from `ca` expires last.
    pub async fn lasting_secret(&self, ca: &Ca) -> Result<Option<LastingSecret>, ClusterError> {
        let Some(longest) = self.longest_secret else { return Ok(None) };
        let (enabled, now) = (namespaces::enabled(&self.client).await?, Timestamp::now());
        // The pages are small, because a chain can be large.
        let mut secrets = pin!(secrets::renewed::<Secret>(fields::SECRET_CHAIN.all(&self.client), 10));
        let mut latest: Option<LastingSecret> = None;
        while let Some(secret) = secrets.try_next().await? {
            let namespace = secret.namespace().unwrap_or_default();
            if enabled.contains(&namespace)
                && let Some(until) =
                    secret::issued_until(&secret, ca, latest.as_ref().map_or(now, |it| it.until))
            {
                latest = Some(LastingSecret { name: format!("{namespace}/{}", secret.name_any()), until });
            }
        }
        Ok(latest.map(|latest| LastingSecret { until: latest.until.min(now + longest), ..latest }))
    }
}
