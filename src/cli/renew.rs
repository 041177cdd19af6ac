//! `gatehouse renew`

use std::time::Duration;

use anyhow::{Result, bail, ensure};
use jiff::Timestamp;
use k8s_openapi::api::core::v1 as core;
use kube::{
    Api, Client,
    api::{Patch, PatchParams},
};
use serde_json::json;
use tokio::time::{Instant, sleep};

use super::{name::HolderName, print, target::ConnectionArgs};
use crate::{
    cluster::{
        ClusterError,
        api::{fields, patch},
        pods,
    },
    config::{dns_label, duration},
    status::{self, certificates::Holder},
    text::message,
    wellknown::ANNOTATIONS_FILE,
    workload::{
        annotations,
        record::CertificateRecord,
        secret::{self, SecretOwner},
    },
};

#[derive(clap::Args)]
#[command(
    after_help = "This sets an annotation on the pod or on the Secret, so you need permission to patch that."
)]
pub struct RenewArgs {
    /// What should get a new key and a new certificate: NAMESPACE/POD, NAMESPACE/service/NAME, NAMESPACE/secret/NAME, or a name from `gatehouse list`
    name: HolderName,
    /// The namespace, if the name has none [default: the context's]
    #[arg(short, long, value_parser = dns_label)]
    namespace: Option<String>,
    /// How long to wait for the new certificate
    #[arg(long, default_value = "2m", value_parser = duration::parse)]
    timeout: Duration,
    #[command(flatten)]
    connection: ConnectionArgs,
}

pub async fn run(RenewArgs { name, mut namespace, timeout, connection }: RenewArgs) -> Result<()> {
    let client = connection.client().await?;
    let (namespace, holder) = name.resolve(&client, &mut namespace).await;
    if let Holder::Pod(name) = &holder {
        let before = ask_agent(&client, &namespace, name).await?;
        let read = async || {
            Ok(pods::get(&client, &namespace, name).await?.map(|pod| CertificateRecord::of(&pod.metadata)))
        };
        return await_certificate(("Pod", &format!("{namespace}/{name}")), &before, read, timeout).await;
    }
    let (service, secret) = status::secret::find(&client, &namespace, &holder).await?;
    let path = format!("{namespace}/{holder}");
    match secret.as_ref().map(secret::owner) {
        Some(SecretOwner::Csr(_)) => {
            bail!("{path} has the certificate of a CSR, which is issued once; create another CSR")
        }
        Some(SecretOwner::Itself) => {}
        _ => ensure!(service.is_some(), "no Service asks for {path}, so it is not renewed; delete it"),
    }
    let Some(name) = secret.and_then(|it| it.name) else {
        bail!("there is no Secret to renew; see `gatehouse status {path}`")
    };
    let api = fields::TLS_SECRET.within::<core::Secret>(&client, &namespace);
    let record = |secret: &core::Secret| CertificateRecord::read(secret.metadata.annotations.as_ref());
    let found = api.get(&name).await.map_err(ClusterError::from)?;
    let mut due = found.clone();
    secret::expire(&mut due);
    patch::write(&api, Some(&found), &due).await?;
    let read = async || Ok(api.get_opt(&name).await?.as_ref().map(record));
    await_certificate(("Secret", &format!("{namespace}/secret/{name}")), &record(&found), read, timeout).await
}

/// Returns the pod's record from before.
async fn ask_agent(client: &Client, namespace: &str, name: &str) -> Result<CertificateRecord> {
    let api = Api::<core::Pod>::namespaced(client.clone(), namespace);
    let Some((pod, full)) = pods::get_whole(client, namespace, name).await? else {
        bail!("there is no pod {namespace}/{name}")
    };
    ensure!(!pod.is_trust_only(), "pod {namespace}/{name} has the roots alone, and no certificate to renew");
    ensure!(!pod.has_finished(), "pod {namespace}/{name} has finished");
    ensure!(
        pod.has_our_renewer() || !pod.is_served_by_kubelet(),
        "the kubelet renews the certificate of pod {namespace}/{name}, and can't be asked to do so early; create the pod again"
    );
    ensure!(
        pod.has_our_renewer(),
        "pod {namespace}/{name} has no Gatehouse renewer; create it again to get a new certificate"
    );
    ensure!(
        sees_its_annotations(&full),
        "the agent in pod {namespace}/{name} is from an older release, which can't be asked to renew; create the pod again"
    );

    let request = json!({"metadata": {"annotations": {annotations::RENEW: Timestamp::now()}}});
    api.patch_metadata(name, &PatchParams::default(), &Patch::Merge(request))
        .await
        .map_err(ClusterError::from)?;
    Ok(CertificateRecord::of(&pod.metadata))
}

async fn await_certificate(
    (kind, path): (&str, &str),
    before: &CertificateRecord,
    read: impl AsyncFn() -> Result<Option<CertificateRecord>, ClusterError>,
    timeout: Duration,
) -> Result<()> {
    let deadline = Instant::now() + timeout;
    loop {
        let Some(record) = read().await? else { bail!("{path} is gone") };
        if let Some(issued) = record.issued.as_ref().filter(|_| record.serial() != before.serial()) {
            let line = format!(
                "{kind} {path} was issued serial {}, valid until {}.",
                issued.serial, issued.not_after
            );
            return Ok(print(message(&line) + "\n")?);
        }
        // A repeated failure is not recorded again right away, so on timeout an earlier one is reported too.
        let is_late = Instant::now() >= deadline;
        if let Some(failure) =
            record.current_failure().filter(|failure| is_late || before.failure.as_ref() != Some(failure))
        {
            bail!("the renewal has failed: {}", message(&failure.message));
        }
        ensure!(
            !is_late,
            "there is no new certificate yet, and the request stands; see `gatehouse status {path}`"
        );
        sleep(Duration::from_millis(500)).await;
    }
}

fn sees_its_annotations(pod: &core::Pod) -> bool {
    let volumes = pod.spec.iter().flat_map(|spec| spec.volumes.iter().flatten());
    let sources = volumes.filter_map(|volume| volume.projected.as_ref()?.sources.as_ref()).flatten();
    sources
        .filter_map(|source| source.downward_api.as_ref()?.items.as_ref())
        .flatten()
        .any(|file| file.path == ANNOTATIONS_FILE)
}
