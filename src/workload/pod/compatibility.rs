//! Refuses what is well-formed, but could not work in this pod or with these templates.

use super::{AgentKind, Delivery, Identity, InjectionProfile, Pod, mounts, options::PodOptions, users};
use crate::workload::{
    annotations::{
        CERT_FILE, FORMATS, KEY_FILE, KEY_TYPE, NAME, RELOAD_PROCESS, RELOAD_URL, ROOTS_FILE, SANS,
        TRUST_ONLY, VERIFY_PORT,
    },
    metadata::AnnotationReader,
};

pub fn check(
    reader: &mut AnnotationReader<'_>,
    pod: &Pod,
    agent: &InjectionProfile<'_>,
    delivery: Delivery,
    identity: Option<&Identity>,
    options: &PodOptions<'_>,
) {
    if matches!(delivery, Delivery::Agent(_)) {
        check_agent(reader, pod, agent, identity, options);
    }
    if delivery != Delivery::Projected {
        if pod.injected_volume().is_none() && !pod.spec.has_room_for_agent() {
            reader.reject(NAME, "with the agent, the pod would have more than 128 containers, 128 init containers, 1024 volumes, or 1024 mounts in one container");
        }
        mounts::check(reader, pod, options);
    }
    // This is checked only at admission, so that a pod that already has such a certificate can go on renewing it.
    if let Some(Err(why)) = identity.map(|identity| identity.subject.check_svid()) {
        reader.reject(SANS, why);
    }
}

fn check_agent(
    reader: &mut AnnotationReader<'_>,
    pod: &Pod,
    agent: &InjectionProfile<'_>,
    identity: Option<&Identity>,
    options: &PodOptions<'_>,
) {
    if pod.runs_on_windows() {
        reader.reject(NAME, "the agent runs on Linux only; remove the annotation from this Windows pod");
    }
    if agent.kind == AgentKind::Autocert {
        check_autocerts_images(reader, pod, identity);
    }
    if options.reload_process.is_some() {
        users::check_signal(reader, pod, agent.user, options);
    }
}

fn check_autocerts_images(reader: &mut AnnotationReader<'_>, pod: &Pod, identity: Option<&Identity>) {
    let why = "it needs Gatehouse's agent, but this installation is configured to inject autocert's images";
    for key in [KEY_TYPE, FORMATS, CERT_FILE, KEY_FILE, ROOTS_FILE, RELOAD_PROCESS, RELOAD_URL, VERIFY_PORT] {
        if reader.has(key) {
            reader.reject(key, why);
        }
    }
    if pod.is_trust_only() {
        reader.reject(TRUST_ONLY, why);
    }
    if identity.is_some_and(|identity| identity.is_per_pod) {
        reader.reject(NAME, format!("a name has a placeholder; {why}"));
    }
}
