//! Live look-ups of objects of a configured kind, at whichever version is served.

use futures::{StreamExt, TryStreamExt};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::APIGroup;
use kube::{
    Api, Client,
    api::{ApiResource, DynamicObject, ListParams},
    core::ObjectMeta,
};

use super::{
    ClusterError,
    api::{fields::IDENTITY, pager::paged},
    found,
};
use crate::config::GroupResource;

/// Returns the metadata of up to `limit` objects. A kind that is not installed has none.
pub async fn first(
    client: &Client,
    kind: &GroupResource,
    namespace: Option<&str>,
    fields: Option<String>,
    limit: u32,
) -> Result<Vec<ObjectMeta>, ClusterError> {
    let Some((resource, namespaced)) = discover(client, &kind.group, &kind.resource, 1).await?.pop() else {
        return Ok(Vec::new());
    };
    let api: Api<DynamicObject> = match namespace {
        Some(_) if !namespaced => {
            return Err(ClusterError::NotNamespaced);
        }
        Some(namespace) => Api::namespaced_with(IDENTITY.client(client), namespace, &resource),
        None => Api::all_with(IDENTITY.client(client), &resource),
    };
    let params = ListParams { field_selector: fields, limit: Some(limit), ..ListParams::default() };
    let (api, limit) = (&api, limit.try_into().unwrap_or(usize::MAX));
    let objects = paged(params, async |params| Ok(api.list_metadata(&params).await?));
    objects.map_ok(|object| object.metadata).take(limit).try_collect().await
}

/// A version that isn't served gives the same 404 as a missing kind, so only discovery can tell. Returns up to
/// `limit` versions, the preferred one first, and whether the kind is namespaced.
pub(super) async fn discover(
    client: &Client,
    group: &str,
    plural: &str,
    limit: usize,
) -> Result<Vec<(ApiResource, bool)>, ClusterError> {
    let versions = if group.is_empty() {
        vec!["v1".to_owned()]
    } else {
        let request =
            http::Request::get(format!("/apis/{group}")).body(Vec::new()).map_err(kube::Error::HttpError)?;
        let served = found(client.request::<APIGroup>(request).await)?.unwrap_or_default();
        served.versions.into_iter().map(|version| version.group_version).collect()
    };
    let mut kinds = Vec::new();
    for api_version in versions {
        let served = match group {
            "" => client.list_core_api_resources(&api_version).await?,
            _ => client.list_api_group_resources(&api_version).await?,
        };
        if let Some(resource) = served.resources.into_iter().find(|resource| resource.name == plural) {
            let version = api_version.rsplit('/').next().unwrap_or_default().to_owned();
            let typed = ApiResource {
                group: group.into(),
                version,
                api_version,
                kind: resource.kind,
                plural: resource.name,
            };
            kinds.push((typed, resource.namespaced));
        }
        if kinds.len() == limit {
            break;
        }
    }
    Ok(kinds)
}
