//! `gatehouse apiserver-config`

use std::{
    fs,
    io::Write,
    os::unix::fs::{OpenOptionsExt, PermissionsExt},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use kube::{
    Api, Client,
    api::{ApiResource, DynamicObject, GroupVersionKind, PostParams},
};
use serde_json::Value;

use super::{dns_label, input, installed::Connection, print};
use crate::{
    apiserver_config::{Folders, Plugins, inject},
    cluster,
    config::{self, yaml},
};

const EXAMPLES: &str = "\
Examples:
  gatehouse apiserver-config -f plugins.yaml --deployment-file apiserver.yaml
  gatehouse apiserver-config -f plugins.yaml --apply -n control-plane --deployment kube-apiserver
  gatehouse apiserver-config -f plugins.yaml --output-dir /etc/kubernetes";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// The plugins, or - for standard input
    #[arg(short, long, value_name = "FILE")]
    filename: PathBuf,
    /// The namespace of the objects [default: the Deployment's, or the context's with --apply]
    #[arg(short, long, value_parser = dns_label)]
    namespace: Option<String>,
    /// What the names of the ConfigMap and the Secret start with
    #[arg(long, default_value = "kube-apiserver", value_parser = dns_label)]
    prefix: String,
    /// The API server's container [default: kube-apiserver, or the only one]
    #[arg(long)]
    container: Option<String>,
    /// Also print this manifest, with flags, mounts and volumes injected into its Deployment
    #[arg(long, value_name = "FILE", conflicts_with_all = ["apply", "output_dir"])]
    deployment_file: Option<PathBuf>,
    /// Create the objects in a cluster, and don't print them
    #[arg(long, conflicts_with = "output_dir")]
    apply: bool,
    /// With --apply, the Deployment to inject into
    #[arg(long, value_name = "NAME", requires = "apply")]
    deployment: Option<String>,
    /// Write plain files under this folder, and print the flags for an API server that runs from disk
    #[arg(long, value_name = "DIR")]
    output_dir: Option<PathBuf>,
    #[command(flatten)]
    connection: Connection,
}

pub async fn run(args: &Args) -> Result<()> {
    let plugins = input::read(&args.filename, config::MAX_SIZE, Plugins::parse)?;
    if let Some(dir) = &args.output_dir {
        return write_files(&plugins, dir);
    }
    let generated = plugins.generate(&Folders::mounted())?;
    if args.apply {
        let client = args.connection.client().await?;
        let namespace = args.namespace.as_deref().unwrap_or(client.default_namespace());
        let objects = generated.objects(&args.prefix, Some(namespace));
        let edit =
            |deployment: &mut Value| inject(deployment, args.container.as_deref(), &generated, &objects);
        return apply(&client, namespace, &objects, args.deployment.as_deref(), edit).await;
    }

    let Some(path) = &args.deployment_file else {
        return Ok(print(yaml::to_stream(&generated.objects(&args.prefix, args.namespace.as_deref()))?)?);
    };
    let mut documents = input::read(path, input::MAX_MANIFESTS, yaml::documents)?;
    let mut deployments: Vec<_> =
        documents.iter_mut().filter(|document| document["kind"] == "Deployment").collect();
    let count = deployments.len();
    let deployment = deployments.pop().filter(|_| count == 1);
    let deployment = deployment.with_context(|| {
        format!("{}: expected one document of kind Deployment, and found {count}", path.display())
    })?;
    let own = deployment["metadata"]["namespace"].as_str();
    ensure!(
        own.zip(args.namespace.as_deref()).is_none_or(|(own, given)| own == given),
        "--namespace is not the Deployment's namespace"
    );
    let objects = generated.objects(&args.prefix, args.namespace.as_deref().or(own));
    inject(deployment, args.container.as_deref(), &generated, &objects)
        .with_context(|| path.display().to_string())?;
    // The input may be the output of an earlier run.
    documents.retain(|document| !objects.contains(document));
    Ok(print(yaml::to_stream(objects.iter().chain(&documents))?)?)
}

async fn apply(
    client: &Client,
    namespace: &str,
    objects: &[Value],
    deployment: Option<&str>,
    edit: impl Fn(&mut Value) -> Result<(), config::Error>,
) -> Result<()> {
    let api = |group: &str, kind: &str| {
        let resource = ApiResource::from_gvk(&GroupVersionKind::gvk(group, "v1", kind));
        Api::<DynamicObject>::namespaced_with(client.clone(), namespace, &resource)
    };
    let deployments = api("apps", "Deployment");
    // `None` if the Deployment is as it should be.
    let edited = async |name: &str| -> Result<Option<DynamicObject>> {
        let before = serde_json::to_value(deployments.get(name).await.map_err(cluster::Error::from)?)?;
        let mut after = before.clone();
        edit(&mut after)?;
        Ok(serde_json::from_value::<DynamicObject>(after.clone())
            .map(|edited| (after != before).then_some(edited))?)
    };
    // Nothing is written for a Deployment that is missing or won't do.
    if let Some(name) = deployment {
        edited(name).await?;
    }

    for object in objects {
        let (kind, name) = (
            object["kind"].as_str().unwrap_or_default(),
            object["metadata"]["name"].as_str().unwrap_or_default(),
        );
        let outcome = match api("", kind)
            .create(&PostParams::default(), &serde_json::from_value(object.clone())?)
            .await
            .map_err(cluster::Error::from)
        {
            Err(error) if error.is_conflict() => "unchanged",
            created => created.map(|_| "created")?,
        };
        print(format!("{kind} {name} {outcome}\n"))?;
    }

    let Some(name) = deployment else { return Ok(()) };
    // Its controller writes the status at any time.
    let mut attempts = 0..5;
    let outcome = loop {
        let Some(edited) = edited(name).await? else { break "unchanged" };
        match deployments.replace(name, &PostParams::default(), &edited).await.map_err(cluster::Error::from) {
            Err(error) if error.is_conflict() && attempts.next().is_some() => {}
            replaced => break replaced.map(|_| "configured")?,
        }
    };
    Ok(print(format!("Deployment {name} {outcome}\n"))?)
}

fn write_files(plugins: &Plugins, dir: &Path) -> Result<()> {
    let dir = std::path::absolute(dir)?;
    let folders = Folders::under(dir.to_str().context("--output-dir is not UTF-8")?.trim_end_matches('/'));
    let generated = plugins.generate(&folders)?;
    for (folder, files, mode) in
        [(&folders.kubeconfigs, &generated.kubeconfigs, 0o600), (&folders.configs, &generated.configs, 0o644)]
    {
        fs::create_dir_all(folder).with_context(|| folder.clone())?;
        for (name, contents) in files {
            let path = Path::new(folder).join(name);
            write_if_changed(&path, contents, mode).with_context(|| path.display().to_string())?;
        }
    }
    Ok(generated.flags().try_for_each(|flag| print(flag + "\n"))?)
}

fn write_if_changed(path: &Path, contents: &str, mode: u32) -> std::io::Result<()> {
    if fs::read_to_string(path).is_ok_and(|existing| existing == contents) {
        return Ok(());
    }
    // An API server that starts meanwhile must not see half a file.
    let temporary = path.with_extension("new");
    let mut file = fs::File::options().write(true).create(true).truncate(true).mode(mode).open(&temporary)?;
    file.set_permissions(fs::Permissions::from_mode(mode))?;
    file.write_all(contents.as_bytes())?;
    fs::rename(temporary, path)
}
