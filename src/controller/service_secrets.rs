//! Keeps a `kubernetes.io/tls` Secret for each Service that asks for one. It remembers only names, and
//! reads the Service and its Secret when either has changed or a renewal is due.

use std::{
    cell::RefCell,
    collections::HashMap,
    convert::Infallible,
    rc::Rc,
    time::{Duration, Instant},
};

use futures::{StreamExt, stream};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::{self as core, Secret};
use kube::{Api, Client, ResourceExt, core::PartialObjectMeta};
use kube_runtime::watcher::Event;
use tokio_stream::wrappers::WatchStream;

use super::{
    queue::{self, Next},
    write_limit::{TooManyWrites, WriteLimit},
};
use crate::{
    cluster::{
        self,
        api::{
            fields,
            index::{Index, Key},
            patch, watch,
        },
        events::Events,
        namespaces,
        service_secrets::{self, NameTaken},
    },
    files,
    issuance::{self, ErrorKind, Issuance, LiveRules, service::ServiceRequest},
    issuer::{Issuer, LiveIssuer},
    pki::Cert,
    policy::{Denial, annotation},
    text::cut,
    wellknown::is_dns_label,
    workload::{
        annotations,
        secret::{self, Contents, Owner, Service, TrustedRoots},
    },
};

const CONCURRENCY: usize = 8;
/// A watch reports every change that could lift one of our own refusals. This timer is for refusals by step-ca.
const RETRY_REFUSED: Duration = Duration::from_mins(10);
/// Past this many in one namespace, a write that failed costs a new certificate.
const MAX_UNWRITTEN: usize = 32;

pub struct Reconciler {
    client: Client,
    issuance: Issuance,
    events: Events,
    writes: WriteLimit,
    /// The UID of each Service that asks for a Secret.
    asking: Index<Rc<str>>,
    /// The name of the Service that each of our Secrets belongs to.
    owners: Index<Rc<str>>,
    /// Certificates that are issued but not yet written, by Service. A retry of the write reuses them.
    unwritten: RefCell<HashMap<Key, Contents>>,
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
    #[error(
        "the Secret is immutable, so it can get neither a new certificate nor a new root; delete it, and it is made again"
    )]
    Immutable,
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
            Self::Annotation(_) | Self::Immutable => true,
            Self::Issuance(error) => error.kind == ErrorKind::Forbidden,
            Self::NameTaken(_) | Self::TooManyWrites(_) | Self::Files(_) | Self::Api(_) => false,
        }
    }

    fn is_conflict(&self) -> bool {
        matches!(self, Self::Api(error) if error.is_conflict())
    }

    fn note(&self) -> (&'static str, String) {
        (self.reason(), cut(&self.to_string(), 600).to_string())
    }

    fn reason(&self) -> &'static str {
        if self.is_refusal() || matches!(self, Self::NameTaken(_)) {
            "CertificateRefused"
        } else {
            "RenewalFailed"
        }
    }
}

impl Reconciler {
    pub fn new(client: Client, issuance: Issuance, events: Events) -> Self {
        let (writes, asking, owners, unwritten) = Default::default();
        Self { client, issuance, events, writes, asking, owners, unwritten }
    }

    pub async fn run(self, issuer: LiveIssuer, rules: LiveRules) -> Infallible {
        let services = fields::SERVICE_SUMMARY.all::<PartialObjectMeta<core::Service>>(&self.client);
        let services = self.asking.follow(watch::objects(services, watch::all()), |service| {
            annotation(&service.metadata, annotations::SECRET)?;
            service.metadata.uid.filter(|_| service.metadata.deletion_timestamp.is_none()).map(Rc::from)
        });

        let secrets = fields::SECRET_OWNER.all::<PartialObjectMeta<Secret>>(&self.client);
        let secrets = watch::objects(secrets, watch::all().labels(&service_secrets::selector()));
        let secrets = self.owners.follow(secrets, |secret| match secret::owner(&secret.metadata) {
            Owner::Service(name) if is_dns_label(name) && !secret::is_copy(&secret.metadata) => {
                Some(name.into())
            }
            _ => None,
        });
        let owners = secrets.flat_map(|change| {
            stream::iter(change.entries.into_iter().flatten())
                .map(move |name| Key::new(&change.key.namespace, &name))
        });

        let in_enabled = namespaces::watch_enabled(&self.client).map(|event| match event {
            Event::Apply(it) | Event::InitApply(it) => self.asking.keys_in(&it.name_any(), |_| true),
            _ => Vec::new(),
        });
        let settings = stream::select(
            WatchStream::from_changes(issuer).map(drop),
            WatchStream::from_changes(rules).map(drop),
        );
        let many = stream::select(in_enabled, settings.map(|()| self.asking.keys())).flat_map(stream::iter);

        let changes = stream::select(stream::select(services.map(|change| change.key), owners), many);
        queue::run(Box::pin(changes), CONCURRENCY, async |key| Box::pin(self.reconcile(key)).await).await
    }

