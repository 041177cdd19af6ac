//! Writes on a pod what it was issued and what went wrong, where its owner can read it.

use std::time::Duration;

use jiff::Timestamp;
use serde_json::{Value, json};
use tracing::warn;

use super::{
    AuditRecord, ErrorKind, Issuance, IssuanceError,
    credential::{Authenticator, Credential, LivePod},
};
use crate::{
    cluster::{events::Events, pods},
    https::step::{AgentReport, FailureKind},
    pki::{self, Cert, PkiError, PodRef, Usage},
    telemetry::metrics,
    text::cut,
    wellknown::RECORDED_LABEL,
    workload::{
        annotations,
        pod::Pod,
        record::{CertificateRecord, Confirmed, Failure, Issued, MAX_SERIAL, NOT_SERVED},
    },
};

const RELOAD_FAILED: &str = "ReloadFailed";
const PORT_CLOSED: &str = "VerifyPortClosed";
const PORT_NOT_TLS: &str = "VerifyPortNotTLS";
/// The certificate is sent only after the record is written, so a slow write is given up.
const DEADLINE: Duration = Duration::from_millis(1500);
/// A pod that keeps failing in the same way is written this often.
const REPEAT_INTERVAL: Duration = Duration::from_mins(10);
/// A pod that fails in ever new ways is written no more often than this.
const MIN_INTERVAL: Duration = Duration::from_secs(2);

/// A pod, and what was on record when its request came.
pub struct RecordedPod {
    pub(super) reference: PodRef,
    pub(super) record: CertificateRecord,
    /// The serial number of the presented certificate, if its key is kept.
    pub(super) renewed_from: Option<String>,
    /// This comes from the pod's status, which the kubelet writes. The pod's owner can write the record.
    pub is_running: bool,
}

pub struct Recorder<'a> {
    pub issuance: &'a Issuance,
    pub events: &'a Events,
}

/// Either the pod's key has been copied, or its agent has lost an answer and will now use its ServiceAccount token.
#[derive(Debug, thiserror::Error)]
#[error(
    "the certificate with serial {serial} was presented from {address}, but only the pod's newest certificate is a credential"
)]
pub(super) struct Superseded {
    pub serial: String,
    pub address: String,
}

