//! Whether the cluster and its kubelets can do `enrollment: podCertificate`.

use std::collections::BTreeMap;

use futures::{StreamExt, TryStreamExt, stream};
use k8s_openapi::api::core::v1::Node;
use kube::{Api, Client, ResourceExt, api::ListParams};
use serde_json::Value;

use super::{CheckError, Finding, Outcome};
use crate::{
    cluster::{ClusterError, certificate_apis::CertificateApis, events, pods},
    config::{Config, Enrollment},
    policy::pod_certificate::{self, NoKubeletSupport},
    text::summarize,
    workload::{metadata::Metadata, pod::Pod},
};

const GATE: &str = "PodCertificateRequest";
const FIX: &str = "run a kubelet of the same version as the API server, with the feature gate PodCertificateRequest on, or give such pods the annotation \
                   gatehouse.dev/enrollment=serviceAccount";
const BEFORE_1_35: &str = "Kubernetes 1.35 drops v1alpha1, so delete the answered PodCertificateRequests just before you upgrade the control \
                           plane, and expect no renewal on a node until its kubelet is upgraded too";

/// What keeps a node from serving such pods. The worst comes first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Obstacle {
    TooOld,
    VersionNotServed(&'static str),
    SendsNoCsr,
    NoGate,
    NoAnswer,
    /// It works, for as long as the API server keeps the version before its newest.
    Behind,
}

pub async fn check(client: &Client, config: &Config) -> Finding {
    let (enrollment, needs_csr) = (config.enrollment, config.issuer().needs_csr());
    let apis = CertificateApis::discover(client, enrollment).await?;
    let support = apis.kubelet_support(needs_csr);
    if let Err(why @ (NoKubeletSupport::NotServed | NoKubeletSupport::NeedsCsr)) = support {
        return Ok(fallback(enrollment, why));
    }
    let blocked = nodes_by_obstacle(client, &apis, needs_csr).await?;
    let version = apis.request_version().unwrap_or_default();
    let pods = if !blocked.is_empty() || (version == "v1alpha1" && !uses_kubelets(enrollment)) {
        pods_by_node(client).await?
    } else {
        BTreeMap::new()
    };
    judge(enrollment, support, version, &blocked, &pods)
}

fn uses_kubelets(enrollment: Enrollment) -> bool {
    matches!(enrollment, Enrollment::PodCertificate | Enrollment::Auto)
}

fn fallback(enrollment: Enrollment, why: NoKubeletSupport) -> (Outcome, String) {
    let outcome = if enrollment == Enrollment::PodCertificate { Outcome::Failed } else { Outcome::Ok };
    (outcome, format!("every pod gets the agent, as {why}"))
}

fn judge(
    enrollment: Enrollment,
    support: Result<(), NoKubeletSupport>,
    version: &str,
    blocked: &BTreeMap<Obstacle, Vec<String>>,
    pods: &BTreeMap<String, Vec<String>>,
) -> Finding {
    let is_configured = uses_kubelets(enrollment);
    let mut findings: Vec<_> = support.err().map(|why| fallback(enrollment, why)).into_iter().collect();
    for (obstacle, nodes) in blocked {
        let affected: Vec<_> = nodes.iter().filter_map(|node| pods.get(node)).flatten().cloned().collect();
        let outcome = match obstacle {
            Obstacle::Behind => Outcome::Ok,
            Obstacle::NoAnswer => Outcome::Warning,
            _ if support.is_err() && affected.is_empty() => continue,
            _ if is_configured => Outcome::Failed,
            // A team can choose this mode for itself, which must not fail the check for an admin who has not.
            _ => Outcome::Warning,
        };
        let pods = if affected.is_empty() {
            String::new()
        } else {
            format!(" (that affects {})", summarize(&affected, ", "))
        };
        findings.push((outcome, obstacle.explain(&summarize(nodes, ", ")) + &pods));
    }
    if findings.is_empty() {
        findings.push((Outcome::Ok, format!("the API is served at {version}, and every kubelet uses it")));
    }
    if version == "v1alpha1" && (is_configured || !pods.is_empty()) {
        findings.push((Outcome::Warning, BEFORE_1_35.into()));
    } else if version == "v1beta1" {
        findings.push((Outcome::Ok, "keep serving v1beta1 until every kubelet runs 1.37".into()));
    }
    let (outcomes, messages): (Vec<_>, Vec<_>) = findings.into_iter().unzip();
    outcomes.into_iter().fold(Outcome::Ok, Outcome::max).with(messages.join("; "))
}

