//! Goes over every pod and Secret that uses our roots or certificates. The leader and the CLI judge by the same survey.

use std::{collections::HashMap, fmt, pin::pin, rc::Rc};

use futures::TryStreamExt;
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Secret;
use kube::{
    Client,
    api::ListParams,
    core::{PartialObjectMeta, Request},
};

use super::{
    ClusterError,
    api::{
        fields,
        index::Key,
        pager::{self, paged},
    },
    namespaces, pods, secrets,
};
use crate::{
    ca::goal::Goal,
    config::Config,
    workload::{
        consumer::{PodConsumer, PodOutline, SecretConsumer, Standing},
        secret,
    },
};

/// The pages are smaller than usual, because a pod can have many volumes.
const PAGE_SIZE: u32 = 25;

#[derive(Clone)]
pub struct Survey {
    pub client: Client,
    has_secrets: bool,
}

pub enum Consumer {
    Pod(Box<PodConsumer>),
    Secret(Key, Rc<SecretConsumer>),
}

impl Survey {
    pub fn new(client: &Client, config: &Config) -> Self {
        Self { client: client.clone(), has_secrets: config.has_service_secrets() }
    }

    /// Only enabled namespaces count, since no other gets a new root or a new certificate.
    pub async fn for_each(&self, mut visit: impl FnMut(Consumer)) -> Result<(), ClusterError> {
        let (enabled, mut secrets) = (namespaces::enabled(&self.client).await?, HashMap::new());
        if self.has_secrets {
            let api = fields::RECORD.all::<PartialObjectMeta<Secret>>(&self.client);
            let mut all = pin!(secrets::renewed(api, pager::PAGE_SIZE));
            while let Some(PartialObjectMeta { metadata, .. }) = all.try_next().await? {
                let key = Key::of(&metadata);
                if let Some(secret) = SecretConsumer::new(&metadata)
                    .filter(|_| enabled.contains(&*key.namespace) && !secret::is_copy(&metadata))
                {
                    let secret = secrets.entry(key.clone()).or_insert(Rc::new(secret));
                    visit(Consumer::Secret(key, secret.clone()));
                }
            }
        }
        let client = fields::CONSUMER.client(&self.client);
        let fetch = async |params| Ok(client.request(Request::new("/api/v1/pods").list(&params)?).await?);
        let mut all = pin!(paged::<PodOutline, _>(
            ListParams::default().fields(pods::UNFINISHED).limit(PAGE_SIZE),
            fetch
        ));
        while let Some(pod) = all.try_next().await? {
            let Some(namespace) = pod.metadata.namespace.as_ref().filter(|it| enabled.contains(*it)) else {
                continue;
            };
            if let Some(pod) = PodConsumer::new(&pod, |name| secrets.get(&Key::new(namespace, name)).cloned())
            {
                visit(Consumer::Pod(pod.into()));
            }
        }
        Ok(())
    }
}

impl Consumer {
    /// `bundle` is the checksum of the published roots.
    pub fn standing(&self, goal: &Goal, bundle: &str) -> Standing {
        match self {
            Self::Pod(pod) => pod.standing(goal, bundle, Timestamp::now()),
            Self::Secret(_, secret) => secret.standing(goal, bundle),
        }
    }
}

impl fmt::Display for Consumer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Pod(pod) => write!(f, "{}/{}", pod.namespace, pod.name),
            Self::Secret(key, _) => write!(f, "{}/secret/{}", key.namespace, key.name),
        }
    }
}
