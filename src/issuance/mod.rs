//! The one path to a certificate.
//!
//! ```text
//! an agent ──┐
//! a kubelet ─┼─ Requester::authorize ─ verdict ─ spec ─ signer ─▶ chain
//! a CSR ─────┤                            └────────┴───────┴────▶ one audit record, one metric
//! a Secret ──┘
//! ```
//!
//! A new kind of requester is one file beside `pod.rs` and `csr.rs` that implements [`Requester`].

mod audit;
pub mod credential;
pub mod csr;
mod error;
pub mod kubelet;
pub mod pod;
pub mod pod_record;
pub mod secret;
mod throttle;

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

pub use audit::AuditRecord;
pub use error::{ErrorKind, IssuanceError};
use jiff::Timestamp;
use kube::Client;
use parking_lot::Mutex;
use tokio::sync::{Mutex as AsyncMutex, Semaphore, SemaphorePermit, watch};
use tracing::info;

use self::throttle::{RateLimit, RetrySchedule};
use crate::{
    ca::Stored,
    cluster::{ClusterError, Retry, Retryable, namespaces::EnabledNamespaces},
    issuer::{
        Issuer, LiveIssuer, SubjectKey,
        store::{CaStore, StoreError},
    },
    pki::{Cert, CertificateSpec},
    policy::{ClosedNamespace, Rules},
    wellknown::Installation,
};

/// Requests that are worked on at once. More would only queue at the API server, and time out there.
const MAX_IN_FLIGHT: usize = 64;
/// This is less than the agent waits, so that it hears the cause.
const DEADLINE: Duration = Duration::from_secs(8);
/// A flood of bad credentials must not push the real records out of the log.
const NOISY_RECORDS_PER_SECOND: u16 = 10;

/// The current rules, which change with the reserved addresses and with the signer.
pub type LiveRules = watch::Receiver<Arc<Rules>>;

/// Someone who asks for a certificate, with their request.
pub trait Requester {
    /// What the checks have found or made, and the caller needs to deliver the certificate.
    type Output: Send;

    /// The kind of credential, as metrics and audit records name it.
    fn credential(&self) -> &'static str;

    /// Gathers the facts and gives the verdict. It notes in `record` who is asking as soon as that is known.
    fn authorize(
        &mut self,
        issuance: &Issuance,
        issuer: &Issuer,
        record: &mut AuditRecord,
    ) -> impl Future<Output = Result<Approved<Self::Output>, IssuanceError>> + Send;
}

/// What a requester may have.
pub struct Approved<T = ()> {
    pub key: SubjectKey,
    pub spec: CertificateSpec,
    pub output: T,
}

pub struct Issuance {
    client: Client,
    issuer: LiveIssuer,
    rules: LiveRules,
    own_namespace: String,
    enabled: EnabledNamespaces,
    store: AsyncMutex<CaStore>,
    in_flight: Semaphore,
    retries: Mutex<RetrySchedule>,
    anonymous_records: Mutex<RateLimit>,
    repeated_records: Mutex<RateLimit>,
}

#[derive(Debug, thiserror::Error)]
enum Overload {
    #[error("{MAX_IN_FLIGHT} enrollments are under way; try again")]
    TooMany,
    #[error("the checks took too long")]
    TooSlow,
}

impl Issuance {
    pub fn new(
        client: Client,
        issuer: LiveIssuer,
        rules: LiveRules,
        enabled: EnabledNamespaces,
        installation: &Installation,
    ) -> Self {
        let limit = || Mutex::new(RateLimit::new(NOISY_RECORDS_PER_SECOND, Instant::now()));
        Self {
            store: CaStore::workload(&client, installation).into(),
            client,
            issuer,
            rules,
            enabled,
            own_namespace: installation.namespace.clone(),
            in_flight: Semaphore::new(MAX_IN_FLIGHT),
            retries: Mutex::new(RetrySchedule::new(Instant::now())),
            anonymous_records: limit(),
            repeated_records: limit(),
        }
    }