impl Obstacle {
    fn explain(self, nodes: &str) -> String {
        let pods = "pods with `enrollment: podCertificate`";
        match self {
            Self::TooOld => format!(
                "{pods} start without their key and certificate on {nodes}, where the kubelet is older than 1.34; {FIX}"
            ),
            Self::VersionNotServed("v1beta1") => format!(
                "{pods} can't start or renew on {nodes}, where the kubelet uses v1beta1; upgrade it, or run the API server with --runtime-config=certificates.k8s.io/v1beta1=true"
            ),
            Self::VersionNotServed(version) => {
                format!("{pods} can't start or renew on {nodes}, where the kubelet uses {version}; {FIX}")
            }
            Self::SendsNoCsr => format!(
                "{pods} can't start or renew on {nodes}, where the kubelet sends no CSR for step-ca to sign; {FIX}"
            ),
            Self::Behind => format!("keep serving v1beta1, which the kubelet uses on {nodes}"),
            Self::NoGate => format!("{pods} never start on {nodes}; {FIX}"),
            Self::NoAnswer => format!("the kubelet's feature gates can't be read on {nodes}"),
        }
    }
}

async fn nodes_by_obstacle(
    client: &Client,
    apis: &CertificateApis,
    needs_csr: bool,
) -> Result<BTreeMap<Obstacle, Vec<String>>, CheckError> {
    let nodes = Api::<Node>::all(client.clone()).list(&ListParams::default()).await?;
    let look =
        async |node| Ok::<_, CheckError>((obstacle(client, node, apis, needs_csr).await?, node.name_any()));
    let found: Vec<_> = stream::iter(&nodes).map(look).buffered(16).try_collect().await?;
    let mut blocked = BTreeMap::<_, Vec<_>>::new();
    for (obstacle, node) in found {
        if let Some(obstacle) = obstacle {
            blocked.entry(obstacle).or_default().push(node);
        }
    }
    Ok(blocked)
}

async fn obstacle(
    client: &Client,
    node: &Node,
    apis: &CertificateApis,
    needs_csr: bool,
) -> Result<Option<Obstacle>, CheckError> {
    let info = node.status.as_ref().and_then(|status| status.node_info.as_ref());
    let Some(kubelet) = info.map(|info| &info.kubelet_version).filter(|it| !it.is_empty()) else {
        return Ok(Some(Obstacle::NoAnswer));
    };
    let Some(spoken) = pod_certificate::version_of_kubelet(kubelet) else {
        return Ok(Some(Obstacle::TooOld));
    };
    if !apis.request_versions.iter().any(|served| served == spoken) {
        return Ok(Some(Obstacle::VersionNotServed(spoken)));
    }
    if needs_csr && kubelet.starts_with("v1.35.") {
        return Ok(Some(Obstacle::SendsNoCsr));
    }
    let request =
        http::Request::get(format!("/api/v1/nodes/{}/proxy/configz", node.name_any())).body(Vec::new())?;
    let config = match client.request::<Value>(request).await.map_err(ClusterError::from) {
        Err(error) if error.code() == Some(403) => return Err(error.into()),
        Err(_) => return Ok(Some(Obstacle::NoAnswer)),
        Ok(config) => config,
    };
    let gates = &config["kubeletconfig"]["featureGates"];
    let has_gate = gates[GATE].as_bool().unwrap_or(match spoken {
        "v1alpha1" => gates["AllAlpha"] == true,
        "v1beta1" => gates["AllBeta"] == true,
        _ => true,
    });
    let is_behind = apis.request_version() != Some(spoken);
    Ok(if has_gate { is_behind.then_some(Obstacle::Behind) } else { Some(Obstacle::NoGate) })
}

/// The pods whose key the kubelet holds.
async fn pods_by_node(client: &Client) -> Result<BTreeMap<String, Vec<String>>, CheckError> {
    let mut found = BTreeMap::<_, Vec<_>>::new();
    let visit = |pod: Pod| {
        if pod.is_served_by_kubelet() && !pod.has_finished() {
            let Metadata { namespace, name, .. } = pod.metadata;
            let name = format!("{}/{}", namespace.unwrap_or_default(), name.unwrap_or_default());
            found.entry(pod.spec.node_name.unwrap_or_default()).or_default().push(name);
        }
    };
    pods::for_each(client, None, visit).await?;
    Ok(found)
}

/// Explains why a pod has neither a certificate nor a refusal on record. This needs only a namespace admin's rights.
pub async fn explain_wait(client: &Client, namespace: &str, pod: &Pod) -> Finding {
    let Some(node) = &pod.spec.node_name else {
        return Outcome::Failed
            .with("the pod is not scheduled yet; `kubectl describe pod` says what it waits for");
    };
    if pod.status.phase.as_deref() == Some("Running") {
        return Outcome::Failed.with(format!(
            "the pod runs with no certificate on record; if it lacks its files, the kubelet of node {node} is older than 1.34, so {FIX}"
        ));
    }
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
