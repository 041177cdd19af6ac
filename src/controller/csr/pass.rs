//! One pass over one CSR: the verdict, the certificate, and the conditions that record them.

use std::time::{Duration, Instant};

use jiff::Timestamp;
use k8s_openapi::{
    ByteString,
    api::{
        certificates::v1::{CertificateSigningRequest, CertificateSigningRequestCondition},
        core::v1::ObjectReference,
    },
    apimachinery::pkg::apis::meta::v1::Time,
};
use kube::{Api, Resource, ResourceExt, api::Patch};
use serde_json::json;

use super::CsrReconciler;
use crate::{
    cluster::{
        ClusterError,
        api::{fields, patch},
        events::Events,
    },
    issuance::{
        ErrorKind, IssuanceError,
        csr::{ApprovedCsr, Checked, OwnedCsr, author_may_write},
    },
    pki::{Cert, Subject},
    policy::csr::{Destination, Violation, is_plain},
    telemetry::metrics,
    text::{message, summarize},
    wellknown::SIGNER,
};

/// The least wait for something that we don't watch, such as a key Secret or a right.
pub(super) const RECHECK_INTERVAL: Duration = Duration::from_secs(30);

pub struct CsrPass<'a> {
    pub(super) reconciler: &'a CsrReconciler,
    /// This is the CSR as of our last write.
    pub(super) csr: CertificateSigningRequest,
    pub(super) events: Events,
}

