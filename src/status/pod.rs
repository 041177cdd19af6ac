//! Why one pod has or lacks a certificate, following the path that it takes to get one.

use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::api::core::v1::ContainerStatus;

use super::{
    CheckError, Finding, Outcome, Report,
    certificates::{Holder, ListedDelivery, Row, trusted_roots},
    kubelets,
};
use crate::{
    cluster::{ClusterError, installed::Installed, namespaces, pods},
    config::duration,
    policy::{ClosedNamespace, Rules, names::service_names},
    text::quote,
    workload::{
        annotations, metadata,
        pod::{Identity, Pod},
        record::CertificateRecord,
        state::State,
    },
};

/// A namespace admin can make every check but that of the names, which needs the operator's config.
pub async fn explain(installed: &Installed, namespace: &str, name: &str) -> Result<Report, CheckError> {
    let found = pods::get_whole(&installed.client, namespace, name).await?;
    let (pod, live) =
        found.ok_or_else(|| CheckError::NoPod { namespace: namespace.into(), name: name.into() })?;
    let mut report = Report::default();

    report.add(
        "namespace",
        check_namespace(
            namespace,
            namespaces::check_open(&installed.client, namespace, &installed.installation.namespace).await,
        ),
    );
    let mut lifetime = None;
    report.add("name policy", check_names(installed, &pod, namespace, &mut lifetime).await);
    metadata::misspelled(&pod.metadata)
        .for_each(|warning| report.add("annotations", Outcome::Warning.with(warning)));
    let delivery = ListedDelivery::of(&pod);
    if delivery == ListedDelivery::NotInjected && pod.injected_volume().is_none() {
        if report.is_healthy() || pod.annotation(annotations::STATUS).is_some() {
            let why = "nothing was injected: the pod was created before it was annotated, before its namespace was enabled, or before the webhook was registered; create it again";
            report.add("injection", Outcome::Failed.with(why));
        }
        return Ok(report);
    }

    let statuses = live.status.and_then(|status| status.init_container_statuses).unwrap_or_default();
    for agent in pod.init_agents().map(|agent| agent.container) {
        let status = statuses.iter().find(|status| status.name == agent.name);
        let logs = format!("kubectl -n {namespace} logs {name} -c {}", agent.name);
        report.add(&agent.name, container(status, agent.is_sidecar(), &logs));
    }
    if pod.has_finished() || pod.is_trust_only() {
        return Ok(report);
    }

    let roots = trusted_roots(&installed.client, namespace).await.unwrap_or_else(|error| {
        report.add("trust bundle", Err(error.into()));
        None
    });
    let row = Row::new(
        namespace,
        Holder::Pod(name.into()),
        CertificateRecord::of(&pod.metadata),
        &delivery,
        roots.as_deref(),
    );
    let finding = match (row.state, &delivery) {
        (State::Unknown, ListedDelivery::Kubelet) => {
            kubelets::explain_wait(&installed.client, namespace, &pod).await
        }
        _ => certificate(&row),
    };
    report.add("certificate", finding);
    if let Some(port) = pod.annotation(annotations::VERIFY_PORT).filter(|_| row.state == State::Valid) {
        let served = CertificateRecord::of(&pod.metadata).confirmed.and_then(|it| it.served);
        let (outcome, what) = if served == row.serial {
            (Outcome::Ok, "serves this certificate")
        } else {
            (Outcome::Warning, "has not been seen to serve this certificate yet")
        };
        report.add("app", outcome.with(format!("port {} {what}", quote(port))));
    }
    // With no record, the expiry can still be estimated from the time at which the bootstrapper finished.
    let bootstrapped = statuses
        .iter()
        .filter(|status| pod.init_agents().any(|agent| agent.container.name == status.name))
        .find_map(succeeded_at);
    if let (State::Unknown, ListedDelivery::Once, Some(issued), Some(lifetime)) =
        (row.state, delivery, bootstrapped, lifetime)
    {
        report.add("expiry", never_renewed(issued + lifetime));
    }
    Ok(report)
}

