//! Which of a pod's containers fetch its certificate. This is the one answer to "is this our agent?".

use super::{
    Pod,
    object::{Container, Mount},
};
use crate::{
    wellknown::{CERTS_DIR, ENROLLMENT_DIR, env},
    workload::annotations,
};

/// A container that has a CA's URL, and can write to the certificate volume. Only this proves an earlier
/// injection, since anyone can set an annotation.
#[derive(Clone, Copy)]
pub struct AgentContainer<'a> {
    pub container: &'a Container,
    /// The name of the certificate volume.
    pub volume: &'a str,
    pub kind: AgentKind,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AgentKind {
    Gatehouse,
    /// autocert's bootstrapper or renewer, whichever webhook injected it.
    Autocert,
}

impl Pod {
    pub fn agents(&self) -> impl Iterator<Item = AgentContainer<'_>> {
        self.all_containers().filter_map(|container| self.as_agent(container))
    }

    /// The agents that run before the app, and so can give it its first certificate.
    pub fn init_agents(&self) -> impl Iterator<Item = AgentContainer<'_>> {
        self.spec.init_containers.iter().flatten().filter_map(|container| self.as_agent(container))
    }

    /// The containers and init containers that the pod's author wrote.
    pub fn app_containers(&self) -> impl Iterator<Item = &Container> {
        self.all_containers().filter(|container| self.as_agent(container).is_none())
    }

    /// The certificate volume, if Gatehouse has injected this pod.
    pub fn injected_volume(&self) -> Option<&str> {
        self.annotation(annotations::VOLUME).filter(|&volume| {
            self.init_agents().any(|agent| agent.volume == volume)
                || self.projected_certificates().any(|name| name == volume)
                || (self.is_trust_only() && self.has_volume(volume))
        })
    }

    /// The volumes for which the kubelet gets a certificate from us, whoever wrote them.
    pub fn projected_certificates(&self) -> impl Iterator<Item = &str> {
        let volumes = self.spec.volumes.iter().flatten();
        volumes.filter(|volume| volume.projects_our_certificate()).map(|volume| volume.name.as_str())
    }

    pub fn is_served_by_kubelet(&self) -> bool {
        self.projected_certificates().next().is_some()
    }

    /// Whether a renewer keeps the certificate fresh. autocert's own webhook adds one as a plain container.
    pub fn is_renewed(&self) -> bool {
        self.agents().any(|agent| agent.container.is_sidecar())
            || self.spec.containers.iter().any(|container| self.as_agent(container).is_some())
    }

    /// autocert's renewer never fetches new roots, and can't be asked to renew.
    pub fn has_our_renewer(&self) -> bool {
        self.agents().any(|agent| agent.kind == AgentKind::Gatehouse && agent.container.is_sidecar())
    }

    pub fn as_agent<'a>(&self, container: &'a Container) -> Option<AgentContainer<'a>> {
        if !container.has_env(env::CA_URL) {
            return None;
        }
        let named = self.annotation(annotations::VOLUME);
        // autocert's webhook doesn't name the volume, and its templates may mount it anywhere.
        let is_autocerts = named.is_none()
            && self.annotation(annotations::STATUS).is_some()
            && container.has_env(env::COMMON_NAME);
        let is_ours = container.mounts().any(|mount| mount.is_at(ENROLLMENT_DIR));
        // A copy of a pod may have lost the annotation, and a template may mount the volume anywhere.
        let dir = container.variable(env::DIR).filter(|_| is_ours).map_or(CERTS_DIR, |(_, dir)| dir);
        let is_certs = |mount: &&Mount| is_autocerts || named == Some(&mount.name) || mount.is_at(dir);
        let certs = container.mounts().filter(|mount| mount.read_only != Some(true)).find(is_certs);
        let certs = certs.filter(|mount| self.has_volume(&mount.name))?;
        let kind = if is_ours { AgentKind::Gatehouse } else { AgentKind::Autocert };
        Some(AgentContainer { container, volume: &certs.name, kind })
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn an_agent_knows_a_ca_and_writes_to_the_certificate_volume() {
        let certs = json!({"name": "certs", "mountPath": CERTS_DIR});
        let enrollment = json!({"name": "token", "mountPath": ENROLLMENT_DIR, "readOnly": true});
        for (variable, mounts, expected) in [
            (env::CA_URL, json!([certs, enrollment]), Some(AgentKind::Gatehouse)),
            (env::CA_URL, json!([certs]), Some(AgentKind::Autocert)),
            (env::CA_URL, json!([{"name": "certs", "mountPath": "/elsewhere"}]), Some(AgentKind::Autocert)),
            (env::CA_URL, json!([{"name": "certs", "mountPath": CERTS_DIR, "readOnly": true}]), None),
            (env::CA_URL, json!([{"name": "data", "mountPath": "/data"}]), None),
            (env::CA_URL, json!([{"name": "undeclared", "mountPath": CERTS_DIR}]), None),
            ("OTHER", json!([certs, enrollment]), None),
        ] {
            let pod: Pod = serde_json::from_value(json!({
                "metadata": {"annotations": {annotations::VOLUME: "certs"}},
                "spec": {
                    "initContainers": [{"name": "it", "env": [{"name": variable}], "volumeMounts": mounts}],
                    "volumes": [{"name": "certs"}, {"name": "data"}],
                },
            }))
            .unwrap();
            assert_eq!(pod.agents().next().map(|agent| agent.kind), expected, "{variable}, {mounts}");
            assert_eq!(pod.injected_volume().is_some(), expected.is_some());
        }
    }
}
