//! The operator's Deployment and its pods, and the settings that they run with.

use std::{collections::BTreeMap, time::Duration};

use jiff::Timestamp;
use k8s_openapi::api::{
    apps::v1::Deployment,
    core::v1::{ConfigMap, Container, ContainerStatus, Pod},
};
use kube::{Api, ResourceExt, api::ListParams, core::Selector};

use super::{CheckError, Finding, Outcome};
use crate::{
    cluster::{installed::Installed, pods::readiness},
    text::cut,
};

/// A replica that has crashed within this time may well do so again.
const RECENT: Duration = Duration::from_mins(10);

pub struct Replicas {
    deployment: Option<Deployment>,
    pods: Vec<Pod>,
    environment: BTreeMap<String, String>,
}

impl Replicas {
    pub async fn read(installed: &Installed) -> Result<Self, CheckError> {
        let (client, namespace) = (&installed.client, &installed.installation.namespace);
        let deployment = Api::<Deployment>::namespaced(client.clone(), namespace)
            .get_opt(&installed.installation.name)
            .await?;
        let mut replicas = Self { deployment, pods: Vec::new(), environment: BTreeMap::new() };
        let selector = replicas
            .deployment
            .as_ref()
            .and_then(|it| Selector::try_from(it.spec.as_ref()?.selector.clone()).ok());
        if let Some(selector) = selector {
            let pods = Api::<Pod>::namespaced(client.clone(), namespace)
                .list(&ListParams::default().labels_from(&selector))
                .await?;
            replicas.pods.extend(pods.into_iter().filter(|pod| pod.metadata.deletion_timestamp.is_none()));
        }
        if let Some(container) = replicas.container() {
            replicas.environment =
                environment(&Api::namespaced(client.clone(), namespace), container).await?;
        }
        Ok(replicas)
    }

    /// The value of an operator's flag, such as `tls-ca`, from the arguments or else from its variable.
    pub fn setting(&self, flag: &str) -> Option<&str> {
        let container = self.container()?;
        let words: Vec<_> = [&container.command, &container.args].into_iter().flatten().flatten().collect();
        let given = words.iter().enumerate().rev().find_map(|(index, word)| {
            match word.strip_prefix("--")?.strip_prefix(flag)? {
                "" => Some(
                    words
                        .get(index + 1)
                        .filter(|next| !next.starts_with('-'))
                        .map_or("true", |next| next.as_str()),
                ),
                rest => rest.strip_prefix('='),
            }
        });
        let variable = format!("GATEHOUSE_{}", flag.replace('-', "_").to_uppercase());
        given
            .or_else(|| self.environment.get(&variable).map(String::as_str))
            .filter(|value| !value.is_empty())
    }

    pub fn is_on(&self, flag: &str) -> bool {
        let is_true = |value: &str| {
            ["true", "t", "yes", "y", "on", "1"].iter().any(|word| value.eq_ignore_ascii_case(word))
        };
        self.setting(flag).is_some_and(is_true)
    }

    /// Each with the time since which it has been ready.
    pub fn ready(&self) -> impl Iterator<Item = (String, Timestamp)> {
        self.pods
            .iter()
            .filter_map(|pod| Some((pod.name_any(), readiness(pod)?.last_transition_time.as_ref()?.0)))
    }

    pub fn check(&self, installed: &Installed) -> Finding {
        let installation = &installed.installation;
        let Some(deployment) = &self.deployment else {
            return Outcome::Warning.with(format!(
                "there is no Deployment {installation}; check --namespace and --service-name"
            ));
        };
        let wanted = deployment.spec.as_ref().and_then(|spec| spec.replicas).unwrap_or(1);
        let ready = deployment.status.as_ref().and_then(|status| status.ready_replicas).unwrap_or(0);
        // In a stalled rollout the old replicas are all ready, and only the new one's own status tells.
        let troubles = self.pods.iter().flat_map(|pod| {
            let statuses = pod.status.iter().flat_map(|status| status.container_statuses.iter().flatten());
            statuses.filter_map(move |status| {
                trouble(status).map(|(outcome, what)| (outcome, pod.name_any(), what))
            })
        });
        match troubles.max_by_key(|(outcome, ..)| *outcome == Outcome::Failed) {
            Some((outcome, pod, what)) if ready > 0 || outcome == Outcome::Failed => {
                outcome.with(format!("{ready} of {wanted} ready; {pod} {what}"))
            }
            _ if ready == 0 => Outcome::Failed.with(format!(
                "none of {wanted} is ready; see `kubectl -n {} get events`",
                installation.namespace
            )),
            _ => if ready < wanted { Outcome::Warning } else { Outcome::Ok }
                .with(format!("{ready} of {wanted} ready")),
        }
    }

    fn container(&self) -> Option<&Container> {
        let containers = &self.deployment.as_ref()?.spec.as_ref()?.template.spec.as_ref()?.containers;
        containers.iter().find(|container| container.name == "operator").or(containers.first())
    }
}

fn trouble(status: &ContainerStatus) -> Option<(Outcome, String)> {
    let waiting = status.state.as_ref().and_then(|state| state.waiting.as_ref()?.reason.as_deref());
    let end =
        [&status.state, &status.last_state].into_iter().flatten().find_map(|state| state.terminated.as_ref());
    let Some(end) = end else {
        return waiting
            .filter(|reason| reason.contains("Err") || reason.contains("BackOff"))
            .map(|reason| (Outcome::Failed, format!("can't start: {reason}")));
    };
    let last_line = end.message.as_deref().and_then(|message| message.trim().lines().next_back());
    let cause = format!(
        "{}: {}",
        end.reason.as_deref().unwrap_or("exited"),
        cut(last_line.unwrap_or("no message"), 400)
    );
    if !status.ready {
        return Some((Outcome::Failed, format!("is crash-looping ({cause})")));
    }
    let is_recent = end.finished_at.as_ref().is_some_and(|at| at.0 > Timestamp::now() - RECENT);
    is_recent.then(|| (Outcome::Warning, format!("has restarted recently ({cause})")))
}

/// Leaves out values from Secrets, since no setting that `status` looks at is secret.
async fn environment(
    maps: &Api<ConfigMap>,
    container: &Container,
) -> Result<BTreeMap<String, String>, CheckError> {
    let data = async |name: &str| {
        Ok::<_, CheckError>(maps.get_opt(name).await?.and_then(|map| map.data).unwrap_or_default())
    };
    let mut variables = BTreeMap::new();
    for source in container.env_from.iter().flatten() {
        if let Some(map) = &source.config_map_ref {
            let prefix = source.prefix.as_deref().unwrap_or_default();
            variables.extend(
                data(&map.name).await?.into_iter().map(|(name, value)| (format!("{prefix}{name}"), value)),
            );
        }
    }
    for variable in container.env.iter().flatten() {
        let value = match variable.value_from.as_ref().and_then(|source| source.config_map_key_ref.as_ref()) {
            Some(key) => data(&key.name).await?.remove(&key.key),
            None => variable.value.clone(),
        };
        variables.extend(value.map(|value| (variable.name.clone(), value)));
    }
    Ok(variables)
}
