//! Of any kind, the identity and our own annotations. The rest of an object's metadata can be huge.

use std::{borrow::Cow, collections::BTreeMap, fmt, future::ready, marker::PhantomData};

use futures::TryStreamExt;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::{Api, Resource, api::ListParams, core::ObjectMeta};
use serde::{Deserialize, Deserializer};

use super::{Result, listed};
use crate::{
    policy::value_of,
    wellknown::SERVICE_SECRET_LABEL,
    workload::{narrow, pod::our_annotations},
};

/// Metadata can be over 1 MiB, and a page is read whole.
pub const PAGE_SIZE: u32 = 25;
/// For lists that a rotation or a start waits for, where fewer calls are worth more memory.
pub const LARGE_PAGE_SIZE: u32 = 4 * PAGE_SIZE;

#[derive(Clone, Deserialize)]
#[serde(bound = "")]
pub struct Slim<K> {
    #[serde(deserialize_with = "metadata")]
    pub metadata: ObjectMeta,
    #[serde(skip)]
    kind: PhantomData<fn() -> K>,
}

/// The kinds that [`Slim`] can stand for.
pub trait Kind: Resource<DynamicType = ()> + Clone + Send + 'static {}

impl<K: Resource<DynamicType = ()> + Clone + Send + 'static> Kind for K {}

impl<K: Kind> Slim<K> {
    pub fn annotation(&self, key: &str) -> Option<&str> {
        value_of(self.metadata.annotations.as_ref(), key)
    }

    /// Those that pass `keep`.
    pub async fn list(
        api: &Api<Self>,
        params: ListParams,
        keep: impl Fn(&Self) -> bool,
    ) -> Result<Vec<Self>> {
        listed(api.clone(), params).try_filter(|object| ready(keep(object))).try_collect().await
    }
}

pub(super) fn metadata<'de, D: Deserializer<'de>>(deserializer: D) -> Result<ObjectMeta, D::Error> {
    #[derive(Default, Deserialize)]
    #[serde(default, rename_all = "camelCase")]
    struct Kept {
        namespace: Option<String>,
        name: Option<String>,
        uid: Option<String>,
        resource_version: Option<String>,
        deletion_timestamp: Option<Time>,
        #[serde(deserialize_with = "our_annotations")]
        annotations: Option<BTreeMap<String, String>>,
        #[serde(deserialize_with = "our_labels")]
        labels: Option<BTreeMap<String, String>>,
    }
    fn our_labels<'de, D: Deserializer<'de>>(from: D) -> Result<Option<BTreeMap<String, String>>, D::Error> {
        narrow::entries(from, |key| key == SERVICE_SECRET_LABEL)
    }
    let Kept { namespace, name, uid, resource_version, deletion_timestamp, annotations, labels } =
        Kept::deserialize(deserializer)?;
    Ok(ObjectMeta {
        annotations,
        deletion_timestamp,
        labels,
        name,
        namespace,
        resource_version,
        uid,
        ..ObjectMeta::default()
    })
}

impl<K> fmt::Debug for Slim<K> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.metadata.fmt(f)
    }
}

impl<K: Kind> Resource for Slim<K> {
    type DynamicType = ();
    type Scope = K::Scope;

    fn kind(unit: &()) -> Cow<'_, str> {
        K::kind(unit)
    }

    fn group(unit: &()) -> Cow<'_, str> {
        K::group(unit)
    }

    fn version(unit: &()) -> Cow<'_, str> {
        K::version(unit)
    }

    fn plural(unit: &()) -> Cow<'_, str> {
        K::plural(unit)
    }

    fn metadata_api() -> bool {
        true
    }

    fn meta(&self) -> &ObjectMeta {
        &self.metadata
    }

    fn meta_mut(&mut self) -> &mut ObjectMeta {
        &mut self.metadata
    }
}
