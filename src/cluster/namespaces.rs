//! The namespaces that have opted in, and their trust bundles.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet, HashSet},
    future::ready,
    pin::pin,
    sync::Arc,
};

use futures::{Stream, StreamExt, TryStreamExt};
use k8s_openapi::api::core::v1::Namespace;
use kube::{Api, Client, api::ListParams, core::ObjectMeta};

use super::{
    Result,
    bundle::{self, Bundle},
    listed,
    slim::{LARGE_PAGE_SIZE, Slim},
};
use crate::{
    pki::Cert,
    policy::{self, ClosedNamespace, value_of},
    wellknown::{ADDITIONAL_ROOTS_KEY, BUNDLE_CONFIG_MAP, BUNDLE_KEY, ENABLED_LABEL, ENABLED_SELECTOR},
};

/// Read live, so that taking the label off has effect at once.
pub async fn is_enabled(client: &Client, name: &str) -> Result<bool> {
    Ok(metadata_if_enabled(client, name).await?.is_some())
}

async fn metadata_if_enabled(client: &Client, name: &str) -> Result<Option<ObjectMeta>> {
    let namespace = Api::<Namespace>::all(client.clone()).get_metadata_opt(name).await?;
    let (key, value) = ENABLED_LABEL;
    Ok(namespace.map(|it| it.metadata).filter(|it| value_of(it.labels.as_ref(), key) == Some(value)))
}

/// Whether pods in the namespace get certificates, and if not, why.
pub async fn check_open(
    client: &Client,
    name: &str,
    own_namespace: &str,
) -> Result<Result<(), ClosedNamespace>> {
    Ok(if policy::is_exempt(name, own_namespace) {
        Err(ClosedNamespace::Exempt(name.into()))
    } else if is_enabled(client, name).await? {
        Ok(())
    } else {
        Err(ClosedNamespace::NotEnabled(name.into()))
    })
}

/// Leaves out those that are being deleted.
pub async fn enabled(client: &Client) -> Result<BTreeSet<String>> {
    let name = |Slim { metadata, .. }: Slim<Namespace>| {
        ready(Ok(metadata.name.filter(|_| metadata.deletion_timestamp.is_none())))
    };
    listed(Api::all(client.clone()), ListParams::default().labels(ENABLED_SELECTOR))
        .try_filter_map(name)
        .try_collect()
        .await
}

/// Whether any namespace is [`lacking`]. A rotation keeps asking, and until it is nearly done, a sample of the bundles
/// answers that without a list of all namespaces.
pub async fn any_lacking(client: &Client, roots: &[Cert]) -> Result<bool> {
    let wanted = Cert::bundle(roots);
    let sample = all_bundles(client).take(LARGE_PAGE_SIZE as usize);
    // More than one, because a namespace that has opted out keeps its old bundle.
    let stale: Vec<_> = sample
        .try_filter_map(|(name, bundle)| ready(Ok((own_roots(&bundle) != Some(&wanted)).then_some(name))))
        .take(5)
        .try_collect()
        .await?;
    for name in stale {
        if metadata_if_enabled(client, &name).await?.is_some_and(|it| it.deletion_timestamp.is_none()) {
            return Ok(true);
        }
    }
    Ok(!lacking(client, roots, 1).await?.is_empty())
}

/// The enabled namespaces that don't have exactly these roots as their own. It stops reading once it has found `enough`.
pub async fn lacking(client: &Client, roots: &[Cert], enough: usize) -> Result<Vec<String>> {
    let (mut unseen, wanted) = (enabled(client).await?, Cert::bundle(roots));
    let (mut bundles, mut lacking) = (pin!(all_bundles(client)), Vec::new());
    while let Some((namespace, bundle)) = bundles.try_next().await? {
        if unseen.remove(&namespace) && own_roots(&bundle) != Some(&wanted) {
            lacking.push(namespace);
        }
        if lacking.len() >= enough {
            return Ok(lacking);
        }
    }
    lacking.extend(unseen);
    Ok(lacking)
}

/// Every trust bundle in the cluster, by namespace, without its additional roots.
pub async fn bundles(client: &Client) -> Result<BTreeMap<String, Arc<str>>> {
    part_of_bundles(client, own_roots).await
}

