//! Sets up the two CAs, and the certificate that each gives its listener. They are apart so that no
//! workload's certificate can pose as the webhook.

use std::{rc::Rc, sync::Arc};

use anyhow::{Result, ensure};
use tokio::sync::watch;
use tracing::warn;

use super::{Context, Tasks, retry_until_ok};
use crate::{
    ca::rotation::Schedule,
    cluster::services,
    config::{IssuerConfig, Trust},
    https::tls::ServerTls,
    issuer::{LiveIssuer, store::CaStore},
    live::{
        addresses::Addresses,
        supplied_tls::{self, ServingFiles},
    },
    pki::Cert,
    rotation::{Keeper, additional_roots::AdditionalRoots, listener_cert::ListenerRenewer},
    telemetry::metrics,
};

/// What signs for pods, and for the authority's listener.
pub struct WorkloadCa {
    pub keeper: Rc<Keeper>,
    pub issuer: LiveIssuer,
    pub tls: Arc<ServerTls>,
}

/// What the API server trusts for the webhooks' listener.
pub struct ServingCa {
    /// This is `None` if the user supplies the listener's certificate.
    pub kept: Option<(Rc<Keeper>, LiveIssuer)>,
    pub roots: watch::Receiver<Vec<Cert>>,
    pub tls: Arc<ServerTls>,
}

pub async fn workload(context: &Context, tasks: &mut Tasks) -> Result<(WorkloadCa, Addresses)> {
    let Context { client, config, installation, .. } = context;
    let store = CaStore::workload(client, installation);
    let keeper = keeper(context, store, Schedule::workload(config), issuer_config(context)?);
    let issuer = follow(context, "workload-ca", &keeper, &config.trust, tasks).await?;

    let found = retry_until_ok(context, async || services::addresses(client, installation).await).await?;
    let addresses = context.names().with(&found, &issuer.borrow());
    tasks
        .spawn("addresses", context.names().follow(client.clone(), issuer.clone(), addresses.clone(), found));

    let (tls, subject) = (Arc::<ServerTls>::default(), addresses.subject.subscribe());
    let renewer = ListenerRenewer {
        tls: tls.clone(),
        issuer: issuer.clone(),
        subject,
        lifetime: config.lifetimes().default,
    };
    let listener = tls.clone();
    let renewing = renewer.run(move |issuer, _| {
        let (roots, issuers) = issuer.roots.for_renewal();
        listener
            .trust_clients_of(roots, issuers)
            .unwrap_or_else(|error| warn!("can't accept renewals over mTLS: {error}"));
    });
    tasks.spawn("authority-certificate", renewing);
    Ok((WorkloadCa { keeper, issuer, tls }, addresses))
}

pub async fn serving(context: &Context, addresses: &Addresses, tasks: &mut Tasks) -> Result<ServingCa> {
    let Context { flags, client, config, installation, .. } = context;
    let (tls, (publish, roots)) = (Arc::<ServerTls>::default(), watch::channel(Vec::new()));
    if let Some(path) = flags.client_ca.clone() {
        supplied_tls::load_client_ca(&path, &tls)?;
        let tls = tls.clone();
        tasks.spawn("client-ca", async move { supplied_tls::reload_client_ca(&path, &tls).await });
    }

    if let Some(ca) = flags.tls_ca.clone() {
        let [cert, key] = [&flags.tls_cert, &flags.tls_key]
            .map(|file| flags.tls_dir.clone().unwrap_or_default().join(file));
        let (files, listener) = (ServingFiles { ca, cert, key, name: context.names().webhook }, tls.clone());
        files.load(&tls, &publish)?;
        tasks.spawn("webhook-tls-files", async move { files.reload(&listener, &publish).await });
        return Ok(ServingCa { kept: None, roots, tls });
    }

    let store = CaStore::serving(client, installation);
    let keeper = keeper(context, store, Schedule::serving(config), IssuerConfig::BuiltIn);
    let issuer = follow(context, "serving-ca", &keeper, &Trust::default(), tasks).await?;
    publish.send_replace(issuer.borrow().roots.published().to_vec());
    let (subject, lifetime) = (addresses.subject.subscribe(), config.ca.serving_cert_lifetime);
    let renewing = ListenerRenewer { tls: tls.clone(), issuer: issuer.clone(), subject, lifetime }.run(
        move |issuer, leaf| {
            metrics::expiry("serving_leaf", Some(leaf.not_after));
            publish.send_replace(issuer.roots.published().to_vec());
        },
    );
    tasks.spawn("webhook-certificate", renewing);
    Ok(ServingCa { kept: Some((keeper, issuer)), roots, tls })
}

fn keeper(context: &Context, store: CaStore, schedule: Schedule, config: IssuerConfig) -> Rc<Keeper> {
    let (client, authority, events) =
        (context.client.clone(), context.names().authority, context.events.clone());
    Rc::new(Keeper {
        client,
        store,
        schedule,
        config,
        authority,
        pod_name: context.flags.pod_name.clone(),
        has_seen_its_pod: false.into(),
        events,
    })
}

/// Opens a CA's Secret, and keeps following it.
async fn follow(
    context: &Context,
    task: &'static str,
    keeper: &Rc<Keeper>,
    trust: &Trust,
    tasks: &mut Tasks,
) -> Result<LiveIssuer> {
    let stored = retry_until_ok(context, async || keeper.open().await).await?;
    let additional = retry_until_ok(context, async || AdditionalRoots::read(keeper, trust).await).await?;
    let (live, keeper) = (Keeper::first_issuer(stored, &additional)?, keeper.clone());
    let issuer = live.subscribe();
    tasks.spawn(task, async move { Box::pin(keeper.follow(live, additional)).await });
    Ok(issuer)
}

fn issuer_config(Context { flags, config, .. }: &Context) -> Result<IssuerConfig> {
    let mut issuer = config.issuer();
    if let IssuerConfig::StepCa(step_ca) = &mut issuer {
        [step_ca.provisioner_name, step_ca.provisioner_kid] =
            [&flags.provisioner_name, &flags.provisioner_kid]
                .map(|flag| flag.clone().filter(|value| !value.is_empty()));
        ensure!(
            step_ca.provisioner_name.is_some() || step_ca.provisioner_kid.is_some(),
            "`caUrl` needs a provisioner; set PROVISIONER_NAME or PROVISIONER_KID"
        );
    }
    Ok(issuer)
}
