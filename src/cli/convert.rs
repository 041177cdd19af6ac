//! `gatehouse convert`

use std::path::PathBuf;

use anyhow::Result;

use super::{dns_label, input, print};
use crate::{
    convert::{self, ConvertOptions},
    policy::Rules,
    text::message,
};

const EXAMPLES: &str = "\
Examples:
  gatehouse convert -f operator.yaml | kubectl apply -f -
  helm template shop ./chart -n shop | gatehouse convert >/dev/null

It needs no cluster. Standard error says what it left to cert-manager, what it dropped, and what you have to do.";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct ConvertArgs {
    /// The manifests, or - for standard input
    #[arg(short, long, value_name = "FILE", default_value = "-")]
    filename: PathBuf,
    /// The operator's config file, for its grants and lifetimes [default: that of a default `helm install`]
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// The namespace for objects that don't specify one [default: that of their Certificates' Service names]
    #[arg(short, long, value_parser = dns_label)]
    namespace: Option<String>,
    /// Convert this Certificate, or all under this CA, even though that widens what is trusted
    #[arg(long, value_name = "[NAMESPACE/]NAME", value_delimiter = ',')]
    include: Vec<String>,
}

pub fn run(args: &ConvertArgs) -> Result<()> {
    let rules = Rules::new(&input::config_or_charts(args.config.as_deref())?, Vec::new());
    let options =
        ConvertOptions { rules: &rules, namespace: args.namespace.as_deref(), include: &args.include };
    let converted =
        input::read(&args.filename, input::MAX_MANIFESTS, |bytes| convert::convert(bytes, &options))?;
    converted.notes.iter().for_each(|note| eprintln!("{}", message(note)));
    Ok(print(converted.manifests)?)
}
