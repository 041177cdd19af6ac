//! Whether the cluster and its kubelets can do `enrollment: podCertificate`.

use futures::{StreamExt, TryStreamExt, stream};
use k8s_openapi::api::core::v1::Node;
use kube::{Api, Client, ResourceExt, api::ListParams};
use serde_json::Value;

use super::{Error, Finding, Outcome};
use crate::{
    cluster::{self, certificate_apis::CertificateApis, events},
    config::{Config, Enrollment},
    policy::pod_certificate,
    text::summarize,
    workload::pod::Pod,
};

const GATE: &str = "PodCertificateRequest";
const FIX: &str = "run a kubelet of the same version as the API server, with the feature gate PodCertificateRequest on, or give such pods the annotation \
                   gatehouse.dev/enrollment=serviceAccount";

pub async fn check(client: &Client, config: &Config) -> Finding {
    let apis = CertificateApis::discover(client, config.enrollment).await?;
    let is_in_use = matches!(config.enrollment, Enrollment::PodCertificate | Enrollment::Auto);
    if let Err(why) = apis.kubelet_support(config.issuer().needs_csr()) {
        let outcome =
            if config.enrollment == Enrollment::PodCertificate { Outcome::Failed } else { Outcome::Ok };
        return outcome.with(format!("every pod gets the agent, as {why}"));
    }
    let version = apis.request_version().unwrap_or_default();
    let nodes = Api::<Node>::all(client.clone()).list(&ListParams::default()).await?;
    let answers: Vec<_> =
        stream::iter(&nodes).map(|node| has_gate(client, node, version)).buffered(16).try_collect().await?;
    let with = |answer| {
        let chosen = nodes.iter().zip(&answers).filter(|(_, found)| **found == answer);
        Some(chosen.map(|(node, _)| node.name_any()).collect::<Vec<_>>()).filter(|names| !names.is_empty())
    };
    match (with(Some(false)), with(None)) {
        (Some(lacking), _) => if is_in_use { Outcome::Failed } else { Outcome::Warning }.with(format!(
            "pods with `enrollment: podCertificate` never start on {}; {FIX}",
            summarize(&lacking, ", ")
        )),
        (_, Some(silent)) => Outcome::Warning
            .with(format!("the kubelet's feature gates can't be read on {}", summarize(&silent, ", "))),
        _ => Outcome::Ok.with(format!("the API is served at {version}, and every kubelet uses it")),
    }
}

/// Whether the node's kubelet can use PodCertificateRequests at `version`, or `None` if it does not answer.
async fn has_gate(client: &Client, node: &Node, version: &str) -> Result<Option<bool>, Error> {
    let info = node.status.as_ref().and_then(|status| status.node_info.as_ref());
    let spoken = pod_certificate::version_of_kubelet(info.map_or("", |info| &info.kubelet_version));
    // A server with `v1` may serve the one before it too, and then the gate decides.
    if spoken != Some(version) && (spoken, version) != (Some("v1beta1"), "v1") {
        return Ok(Some(false));
    }
    let request =
        http::Request::get(format!("/api/v1/nodes/{}/proxy/configz", node.name_any())).body(Vec::new())?;
    let config = match client.request::<Value>(request).await.map_err(cluster::Error::from) {
        Err(error) if error.code() == Some(403) => return Err(error.into()),
        answer => answer.ok(),
    };
    Ok(config.map(|config| {
        let gates = &config["kubeletconfig"]["featureGates"];
        gates[GATE].as_bool().unwrap_or(match spoken {
            Some("v1alpha1") => gates["AllAlpha"] == true,
            Some("v1beta1") => gates["AllBeta"] == true,
            _ => true,
        })
    }))
}

/// Explains why a pod has neither a certificate nor a refusal on record. This needs only a namespace admin's rights.
pub async fn explain_wait(client: &Client, namespace: &str, pod: &Pod) -> Finding {
    let Some(node) = &pod.spec.node_name else {
        return Outcome::Failed
            .with("the pod is not scheduled yet; `kubectl describe pod` says what it waits for");
    };
    let uid = pod.metadata.uid.as_deref().unwrap_or_default();
    let failed_mounts = format!("involvedObject.uid={uid},reason=FailedMount");
    let last = events::latest(client, namespace, &failed_mounts).await?.and_then(|event| event.message);
    Outcome::Failed.with(match last {
        // This word is the only sign of a kubelet that lacks the feature gate.
        Some(message) if message.contains("unimplemented") => {
            format!("the kubelet of node {node} can't ask for a certificate; {FIX}")
        }
        Some(message) => {
            format!("no signer has answered, so check `gatehouse status`; the kubelet says: {message}")
        }
        None => format!("the kubelet of node {node} has not asked for a certificate yet"),
    })
}