    pub fn issuer(&self) -> Arc<Issuer> {
        self.issuer.borrow().clone()
    }

    /// Returns the leaf, then its chain.
    pub async fn issue<R: Requester>(
        &self,
        requester: &mut R,
    ) -> Result<(Vec<Cert>, R::Output), IssuanceError> {
        let mut record = AuditRecord { credential: requester.credential(), ..AuditRecord::default() };
        let issuer = self.issuer();
        let work = async {
            let _permit = self.admit()?;
            let Approved { key, spec, output } = requester.authorize(self, &issuer, &mut record).await?;
            record.names = Some(spec.names());
            self.account_for(&spec, &issuer)
                .await
                .map_err(|error| IssuanceError::new(ErrorKind::Unavailable, error))?;
            Ok((issuer.sign(&key, &spec).await?, output))
        };
        let result = tokio::time::timeout(DEADLINE, work).await;
        let result =
            result.unwrap_or_else(|_| Err(IssuanceError::new(ErrorKind::Unavailable, Overload::TooSlow)));
        let limit = match &result {
            Err(_) if record.is_anonymous() => Some(&self.anonymous_records),
            Err(_) if record.is_repeat => Some(&self.repeated_records),
            _ => None,
        };
        let muted = limit.is_some_and(|limit| !limit.lock().try_take(1, Instant::now()));
        record.finish(result.as_ref().map(|(chain, _)| &chain[..]), muted);
        result.map_err(|error| error.in_flood(muted))
    }

    /// Authorizes without signing, for a CSR that another signer issues or that has its certificate already.
    pub async fn check<R: Requester>(&self, requester: &mut R) -> Result<Approved<R::Output>, IssuanceError> {
        let mut record = AuditRecord { credential: requester.credential(), ..AuditRecord::default() };
        let verdict = requester.authorize(self, &self.issuer(), &mut record).await;
        verdict.inspect_err(|error| record.finish(Err(error), false))
    }

    async fn check_open(&self, namespace: &str) -> Result<Result<(), ClosedNamespace>, ClusterError> {
        self.enabled.check_open(&self.client, namespace, &self.own_namespace).await
    }

    /// A rotation waits for what the CA's Secret says was issued, so a longer certificate has to be noted there first.
    async fn account_for(&self, spec: &CertificateSpec, issuer: &Issuer) -> Result<(), StoreError> {
        let now = Timestamp::now();
        let end = (now + spec.lifetime).min(issuer.not_after().unwrap_or(Timestamp::MAX));
        if issuer.stored.covers(end, now) {
            return Ok(());
        }
        // Requests that come together would only conflict with each other.
        let store = self.store.lock().await;
        loop {
            let cover = |stored: &mut Stored| {
                stored.cover(&issuer.stored.ca, end, now);
                Ok(())
            };
            match store.update(cover).await {
                Err(error) if error.retry() == Retry::AtOnce => {}
                Ok(Some(_)) => {
                    info!(names = %spec.subject, "a root rotation now has to wait until {end:.0}");
                    return Ok(());
                }
                // Nothing rotates while the Secret is damaged, and certificates must keep coming.
                Ok(None) | Err(StoreError::Damaged { .. }) => return Ok(()),
                Err(error) => return Err(error),
            }
        }
    }

    /// A request that is refused without an API call releases its permit at once, so a flood of them blocks nobody.
    fn admit(&self) -> Result<SemaphorePermit<'_>, IssuanceError> {
        self.in_flight.try_acquire().map_err(|_| {
            IssuanceError::new(ErrorKind::Busy, Overload::TooMany)
                .retry_after(self.retries.lock().next_wait(Instant::now()))
        })
    }

    pub fn rules(&self) -> Arc<Rules> {
        self.rules.borrow().clone()
    }
}
