//! The checks of an installation as a whole.

use std::time::Duration;

use jiff::Timestamp;

use super::{
    CheckError, Finding, Outcome, Report, authority, cas, dry_run, kubelets, progress, replicas::Replicas,
    trust,
};
use crate::{
    ca::Ca,
    cluster::{
        certificate_apis::CertificateApis, configurations::ConfigurationApi, installed::Installed, lease,
        namespaces,
    },
    config::{Config, Enrollment},
    policy::{
        registration,
        webhooks::{ConfigurationId, WebhookSettings},
    },
};

/// How long after the first replica is ready its Service may still refuse connections.
const ROUTING_DELAY: Duration = Duration::from_secs(15);

pub async fn check(installed: &Installed, config: &Config) -> Result<Report, CheckError> {
    let mut report = Report::default();
    let Installed { client, installation } = installed;
    let replicas = Replicas::read(installed).await?;
    report.add("replicas", replicas.check(installed));
    let routed_by = replicas.ready().map(|(_, since)| since + ROUTING_DELAY).min();
    report.add("leader", retry_until(routed_by, async || leader(installed).await).await);

    let serving_root = match replicas.setting("tls-ca") {
        None => cas::check_serving(installed, &mut report).await,
        Some(_) => None,
    };
    let stored = cas::check_workload(installed, &mut report).await;
    if let Some(stored) = &stored {
        progress::check(installed, config, stored, &mut report).await;
    }
    let workload = stored.map(|stored| stored.ca);
    let roots = workload.as_ref().map(Ca::roots).filter(|roots| !roots.is_empty());

    let enabled = Vec::from_iter(namespaces::enabled(client).await?);
    let reach = async || authority::check(installed, &replicas, roots.as_deref()).await;
    report.add("authority", retry_until(routed_by, reach).await);
    let settings = WebhookSettings {
        installation: installation.clone(),
        service_port: 443,
        url: None,
        internal_domain: config.internal_domain.clone(),
        namespace_protection: true,
    };
    for id in ConfigurationId::ALL {
        let handle = ConfigurationApi::new(client, installation, id);
        let Some(live) = handle.get().await? else {
            let is_off =
                id == ConfigurationId::NamespaceProtection && !replicas.is_on("enable-namespace-protection");
            report.add(
                &handle.name,
                if is_off {
                    Outcome::Ok.with("switched off")
                } else {
                    Outcome::Failed.with("not registered")
                },
            );
            continue;
        };
        let mut expected = settings.render(id, &[])?.into_iter().flat_map(|expected| expected.webhooks);
        let missing = expected.find(|hook| live.webhooks.iter().all(|live| live.name != hook.name));
        let registered = match live.installation() {
            Some(other) if other != *installation => (Outcome::Failed, format!("points at {other}")),
            _ if let Some(hook) = missing => (Outcome::Failed, format!("it lacks the hook {}", hook.name)),
            _ if !live.trusts(serving_root.as_slice()) => {
                (Outcome::Failed, "its CA bundle lacks the serving CA".into())
            }
            _ if registration::is_paused(&live) => {
                (Outcome::Warning, format!("repair is paused by {}", registration::PAUSE_ANNOTATION))
            }
            _ => (Outcome::Ok, "registered and trusted".into()),
        };
        report.add(&handle.name, Ok(registered));
        for hook in &live.webhooks {
            let attempt = async || dry_run::try_hook(installed, config, &enabled, &hook.name).await;
            report.add(&hook.name, retry_until(routed_by, attempt).await);
        }
    }
    let apis = CertificateApis::discover(client, Enrollment::default()).await?;
    report.add("kubelets", kubelets::check(client, config).await);
    let bundles = async || trust::bundles(installed, config, &apis, &enabled, workload.as_ref()).await;
    report.add("namespaces", retry_until(routed_by, bundles).await);
    if config.trust.is_set() {
        report.add("additional roots", trust::additional_roots(installed, &config.trust, &apis).await);
    }
    report.add("pods' certificates", trust::pods(installed, &enabled).await);
    if config.has_service_secrets() {
        report.add("Services' Secrets", trust::service_secrets(installed).await);
    }
    Ok(report)
}

async fn retry_until(deadline: Option<Timestamp>, attempt: impl AsyncFn() -> Finding) -> Finding {
    // This machine's clock may be behind the cluster's.
    let deadline = deadline.min(Some(Timestamp::now() + ROUTING_DELAY));
    loop {
        match attempt().await {
            Ok((Outcome::Failed, _)) if Some(Timestamp::now()) < deadline => {
                tokio::time::sleep(Duration::from_millis(250)).await;
            }
            finding => return finding,
        }
    }
}

async fn leader(installed: &Installed) -> Finding {
    match lease::live_leader(&installed.client, &installed.installation).await? {
        Some(pod) if pod.is_empty() => Outcome::Warning.with("the Lease has just been given up"),
        Some(pod) => Outcome::Ok.with(pod),
        None => Outcome::Failed.with("nobody holds the Lease, so nothing is repaired or rotated"),
    }
}
