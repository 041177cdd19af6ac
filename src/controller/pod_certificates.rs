//! Answers the kubelet's PodCertificateRequests.
//!
//! ```text
//! pending ─ issue ─▶ Issued
//!    ▲        ├────▶ Denied     only what can never be right
//!    └────────┘                 anything else, with an Event on the pod
//! ```
//!
//! The kubelet looks for an answer after half a second, and a new leader can take much longer than that.
//! So every replica watches, and steps in when nobody else is answering. Only the first answer is written.

use std::{
    convert::Infallible,
    future::ready,
    rc::Rc,
    time::{Duration, Instant},
};

use futures::{StreamExt, stream};
use jiff::Timestamp;
use kube::{Api, Client, ResourceExt, api::ApiResource};
use kube_runtime::watcher::Event;
use parking_lot::Mutex;
use tokio::sync::watch::Receiver;
use tokio_stream::wrappers::WatchStream;
use tracing::{info, warn};

use super::queue::{self, Requeue};
use crate::{
    cluster::{
        ClusterError,
        api::{
            backoff::Backoff,
            fields,
            index::{Index, Key},
            watch,
        },
        events::Events,
        pod_certificate_requests::{self, PodCertificateRequest, RequestStatus},
    },
    issuance::{
        ErrorKind, Issuance, IssuanceError, Requester,
        kubelet::{KubeletRequest, PermanentRefusal},
        pod_record::Recorder,
    },
    pki::Cert,
    policy::pod_certificate::must_give_up,
    telemetry::metrics,
    text::message,
    wellknown::SIGNER,
};

const CONCURRENCY: usize = 16;
const RECORD_ATTEMPTS: usize = 6;
/// How long a replica that is not the leader waits for another to answer a request.
const HEAD_START: Duration = Duration::from_millis(150);

pub struct KubeletSigner {
    pub client: Client,
    pub issuance: Issuance,
    pub events: Events,
    pub is_leader: Receiver<bool>,
    pub standby: Standby,
}

/// Tells from the watch whether another replica is answering.
pub struct Standby {
    /// The message of this replica's answers.
    signature: String,
    last_answer_by_another: Mutex<Instant>,
}

