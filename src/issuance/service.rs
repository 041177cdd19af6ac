//! A Service as the requester. Its key is made here, as there is no pod to make it.

use std::sync::OnceLock;

use super::{Approved, AuditRecord, Error, ErrorKind, Issuance, Requester};
use crate::{
    cluster::namespaces,
    issuer::{Issuer, SubjectKey},
    pki::{self, Cert, CertificateSpec, Csr, PrivateKey, Usage},
    workload::{
        annotations,
        secret::{SecretCertificate, Service},
    },
};

pub struct ServiceRequest<'a> {
    namespace: &'a str,
    service: &'a Service,
    previous_serial: Option<String>,
    /// Set once the request is approved: the key, and the checksum of what was asked for.
    made: OnceLock<(PrivateKey, String)>,
}

#[derive(Debug, thiserror::Error)]
#[error("no key was made")]
struct NoKey;

impl<'a> ServiceRequest<'a> {
    pub fn new(namespace: &'a str, service: &'a Service, previous_serial: Option<String>) -> Self {
        Self { namespace, service, previous_serial, made: OnceLock::new() }
    }

    /// Returns a new key, its chain, and the checksum of what was asked for.
    pub async fn fulfill(self, issuance: &Issuance) -> Result<(PrivateKey, Vec<Cert>, String), Error> {
        let chain = issuance.issue(&self).await?;
        let (key, checksum) =
            self.made.into_inner().ok_or_else(|| Error::new(ErrorKind::Unavailable, NoKey))?;
        Ok((key, chain, checksum))
    }
}

impl Requester for ServiceRequest<'_> {
    fn credential(&self) -> &'static str {
        "service"
    }

    async fn authorize(
        &self,
        issuance: &Issuance,
        _: &Issuer,
        record: &mut AuditRecord,
    ) -> Result<Approved, Error> {
        let Self { namespace, service, .. } = self;
        record.service =
            Some(format!("{namespace}/{}", service.metadata.name.as_deref().unwrap_or_default()));
        record.names = service.metadata.annotation(annotations::SANS).map(String::from);
        record.previous_serial.clone_from(&self.previous_serial);
        namespaces::check_open(&issuance.client, namespace, &issuance.own_namespace)
            .await?
            .map_err(Error::forbidden)?;
        service.layout().map_err(Error::forbidden)?;
        let wanted = service.certificate(namespace, &issuance.rules()).map_err(Error::forbidden)?;
        let checksum = wanted.checksum();
        let SecretCertificate { subject, lifetime, key_type } = wanted;

        // An RSA key can take seconds.
        let generate = move || PrivateKey::generate(key_type).and_then(|key| Ok((Csr::nameless(&key)?, key)));
        let made = tokio::task::spawn_blocking(generate)
            .await
            .map_err(|error| Error::new(ErrorKind::Unavailable, error))?;
        let (csr, key) = made.map_err(|error: pki::Error| Error::new(ErrorKind::Unavailable, error))?;
        self.made.set((key, checksum)).ok();
        // With no pod in it, the certificate is no credential at the authority.
        let spec = CertificateSpec { subject, lifetime, usage: Usage::Both, pod: None };
        Ok(Approved { key: SubjectKey::Requested(csr), spec })
    }
}
