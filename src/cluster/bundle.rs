//! The trust bundles. A team can edit its namespace's bundle, so that says only what its pods trust. The copy in the
//! operator's namespace is the record of what was published.

use std::{
    collections::{BTreeMap, BTreeSet},
    future::ready,
    pin::pin,
};

use futures::{Stream, TryStreamExt};
use k8s_openapi::api::core::v1::ConfigMap;
use kube::{Client, api::ListParams};

use super::{
    ClusterError,
    api::{fields, pager::listed, shape::digest},
    namespaces,
};
use crate::{
    pki::{Cert, sha256_hex},
    wellknown::{ADDITIONAL_ROOTS_KEY, BUNDLE_CONFIG_MAP, BUNDLE_KEY, PEM_KEYS},
};

/// The entries that Gatehouse writes.
#[derive(Clone, Default)]
pub struct Bundle(pub BTreeMap<String, String>);

impl Bundle {
    pub async fn read(client: &Client, namespace: &str) -> Result<Option<Self>, ClusterError> {
        let map = fields::BUNDLE.within::<ConfigMap>(client, namespace).get_opt(BUNDLE_CONFIG_MAP).await?;
        Ok(map.map(|map| Self(map.data.unwrap_or_default())))
    }

    pub fn entry(&self, key: &str) -> &str {
        self.0.get(key).map_or("", String::as_str)
    }

    /// All the roots that pods are told to trust.
    pub fn roots(&self) -> Vec<Cert> {
        certs(self.entry(BUNDLE_KEY))
    }

    /// The issuer's roots, without the additional ones.
    pub fn own_roots(&self) -> Vec<Cert> {
        let all = self.entry(BUNDLE_KEY);
        certs(all.strip_suffix(self.entry(ADDITIONAL_ROOTS_KEY)).unwrap_or(all))
    }

    pub fn additional_roots(&self) -> Vec<Cert> {
        certs(self.entry(ADDITIONAL_ROOTS_KEY))
    }

    /// Returns the same value as [`checksum`] does for a ConfigMap with these entries.
    pub fn checksum(&self) -> String {
        let mut entries = self.0.clone();
        for (_, text) in entries.iter_mut().filter(|(key, _)| PEM_KEYS.contains(&key.as_str())) {
            *text = digest(text);
        }
        checksum(&ConfigMap { data: Some(entries), ..ConfigMap::default() })
    }
}

/// The checksum of a bundle that was read through [`fields::BUNDLE_DIGESTS`].
pub fn checksum(bundle: &ConfigMap) -> String {
    sha256_hex(serde_json::json!(bundle.data).to_string().as_bytes())
}

/// The field selector for the bundles among all ConfigMaps.
pub fn selector() -> String {
    format!("metadata.name={BUNDLE_CONFIG_MAP}")
}

/// Returns the `namespaces` whose bundle doesn't have exactly `roots`, or, if `roots` is empty, that have no bundle.
pub async fn lacking(
    client: &Client,
    namespaces: &[String],
    roots: &[Cert],
) -> Result<Vec<String>, ClusterError> {
    let (mut lacking, wanted) = (BTreeSet::from_iter(namespaces), digest(&Cert::bundle(roots)));
    let mut bundles = pin!(all(client));
    while let Some(ConfigMap { metadata, data, .. }) = bundles.try_next().await? {
        if roots.is_empty() || data.is_some_and(|data| data.get(BUNDLE_KEY) == Some(&wanted)) {
            lacking.remove(&metadata.namespace.unwrap_or_default());
        }
    }
    Ok(lacking.into_iter().cloned().collect())
}

/// Finds a namespace whose pods may trust an earlier CA. Only enabled namespaces and the operator's own count.
pub async fn any_holder(client: &Client, own_namespace: &str) -> Result<Option<String>, ClusterError> {
    let enabled = namespaces::enabled(client).await?;
    let holders = all(client).try_filter_map(|bundle| ready(Ok(bundle.metadata.namespace)));
    match pin!(holders.try_filter(|namespace| ready(enabled.contains(namespace)))).try_next().await? {
        None => Ok(Bundle::read(client, own_namespace).await?.map(|_| own_namespace.into())),
        found => Ok(found),
    }
}

fn all(client: &Client) -> impl Stream<Item = Result<ConfigMap, ClusterError>> {
    listed(fields::BUNDLE_DIGESTS.all(client), ListParams::default().fields(&selector()))
}

fn certs(pem: &str) -> Vec<Cert> {
    Cert::all_from_pem(pem.as_bytes()).unwrap_or_default()
}
