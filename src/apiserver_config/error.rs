//! What can be wrong with a list of plugins, or with the Deployment that it is for.

use crate::{config::yaml::YamlError, pki::PkiError};

#[derive(Debug, thiserror::Error)]
pub enum ApiserverConfigError {
    #[error(transparent)]
    Yaml(#[from] YamlError),
    #[error(transparent)]
    Json(#[from] serde_json::Error),
    #[error("it is empty; for no plugins, write `enabledPlugins: []`")]
    Empty,
    #[error(
        "the plugin name `{}` is not a valid file name; use only letters and digits, such as `PodSecurity`",
        .0.escape_debug()
    )]
    PluginName(String),
    #[error("the plugin `{0}` is listed twice; list it once, as enabled or as disabled")]
    RepeatedPlugin(String),
    #[error("plugin `{name}`: {source}")]
    Plugin { name: String, source: PluginError },
    #[error("expected a Deployment, but found the kind {0}")]
    NotADeployment(serde_json::Value),
    #[error("the Deployment has no pod template")]
    NoPodTemplate,
    #[error("the Deployment has no container `{wanted}`; choose from {} with --container", .present.join(", "))]
    NoContainer { wanted: String, present: Vec<String> },
    #[error("the volume \"{volume}\" is already mounted at {path}; remove that mount")]
    MountTaken { volume: String, path: String },
    #[error("a shell script starts the API server, and added flags would not reach it; start it directly")]
    ShellScript,
    #[error(
        "{flag} names {file}, whose settings would be lost; move them into the list of plugins, and remove the flag"
    )]
    OtherConfigFile { flag: &'static str, file: String },
}

#[derive(Debug, thiserror::Error)]
pub enum PluginError {
    #[error("`{key}`: {source}")]
    Yaml { key: &'static str, source: YamlError },
    #[error("`{0}`: expected keys with values")]
    NotAMap(&'static str),
    #[error("`config`: it needs a map under `imagePolicy`")]
    NoImagePolicy,
    #[error(
        "`config`: the kind is `{kind}` in `{api_version}`; expected `WebhookAdmissionConfiguration` in \
         `apiserver.config.k8s.io/v1`"
    )]
    WrongKind { api_version: String, kind: String },
    #[error("`kubeconfig`: expected `kind: Config` with a list of `users`")]
    NotAKubeconfig,
    #[error("`{0}`: it is not PEM in base64")]
    NotBase64(&'static str),
    #[error("`{key}`: {source}")]
    Pem { key: &'static str, source: PkiError },
}
