//! Whether the certificate's folder can be mounted where the pod wants it, and will do its job there.

use std::path::Path;

use super::{
    Pod, PodOptions,
    object::{Container, Mount},
};
use crate::{
    text::quote,
    wellknown::SERVICE_ACCOUNT_DIR,
    workload::{
        annotations::{CONTAINERS, MOUNT_PATH},
        metadata::AnnotationReader,
    },
};

/// What the runtime mounts into every container. Nothing can be mounted above or below one of these.
const RUNTIME_MOUNTS: [&str; 6] =
    ["/etc/hosts", "/etc/hostname", "/etc/resolv.conf", "/dev/termination-log", "/proc", "/sys"];
/// A mount at one of these hides the image's programs or libraries.
const SYSTEM_FOLDERS: [&str; 8] =
    ["/bin", "/lib", "/lib64", "/sbin", "/usr", "/usr/bin", "/usr/lib", "/usr/sbin"];

/// The runtime can't make a mount point inside a read-only mount, and the container would never start.
pub fn check(reader: &mut AnnotationReader<'_>, pod: &Pod, options: &PodOptions<'_>) {
    let path = options.mount_path;
    let ours = resolve(path);
    let theirs = || receivers(pod, options).flat_map(Container::mounts);
    let mut paths =
        theirs().map(|mount| mount.path.as_str()).chain(RUNTIME_MOUNTS).chain([SERVICE_ACCOUNT_DIR]);
    let problem = if let Some(inner) = paths.find(|inner| resolve(inner).starts_with(ours)) {
        format!("the pod has a mount at {}, inside the certificate's folder {path}", quote(inner))
    } else if let Some(outer) = RUNTIME_MOUNTS.into_iter().find(|outer| ours.starts_with(resolve(outer))) {
        format!(
            "the certificate's folder {path} can't be created inside the read-only mount at {}",
            quote(outer)
        )
    } else {
        return;
    };
    reader
        .reject(MOUNT_PATH, format!("{problem}; give the certificate a folder of its own, such as /etc/tls"));
}

/// `volume` is the name that the certificate volume gets, unless the pod already has a volume of that name.
pub fn warnings(pod: &Pod, options: &PodOptions<'_>, volume: &str) -> Vec<String> {
    let (path, injected) = (options.mount_path, pod.injected_volume());
    let mut warnings = Vec::new();
    if SYSTEM_FOLDERS.contains(&path) {
        warnings.push(format!("the certificate's folder hides what the image has in {path}; set {MOUNT_PATH} to a folder of its own"));
    }
    let unknown = options
        .containers
        .iter()
        .filter(|&&name| pod.all_containers().all(|container| container.name != name));
    let unknown = unknown.take(super::MAX_WARNINGS);
    warnings.extend(unknown.map(|name| {
        format!("annotation {CONTAINERS} names `{}`, which is not a container of this pod", quote(name))
    }));

    let is_taken = injected.is_none() && pod.has_volume(volume);
    for container in pod.app_containers() {
        let (name, is_chosen) = (quote(&container.name), options.mounts_into(&container.name));
        let problem = |mount: &Mount| {
            let wants_a_file = mount.name == injected.unwrap_or(volume)
                && mount.sub_path.as_ref().is_some_and(|it| !it.is_empty());
            let fix = format!("mount the whole folder with {MOUNT_PATH} instead");
            if wants_a_file && is_taken {
                mount.sub_path.as_ref().filter(|file| {
                    file.starts_with("site.") || file.starts_with("root.") || file.ends_with("store.p12")
                })?;
                Some(format!(
                    "will find no file at {}, as `{volume}` is the pod's own volume; {fix}",
                    quote(&mount.path)
                ))
            } else if wants_a_file && !options.bootstrapper_only {
                Some(format!(
                    "mounts {} by `subPath`, so it will never see a renewed certificate; {fix}",
                    quote(&mount.path)
                ))
            } else if !is_chosen || Some(mount.name.as_str()) == injected {
                None
            } else if mount.is_at(path) {
                Some(format!("gets no certificate, as it has a mount of its own at {path}"))
            } else {
                let is_around =
                    mount.read_only == Some(true) && resolve(path).starts_with(resolve(&mount.path));
                // In a volume that the kubelet fills, it creates the mount point itself.
                let is_filled = || {
                    pod.spec
                        .volumes
                        .iter()
                        .flatten()
                        .any(|it| it.name == mount.name && it.is_filled_by_kubelet())
                };
                (is_around && !is_filled()).then(|| {
                    format!("starts only if {path} already exists in its read-only mount at {}; if it does not, set {MOUNT_PATH} to another path", quote(&mount.path))
                })
            }
        };
        warnings.extend(
            container.mounts().find_map(problem).map(|problem| format!("container `{name}` {problem}")),
        );
    }
    warnings
}

/// The containers that will get the mount.
fn receivers<'a>(pod: &'a Pod, options: &PodOptions<'_>) -> impl Iterator<Item = &'a Container> {
    let chosen = pod.app_containers().filter(|container| options.mounts_into(&container.name));
    chosen.filter(|container| container.mounts().all(|mount| !mount.is_at(options.mount_path)))
}

/// In most images, `/var/run` is a link to `/run`.
fn resolve(path: &str) -> &Path {
    Path::new(path.strip_prefix("/var").filter(|rest| Path::new(rest).starts_with("/run")).unwrap_or(path))
}
