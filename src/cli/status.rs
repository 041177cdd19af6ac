//! `gatehouse status`

use std::process::ExitCode;

use anyhow::Result;

use super::{name::HolderName, print, target::Target};
use crate::{
    status::{self, Check, Outcome, Report, certificates::Holder},
    text::message,
};

const EXAMPLES: &str = "\
Examples:
  gatehouse status
  gatehouse status shop/db-0
  gatehouse status service/web -n shop
  gatehouse status -n platform -o json

The command changes nothing: it tests the webhooks with dry runs. The exit code is 1 if a check fails.";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct StatusArgs {
    /// Explain this certificate: NAMESPACE/POD, NAMESPACE/service/NAME, or a name from `gatehouse list`, whose namespace
    /// is then that of --namespace or the context
    name: Option<HolderName>,
    /// The output format
    #[arg(short, long, value_enum, default_value_t)]
    output: Output,
    #[command(flatten)]
    target: Target,
}

#[derive(Clone, Copy, Default, clap::ValueEnum)]
pub enum Output {
    #[default]
    Text,
    Json,
}

pub async fn run(mut args: StatusArgs) -> Result<ExitCode> {
    let mut installed = args.target.connect().await?;
    let report = if let Some(name) = args.name {
        let (namespace, holder) = name.resolve(&installed.client, &mut args.target.namespace).await;
        installed.installation = args.target.installation();
        match &holder {
            Holder::Pod(name) => status::pod::explain(&installed, &namespace, name).await?,
            _ => status::secret::explain(&installed, &namespace, &holder).await?,
        }
    } else {
        status::installation::check(&installed, &installed.config().await?).await?
    };
    print(match args.output {
        Output::Text => to_text(&report),
        Output::Json => {
            format!("{:#}\n", serde_json::json!({"healthy": report.is_healthy(), "checks": report.checks}))
        }
    })?;
    Ok(if report.is_healthy() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

fn to_text(report: &Report) -> String {
    let width = report.checks.iter().map(|check| check.name.len()).max().unwrap_or(0);
    let line = |Check { name, result, detail }: &Check| {
        let mark = match result {
            Outcome::Ok => "ok",
            Outcome::Warning => "warning",
            Outcome::Failed => "FAILED",
            Outcome::Skipped => "skipped",
        };
        format!("{mark:7}  {name:width$}  {}\n", message(detail))
    };
    report.checks.iter().map(line).collect()
}
