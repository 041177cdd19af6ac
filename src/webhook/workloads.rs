//! Warns, when a workload is applied, of what would go wrong when its pods are created.

use super::{
    Webhooks,
    response::{Allowed, Verdict},
    review::Request,
    services,
};
use crate::{
    cluster::namespaces,
    policy::ClosedNamespace,
    text::message,
    workload::{
        self, metadata,
        pod::{Pod, PodTemplate, Workload},
        secret::{Service, service},
    },
};

/// This never denies, not even an object that it can't read.
pub async fn admit(webhooks: &Webhooks, request: &Request<'_>) -> Verdict {
    if request.is_for("Service") {
        return Ok(Allowed { patch: None, warnings: services::warnings(webhooks, request).await });
    }
    if request.is_for_ingress() {
        // Only its metadata is read, which a Service has too.
        let warning = request.object::<Service>().ok().and_then(|it| service::ingress_warning(&it.metadata));
        return Ok(Allowed { patch: None, warnings: Vec::from_iter(warning) });
    }
    let Some((mut warnings, asks_for_certificate)) = check(webhooks, request) else {
        return Ok(Allowed::default());
    };
    if asks_for_certificate {
        match namespaces::check_open(&webhooks.client, &request.namespace, &webhooks.own_namespace).await {
            Ok(Err(closed @ ClosedNamespace::Exempt(_))) => warnings.push(closed.to_string()),
            Ok(Err(closed)) => warnings.push(format!("no certificate will be injected: {closed}")),
            Ok(Ok(())) | Err(_) => {}
        }
    }
    Ok(Allowed { patch: None, warnings })
}

/// This is not async, so that only one template is in memory at a time.
fn check(webhooks: &Webhooks, request: &Request<'_>) -> Option<(Vec<String>, bool)> {
    let PodTemplate { pod, misplaced, .. } = if request.is_for("Pod") {
        request.object::<Pod>().ok()?.into()
    } else {
        request.object::<Workload>().ok()?.into_template()?
    };
    let mut warnings = match webhooks.decide(&pod, &request.namespace) {
        Ok(Some(decision)) => decision.warnings(),
        Ok(None) => workload::pod::warnings_without_name(&pod),
        Err(denial) => metadata::misspelled(&pod.metadata)
            .chain([format!("Gatehouse will refuse the pods: {}", message(&denial))])
            .collect(),
    };
    warnings.extend(misplaced);
    Some((warnings, pod.asks_for_files()))
}
