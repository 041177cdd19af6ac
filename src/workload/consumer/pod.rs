//! How a pod gets our roots and certificates, as its mounts, volumes and annotations show it.

use jiff::Timestamp;
use kube::core::ObjectMeta;
use serde::Deserialize;

use super::Route;
use crate::{
    policy::annotation,
    wellknown::{ANNOTATIONS_FILE, BUNDLE_CONFIG_MAP, CLUSTER_TRUST_BUNDLE, ENROLLMENT_DIR, SIGNER},
    workload::annotations::{STATUS, TRUST_ONLY},
};

/// This holds far less than [`crate::workload::pod::Pod`], so that a page of pods takes little memory.
#[derive(Clone, Default, Deserialize)]
#[serde(default)]
pub struct PodOutline {
    pub metadata: ObjectMeta,
    spec: ConsumerSpec,
    status: ConsumerStatus,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct ConsumerSpec {
    init_containers: Vec<ConsumerContainer>,
    volumes: Vec<VolumeSource>,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct ConsumerContainer {
    restart_policy: String,
    volume_mounts: Vec<SourceName>,
}

/// A volume, or one source of a projected volume.
#[derive(Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct VolumeSource {
    projected: Option<ProjectedSources>,
    secret: Option<SourceName>,
    config_map: Option<SourceName>,
    pod_certificate: Option<SourceName>,
    cluster_trust_bundle: Option<SourceName>,
    #[serde(rename = "downwardAPI")]
    downward_api: Option<DownwardApiFiles>,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default)]
struct ProjectedSources {
    sources: Option<Vec<VolumeSource>>,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default)]
struct DownwardApiFiles {
    items: Vec<SourceName>,
}

/// A mount, and each kind of source, has exactly one of these fields.
#[derive(Clone, Default, Deserialize)]
#[serde(default)]
struct SourceName {
    #[serde(alias = "secretName", alias = "signerName", alias = "mountPath", alias = "path")]
    name: Box<str>,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct ConsumerStatus {
    start_time: Option<Timestamp>,
    conditions: Vec<Condition>,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default)]
struct Condition {
    r#type: String,
    status: String,
}

impl PodOutline {
    pub(super) fn route(&self) -> Route {
        let has = |field: fn(&VolumeSource) -> Option<&SourceName>, name: &str| {
            self.sources().filter_map(field).any(|source| *source.name == *name)
        };
        let is_injected = annotation(&self.metadata, STATUS).is_some();
        let containers = self.spec.init_containers.iter();
        let agents =
            containers.filter(|it| it.volume_mounts.iter().any(|mount| *mount.name == *ENROLLMENT_DIR));
        // This is `None` if the pod has no agent of ours.
        let has_renewer = agents.map(|agent| agent.restart_policy == "Always").max();
        let has_bundle = has(|it| it.config_map.as_ref(), BUNDLE_CONFIG_MAP)
            || [SIGNER, CLUSTER_TRUST_BUNDLE]
                .iter()
                .any(|name| has(|it| it.cluster_trust_bundle.as_ref(), name));
        if has_renewer == Some(false) {
            Route::Bootstrapper
        } else if has_renewer.is_some() && has(|it| it.downward_api.as_ref()?.items.first(), ANNOTATIONS_FILE)
        {
            Route::Renewer
        } else if has_renewer.is_some() {
            Route::FirstRenewer
        } else if has(|it| it.pod_certificate.as_ref(), SIGNER) {
            Route::Kubelet
        } else if is_injected && !self.is_trust_only() {
            Route::Autocert
        } else if has_bundle {
            Route::Bundle
        } else {
            Route::SecretsOnly
        }
    }

    pub(super) fn is_trust_only(&self) -> bool {
        annotation(&self.metadata, TRUST_ONLY).is_some_and(|value| value.eq_ignore_ascii_case("true"))
    }

    pub(super) fn secret_names(&self) -> impl Iterator<Item = &str> {
        self.sources().filter_map(|source| Some(&*source.secret.as_ref()?.name))
    }

    /// The kubelet notes this before it mounts any volume.
    pub(super) fn start_time(&self) -> Option<Timestamp> {
        self.status.start_time
    }

    pub(super) fn is_ready(&self) -> bool {
        self.status.conditions.iter().any(|it| it.r#type == "Ready" && it.status == "True")
    }

    fn sources(&self) -> impl Iterator<Item = &VolumeSource> {
        let projected =
            self.spec.volumes.iter().filter_map(|volume| volume.projected.as_ref()?.sources.as_ref());
        self.spec.volumes.iter().chain(projected.flatten())
    }
}
