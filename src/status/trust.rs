//! Whether the roots and the certificates are wherever they are asked for.

use std::pin::pin;

use futures::TryStreamExt;
use jiff::Timestamp;
use k8s_openapi::api::core::v1::ConfigMap;
use kube::Api;

use super::{
    Finding, Outcome,
    certificates::{self, ListedDelivery},
};
use crate::{
    ca::{Ca, holdup::Holdup},
    cluster::{
        ClusterError,
        api::index::Key,
        bundle::{self, Bundle},
        certificate_apis::CertificateApis,
        consumers::Consumers,
        installed::Installed,
        pods, secrets,
    },
    config::{Config, Trust},
    text::summarize,
    workload::{
        record::CertificateRecord,
        state::{State, Trusted},
    },
};

/// `ca` is `None` where its Secret can't be read. What only the admin can write fails the check. A team's own bundle
/// is a warning, unless nothing shows that the operator publishes at all.
pub async fn bundles(
    installed: &Installed,
    config: &Config,
    apis: &CertificateApis,
    enabled: &[String],
    ca: Option<&Ca>,
) -> Finding {
    let (client, own_namespace) = (&installed.client, &installed.installation.namespace);
    let own = Bundle::read(client, own_namespace).await?;
    let published = own.as_ref().map(Bundle::own_roots).unwrap_or_default();
    let roots = ca.map(Ca::roots).filter(|roots| !roots.is_empty()).unwrap_or_else(|| published.clone());
    let additional = match &own {
        Some(own) => own.additional_roots(),
        None => config.trust.read(roots_map(installed, &config.trust).await?, &[]).roots,
    };
    // If the issuer's roots are unknown, it only checks that the bundles exist.
    let mut wanted = roots.clone();
    for root in additional.into_iter().filter(|_| !roots.is_empty()) {
        if !wanted.contains(&root) {
            wanted.push(root);
        }
    }
    let stale = bundle::lacking(client, enabled, &wanted).await?;

    let mut behind = if roots.is_empty() {
        Vec::new()
    } else {
        let signing = ca.map_or_else(|| roots.iter().take(1).cloned().collect(), Ca::signing_roots);
        Consumers::new(client, config).behind(apis, &roots, &signing).await?
    };
    let is_publishing = ca.and_then(|ca| ca.next.as_ref()).is_some_and(|next| next.switch_at.is_none());
    // Older releases keep no bundle of their own.
    let is_own_stale = if own.is_some() { published != roots } else { is_publishing || !stale.is_empty() };
    if is_own_stale {
        behind.insert(0, Holdup::TrustBundle(own_namespace.clone()));
    }
    if !behind.is_empty() {
        let all: Vec<_> = behind.iter().map(Holdup::to_string).chain(stale).collect();
        let effect = if is_publishing { ", which holds up the rotation" } else { "" };
        return Outcome::Failed.with(format!(
            "the trust bundle is missing or out of date in {}{effect}",
            summarize(&all, ", ")
        ));
    }
    if !stale.is_empty() {
        return Outcome::Warning.with(format!(
            "the trust bundle is missing or out of date in {}; the Event TrustBundleFailed says why, and a rotation does not wait for a bundle that refuses the new root",
            summarize(&stale, ", ")
        ));
    }
    Ok(match enabled.len() {
        0 => (Outcome::Warning, "none is enabled; label one with autocert.step.sm=enabled".into()),
        count => (Outcome::Ok, format!("{count} enabled: {}", summarize(enabled, ", "))),
    })
}

async fn roots_map(installed: &Installed, trust: &Trust) -> kube::Result<Option<ConfigMap>> {
    let Some(name) = &trust.config_map else { return Ok(None) };
    Api::namespaced(installed.client.clone(), &installed.installation.namespace).get_opt(name).await
}

pub async fn additional_roots(installed: &Installed, trust: &Trust, apis: &CertificateApis) -> Finding {
    let own = Bundle::read(&installed.client, &installed.installation.namespace).await?;
    let published = own.unwrap_or_default().additional_roots();
    let found = trust.read(roots_map(installed, trust).await?, &published);
    if !found.faults.is_empty() {
        return Outcome::Failed.with(summarize(&found.faults, ". Also, "));
    }
    if !found.warnings.is_empty() {
        return Outcome::Warning.with(summarize(&found.warnings, ". Also, "));
    }
    if !apis.has_trust_bundle(&installed.client, &published).await? {
        return Outcome::Warning
            .with("the ClusterTrustBundle lacks some of them; the Event TrustBundleFailed says why");
    }
    Outcome::Ok.with(match &trust.config_map {
        Some(name) => format!("{} in ConfigMap `{name}` and the config", found.roots.len()),
        None => format!("{} in the config", found.roots.len()),
    })
}

/// A pod whose record says that it was cut off fails the check. Any other trouble is for its team to fix.
pub async fn pods(installed: &Installed, enabled: &[String]) -> Finding {
    let (trusted, mut states) = (trusted(installed).await?, Vec::new());
    let mut pods = pin!(pods::records(&installed.client));
    while let Some(pod) = pods.try_next().await? {
        let (key, record) =
            (Key::of(&pod.metadata), CertificateRecord::read(pod.metadata.annotations.as_ref()));
        let state =
            record.of_pod(pod.metadata.uid.as_deref()).health().state(trusted.as_ref(), Timestamp::now());
        if state != State::Unknown {
            states.push((
                state,
                state == State::Untrusted && enabled.iter().any(|it| *it == *key.namespace),
                key.to_string(),
            ));
        }
    }
    sum_up(states)
}

/// A refusal is for the Secret's owner to fix, so it is only a warning here.
pub async fn service_secrets(installed: &Installed) -> Finding {
    let (trusted, mut states) = (trusted(installed).await?, Vec::new());
    for pair in secrets::list(&installed.client, None).await? {
        let Some(it) = certificates::of_pair(&installed.client, pair).await else { continue };
        let state = it.record.health().state(trusted.as_ref(), Timestamp::now());
        // Anyone can make a Secret with our label, and nothing renews one that has lost its Service.
        let fails = matches!(state, State::Overdue | State::Untrusted | State::Expired)
            && it.delivery != ListedDelivery::Orphan;
        states.push((state, fails, format!("{} in {}", it.holder, it.namespace)));
    }
    sum_up(states)
}

async fn trusted(installed: &Installed) -> Result<Option<Trusted>, ClusterError> {
    Ok(certificates::trusted_roots(&installed.client, &installed.installation.namespace)
        .await?
        .as_deref()
        .map(Trusted::new))
}

/// Takes each certificate's state, whether that fails the check, and its name.
fn sum_up(mut states: Vec<(State, bool, String)>) -> Finding {
    states.sort_by_key(|(_, fails, _)| !fails);
    let bad = states.iter().filter(|(state, ..)| *state != State::Valid);
    let names: Vec<_> = bad.map(|(state, _, name)| format!("{name} ({state:?})")).collect();
    if names.is_empty() {
        return Outcome::Ok.with(format!("{} valid", states.len()));
    }
    let outcome = if states.iter().any(|(_, fails, _)| *fails) { Outcome::Failed } else { Outcome::Warning };
    outcome.with(format!("these have a problem: {}; `gatehouse list -A` says why", summarize(&names, ", ")))
}
