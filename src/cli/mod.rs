//! The command line.

mod agent;
mod apiserver_config;
mod ca;
mod convert;
mod inject;
mod input;
mod list;
mod manifests;
mod name;
mod renew;
mod rotate;
mod status;
mod target;

use std::{
    io::{self, Write},
    process::ExitCode,
    time::Duration,
};

use anyhow::Result;
use clap::{CommandFactory, Parser, Subcommand};

use self::{
    agent::AgentCommand, apiserver_config::ApiserverConfigArgs, ca::CaCommand, convert::ConvertArgs,
    inject::InjectArgs, list::ListArgs, manifests::ManifestsArgs, renew::RenewArgs, status::StatusArgs,
};
use crate::{config::dns_label, operator};

const EXAMPLES: &str = "\
Examples:
  gatehouse status                        Check the installation in the current context
  gatehouse status shop/db-0              Say why a pod has or lacks a certificate
  gatehouse list -A --expiring 2h         List the certificates that expire soon
  gatehouse inject -f app.yaml --diff     Show what the webhook would do to a manifest
  gatehouse ca rotate --within 15m        Replace the workload root in minutes";

/// Short-lived TLS certificates for pods, and guards for what must not be deleted
#[derive(Parser)]
#[command(name = "gatehouse", version, after_help = EXAMPLES, args_override_self = true)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run the webhooks, the certificate authority and the reconcilers
    Operator(Box<operator::Flags>),
    /// Get and renew a pod's certificate; the webhook injects this
    #[command(subcommand)]
    Agent(AgentCommand),
    /// Show offline what the webhook would do to pods and workloads
    Inject(InjectArgs),
    /// Rewrite manifests that use cert-manager, so that they ask Gatehouse
    Convert(ConvertArgs),
    /// Check an installation, or the certificate of one pod, Service or Secret
    Status(StatusArgs),
    /// List the certificates of pods and Secrets, with the state of each
    List(ListArgs),
    /// Renew the key and certificate of a pod, a Service or a Secret now
    Renew(RenewArgs),
    /// Rotate or recreate the workload CA, or import an intermediate
    #[command(subcommand)]
    Ca(CaCommand),
    /// Print the webhook configurations, to apply them by hand
    Manifests(ManifestsArgs),
    /// Generate an API server's admission configuration from a list of plugins
    ApiserverConfig(ApiserverConfigArgs),
    /// Print a completion script for a shell
    #[command(after_help = "Example:\n  source <(gatehouse completions bash)")]
    Completions { shell: clap_complete::Shell },
}

/// Runs the command line of this process, and returns its exit code.
#[must_use]
pub fn run() -> ExitCode {
    let command = Cli::parse().command;
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        // The thread of a DNS look-up should not linger in every pod.
        .thread_keep_alive(Duration::from_millis(500))
        .build();
    let result = runtime.map_err(anyhow::Error::from).and_then(|runtime| {
        let result = runtime.block_on(Box::pin(dispatch(command)));
        // Dropping it would wait for a look-up that hangs.
        runtime.shutdown_background();
        result
    });
    result.unwrap_or_else(|error| {
        // A reader such as `head` has seen enough.
        if error.downcast_ref::<io::Error>().is_none_or(|error| error.kind() != io::ErrorKind::BrokenPipe) {
            eprintln!("error: {}", crate::telemetry::with_causes(&*error));
        }
        ExitCode::FAILURE
    })
}

async fn dispatch(command: Command) -> Result<ExitCode> {
    match command {
        Command::Inject(args) => return inject::run(&args),
        Command::Status(args) => return Box::pin(status::run(args)).await,
        Command::Operator(flags) => {
            let config = input::config(flags.config.as_deref())?;
            Box::pin(operator::run(*flags, config)).await?;
        }
        Command::Convert(args) => convert::run(&args)?,
        Command::Agent(command) => Box::pin(agent::run(command)).await?,
        Command::List(args) => Box::pin(list::run(&args)).await?,
        Command::Renew(args) => Box::pin(renew::run(args)).await?,
        Command::Ca(command) => Box::pin(ca::run(command)).await?,
        Command::Manifests(args) => Box::pin(manifests::run(&args)).await?,
        Command::ApiserverConfig(args) => Box::pin(apiserver_config::run(&args)).await?,
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "gatehouse", &mut script);
            print(script)?;
        }
    }
    Ok(ExitCode::SUCCESS)
}

/// Unlike `print!`, it doesn't panic when the reader has gone.
fn print(text: impl AsRef<[u8]>) -> io::Result<()> {
    io::stdout().write_all(text.as_ref())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_operator_flag_has_a_variable_and_is_documented() {
        let mut cli = Cli::command();
        cli.clone().debug_assert();
        let page = include_str!("../../docs/reference/configuration.md");
        for flag in cli.find_subcommand_mut("operator").unwrap().get_arguments() {
            let (long, variable) = (flag.get_long().unwrap(), flag.get_env());
            assert!(variable.is_some(), "--{long} has no variable");
            assert!(
                page.contains(&format!("`--{long}`")),
                "--{long} is not in docs/reference/configuration.md"
            );
        }
    }
}
