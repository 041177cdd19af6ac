//! Keeps a `kubernetes.io/tls` Secret for each Service that asks for one. It caches only metadata, and
//! reads the Service and its Secret when either has changed or a renewal is due.

use std::{
    collections::HashMap,
    convert::Infallible,
    sync::Arc,
    time::{Duration, Instant},
};

use futures::TryStreamExt;
use jiff::Timestamp;
use k8s_openapi::api::core::v1::{self as core, Namespace, Secret};
use kube::{Api, Client, Resource, ResourceExt, api::PostParams};
use kube_runtime::{
    Controller, WatchStreamExt,
    controller::{self, Action},
    reflector::{self, ObjectRef, Store},
    watcher,
};
use parking_lot::Mutex;
use tokio_stream::{StreamExt, wrappers::WatchStream};

use super::{
    backoff::ObjectBackoff,
    cached, drive,
    write_limit::{TooManyWrites, WriteLimit},
};
use crate::{
    cluster::{
        self, Retry, Retryable,
        events::Events,
        service_secrets::{self, NameTaken},
        slim::{self, Kind, Slim},
    },
    files,
    issuance::{self, ErrorKind, Issuance, LiveRules, service::ServiceRequest},
    issuer::{Issuer, LiveIssuer},
    pki::Cert,
    policy::Denial,
    text::cut,
    wellknown::{ENABLED_SELECTOR, FIELD_MANAGER},
    workload::{
        Service, annotations,
        secret::{self, Credentials, Holder, Trust},
    },
};

/// A watch reports every change that could lift one of our own refusals. This timer is for refusals by step-ca.
const RETRY_REFUSED: Duration = Duration::from_mins(10);
/// Timers stop while a machine is suspended.
const LONGEST_WAIT: Duration = Duration::from_hours(12);

pub struct Reconciler {
    pub client: Client,
    pub issuance: Issuance,
    pub events: Events,
    pub backoff: ObjectBackoff,
    pub writes: WriteLimit,
    /// Certificates that are issued but not yet written, by the Service's UID. A retry of the write reuses them.
    pub unwritten: Mutex<HashMap<String, Credentials>>,
}

