//! A trust bundle, with only the entries that Gatehouse writes. A team can add any number of its own.

use std::collections::BTreeMap;

use k8s_openapi::{Metadata, NamespaceResourceScope, Resource, api::core::v1::ConfigMap};
use kube::core::ObjectMeta;
use serde::{Deserialize, Deserializer};

use crate::{
    wellknown::{
        ADDITIONAL_ROOTS_KEY, AUTHORITY_IP_URL_KEY, AUTHORITY_URL_KEY, BUNDLE_CONFIG_MAP, BUNDLE_KEY,
        STEP_CA_URL_KEY,
    },
    workload::narrow,
};

pub const KEYS: [&str; 5] =
    [BUNDLE_KEY, ADDITIONAL_ROOTS_KEY, AUTHORITY_URL_KEY, AUTHORITY_IP_URL_KEY, STEP_CA_URL_KEY];

#[derive(Clone, Debug, Default, Deserialize)]
pub struct Bundle {
    #[serde(deserialize_with = "super::slim::metadata")]
    pub metadata: ObjectMeta,
    #[serde(default, deserialize_with = "our_entries")]
    pub data: BTreeMap<String, String>,
}

/// The field selector for the bundles among all ConfigMaps.
pub fn selector() -> String {
    format!("metadata.name={BUNDLE_CONFIG_MAP}")
}

/// The API server limits their size. With a lower limit here, one team could make a list of all bundles fail.
fn our_entries<'de, D: Deserializer<'de>>(from: D) -> Result<BTreeMap<String, String>, D::Error> {
    Ok(narrow::entries_up_to(usize::MAX, from, |key| KEYS.contains(&key))?.unwrap_or_default())
}

impl Resource for Bundle {
    const API_VERSION: &'static str = ConfigMap::API_VERSION;
    const GROUP: &'static str = ConfigMap::GROUP;
    const KIND: &'static str = ConfigMap::KIND;
    const VERSION: &'static str = ConfigMap::VERSION;
    const URL_PATH_SEGMENT: &'static str = ConfigMap::URL_PATH_SEGMENT;
    type Scope = NamespaceResourceScope;
}

impl Metadata for Bundle {
    type Ty = ObjectMeta;

    fn metadata(&self) -> &ObjectMeta {
        &self.metadata
    }

    fn metadata_mut(&mut self) -> &mut ObjectMeta {
        &mut self.metadata
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn keeps_our_entries_at_any_size_and_no_others() {
        let read = |data| Bundle::deserialize(json!({"metadata": {}, "data": data})).unwrap().data;
        let large = "x".repeat(1 << 20);
        assert_eq!(read(json!({"ca.crt": large, "theirs": "a"})), [("ca.crt".into(), large)].into());
        assert!(read(json!(null)).is_empty());
    }
}
