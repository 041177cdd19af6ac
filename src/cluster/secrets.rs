//! The Secrets that hold our certificates, and the Services that ask for one.

use std::{collections::BTreeMap, fmt::Debug, future::ready};

use futures::{Stream, StreamExt, TryStreamExt, stream};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::{self as core, Secret};
use kube::{
    Api, Client, Resource,
    api::{GetParams, ListParams},
    core::{NamespaceResourceScope, ObjectMeta, PartialObjectMeta, Request},
};
use serde::de::DeserializeOwned;

use super::{
    ClusterError, Watchable,
    api::{
        fields,
        pager::{PAGE_SIZE, listed},
        shape::Shape,
    },
    found,
};
use crate::{
    pki::Name,
    policy::{annotation, csr::KIND_LABEL},
    wellknown::{ISSUE_LABEL, RENEWED, SERVICE_SECRET_LABEL, is_dns_label},
    workload::{
        annotations,
        secret::{self, SecretOwner, Service, takeover},
    },
};

/// Why a Service can't have the Secret that it names.
#[derive(Debug, thiserror::Error)]
pub enum NameTaken {
    #[error("Secret `{0}` exists, and Gatehouse did not make it; let Gatehouse take it over with the label {ISSUE_LABEL}=true, or choose another name in {key}", key = annotations::SECRET)]
    Foreign(String),
    #[error("Secret `{0}` asks for a certificate of its own; remove its names, or remove {key}", key = annotations::SECRET)]
    ByItself(String),
    #[error("Secret `{secret}` belongs to Service `{service}`; choose another name in {key}", key = annotations::SECRET)]
    ByService { secret: String, service: String },
}

pub fn of_services() -> String {
    format!("{SERVICE_SECRET_LABEL}={RENEWED}")
}

pub fn consenting() -> String {
    format!("{ISSUE_LABEL}=true")
}

/// Selectors that together match each Secret that is kept renewed, once.
pub fn selectors() -> [String; 2] {
    [format!("{},{ISSUE_LABEL}!=true", of_services()), consenting()]
}

/// Every Secret that is kept renewed, and any copy of one.
pub fn renewed<K: Clone + DeserializeOwned + Debug>(
    api: Api<K>,
    page_size: u32,
) -> impl Stream<Item = Result<K, ClusterError>> {
    stream::iter(selectors())
        .flat_map(move |it| listed(api.clone(), ListParams::default().labels(&it).limit(page_size)))
}

/// The Secrets that a CSR's certificate was delivered to, in one namespace or in all.
pub async fn delivered(client: &Client, namespace: Option<&str>) -> Result<Vec<ObjectMeta>, ClusterError> {
    let generated = ListParams::default().labels(&format!("{}={}", KIND_LABEL.0, KIND_LABEL.1));
    let all =
        listed(api::<Secret>(&fields::RECORD, client, namespace), generated).map_ok(|secret| secret.metadata);
    match all
        .try_filter(|secret| ready(matches!(secret::owner(secret), SecretOwner::Csr(_))))
        .try_collect()
        .await
    {
        Err(error) if error.code() == Some(403) => Ok(Vec::new()),
        found => found,
    }
}

/// Until when a certificate that was taken over may still be served for `host`, by what its namespace says.
pub async fn former_served_until(
    client: &Client,
    namespace: &str,
    host: &Name,
) -> Result<Option<Timestamp>, ClusterError> {
    let labeled = ListParams::default().labels(&consenting());
    let all = listed(api::<Secret>(&fields::RECORD, client, Some(namespace)), labeled);
    all.try_fold(None, async |latest, secret| Ok(takeover::served_until(&secret.metadata, host).max(latest)))
        .await
}

/// The names must be valid.
pub async fn service(client: &Client, namespace: &str, name: &str) -> Result<Option<Service>, ClusterError> {
    let request =
        Request::new(core::Service::url_path(&(), Some(namespace))).get(name, &GetParams::default())?;
    found(fields::SERVICE.client(client).request(request).await)
}

/// A Secret of ours is free once its Service has gone, or names another.
pub async fn check_free(
    client: &Client,
    secret: &ObjectMeta,
    claimant: &str,
) -> Result<Result<(), NameTaken>, ClusterError> {
    let [namespace, name] = [&secret.namespace, &secret.name].map(|it| it.as_deref().unwrap_or_default());
    Ok(match secret::owner(secret) {
        SecretOwner::Foreign | SecretOwner::Csr(_) => Err(NameTaken::Foreign(name.into())),
        SecretOwner::Itself => Err(NameTaken::ByItself(name.into())),
        SecretOwner::Service(other) if other != claimant && is_dns_label(other) => {
            match service(client, namespace, other).await? {
                Some(owner) if owner.metadata.annotation(annotations::SECRET) == Some(name) => {
                    Err(NameTaken::ByService { secret: name.into(), service: other.into() })
                }
                _ => Ok(()),
            }
        }
        _ => Ok(()),
    })
}

/// Each Service that asks for a Secret, with that Secret if it has it, and each Secret that asks for itself
/// or has lost its Service. Of one namespace, or of all.
pub async fn list(
    client: &Client,
    namespace: Option<&str>,
) -> Result<Vec<(Option<ObjectMeta>, Option<ObjectMeta>)>, ClusterError> {
    let services =
        listed(api::<core::Service>(&fields::SERVICE_SUMMARY, client, namespace), ListParams::default());
    let services: Vec<_> = services
        .map_ok(|service| service.metadata)
        .try_filter(|service| ready(annotation(service, annotations::SECRET).is_some()))
        .try_collect()
        .await?;
    let secrets = renewed(api::<Secret>(&fields::RECORD, client, namespace), PAGE_SIZE);
    let by_name = |secret: ObjectMeta| ((secret.namespace.clone(), secret.name.clone()), secret);
    let mut secrets = match secrets.map_ok(|secret| by_name(secret.metadata)).try_collect().await {
        Err(error) if services.is_empty() && error.code() == Some(403) => BTreeMap::new(),
        secrets => secrets?,
    };
    let pair = |service: ObjectMeta| {
        let key = (service.namespace.clone(), annotation(&service, annotations::SECRET).map(String::from));
        let owner = SecretOwner::Service(service.name.as_deref().unwrap_or_default());
        let is_its = secrets.get(&key).is_some_and(|it| secret::owner(it) == owner);
        (Some(service), is_its.then(|| secrets.remove(&key)).flatten())
    };
    let mut pairs: Vec<_> = services.into_iter().map(pair).collect();
    pairs.extend(secrets.into_values().filter(|it| !secret::is_copy(it)).map(|secret| (None, Some(secret))));
    Ok(pairs)
}

fn api<K: Watchable<Scope = NamespaceResourceScope>>(
    shape: &'static Shape,
    client: &Client,
    namespace: Option<&str>,
) -> Api<PartialObjectMeta<K>> {
    namespace.map_or_else(|| shape.all(client), |name| shape.within(client, name))
}
