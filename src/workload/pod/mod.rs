//! Who a pod is, what it asks for, and whether it may have that.
//!
//! ```text
//! Pod ─ annotations ─▶ Identity (names, lifetime) + Options (files, reload) ─ checks ─▶ Decision
//! ```
//!
//! Admission takes the whole [`Decision`] and has [`crate::inject`] carry it out. Issuance asks for the
//! [`Identity`] again, from the live pod.

mod agent;
mod compatibility;
mod copy;
mod delivery;
mod identity;
mod mounts;
pub mod object;
mod options;
mod resources;
mod template;
mod users;

pub use agent::AgentKind;
pub use delivery::{AgentEnrollment, Delivery, Projection};
pub use identity::{Identity, MAX_SAN_BYTES, POD_IPS, lifetime};
pub use object::Pod;
pub use options::PodOptions;
pub use resources::LimitRule;
pub use template::{PodTemplate, Workload};
pub use users::agent_user;

use self::{delivery::Fallback, object::Resources};
use super::{
    annotations,
    metadata::{self, AnnotationReader, MAX_WARNINGS, Metadata},
};
use crate::{
    config::Enrollment,
    pki::Subject,
    policy::{Denial, Rules, pod_certificate::NoKubeletSupport},
    wellknown::CERTS_VOLUME,
};

/// What the decision needs to know of what could be injected.
#[derive(Clone, Copy, Debug)]
pub struct InjectionProfile<'a> {
    /// This applies to a pod that does not choose.
    pub enrollment: Enrollment,
    pub kubelet: Result<(), NoKubeletSupport>,
    /// This is `Autocert` if either template names one of autocert's images.
    pub kind: AgentKind,
    /// The user in the renewer's template.
    pub user: Option<i64>,
    /// step-ca would redeem the token of a forged review, so with it only autocert's bootstrapper gets one.
    pub gives_tokens: bool,
    /// The name of the certificate volume.
    pub volume: &'a str,
    /// Whether a template leaves the resources to us.
    pub needs_resources: bool,
}

/// A pod that passed every check.
pub struct Decision<'a> {
    pub pod: &'a Pod,
    pub namespace: &'a str,
    pub identity: Identity,
    pub options: PodOptions<'a>,
    pub delivery: Delivery,
    fallback: Option<Fallback>,
    /// The certificate volume of an earlier pass.
    pub existing_volume: Option<&'a str>,
    /// These apply to an agent whose template sets none.
    pub agent_resources: Resources,
    agent: InjectionProfile<'a>,
}

/// Returns `None` for a pod that asks for no files, or that autocert's webhook has injected already.
pub fn decide<'a>(
    pod: &'a Pod,
    namespace: &'a str,
    rules: &Rules,
    limits: &[LimitRule],
    agent: &InjectionProfile<'a>,
) -> Result<Option<Decision<'a>>, Denial> {
    let existing_volume = pod.injected_volume();
    let is_autocerts =
        || pod.annotation(annotations::STATUS) == Some("injected") && pod.init_agents().next().is_some();
    if !pod.asks_for_files() || (existing_volume.is_none() && is_autocerts()) {
        return Ok(None);
    }
    let mut reader = AnnotationReader::new(&pod.metadata);
    // At admission the status is still whatever the author wrote, so the pod has no address.
    let identity = Identity::read(&mut reader, pod, namespace, &[], rules);
    let options = PodOptions::read(&mut reader, pod);
    let (delivery, fallback) =
        delivery::choose(&mut reader, pod, agent, identity.as_ref(), &options, rules.lifetimes.default);
    compatibility::check(&mut reader, pod, agent, delivery, identity.as_ref(), &options);
    let mut agent_resources = Resources::default();
    if matches!(delivery, Delivery::Agent(_)) && agent.needs_resources && existing_volume.is_none() {
        agent_resources = resources::fit(pod, &options, limits)
            .map_err(|why| reader.reject(annotations::NAME, why))
            .unwrap_or_default();
    }
    reader.finish()?;
    Ok(Some(Decision {
        pod,
        namespace,
        identity: identity.unwrap_or_default(),
        options,
        delivery,
        fallback,
        existing_volume,
        agent_resources,
        agent: *agent,
    }))
}

impl Decision<'_> {
    /// The names for a one-time token, if the pod should get one.
    pub fn token_subject(&self) -> Option<&Subject> {
        let is_wanted =
            self.delivery == Delivery::Agent(AgentEnrollment::TokenSecret) && self.agent.gives_tokens;
        (is_wanted && self.existing_volume.is_none()).then_some(&self.identity.subject)
    }

    /// The pod's author wrote its projected volume, so nothing is added.
    pub fn is_hand_written(&self) -> bool {
        self.delivery == Delivery::Projected && self.existing_volume.is_none()
    }

    pub fn warnings(&self) -> Vec<String> {
        let Self { pod, options, agent, .. } = self;
        let mut warnings: Vec<_> = self.fallback.iter().map(ToString::to_string).collect();
        warnings.extend(metadata::misspelled(&pod.metadata));
        warnings.extend(misplaced_secret(&pod.metadata));
        let about_a_certificate =
            [annotations::SANS, annotations::DURATION, annotations::SPIFFE, annotations::KEY_TYPE];
        let ignored =
            about_a_certificate.into_iter().filter(|key| options.trust_only && pod.annotation(key).is_some());
        warnings.extend(ignored.map(|key| {
            format!("annotation {key} has no effect, as the pod gets the roots and no certificate")
        }));
        if self.is_hand_written() {
            let ignored = annotations::DELIVERY.into_iter().filter(|key| pod.annotation(key).is_some());
            warnings.extend(ignored.map(|key| {
                format!("annotation {key} has no effect, as the pod has a `podCertificate` volume of its own")
            }));
        } else {
            warnings.extend(mounts::warnings(pod, options, agent.volume));
        }
        if matches!(self.delivery, Delivery::Agent(_)) {
            warnings.extend(users::unreadable(agent.user, pod, options));
        }
        warnings.extend(pod.restored.as_ref().map(|_| {
            "this copy has lost its annotations, so its certificate may lack some of the original's names; \
             `kubectl debug --keep-annotations` keeps them"
                .into()
        }));
        warnings.truncate(MAX_WARNINGS);
        warnings
    }
}

/// Warns a pod that gets no certificate, though its author may think that it does.
pub fn warnings_without_name(pod: &Pod) -> Vec<String> {
    let mut warnings: Vec<_> = metadata::misspelled(&pod.metadata).collect();
    warnings.extend(misplaced_secret(&pod.metadata));
    if pod.projected_certificates().any(|volume| volume.starts_with(CERTS_VOLUME)) {
        warnings.push(format!(
            "without the annotation {}, the pod's certificate has its SPIFFE ID alone; if this pod is a copy, \
             `kubectl debug --keep-annotations` keeps the original's names",
            annotations::NAME
        ));
    }
    let mut ours = annotations::ALL
        .into_iter()
        .filter(|&key| key != annotations::TRUST_ONLY && key != annotations::SECRET);
    let ignored = ours.find(|key| pod.annotation(key).is_some());
    if let (Some(key), None) = (ignored, pod.annotation(annotations::NAME)) {
        warnings.push(format!(
            "annotation {key} has no effect without {}; add it to get a certificate",
            annotations::NAME
        ));
    }
    warnings
}

fn misplaced_secret(metadata: &Metadata) -> Option<String> {
    let key = annotations::SECRET;
    metadata.annotation(key).map(|_| format!("annotation {key} has no effect here; move it to the Service"))
}
