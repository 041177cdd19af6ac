//! Points an API server's Deployment at the generated objects. A second run changes nothing.

use k8s_openapi::api::{
    apps::v1::Deployment,
    core::v1::{ConfigMapVolumeSource, Container, SecretVolumeSource, Volume, VolumeMount},
};
use kube::core::ObjectMeta;
use serde_json::Value;

use super::{ApiserverConfigError, Folders, Generated, Objects, command_line};
use crate::{config::yaml, pki::sha256_hex, policy::value_of};

/// Lists the plugins that we added to the flags, so that one that is removed from the file is removed there too.
const PLUGINS_ANNOTATION: &str = "gatehouse.dev/admission-plugins";
/// Gardener's collector deletes a labeled object unless an annotation like this names it.
const REFERENCE_PREFIX: &str = "reference.resources.gardener.cloud/";
const CONFIG_VOLUME: &str = "admission-config";
const KUBECONFIG_VOLUME: &str = "admission-kubeconfigs";

/// Edits `container`, which defaults to the one named `kube-apiserver`, or else to the pod's only container.
pub fn inject(
    document: &mut Value,
    container: Option<&str>,
    generated: &Generated,
    objects: &Objects,
) -> Result<(), ApiserverConfigError> {
    if document["kind"] != "Deployment" {
        return Err(ApiserverConfigError::NotADeployment(document["kind"].clone()));
    }
    let mut deployment: Deployment = yaml::typed(document)?;
    let before = serde_json::to_value(&deployment)?;
    edit(&mut deployment, container, generated, objects)?;
    apply_changes(&before, serde_json::to_value(&deployment)?, document);
    Ok(())
}

/// Changes `document` only where `after` differs from `before`. The typed Deployment drops the fields of
/// newer Kubernetes versions, so it can't simply be written back. No edit removes or reorders a list's objects.
fn apply_changes(before: &Value, after: Value, document: &mut Value) {
    match (before, after, document) {
        (before, after, _) if *before == after => {}
        (Value::Object(before), Value::Object(after), Value::Object(document)) => {
            document.retain(|key, _| after.contains_key(key) || !before.contains_key(key));
            for (key, value) in after.into_iter().filter(|(key, value)| before.get(key) != Some(value)) {
                apply_changes(
                    before.get(&key).unwrap_or(&Value::Null),
                    value,
                    document.entry(key).or_insert(Value::Null),
                );
            }
        }
        (Value::Array(before), Value::Array(after), Value::Array(document)) => {
            document.resize(after.len(), Value::Null);
            for (index, (value, item)) in after.into_iter().zip(document).enumerate() {
                apply_changes(before.get(index).unwrap_or(&Value::Null), value, item);
            }
        }
        (_, after, document) => *document = after,
    }
}

fn edit(
    deployment: &mut Deployment,
    container: Option<&str>,
    generated: &Generated,
    objects: &Objects,
) -> Result<(), ApiserverConfigError> {
    let template = &mut deployment.spec.as_mut().ok_or(ApiserverConfigError::NoPodTemplate)?.template;
    let pod = template.spec.as_mut().ok_or(ApiserverConfigError::NoPodTemplate)?;
    let container = choose(&mut pod.containers, container)?;
    let earlier = value_of(deployment.metadata.annotations.as_ref(), PLUGINS_ANNOTATION).unwrap_or_default();
    let added = set_flags(container, generated, &earlier.split(',').collect::<Vec<_>>())?;

    let Folders { configs, kubeconfigs } = Folders::mounted();
    let [config_map, secret] = objects.names().map(|object| object.name.to_owned());
    // The mode is the API server's default; without it, each run would look like a change.
    let default_mode = Some(0o644);
    let config_map =
        Some(ConfigMapVolumeSource { name: config_map, default_mode, ..ConfigMapVolumeSource::default() });
    let secret =
        Some(SecretVolumeSource { secret_name: Some(secret), default_mode, ..SecretVolumeSource::default() });
    let volumes = [
        (configs, Volume { name: CONFIG_VOLUME.into(), config_map, ..Volume::default() }),
        (kubeconfigs, Volume { name: KUBECONFIG_VOLUME.into(), secret, ..Volume::default() }),
    ];
    let mounts = container.volume_mounts.get_or_insert_default();
    for (path, volume) in volumes {
        if let Some(other) = mounts.iter().find(|mount| mount.mount_path == path && mount.name != volume.name)
        {
            return Err(ApiserverConfigError::MountTaken { volume: other.name.clone(), path });
        }
        let mount = VolumeMount {
            name: volume.name.clone(),
            mount_path: path,
            read_only: Some(true),
            ..VolumeMount::default()
        };
        upsert(mounts, mount, |mount| &mount.name);
        upsert(pod.volumes.get_or_insert_default(), volume, |volume| &volume.name);
    }
    deployment
        .metadata
        .annotations
        .get_or_insert_default()
        .insert(PLUGINS_ANNOTATION.into(), added.join(","));
    refer_to(objects, &mut deployment.metadata);
    refer_to(objects, template.metadata.get_or_insert_default());
    Ok(())
}

