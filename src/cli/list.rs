//! `gatehouse list`

use std::time::Duration;

use anyhow::Result;
use jiff::Timestamp;

use super::{print, status::Output, target::ConnectionArgs};
use crate::{
    config::{dns_label, duration},
    status::certificates::{self, Row},
    text::{cut, quote},
};

const EXAMPLES: &str = "\
Examples:
  gatehouse list -n shop
  gatehouse list -A --expiring 2h
  gatehouse list -A -o json";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct ListArgs {
    /// The namespace [default: the context's]
    #[arg(short, long, value_parser = dns_label)]
    namespace: Option<String>,
    /// List certificates in all namespaces
    #[arg(short = 'A', long, conflicts_with = "namespace")]
    all_namespaces: bool,
    /// Only certificates that expire within this time, or have expired
    #[arg(long, value_name = "DURATION", value_parser = duration::parse)]
    expiring: Option<Duration>,
    /// The output format
    #[arg(short, long, value_enum, default_value_t)]
    output: Output,
    #[command(flatten)]
    connection: ConnectionArgs,
}

pub async fn run(args: &ListArgs) -> Result<()> {
    let client = args.connection.client().await?;
    let namespace =
        (!args.all_namespaces).then(|| args.namespace.as_deref().unwrap_or(client.default_namespace()));
    let mut listing = certificates::list(&client, namespace).await?;
    if let Some(within) = args.expiring {
        let unknown = listing.certificates.iter().filter(|row| row.not_after.is_none()).count();
        listing.skipped.extend(
            (unknown > 0).then(|| format!("pods and Services with no certificate on record: {unknown}")),
        );
        listing.certificates.retain(|row| row.not_after.is_some_and(|end| end <= Timestamp::now() + within));
    }
    if matches!(args.output, Output::Json) {
        return Ok(print(format!("{}\n", serde_json::to_string_pretty(&listing)?))?);
    }
    listing.skipped.iter().for_each(|check| eprintln!("skipped: {check}"));
    if listing.certificates.is_empty() {
        eprintln!(
            "No certificates found{}.",
            namespace.map(|name| format!(" in namespace `{name}`")).unwrap_or_default()
        );
        return Ok(());
    }
    Ok(print(table(&listing.certificates))?)
}

fn table(rows: &[Row]) -> String {
    let cells = |row: &Row| {
        let expires = row.not_after.map_or("-".into(), |end| end.to_string());
        // A pod's owner can edit its record, and must not be able to write to this terminal.
        let (names, detail) =
            (quote(row.names.as_deref().unwrap_or("-")).to_string(), cut(&row.detail, 300).to_string());
        [row.namespace.clone(), row.holder.to_string(), format!("{:?}", row.state), expires, names, detail]
    };
    let header = ["NAMESPACE", "NAME", "STATE", "EXPIRES", "NAMES", "DETAIL"].map(String::from);
    let lines: Vec<_> = [header].into_iter().chain(rows.iter().map(cells)).collect();
    let widths: [usize; 6] = std::array::from_fn(|column| {
        lines.iter().map(|line| line[column].chars().count()).max().unwrap_or(0)
    });
    let join = |line: &[String; 6]| {
        let padded: Vec<_> = line.iter().zip(widths).map(|(cell, width)| format!("{cell:width$}")).collect();
        format!("{}\n", padded.join("  ").trim_end())
    };
    lines.iter().map(join).collect()
}
