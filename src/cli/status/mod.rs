//! `gatehouse status`

mod dry_run;
mod installation;
mod pod;

use std::{fmt::Display, process::ExitCode};

use anyhow::Result;
use serde::Serialize;

use super::{installed::Target, print};
use crate::wellknown::{is_dns_label, is_object_name};

const EXAMPLES: &str = "\
Examples:
  gatehouse status
  gatehouse status shop/db-0
  gatehouse status -n platform -o json

Nothing is written: webhooks are tried with dry runs. The exit code is 1 if a check fails.";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// Explain this pod's certificate
    #[arg(value_name = "NAMESPACE/POD", value_parser = pod_path)]
    pod: Option<(String, String)>,
    /// The format
    #[arg(short, long, value_enum, default_value_t)]
    output: Output,
    #[command(flatten)]
    target: Target,
}

#[derive(Clone, Copy, Default, clap::ValueEnum)]
enum Output {
    #[default]
    Text,
    Json,
}

#[derive(Serialize)]
struct Check {
    name: String,
    result: Outcome,
    detail: String,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
enum Outcome {
    Ok,
    Warning,
    Failed,
}

/// The outcome and detail of one check. An error counts as a failure, and the other checks go on.
type Finding = Result<(Outcome, String)>;

#[derive(Default)]
struct Report(Vec<Check>);

impl Report {
    fn add(&mut self, name: impl Display, finding: Finding) {
        let (result, detail) = finding.unwrap_or_else(|error| (Outcome::Failed, format!("{error:#}")));
        self.0.push(Check { name: name.to_string(), result, detail });
    }

    fn is_healthy(&self) -> bool {
        self.0.iter().all(|check| check.result != Outcome::Failed)
    }

    fn to_text(&self) -> String {
        let width = self.0.iter().map(|check| check.name.len()).max().unwrap_or(0);
        let line = |Check { name, result, detail }: &Check| {
            let mark = match result {
                Outcome::Ok => "ok",
                Outcome::Warning => "warning",
                Outcome::Failed => "FAILED",
            };
            format!("{mark:7}  {name:width$}  {detail}\n")
        };
        self.0.iter().map(line).collect()
    }
}

pub async fn run(args: &Args) -> Result<ExitCode> {
    let installed = args.target.connect().await?;
    let config = installed.config().await?;
    let mut report = Report::default();
    match &args.pod {
        Some((namespace, name)) => pod::explain(&installed, &config, namespace, name, &mut report).await?,
        None => installation::check(&installed, &config, &mut report).await?,
    }
    print(match args.output {
        Output::Text => report.to_text(),
        Output::Json => {
            format!("{:#}\n", serde_json::json!({"healthy": report.is_healthy(), "checks": report.0}))
        }
    })?;
    Ok(if report.is_healthy() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

fn pod_path(text: &str) -> Result<(String, String), &'static str> {
    let parts =
        text.split_once('/').filter(|(namespace, name)| is_dns_label(namespace) && is_object_name(name));
    parts
        .map(|(namespace, name)| (namespace.into(), name.into()))
        .ok_or("write NAMESPACE/POD, such as shop/db-0")
}
