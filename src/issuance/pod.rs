//! A pod as the requester. Whatever its credential, it must be alive, in an enabled namespace, and
//! allowed the names that it has now.

use std::{net::IpAddr, time::Duration};

use jiff::Timestamp;

use super::{
    Approved, AuditRecord, ErrorKind, Issuance, IssuanceError, Requester,
    credential::{Authenticator, Credential, LivePod, Place},
    pod_record::{RecordedPod, Superseded},
};
use crate::{
    config::duration,
    issuer::{Issuer, SubjectKey},
    pki::{CertificateSpec, Csr, PkiError, PodRef},
    policy::Rules,
    workload::{
        annotations,
        pod::{Identity, Pod},
    },
};

pub struct PodRequest<'a> {
    pub authenticator: &'a Authenticator,
    pub credential: Credential<'a>,
    pub source: Option<IpAddr>,
    /// The CSR is in PEM. Without one, the key of the presented certificate is kept.
    pub csr: Option<&'a str>,
    /// Each is empty, RFC 3339, or a duration from now.
    pub not_before: &'a str,
    pub not_after: &'a str,
    /// The pod, once it is known, so that a refusal can be recorded on it too.
    pub found: Option<(RecordedPod, Option<Place>)>,
}

#[derive(Debug, thiserror::Error)]
enum PodRequestError {
    #[error("`csr`: {0}")]
    Csr(#[source] PkiError),
    #[error("`{0}` is neither an RFC 3339 time nor a duration")]
    Time(&'static str),
    #[error("`notBefore` is in the future, when the pod may be gone; leave it out")]
    StartsLater,
    #[error("pod {0} has no annotation {name}", name = annotations::NAME)]
    NotAnnotated(PodRef),
    #[error("the kubelet has not reported the address of pod {0} yet")]
    NoAddress(PodRef),
}

impl From<PodRequestError> for IssuanceError {
    fn from(cause: PodRequestError) -> Self {
        let kind = match cause {
            PodRequestError::Csr(PkiError::Weak(_))
            | PodRequestError::StartsLater
            | PodRequestError::NotAnnotated(_) => ErrorKind::Forbidden,
            PodRequestError::Csr(_) | PodRequestError::Time(_) => ErrorKind::Malformed,
            PodRequestError::NoAddress(_) => ErrorKind::Unavailable,
        };
        Self::new(kind, cause)
    }
}

impl Requester for PodRequest<'_> {
    type Output = ();

    fn credential(&self) -> &'static str {
        self.credential.name()
    }

    async fn authorize(
        &mut self,
        issuance: &Issuance,
        issuer: &Issuer,
        record: &mut AuditRecord,
    ) -> Result<Approved, IssuanceError> {
        record.source = self.source;
        let (authenticator, credential) = (self.authenticator, self.credential);
        let decide = |LivePod { pod, reference, token, place }, record: &mut AuditRecord| {
            // The pod can be large, so it is dropped before the next wait.
            let verdict = self.decide(&pod, &reference, &issuance.rules());
            let mut found = RecordedPod::new(reference.clone(), &pod);
            found.note_in(record, &pod);
            let is_newest = self.check_newest(&mut found);
            self.found = Some((found, place));
            async move {
                is_newest?;
                issuance.check_open(&reference.namespace).await?.map_err(IssuanceError::forbidden)?;
                let approved = verdict?;
                token.consume(&issuance.client).await?;
                Ok(approved)
            }
        };
        authenticator.with_pod(credential, issuer, record, decide).await
    }
}

impl PodRequest<'_> {
    fn check_newest(&self, pod: &mut RecordedPod) -> Result<(), IssuanceError> {
        let Credential::Certificate(Some(presented)) = self.credential else { return Ok(()) };
        let (serial, keeps_key) = (presented.serial(), self.csr.is_none());
        if pod.record.supersedes(presented, keeps_key) {
            let address = self.source.map_or("an unknown address".into(), |ip| ip.to_canonical().to_string());
            return Err(IssuanceError::new(ErrorKind::Unauthenticated, Superseded { serial, address }));
        }
        pod.renewed_from = keeps_key.then_some(serial);
        Ok(())
    }

    fn decide(&self, pod: &Pod, reference: &PodRef, rules: &Rules) -> Result<Approved, IssuanceError> {
        let key = match (self.csr, self.credential) {
            (None, Credential::Certificate(Some(cert))) => {
                SubjectKey::Certified(cert.public_key().map_err(IssuanceError::forbidden)?)
            }
            (csr, _) => SubjectKey::Requested(
                Csr::from_pem(csr.unwrap_or_default().as_bytes()).map_err(PodRequestError::Csr)?,
            ),
        };
        let asked = self.lifetime(Timestamp::now())?;
        let identity = Identity::of(pod, &reference.namespace, rules).map_err(IssuanceError::forbidden)?;
        let identity = identity.ok_or_else(|| PodRequestError::NotAnnotated(reference.clone()))?;
        if identity.wants_addresses && pod.addresses().is_empty() {
            return Err(PodRequestError::NoAddress(reference.clone()).into());
        }
        let lifetime = asked.or(identity.duration).unwrap_or(rules.lifetimes.default);
        let lifetime = rules.lifetimes.check(lifetime).map_err(IssuanceError::forbidden)?;
        let pod = Some(reference.clone());
        Ok(Approved {
            key,
            spec: CertificateSpec { pod, ..CertificateSpec::new(identity.subject, lifetime) },
            output: (),
        })
    }

    /// A certificate always starts now.
    fn lifetime(&self, now: Timestamp) -> Result<Option<Duration>, PodRequestError> {
        let from_now = |field, text: &str| {
            let until = |at: Timestamp| {
                Duration::from_secs((at.as_second() - now.as_second()).try_into().unwrap_or(0))
            };
            let parse = || {
                text.parse()
                    .map(until)
                    .or_else(|_| duration::parse(text))
                    .map_err(|_| PodRequestError::Time(field))
            };
            (!text.is_empty()).then(parse).transpose()
        };
        if from_now("notBefore", self.not_before)?.is_some_and(|delay| delay > Duration::from_mins(1)) {
            return Err(PodRequestError::StartsLater);
        }
        from_now("notAfter", self.not_after)
    }
}
