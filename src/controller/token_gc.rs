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

use super::queue::{self, Requeue};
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

/// This is enough to clear thousands in seconds, and still leaves the API server to others.
const CONCURRENCY: usize = 16;
/// A pod that a quota or another webhook refuses leaves its token behind, and its controller tries again and again. The
/// API server gives up on creating a pod after 34 s, however slow the later webhooks are.
const POD_DEADLINE: Duration = Duration::from_secs(40);

#[derive(Debug, PartialEq)]
enum TokenAction<'a> {
    WaitUntil(Timestamp),
    /// Delete the Secret unless a pod has this token ID.
    LookForPod(&'a str),
    Delete,
}

/// One version of a Secret. The delete holds for this version only, so a Secret that has since been
/// replaced or has lost its label is safe.
struct Token {
    uid: String,
    version: String,
    expires: Timestamp,
    /// The token's ID, and when to look for its pod. That counts from when we first saw the Secret, since the API server's
    /// clock may differ from ours.
    pod: Option<(String, Timestamp)>,
    is_pod_found: Cell<bool>,
}

pub async fn run(client: &Client, token_lifetime: Duration) -> Infallible {
    let secrets = fields::TOKEN_SECRET.all::<PartialObjectMeta<Secret>>(client);
    let events = watch::objects(secrets, watch::all().labels(&format!("{TOKEN_LABEL}=true")));
    let tokens = Index::default();
    let changes = tokens
        .follow(events, |secret| Token::of(secret.metadata, token_lifetime, Timestamp::now()).map(Rc::new));
    let reconcile = async |key: &Key| match tokens.get(key) {
        Some(token) => collect(client, key, &token).await,
        None => Requeue::OnChange,
    };
    queue::run(changes.map(|change| change.key), CONCURRENCY, reconcile).await
}

async fn collect(client: &Client, key: &Key, token: &Token) -> Requeue {
    let (namespace, name) = (&*key.namespace, &*key.name);
    match token.action(Timestamp::now()) {
        TokenAction::WaitUntil(time) => return Requeue::at(time),
        TokenAction::LookForPod(id) if !is_pod_missing(client, namespace, id).await => {
            token.is_pod_found.set(true);
            return Requeue::at(token.expires);
        }
        TokenAction::LookForPod(_) | TokenAction::Delete => {}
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
            return Requeue::Retry;
        }
        // It is gone or has changed, and the watch will say which.
        Ok(false) | Err(_) => {}
    }
    Requeue::OnChange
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
    fn action(&self, now: Timestamp) -> TokenAction<'_> {
        match self.pod.as_ref().filter(|_| !self.is_pod_found.get()) {
            _ if now >= self.expires => TokenAction::Delete,
            Some((id, deadline)) if now >= *deadline => TokenAction::LookForPod(id),
            Some((_, deadline)) => TokenAction::WaitUntil(self.expires.min(*deadline)),
            None => TokenAction::WaitUntil(self.expires),
        }
    }

    /// autocert's Secrets don't say when they expire, so they go by their creation time.
    fn of(secret: ObjectMeta, lifetime: Duration, now: Timestamp) -> Option<Self> {
        let stated = annotation(&secret, TOKEN_EXPIRY_ANNOTATION).and_then(|time| time.parse().ok());
        let expires = stated.or_else(|| secret.creation_timestamp.as_ref()?.0.checked_add(lifetime).ok())?;
        let id = value_of(secret.labels.as_ref(), TOKEN_ID_LABEL).map(String::from);
        let token = Self {
            pod: id.map(|id| (id, now + POD_DEADLINE)),
            is_pod_found: false.into(),
            uid: secret.uid?,
            version: secret.resource_version?,
            expires,
        };
        secret.deletion_timestamp.is_none().then_some(token)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_token_outlasts_its_pods_admission_whatever_the_api_servers_clock_says() {
        let seen = Timestamp::constant(1_800_000_000, 0);
        let after = |seconds| seen + Duration::from_secs(seconds);
        for created in [seen - Duration::from_mins(1), after(60)] {
            let secret = json!({
                "uid": "1", "resourceVersion": "1", "creationTimestamp": created,
                "labels": {TOKEN_ID_LABEL: "id"}, "annotations": {TOKEN_EXPIRY_ANNOTATION: after(300)},
            });
            let token = Token::of(serde_json::from_value(secret).unwrap(), Duration::ZERO, seen).unwrap();
            assert_eq!(token.action(after(34)), TokenAction::WaitUntil(after(40)));
            assert_eq!(token.action(after(40)), TokenAction::LookForPod("id"));
            token.is_pod_found.set(true);
            assert_eq!(
                [40, 300].map(|at| token.action(after(at))),
                [TokenAction::WaitUntil(after(300)), TokenAction::Delete]
            );
        }
    }
}