async fn check_names(
    installed: &Installed,
    pod: &Pod,
    namespace: &str,
    lifetime: &mut Option<Duration>,
) -> Finding {
    let no_name = || {
        Outcome::Failed.with(format!(
            "the pod asks for no certificate; annotate its template with {}",
            annotations::NAME
        ))
    };
    if pod.annotation(annotations::NAME).is_none() {
        if pod.is_trust_only() {
            return Outcome::Ok.with("the pod asks for the roots alone");
        }
        if pod.is_served_by_kubelet() {
            return Outcome::Ok.with("the pod requests no names, so its certificate has its SPIFFE ID alone");
        }
        return no_name();
    }
    let (own, config) = (&installed.installation, installed.config().await?);
    let rules =
        Rules::new(&config, service_names(&own.name, &own.namespace, &config.cluster_domain()).into());
    match Identity::of(pod, namespace, &rules) {
        Ok(Some(identity)) => {
            let lifetime = lifetime.insert(identity.duration.unwrap_or(rules.lifetimes.default));
            Outcome::Ok.with(format!(
                "it allows {}, with a lifetime of {}",
                identity.subject,
                duration::display(*lifetime)
            ))
        }
        Ok(None) => no_name(),
        Err(denial) => Outcome::Failed.with(denial),
    }
}

pub(super) fn certificate(row: &Row) -> Finding {
    let issued = match row {
        Row { names: Some(names), serial: Some(serial), not_after: Some(not_after), .. } => {
            format!("{names}, serial {serial}, valid until {not_after}")
        }
        _ => String::new(),
    };
    match row.state {
        State::Valid => Outcome::Ok.with(issued),
        State::Unknown => Outcome::Warning.with(&row.detail),
        _ if issued.is_empty() => Outcome::Failed.with(&row.detail),
        _ => Outcome::Failed.with(format!("{} ({issued})", row.detail)),
    }
}

pub(super) fn check_namespace(
    namespace: &str,
    verdict: Result<Result<(), ClosedNamespace>, ClusterError>,
) -> Finding {
    match verdict? {
        Ok(()) => Outcome::Ok.with(format!("`{namespace}` is enabled")),
        Err(closed) => Outcome::Failed.with(closed),
    }
}

fn succeeded_at(status: &ContainerStatus) -> Option<Timestamp> {
    Some(status.state.as_ref()?.terminated.as_ref().filter(|end| end.exit_code == 0)?.finished_at.as_ref()?.0)
}

fn never_renewed(expiry: Timestamp) -> Finding {
    if expiry <= Timestamp::now() {
        return Outcome::Failed.with(format!(
            "the certificate expired at about {expiry}, and the pod has no renewer; create it again"
        ));
    }
    Outcome::Ok.with(format!("about {expiry}; the pod has no renewer"))
}

fn container(status: Option<&ContainerStatus>, is_renewer: bool, logs: &str) -> Finding {
    let Some((status, state)) = status.and_then(|status| Some((status, status.state.as_ref()?))) else {
        return Outcome::Failed
            .with("the kubelet has not started the pod; `kubectl describe pod` says what it waits for");
    };
    let last_end = state.terminated.as_ref().or_else(|| status.last_state.as_ref()?.terminated.as_ref());
    let cause =
        last_end.and_then(|end| end.message.as_deref()).map(str::trim).filter(|message| !message.is_empty());
    match (&state.running, &state.terminated, cause) {
        (_, Some(end), _) if end.exit_code == 0 && !is_renewer => {
            Outcome::Ok.with("got the first certificate")
        }
        (_, Some(end), None) if end.exit_code == 0 => Outcome::Ok.with("stopped with the pod"),
        (Some(_), _, cause) if is_renewer && status.started == Some(true) => Ok(match cause {
            None => (Outcome::Ok, "running".into()),
            Some(cause) => {
                (Outcome::Warning, format!("running again, after this failure: {cause}; see `{logs}`"))
            }
        }),
        (.., Some(cause)) => Outcome::Failed.with(cause),
        (Some(_), ..) => Outcome::Failed.with(format!("still trying to get a certificate; see `{logs}`")),
        _ => {
            let waiting = state.waiting.clone().unwrap_or_default();
            Outcome::Failed.with(format!(
                "has not run yet: {}",
                [waiting.reason, waiting.message].into_iter().flatten().collect::<Vec<_>>().join(": ")
            ))
        }
    }
}
