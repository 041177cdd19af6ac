//! The kubelet as the requester, on behalf of a pod. The API server has checked that it holds the key.

use std::time::Duration;

use jiff::Timestamp;

use super::{Approved, AuditRecord, ErrorKind, Issuance, IssuanceError, Requester, pod_record::RecordedPod};
use crate::{
    cluster::{pod_certificate_requests::RequestSpec, pods},
    config::LifetimeOutOfRange,
    issuer::{Issuer, SubjectKey},
    pki::{CertificateSpec, Csr, PkiError, PodRef, PublicKey, Usage},
    policy::{
        ClosedNamespace, Rules,
        pod_certificate::{self, NoKubeletSupport},
    },
    text::quote,
    wellknown::{SIGNER, is_object_name},
    workload::{
        annotations,
        pod::{Identity, Pod},
    },
};

const DEFAULT_MAX_EXPIRATION: u64 = 86400;

pub struct KubeletRequest<'a> {
    pub namespace: &'a str,
    pub spec: &'a RequestSpec,
    /// The pod, once it is known, so that a refusal can be recorded on it too.
    pub found: Option<RecordedPod>,
}

/// A refusal that no change to the pod, the namespace or the config can lift. Only these become denials,
/// since the kubelet never asks again for a pod that was denied.
#[derive(Debug, thiserror::Error)]
pub enum PermanentRefusal {
    #[error("pod {0} with that UID does not exist, or has finished")]
    PodGone(PodRef),
    #[error(
        "pod {0} is on another node, has another ServiceAccount, or has no volume for the signer {SIGNER}"
    )]
    NotThePods(PodRef),
    #[error(transparent)]
    Exempt(ClosedNamespace),
    #[error("{0}; use the `keyType` ECDSAP256")]
    Key(#[source] PkiError),
    #[error("`userAnnotations` has the key `{}`, but this signer supports no user annotations; remove it", quote(.0))]
    UserAnnotation(String),
}

#[derive(Debug, thiserror::Error)]
enum FixableRefusal {
    #[error(
        "the SANs include `{{podIPs}}`, but the kubelet gives the pod no address before it has its certificate; remove that placeholder"
    )]
    NoAddress,
    #[error("the pod has lost its annotation {}; put it back", annotations::NAME)]
    NameRemoved,
    #[error(
        "the request has its key in a field that this version of the API hides; have the API server serve v1beta1 too"
    )]
    HiddenKey,
    #[error("the kubelet takes no lifetime under an hour, and {0}")]
    Lifetime(#[source] LifetimeOutOfRange),
}

impl PermanentRefusal {
    /// The reason in the `Denied` condition. Kubernetes defines the last two.
    pub fn reason(&self) -> &'static str {
        match self {
            Self::PodGone(_) | Self::NotThePods(_) => "NoSuchPod",
            Self::Exempt(_) => "ExemptNamespace",
            Self::Key(_) => "UnsupportedKeyType",
            Self::UserAnnotation(_) => "InvalidUnverifiedUserAnnotations",
        }
    }
}

impl From<PermanentRefusal> for IssuanceError {
    fn from(cause: PermanentRefusal) -> Self {
        Self::forbidden(cause)
    }
}

impl Requester for KubeletRequest<'_> {
    type Output = ();

    fn credential(&self) -> &'static str {
        "pod_certificate_request"
    }

    async fn authorize(
        &mut self,
        issuance: &Issuance,
        issuer: &Issuer,
        record: &mut AuditRecord,
    ) -> Result<Approved, IssuanceError> {
        let (namespace, spec, client) = (self.namespace, self.spec, &issuance.client);
        let reference =
            PodRef { namespace: namespace.into(), name: spec.pod_name.clone(), uid: spec.pod_uid.clone() };
        record.pod = Some(reference.clone());
        record.service_account = Some(spec.service_account_name.clone());
        record.user = Some(format!("system:node:{}", spec.node_name));
        if !is_object_name(&spec.pod_name) {
            return Err(PermanentRefusal::PodGone(reference).into());
        }
        // The pod can be large, so it is dropped before the next wait.
        let (key, spec) = {
            let pod = pods::get(client, namespace, &spec.pod_name).await?;
            let pod =
                pod.filter(|pod| pod.metadata.uid.as_ref() == Some(&spec.pod_uid) && !pod.has_finished());
            let pod = pod.ok_or_else(|| PermanentRefusal::PodGone(reference.clone()))?;
            self.check_is_for(&pod, &reference)?;
            let found = self.found.insert(RecordedPod::new(reference.clone(), &pod));
            found.note_in(record, &pod);
            record.is_repeat = found.record.current_failure().is_some();
            (self.key()?, self.certificate(&pod, &reference, &issuance.rules()))
        };
        match issuance.check_open(namespace).await? {
            Err(closed @ ClosedNamespace::Exempt(_)) => return Err(PermanentRefusal::Exempt(closed).into()),
            open => open.map_err(IssuanceError::forbidden)?,
        }
        if issuer.needs_csr() && matches!(key, SubjectKey::Certified(_)) {
            return Err(IssuanceError::forbidden(NoKubeletSupport::NeedsCsr));
        }
        pod_certificate::check_ca(issuer.not_after(), Timestamp::now())
            .map_err(|why| IssuanceError::new(ErrorKind::Unavailable, why))?;
        Ok(Approved { key, spec: spec?, output: () })
    }
}

