//! The pod that a workload will create, for checks ahead of its first admission.

use serde::Deserialize;

use super::Pod;
use crate::{
    text::quote,
    workload::{annotations, metadata::Metadata},
};

/// Any object that may hold a pod template.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Workload {
    kind: String,
    metadata: Metadata,
    spec: WorkloadSpec,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct WorkloadSpec {
    template: Option<Pod>,
    job_template: Option<JobTemplate>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct JobTemplate {
    spec: JobSpec,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct JobSpec {
    template: Option<Pod>,
}

pub struct PodTemplate {
    /// The JSON pointer to the pod template, which is empty for a pod.
    pub pointer: &'static str,
    pub pod: Pod,
    /// A warning about an annotation on the workload itself, where it has no effect.
    pub misplaced: Option<String>,
}

impl From<Pod> for PodTemplate {
    fn from(pod: Pod) -> Self {
        Self { pointer: "", pod, misplaced: None }
    }
}

impl Workload {
    /// Returns `None` for an object that creates no pods.
    pub fn into_template(self) -> Option<PodTemplate> {
        let Self { kind, metadata, spec } = self;
        let (pointer, mut pod) = match spec.template {
            Some(pod) => ("/spec/template", pod),
            None => ("/spec/jobTemplate/spec/template", spec.job_template?.spec.template?),
        };
        let name = metadata.name.as_deref().unwrap_or_default();
        pod.metadata.name = (kind == "StatefulSet").then(|| format!("{name}-0"));
        pod.metadata.generate_name = Some(format!("{name}-"));
        let is_misplaced = |key: &&str| metadata.annotation(key).is_some() && pod.annotation(key).is_none();
        let misplaced = [annotations::NAME, annotations::TRUST_ONLY]
            .into_iter()
            .find(is_misplaced)
            .map(|key| {
                format!("annotation {key} has no effect on a {}; move it to the pod template", quote(&kind))
            })
            .or_else(|| super::misplaced_secret(&metadata));
        Some(PodTemplate { pointer, pod, misplaced })
    }
}
