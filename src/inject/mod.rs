//! Turns a decision into the patch that gives the pod its certificate.
//!
//! ```text
//! workload::Decision + (the caller mints a token) ─ templates ─▶ containers, volumes, mounts ─▶ patch
//! ```

mod containers;
mod patch;
mod projection;
mod template;
#[cfg(test)]
mod tests;

use std::time::Duration;

use k8s_openapi::api::core::v1::{LocalObjectReference, Volume};
use serde_json::value::{RawValue, to_raw_value};
pub use template::AgentImage;

use self::{containers::Volumes, patch::Patch, template::Template};
use crate::{
    config::{BaseUrl, Config, ConfigError, Enrollment},
    pki::{Subject, sha256_hex},
    policy::{Denial, pod_certificate::NoKubeletSupport},
    wellknown::{TOKEN_ID_LABEL, env},
    workload::{
        annotations,
        pod::{AgentEnrollment, AgentKind, Decision, Delivery, InjectionProfile, object},
    },
};

const ENROLLMENT_VOLUME: &str = "gatehouse-enrolment";

/// Everything about an injection that does not depend on the pod.
#[derive(Debug)]
pub struct Injector {
    default_lifetime: Duration,
    enrollment: Enrollment,
    bootstrapper: Template,
    renewer: Template,
    volume: Volume,
    /// These are both volumes as JSON, under the names that they have in nearly every pod.
    usual_volumes: [Box<RawValue>; 2],
    pull_secrets: Vec<LocalObjectReference>,
    cluster_domain: String,
}

/// Where pods reach the operator.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct AuthorityUrls {
    pub by_name: BaseUrl,
    /// The URL with an IP address, for pods that don't use cluster DNS.
    pub by_address: Option<BaseUrl>,
}

struct Injection<'a> {
    injector: &'a Injector,
    decision: &'a Decision<'a>,
    inputs: &'a BootstrapInputs<'a>,
}

/// The inputs to an injection that only the caller can supply.
pub struct BootstrapInputs<'a> {
    pub authority: &'a AuthorityUrls,
    /// The URL of step-ca, if it is the issuer.
    pub step_ca: Option<&'a BaseUrl>,
    /// The root certificate's fingerprint, or an empty string if it is not known.
    pub fingerprint: &'a str,
    pub token: Option<&'a TokenRef>,
}

pub struct TokenRef {
    pub id: String,
    pub secret: String,
}

impl Injector {
    pub fn new(config: &Config, image: &AgentImage) -> Result<Self, ConfigError> {
        let volume = template::certs_volume(config.certs_volume.as_ref());
        let render =
            |volume| to_raw_value(volume).map_err(|error| ConfigError::at("certsVolume", error.to_string()));
        let enrollment_volume = template::enrollment_volume(ENROLLMENT_VOLUME.into());
        let injector = Self {
            usual_volumes: [render(&volume)?, render(&enrollment_volume)?],
            default_lifetime: config.lifetimes().default,
            enrollment: config.enrollment,
            bootstrapper: Template::new(&config.bootstrapper, "bootstrapper", &volume.name, image),
            renewer: Template::new(&config.renewer, "renewer", &volume.name, image),
            volume,
            pull_secrets: config.image_pull_secrets.clone(),
            cluster_domain: config.cluster_domain(),
        };
        if injector.uses_autocert_images() && config.enrollment != Enrollment::TokenSecret {
            return Err(ConfigError::at(
                "enrollment",
                "autocert's images need a token Secret; remove `image` from `bootstrapper` and `renewer`",
            ));
        }
        template::check(&injector.bootstrapper, &injector.renewer, &injector.volume)?;
        Ok(injector)
    }

