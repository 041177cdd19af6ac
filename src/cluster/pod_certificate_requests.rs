//! A PodCertificateRequest in one shape that reads `v1alpha1`, `v1beta1` and `v1`, and the answer to it.

use std::{collections::BTreeMap, time::Instant};

use jiff::Timestamp;
use k8s_openapi::{
    ByteString,
    apimachinery::pkg::apis::meta::v1::{Condition, Time},
};
use kube::{
    Api, Client, ResourceExt,
    api::{ApiResource, ListParams, Patch},
    core::Object,
};
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::{
    ClusterError,
    api::{fields, patch},
};
use crate::{pki::Cert, policy::pod_certificate};

pub type PodCertificateRequest = Object<RequestSpec, RequestStatus>;

#[derive(Clone, Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct RequestSpec {
    pub pod_name: String,
    #[serde(rename = "podUID")]
    pub pod_uid: String,
    pub service_account_name: String,
    pub node_name: String,
    pub max_expiration_seconds: Option<u64>,
    /// Kubernetes has this field up to 1.36.
    pub pkix_public_key: Option<ByteString>,
    /// Kubernetes has this field from 1.36, and leaves it empty if the kubelet is older.
    #[serde(rename = "stubPKCS10Request")]
    pub stub_pkcs10_request: Option<ByteString>,
    /// Kubernetes has this field from 1.35.
    pub unverified_user_annotations: Option<BTreeMap<String, String>>,
    #[serde(skip, default = "Instant::now")]
    pub received_at: Instant,
}

#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct RequestStatus {
    conditions: Option<Vec<Condition>>,
    /// This is written but never read, since a busy cluster keeps thousands of answered requests.
    #[serde(flatten, skip_deserializing)]
    certificate: Option<SignedCertificate>,
}

#[derive(Clone, Debug, Serialize)]
#[serde(rename_all = "camelCase")]
struct SignedCertificate {
    #[serde(rename = "certificateChain")]
    chain: String,
    not_before: Time,
    not_after: Time,
    begin_refresh_at: Time,
}

impl RequestStatus {
    pub fn issued(chain: &[Cert], message: &str) -> Self {
        let certificate = chain.first().map(|leaf| SignedCertificate {
            chain: Cert::bundle(chain),
            not_before: Time(leaf.not_before),
            not_after: Time(leaf.not_after),
            begin_refresh_at: Time(pod_certificate::refresh_at(leaf)),
        });
        Self { certificate, ..Self::with_condition("Issued", "Issued", message) }
    }

    /// The kubelet never asks for that pod again.
    pub fn denied(reason: &str, message: &str) -> Self {
        Self::with_condition("Denied", reason, message)
    }

    fn with_condition(type_: &str, reason: &str, message: &str) -> Self {
        let condition = Condition {
            type_: type_.into(),
            status: "True".into(),
            reason: reason.into(),
            message: message.into(),
            last_transition_time: Time(Timestamp::now()),
            observed_generation: None,
        };
        Self { conditions: Some(vec![condition]), certificate: None }
    }

    /// Returns `None` while the request is pending.
    pub fn verdict(&self) -> Option<&Condition> {
        self.conditions
            .iter()
            .flatten()
            .find(|it| matches!(it.type_.as_str(), "Issued" | "Denied" | "Failed"))
    }
}

/// Returns whether it was written. It is not if the request has gone, or has been answered meanwhile.
pub async fn answer(
    client: &Client,
    kind: &ApiResource,
    request: &PodCertificateRequest,
    status: &RequestStatus,
) -> Result<bool, ClusterError> {
    let patch =
        Patch::Merge(json!({"metadata": {"resourceVersion": request.resource_version()}, "status": status}));
    let written =
        api(client, kind, request).patch_status(&request.name_any(), &patch::params(), &patch).await;
    match written.map_err(ClusterError::from) {
        Err(error) if error.is_conflict() || error.is_not_found() => Ok(false),
        written => written.map(|_| true),
    }
}

