//! Deletes token Secrets when they expire, or sooner if their pod was never created. It sees only the
//! metadata of labeled Secrets, and keeps only a name and a time for each.

use std::{cell::Cell, convert::Infallible, rc::Rc, time::Duration};

use futures::StreamExt;
use jiff::Timestamp;
use k8s_openapi::api::core::v1::{Pod, Secret};
use kube::{
    Client,
    api::ListParams,
    core::{ObjectMeta, PartialObjectMeta},
};
use tracing::{debug, warn};

use super::queue::{self, Next};
use crate::{
    cluster::{
        self,
        api::{
            fields,
            index::{Index, Key},
            watch,
        },
    },
    policy::{annotation, value_of},
    telemetry::metrics,
    wellknown::{TOKEN_EXPIRY_ANNOTATION, TOKEN_ID_LABEL, TOKEN_LABEL},
};

/// Enough to clear thousands in seconds, and few enough to leave the API server to others.
const CONCURRENCY: usize = 16;
/// A pod that a quota or another webhook refuses leaves its token behind, and its controller tries again
/// and again. A pod that is admitted later than this enrolls with its ServiceAccount token.
const POD_DEADLINE: Duration = Duration::from_secs(10);

/// One version of a Secret. The delete holds for this version only, so a Secret that has since been
/// replaced or has lost its label is safe.
struct Token {
    uid: String,
    version: String,
    expires: Timestamp,
    /// The token's id, and when to look for its pod.
    pod: Option<(String, Timestamp)>,
    is_pod_found: Cell<bool>,
}

pub async fn run(client: &Client, token_lifetime: Duration) -> Infallible {
    let secrets = fields::TOKEN_SECRET.all::<PartialObjectMeta<Secret>>(client);
    let events = watch::objects(secrets, watch::all().labels(&format!("{TOKEN_LABEL}=true")));
    let tokens = Index::default();
    let changes = tokens.follow(events, |secret| Token::of(secret.metadata, token_lifetime).map(Rc::new));
    let reconcile = async |key: &Key| match tokens.get(key) {
        Some(token) => collect(client, key, &token).await,
        None => Next::OnChange,
    };
    queue::run(changes.map(|change| change.key), CONCURRENCY, reconcile).await
}

async fn collect(client: &Client, key: &Key, token: &Token) -> Next {
    let (namespace, name, now) = (&*key.namespace, &*key.name, Timestamp::now());
    if token.expires > now {
        match token.pod.as_ref().filter(|_| !token.is_pod_found.get()) {
            Some((_, deadline)) if *deadline > now => return Next::at(token.expires.min(*deadline)),
            Some((id, _)) if is_pod_missing(client, namespace, id).await => {}
            _ => {
                token.is_pod_found.set(true);
                return Next::at(token.expires);
            }
        }
    }
    let seen = ObjectMeta {
        name: Some(name.into()),
        uid: Some(token.uid.clone()),
        resource_version: Some(token.version.clone()),
        ..ObjectMeta::default()
    };
    match cluster::delete_unchanged(&fields::IDENTITY.within::<Secret>(client, namespace), &seen).await {
        Ok(true) => {
            debug!(namespace, name, "deleted an expired token Secret");
            metrics::token_collected();
        }
        Err(error) if !error.is_conflict() => {
            warn!(namespace, name, "can't delete an expired token Secret: {error}");
            return Next::Retry;
        }
        // It is gone or has changed, and the watch will say which.
        Ok(false) | Err(_) => {}
    }
    Next::OnChange
}

/// A consistent list can make the API server read every pod of the namespace from etcd. So its cache is asked first,
/// and only an empty answer is confirmed. An error counts as a pod.
async fn is_pod_missing(client: &Client, namespace: &str, token_id: &str) -> bool {
    let pods = fields::IDENTITY.within::<Pod>(client, namespace);
    let labeled = ListParams::default().labels(&format!("{TOKEN_ID_LABEL}={token_id}"));
    let is_empty = async |params| pods.list_metadata(&params).await.is_ok_and(|pods| pods.items.is_empty());
    is_empty(labeled.clone().match_any()).await && is_empty(labeled).await
}

impl Token {
    /// autocert's Secrets don't say when they expire, so they go by their creation time.
    fn of(secret: ObjectMeta, lifetime: Duration) -> Option<Self> {
        let stated = annotation(&secret, TOKEN_EXPIRY_ANNOTATION).and_then(|time| time.parse().ok());
        let expires = stated.or_else(|| secret.creation_timestamp.as_ref()?.0.checked_add(lifetime).ok())?;
        let id = value_of(secret.labels.as_ref(), TOKEN_ID_LABEL).map(String::from);
        let token = Self {
            pod: id
                .zip(secret.creation_timestamp.and_then(|created| created.0.checked_add(POD_DEADLINE).ok())),
            is_pod_found: false.into(),
            uid: secret.uid?,
            version: secret.resource_version?,
            expires,
        };
        secret.deletion_timestamp.is_none().then_some(token)
    }
}