    pub fn profile(
        &self,
        kubelet: Result<(), NoKubeletSupport>,
        step_ca_signs: bool,
    ) -> InjectionProfile<'_> {
        InjectionProfile {
            enrollment: self.enrollment,
            kubelet,
            kind: if self.uses_autocert_images() { AgentKind::Autocert } else { AgentKind::Gatehouse },
            user: self.renewer.user(),
            volume: &self.volume.name,
            needs_resources: self.bootstrapper.needs_resources() || self.renewer.needs_resources(),
            gives_tokens: !step_ca_signs || self.depends_on_token(),
        }
    }

    /// Whether the bootstrapper has no credential but its token.
    pub fn depends_on_token(&self) -> bool {
        self.bootstrapper.is_autocert
    }

    /// A JSON patch, or `None` on a second pass with nothing left to do.
    pub fn patch(
        &self,
        decision: &Decision<'_>,
        inputs: &BootstrapInputs<'_>,
    ) -> Result<Option<Vec<u8>>, Denial> {
        Injection { injector: self, decision, inputs }.patch()
    }

    fn uses_autocert_images(&self) -> bool {
        self.bootstrapper.is_autocert || self.renewer.is_autocert
    }
}

impl Injection<'_> {
    fn patch(&self) -> Result<Option<Vec<u8>>, Denial> {
        let mut patch = Patch::default();
        if let Some(volume) = self.decision.existing_volume {
            self.mount(&mut patch, volume)?;
            self.update_addresses(&mut patch)?;
            if let Some(restored) = &self.decision.pod.restored {
                for (index, (key, value)) in restored.annotations.iter().enumerate() {
                    patch.insert(
                        "/metadata/annotations",
                        restored.had_annotations || index > 0,
                        key,
                        value,
                    )?;
                }
            }
            return Ok(patch.finish());
        }
        let pod = self.decision.pod;
        let certs = unique(&self.injector.volume.name, |name| pod.has_volume(name));
        // Mounts go by index, so they come before the containers that shift those indexes.
        self.mount(&mut patch, &certs)?;
        let mut project = |request| {
            let volume = projection::volume(&certs, request, &self.decision.options);
            patch.extend("/spec/volumes", pod.spec.volumes.is_some(), false, &[volume])
        };
        match self.decision.delivery {
            Delivery::Projected => return Ok(None),
            Delivery::Kubelet(request) => project(Some(request))?,
            Delivery::RootsOnly => project(None)?,
            Delivery::Agent(enrollment) => self.add_agent(&mut patch, enrollment, &certs)?,
        }

        patch.insert("/metadata/annotations", true, annotations::STATUS, "injected")?;
        patch.insert("/metadata/annotations", true, annotations::VOLUME, &certs)?;
        // This tells the renewer from those of earlier releases, whose confirmation a rotation would wait for in vain.
        let has_renewer =
            matches!(self.decision.delivery, Delivery::Agent(_)) && !self.decision.options.bootstrapper_only;
        if has_renewer && !self.injector.renewer.is_autocert {
            patch.insert("/metadata/annotations", true, annotations::CONFIRMED, "{}")?;
        }
        if let Some(token) = self.inputs.token {
            patch.insert("/metadata/labels", pod.metadata.labels.is_some(), TOKEN_ID_LABEL, &token.id)?;
        }
        Ok(patch.finish())
    }

    fn add_agent(&self, patch: &mut Patch, enrollment: AgentEnrollment, certs: &str) -> Result<(), Denial> {
        let (injector, pod) = (self.injector, self.decision.pod);
        let volumes = Volumes {
            enrollment: unique(ENROLLMENT_VOLUME, |name| name == certs || pod.has_volume(name)),
            certs: certs.into(),
        };
        let containers = containers::build(self, enrollment, &volumes);
        patch.extend(
            "/spec/initContainers",
            pod.spec.init_containers.is_some(),
            self.decision.options.init_first,
            &containers,
        )?;

        let mut mounts = containers.iter().flat_map(|container| container.volume_mounts.iter().flatten());
        let count = if mounts.any(|mount| mount.name == volumes.enrollment) { 2 } else { 1 };
        let has_volumes = pod.spec.volumes.is_some();
        if volumes.certs == injector.volume.name && volumes.enrollment == ENROLLMENT_VOLUME {
            patch.extend("/spec/volumes", has_volumes, false, &injector.usual_volumes[..count])?;
        } else {
            let renamed = [
                Volume { name: volumes.certs, ..injector.volume.clone() },
                template::enrollment_volume(volumes.enrollment),
            ];
            patch.extend("/spec/volumes", has_volumes, false, &renamed[..count])?;
        }

        let listed = &pod.spec.image_pull_secrets;
        let missing: Vec<_> = injector
            .pull_secrets
            .iter()
            .filter(|ours| listed.iter().flatten().all(|secret| secret.name != ours.name))
            .collect();
        patch.extend("/spec/imagePullSecrets", listed.is_some(), false, &missing)
    }

    fn mount(&self, patch: &mut Patch, volume: &str) -> Result<(), Denial> {
        let folder = self.decision.options.mount_path;
        let mount = [containers::read_only(volume, folder)];
        let spec = &self.decision.pod.spec;
        for (list, containers) in [
            ("initContainers", spec.init_containers.as_deref().unwrap_or_default()),
            ("containers", &spec.containers),
        ] {
            for (index, container) in containers.iter().enumerate() {
                // On a second pass, the agent is among the containers.
                let has_it =
                    |mount: &object::Mount| Some(mount.name.as_str()) == self.decision.existing_volume;
                let is_free = container.mounts().all(|mount| !has_it(mount) && !mount.is_at(folder));
                if is_free && self.decision.options.mounts_into(&container.name) {
                    patch.extend(
                        &format!("/spec/{list}/{index}/volumeMounts"),
                        container.volume_mounts.is_some(),
                        false,
                        &mount,
                    )?;
                }
            }
        }
        Ok(())
    }

    /// A pod that is created from a saved copy of an injected one still names the CA of that time.
    fn update_addresses(&self, patch: &mut Patch) -> Result<(), Denial> {
        let pod = self.decision.pod;
        let (ca, authority) = (self.ca_url().as_str(), self.authority_url().as_str());
        for (index, container) in pod.spec.init_containers.iter().flatten().enumerate() {
            let Some(agent) = pod.as_agent(container) else { continue };
            let list = format!("/spec/initContainers/{index}/env");
            for (name, wanted) in [
                (env::CA_URL, ca),
                (env::AUTHORITY_URL, authority),
                (env::FINGERPRINT, self.inputs.fingerprint),
            ] {
                let variable = containers::text(name, wanted);
                match container.variable(name) {
                    Some((at, value)) if value != wanted && !wanted.is_empty() => {
                        patch.replace(&format!("{list}/{at}"), variable)?;
                    }
                    None if name == env::AUTHORITY_URL
                        && authority != ca
                        && agent.kind == AgentKind::Gatehouse =>
                    {
                        patch.add(&format!("{list}/-"), variable)?;
                    }
                    _ => {}
                }
            }
        }
        Ok(())
    }

    fn authority_url(&self) -> &BaseUrl {
        let authority = self.inputs.authority;
        authority
            .by_address
            .as_ref()
            .filter(|_| !self.decision.pod.uses_cluster_dns())
            .unwrap_or(&authority.by_name)
    }

    /// Where the token and the current certificate are presented.
    fn ca_url(&self) -> &BaseUrl {
        let has_token = self.decision.delivery == Delivery::Agent(AgentEnrollment::TokenSecret);
        let remote_ca = self.inputs.step_ca.filter(|_| has_token);
        remote_ca.unwrap_or_else(|| self.authority_url())
    }
}

impl TokenRef {
    /// The ID comes from the review's UID, so that a dry run shows the same patch that a real request would get.
    pub fn new(subject: &Subject, review_uid: &str) -> Self {
        let id = format!("{:.32}", sha256_hex(review_uid.as_bytes()));
        let words: Vec<_> = subject
            .common_name
            .split(|c: char| !c.is_ascii_alphanumeric())
            .filter(|word| !word.is_empty())
            .collect();
        let stem = format!("{:.50}", words.join("-").to_ascii_lowercase());
        Self { secret: format!("{stem}-{id:.12}").trim_start_matches('-').to_owned(), id }
    }
}

/// Returns `base`, or `base-2` and so on if the pod already uses that name.
fn unique(base: &str, is_taken: impl Fn(&str) -> bool) -> String {
    let mut name = base.to_owned();
    let mut number = 1;
    while is_taken(&name) {
        number += 1;
        name = format!("{base:.55}-{number}");
    }
    name
}