/// Why a step was not taken.
#[derive(Debug, thiserror::Error)]
pub enum StepError {
    #[error(transparent)]
    Issuance(#[from] IssuanceError),
    #[error(transparent)]
    Violation(#[from] Violation),
    #[error(transparent)]
    Api(#[from] ClusterError),
}

impl From<kube::Error> for StepError {
    fn from(error: kube::Error) -> Self {
        Self::Api(error.into())
    }
}

impl StepError {
    /// Whether the policy has refused the CSR. Any other error is temporary, and never becomes a denial.
    fn is_verdict(&self) -> bool {
        match self {
            Self::Issuance(error) => error.kind == ErrorKind::Forbidden,
            Self::Violation(_) => true,
            Self::Api(_) => false,
        }
    }
}

impl<'a> CsrPass<'a> {
    pub fn new(reconciler: &'a CsrReconciler, csr: CertificateSigningRequest) -> Self {
        Self { events: reconciler.events.about(csr.object_ref(&())), reconciler, csr }
    }

    /// Returns when to look again, if anything but a change to the CSR could matter.
    pub async fn run(mut self) -> Result<Option<Duration>, StepError> {
        let signer = self.csr.spec.signer_name.clone();
        if self.condition("Denied").or(self.condition("Failed")).is_some() {
            return Ok(None);
        }
        if signer != SIGNER && !self.reconciler.other_signers.contains(&signer) {
            self.warn("LeftAlone", &format!("the signer {signer} is not {SIGNER}, and not in `csr.signers`"))
                .await;
            return Ok(None);
        }
        match self.advance().await {
            Err(StepError::Api(error)) if error.is_conflict() => Err(error.into()),
            Err(error) if !error.is_verdict() => {
                self.warn("Delayed", &error.to_string()).await;
                Err(error)
            }
            // Never deny another signer's CSR, since another approver may accept it. Waiting for as long as
            // its age doubles the delay each time.
            Err(reasons) if signer != SIGNER => {
                self.warn("LeftAlone", &reasons.to_string()).await;
                Ok(Some(age(self.csr.metadata.creation_timestamp.as_ref()).max(RECHECK_INTERVAL)))
            }
            Err(reasons) => {
                let (verdict, decision) = if self.condition("Approved").is_some() {
                    ("Failed", "failed")
                } else {
                    ("Denied", "denied")
                };
                self.set_condition(verdict, "PolicyViolation", &message(&reasons)).await?;
                metrics::csr_decision(decision);
                self.warn(verdict, &message(&reasons)).await;
                Ok(None)
            }
            done => done,
        }
    }

    async fn advance(&mut self) -> Result<Option<Duration>, StepError> {
        let (issuance, as_found) = (&self.reconciler.issuance, self.csr.clone());
        let (mut request, is_approved) = (OwnedCsr(&as_found), self.condition("Approved").is_some());
        if is_plain(&as_found) {
            if is_approved && self.certificate().is_none() {
                let (chain, checked) = issuance.issue(&mut ApprovedCsr(&as_found)).await?;
                self.store(&chain, &checked).await?;
            }
            return Ok(None);
        }
        if self.certificate().is_some() {
            return self.deliver_issued(request).await;
        }
        if as_found.spec.signer_name != SIGNER {
            if !is_approved {
                self.approve(&issuance.check(&mut request).await?.spec.subject).await?;
            }
            return Ok(None);
        }

        let (chain, checked) = issuance.issue(&mut request).await?;
        if !is_approved {
            self.approve(&chain.first().map(Cert::subject).unwrap_or_default()).await?;
        }
        self.store(&chain, &checked).await?;
        self.deliver(checked.target).await
    }

    async fn store(&mut self, chain: &[Cert], checked: &Checked) -> Result<(), ClusterError> {
        self.csr.status.get_or_insert_default().certificate = Some(ByteString(Cert::bundle(chain).into()));
        self.write("status").await?;
        metrics::csr_decision("signed");
        let Some(leaf) = chain.first() else { return Ok(()) };
        self.events
            .normal("Signed", &format!("issued serial {} for {}", leaf.serial(), leaf.subject()))
            .await;
        if !checked.dropped.is_empty() {
            let note =
                format!("the certificate lacks a part of the subject: {}", summarize(&checked.dropped, "; "));
            self.warn("SubjectDropped", &note).await;
        }
        for (reason, note) in checked.spec.shortfalls(leaf) {
            self.warn(reason, &note).await;
        }
        Ok(())
    }

    /// A CSR's own Events are in `default`, which its author may have no right to read.
    pub(super) fn in_target_namespace(&self) -> Option<Events> {
        let destination = Destination::of(&self.csr.metadata).ok().filter(|_| !is_plain(&self.csr))?;
        Some(
            self.events.about(ObjectReference {
                namespace: Some(destination.namespace),
                ..self.csr.object_ref(&())
            }),
        )
    }

    async fn warn(&self, reason: &str, note: &str) {
        self.events.warning(reason, note).await;
        // Anyone can name a namespace, so only someone who may write there gets an Event there.
        if let Some(events) = self.in_target_namespace()
            && author_may_write(&self.reconciler.client, &self.csr).await
        {
            events.warning(reason, note).await;
        }
    }

    async fn approve(&mut self, subject: &Subject) -> Result<(), ClusterError> {
        let note =
            message(&format!("{} may have {subject}", self.csr.spec.username.as_deref().unwrap_or_default()));
        self.set_condition("Approved", "AutoApproved", &note).await?;
        metrics::csr_decision("approved");
        self.events.normal("Approved", &note).await;
        Ok(())
    }

    pub(super) fn certificate(&self) -> Option<&[u8]> {
        Some(&self.csr.status.as_ref()?.certificate.as_ref()?.0)
    }

    pub(super) fn condition(&self, type_: &str) -> Option<&CertificateSigningRequestCondition> {
        self.csr.status.as_ref()?.conditions.iter().flatten().find(|condition| condition.type_ == type_)
    }

    pub(super) async fn set_condition(
        &mut self,
        type_: &str,
        reason: &str,
        message: &str,
    ) -> Result<(), ClusterError> {
        let conditions = self.csr.status.get_or_insert_default().conditions.get_or_insert_default();
        conditions.retain(|condition| condition.type_ != type_);
        conditions.push(CertificateSigningRequestCondition {
            type_: type_.into(),
            status: "True".into(),
            reason: Some(reason.into()),
            message: Some(message.into()),
            last_update_time: Some(Time(Timestamp::now())),
            last_transition_time: None,
        });
        // Writing `/status` needs the `sign` permission, which we have only for our own signer.
        self.write(if type_ == "Failed" { "status" } else { "approval" }).await
    }

    async fn write(&mut self, subresource: &str) -> Result<(), ClusterError> {
        let change =
            json!({"metadata": {"resourceVersion": self.csr.resource_version()}, "status": self.csr.status});
        let written = self
            .api()
            .patch_subresource(subresource, &self.csr.name_any(), &patch::params(), &Patch::Merge(change))
            .await?;
        self.reconciler.superseded.add(&self.csr.metadata.resource_version, Instant::now());
        self.csr = written;
        Ok(())
    }

    pub(super) fn api(&self) -> Api<CertificateSigningRequest> {
        fields::CSR.all(&self.reconciler.client)
    }
}

pub(super) fn age(time: Option<&Time>) -> Duration {
    time.and_then(|time| Timestamp::now().duration_since(time.0).try_into().ok()).unwrap_or_default()
}
