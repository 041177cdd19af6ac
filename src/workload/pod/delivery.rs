//! Chooses who delivers a pod's certificate: the kubelet if it is asked to and can, and otherwise the agent.

use std::time::Duration;

use super::{AgentKind, Identity, InjectionProfile, Pod, PodOptions};
use crate::{
    config::{
        Enrollment,
        delivery::{Format, word},
    },
    pki::KeyType,
    policy::pod_certificate::{self, NoKubeletSupport},
    workload::{
        annotations::{
            DURATION, ENROLLMENT, FORMATS, KEY_TYPE, MODE, OWNER, RELOAD_PROCESS, RELOAD_URL, SANS,
            VERIFY_PORT,
        },
        metadata::AnnotationReader,
    },
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Delivery {
    Agent(AgentEnrollment),
    Kubelet(Projection),
    /// The kubelet projects the trust bundle.
    RootsOnly,
    /// The pod has a projected volume for our signer already, from its author or from an earlier pass.
    Projected,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AgentEnrollment {
    TokenSecret,
    ServiceAccount,
}

/// What the kubelet is told to ask for, in the API's terms.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Projection {
    pub key_type: &'static str,
    pub max_expiration_seconds: u64,
}

/// Why a pod does not get the enrollment that it asks for.
#[derive(Debug, thiserror::Error)]
pub enum Fallback {
    #[error("the pod gets the agent, as {0}")]
    Cluster(NoKubeletSupport),
    #[error("the pod gets the agent, as the kubelet can't {}", .0.join(", or "))]
    Kubelet(Vec<String>),
    #[error("the pod enrolls with its ServiceAccount token, as this installation makes no token Secrets")]
    NoTokenSecrets,
}

pub fn choose(
    reader: &mut AnnotationReader<'_>,
    pod: &Pod,
    profile: &InjectionProfile<'_>,
    identity: Option<&Identity>,
    options: &PodOptions<'_>,
    default_lifetime: Duration,
) -> (Delivery, Option<Fallback>) {
    let has_agent = pod.init_agents().next().is_some();
    if options.trust_only {
        let needs_agent = has_agent || !unsupported_file_options(pod, options).is_empty();
        return (
            if needs_agent { Delivery::Agent(AgentEnrollment::ServiceAccount) } else { Delivery::RootsOnly },
            None,
        );
    }
    if pod.is_served_by_kubelet() && !has_agent {
        if identity.is_some_and(|identity| identity.wants_addresses) {
            reader.reject(SANS, "the kubelet asks for the certificate of a projected volume before the pod has an address; remove `{podIPs}`, or that volume");
        }
        return (Delivery::Projected, None);
    }

    let usual = Delivery::Agent(match profile.enrollment {
        Enrollment::TokenSecret => AgentEnrollment::TokenSecret,
        _ => AgentEnrollment::ServiceAccount,
    });
    match (options.enrollment.unwrap_or(profile.enrollment), profile.kubelet) {
        (Enrollment::TokenSecret, _) => {
            (usual, (profile.enrollment != Enrollment::TokenSecret).then_some(Fallback::NoTokenSecrets))
        }
        (Enrollment::ServiceAccount, _) | (Enrollment::Auto, Err(_))
            if profile.kind == AgentKind::Gatehouse =>
        {
            (Delivery::Agent(AgentEnrollment::ServiceAccount), None)
        }
        (Enrollment::ServiceAccount, _) => {
            reader.reject(
                ENROLLMENT,
                "it needs Gatehouse's agent, but this installation is configured to inject autocert's images",
            );
            (usual, None)
        }
        (Enrollment::Auto, Err(_)) => (usual, None),
        _ if has_agent => (usual, None),
        (_, Err(why)) => (usual, Some(Fallback::Cluster(why))),
        (_, Ok(())) => match projection(pod, identity, options, default_lifetime) {
            Ok(projection) => (Delivery::Kubelet(projection), None),
            Err(unsupported) => (usual, Some(Fallback::Kubelet(unsupported))),
        },
    }
}

/// The error lists what the kubelet can't do. `docs/tasks/pod-certificates.md` has the same list.
fn projection(
    pod: &Pod,
    identity: Option<&Identity>,
    options: &PodOptions<'_>,
    default_lifetime: Duration,
) -> Result<Projection, Vec<String>> {
    let asked = identity.and_then(|identity| identity.duration);
    let seconds = pod_certificate::max_expiration_seconds(asked.unwrap_or(default_lifetime));
    let key_type = options.key_type.unwrap_or_default();
    let unsupported: Vec<_> = [
        unsupported_if(
            identity.is_some_and(|identity| identity.wants_addresses),
            "wait for the pod's addresses",
            "{podIPs}",
        ),
        unsupported_if(
            seconds.is_none(),
            "ask for a lifetime under an hour or over 90 days",
            asked.map_or("certLifetime", |_| DURATION),
        ),
        unsupported_if(
            api_name(key_type).is_none(),
            &format!("make a key of type {}", word(&key_type)),
            KEY_TYPE,
        ),
    ]
    .into_iter()
    .flatten()
    .chain(unsupported_file_options(pod, options))
    .collect();
    match (api_name(key_type), seconds) {
        (Some(key_type), Some(max_expiration_seconds)) if unsupported.is_empty() => {
            Ok(Projection { key_type, max_expiration_seconds })
        }
        _ => Err(unsupported),
    }
}

fn unsupported_file_options(pod: &Pod, options: &PodOptions<'_>) -> Vec<String> {
    let format = |format, what| unsupported_if(options.files.formats.contains(&format), what, FORMATS);
    let annotated = |key, what| unsupported_if(pod.annotation(key).is_some(), what, key);
    let unsupported = [
        format(Format::Pkcs12, "write PKCS#12"),
        format(Format::PublicRoots, "add the public roots"),
        annotated(RELOAD_PROCESS, "signal the app"),
        annotated(RELOAD_URL, "call the app"),
        annotated(VERIFY_PORT, "check what the app serves"),
        annotated(OWNER, "set the files' owner"),
        annotated(MODE, "set the files' mode"),
    ];
    unsupported.into_iter().flatten().collect()
}

fn unsupported_if(is_requested: bool, what: &str, setting: &str) -> Option<String> {
    is_requested.then(|| format!("{what} ({setting})"))
}

fn api_name(key_type: KeyType) -> Option<&'static str> {
    match key_type {
        KeyType::EcP256 => Some("ECDSAP256"),
        KeyType::EcP384 => Some("ECDSAP384"),
        KeyType::Rsa2048 => None,
        KeyType::Rsa3072 => Some("RSA3072"),
        KeyType::Rsa4096 => Some("RSA4096"),
        KeyType::Ed25519 => Some("ED25519"),
    }
}
