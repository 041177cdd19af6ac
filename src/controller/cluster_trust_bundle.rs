//! Keeps the roots in a ClusterTrustBundle, for pods that project it.

use std::{convert::Infallible, error::Error, pin::pin, time::Instant};

use futures::{StreamExt, stream};
use kube::{
    Api, Client,
    api::{ApiResource, DeleteParams, DynamicObject, Patch, PatchParams},
};
use serde_json::json;
use tokio_stream::wrappers::WatchStream;

use super::write_limit::WriteLimit;
use crate::{
    cluster::{
        ClusterError,
        api::{backoff::Backoff, watch},
        certificate_apis::trust_anchors,
        events::Events,
    },
    issuer::LiveIssuer,
    pki::Cert,
    text::quote,
    wellknown::{CLUSTER_TRUST_BUNDLE, FIELD_MANAGER, SIGNER},
};

pub async fn run(client: &Client, kind: &ApiResource, issuer: &LiveIssuer, events: &Events) -> Infallible {
    let api = Api::<DynamicObject>::all_with(client.clone(), kind);
    let edits = watch::changes(api.clone(), CLUSTER_TRUST_BUNDLE);
    let mut changes =
        pin!(stream::select(edits, WatchStream::new(issuer.clone()).map(drop)).ready_chunks(16));
    let writes = WriteLimit::default();
    while changes.next().await.is_some() {
        let mut backoff = Backoff::default();
        while let Err(error) = publish(&api, kind, issuer, &writes, events).await {
            let note = format!(
                "can't publish the ClusterTrustBundle {CLUSTER_TRUST_BUNDLE}, which holds up any root rotation: {error}"
            );
            events.warning("TrustBundleFailed", &note).await;
            backoff.wait().await;
        }
    }
    std::future::pending().await
}

async fn publish(
    api: &Api<DynamicObject>,
    kind: &ApiResource,
    issuer: &LiveIssuer,
    writes: &WriteLimit,
    events: &Events,
) -> Result<(), Box<dyn Error>> {
    let (found, issuer) =
        (api.get_opt(CLUSTER_TRUST_BUNDLE).await.map_err(ClusterError::from)?, issuer.borrow().clone());
    let spec = |roots: &[Cert]| json!({"signerName": SIGNER, "trustBundle": Cert::bundle(roots)});
    let is_due =
        |roots: &[Cert]| found.as_ref().map_or(!roots.is_empty(), |it| it.data["spec"] != spec(roots));
    let apply = async |roots: &[Cert], dry_run| {
        let metadata =
            json!({"name": CLUSTER_TRUST_BUNDLE, "labels": {"app.kubernetes.io/name": "gatehouse"}});
        let bundle = json!({"apiVersion": kind.api_version, "kind": kind.kind, "metadata": metadata, "spec": spec(roots)});
        let params = PatchParams { dry_run, ..PatchParams::apply(FIELD_MANAGER).force() };
        api.patch(CLUSTER_TRUST_BUNDLE, &params, &Patch::Apply(bundle))
            .await
            .map(drop)
            .map_err(ClusterError::from)
    };
    let wanted: Vec<_> = trust_anchors(issuer.roots.published()).cloned().collect();
    if issuer.roots.own().is_empty() || !is_due(&wanted) {
        return Ok(());
    }
    if wanted.is_empty() {
        // A bundle can't be empty, and the roots in it are no longer trusted.
        api.delete(CLUSTER_TRUST_BUNDLE, &DeleteParams::default()).await.map_err(ClusterError::from)?;
        return Ok(());
    }
    // New roots get an allowance of their own.
    writes.take(&Cert::bundle(&wanted), Instant::now())?;
    match apply(&wanted, false).await {
        Err(error) if error.code() == Some(422) => {}
        applied => return Ok(applied?),
    }

    // The API server has the last word on what it can read, and one root must not keep out the others.
    let mut accepted = Vec::new();
    for root in wanted {
        match apply(std::slice::from_ref(&root), true).await {
            Err(error) if error.code() == Some(422) && !issuer.stored.ca.signing_roots().contains(&root) => {
                let note = format!(
                    "the root `{}` is left out of the ClusterTrustBundle: {error}",
                    quote(&root.name())
                );
                events.warning("TrustBundleFailed", &note).await;
            }
            tried => accepted.push(tried.map(|()| root)?),
        }
    }
    if is_due(&accepted) {
        apply(&accepted, false).await?;
    }
    Ok(())
}
