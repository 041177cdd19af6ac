//! Keeps a certificate in each Secret that asks for one, and in a Secret for each Service that does. It remembers only
//! names, and reads the objects when one has changed or a renewal is due.

mod dependents;
mod error;
mod pass;

use std::{
    cell::RefCell,
    collections::HashMap,
    convert::Infallible,
    rc::Rc,
    time::{Duration, Instant},
};

use futures::{Stream, StreamExt, stream};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::{self as core, Secret};
use kube::{
    Client, Resource, ResourceExt,
    core::{ObjectMeta, PartialObjectMeta},
};
use kube_runtime::watcher::Event;
use tokio_stream::wrappers::WatchStream;

use self::{dependents::Dependents, error::SecretError, pass::SecretPass};
use super::{
    queue::{self, Requeue},
    write_limit::WriteLimit,
};
use crate::{
    cluster::{
        api::{
            fields,
            index::{Index, Key},
            patch, watch,
        },
        events::Events,
        namespaces, secrets,
    },
    issuance::{Issuance, LiveRules},
    issuer::LiveIssuer,
    policy::annotation,
    wellknown::is_dns_label,
    workload::{
        annotations,
        secret::{self, Asker, Contents, SecretOwner, Service},
    },
};

const CONCURRENCY: usize = 8;
/// A watch reports every change that could lift one of our own refusals. This timer is for refusals by step-ca.
const RETRY_REFUSED: Duration = Duration::from_mins(10);

/// The UID of each object of one kind that asks for a certificate.
type Asking = Index<Rc<str>>;
/// When the Secret next needs a write, if ever.
type Due = Option<Timestamp>;

pub struct SecretReconciler {
    client: Client,
    issuance: Issuance,
    events: Events,
    writes: WriteLimit,
    dependents: Dependents,
    /// Certificates that are issued but not yet written, by the UID of what asked. A retry of the write reuses them.
    unwritten: RefCell<HashMap<Box<str>, (Key, Contents)>>,
}

impl SecretReconciler {
    pub fn new(client: Client, issuance: Issuance, events: Events, has_ca_injection: bool) -> Self {
        let (writes, unwritten) = Default::default();
        Self {
            dependents: Dependents::new(client.clone(), has_ca_injection),
            client,
            issuance,
            events,
            writes,
            unwritten,
        }
    }

    pub async fn serve_secrets(&self, issuer: LiveIssuer, rules: LiveRules) -> Infallible {
        let (asking, labeled) = (Asking::default(), watch::all().labels(&secrets::consenting()));
        let labeled =
            watch::objects(fields::SECRET_OWNER.all::<PartialObjectMeta<Secret>>(&self.client), labeled);
        let edits = self.follow(&asking, labeled, secret::asks_for_itself);
        let changes = stream::select(edits, self.affected(&asking, issuer, rules));
        let reconcile = async |key: &Key| {
            let Some(uid) = asking.get(key) else { return Requeue::OnChange };
            let events = self.events.about_core("Secret", &key.namespace, &key.name, &uid);
            next(Box::pin(self.keep_secret(key, &events)).await, &events).await
        };
        queue::run(Box::pin(changes), CONCURRENCY, reconcile).await
    }

    pub async fn serve_services(&self, issuer: LiveIssuer, rules: LiveRules) -> Infallible {
        // `owners` has the name of the Service that each Secret belongs to.
        let (asking, owners) = (Asking::default(), Index::<Rc<str>>::default());
        let services = fields::SERVICE_SUMMARY.all::<PartialObjectMeta<core::Service>>(&self.client);
        let edits = self.follow(&asking, watch::objects(services, watch::all()), |service| {
            annotation(service, annotations::SECRET).is_some()
        });

        let made = fields::SECRET_OWNER.all::<PartialObjectMeta<Secret>>(&self.client);
        let made = watch::objects(made, watch::all().labels(&secrets::of_services()));
        let made = owners.follow(made, |secret| match secret::owner(&secret.metadata) {
            SecretOwner::Service(name) if is_dns_label(name) && !secret::is_copy(&secret.metadata) => {
                Some(name.into())
            }
            _ => None,
        });
        let of_secrets = made.flat_map(|change| {
            stream::iter(change.entries.into_iter().flatten())
                .map(move |name| Key::new(&change.key.namespace, &name))
        });

        let changes =
            stream::select(stream::select(edits, of_secrets), self.affected(&asking, issuer, rules));
        let reconcile = async |key: &Key| {
            let owned = owners.keys_in(&key.namespace, |name| **name == *key.name);
            Box::pin(self.reconcile_service(key, asking.get(key), &owned)).await
        };
        queue::run(Box::pin(changes), CONCURRENCY, reconcile).await
    }