#[derive(Debug, thiserror::Error)]
enum Unanswered {
    #[error(transparent)]
    Issuance(#[from] IssuanceError),
    #[error("the API server did not accept the answer: {0}")]
    Write(#[from] ClusterError),
}

impl Unanswered {
    fn is_outage(&self) -> bool {
        match self {
            Self::Issuance(error) => matches!(error.kind, ErrorKind::Busy | ErrorKind::Unavailable),
            Self::Write(error) => !error.is_rejection(),
        }
    }
}

pub async fn run(reconciler: &KubeletSigner, kind: &ApiResource) -> Infallible {
    let api = Api::all_with(fields::POD_CERTIFICATE_REQUEST.client(&reconciler.client), kind);
    let events = watch::objects(api, watch::all().fields(&format!("spec.signerName={SIGNER}")));
    let events = events.filter_map(|event| ready(reconciler.standby.only_pending(event, Instant::now())));
    let pending = Index::default();
    let edits = pending.follow(events, |request| Some(Rc::new(request))).map(|change| change.key);
    let elections = WatchStream::from_changes(reconciler.is_leader.clone()).filter(|leads| ready(*leads));

    let reconcile = async |key: &Key| {
        let Some(request) = pending.get(key) else { return Requeue::OnChange };
        let left = reconciler.standby.head_start_left(request.spec.received_at, Instant::now());
        if !left.is_zero() && !*reconciler.is_leader.borrow() {
            return Requeue::After(left);
        }
        match reconciler.answer(&request, kind).await {
            // Only the leader retries. A new leader looks at every pending request anyway.
            Err(_) if *reconciler.is_leader.borrow() => Requeue::Retry,
            _ => Requeue::OnChange,
        }
    };
    let changes = stream::select(edits, elections.flat_map(|_| stream::iter(pending.keys())));
    queue::run(changes, CONCURRENCY, reconcile).await
}

impl Standby {
    pub fn new(instance: &str, now: Instant) -> Self {
        Self { signature: format!("signed by {instance}"), last_answer_by_another: now.into() }
    }

    /// Turns an answered request into a deletion, so that the cache holds only pending ones.
    fn only_pending(
        &self,
        event: Event<PodCertificateRequest>,
        now: Instant,
    ) -> Option<Event<PodCertificateRequest>> {
        let (Event::Apply(request) | Event::InitApply(request)) = &event else { return Some(event) };
        let Some(verdict) = request.status.as_ref().and_then(RequestStatus::verdict) else {
            return Some(event);
        };
        let is_anothers = verdict.type_ == "Issued" && verdict.message != self.signature;
        let Event::Apply(request) = event else { return None };
        if is_anothers {
            *self.last_answer_by_another.lock() = now;
        }
        Some(Event::Delete(request))
    }

    /// The wait starts over with each answer by another replica, so that few requests are signed twice while
    /// that one works through a backlog.
    fn head_start_left(&self, received_at: Instant, now: Instant) -> Duration {
        let last_answer = *self.last_answer_by_another.lock();
        HEAD_START.saturating_sub(now.duration_since(last_answer.max(received_at)))
    }
}

impl KubeletSigner {
    async fn answer(&self, object: &PodCertificateRequest, kind: &ApiResource) -> Result<(), Unanswered> {
        let namespace = &object.namespace().unwrap_or_default();
        let mut request = KubeletRequest { namespace, spec: &object.spec, found: None };
        let obstacle = match self.issuance.issue(&mut request).await {
            Ok((chain, ())) => match self.deliver(object, kind, &request, &chain).await {
                Ok(()) => return Ok(()),
                Err(error) => Unanswered::Write(error),
            },
            Err(error) => Unanswered::Issuance(error),
        };

        let pod = request.found.as_ref();
        // A replica with another config may have signed meanwhile, and a failure would be taken for one of that certificate.
        if pod.is_some()
            && !pod_certificate_requests::is_pending(&self.client, kind, object).await.unwrap_or(true)
        {
            info!(
                namespace,
                pod = object.spec.pod_name,
                "another replica has answered, so this does not count: {obstacle}"
            );
            return Ok(());
        }
        let age =
            Timestamp::now().duration_since(object.creation_timestamp().map_or(Timestamp::MAX, |at| at.0));
        let denial = match &obstacle {
            Unanswered::Issuance(error) if let Some(permanent) = error.cause_as::<PermanentRefusal>() => {
                Some((permanent.reason(), message(permanent)))
            }
            _ if must_give_up(
                &kind.version,
                age,
                pod.is_none_or(|pod| pod.is_running),
                obstacle.is_outage(),
            ) =>
            {
                Some((
                    "TimedOut",
                    message(&format!(
                        "the request can wait no longer, so put this right and create the pod again: {obstacle}"
                    )),
                ))
            }
            _ => None,
        };
        if let Some(pod) = pod {
            let (reason, why) = denial.as_ref().map_or_else(
                || {
                    (
                        "CertificatePending",
                        format!("the request stays pending, and is tried again: {obstacle}"),
                    )
                },
                |(_, why)| ("CertificateDenied", why.clone()),
            );
            self.recorder().failed(pod, reason, &why).await;
        }
        let (reason, why) = denial.ok_or(obstacle)?;
        pod_certificate_requests::answer(&self.client, kind, object, &RequestStatus::denied(reason, &why))
            .await?;
        Ok(())
    }

    async fn deliver(
        &self,
        object: &PodCertificateRequest,
        kind: &ApiResource,
        request: &KubeletRequest<'_>,
        chain: &[Cert],
    ) -> Result<(), ClusterError> {
        let status = RequestStatus::issued(chain, &self.standby.signature);
        let (pod, serial) =
            (format!("{}/{}", request.namespace, request.spec.pod_name), chain.first().map(Cert::serial));
        match pod_certificate_requests::answer(&self.client, kind, object, &status).await {
            Ok(true) => {}
            Ok(false) => {
                info!(
                    audit = true,
                    pod, serial, "discarded a certificate, as its request was already answered or deleted"
                );
                return Ok(());
            }
            Err(error) => {
                warn!(audit = true, pod, serial, "a certificate may not have been delivered: {error}");
                metrics::issuance(request.credential(), "error");
                return Err(error);
            }
        }
        // Retry here, since this pod has no agent to report a missing record.
        let mut backoff = Backoff::default();
        for pod in std::iter::repeat_n(request.found.as_ref(), RECORD_ATTEMPTS).flatten() {
            if self.recorder().issued(pod, chain).await {
                break;
            }
            backoff.wait().await;
        }
        Ok(())
    }

    fn recorder(&self) -> Recorder<'_> {
        Recorder { issuance: &self.issuance, events: &self.events }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn steps_in_well_before_the_kubelets_first_retry_unless_another_replica_is_answering() {
        let start = Instant::now();
        let (standby, at) = (Standby::new("us", start), |millis| start + Duration::from_millis(millis));
        let see_answer = |by: &str, millis| {
            let spec = json!({"podName": "", "podUID": "", "serviceAccountName": "", "nodeName": ""});
            let request = json!({"metadata": {}, "spec": spec, "status": RequestStatus::issued(&[], &format!("signed by {by}"))});
            let event =
                standby.only_pending(Event::Apply(serde_json::from_value(request).unwrap()), at(millis));
            assert!(matches!(event, Some(Event::Delete(_))));
        };
        let steps_in = |millis| standby.head_start_left(at(1000), at(millis)).is_zero();
        assert!(!steps_in(1100) && steps_in(1200));
        see_answer("us", 1190);
        assert!(steps_in(1200));
        see_answer("another", 1190);
        assert!(!steps_in(1300) && steps_in(1400));
    }
}
