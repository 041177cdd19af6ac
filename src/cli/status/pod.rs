//! Why one pod has or lacks a certificate, following the path that it takes to get one.

use anyhow::{Context, Result, anyhow, bail, ensure};
use k8s_openapi::api::core::v1::{self as core, ContainerStatus};
use kube::Api;

use super::{Finding, Outcome, Report};
use crate::{
    cli::installed::Installed,
    cluster::{self, namespaces},
    config::{Config, duration},
    inject::{Identity, Pod, annotations},
    policy::{self, Rules, names::service_names},
    wellknown::{Installation, env},
};

pub async fn explain(
    installed: &Installed,
    config: &Config,
    namespace: &str,
    name: &str,
    report: &mut Report,
) -> Result<()> {
    let live =
        cluster::found(Api::<core::Pod>::namespaced(installed.client.clone(), namespace).get(name).await)?;
    let live = live.with_context(|| {
        format!(
            "there is no pod {namespace}/{name}; if it was denied, see `kubectl -n {namespace} get events`"
        )
    })?;
    let pod = Pod::try_from(&live)?;

    report.add("namespace", check_namespace(installed, namespace).await);
    report.add("names", names(&installed.installation, config, &pod, namespace));
    annotations::misspelt(&pod)
        .for_each(|warning| report.add("annotations", Ok((Outcome::Warning, warning))));
    if !report.is_healthy() && pod.annotation(annotations::STATUS).is_none() {
        return Ok(());
    }

    let mut agents = pod
        .spec
        .init_containers
        .iter()
        .flatten()
        .filter(|container| container.has_env(env::CA_URL))
        .peekable();
    if agents.peek().is_none() {
        let why = "nothing was injected: the pod is older than its annotation, the namespace's label or the webhook; create it again";
        report.add("injection", Err(anyhow!(why)));
    }
    let statuses = live.status.and_then(|status| status.init_container_statuses).unwrap_or_default();
    for agent in agents {
        let status = statuses.iter().find(|status| status.name == agent.name);
        let logs = format!("kubectl -n {namespace} logs {name} -c {}", agent.name);
        report.add(&agent.name, container(status, agent.restart_policy.is_some(), &logs));
    }
    Ok(())
}

async fn check_namespace(installed: &Installed, namespace: &str) -> Finding {
    ensure!(!policy::is_exempt(namespace, &installed.installation.namespace), policy::exempt(namespace));
    ensure!(namespaces::is_enabled(&installed.client, namespace).await?, policy::not_enabled(namespace));
    Ok((Outcome::Ok, format!("`{namespace}` is enabled")))
}

fn names(installation: &Installation, config: &Config, pod: &Pod, namespace: &str) -> Finding {
    let rules = Rules::new(
        config,
        service_names(&installation.name, &installation.namespace, &config.cluster_domain()).into(),
    );
    let identity = Identity::of(pod, namespace, &rules)?;
    let identity = identity.with_context(|| {
        format!("the pod asks for no certificate; annotate its template with {}", annotations::NAME)
    })?;
    let lifetime = duration::display(identity.duration.unwrap_or(rules.lifetimes.default));
    Ok((Outcome::Ok, format!("{}, for {lifetime} at a time", identity.subject)))
}

fn container(status: Option<&ContainerStatus>, is_renewer: bool, logs: &str) -> Finding {
    let Some((status, state)) = status.and_then(|status| Some((status, status.state.as_ref()?))) else {
        bail!("the kubelet has not started the pod; `kubectl describe pod` says what it waits for");
    };
    let last_end = state.terminated.as_ref().or_else(|| status.last_state.as_ref()?.terminated.as_ref());
    let cause =
        last_end.and_then(|end| end.message.as_deref()).map(str::trim).filter(|message| !message.is_empty());
    match (&state.running, &state.terminated, cause) {
        (_, Some(end), _) if end.exit_code == 0 && !is_renewer => {
            Ok((Outcome::Ok, "got the first certificate".into()))
        }
        (_, Some(end), None) if end.exit_code == 0 => Ok((Outcome::Ok, "stopped with the pod".into())),
        (Some(_), _, cause) if is_renewer && status.started == Some(true) => Ok(match cause {
            None => (Outcome::Ok, "keeps the certificate fresh".into()),
            Some(cause) => (Outcome::Warning, format!("running again, after: {cause}; see `{logs}`")),
        }),
        (.., Some(cause)) => bail!("{cause}"),
        (Some(_), ..) => bail!("still trying for a certificate; see `{logs}`"),
        _ => {
            let waiting = state.waiting.clone().unwrap_or_default();
            bail!(
                "has not run yet: {}",
                [waiting.reason, waiting.message].into_iter().flatten().collect::<Vec<_>>().join(": ")
            )
        }
    }
}