fn choose<'a>(
    containers: &'a mut [Container],
    name: Option<&str>,
) -> Result<&'a mut Container, ApiserverConfigError> {
    let present: Vec<_> = containers.iter().map(|container| container.name.clone()).collect();
    let (wanted, any_will_do) = (name.unwrap_or("kube-apiserver"), name.is_none() && present.len() == 1);
    let chosen = containers.iter_mut().find(|container| any_will_do || container.name == wanted);
    chosen.ok_or_else(|| ApiserverConfigError::NoContainer { wanted: wanted.into(), present })
}

/// Replaces the admission flags, in the form `--flag=value` or `--flag value`. Plugins that were listed
/// before our first run are kept, since dropping NodeRestriction would weaken the cluster. Returns the
/// plugins that we added.
fn set_flags(
    container: &mut Container,
    generated: &Generated,
    earlier: &[&str],
) -> Result<Vec<String>, ApiserverConfigError> {
    let mut flags = generated.flags.clone();
    let mut added: Vec<_> = generated.plugins().map(String::from).collect();
    for words in [&mut container.command, &mut container.args].into_iter().flatten() {
        let mut given = std::mem::take(words).into_iter();
        while let Some(word) = given.next() {
            if word
                .strip_prefix('-')
                .is_some_and(|options| options.contains('c') && options.chars().all(char::is_alphabetic))
            {
                return Err(ApiserverConfigError::ShellScript);
            }
            let (name, value) = word
                .split_once('=')
                .map_or((word.as_str(), None), |(name, value)| (name, Some(value.into())));
            let Some((flag, values)) = flags.iter_mut().find(|(flag, _)| *flag == name) else {
                words.push(word);
                continue;
            };
            let value = value.or_else(|| given.next()).unwrap_or_default();
            for item in value.split(',').filter(|item| !item.is_empty() && !earlier.contains(item)) {
                if values.iter().any(|ours| ours == item) {
                    added.retain(|plugin| plugin != item);
                } else if !flag.ends_with("-plugins") {
                    return Err(ApiserverConfigError::OtherConfigFile { flag, file: item.into() });
                } else if generated.plugins().all(|plugin| plugin != item) {
                    values.push(item.into());
                }
            }
        }
    }
    let words = match (&mut container.command, &mut container.args) {
        (Some(command), None) => command,
        (_, args) => args.get_or_insert_default(),
    };
    words.extend(command_line(&flags));
    Ok(added)
}

/// Names `objects` in the annotations, in place of their earlier versions.
fn refer_to(objects: &Objects, metadata: &mut ObjectMeta) {
    let annotations = metadata.annotations.get_or_insert_default();
    for object in objects.names() {
        annotations.retain(|key, other| !key.starts_with(REFERENCE_PREFIX) || !object.has_version(other));
        let key = format!(
            "{REFERENCE_PREFIX}{}-{:.8}",
            object.kind.to_lowercase(),
            sha256_hex(object.name.as_bytes())
        );
        annotations.insert(key, object.name.into());
    }
}

fn upsert<T>(items: &mut Vec<T>, item: T, name: fn(&T) -> &String) {
    match items.iter_mut().find(|existing| name(existing) == name(&item)) {
        Some(existing) => *existing = item,
        None => items.push(item),
    }
}
