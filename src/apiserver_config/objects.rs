//! The ConfigMap and the Secret that carry the generated files into the API server's pod.

use k8s_openapi::{
    ByteString, Resource,
    api::core::v1::{ConfigMap, Secret},
};
use kube::core::ObjectMeta;
use serde::Serialize;

use super::{ApiserverConfigError, Generated};
use crate::pki::sha256_hex;

const COLLECTABLE_LABEL: &str = "resources.gardener.cloud/garbage-collectable-reference";

pub struct Objects {
    pub config_map: ConfigMap,
    pub secret: Secret,
}

#[derive(Clone, Copy)]
pub struct ObjectName<'a> {
    pub kind: &'static str,
    pub name: &'a str,
}

impl Objects {
    /// Each name ends in a hash of keys and contents, so a change makes a new object and rolls the API server.
    pub fn new(
        generated: &Generated,
        prefix: &str,
        namespace: Option<&str>,
    ) -> Result<Self, ApiserverConfigError> {
        let configs = generated.configs.clone();
        let encode = |(file, text): (&String, &String)| (file.clone(), ByteString(text.clone().into()));
        let kubeconfigs = generated.kubeconfigs.iter().map(encode).collect();
        Ok(Self {
            config_map: ConfigMap {
                metadata: metadata(&format!("{prefix}-admission-config"), namespace, &configs)?,
                immutable: Some(true),
                data: Some(configs),
                binary_data: None,
            },
            secret: Secret {
                metadata: metadata(&format!("{prefix}-admission-kubeconfigs"), namespace, &kubeconfigs)?,
                immutable: Some(true),
                data: Some(kubeconfigs),
                ..Secret::default()
            },
        })
    }

    pub fn names(&self) -> [ObjectName<'_>; 2] {
        [(ConfigMap::KIND, &self.config_map.metadata), (Secret::KIND, &self.secret.metadata)]
            .map(|(kind, metadata)| ObjectName { kind, name: metadata.name.as_deref().unwrap_or_default() })
    }

    pub fn documents(&self) -> Result<[serde_json::Value; 2], ApiserverConfigError> {
        Ok([serde_json::to_value(&self.config_map)?, serde_json::to_value(&self.secret)?])
    }
}

impl ObjectName<'_> {
    /// Whether `other` is the same name, apart from the hash.
    pub fn has_version(self, other: &str) -> bool {
        let [ours, theirs] = [self.name, other].map(|name| name.rsplit_once('-').map(|(stem, _)| stem));
        ours == theirs
    }
}

fn metadata(
    stem: &str,
    namespace: Option<&str>,
    data: &impl Serialize,
) -> Result<ObjectMeta, ApiserverConfigError> {
    Ok(ObjectMeta {
        name: Some(format!("{stem}-{:.8}", sha256_hex(&serde_json::to_vec(data)?))),
        namespace: namespace.map(String::from),
        labels: Some([(COLLECTABLE_LABEL.into(), "true".into())].into()),
        ..ObjectMeta::default()
    })
}