/// Asks the API server, since the watch may not have brought another replica's answer yet.
pub async fn is_pending(
    client: &Client,
    kind: &ApiResource,
    request: &PodCertificateRequest,
) -> Result<bool, ClusterError> {
    let named = ListParams::default().fields(&format!("metadata.name={}", request.name_any()));
    let found = api(client, kind, request).list(&named).await?;
    Ok(found.iter().any(|it| it.status.as_ref().and_then(RequestStatus::verdict).is_none()))
}

fn api(client: &Client, kind: &ApiResource, request: &PodCertificateRequest) -> Api<PodCertificateRequest> {
    Api::namespaced_with(
        fields::POD_CERTIFICATE_REQUEST.client(client),
        &request.namespace().unwrap_or_default(),
        kind,
    )
}

#[cfg(test)]
mod tests {
    use std::{path::Path, process::Command, time::Duration};

    use serde_json::Value;

    use super::*;
    use crate::pki::CaKeyPair;

    /// The JSON names and Rust types of a struct's fields. One build of k8s-openapi holds one version of
    /// Kubernetes, so they are read from the crate's source, which has them all.
    fn published(crate_dir: &Path, version: &str, file: &str) -> Vec<(String, String)> {
        let source = std::fs::read_to_string(crate_dir.join(format!("src/{version}/{file}.rs"))).unwrap();
        let field = |line: &str| {
            let (name, key) = line.trim().strip_prefix('"')?.split_once("\" => Field::Key_")?;
            let (_, rest) = source.split_once(&format!("pub {}: ", key.trim_end_matches(',')))?;
            Some((name.into(), rest.lines().next()?.into()))
        };
        source.lines().filter_map(field).collect()
    }

    #[test]
    fn reads_and_answers_the_published_type_of_every_version() {
        let host = format!("{}-unknown-linux-gnu", std::env::consts::ARCH);
        let metadata = Command::new(env!("CARGO"))
            .args(["metadata", "--locked", "--format-version=1", "--filter-platform", &host])
            .output();
        let metadata: Value = serde_json::from_slice(&metadata.unwrap().stdout).unwrap();
        let package = metadata["packages"].as_array().unwrap().iter().find(|it| it["name"] == "k8s-openapi");
        let crate_dir = Path::new(package.unwrap()["manifest_path"].as_str().unwrap()).parent().unwrap();
        let leaf = CaKeyPair::new_ca("it", None, Duration::from_hours(2), Timestamp::now()).unwrap().cert;
        let answer = json!(RequestStatus::issued(&[leaf], "ours"));

        for (release, version, has_key, has_csr, has_annotations) in [
            ("v1_34", "v1alpha1", true, false, false),
            ("v1_35", "v1beta1", true, false, true),
            ("v1_36", "v1beta1", true, true, true),
            ("v1_37", "v1", false, true, true),
        ] {
            let folder = format!("{release}/api/certificates/{version}");
            let sample = |(name, type_): (String, String)| match type_ {
                _ if type_.contains("ByteString") => (name, json!("a2V5")),
                _ if type_.contains("BTreeMap") => (name, json!({"example.com/key": "value"})),
                _ if type_.contains("i32") => (name, json!(7200)),
                _ => (name.clone(), json!(name)),
            };
            let spec: Value = published(crate_dir, &folder, "pod_certificate_request_spec")
                .into_iter()
                .map(sample)
                .collect();
            let spec: RequestSpec = serde_json::from_value(spec).unwrap();
            assert_eq!(
                (spec.pod_uid.as_str(), spec.max_expiration_seconds),
                ("podUID", Some(7200)),
                "{release}"
            );
            let found = (spec.pkix_public_key.is_some(), spec.stub_pkcs10_request.is_some());
            assert_eq!(found, (has_key, has_csr), "{release}");
            assert_eq!(spec.unverified_user_annotations.is_some(), has_annotations, "{release}");

            let fields = published(crate_dir, &folder, "pod_certificate_request_status");
            assert_eq!(fields.len(), answer.as_object().unwrap().len(), "{release}");
            for (name, type_) in fields {
                let is_time = answer[&name].as_str().is_some_and(|text| text.parse::<Timestamp>().is_ok());
                assert!(!answer[&name].is_null() && is_time == type_.contains("::Time"), "{release}: {name}");
            }
        }
    }
}
