//! Keeps our roots in the `caBundle` fields of objects that have the annotation `gatehouse.dev/inject-ca`.

use std::{
    cell::RefCell,
    collections::HashMap,
    convert::Infallible,
    rc::Rc,
    time::{Duration, Instant},
};

use futures::{StreamExt, stream};
use jiff::Timestamp;
use kube::{
    Client, Resource, ResourceExt,
    api::Patch,
    core::{ObjectMeta, PartialObjectMeta},
};
use tokio_stream::wrappers::WatchStream;
use tracing::info;

use super::{
    queue::{self, Requeue},
    write_limit::{TooManyWrites, WriteLimit},
};
use crate::{
    cluster::{
        ClusterError, Retry, Retryable, Watchable,
        api::{
            fields,
            index::{Index, Key},
            patch, watch,
        },
        ca_bundles,
        events::Events,
        secrets,
    },
    issuer::LiveIssuer,
    policy::{
        annotation,
        ca_injection::{CannotInject, FormerCas, InjectionMemory},
    },
    text::summarize,
    wellknown::is_dns_label,
    workload::annotations::{CERT_MANAGER_INJECT_CA, INJECT_CA},
};

/// Objects with no namespace get half of it.
const CONCURRENCY: usize = 4;
/// While a former CA is kept, the Secrets that can end that are read this often.
const RECHECK: Duration = Duration::from_mins(5);

pub struct CaInjector {
    pub client: Client,
    pub issuer: LiveIssuer,
    pub events: Events,
    pub writes: WriteLimit,
    /// Whether Secrets are served, and so may be read.
    pub has_secrets: bool,
}

#[derive(Debug, thiserror::Error)]
enum CaInjectionError {
    #[error(transparent)]
    Refused(#[from] CannotInject),
    #[error(transparent)]
    Api(#[from] ClusterError),
    #[error(transparent)]
    TooManyWrites(#[from] TooManyWrites),
}

pub async fn run<K: Watchable>(reconciler: Rc<CaInjector>) -> Infallible {
    let (annotated, memories) = (Index::default(), RefCell::new(HashMap::new()));
    let events =
        watch::objects(fields::CA_INJECTION.all::<PartialObjectMeta<K>>(&reconciler.client), watch::all());
    let edits = annotated.follow(events, |object| {
        let is_annotated =
            annotation(&object.metadata, INJECT_CA).is_some() || asks_cert_manager(&object.metadata);
        is_annotated.then(|| Rc::new(object))
    });
    let new_roots =
        WatchStream::from_changes(reconciler.issuer.clone()).flat_map(|_| stream::iter(annotated.keys()));
    let reconcile = async |key: &Key| {
        let remembered = memories.borrow_mut().remove(key);
        let Some(object) = annotated.get(key) else { return Requeue::OnChange };
        let mut memory = remembered.filter(|(uid, _)| *uid == object.uid()).unwrap_or_default().1;
        let next = reconciler.reconcile(&object, &mut memory).await;
        memories.borrow_mut().insert(key.clone(), (object.uid(), memory));
        next
    };
    queue::run(stream::select(edits.map(|change| change.key), new_roots), CONCURRENCY, reconcile).await
}

/// Such an object's CA is remembered, since the apply that moves it to us may also empty the field.
fn asks_cert_manager(object: &ObjectMeta) -> bool {
    CERT_MANAGER_INJECT_CA.into_iter().any(|key| annotation(object, key).is_some())
}

impl CaInjector {
    async fn reconcile<K: Watchable>(
        &self,
        object: &PartialObjectMeta<K>,
        memory: &mut InjectionMemory,
    ) -> Requeue {
        let (events, asks) = (self.events.about(object.object_ref(&())), ca_bundles::asks(&object.metadata));
        if !asks
            && annotation(&object.metadata, INJECT_CA).is_some_and(|it| !it.eq_ignore_ascii_case("false"))
        {
            events
                .warning("CAInjectionRefused", &format!("annotation {INJECT_CA}: write `true` or `false`"))
                .await;
        }
        match self.inject(object, memory, &events).await {
            Ok(next) => next,
            Err(error @ CaInjectionError::Refused(_)) => {
                events.warning("CAInjectionRefused", &error.to_string()).await;
                Requeue::OnChange
            }
            Err(CaInjectionError::Api(error)) if !asks || error.retry() == Retry::AtOnce => Requeue::Retry,
            Err(error) => {
                let note = format!("can't write the `caBundle`, which holds up any root rotation: {error}");
                events.warning("CAInjectionFailed", &note).await;
                Requeue::Retry
            }
        }
    }

    async fn inject<K: Watchable>(
        &self,
        object: &PartialObjectMeta<K>,
        memory: &mut InjectionMemory,
        events: &Events,
    ) -> Result<Requeue, CaInjectionError> {
        let (issuer, name) = (self.issuer.borrow().clone(), object.name_any());
        let Some(target) = ca_bundles::get::<K>(&self.client, &name).await? else {
            return Ok(Requeue::OnChange);
        };
        let asks = ca_bundles::asks(&object.metadata) && !issuer.roots.own().is_empty();
        memory.is_ours &= asks && !asks_cert_manager(&object.metadata);
        memory.former = target.former_cas(&issuer.stored, memory, Timestamp::now());
        if !asks {
            return Ok(Requeue::OnChange);
        }
        if ca_bundles::is_ours(&object.metadata) {
            return Err(CannotInject::Ours.into());
        }
        let next = self.drop_unused(&mut memory.former).await?;

        // Only our own roots: an additional one may be another cluster's, whose workloads must not pose as a
        // webhook here.
        if let Some(patch) = target.patch(issuer.roots.own(), &memory.former)? {
            self.writes.take(&object.uid().unwrap_or_default(), Instant::now())?;
            let patch = Patch::<()>::Json(serde_json::from_value(patch).map_err(ClusterError::from)?);
            let api = fields::IDENTITY.all::<PartialObjectMeta<K>>(&self.client);
            api.patch(&name, &patch::params(), &patch).await.map_err(ClusterError::from)?;
            info!(kind = %K::kind(&()), name, "wrote the caBundle");
            let kept: Vec<_> =
                memory.former.0.values().flatten().map(|ca| format!("`{}`", ca.name())).collect();
            if !kept.is_empty() {
                let note = format!(
                    "the `caBundle` still trusts {}, whose certificate may be in use",
                    summarize(&kept, ", ")
                );
                events.normal("FormerCAKept", &note).await;
            }
        }
        memory.is_ours = true;
        Ok(next)
    }

    /// Only a server's own namespace can say that its old certificate is out of use. Returns when to ask again.
    async fn drop_unused(&self, former: &mut FormerCas) -> Result<Requeue, ClusterError> {
        let (now, mut ends) = (Timestamp::now(), Vec::new());
        for (server, kept) in former.0.clone() {
            let until = match (&server.namespace, server.host.parse()) {
                (Some(namespace), Ok(host)) if self.has_secrets && is_dns_label(namespace) => {
                    secrets::former_served_until(&self.client, namespace, &host).await?
                }
                _ => None,
            };
            if until.is_some_and(|until| until <= now) {
                former.0.remove(&server);
            } else {
                ends.extend(kept.iter().map(|ca| ca.not_after).chain(until).chain([now + RECHECK]));
            }
        }
        Ok(ends.into_iter().min().map_or(Requeue::OnChange, Requeue::at))
    }
}
