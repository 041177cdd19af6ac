//! Everything that holds the workload roots, and so has a say in how fast they can change.

use std::{future::ready, time::Duration};

use futures::TryStreamExt;
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Secret;
use kube::{Api, Client, api::ListParams};

use super::{
    Result, ca_bundles, certificate_apis::CertificateApis, listed, namespaces, service_secrets, slim::Slim,
};
use crate::{
    config::Config, pki::Cert, wellknown::CLUSTER_TRUST_BUNDLE, workload::record::CertificateRecord,
};

#[derive(Clone)]
pub struct Consumers {
    client: Client,
    /// `None` if there are no Secrets for Services.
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

    /// Those that don't have these roots yet. Secrets are left to [`Self::old_certs_in_use_until`], so that a team that
    /// makes its own immutable can't hold up the cluster.
    pub async fn behind(&self, apis: &CertificateApis, roots: &[Cert]) -> Result<Vec<String>> {
        let mut behind = namespaces::lacking(&self.client, roots, usize::MAX).await?;
        behind.extend(self.others_behind(apis, roots).await?);
        Ok(behind)
    }

    /// Whether nobody is [behind](Self::behind). A rotation keeps asking, so it stops at the first one.
    pub async fn all_have(&self, apis: &CertificateApis, roots: &[Cert]) -> Result<bool> {
        Ok(!namespaces::any_lacking(&self.client, roots).await?
            && self.others_behind(apis, roots).await?.is_empty())
    }

    async fn others_behind(&self, apis: &CertificateApis, roots: &[Cert]) -> Result<Vec<String>> {
        let mut behind = Vec::new();
        if !apis.has_trust_bundle(&self.client, roots).await? {
            behind.push(format!("ClusterTrustBundle {CLUSTER_TRUST_BUNDLE}"));
        }
        if self.ca_bundles {
            behind.extend(ca_bundles::stale(&self.client, roots).await?);
        }
        Ok(behind)
    }

    /// An app that never reloads keeps what is in its Secret today until that certificate expires.
    pub async fn old_certs_in_use_until(&self) -> Result<Option<Timestamp>> {
        let Some(longest) = self.longest_secret else { return Ok(None) };
        let enabled = namespaces::enabled(&self.client).await?;
        let end = |Slim { metadata, .. }: Slim<Secret>| {
            let issued = CertificateRecord::read(metadata.annotations.as_ref()).issued?;
            enabled.contains(&metadata.namespace?).then_some(issued.not_after)
        };
        let ours = ListParams::default().labels(&service_secrets::selector());
        let latest = listed(Api::all(self.client.clone()), ours)
            .try_fold(None, |latest, secret| ready(Ok(end(secret).max(latest))))
            .await?;
        // A Secret's owner can edit its record.
        Ok(latest.map(|latest| latest.min(Timestamp::now() + longest)))
    }
}
