//! Sets up the two CAs, and the certificate that each gives its listener. They are apart so that no
//! workload's certificate can pose as the webhook.

use std::sync::Arc;

use anyhow::{Result, ensure};
use tokio::sync::watch;
use tracing::warn;

use super::{Context, Tasks, addresses::Addresses, retry_until_ok};
use crate::{
    ca::{CaSigner, rotation::Schedule},
    config::IssuerConfig,
    https::tls::ServerTls,
    issuer::LiveIssuer,
    live::supplied_tls::{self, ServingFiles},
    pki::Cert,
    rotation::{
        additional_roots::AdditionalRoots, follow, in_use::Evidence, leader::Rotator,
        listener_cert::ListenerRenewer, open::CaSource, sources::Source,
    },
    telemetry::metrics,
};

/// What signs for pods, and for the authority's listener.
pub struct WorkloadCa {
    pub issuer: LiveIssuer,
    pub tls: Arc<ServerTls>,
    pub rotator: Rotator,
    pub source: Source,
}

/// What the API server trusts for the webhooks' listener.
pub struct ServingCa {
    pub roots: watch::Receiver<Vec<Cert>>,
    pub tls: Arc<ServerTls>,
    pub rotator: Option<Rotator>,
}

pub async fn workload(context: &Context, addresses: &Addresses, tasks: &mut Tasks) -> Result<WorkloadCa> {
    let config = &context.config;
    let (source, authority) = (source(context)?, addresses.authority.borrow().by_name.host.clone());
    let configured = retry_until_ok(context, async || source.read_signer(&authority).await).await?;
    let stored = CaSource {
        store: context.ca_store(context.installation.workload_ca_secret()),
        schedule: Schedule::workload(config),
        evidence: Some(Evidence {
            client: context.client.clone(),
            namespace: context.installation.namespace.clone(),
            authority: addresses.authority.borrow().by_name.clone(),
        }),
        events: context.events.clone(),
    };
    let rotator = follow(context, ["workload-ca", "workload-issuer"], stored, configured, tasks).await?;

    let additional =
        AdditionalRoots::new(&context.client, &context.installation, &config.trust, &context.events);
    let first = retry_until_ok(context, async || additional.read().await).await?;
    let (issuer, follow_additional) = additional.add_to(rotator.issuer.clone(), first);
    tasks.spawn("additional-roots", follow_additional);
    addresses.follow_signer(config, issuer.clone(), tasks);

    let tls = Arc::<ServerTls>::default();
    let renewer = ListenerRenewer {
        tls: tls.clone(),
        issuer: issuer.clone(),
        subject: addresses.subject.subscribe(),
        lifetime: config.lifetimes().default,
    };
    let listener = tls.clone();
    tasks.spawn(
        "authority-certificate",
        renewer.run(move |issuer, _| {
            issuer
                .roots
                .published()
                .iter()
                .take(1)
                .for_each(|root| metrics::expiry("workload_root", root.not_after));
            issuer.signer.not_after().inspect(|at| metrics::expiry("workload_issuer", *at));
            let (roots, issuers) = issuer.roots.for_renewal();
            listener
                .trust_clients_of(roots, issuers)
                .unwrap_or_else(|error| warn!("can't accept renewals over mTLS: {error}"));
        }),
    );
    Ok(WorkloadCa { issuer, tls, rotator, source })
}

pub async fn serving(context: &Context, addresses: &Addresses, tasks: &mut Tasks) -> Result<ServingCa> {
    let (flags, tls) = (&context.flags, Arc::<ServerTls>::default());
    let (publish, roots) = watch::channel(Vec::new());
    if let Some(path) = flags.client_ca.clone() {
        supplied_tls::load_client_ca(&path, &tls)?;
        let tls = tls.clone();
        tasks.spawn("client-ca", async move { supplied_tls::reload_client_ca(&path, &tls).await });
    }

    if let Some(ca) = flags.tls_ca.clone() {
        let dir = flags.tls_dir.clone().unwrap_or_default();
        let files = ServingFiles {
            ca,
            cert: dir.join(&flags.tls_cert),
            key: dir.join(&flags.tls_key),
            name: addresses.webhook_name.clone(),
        };
        files.load(&tls, &publish)?;
        let listener = tls.clone();
        tasks.spawn("webhook-tls-files", async move { files.reload(&listener, &publish).await });
        return Ok(ServingCa { roots, tls, rotator: None });
    }

    let stored = CaSource {
        store: context.ca_store(context.installation.serving_ca_secret()),
        schedule: Schedule::serving(&context.config),
        evidence: None,
        events: context.events.clone(),
    };
    let rotator = follow(context, ["serving-ca", "serving-issuer"], stored, None, tasks).await?;
    let issuer = rotator.issuer.clone();
    publish.send_replace(issuer.borrow().roots.published().to_vec());
    let lifetime = context.config.ca.serving_cert_lifetime;
    let renewer = ListenerRenewer {
        tls: tls.clone(),
        issuer: issuer.clone(),
        subject: addresses.subject.subscribe(),
        lifetime,
    };
    tasks.spawn(
        "webhook-certificate",
        renewer.run(move |issuer, leaf| {
            issuer
                .roots
                .published()
                .iter()
                .take(1)
                .for_each(|root| metrics::expiry("serving_root", root.not_after));
            metrics::expiry("serving_leaf", leaf.not_after);
            publish.send_replace(issuer.roots.published().to_vec());
        }),
    );
    Ok(ServingCa { roots, tls, rotator: Some(rotator) })
}

/// Opens a CA's Secret, and keeps following it.
async fn follow(
    context: &Context,
    [secret_task, issuer_task]: [&'static str; 2],
    source: CaSource,
    configured: Option<CaSigner>,
    tasks: &mut Tasks,
) -> Result<Rotator> {
    let loaded = retry_until_ok(context, async || source.open(configured.as_ref()).await).await?;
    let live = follow::first(&loaded.ca.borrow())?;
    let rotator = Rotator {
        store: source.store.clone(),
        schedule: source.schedule,
        ca: loaded.ca.subscribe(),
        notes: loaded.notes.subscribe(),
        issuer: live.subscribe(),
        events: context.events.clone(),
    };
    tasks.spawn(issuer_task, follow::follow(loaded.ca.subscribe(), live, context.events.clone()));
    tasks.spawn(secret_task, async move { source.follow(&loaded).await });
    Ok(rotator)
}

fn source(context: &Context) -> Result<Source> {
    Ok(match context.config.issuer() {
        IssuerConfig::BuiltIn => Source::BuiltIn,
        IssuerConfig::Supplied { secret_name } => Source::Supplied(context.ca_store(secret_name)),
        IssuerConfig::Vault(config) => Source::Vault(config),
        IssuerConfig::Imported => Source::Imported,
        IssuerConfig::StepCa(config) => {
            let flags = [&context.flags.provisioner_name, &context.flags.provisioner_kid];
            let [provisioner_name, provisioner_kid] =
                flags.map(|flag| flag.clone().filter(|value| !value.is_empty()));
            ensure!(
                provisioner_name.is_some() || provisioner_kid.is_some(),
                "`caUrl` needs a provisioner; set PROVISIONER_NAME or PROVISIONER_KID"
            );
            Source::StepCa { config, provisioner_name, provisioner_kid }
        }
    })
}