#[derive(Debug, thiserror::Error)]
enum BadReport {
    #[error("`certificate`: {0}")]
    Pem(#[from] PkiError),
    #[error("`certificate` is not under a published root: {0}")]
    Untrusted(#[from] webpki::Error),
    #[error("`certificate` was issued to another pod")]
    OtherPod,
    #[error("`confirmed` has a value that is not hexadecimal, or is too long")]
    NotHex,
    #[error("the pod's record could not be written; try again")]
    Unwritten,
}

/// An expired certificate passes, since the record has to say just that.
fn verify(pem: &str, pod: &PodRef, roots: &[Cert]) -> Result<Vec<Cert>, BadReport> {
    let (chain, leaf) = (Cert::all_from_pem(pem.as_bytes())?, Cert::from_pem(pem.as_bytes())?);
    if leaf.pod().is_some_and(|owner| owner != *pod) {
        return Err(BadReport::OtherPod);
    }
    pki::verify_chain(&chain, roots, Usage::Server, leaf.not_after.min(Timestamp::now()))?;
    Ok(chain)
}

impl RecordedPod {
    pub(super) fn new(reference: PodRef, pod: &Pod) -> Self {
        let is_running = pod.status.phase.as_deref() == Some("Running");
        Self { reference, record: CertificateRecord::of(&pod.metadata), renewed_from: None, is_running }
    }

    /// Tells the audit record what the pod has, and what it asks for.
    pub(super) fn note_in(&self, audit: &mut AuditRecord, pod: &Pod) {
        audit.previous_serial = self.record.serial().cloned();
        let [name, sans] = [annotations::NAME, annotations::SANS].map(|key| pod.annotation(key));
        audit.names = name.map(|name| format!("CN={name},{}", sans.unwrap_or(name)));
    }
}

impl Recorder<'_> {
    pub async fn outcome(&self, pod: &RecordedPod, outcome: Result<&[Cert], &IssuanceError>) {
        match outcome {
            Ok(chain) => drop(self.issued(pod, chain).await),
            Err(error) if matches!(error.kind, ErrorKind::Forbidden | ErrorKind::Malformed) => {
                self.failed(pod, "CertificateRefused", &error.to_string()).await;
            }
            Err(error) if error.cause_as::<Superseded>().is_some() => {
                metrics::superseded_certificate();
                let note = format!(
                    "{error}; the pod's key may have been copied, and the audit records show who got the newer certificate"
                );
                self.events.about_pod(&pod.reference).warning("SupersededCertificate", &note).await;
            }
            // The agent has another credential to try, or will try again, and reports it if that fails too.
            Err(_) => {}
        }
    }

    /// Takes the agent's word for what only it can know. It can only speak of its own pod.
    pub async fn report(
        &self,
        authenticator: &Authenticator,
        credential: Credential<'_>,
        report: &AgentReport,
    ) -> Result<(), IssuanceError> {
        let (issuer, _permit) = (self.issuance.issuer(), self.issuance.admit()?);
        let found = |LivePod { pod, reference, place, .. }, _: &mut AuditRecord| {
            std::future::ready(Ok((RecordedPod::new(reference, &pod), place)))
        };
        let (pod, _place) =
            authenticator.with_pod(credential, &issuer, &mut AuditRecord::default(), found).await?;
        match report {
            AgentReport::Certificate(pem) => {
                let chain = verify(pem, &pod.reference, issuer.roots.own())
                    .map_err(|cause| IssuanceError::new(ErrorKind::Malformed, cause))?;
                self.issued(&pod, &chain).await;
            }
            AgentReport::Failure { trouble, message } => {
                let reason = match trouble {
                    FailureKind::Renewal => "RenewalFailed",
                    FailureKind::Reload => RELOAD_FAILED,
                    FailureKind::NotServed => NOT_SERVED,
                    FailureKind::PortClosed => PORT_CLOSED,
                    FailureKind::PortNotTls => PORT_NOT_TLS,
                };
                // The agent sends each failure once, so it has to hear that this one was not taken.
                let is_too_soon =
                    |last: &Failure| last.reason != reason && Timestamp::now() - MIN_INTERVAL < last.time;
                if pod.record.current_failure().is_some_and(is_too_soon) {
                    return Err(IssuanceError::new(ErrorKind::Unavailable, BadReport::Unwritten));
                }
                self.failed(&pod, reason, message).await;
            }
            AgentReport::Confirmed { bundle, served } => {
                let (pod_uid, bundle, served) = (pod.reference.uid.clone(), bundle.clone(), served.clone());
                self.confirmed(&pod, &Confirmed { pod_uid, bundle, served }).await?;
            }
            AgentReport::Reloaded
                if pod.record.current_failure().is_some_and(|failure| failure.reason == RELOAD_FAILED) =>
            {
                self.write(&pod, json!({"annotations": {annotations::LAST_FAILURE: null}})).await;
            }
            AgentReport::Reloaded => {}
        }
        Ok(())
    }

    /// Returns whether that is settled: the pod has it on record, is gone, or refuses the write.
    pub async fn issued(&self, pod: &RecordedPod, chain: &[Cert]) -> bool {
        let Some((leaf, above)) = chain.split_first() else { return true };
        let issued =
            Issued::new(&pod.reference.uid, leaf, above, &self.issuance.issuer().roots.fingerprint_of(chain));
        let issued = json!(Issued { renewed_from: pod.renewed_from.clone(), ..issued }).to_string();
        self.write(
            pod,
            json!({"labels": {RECORDED_LABEL: "true"}, "annotations": {annotations::CERTIFICATE: issued}}),
        )
        .await
    }

    pub async fn failed(&self, pod: &RecordedPod, reason: &str, message: &str) {
        let (message, now) = (cut(message, 600).to_string(), Timestamp::now());
        let is_recent = |last: &Failure| {
            now - if last.message == message { REPEAT_INTERVAL } else { MIN_INTERVAL } < last.time
        };
        if pod.record.current_failure().is_some_and(is_recent) {
            return;
        }
        let failure = Failure {
            pod_uid: pod.reference.uid.clone(),
            time: now.round(jiff::Unit::Second).unwrap_or(now),
            reason: reason.into(),
            message,
            serial: pod.record.serial().cloned(),
        };
        let events = self.events.about_pod(&pod.reference);
        tokio::join!(
            self.write(pod, json!({"annotations": {annotations::LAST_FAILURE: json!(failure).to_string()}})),
            events.warning(reason, &failure.message),
        );
    }

    async fn confirmed(&self, pod: &RecordedPod, confirmed: &Confirmed) -> Result<(), IssuanceError> {
        let is_hex = |text: &String| text.len() <= MAX_SERIAL && text.bytes().all(|c| c.is_ascii_hexdigit());
        if !confirmed.bundle.iter().chain(&confirmed.served).all(is_hex) {
            return Err(IssuanceError::new(ErrorKind::Malformed, BadReport::NotHex));
        }
        let mut changes = json!({annotations::CONFIRMED: json!(confirmed).to_string()});
        let is_disproved = |failure: &Failure| {
            failure.serial == confirmed.served
                && [NOT_SERVED, PORT_CLOSED, PORT_NOT_TLS].contains(&&*failure.reason)
        };
        if pod.record.current_failure().is_some_and(is_disproved) {
            changes[annotations::LAST_FAILURE] = Value::Null;
        }
        let is_settled = self.write(pod, json!({"annotations": changes})).await;
        is_settled
            .then_some(())
            .ok_or_else(|| IssuanceError::new(ErrorKind::Unavailable, BadReport::Unwritten))
    }

    async fn write(&self, RecordedPod { reference, .. }: &RecordedPod, metadata: Value) -> bool {
        match tokio::time::timeout(DEADLINE, pods::patch_metadata(&self.issuance.client, reference, metadata))
            .await
        {
            Ok(Err(error)) if !error.is_not_found() => {
                warn!(pod = %reference, "can't write the pod's record: {error}");
                error.is_rejection()
            }
            Err(_) => {
                warn!(pod = %reference, "the pod's record may not be written: the API server is slow");
                false
            }
            Ok(_) => true,
        }
    }
}
