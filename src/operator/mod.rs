//! The operator: the order of start-up and shutdown.
//!
//! ```text
//! bind ─ load CAs ─ listen ─ register ─ ready ─ lead when elected … SIGTERM ─ resign ─ drain ─ exit
//! ```

mod audiences;
mod context;
mod flags;
mod leadership;
mod probes;
mod reconcilers;
mod services;
mod sockets;
mod tasks;
mod trust;

use std::{convert::Infallible, path::Path, pin::pin, time::Duration};

use anyhow::Result;
pub use flags::{DEFAULT_AUTHORITY_PORT, DEFAULT_IMAGE, Flags};
use tokio::{
    signal::unix::{SignalKind, signal},
    task::LocalSet,
};
use tracing::{info, warn};

use self::{context::Context, leadership::Leadership, services::Services, sockets::Sockets, tasks::Tasks};
use crate::{
    cluster::{Retry, Retryable, namespaces::EnabledNamespaces},
    config::{Config, NamePolicy},
    controller::registration,
    https::{
        server::{Lifecycle, Listener, Phase},
        tls::ServerTls,
    },
    memory, telemetry,
};

/// A replica that can't start is usually waiting for someone to fix the cause, and should notice that soon.
const START_RETRY: Duration = Duration::from_secs(2);
const PROBE_CONNECTIONS: usize = 64;

pub async fn run(flags: Flags, config: Config) -> Result<()> {
    telemetry::init_logs(config.log_format, flags.log_level);
    if config.name_policy() == NamePolicy::Open {
        warn!(
            "`namePolicy` is `open`: any pod in an enabled namespace can have almost any name; consider `strict`"
        );
    }
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let stop = async {
        futures::future::select(pin!(terminate.recv()), pin!(interrupt.recv())).await;
    };
    // Bind first, so that a bad port stops the start before anything is written.
    let sockets = Sockets::bind(&flags, &config)?;
    let context = Box::pin(Context::new(flags, config)).await?;
    LocalSet::new().run_until(Box::pin(serve_until(stop, &context, sockets))).await
}

/// What to call the config file in an error that shows only once the config is put to use.
pub fn config_name(path: Option<&Path>) -> String {
    path.map_or("the default config".into(), |path| path.display().to_string())
}

async fn serve_until(stop: impl Future<Output = ()>, context: &Context, sockets: Sockets) -> Result<()> {
    let (mut stop, lifecycle, mut tasks) = (pin!(stop), Lifecycle::default(), Tasks::default());
    let probes = Listener {
        socket: sockets.probes,
        tls: None,
        slots: PROBE_CONNECTIONS,
        lifecycle: lifecycle.clone(),
    };
    tasks.serve("probes", probes.serve(probes::routes(lifecycle.clone()))?);

    tasks.spawn("memory", memory::release_regularly());

    let start = async {
        let injector = services::injector(context).await?;
        if context.flags.enable_webhooks_registration {
            // This comes before the CAs, where another installation's trust bundles would look like a lost CA.
            retry_until_ok(context, async || {
                registration::read_own(&context.client, &context.installation).await
            })
            .await?;
        }

        let (workload, addresses) = trust::workload(context, &mut tasks).await?;
        let serving = trust::serving(context, &addresses, &mut tasks).await?;
        let apis = services::certificate_apis(context, &mut tasks).await?;
        let enabled = EnabledNamespaces::default();
        tasks.spawn("namespaces", enabled.clone().follow(context.client.clone()));
        let services = Services { context, addresses, workload, apis, enabled, lifecycle: &lifecycle };
        let webhooks = services.webhooks(sockets.webhooks, &serving, injector, &mut tasks).await?;
        tasks.serve("webhooks", webhooks);
        let authority = services.authority(sockets.authority, &mut tasks)?;
        tasks.serve("authority", authority);
        let registrar = reconcilers::registrar(context, &serving);
        if let Some(registrar) = &registrar {
            // Every replica registers once before it is ready: in a rollout, the leader is an old one.
            tasks.during(retry_until_ok(context, async || registrar.reconcile().await)).await??;
        }
        anyhow::Ok((services, serving, registrar))
    };
    let (services, serving, registrar) = tokio::select! {
        started = start => started?,
        () = &mut stop => return Ok(()),
    };

    // An expired serving CA takes a leader to renew it, so the election must not wait for readiness.
    let mut leadership = Leadership::start(context, &mut tasks)?;
    services.kubelet_signer(leadership.is_leader.clone(), &mut tasks)?;
    let mut until_shutdown = Tasks::default();
    if let Some(registrar) = registrar.clone() {
        let leader = leadership.leader.clone();
        until_shutdown.spawn("rollout-repair", async move { registrar.repair_during_rollout(leader).await });
    }
    if let Some(pod) = context.flags.pod_name.clone() {
        let Context { client, installation, events, .. } = context;
        until_shutdown.spawn(
            "peers",
            crate::controller::peers::run(client.clone(), installation.clone(), pod, events.clone()),
        );
    }
    tokio::select! {
        failure = tasks.failure() => return Err(failure),
        failure = until_shutdown.failure() => return Err(failure),
        failure = leadership.lead(|| reconcilers::spawn(&services, &serving, registrar.clone())) => return Err(failure),
        never = become_ready(context, &serving.tls, &lifecycle) => match never {},
        () = &mut stop => {}
    }

    info!("shutting down");
    drop(until_shutdown);
    lifecycle.enter(Phase::Draining);
    tasks
        .during(futures::future::join(leadership.resign(), tokio::time::sleep(context.flags.shutdown_delay)))
        .await?;
    tasks.stop().await;
    Ok(())
}

async fn become_ready(context: &Context, webhooks: &ServerTls, lifecycle: &Lifecycle) -> Infallible {
    until(|| webhooks.has_certificate()).await;
    lifecycle.enter(Phase::Ready);
    info!(version = env!("CARGO_PKG_VERSION"), installation = %context.installation, "ready");
    std::future::pending().await
}

async fn until(condition: impl Fn() -> bool) {
    while !condition() {
        tokio::time::sleep(Duration::from_millis(20)).await;
    }
}

/// Retries a start-up step after temporary errors, such as an unreachable API server.
async fn retry_until_ok<T, E: Retryable>(
    context: &Context,
    step: impl AsyncFn() -> Result<T, E>,
) -> Result<T> {
    loop {
        match step().await {
            Ok(done) => return Ok(done),
            Err(error) if error.retry() == Retry::AtOnce => {
                tokio::time::sleep(Duration::from_millis(fastrand::u64(20..200))).await;
            }
            Err(error) => {
                context.events.warning("NotReady", &error.to_string()).await;
                if error.retry() == Retry::Never {
                    return Err(error.into());
                }
                tokio::time::sleep(START_RETRY).await;
            }
        }
    }
}