    async fn reconcile(&self, key: &Key) -> Next {
        let (uid, secrets) =
            (self.asking.get(key), self.owners.keys_in(&key.namespace, |name| **name == *key.name));
        if uid.is_none() {
            self.unwritten.borrow_mut().remove(key);
            if secrets.is_empty() {
                return Next::OnChange;
            }
        }
        let about = |uid: Option<&str>| {
            self.events.about_core("Service", &key.namespace, &key.name, uid.unwrap_or_default())
        };
        let mut events = about(uid.as_deref());
        let work = async {
            let Some(service) = service_secrets::service(&self.client, &key.namespace, &key.name).await?
            else {
                return Ok(None);
            };
            events = about(service.metadata.uid.as_deref());
            let wanted = service.metadata.annotation(annotations::SECRET);
            // One at a time, so that other namespaces get their turn. The watch brings the Service back for the next.
            if let Some(left) = secrets.iter().find(|secret| Some(&*secret.name) != wanted) {
                self.release(left, &key.name, &events).await?;
            }
            if uid.is_some() { self.keep_secret(key, &service).await } else { Ok(None) }
        };
        match work.await {
            Ok(due) => {
                due.map_or(Next::OnChange, |due| Next::at(due.max(Timestamp::now() + Duration::from_secs(1))))
            }
            Err(error) => {
                if !error.is_conflict() {
                    events.warning(error.reason(), &error.to_string()).await;
                }
                if error.is_refusal() { Next::After(RETRY_REFUSED) } else { Next::Retry }
            }
        }
    }

    /// Returns when the next renewal is due.
    async fn keep_secret(&self, key: &Key, service: &Service) -> Result<Option<Timestamp>, Error> {
        let (namespace, name) = (&*key.namespace, &*key.name);
        let Some(secret_name) = service.secret_name()? else { return Ok(None) };
        let api = fields::SERVICE_SECRET.within::<Secret>(&self.client, namespace);
        let found = api.get_opt(secret_name).await?;
        if let Some(found) = &found {
            service_secrets::check_free(&self.client, &found.metadata, name).await??;
        }

        if let Some(found) = found.as_ref().filter(|found| found.immutable == Some(true)) {
            return Err(self.note(&api, found, Error::Immutable).await);
        }

        let issuer = self.issuance.issuer();
        let request = service
            .certificate(namespace, &self.issuance.rules())
            .map(|wanted| wanted.checksum())
            .unwrap_or_default();
        let due = |held: &Contents| match held.chain.first() {
            Some(leaf) if issuer.stored.must_reissue(leaf) => Some(Timestamp::MIN),
            _ => held.due(&request, issuer.roots.own(), issuer.not_after()),
        };
        let uid = service.metadata.uid.as_deref().unwrap_or_default();
        let unwritten = || self.unwritten.borrow_mut();
        let mut fresh = unwritten().get(key).cloned();
        let (mut held, layout) =
            (fresh.clone().or_else(|| found.as_ref().and_then(Contents::of)), service.layout());
        let mut failure = layout.as_ref().err().cloned().map(Error::from);
        if held.as_ref().is_none_or(|held| due(held).is_some_and(|due| due <= Timestamp::now())) {
            match self.issue(namespace, service, &issuer, held.as_ref()).await {
                Ok(new) => (held, fresh) = (Some(new.clone()), Some(new)),
                Err(error) => failure = Some(error.into()),
            }
        }

        // Write even after a refusal, so that the Secret's roots stay current and its old certificate keeps
        // working through a rotation.
        if held.is_some() || found.is_some() {
            let mut secret = secret::claim(found.as_ref(), namespace, secret_name, name, uid);
            if let (Some(held), Ok(layout)) = (&held, &layout) {
                secret::fill(
                    &mut secret,
                    held,
                    layout,
                    TrustedRoots { own: issuer.roots.own(), published: issuer.roots.published() },
                    Timestamp::now(),
                )?;
            }
            secret::note_failure(&mut secret, failure.as_ref().map(Error::note), Timestamp::now());
            if found.as_ref() != Some(&secret) {
                let kept = unwritten().keys().filter(|it| it.namespace == key.namespace).count();
                if let Some(fresh) = fresh.filter(|_| kept < MAX_UNWRITTEN) {
                    unwritten().insert(key.clone(), fresh);
                }
                self.write(&api, uid, found.as_ref(), &secret).await?;
            }
            unwritten().remove(key);
        }
        failure.map_or(Ok(held.as_ref().and_then(due)), Err)
    }

    async fn write(
        &self,
        api: &Api<Secret>,
        uid: &str,
        found: Option<&Secret>,
        secret: &Secret,
    ) -> Result<(), Error> {
        let attempt = async {
            self.writes.take(uid, Instant::now())?;
            Ok::<_, Error>(patch::write(api, found, secret).await?)
        };
        match (attempt.await, found) {
            (Err(error), Some(found)) if !error.is_conflict() => Err(self.note(api, found, error).await),
            (written, _) => written.map(drop),
        }
    }

    /// Puts the failure on record where the contents can't be written, so that the Secret does not count as valid.
    async fn note(&self, api: &Api<Secret>, found: &Secret, error: Error) -> Error {
        let mut noted = found.clone();
        secret::note_failure(&mut noted, Some(error.note()), Timestamp::now());
        if noted != *found && self.writes.take(&Key::of(&found.metadata).to_string(), Instant::now()).is_ok()
        {
            // If this fails too, the Event remains.
            patch::write(api, Some(found), &noted).await.ok();
        }
        error
    }

    async fn issue(
        &self,
        namespace: &str,
        service: &Service,
        issuer: &Issuer,
        held: Option<&Contents>,
    ) -> Result<Contents, issuance::Error> {
        let previous_serial = held.and_then(|held| held.chain.first()).map(Cert::serial);
        let (chain, (key, request)) =
            self.issuance.issue(&mut ServiceRequest { namespace, service, previous_serial }).await?;
        Ok(Contents { key, chain, request, signer: issuer.roots.fingerprint().into() })
    }

    async fn release(&self, left: &Key, service: &str, events: &Events) -> Result<(), Error> {
        let (api, name) = (fields::SECRET_OWNER.within::<Secret>(&self.client, &left.namespace), &left.name);
        let found =
            api.get_opt(name).await?.filter(|it| secret::owner(&it.metadata) == Owner::Service(service));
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
