//! A Service as the requester. Its key is made here, as there is no pod to make it.

use super::{Approved, AuditRecord, Error, ErrorKind, Issuance, Requester};
use crate::{
    cluster::namespaces,
    issuer::{Issuer, SubjectKey},
    pki::{self, CertificateSpec, Csr, PrivateKey, Usage},
    workload::{
        annotations,
        secret::{SecretCertificate, Service},
    },
};

pub struct ServiceRequest<'a> {
    pub namespace: &'a str,
    pub service: &'a Service,
    pub previous_serial: Option<String>,
}

impl Requester for ServiceRequest<'_> {
    /// The new key, and the checksum of what was asked for.
    type Output = (PrivateKey, String);

    fn credential(&self) -> &'static str {
        "service"
    }

    async fn authorize(
        &mut self,
        issuance: &Issuance,
        _: &Issuer,
        record: &mut AuditRecord,
    ) -> Result<Approved<Self::Output>, Error> {
        let Self { namespace, service, .. } = *self;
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

        // With no pod in it, the certificate is no credential at the authority.
        let spec = CertificateSpec { subject, lifetime, usage: Usage::Both, pod: None };
        Ok(Approved { key: SubjectKey::Requested(csr), spec, output: (key, checksum) })
    }
}
