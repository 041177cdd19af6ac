//! Tells people what they should know, in the log and as a Kubernetes Event.

use std::{sync::Arc, time::Instant};

use futures::TryStreamExt;
use jiff::Timestamp;
use k8s_openapi::{
    api::{
        core::v1::{self as core, ObjectReference},
        events::v1::Event,
    },
    apimachinery::pkg::apis::meta::v1::MicroTime,
};
use kube::{
    Api, Client,
    api::{ListParams, PostParams},
    core::ObjectMeta,
};
use tracing::{debug, info, warn};

use super::{
    ClusterError,
    api::{fields, pager::listed},
};
use crate::{
    pki::{Cert, PodRef},
    recent::Recent,
    text::quote,
    wellknown::Installation,
};

pub const CONTROLLER: &str = "gatehouse.dev/operator";
/// The API server refuses a longer note.
const MAX_NOTE: usize = 1024;

/// kube's recorder would fold Events with one reason into the first, and lose the later notes.
#[derive(Clone)]
pub struct Events {
    client: Client,
    instance: String,
    regarding: ObjectReference,
    /// A retry loop repeats itself, and one Event in ten minutes is enough.
    recent_warnings: Arc<Recent<600>>,
}

impl Events {
    /// Events about the operator's Deployment. `kubectl describe` shows them only if they have its `uid`.
    pub fn new(client: Client, installation: &Installation, uid: Option<String>, instance: &str) -> Self {
        let regarding = ObjectReference {
            api_version: Some("apps/v1".into()),
            kind: Some("Deployment".into()),
            namespace: Some(installation.namespace.clone()),
            name: Some(installation.name.clone()),
            uid,
            ..ObjectReference::default()
        };
        Self { client, instance: format!("{instance:.128}"), regarding, recent_warnings: Arc::default() }
    }

    pub fn about(&self, regarding: ObjectReference) -> Self {
        Self { regarding, ..self.clone() }
    }

    pub fn about_pod(&self, pod: &PodRef) -> Self {
        self.about_core("Pod", &pod.namespace, &pod.name, &pod.uid)
    }

    /// Returns the Events about an object of the core API group.
    pub fn about_core(&self, kind: &str, namespace: &str, name: &str, uid: &str) -> Self {
        self.about(ObjectReference {
            api_version: Some("v1".into()),
            kind: Some(kind.into()),
            namespace: Some(namespace.into()),
            name: Some(name.into()),
            uid: Some(uid.into()),
            ..ObjectReference::default()
        })
    }

    pub async fn normal(&self, reason: &str, note: &str) {
        info!(reason, object = self.regarding.name, "{note}");
        self.publish("Normal", reason, note).await;
    }

    pub async fn warning(&self, reason: &str, note: &str) {
        warn!(reason, namespace = self.regarding.namespace, object = self.regarding.name, "{note}");
        let (key, now) = ((&self.regarding.namespace, &self.regarding.uid, note), Instant::now());
        if !self.recent_warnings.contains(key, now) && self.publish("Warning", reason, note).await {
            self.recent_warnings.add(key, now);
        }
    }

    /// A change to what the cluster trusts, as an audit record and a warning. Returns whether the Event was recorded.
    pub async fn audit(&self, reason: &str, root: &Cert, what: &str) -> bool {
        let (fingerprint, subject) = (root.fingerprint(), root.subject().common_name);
        let note = format!("the root `{}` with the fingerprint {fingerprint} {what}", quote(&subject));
        warn!(audit = true, reason, fingerprint, "{note}");
        self.publish("Warning", reason, &note).await
    }

    /// Returns whether the Event was recorded.
    async fn publish(&self, type_: &str, reason: &str, note: &str) -> bool {
        let event = Event {
            metadata: ObjectMeta { generate_name: Some("gatehouse-".into()), ..ObjectMeta::default() },
            type_: Some(type_.into()),
            reason: Some(reason.into()),
            action: Some(reason.into()),
            note: note.get(..note.floor_char_boundary(MAX_NOTE)).map(String::from),
            regarding: Some(self.regarding.clone()),
            event_time: Some(MicroTime(Timestamp::now())),
            reporting_controller: Some(CONTROLLER.into()),
            reporting_instance: Some(self.instance.clone()),
            ..Event::default()
        };
        let api =
            Api::namespaced(self.client.clone(), self.regarding.namespace.as_deref().unwrap_or("default"));
        let created = api.create(&PostParams::default(), &event).await;
        created.map_err(|error| debug!("the Event was not recorded: {}", ClusterError::from(error))).is_ok()
    }
}

/// The most recent of the Events that match a field selector. A team can create any number that do.
pub async fn latest(
    client: &Client,
    namespace: &str,
    selector: &str,
) -> Result<Option<core::Event>, ClusterError> {
    let time = |event: &core::Event| {
        event.event_time.as_ref().map(|time| time.0).or(event.last_timestamp.as_ref().map(|time| time.0))
    };
    let events = listed(fields::EVENT.within(client, namespace), ListParams::default().fields(selector));
    events.try_fold(None, async |latest, event| Ok(latest.into_iter().chain([event]).max_by_key(time))).await
}
