//! Tells people what they should know, in the log and as a Kubernetes Event.

use std::sync::{Arc, Mutex};

use jiff::Timestamp;
use k8s_openapi::{
    api::{core::v1::ObjectReference, events::v1::Event},
    apimachinery::pkg::apis::meta::v1::MicroTime,
};
use kube::{Api, Client, api::PostParams, core::ObjectMeta};
use tracing::{debug, info, warn};

use super::Error;
use crate::wellknown::Installation;

/// The API server refuses a longer note.
const MAX_NOTE: usize = 1024;

/// kube's recorder would fold Events with one reason into the first, and lose the later notes.
#[derive(Clone)]
pub struct Events {
    client: Client,
    instance: String,
    regarding: ObjectReference,
    /// A retry loop repeats itself, and one Event is enough.
    last_warning: Arc<Mutex<String>>,
}

impl Events {
    /// Events about the operator's Deployment.
    pub fn new(client: Client, installation: &Installation, instance: &str) -> Self {
        let regarding = ObjectReference {
            api_version: Some("apps/v1".into()),
            kind: Some("Deployment".into()),
            namespace: Some(installation.namespace.clone()),
            name: Some(installation.name.clone()),
            ..ObjectReference::default()
        };
        Self { client, instance: format!("{instance:.128}"), regarding, last_warning: Arc::default() }
    }

    pub fn about(&self, regarding: ObjectReference) -> Self {
        Self { regarding, ..self.clone() }
    }

    pub async fn normal(&self, reason: &str, note: &str) {
        info!(reason, object = self.regarding.name, "{note}");
        self.publish("Normal", reason, note).await;
    }

    pub async fn warning(&self, reason: &str, note: &str) {
        warn!(reason, object = self.regarding.name, "{note}");
        let key = format!("{:?} {note}", self.regarding.uid);
        if self.last_warning.lock().is_ok_and(|mut last| std::mem::replace(&mut *last, key.clone()) != key) {
            self.publish("Warning", reason, note).await;
        }
    }

    async fn publish(&self, type_: &str, reason: &str, note: &str) {
        let event = Event {
            metadata: ObjectMeta { generate_name: Some("gatehouse-".into()), ..ObjectMeta::default() },
            type_: Some(type_.into()),
            reason: Some(reason.into()),
            action: Some(reason.into()),
            note: note.get(..note.floor_char_boundary(MAX_NOTE)).map(String::from),
            regarding: Some(self.regarding.clone()),
            event_time: Some(MicroTime(Timestamp::now())),
            reporting_controller: Some("gatehouse.dev/operator".into()),
            reporting_instance: Some(self.instance.clone()),
            ..Event::default()
        };
        let api =
            Api::namespaced(self.client.clone(), self.regarding.namespace.as_deref().unwrap_or("default"));
        if let Err(error) = api.create(&PostParams::default(), &event).await {
            debug!("the Event was not recorded: {}", Error::from(error));
        }
    }
}
