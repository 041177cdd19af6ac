//! The config's container and volume templates, completed with defaults.

use k8s_openapi::api::core::v1::{
    Capabilities, ConfigMapProjection, Container, DownwardAPIProjection, DownwardAPIVolumeFile,
    EmptyDirVolumeSource, ObjectFieldSelector, ProjectedVolumeSource, SeccompProfile, SecurityContext,
    ServiceAccountTokenProjection, Volume, VolumeMount, VolumeProjection,
};

use crate::{
    config::ConfigError,
    wellknown::{
        ANNOTATIONS_FILE, AUDIENCE, BUNDLE_CONFIG_MAP, CERTS_DIR, CERTS_VOLUME, TOKEN_KEY, is_dns_label,
    },
};

/// The image that runs `gatehouse agent`.
#[derive(Clone, Debug)]
pub struct AgentImage {
    pub name: String,
    pub pull_policy: Option<String>,
}

#[derive(Debug)]
pub struct Template {
    /// The container, which lacks only the mount of the certificate volume, as that volume's name depends on the pod.
    pub container: Container,
    pub mount: VolumeMount,
    /// Whether the container runs one of autocert's images, which gets autocert's env and nothing else from us.
    pub is_autocert: bool,
}

impl Template {
    pub fn new(configured: &Container, role: &str, volume: &str, image: &AgentImage) -> Self {
        let mut container = configured.clone();
        if container.name.is_empty() {
            container.name = format!("gatehouse-{role}");
        }
        let is_certs = |mount: &VolumeMount| mount.name == volume || mount.mount_path == CERTS_DIR;
        let mount =
            container.volume_mounts.get_or_insert_default().extract_if(.., |mount| is_certs(mount)).next();
        let mount =
            mount.unwrap_or_else(|| VolumeMount { mount_path: CERTS_DIR.into(), ..VolumeMount::default() });

        container.image.take_if(|image| image.is_empty());
        let is_autocert = runs_autocert(&container);
        if !is_autocert {
            if container.image.is_none() {
                container.image = Some(image.name.clone());
                container.image_pull_policy =
                    container.image_pull_policy.or_else(|| image.pull_policy.clone());
            }
            container.termination_message_policy.get_or_insert_with(|| "FallbackToLogsOnError".into());
            restrict(container.security_context.get_or_insert_default());
        }
        Self { container, mount, is_autocert }
    }

    pub fn needs_resources(&self) -> bool {
        !self.is_autocert && self.container.resources.is_none()
    }

    pub fn user(&self) -> Option<i64> {
        self.container.security_context.as_ref()?.run_as_user
    }
}

/// A mirror may have renamed autocert's images, so its container names count too.
fn runs_autocert(container: &Container) -> bool {
    let Some(repository) = container.image.as_deref().and_then(|image| image.rsplit('/').next()) else {
        return false;
    };
    let is_named = |name: &str| repository.starts_with(name) || container.name == name;
    !repository.starts_with("gatehouse")
        && ["autocert-bootstrapper", "autocert-renewer"].into_iter().any(is_named)
}

/// Rejects, at startup, templates that would otherwise break every annotated pod.
pub fn check(bootstrapper: &Template, renewer: &Template, volume: &Volume) -> Result<(), ConfigError> {
    let (first, second) = (&bootstrapper.container, &renewer.container);
    for (key, name) in [
        ("bootstrapper.name", &first.name),
        ("renewer.name", &second.name),
        ("certsVolume.name", &volume.name),
    ] {
        if !is_dns_label(name) {
            return Err(ConfigError::at(
                key,
                format!("`{name}` is not a name of lower-case letters, digits and `-`"),
            ));
        }
    }
    if first.name == second.name {
        return Err(ConfigError::at("renewer.name", "it is the bootstrapper's name too"));
    }
    let probes = [&first.liveness_probe, &first.readiness_probe, &first.startup_probe];
    if first.lifecycle.is_some() || probes.into_iter().any(Option::is_some) {
        return Err(ConfigError::at(
            "bootstrapper",
            "an init container can have no probe and no `lifecycle`; remove it",
        ));
    }
    if !bootstrapper.is_autocert && bootstrapper.user() != renewer.user() {
        return Err(ConfigError::at(
            "renewer.securityContext.runAsUser",
            "the renewer replaces the bootstrapper's files; give both templates the same user",
        ));
    }
    Ok(())
}

pub fn certs_volume(configured: Option<&Volume>) -> Volume {
    let mut volume = configured.cloned().unwrap_or_default();
    // A volume with no configured source is kept in memory, so that keys never reach the node's disk.
    if volume == (Volume { name: volume.name.clone(), ..Volume::default() }) {
        volume.empty_dir =
            Some(EmptyDirVolumeSource { medium: Some("Memory".into()), ..EmptyDirVolumeSource::default() });
    }
    if volume.name.is_empty() {
        volume.name = CERTS_VOLUME.into();
    }
    volume
}

/// Projects the token and the bundle with which a pod can always enroll again, and the annotations that say when to.
pub fn enrollment_volume(name: String) -> Volume {
    let token = ServiceAccountTokenProjection {
        audience: Some(AUDIENCE.into()),
        expiration_seconds: Some(3600),
        path: TOKEN_KEY.into(),
    };
    let bundle = ConfigMapProjection {
        name: BUNDLE_CONFIG_MAP.into(),
        optional: Some(true),
        ..ConfigMapProjection::default()
    };
    let annotations = DownwardAPIVolumeFile {
        path: ANNOTATIONS_FILE.into(),
        field_ref: Some(ObjectFieldSelector { field_path: "metadata.annotations".into(), api_version: None }),
        ..DownwardAPIVolumeFile::default()
    };
    let annotations = DownwardAPIProjection { items: Some(vec![annotations]) };
    let sources = vec![
        VolumeProjection { downward_api: Some(annotations), ..VolumeProjection::default() },
        VolumeProjection { service_account_token: Some(token), ..VolumeProjection::default() },
        VolumeProjection { config_map: Some(bundle), ..VolumeProjection::default() },
    ];
    Volume {
        name,
        projected: Some(ProjectedVolumeSource { sources: Some(sources), ..ProjectedVolumeSource::default() }),
        ..Volume::default()
    }
}

/// Applies the Pod Security `restricted` settings, wherever the template sets none of its own.
fn restrict(context: &mut SecurityContext) {
    context.allow_privilege_escalation.get_or_insert(context.privileged == Some(true));
    context.read_only_root_filesystem.get_or_insert(true);
    context.capabilities.get_or_insert_with(|| Capabilities { drop: Some(vec!["ALL".into()]), add: None });
    context
        .seccomp_profile
        .get_or_insert_with(|| SeccompProfile { type_: "RuntimeDefault".into(), localhost_profile: None });
}
