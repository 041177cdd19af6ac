//! Webhook configurations, CRDs and APIServices that ask for our roots in their `caBundle` fields.

use std::pin::pin;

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
use serde_json::Value;

use super::{
    Kind, Result,
    api::{fields, pager::listed},
    found,
};
use crate::{
    pki::Cert,
    policy::{
        annotation,
        ca_injection::{CannotInject, Target},
        webhooks::INSTALLATION_ANNOTATION,
    },
    workload::annotations::INJECT_CA,
};

pub fn asks(object: &ObjectMeta) -> bool {
    annotation(object, INJECT_CA).is_some_and(|value| value.eq_ignore_ascii_case("true"))
}

/// The JSON patch that the object needs now, if any.
pub async fn patch_for<K: Kind>(
    client: &Client,
    object: &ObjectMeta,
    roots: &[Cert],
) -> Result<Result<Option<Value>, CannotInject>> {
    if annotation(object, INSTALLATION_ANNOTATION).is_some() {
        return Ok(Err(CannotInject::Ours));
    }
    let request = Request::new(K::url_path(&(), None))
        .get(object.name.as_deref().unwrap_or_default(), &GetParams::default())?;
    let target: Option<Target> = found(fields::CA_BUNDLES.client(client).request(request).await)?;
    Ok(target.map_or(Ok(None), |target| target.patch(&Cert::bundle(roots))))
}

/// The objects that ask for these roots, and don't have them.
pub async fn stale(client: &Client, roots: &[Cert]) -> Result<Vec<String>> {
    let all = [
        stale_of::<MutatingWebhookConfiguration>(client, roots).await?,
        stale_of::<ValidatingWebhookConfiguration>(client, roots).await?,
        stale_of::<CustomResourceDefinition>(client, roots).await?,
        stale_of::<APIService>(client, roots).await?,
    ];
    Ok(all.concat())
}

async fn stale_of<K: Kind>(client: &Client, roots: &[Cert]) -> Result<Vec<String>> {
    let mut stale = Vec::new();
    let mut objects =
        pin!(listed::<PartialObjectMeta<K>>(fields::CA_INJECTION.all(client), ListParams::default()));
    while let Some(object) = objects.try_next().await? {
        if asks(&object.metadata)
            && matches!(patch_for::<K>(client, &object.metadata, roots).await?, Ok(Some(_)))
        {
            stale.push(format!("{} {}", K::kind(&()), object.name_any()));
        }
    }
    Ok(stale)
}
