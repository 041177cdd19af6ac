//! `gatehouse agent`

use std::{net::IpAddr, path::PathBuf, time::Duration};

use anyhow::{Context, Result, bail};
use tokio::signal::unix::{SignalKind, signal};
use tracing::level_filters::LevelFilter;

use crate::{
    agent::{self, Expected, Settings, wait},
    config::{BaseUrl, LogFormat, duration},
    files::Layout,
    telemetry,
    wellknown::{CERTS_DIR, ENROLLMENT_DIR, env},
};

#[derive(clap::Subcommand)]
pub enum AgentCommand {
    /// Get the first certificate, then exit
    Bootstrap(Box<Settings>),
    /// Get a certificate if there is none, then keep renewing it; SIGHUP forces a renewal
    Renew(Box<Settings>),
    /// Wait until the certificate files exist and are valid, then exit
    Wait {
        /// The directory that holds the files
        #[arg(long, env = env::DIR, default_value = CERTS_DIR)]
        dir: PathBuf,
        /// How long to wait; keep it short, as the kubelet can't stop a pod during its postStart hook
        #[arg(long, default_value = "20s", value_parser = duration::parse)]
        timeout: Duration,
        /// IP addresses that the certificate must include
        #[arg(long, env = env::POD_IPS, value_delimiter = ',')]
        pod_ips: Vec<IpAddr>,
        /// Instead of waiting for a certificate, wait until the operator answers at this URL
        #[arg(long, value_name = "URL")]
        authority: Option<BaseUrl>,
        /// Wait for the root certificates only
        #[arg(long, env = env::TRUST_ONLY)]
        trust_only: bool,
        #[command(flatten)]
        layout: Box<Layout>,
    },
}

pub async fn run(command: AgentCommand) -> Result<()> {
    telemetry::init_logs(LogFormat::Text, LevelFilter::INFO);
    // As process 1 of its container, the agent gets no signal that it doesn't ask for.
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let hangups = signal(SignalKind::hangup())?;
    let is_renewer = matches!(command, AgentCommand::Renew(_));
    let failure = match command {
        AgentCommand::Wait { .. } => "gave up waiting",
        AgentCommand::Bootstrap(_) | AgentCommand::Renew(_) => "can't get a certificate",
    };
    let work = async {
        match command {
            AgentCommand::Bootstrap(settings) => agent::bootstrap(&settings).await,
            AgentCommand::Renew(settings) => agent::renew(&settings, hangups).await,
            AgentCommand::Wait { timeout, authority: Some(url), .. } => {
                wait::for_authority(&url, timeout).await
            }
            AgentCommand::Wait { dir, timeout, pod_ips, trust_only, layout, .. } => {
                let expected = (!trust_only).then(|| Expected::read(ENROLLMENT_DIR.as_ref(), &pod_ips));
                wait::for_files(&dir, &layout, expected.as_ref(), timeout).await
            }
        }
    };
    tokio::select! {
        result = work => return result.context(failure),
        _ = terminate.recv() => {}
        _ = interrupt.recv() => {}
    }
    if !is_renewer {
        bail!("stopped before there was a certificate");
    }
    Ok(())
}
