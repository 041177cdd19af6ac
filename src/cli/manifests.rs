//! `gatehouse manifests`

use std::path::PathBuf;

use anyhow::{Context, Result};

use super::{input, print, target::Target};
use crate::{
    config::{BaseUrl, yaml},
    issuer::store::CaStore,
    live::supplied_tls,
    policy::webhooks::{ConfigurationId, WebhookSettings},
};

const EXAMPLES: &str = "\
Example, for an operator that runs with --enable-webhooks-registration=false:
  gatehouse manifests | kubectl apply -f -";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct ManifestsArgs {
    #[command(flatten)]
    target: Target,
    /// The operator's config file [default: the installed one]
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// The CA certificate, if you supply the webhooks' serving certificate [default: the installed serving CA]
    #[arg(long, value_name = "FILE")]
    tls_ca: Option<PathBuf>,
    /// The Service's port for the webhooks
    #[arg(long, default_value_t = 443)]
    service_port: u16,
    /// Have the API server call the webhooks at this URL instead of through the Service
    #[arg(long, value_name = "URL")]
    webhook_url: Option<BaseUrl>,
    /// Include the webhook that protects namespaces from deletion
    #[arg(long)]
    enable_namespace_protection: bool,
}

pub async fn run(args: &ManifestsArgs) -> Result<()> {
    let installed = args.target.connect().await?;
    let config = if args.config.is_some() {
        input::config(args.config.as_deref())?
    } else {
        installed.config().await?
    };
    let installation = installed.installation;
    let roots = if let Some(path) = &args.tls_ca {
        supplied_tls::read_certs(path)?
    } else {
        let store =
            CaStore::new(&installed.client, &installation.namespace, installation.serving_ca_secret());
        store
            .load()
            .await?
            .with_context(|| format!("{store} does not exist; start the operator first, or give --tls-ca"))?
            .ca
            .roots()
    };
    let settings = WebhookSettings {
        installation,
        service_port: args.service_port,
        url: args.webhook_url.clone(),
        internal_domain: config.internal_domain,
        namespace_protection: args.enable_namespace_protection,
    };
    let mut documents = Vec::new();
    for id in ConfigurationId::ALL {
        documents.extend(settings.render(id, &roots)?.map(serde_json::to_value).transpose()?);
    }
    Ok(print(yaml::to_stream(&documents)?)?)
}
