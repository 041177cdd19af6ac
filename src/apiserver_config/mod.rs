//! From a list of admission plugins to the files, objects and flags that an API server needs.

mod deployment;
mod plugin;

use std::collections::BTreeMap;

pub use deployment::inject;
use serde::Deserialize;
use serde_json::{Value, json};

use self::plugin::Plugin;
use crate::{
    config::{Error, yaml},
    pki::sha256_hex,
};

const INDEX_FILE: &str = "admission-configuration.yaml";

/// The input file.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Plugins {
    enabled_plugins: Vec<Plugin>,
    disabled_plugins: Vec<String>,
}

/// The folders in which the API server finds the files.
pub struct Folders {
    pub configs: String,
    pub kubeconfigs: String,
}

pub struct Generated {
    pub configs: BTreeMap<String, String>,
    pub kubeconfigs: BTreeMap<String, String>,
    flags: Flags,
}

/// The config file, the enabled plugins and the disabled ones.
type Flags = [(&'static str, Vec<String>); 3];

impl Folders {
    pub fn under(parent: &str) -> Self {
        Self {
            configs: format!("{parent}/admission"),
            kubeconfigs: format!("{parent}/admission-kubeconfigs"),
        }
    }

    pub fn mounted() -> Self {
        Self::under("/etc/kubernetes")
    }
}

impl Plugins {
    pub fn parse(bytes: &[u8]) -> Result<Self, Error> {
        // The program before us in a pipe has probably failed, and every plugin would be removed.
        if yaml::documents(bytes)?.is_empty() {
            return Err(Error::new("it is empty; for no plugins, write `enabledPlugins: []`"));
        }
        let plugins: Self = yaml::settings(bytes)?;
        let mut seen = Vec::new();
        for name in plugins.enabled_plugins.iter().map(|plugin| &plugin.name).chain(&plugins.disabled_plugins)
        {
            if name.is_empty() || name.len() > 200 || !name.bytes().all(|c| c.is_ascii_alphanumeric()) {
                return Err(Error::new(format!(
                    "the plugin name `{}` is no valid file name; a name has only letters and digits, such as `PodSecurity`",
                    name.escape_debug()
                )));
            }
            // File names are in lower case, so two spellings would share a file.
            if seen.contains(&name.to_ascii_lowercase()) {
                return Err(Error::new(format!(
                    "the plugin `{name}` is listed twice; list it once, as enabled or as disabled"
                )));
            }
            seen.push(name.to_ascii_lowercase());
        }
        Ok(plugins)
    }

    pub fn generate(&self, folders: &Folders) -> Result<Generated, Error> {
        let (mut configs, mut kubeconfigs, mut index) = (BTreeMap::new(), BTreeMap::new(), Vec::new());
        for plugin in &self.enabled_plugins {
            let stem = plugin.name.to_ascii_lowercase();
            let in_plugin = |error| Error::new(format!("plugin `{}`: {error}", plugin.name));
            let kubeconfig_path = plugin.kubeconfig().map_err(in_plugin)?.map(|kubeconfig| {
                let file = format!("{stem}-kubeconfig.yaml");
                kubeconfigs.insert(file.clone(), kubeconfig);
                format!("{}/{file}", folders.kubeconfigs)
            });
            if let Some(config) = plugin.config(kubeconfig_path.as_deref()).map_err(in_plugin)? {
                configs.insert(format!("{stem}.yaml"), yaml::to_string(&config)?);
                index.push(json!({"name": plugin.name, "path": format!("{}/{stem}.yaml", folders.configs)}));
            }
        }
        let index = json!({"apiVersion": "apiserver.config.k8s.io/v1", "kind": "AdmissionConfiguration", "plugins": index});
        configs.insert(INDEX_FILE.into(), yaml::to_string(&index)?);

        let enabled = self.enabled_plugins.iter().map(|plugin| plugin.name.clone()).collect();
        let flags = [
            ("--admission-control-config-file", vec![format!("{}/{INDEX_FILE}", folders.configs)]),
            ("--enable-admission-plugins", enabled),
            ("--disable-admission-plugins", self.disabled_plugins.clone()),
        ];
        Ok(Generated { configs, kubeconfigs, flags })
    }
}

impl Generated {
    pub fn flags(&self) -> impl Iterator<Item = String> {
        command_line(&self.flags)
    }

    fn plugins(&self) -> impl Iterator<Item = &str> {
        let [_, (_, enabled), (_, disabled)] = &self.flags;
        enabled.iter().chain(disabled).map(String::as_str)
    }

    /// The ConfigMap and the Secret. Each name ends in a hash of keys and contents, so a change
    /// makes a new object and rolls the API server.
    pub fn objects(&self, prefix: &str, namespace: Option<&str>) -> [Value; 2] {
        let object = |kind: &str, suffix: &str, data: Value| {
            let name = format!("{prefix}-{suffix}-{:.8}", sha256_hex(data.to_string().as_bytes()));
            let mut metadata = json!({"name": name, "labels": {"resources.gardener.cloud/garbage-collectable-reference": "true"}});
            if let Some(namespace) = namespace {
                metadata["namespace"] = namespace.into();
            }
            json!({"apiVersion": "v1", "kind": kind, "metadata": metadata, "immutable": true, "data": data})
        };
        let encoded: BTreeMap<_, _> = self
            .kubeconfigs
            .iter()
            .map(|(file, text)| (file, k8s_openapi::ByteString(text.clone().into())))
            .collect();
        [
            object("ConfigMap", "admission-config", json!(self.configs)),
            object("Secret", "admission-kubeconfigs", json!(encoded)),
        ]
    }
}

/// Whether `name` is that of a generated object, but for the hash.
pub fn is_version_of(object: &Value, name: &Value) -> bool {
    let stem = |name: &Value| Some(name.as_str()?.rsplit_once('-')?.0.to_owned());
    stem(name) == stem(&object["metadata"]["name"])
}

fn command_line(flags: &Flags) -> impl Iterator<Item = String> {
    flags
        .iter()
        .filter(|(_, values)| !values.is_empty())
        .map(|(flag, values)| format!("{flag}={}", values.join(",")))
}

#[cfg(test)]
mod tests;
