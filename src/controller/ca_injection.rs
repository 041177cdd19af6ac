//! Keeps our roots in the `caBundle` fields of objects that have the annotation `gatehouse.dev/inject-ca`.

use std::{convert::Infallible, rc::Rc, time::Instant};

use futures::{StreamExt, stream};
use kube::{Client, Resource, ResourceExt, api::Patch, core::PartialObjectMeta};
use tokio_stream::wrappers::WatchStream;
use tracing::info;

use super::{
    queue::{self, Next},
    write_limit::{TooManyWrites, WriteLimit},
};
use crate::{
    cluster::{
        self, Kind, Retry, Retryable,
        api::{
            fields,
            index::{Index, Key},
            patch, watch,
        },
        ca_bundles,
        events::Events,
    },
    issuer::LiveIssuer,
    policy::annotation,
    workload::annotations::INJECT_CA,
};

/// Objects with no namespace get half of it.
const CONCURRENCY: usize = 4;

pub struct Reconciler {
    pub client: Client,
    pub issuer: LiveIssuer,
    pub events: Events,
    pub writes: WriteLimit,
}

#[derive(Debug, thiserror::Error)]
enum Error {
    #[error(transparent)]
    Api(#[from] cluster::Error),
    #[error(transparent)]
    TooManyWrites(#[from] TooManyWrites),
}

pub async fn run<K: Kind>(reconciler: Rc<Reconciler>) -> Infallible {
    let annotated = Index::default();
    let events =
        watch::objects(fields::CA_INJECTION.all::<PartialObjectMeta<K>>(&reconciler.client), watch::all());
    let edits = annotated
        .follow(events, |object| annotation(&object.metadata, INJECT_CA).is_some().then(|| Rc::new(object)));
    let new_roots =
        WatchStream::from_changes(reconciler.issuer.clone()).flat_map(|_| stream::iter(annotated.keys()));
    let reconcile = async |key: &Key| match annotated.get(key) {
        Some(object) => reconciler.reconcile(&object).await,
        None => Next::OnChange,
    };
    queue::run(stream::select(edits.map(|change| change.key), new_roots), CONCURRENCY, reconcile).await
}

impl Reconciler {
    async fn reconcile<K: Kind>(&self, object: &PartialObjectMeta<K>) -> Next {
        let events = self.events.about(object.object_ref(&()));
        if ca_bundles::asks(&object.metadata) {
            if let Err(error) = self.inject(object, &events).await {
                if !matches!(&error, Error::Api(error) if error.retry() == Retry::AtOnce) {
                    events
                        .warning(
                            "CAInjectionFailed",
                            &format!("can't write the `caBundle`, which holds up any root rotation: {error}"),
                        )
                        .await;
                }
                return Next::Retry;
            }
        } else if annotation(&object.metadata, INJECT_CA)
            .is_some_and(|value| !value.eq_ignore_ascii_case("false"))
        {
            events
                .warning("CAInjectionRefused", &format!("annotation {INJECT_CA}: write `true` or `false`"))
                .await;
        }
        Next::OnChange
    }

    async fn inject<K: Kind>(&self, object: &PartialObjectMeta<K>, events: &Events) -> Result<(), Error> {
        // Only our own roots: an additional one may be another cluster's, whose workloads must not pose as a
        // webhook here.
        let issuer = self.issuer.borrow().clone();
        if issuer.roots.own().is_empty() {
            return Ok(());
        }
        match ca_bundles::patch_for::<K>(&self.client, &object.metadata, issuer.roots.own()).await? {
            Err(why) => events.warning("CAInjectionRefused", &why.to_string()).await,
            Ok(None) => {}
            Ok(Some(patch)) => {
                self.writes.take(&object.uid().unwrap_or_default(), Instant::now())?;
                let params = patch::params();
                let patch = Patch::<()>::Json(serde_json::from_value(patch).map_err(cluster::Error::from)?);
                fields::IDENTITY
                    .all::<PartialObjectMeta<K>>(&self.client)
                    .patch(&object.name_any(), &params, &patch)
                    .await
                    .map_err(cluster::Error::from)?;
                info!(kind = %K::kind(&()), name = object.name_any(), "wrote the caBundle");
            }
        }
        Ok(())
    }
}
