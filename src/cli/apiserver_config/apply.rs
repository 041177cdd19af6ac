//! `--apply`: creates the objects in a cluster, and edits the Deployment there.

use anyhow::Result;
use kube::{
    Api, Client,
    api::{ApiResource, DynamicObject, GroupVersionKind, PostParams},
};
use serde_json::Value;

use crate::{
    apiserver_config::{ApiserverConfigError, Objects},
    cli::print,
    cluster::ClusterError,
};

pub async fn apply(
    client: &Client,
    namespace: &str,
    objects: &Objects,
    deployment: Option<&str>,
    edit: impl Fn(&mut Value) -> Result<(), ApiserverConfigError>,
) -> Result<()> {
    let api = |group: &str, kind: &str| {
        let resource = ApiResource::from_gvk(&GroupVersionKind::gvk(group, "v1", kind));
        Api::<DynamicObject>::namespaced_with(client.clone(), namespace, &resource)
    };
    let deployments = api("apps", "Deployment");
    // This returns `None` if the Deployment is as it should be.
    let edited = async |name: &str| -> Result<Option<DynamicObject>> {
        let before = serde_json::to_value(deployments.get(name).await.map_err(ClusterError::from)?)?;
        let mut after = before.clone();
        edit(&mut after)?;
        Ok(serde_json::from_value::<DynamicObject>(after.clone())
            .map(|edited| (after != before).then_some(edited))?)
    };
    // Check the Deployment first, so that nothing is created if it is missing or can't be edited.
    if let Some(name) = deployment {
        edited(name).await?;
    }

    for (object, document) in objects.names().into_iter().zip(objects.documents()?) {
        let (kind, name) = (object.kind, object.name);
        let outcome = match api("", kind)
            .create(&PostParams::default(), &serde_json::from_value(document)?)
            .await
            .map_err(ClusterError::from)
        {
            Err(error) if error.is_conflict() => "unchanged",
            created => created.map(|_| "created")?,
        };
        print(format!("{kind} {name} {outcome}\n"))?;
    }

    let Some(name) = deployment else { return Ok(()) };
    // Retry on conflicts, as the Deployment controller can update the status at any time.
    let mut attempts = 0..5;
    let outcome = loop {
        let Some(edited) = edited(name).await? else { break "unchanged" };
        match deployments.replace(name, &PostParams::default(), &edited).await.map_err(ClusterError::from) {
            Err(error) if error.is_conflict() && attempts.next().is_some() => {}
            replaced => break replaced.map(|_| "configured")?,
        }
    };
    Ok(print(format!("Deployment {name} {outcome}\n"))?)
}
