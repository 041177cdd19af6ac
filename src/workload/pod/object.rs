//! The few fields of a pod that Gatehouse reads. A pod is never written back from this, so fields
//! that it doesn't know survive, and skipping them halves the cost of an admission.
//!
//! A list is an `Option` where a patch must know whether it exists.

use std::{collections::BTreeMap, convert::Infallible, net::IpAddr};

use serde::{Deserialize, Deserializer, de::IgnoredAny};

use crate::{
    object::{
        narrow::{self, Text},
        quantity::Amounts,
    },
    policy::value_of,
    wellknown::{SIGNER, env},
    workload::{annotations, metadata::Metadata},
};

/// Each container makes the patch longer, and the others bound the time that the checks take. All are
/// several times what real pods have.
const MAX_CONTAINERS: usize = 128;
const MAX_MOUNTS: usize = 1024;
pub const MAX_VOLUMES: usize = 1024;
/// Injection adds at most this many items to any list.
const ROOM_FOR_AGENT: usize = 2;
const WINDOWS_BUILD_LABEL: &str = "node.kubernetes.io/windows-build";

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct Pod {
    pub metadata: Metadata,
    pub spec: PodSpec,
    pub status: PodStatus,
    #[serde(skip)]
    pub restored: Option<Restored>,
}

