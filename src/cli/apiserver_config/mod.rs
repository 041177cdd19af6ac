//! `gatehouse apiserver-config`

mod apply;
mod files;

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use self::apply::apply;
use super::{dns_label, input, print, target::ConnectionArgs};
use crate::{
    apiserver_config::{Folders, Objects, Plugins, inject},
    config::{self, yaml},
};

const EXAMPLES: &str = "\
Examples:
  gatehouse apiserver-config -f plugins.yaml --deployment-file apiserver.yaml
  gatehouse apiserver-config -f plugins.yaml --apply -n control-plane --deployment kube-apiserver
  gatehouse apiserver-config -f plugins.yaml --output-dir /etc/kubernetes";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct ApiserverConfigArgs {
    /// The YAML file that lists the admission plugins, or - for standard input
    #[arg(short, long, value_name = "FILE")]
    filename: PathBuf,
    /// The namespace of the generated ConfigMap and Secret [default: the Deployment's, or the context's with --apply]
    #[arg(short, long, value_parser = dns_label)]
    namespace: Option<String>,
    /// The prefix for the names of the ConfigMap and the Secret
    #[arg(long, default_value = "kube-apiserver", value_parser = dns_label)]
    prefix: String,
    /// The API server's container [default: kube-apiserver, or the only one]
    #[arg(long)]
    container: Option<String>,
    /// Also print this manifest, with flags, mounts and volumes injected into its Deployment
    #[arg(long, value_name = "FILE", conflicts_with_all = ["apply", "output_dir"])]
    deployment_file: Option<PathBuf>,
    /// Create the objects in the cluster instead of printing them
    #[arg(long, conflicts_with = "output_dir")]
    apply: bool,
    /// With --apply, the API server's Deployment to update
    #[arg(long, value_name = "NAME", requires = "apply")]
    deployment: Option<String>,
    /// Write plain files to this directory, and print the API server flags that point to them
    #[arg(long, value_name = "DIR")]
    output_dir: Option<PathBuf>,
    #[command(flatten)]
    connection: ConnectionArgs,
}

pub async fn run(args: &ApiserverConfigArgs) -> Result<()> {
    let plugins = input::read(&args.filename, config::MAX_SIZE, Plugins::parse)?;
    if let Some(dir) = &args.output_dir {
        return files::write(&plugins, dir);
    }
    let generated = plugins.generate(&Folders::mounted())?;
    if args.apply {
        let client = args.connection.client().await?;
        let namespace = args.namespace.as_deref().unwrap_or(client.default_namespace());
        let objects = Objects::new(&generated, &args.prefix, Some(namespace))?;
        let edit =
            |deployment: &mut Value| inject(deployment, args.container.as_deref(), &generated, &objects);
        return apply(&client, namespace, &objects, args.deployment.as_deref(), edit).await;
    }

    let Some(path) = &args.deployment_file else {
        return Ok(print(yaml::to_stream(
            &Objects::new(&generated, &args.prefix, args.namespace.as_deref())?.documents()?,
        )?)?);
    };
    let mut documents = input::read(path, input::MAX_MANIFESTS, yaml::documents)?;
    let mut deployments: Vec<_> =
        documents.iter_mut().filter(|document| document["kind"] == "Deployment").collect();
    let count = deployments.len();
    let deployment = deployments.pop().filter(|_| count == 1);
    let deployment = deployment.with_context(|| {
        format!("{}: expected one document of kind Deployment, but found {count}", path.display())
    })?;
    let own = deployment["metadata"]["namespace"].as_str();
    ensure!(
        own.zip(args.namespace.as_deref()).is_none_or(|(own, given)| own == given),
        "--namespace is not the Deployment's namespace; make them match, or leave out the flag"
    );
    let objects = Objects::new(&generated, &args.prefix, args.namespace.as_deref().or(own))?;
    inject(deployment, args.container.as_deref(), &generated, &objects)
        .with_context(|| path.display().to_string())?;
    // The input may be the output of an earlier run.
    documents.retain(|document| {
        let name = document["metadata"]["name"].as_str().unwrap_or_default();
        !objects.names().iter().any(|object| document["kind"] == object.kind && object.has_version(name))
    });
    Ok(print(yaml::to_stream(objects.documents()?.iter().chain(&documents))?)?)
}
