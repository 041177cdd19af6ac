//! The containers that one pod gets, made from the templates.

use std::time::Duration;

use k8s_openapi::api::core::v1::{
    Container, EnvVar, EnvVarSource, ExecAction, Lifecycle, LifecycleHandler, ObjectFieldSelector, Probe,
    ResourceRequirements, SecretKeySelector, VolumeMount,
};

use super::{Injection, template::Template, unique};
use crate::{
    config::{delivery::word, duration},
    files,
    wellknown::{CERTS_DIR, ENROLLMENT_DIR, SERVICE_ACCOUNT_DIR, TOKEN_KEY, env},
    workload::pod::{AgentEnrollment, Decision, agent_user, object::Resources},
};

const BINARY: &str = "/gatehouse";

#[derive(Clone, Copy, PartialEq, Eq)]
enum Role {
    /// An init container that gets the first certificate.
    Bootstrapper,
    /// A native sidecar behind a bootstrapper. Being native, it lets a Job finish.
    Renewer,
    /// A native sidecar that both gets and renews the certificate, and holds the app back until the files exist.
    Both,
}

/// The names that the injected volumes have in this pod.
pub struct Volumes {
    pub certs: String,
    pub enrollment: String,
}

pub fn build(injection: &Injection<'_>, enrollment: AgentEnrollment, volumes: &Volumes) -> Vec<Container> {
    let roles: &[Role] = match (injection.decision.options.bootstrapper_only, enrollment) {
        (true, _) => &[Role::Bootstrapper],
        (false, AgentEnrollment::TokenSecret) => &[Role::Bootstrapper, Role::Renewer],
        (false, AgentEnrollment::ServiceAccount) => &[Role::Both],
    };
    roles.iter().map(|&role| container(role, injection, volumes)).collect()
}

fn container(role: Role, injection: &Injection<'_>, volumes: &Volumes) -> Container {
    let Injection { injector, decision: Decision { pod, options, .. }, .. } = injection;
    let template = if role == Role::Bootstrapper { &injector.bootstrapper } else { &injector.renewer };
    let mut container = template.container.clone();
    container.name = unique(&container.name, |name| pod.all_containers().any(|taken| taken.name == name));
    container.restart_policy = (role != Role::Bootstrapper).then(|| "Always".into());
    let mounts = container.volume_mounts.get_or_insert_default();
    mounts.push(VolumeMount { name: volumes.certs.clone(), read_only: None, ..template.mount.clone() });

    let mut variables = autocert_env(role, template, injection);
    if !template.is_autocert {
        mounts.push(read_only(&volumes.enrollment, ENROLLMENT_DIR));
        // This mount keeps out the pod's API token. The agent has no use for it, and the API server, having
        // added it, would call the webhook a second time.
        if mounts.iter().all(|mount| mount.mount_path != SERVICE_ACCOUNT_DIR) {
            mounts.push(read_only(&volumes.enrollment, SERVICE_ACCOUNT_DIR));
        }
        variables.extend(agent_env(role, template, injection));
        let action = if role == Role::Bootstrapper { "bootstrap" } else { "renew" };
        container.args.get_or_insert_with(|| vec!["agent".into(), action.into()]);

        // The agent can't chown, so the files belong to whoever it runs as.
        let context = container.security_context.get_or_insert_default();
        context.run_as_user = agent_user(template.user(), pod, options);
        context.run_as_group = options.owner.and_then(|owner| owner.group).or(context.run_as_group);
        context.run_as_non_root = Some(context.run_as_user != Some(0));
        // Without `CAP_KILL`, root can signal only root, and the app's image may have another user.
        if context.run_as_user == Some(0) && role != Role::Bootstrapper && options.reload_process.is_some() {
            context.capabilities.get_or_insert_default().add.get_or_insert_default().push("KILL".into());
        }
    }
    if template.needs_resources() {
        let Resources { requests, limits } = injection.decision.agent_resources;
        let (requests, limits) = (requests.to_quantities(), limits.to_quantities());
        container.resources =
            Some(ResourceRequirements { requests, limits, ..ResourceRequirements::default() });
    }
    for (name, amount) in &options.agent_resources {
        let resources = container.resources.get_or_insert_default();
        for amounts in [&mut resources.requests, &mut resources.limits] {
            amounts.get_or_insert_default().insert(name.clone(), amount.clone());
        }
    }
    let env = container.env.get_or_insert_default();
    env.retain(|configured| variables.iter().all(|ours| ours.name != configured.name));
    env.extend(variables);

    if role == Role::Both {
        delay_app_start(&mut container, injection.decision.identity.wants_addresses);
    }
    container
}

/// A hook releases the app a second sooner than a probe. But the kubelet reports no address while
/// a hook runs, so a pod that wants its addresses in the certificate would wait forever.
fn delay_app_start(container: &mut Container, needs_address: bool) {
    let exec = Some(ExecAction { command: Some(vec![BINARY.into(), "agent".into(), "wait".into()]) });
    if needs_address {
        let probe = Probe {
            exec,
            period_seconds: Some(1),
            timeout_seconds: Some(30),
            failure_threshold: Some(2),
            ..Probe::default()
        };
        container.startup_probe = Some(probe);
    } else {
        container.lifecycle.get_or_insert_with(Lifecycle::default).post_start =
            Some(LifecycleHandler { exec, ..LifecycleHandler::default() });
    }
}