/// What a copy of an injected pod has been given back.
#[derive(Debug)]
pub struct Restored {
    pub annotations: BTreeMap<String, String>,
    pub had_annotations: bool,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct PodSpec {
    #[serde(deserialize_with = "containers")]
    pub containers: Vec<Container>,
    #[serde(deserialize_with = "narrow::list::<MAX_CONTAINERS, _, _>")]
    pub init_containers: Option<Vec<Container>>,
    #[serde(deserialize_with = "narrow::list::<MAX_VOLUMES, _, _>")]
    pub volumes: Option<Vec<Volume>>,
    #[serde(deserialize_with = "narrow::list::<MAX_VOLUMES, _, _>")]
    pub image_pull_secrets: Option<Vec<Named>>,
    pub security_context: Option<SecurityContext>,
    pub service_account_name: Option<String>,
    pub node_name: Option<String>,
    pub hostname: Option<String>,
    pub host_network: Option<bool>,
    pub dns_policy: Option<String>,
    pub restart_policy: Option<String>,
    pub share_process_namespace: Option<bool>,
    pub os: Option<Named>,
    #[serde(deserialize_with = "os_labels")]
    pub node_selector: Option<BTreeMap<String, String>>,
    #[serde(deserialize_with = "or_default")]
    pub resources: Resources,
}

impl PodSpec {
    /// Whether the pod is still within the limits, and so can be read again, after injection.
    pub fn has_room_for_agent(&self) -> bool {
        fn fits<T>(list: Option<&Vec<T>>, limit: usize) -> bool {
            list.map_or(0, Vec::len) + ROOM_FOR_AGENT <= limit
        }
        let mut containers = self.containers.iter().chain(self.init_containers.iter().flatten());
        fits(self.init_containers.as_ref(), MAX_CONTAINERS)
            && fits(Some(&self.containers), MAX_CONTAINERS)
            && fits(self.volumes.as_ref(), MAX_VOLUMES)
            && containers.all(|container| fits(container.volume_mounts.as_ref(), MAX_MOUNTS))
    }
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Container {
    pub name: String,
    #[serde(deserialize_with = "environment")]
    pub env: Environment,
    pub restart_policy: Option<String>,
    #[serde(deserialize_with = "narrow::list::<MAX_MOUNTS, _, _>")]
    pub volume_mounts: Option<Vec<Mount>>,
    pub security_context: Option<SecurityContext>,
    #[serde(deserialize_with = "or_default")]
    pub resources: Resources,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(default)]
pub struct Resources {
    #[serde(deserialize_with = "or_default")]
    pub requests: Amounts,
    #[serde(deserialize_with = "or_default")]
    pub limits: Amounts,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct Volume {
    pub name: String,
    #[serde(rename = "configMap", alias = "secret", alias = "downwardAPI")]
    files: Option<IgnoredAny>,
    projected: Option<Projected>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
struct Projected {
    #[serde(rename = "sources", deserialize_with = "names_our_signer")]
    names_our_signer: bool,
}

impl Volume {
    /// The kubelet always mounts such a volume read-only.
    pub fn is_filled_by_kubelet(&self) -> bool {
        self.files.is_some() || self.projected.is_some()
    }

    /// Whether the kubelet asks our signer for a certificate to put in it.
    pub fn projects_our_certificate(&self) -> bool {
        self.projected.as_ref().is_some_and(|projected| projected.names_our_signer)
    }
}

/// The few variables of a container that tell whether it is an agent, and where it is sent.
#[derive(Debug, Default)]
pub struct Environment {
    length: usize,
    kept: Vec<(usize, Variable)>,
}

#[derive(Debug)]
struct Variable {
    name: &'static str,
    value: String,
}

/// Both strings are required, so that no mount takes much more memory than its text does.
#[derive(Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Mount {
    pub name: String,
    #[serde(rename = "mountPath")]
    pub path: String,
    pub read_only: Option<bool>,
    #[serde(alias = "subPathExpr")]
    pub sub_path: Option<Box<str>>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct SecurityContext {
    pub run_as_user: Option<i64>,
    pub run_as_group: Option<i64>,
    pub run_as_non_root: Option<bool>,
    pub fs_group: Option<i64>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct Named {
    pub name: String,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct PodStatus {
    pub phase: Option<String>,
    #[serde(rename = "podIPs")]
    #[serde(deserialize_with = "narrow::list::<MAX_VOLUMES, _, _>")]
    pub pod_ips: Option<Vec<PodIp>>,
}

#[derive(Debug, Deserialize)]
pub struct PodIp {
    pub ip: String,
}

fn os_labels<'de, D: Deserializer<'de>>(from: D) -> Result<Option<BTreeMap<String, String>>, D::Error> {
    narrow::entries(from, |key| {
        matches!(key, "kubernetes.io/os" | "beta.kubernetes.io/os" | WINDOWS_BUILD_LABEL)
    })
}

fn names_our_signer<'de, D: Deserializer<'de>>(from: D) -> Result<bool, D::Error> {
    #[derive(Deserialize)]
    #[serde(rename_all = "camelCase")]
    struct ProjectedSource {
        pod_certificate: Option<PodCertificateSource>,
    }
    #[derive(Deserialize)]
    #[serde(rename_all = "camelCase")]
    struct PodCertificateSource {
        signer_name: Option<String>,
    }
    let add = |found: &mut bool, source: ProjectedSource| {
        *found |= source.pod_certificate.and_then(|it| it.signer_name).is_some_and(|name| name == SIGNER);
        Ok::<_, Infallible>(())
    };
    narrow::fold(from, add).map(Option::unwrap_or_default)
}

fn or_default<'de, D: Deserializer<'de>, T: Deserialize<'de> + Default>(from: D) -> Result<T, D::Error> {
    Option::deserialize(from).map(Option::unwrap_or_default)
}

fn containers<'de, D: Deserializer<'de>>(from: D) -> Result<Vec<Container>, D::Error> {
    narrow::list::<MAX_CONTAINERS, _, _>(from).map(Option::unwrap_or_default)
}

fn environment<'de, D: Deserializer<'de>>(from: D) -> Result<Environment, D::Error> {
    #[derive(Default, Deserialize)]
    #[serde(default)]
    struct Listed<'a> {
        #[serde(borrow)]
        name: Text<'a>,
        #[serde(borrow)]
        value: Option<Text<'a>>,
    }
    let ours = [env::CA_URL, env::AUTHORITY_URL, env::FINGERPRINT, env::COMMON_NAME, env::REQUEST, env::DIR];
    let add = |environment: &mut Environment, listed: Listed<'de>| {
        if let Some(name) = ours.into_iter().find(|name| *name == listed.name.0) {
            // As for the kubelet, the last of a name counts.
            environment.kept.retain(|(_, kept)| kept.name != name);
            let value = listed.value.unwrap_or_default().0.into_owned();
            environment.kept.push((environment.length, Variable { name, value }));
        }
        environment.length += 1;
        Ok::<_, Infallible>(())
    };
    narrow::fold(from, add).map(Option::unwrap_or_default)
}

impl Pod {
    pub fn annotation(&self, key: &str) -> Option<&str> {
        self.metadata.annotation(key)
    }