#[derive(Debug, thiserror::Error)]
enum Error {
    #[error(transparent)]
    Annotation(#[from] Denial),
    #[error(transparent)]
    NameTaken(#[from] NameTaken),
    #[error(transparent)]
    Issuance(#[from] issuance::Error),
    #[error(transparent)]
    Files(#[from] files::Error),
    #[error("can't keep the Secret up to date: {0}")]
    TooManyWrites(#[from] TooManyWrites),
    #[error("can't read or write the Secret: {0}")]
    Api(#[from] cluster::Error),
}

impl From<kube::Error> for Error {
    fn from(error: kube::Error) -> Self {
        Self::Api(error.into())
    }
}

impl Error {
    fn is_refusal(&self) -> bool {
        match self {
            Self::Annotation(_) => true,
            Self::Issuance(error) => error.kind == ErrorKind::Forbidden,
            Self::NameTaken(_) | Self::TooManyWrites(_) | Self::Files(_) | Self::Api(_) => false,
        }
    }

    fn reason(&self) -> &'static str {
        if self.is_refusal() || matches!(self, Self::NameTaken(_)) {
            "CertificateRefused"
        } else {
            "RenewalFailed"
        }
    }
}

pub async fn run(reconciler: Reconciler, issuer: LiveIssuer, rules: LiveRules) -> Infallible {
    fn watch<K: Kind>(
        client: &Client,
        labels: &str,
    ) -> impl futures::Stream<Item = watcher::Result<watcher::Event<Slim<K>>>> + use<K> {
        let config = watcher::Config::default().labels(labels).page_size(slim::LARGE_PAGE_SIZE);
        watcher(Api::all(client.clone()), config).backoff(cluster::watch_backoff())
    }
    let (client, reconciler) = (reconciler.client.clone(), Arc::new(reconciler));
    let owner = reconciler.clone();
    let service_events = watch::<core::Service>(&client, "").inspect_ok(move |event| {
        if let watcher::Event::Delete(service) = event {
            owner.forget(service);
        }
    });
    let ((services, service_writer), (secrets, secret_writer)) = (reflector::store(), reflector::store());

    let holder_of = |secret: Slim<Secret>| match secret::holder(&secret.metadata) {
        Holder::Service(name) => Some(ObjectRef::new(name).within(&secret.namespace()?)),
        Holder::Foreign | Holder::Nobody => None,
    };
    let all: Store<Slim<core::Service>> = services.clone();
    let asking_in = move |namespace: Slim<Namespace>| {
        let is_in = |service: &Slim<core::Service>| {
            service.metadata.namespace == namespace.metadata.name
                && service.annotation(annotations::SECRET).is_some()
        };
        all.state_filter(is_in).into_iter().map(|service| ObjectRef::from_obj(&*service))
    };
    let results = Controller::for_stream(cached(service_events, service_writer), services)
        .watches_stream(
            watch(&client, &service_secrets::selector()).reflect(secret_writer).touched_objects(),
            holder_of,
        )
        .watches_stream(watch(&client, ENABLED_SELECTOR).applied_objects(), asking_in)
        .reconcile_all_on(WatchStream::from_changes(issuer).map(drop))
        .reconcile_all_on(WatchStream::from_changes(rules).map(drop))
        .with_config(controller::Config::default().concurrency(8))
        .run(
            |service, context: Arc<(Arc<Reconciler>, Store<Slim<Secret>>)>| async move {
                context.0.reconcile(&service, &context.1).await
            },
            |service, error, context| {
                let again = || context.0.backoff.failed(&service.uid().unwrap_or_default(), Instant::now());
                Action::requeue(if error.is_refusal() { RETRY_REFUSED } else { again() })
            },
            Arc::new((reconciler, secrets)),
        );
    drive("Services and their Secrets", results).await
}

impl Reconciler {
    async fn reconcile(
        &self,
        service: &Slim<core::Service>,
        secrets: &Store<Slim<Secret>>,
    ) -> Result<Action, Error> {
        let (events, wanted) =
            (self.events.about(service.object_ref(&())), service.annotation(annotations::SECRET));
        let (namespace, name) = (service.namespace().unwrap_or_default(), service.name_any());
        let is_left = |secret: &Slim<Secret>| {
            secret.metadata.namespace == service.metadata.namespace
                && secret::holder(&secret.metadata) == Holder::Service(&name)
                && secret.metadata.name.as_deref() != wanted
        };
        let work = async {
            for left in secrets.state_filter(is_left) {
                self.release(&namespace, &left.name_any(), &name, &events).await?;
            }
            if wanted.is_none() || service.metadata.deletion_timestamp.is_some() {
                self.forget(service);
                return Ok(None);
            }
            self.keep_secret(&namespace, &name).await
        };
        match work.await {
            Ok(due) => {
                self.backoff.succeeded(&service.uid().unwrap_or_default());
                let wait = |due: Timestamp| {
                    Duration::try_from(due.duration_since(Timestamp::now())).unwrap_or_default()
                };
                Ok(due.map_or_else(Action::await_change, |due| {
                    Action::requeue(wait(due).clamp(Duration::from_secs(1), LONGEST_WAIT))
                }))
            }
            Err(error) => {
                if !matches!(&error, Error::Api(error) if error.retry() == Retry::AtOnce) {
                    events.warning(error.reason(), &error.to_string()).await;
                }
                Err(error)
            }
        }
    }

    /// Drops a key that was still waiting to be written.
    fn forget(&self, service: &Slim<core::Service>) {
        self.unwritten.lock().remove(&service.uid().unwrap_or_default());
    }

    /// Returns when the next renewal is due.
    async fn keep_secret(&self, namespace: &str, name: &str) -> Result<Option<Timestamp>, Error> {
        let Some(service) = service_secrets::service(&self.client, namespace, name).await? else {
            return Ok(None);
        };
        let Some(secret_name) = service.secret_name()? else { return Ok(None) };
        let api = Api::<Secret>::namespaced(self.client.clone(), namespace);
        let found = api.get_opt(secret_name).await?;
        if let Some(found) = &found {
            service_secrets::check_free(&self.client, &found.metadata, name).await??;
        }

        let issuer = self.issuance.issuer();
        let request = service
            .certificate(namespace, &self.issuance.rules())
            .map(|wanted| wanted.checksum())
            .unwrap_or_default();
        let due = |held: &Credentials| held.due(&request, issuer.roots.own(), issuer.signer.not_after());
        let uid = service.metadata.uid.as_deref().unwrap_or_default();
        let unwritten = || self.unwritten.lock();
        let mut fresh = unwritten().get(uid).cloned();
        let (mut held, layout) =
            (fresh.clone().or_else(|| found.as_ref().and_then(Credentials::of)), service.layout());
        let mut failure = layout.as_ref().err().cloned().map(Error::from);
        if held.as_ref().is_none_or(|held| due(held).is_some_and(|due| due <= Timestamp::now())) {
            match self.issue(namespace, &service, &issuer, held.as_ref()).await {
                Ok(new) => (held, fresh) = (Some(new.clone()), Some(new)),
                Err(error) => failure = Some(error.into()),
            }
        }

        // Write even after a refusal, so that the Secret's roots stay current and its old certificate keeps
        // working through a rotation.
        if held.is_some() || found.is_some() {
            let mut secret = secret::claim(found.as_ref(), secret_name, name, uid);
            if let (Some(held), Ok(layout)) = (&held, &layout) {
                secret::fill(
                    &mut secret,
                    held,
                    layout,
                    Trust { own: issuer.roots.own(), published: issuer.roots.published() },
                )?;
            }
            let note =
                failure.as_ref().map(|error| (error.reason(), cut(&error.to_string(), 600).to_string()));
            secret::note_failure(&mut secret, note, Timestamp::now());
            if found.as_ref() != Some(&secret) {
                unwritten().extend(fresh.map(|fresh| (uid.into(), fresh)));
                self.writes.take(uid, Instant::now())?;
                match found {
                    None => api.create(&params(), &secret).await?,
                    Some(_) => api.replace(secret_name, &params(), &secret).await?,
                };
            }
            unwritten().remove(uid);
        }
        failure.map_or(Ok(held.as_ref().and_then(due)), Err)
    }

    async fn issue(
        &self,
        namespace: &str,
        service: &Service,
        issuer: &Issuer,
        held: Option<&Credentials>,
    ) -> Result<Credentials, issuance::Error> {
        let previous_serial = held.and_then(|held| held.chain.first()).map(Cert::serial);
        let (key, chain, request) =
            ServiceRequest::new(namespace, service, previous_serial).fulfill(&self.issuance).await?;
        Ok(Credentials { key, chain, request, signer: issuer.roots.fingerprint().into() })
    }

    async fn release(
        &self,
        namespace: &str,
        name: &str,
        service: &str,
        events: &Events,
    ) -> Result<(), Error> {
        let api = Api::<Secret>::namespaced(self.client.clone(), namespace);
        let found =
            api.get_opt(name).await?.filter(|it| secret::holder(&it.metadata) == Holder::Service(service));
        let Some(mut found) = found else { return Ok(()) };
        secret::release(&mut found);
        api.replace(name, &params(), &found).await?;
        events
            .normal(
                "SecretReleased",
                &format!("Secret `{name}` is no longer renewed; delete it once nothing uses it"),
            )
            .await;
        Ok(())
    }
}

fn params() -> PostParams {
    PostParams { field_manager: Some(FIELD_MANAGER.into()), ..PostParams::default() }
}
