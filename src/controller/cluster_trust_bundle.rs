//! Keeps the roots in a ClusterTrustBundle, for pods that project it.

use std::{convert::Infallible, error::Error, pin::pin, time::Instant};

use futures::{StreamExt, stream};
use kube::{
    Api, Client,
    api::{ApiResource, DynamicObject, Patch, PatchParams},
};
use serde_json::json;
use tokio_stream::wrappers::WatchStream;

use super::write_limit::WriteLimit;
use crate::{
    cluster::{
        self,
        api::{backoff::Backoff, watch},
        certificate_apis::trust_anchors,
        events::Events,
    },
    issuer::LiveIssuer,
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
        while let Err(error) = publish(&api, kind, issuer, &writes).await {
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
) -> Result<(), Box<dyn Error>> {
    let found = api.get_opt(CLUSTER_TRUST_BUNDLE).await.map_err(cluster::Error::from)?;
    let pem: String = trust_anchors(issuer.borrow().roots.published()).collect();
    let spec = json!({"signerName": SIGNER, "trustBundle": pem});
    if !issuer.borrow().roots.own().is_empty() && found.is_none_or(|found| found.data["spec"] != spec) {
        // New roots get an allowance of their own.
        writes.take(&pem, Instant::now())?;
        let metadata =
            json!({"name": CLUSTER_TRUST_BUNDLE, "labels": {"app.kubernetes.io/name": "gatehouse"}});
        let bundle =
            json!({"apiVersion": kind.api_version, "kind": kind.kind, "metadata": metadata, "spec": spec});
        api.patch(CLUSTER_TRUST_BUNDLE, &PatchParams::apply(FIELD_MANAGER).force(), &Patch::Apply(bundle))
            .await
            .map_err(cluster::Error::from)?;
    }
    Ok(())
}