impl KubeletRequest<'_> {
    /// The API server checks this of a node, but not of anyone else who is allowed to create requests.
    fn check_is_for(&self, pod: &Pod, reference: &PodRef) -> Result<(), PermanentRefusal> {
        let is_for = pod.spec.node_name.as_ref() == Some(&self.spec.node_name)
            && pod.service_account() == self.spec.service_account_name
            && pod.is_served_by_kubelet();
        if is_for { Ok(()) } else { Err(PermanentRefusal::NotThePods(reference.clone())) }
    }

    fn key(&self) -> Result<SubjectKey, IssuanceError> {
        if let Some(key) = self.spec.unverified_user_annotations.iter().flatten().map(|(key, _)| key).next() {
            return Err(PermanentRefusal::UserAnnotation(key.clone()).into());
        }
        let bytes = |field: &Option<k8s_openapi::ByteString>| field.clone().unwrap_or_default().0;
        let key = match (bytes(&self.spec.stub_pkcs10_request), bytes(&self.spec.pkix_public_key)) {
            (csr, _) if !csr.is_empty() => Csr::from_der(csr).map(SubjectKey::Requested),
            (_, key) if !key.is_empty() => PublicKey::from_der(&key).map(SubjectKey::Certified),
            _ => return Err(IssuanceError::forbidden(FixableRefusal::HiddenKey)),
        };
        Ok(key.map_err(PermanentRefusal::Key)?)
    }

    fn certificate(
        &self,
        pod: &Pod,
        reference: &PodRef,
        rules: &Rules,
    ) -> Result<CertificateSpec, IssuanceError> {
        let identity = match Identity::of(pod, self.namespace, rules).map_err(IssuanceError::forbidden)? {
            Some(identity) => identity,
            None if pod.annotation(annotations::VOLUME).is_some() => {
                return Err(IssuanceError::forbidden(FixableRefusal::NameRemoved));
            }
            None => Identity::spiffe_only(pod, self.namespace, rules).map_err(IssuanceError::forbidden)?,
        };
        if identity.wants_addresses && pod.addresses().is_empty() {
            return Err(IssuanceError::forbidden(FixableRefusal::NoAddress));
        }
        let wanted = identity.duration.unwrap_or(rules.lifetimes.default);
        let max = Duration::from_secs(self.spec.max_expiration_seconds.unwrap_or(DEFAULT_MAX_EXPIRATION));
        let lifetime = pod_certificate::lifetime(wanted, max);
        if lifetime > wanted {
            rules
                .lifetimes
                .check(lifetime)
                .map_err(|why| IssuanceError::forbidden(FixableRefusal::Lifetime(why)))?;
        }
        Ok(CertificateSpec {
            attributes: Vec::new(),
            subject: identity.subject,
            lifetime,
            usage: Usage::Both,
            pod: Some(reference.clone()),
        })
    }
}

#[cfg(test)]
mod tests {
    use k8s_openapi::ByteString;
    use rcgen::PublicKeyData;
    use serde_json::json;

    use super::*;
    use crate::pki::{KeyType, PrivateKey};

    #[test]
    fn takes_the_key_from_whichever_field_the_version_has() {
        let key = PrivateKey::generate(KeyType::Ed25519).unwrap();
        let csr = ByteString(pem::parse(Csr::nameless(&key).unwrap().to_pem()).unwrap().into_contents());
        let bare = ByteString(key.subject_public_key_info());
        for (fields, expected) in [
            (json!({"pkixPublicKey": bare}), "a bare key"),
            (json!({"pkixPublicKey": bare, "stubPKCS10Request": null}), "a bare key"),
            (
                json!({"pkixPublicKey": bare, "stubPKCS10Request": "", "unverifiedUserAnnotations": {}}),
                "a bare key",
            ),
            (json!({"stubPKCS10Request": csr}), "a CSR"),
            (json!({"stubPKCS10Request": null}), "pending"),
            (json!({"stubPKCS10Request": bare}), "UnsupportedKeyType"),
            (
                json!({"stubPKCS10Request": csr, "unverifiedUserAnnotations": {"a/b": ""}}),
                "InvalidUnverifiedUserAnnotations",
            ),
        ] {
            let mut spec = json!({"podName": "", "podUID": "", "serviceAccountName": "", "nodeName": ""});
            spec.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
            let spec = serde_json::from_value(spec).unwrap();
            let found = match (KubeletRequest { namespace: "", spec: &spec, found: None }).key() {
                Ok(SubjectKey::Certified(found)) if found.der_bytes() == key.der_bytes() => "a bare key",
                Ok(SubjectKey::Requested(found)) if found.key.der_bytes() == key.der_bytes() => "a CSR",
                Ok(_) => "another key",
                Err(why) => why.cause_as::<PermanentRefusal>().map_or("pending", PermanentRefusal::reason),
            };
            assert_eq!(found, expected, "{fields}");
        }
    }
}