/// The additional roots that most enabled namespaces have. A team can edit its own bundle, so one alone proves nothing.
pub async fn common_additional_roots(client: &Client) -> Result<Vec<Cert>> {
    let bundles = part_of_bundles(client, |bundle| Some(additional_roots(bundle))).await?;
    let mut holders = BTreeMap::<_, usize>::new();
    for text in enabled(client).await?.iter().filter_map(|name| bundles.get(name)) {
        *holders.entry(text).or_default() += 1;
    }
    let parse = |pem: &str| Cert::all_from_pem(pem.as_bytes()).unwrap_or_default();
    Ok(held_by_most(holders.into_iter().map(|(pem, count)| (parse(pem), count)).collect()))
}

/// Takes each distinct list with the number of its holders. The result has the order of the most common one.
fn held_by_most<T: Clone + PartialEq>(mut lists: Vec<(Vec<T>, usize)>) -> Vec<T> {
    lists.sort_by_key(|(_, holders)| Reverse(*holders));
    let all: usize = lists.iter().map(|(_, holders)| holders).sum();
    let mut common = Vec::new();
    for item in lists.iter().flat_map(|(list, _)| list) {
        let holders: usize =
            lists.iter().filter(|(list, _)| list.contains(item)).map(|(_, count)| count).sum();
        if 2 * holders > all && !common.contains(item) {
            common.push(item.clone());
        }
    }
    common
}

async fn part_of_bundles(
    client: &Client,
    part: fn(&BTreeMap<String, String>) -> Option<&str>,
) -> Result<BTreeMap<String, Arc<str>>> {
    // Thousands of namespaces have the same text, which is kept once.
    let (mut texts, mut bundles) = (HashSet::<Arc<str>>::new(), BTreeMap::new());
    let mut all = pin!(all_bundles(client));
    while let Some((namespace, bundle)) = all.try_next().await? {
        let Some(text) = part(&bundle) else { continue };
        let shared = texts.get(text).cloned().unwrap_or_else(|| text.into());
        texts.insert(shared.clone());
        bundles.insert(namespace, shared);
    }
    Ok(bundles)
}

/// Each with its namespace.
fn all_bundles(client: &Client) -> impl Stream<Item = Result<(String, BTreeMap<String, String>)>> {
    listed(Api::<Bundle>::all(client.clone()), ListParams::default().fields(&bundle::selector()))
        .map_ok(|bundle| (bundle.metadata.namespace.unwrap_or_default(), bundle.data))
}

fn own_roots(bundle: &BTreeMap<String, String>) -> Option<&str> {
    let all = bundle.get(BUNDLE_KEY)?;
    Some(all.strip_suffix(additional_roots(bundle)).unwrap_or(all))
}

fn additional_roots(bundle: &BTreeMap<String, String>) -> &str {
    bundle.get(ADDITIONAL_ROOTS_KEY).map_or("", String::as_str)
}

/// The entries of one namespace's trust bundle, if it has one.
pub async fn bundle(client: &Client, namespace: &str) -> Result<Option<BTreeMap<String, String>>> {
    let bundle = Api::<Bundle>::namespaced(client.clone(), namespace).get_opt(BUNDLE_CONFIG_MAP).await?;
    Ok(bundle.map(|bundle| bundle.data))
}

/// The roots that pods in the namespace are told to trust.
pub async fn trusted_roots(client: &Client, namespace: &str) -> Result<Option<Vec<Cert>>> {
    Ok(bundle(client, namespace)
        .await?
        .and_then(|bundle| Cert::all_from_pem(bundle.get(BUNDLE_KEY)?.as_bytes()).ok()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_root_needs_a_majority_of_its_own() {
        assert_eq!(held_by_most(vec![(vec!['a'], 1), (vec!['a', 'x'], 1)]), ['a']);
        assert_eq!(held_by_most(vec![(vec!['a', 'x', 'x', 'x'], 1), (vec!['b', 'a'], 2)]), ['b', 'a']);
        assert_eq!(held_by_most(vec![(vec![], 1), (vec!['a'], 2)]), ['a']);
    }
}
