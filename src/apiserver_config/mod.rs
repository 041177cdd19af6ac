//! Turns a list of admission plugins into the files, objects and flags that an API server needs.

mod deployment;
mod error;
mod objects;
mod plugin;

use std::collections::BTreeMap;

pub use deployment::inject;
pub use error::ApiserverConfigError;
pub use objects::Objects;
use serde::{Deserialize, Serialize};

use self::plugin::Plugin;
use crate::config::yaml;

const API_VERSION: &str = "apiserver.config.k8s.io/v1";
const INDEX_FILE: &str = "admission-configuration.yaml";

/// The input file.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Plugins {
    enabled_plugins: Vec<Plugin>,
    disabled_plugins: Vec<String>,
}

/// The index file, which gives the path of each plugin's config file.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct AdmissionConfiguration<'a> {
    api_version: &'static str,
    kind: &'static str,
    plugins: Vec<PluginFile<'a>>,
}

#[derive(Serialize)]
struct PluginFile<'a> {
    name: &'a str,
    path: String,
}

/// The folders in which the API server finds the files.
pub struct Folders {
    pub configs: String,
    pub kubeconfigs: String,
}

pub struct Generated {
    pub configs: BTreeMap<String, String>,
    pub kubeconfigs: BTreeMap<String, String>,
    flags: AdmissionFlags,
}

/// The flags for the config file, the enabled plugins and the disabled plugins, each with its values.
type AdmissionFlags = [(&'static str, Vec<String>); 3];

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
    pub fn parse(bytes: &[u8]) -> Result<Self, ApiserverConfigError> {
        // Empty input usually means that an earlier command in a pipe has failed, and it would remove every plugin.
        if yaml::documents(bytes)?.is_empty() {
            return Err(ApiserverConfigError::Empty);
        }
        let plugins: Self = yaml::settings(bytes)?;
        let mut seen = Vec::new();
        for name in plugins.enabled_plugins.iter().map(|plugin| &plugin.name).chain(&plugins.disabled_plugins)
        {
            if name.is_empty() || name.len() > 200 || !name.bytes().all(|c| c.is_ascii_alphanumeric()) {
                return Err(ApiserverConfigError::PluginName(name.clone()));
            }
            // File names are in lower case, so two spellings would share a file.
            if seen.contains(&name.to_ascii_lowercase()) {
                return Err(ApiserverConfigError::RepeatedPlugin(name.clone()));
            }
            seen.push(name.to_ascii_lowercase());
        }
        Ok(plugins)
    }

    pub fn generate(&self, folders: &Folders) -> Result<Generated, ApiserverConfigError> {
        let (mut configs, mut kubeconfigs, mut index) = (BTreeMap::new(), BTreeMap::new(), Vec::new());
        for plugin in &self.enabled_plugins {
            let stem = plugin.name.to_ascii_lowercase();
            let in_plugin = |source| ApiserverConfigError::Plugin { name: plugin.name.clone(), source };
            let mut kubeconfig_path = None;
            if let Some(kubeconfig) = plugin.kubeconfig().map_err(in_plugin)? {
                let file = format!("{stem}-kubeconfig.yaml");
                kubeconfig_path = Some(format!("{}/{file}", folders.kubeconfigs));
                kubeconfigs.insert(file, yaml::to_string(&kubeconfig)?);
            }
            if let Some(config) = plugin.config(kubeconfig_path.as_deref()).map_err(in_plugin)? {
                configs.insert(format!("{stem}.yaml"), yaml::to_string(&config)?);
                index.push(PluginFile {
                    name: &plugin.name,
                    path: format!("{}/{stem}.yaml", folders.configs),
                });
            }
        }
        let index = AdmissionConfiguration {
            api_version: API_VERSION,
            kind: "AdmissionConfiguration",
            plugins: index,
        };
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
}

fn command_line(flags: &AdmissionFlags) -> impl Iterator<Item = String> {
    flags
        .iter()
        .filter(|(_, values)| !values.is_empty())
        .map(|(flag, values)| format!("{flag}={}", values.join(",")))
}

#[cfg(test)]
mod tests;
