//! Webhook configurations, CRDs and APIServices that ask for our roots in their `caBundle` fields.

use std::{collections::BTreeSet, pin::pin};

use futures::TryStreamExt;
use k8s_openapi::{
    api::admissionregistration::v1::{MutatingWebhookConfiguration, ValidatingWebhookConfiguration},
    apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition,
    kube_aggregator::pkg::apis::apiregistration::v1::APIService,
};
use kube::{
    Client, ResourceExt,
    api::{GetParams, ListParams},
    core::{ObjectMeta, PartialObjectMeta, Request},
};

use super::{
    ClusterError, Watchable,
    api::{
        fields,
        pager::{listed, paged},
    },
    found,
};
use crate::{
    pki::Cert,
    policy::{annotation, ca_injection::InjectionTarget, webhooks::INSTALLATION_ANNOTATION},
    workload::{annotations::INJECT_CA, secret::dependents::Dependent},
};

pub fn asks(object: &ObjectMeta) -> bool {
    annotation(object, INJECT_CA).is_some_and(|value| value.eq_ignore_ascii_case("true"))
}

pub fn is_ours(object: &ObjectMeta) -> bool {
    annotation(object, INSTALLATION_ANNOTATION).is_some()
}

pub async fn get<K: Watchable>(client: &Client, name: &str) -> Result<Option<InjectionTarget>, ClusterError> {
    let request = Request::new(K::url_path(&(), None)).get(name, &GetParams::default())?;
    found(fields::CA_BUNDLES.client(client).request(request).await)
}

/// Every field in the cluster, whether or not its object asks for our roots.
pub async fn dependents(client: &Client, our_root: &Cert) -> Result<Vec<Dependent>, ClusterError> {
    let mut all = dependents_of::<MutatingWebhookConfiguration>(client, our_root).await?;
    all.extend(dependents_of::<ValidatingWebhookConfiguration>(client, our_root).await?);
    all.extend(dependents_of::<CustomResourceDefinition>(client, our_root).await?);
    all.extend(dependents_of::<APIService>(client, our_root).await?);
    Ok(all)
}

async fn dependents_of<K: Watchable>(
    client: &Client,
    our_root: &Cert,
) -> Result<Vec<Dependent>, ClusterError> {
    let (client, request) = (fields::CA_BUNDLES.client(client), Request::new(K::url_path(&(), None)));
    let fetch = async |params| Ok(client.request(request.list(&params)?).await?);
    let (mut targets, mut found) =
        (pin!(paged::<InjectionTarget, _>(ListParams::default().limit(25), fetch)), Vec::new());
    while let Some(target) = targets.try_next().await? {
        let fields = target.fields().unwrap_or_default().into_iter();
        let servers: BTreeSet<_> =
            fields.map(|(_, it)| (it.server().host, it.roots().contains(our_root))).collect();
        found.extend(servers.into_iter().filter_map(|(host, has_our_root)| {
            let object = format!("{} {}", K::kind(&()), target.name());
            Some(Dependent::CaBundle { object, host: host.parse().ok()?, has_our_root })
        }));
    }
    Ok(found)
}

/// The objects that ask for these roots, and don't have them.
pub async fn stale(client: &Client, roots: &[Cert]) -> Result<Vec<String>, ClusterError> {
    let all = [
        stale_of::<MutatingWebhookConfiguration>(client, roots).await?,
        stale_of::<ValidatingWebhookConfiguration>(client, roots).await?,
        stale_of::<CustomResourceDefinition>(client, roots).await?,
        stale_of::<APIService>(client, roots).await?,
    ];
    Ok(all.concat())
}

async fn stale_of<K: Watchable>(client: &Client, roots: &[Cert]) -> Result<Vec<String>, ClusterError> {
    let mut stale = Vec::new();
    let mut objects =
        pin!(listed::<PartialObjectMeta<K>>(fields::CA_INJECTION.all(client), ListParams::default()));
    while let Some(object) = objects.try_next().await? {
        if asks(&object.metadata)
            && !is_ours(&object.metadata)
            && get::<K>(client, &object.name_any()).await?.is_some_and(|target| !target.has(roots))
        {
            stale.push(format!("{} {}", K::kind(&()), object.name_any()));
        }
    }
    Ok(stale)
}