    /// Keeps `asking` up to date, and yields the objects that change.
    fn follow<K: Resource>(
        &self,
        asking: &Asking,
        events: impl Stream<Item = Event<K>>,
        asks: fn(&ObjectMeta) -> bool,
    ) -> impl Stream<Item = Key> {
        let uid = move |it: K| it.uid().filter(|_| asks(it.meta()) && it.meta().deletion_timestamp.is_none());
        asking.follow(events, move |it| uid(it).map(Rc::from)).map(|change| {
            if let [Some(gone), now] = &change.entries
                && now.as_ref() != Some(gone)
            {
                self.unwritten.borrow_mut().remove(&**gone);
            }
            change.key
        })
    }

    /// Yields the objects whose namespace is enabled, and all of them when the issuer or the rules change.
    fn affected(&self, asking: &Asking, issuer: LiveIssuer, rules: LiveRules) -> impl Stream<Item = Key> {
        let in_enabled = namespaces::watch_enabled(&self.client).map(|event| match event {
            Event::Apply(it) | Event::InitApply(it) => asking.keys_in(&it.name_any(), |_| true),
            _ => Vec::new(),
        });
        let settings = stream::select(
            WatchStream::from_changes(issuer).map(drop),
            WatchStream::from_changes(rules).map(drop),
        );
        stream::select(in_enabled, settings.map(|()| asking.keys())).flat_map(stream::iter)
    }

    async fn keep_secret(&self, key: &Key, events: &Events) -> Result<Due, SecretError> {
        let found =
            fields::TLS_SECRET.within::<Secret>(&self.client, &key.namespace).get_opt(&key.name).await?;
        let Some(found) = found.filter(|it| secret::asks_for_itself(&it.metadata)) else { return Ok(None) };
        let asker = Asker::of_secret(&found.metadata);
        if secret::owner(&found.metadata) != SecretOwner::Itself {
            // It is refused for want of names, and not written, since it may be meant for a Service.
            asker.certificate(&key.namespace, &self.issuance.rules())?;
        }
        SecretPass { reconciler: self, key, asker: &asker, events }.run(Some(found)).await
    }

    /// `uid` is absent if the Service is gone, or no longer asks.
    async fn reconcile_service(&self, key: &Key, uid: Option<Rc<str>>, owned: &[Key]) -> Requeue {
        if uid.is_none() && owned.is_empty() {
            return Requeue::OnChange;
        }
        let about = |uid: Option<&str>| {
            self.events.about_core("Service", &key.namespace, &key.name, uid.unwrap_or_default())
        };
        let mut events = about(uid.as_deref());
        let work = async {
            let Some(service) = secrets::service(&self.client, &key.namespace, &key.name).await? else {
                return Ok(None);
            };
            events = about(service.metadata.uid.as_deref());
            let wanted = service.metadata.annotation(annotations::SECRET);
            // They are removed one at a time, so that other namespaces get their turn. The watch brings the Service
            // back for the next.
            if let Some(left) = owned.iter().find(|secret| Some(&*secret.name) != wanted) {
                self.release(left, &key.name, &events).await?;
            }
            if uid.is_some() { self.keep_secret_of(key, service, &events).await } else { Ok(None) }
        };
        let result = work.await;
        next(result, &events).await
    }

    async fn keep_secret_of(&self, key: &Key, service: Service, events: &Events) -> Result<Due, SecretError> {
        let Some(name) = service.secret_name()? else { return Ok(None) };
        let found = fields::TLS_SECRET.within::<Secret>(&self.client, &key.namespace).get_opt(&name).await?;
        if let Some(found) = &found {
            secrets::check_free(&self.client, &found.metadata, &key.name).await??;
        }
        SecretPass { reconciler: self, key: &Key::new(&key.namespace, &name), asker: &service.into(), events }
            .run(found)
            .await
    }

    async fn release(&self, left: &Key, service: &str, events: &Events) -> Result<(), SecretError> {
        let (api, name) = (fields::SECRET_OWNER.within::<Secret>(&self.client, &left.namespace), &left.name);
        let found = api
            .get_opt(name)
            .await?
            .filter(|it| secret::owner(&it.metadata) == SecretOwner::Service(service));
        let Some(found) = found else { return Ok(()) };
        let mut released = found.clone();
        secret::release(&mut released);
        self.writes.take(&left.to_string(), Instant::now())?;
        patch::write(&api, Some(&found), &released).await?;
        events
            .normal(
                "SecretReleased",
                &format!("Secret `{name}` is no longer renewed; delete it once nothing uses it"),
            )
            .await;
        Ok(())
    }
}

/// Reports a failure, and says when to try again.
async fn next(result: Result<Due, SecretError>, events: &Events) -> Requeue {
    match result {
        Ok(due) => due
            .map_or(Requeue::OnChange, |due| Requeue::at(due.max(Timestamp::now() + Duration::from_secs(1)))),
        Err(error) => {
            if !error.is_conflict() {
                events.warning(error.reason(), &error.to_string()).await;
            }
            if error.is_refusal() { Requeue::After(RETRY_REFUSED) } else { Requeue::Retry }
        }
    }
}