fn autocert_env(role: Role, template: &Template, injection: &Injection<'_>) -> Vec<EnvVar> {
    let Injection { injector, decision: Decision { identity, options, .. }, .. } = injection;
    let mut variables = vec![
        text(env::COMMON_NAME, &identity.subject.common_name),
        text(env::CA_URL, injection.ca_url().as_str()),
        // The pod may have no name yet.
        field(env::POD_NAME, "metadata.name"),
        text("NAMESPACE", injection.decision.namespace),
        text("CLUSTER_DOMAIN", &injector.cluster_domain),
    ];
    // Our renewer can enroll from nothing, so it needs to know what the bootstrapper knows.
    if role == Role::Bootstrapper || !template.is_autocert {
        let show = |lifetime: Duration| duration::display(lifetime).to_string();
        let owner = options.owner.map(|owner| {
            owner.group.map_or(owner.user.to_string(), |group| format!("{}:{group}", owner.user))
        });
        variables.extend([
            text(env::DURATION, &identity.duration.map(show).unwrap_or_default()),
            text("OWNER", &owner.unwrap_or_default()),
            text(env::MODE, &options.mode.map(|mode| format!("{mode:04o}")).unwrap_or_default()),
            text(env::FINGERPRINT, injection.inputs.fingerprint),
            text(env::NOT_AFTER, &show(injector.default_lifetime)),
        ]);
    }
    if let (Role::Bootstrapper, Some(token)) = (role, injection.inputs.token) {
        // The Secret is optional, because a container that requires a deleted Secret never starts again.
        let selector =
            SecretKeySelector { name: token.secret.clone(), key: TOKEN_KEY.into(), optional: Some(true) };
        variables.push(sourced(
            env::TOKEN,
            EnvVarSource { secret_key_ref: Some(selector), ..EnvVarSource::default() },
        ));
    }
    variables
}

fn agent_env(role: Role, template: &Template, injection: &Injection<'_>) -> impl Iterator<Item = EnvVar> {
    let Decision { pod, identity, options, .. } = injection.decision;
    let is_first = role != Role::Renewer;
    let (authority, dir) = (injection.authority_url().as_str(), template.mount.mount_path.as_str());
    let formats: Vec<_> = options.files.formats.iter().map(word).collect();
    // With `restartPolicy: Never`, a failed init container fails the pod for good, so it should outwait an outage.
    let one_chance = role == Role::Bootstrapper && pod.spec.restart_policy.as_deref() == Some("Never");
    let reloads = role != Role::Bootstrapper;
    let verify_port = options.verify_port.filter(|_| reloads);
    [
        (authority != injection.ca_url().as_str()).then(|| text(env::AUTHORITY_URL, authority)),
        pod.carried_annotations(&identity.subject.common_name)
            .filter(|_| is_first)
            .map(|json| text(env::REQUEST, &json)),
        (dir != CERTS_DIR).then(|| text(env::DIR, dir)),
        one_chance.then(|| text(env::PATIENCE, "10m")),
        (identity.wants_addresses || verify_port.is_some()).then(|| field(env::POD_IPS, "status.podIPs")),
        options.key_type.map(|key_type| text(env::KEY_TYPE, &word(&key_type))),
        (!formats.is_empty()).then(|| text(env::FORMATS, &formats.join(","))),
        options.files.pkcs12_password.map(|password| text(env::PKCS12_PASSWORD, password)),
        options.files.pkcs12_alias.map(|alias| text(env::PKCS12_ALIAS, alias)),
        (options.names.cert != files::CERT).then(|| text(env::CERT_FILE, options.names.cert)),
        (options.names.key != files::KEY).then(|| text(env::KEY_FILE, options.names.key)),
        (options.names.roots != files::ROOTS).then(|| text(env::ROOTS_FILE, options.names.roots)),
        options.trust_only.then(|| text(env::TRUST_ONLY, "true")),
        options.reload_process.filter(|_| reloads).map(|process| text(env::RELOAD_PROCESS, process)),
        options.reload_signal.filter(|_| reloads).map(|signal| text(env::RELOAD_SIGNAL, &word(&signal))),
        options.reload_url.as_ref().filter(|_| reloads).map(|url| text(env::RELOAD_URL, url.0.as_str())),
        verify_port.map(|port| text(env::VERIFY_PORT, &port.to_string())),
    ]
    .into_iter()
    .flatten()
}

pub fn read_only(volume: &str, path: &str) -> VolumeMount {
    VolumeMount {
        name: volume.into(),
        mount_path: path.into(),
        read_only: Some(true),
        ..VolumeMount::default()
    }
}

/// Doubling `$` keeps the kubelet from expanding `$(NAME)` in users' text.
pub fn text(name: &str, value: &str) -> EnvVar {
    EnvVar { name: name.into(), value: Some(value.replace('$', "$$")), value_from: None }
}

fn field(name: &str, path: &str) -> EnvVar {
    let selector = ObjectFieldSelector { field_path: path.into(), api_version: None };
    sourced(name, EnvVarSource { field_ref: Some(selector), ..EnvVarSource::default() })
}

fn sourced(name: &str, source: EnvVarSource) -> EnvVar {
    EnvVar { name: name.into(), value: None, value_from: Some(source) }
}