    /// A value that is neither `true` nor `false` counts, so that admission can refuse it.
    pub fn is_trust_only(&self) -> bool {
        self.annotation(annotations::TRUST_ONLY).is_some_and(|value| !value.eq_ignore_ascii_case("false"))
    }

    pub fn asks_for_files(&self) -> bool {
        self.annotation(annotations::NAME).is_some() || self.is_trust_only()
    }

    pub fn label(&self, key: &str) -> Option<&str> {
        value_of(self.metadata.labels.as_ref(), key)
    }

    pub fn all_containers(&self) -> impl Iterator<Item = &Container> {
        self.spec.init_containers.iter().flatten().chain(&self.spec.containers)
    }

    pub fn has_volume(&self, name: &str) -> bool {
        self.spec.volumes.iter().flatten().any(|volume| volume.name == name)
    }

    pub fn service_account(&self) -> &str {
        self.spec.service_account_name.as_deref().filter(|name| !name.is_empty()).unwrap_or("default")
    }

    pub fn run_as_user(&self) -> Option<i64> {
        self.spec.security_context.as_ref()?.run_as_user
    }

    pub fn addresses(&self) -> Vec<IpAddr> {
        self.status.pod_ips.iter().flatten().filter_map(|address| address.ip.parse().ok()).collect()
    }

    pub fn is_on_host_network(&self) -> bool {
        self.spec.host_network == Some(true)
    }

    pub fn uses_cluster_dns(&self) -> bool {
        match self.spec.dns_policy.as_deref() {
            Some("ClusterFirstWithHostNet") => true,
            Some("Default" | "None") => false,
            _ => !self.is_on_host_network(),
        }
    }

    pub fn runs_on_windows(&self) -> bool {
        self.spec.os.as_ref().is_some_and(|os| os.name == "windows")
            || self
                .spec
                .node_selector
                .iter()
                .flatten()
                .any(|(key, value)| key == WINDOWS_BUILD_LABEL || value == "windows")
    }

    /// The container's own setting, else the pod's.
    pub fn security<T>(
        &self,
        container: &Container,
        field: impl Fn(&SecurityContext) -> Option<T>,
    ) -> Option<T> {
        [&container.security_context, &self.spec.security_context].into_iter().flatten().find_map(field)
    }

    pub fn has_finished(&self) -> bool {
        matches!(self.status.phase.as_deref(), Some("Succeeded" | "Failed"))
    }
}

impl Container {
    pub fn mounts(&self) -> impl Iterator<Item = &Mount> {
        self.volume_mounts.iter().flatten()
    }

    pub fn is_sidecar(&self) -> bool {
        self.restart_policy.as_deref() == Some("Always")
    }

    pub fn has_env(&self, name: &str) -> bool {
        self.variable(name).is_some()
    }

    /// Its index in `env`, and its value.
    pub fn variable(&self, name: &str) -> Option<(usize, &str)> {
        let (index, variable) = self.env.kept.iter().find(|(_, variable)| variable.name == name)?;
        Some((*index, &variable.value))
    }
}

impl Mount {
    pub fn is_at(&self, path: &str) -> bool {
        self.path.trim_end_matches('/') == path
    }
}
