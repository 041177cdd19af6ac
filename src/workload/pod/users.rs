//! Which user the agent runs as. It can't chown, so that user owns the files, and it can signal only
//! processes of that user, unless it is root.

use super::{Pod, PodOptions, object::Container};
use crate::{
    text::quote,
    workload::{
        annotations::{MODE, OWNER, RELOAD_PROCESS},
        metadata::AnnotationReader,
    },
};

/// The user of our image.
const IMAGE_USER: i64 = 65532;

/// The user to set on the agent. `None` leaves it to the pod or the image, which suits platforms
/// that assign users themselves.
pub fn agent_user(configured: Option<i64>, pod: &Pod, options: &PodOptions<'_>) -> Option<i64> {
    let pod_user = pod.run_as_user();
    let fitted = || {
        let signaled: Vec<_> = running_apps(pod).filter(|_| options.reload_process.is_some()).collect();
        let is_private = options.mode.is_some_and(|mode| mode & 0o004 == 0);
        let readers = readers(pod, options).filter(|_| is_private);
        // Root can signal the app whichever user its image has. Only a pod that may be root itself gets such an agent.
        if signaled.iter().any(|app| may_be_root(pod, app)) {
            return Some(0);
        }
        // Choose a user only if all of these containers set the same one. One that sets none may run as our
        // user anyway.
        let mut users =
            signaled.into_iter().chain(readers).map(|app| user(pod, app)).filter(|user| *user != Some(0));
        users.next().filter(|first| users.all(|other| other == *first))?
    };
    let chosen = options.owner.map(|owner| owner.user).or(configured);
    chosen
        .or_else(|| fitted().filter(|_| pod_user.is_none_or(|user| user == 0)))
        .or((pod_user == Some(0)).then_some(IMAGE_USER))
}

pub fn check_signal(
    reader: &mut AnnotationReader<'_>,
    pod: &Pod,
    configured: Option<i64>,
    options: &PodOptions<'_>,
) {
    if pod.spec.share_process_namespace != Some(true) {
        reader.reject(
            RELOAD_PROCESS,
            "the agent can't see the process; set `shareProcessNamespace: true` on the pod",
        );
    }
    let agent = effective_user(configured, pod, options);
    // An image may set a user, or start as root and drop to one, and only the owner annotation can tell us which.
    let may_become_owner = |app| options.owner.is_some() && user(pod, app).is_none_or(|user| user == 0);
    if agent != 0 && !running_apps(pod).any(|app| user(pod, app) == Some(agent) || may_become_owner(app)) {
        let fix = format!("set {OWNER} to the user that the process runs as");
        reader.reject(
            RELOAD_PROCESS,
            format!("the agent runs as user {agent} and can only signal the same user; {fix}"),
        );
    }
}

/// A warning for each container that may be unable to read the files.
pub fn unreadable(configured: Option<i64>, pod: &Pod, options: &PodOptions<'_>) -> Vec<String> {
    let (owner, mode) = (effective_user(configured, pod, options), options.mode.unwrap_or(0o644));
    let has_fs_group = pod.spec.security_context.as_ref().is_some_and(|context| context.fs_group.is_some());
    let warning = |app: &Container| {
        let name = quote(&app.name);
        let Some(user) = user(pod, app) else {
            return (mode & 0o004 == 0 && options.owner.is_none() && !(has_fs_group && mode & 0o040 != 0)).then(|| {
                format!(
                    "only root and user {owner} can read the files, with mode {mode:04o}; if the image of container `{name}` \
                     runs as another user, set {OWNER} to it"
                )
            });
        };
        if [0, owner].contains(&user) {
            return None;
        }
        let group = pod.security(app, |context| context.run_as_group);
        let files_group = options.owner.and_then(|owner| owner.group).or(pod
            .spec
            .security_context
            .as_ref()
            .and_then(|it| it.run_as_group));
        // With no `runAsGroup`, the image decides the container's group.
        let may_share_group =
            has_fs_group || (files_group.is_some() && group.is_none_or(|group| Some(group) == files_group));
        (mode & 0o004 == 0 && !(mode & 0o040 != 0 && may_share_group)).then(|| {
            format!(
                "container `{name}` runs as user {user}, and can't read files of user {owner} with mode {mode:04o}; set {OWNER} to \
                 {user}, or set `fsGroup` on the pod and {MODE} to 0640"
            )
        })
    };
    readers(pod, options).filter_map(warning).collect()
}

fn effective_user(configured: Option<i64>, pod: &Pod, options: &PodOptions<'_>) -> i64 {
    agent_user(configured, pod, options).or(pod.run_as_user()).unwrap_or(IMAGE_USER)
}

fn user(pod: &Pod, container: &Container) -> Option<i64> {
    pod.security(container, |context| context.run_as_user)
}

fn may_be_root(pod: &Pod, container: &Container) -> bool {
    user(pod, container).is_none_or(|user| user == 0)
        && pod.security(container, |context| context.run_as_non_root) != Some(true)
}

fn running_apps(pod: &Pod) -> impl Iterator<Item = &Container> {
    pod.app_containers()
        .filter(|app| app.is_sidecar() || pod.spec.containers.iter().any(|main| main.name == app.name))
}

/// Init containers see the files only if the agent goes first.
fn readers<'a>(pod: &'a Pod, options: &PodOptions<'_>) -> impl Iterator<Item = &'a Container> {
    let apps: Vec<_> =
        if options.init_first { pod.app_containers().collect() } else { running_apps(pod).collect() };
    apps.into_iter().filter(|app| options.mounts_into(&app.name))
}
