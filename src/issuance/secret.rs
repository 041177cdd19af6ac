//! A Service or a Secret as the requester. The key is made here, as there is no pod to make it.

use super::{Approved, AuditRecord, ErrorKind, Issuance, IssuanceError, Requester};
use crate::{
    cluster::{api::index::Key, namespaces},
    issuer::{Issuer, SubjectKey},
    pki::{Csr, PkiError, PrivateKey},
    workload::{
        annotations,
        secret::{Asker, SecretCertificate},
    },
};

pub struct SecretRequest<'a> {
    pub secret: &'a Key,
    pub asker: &'a Asker,
    pub previous_serial: Option<String>,
}

impl SecretRequest<'_> {
    /// The verdict alone, with no key and no audit record.
    pub async fn permitted(&self, issuance: &Issuance) -> Result<SecretCertificate, IssuanceError> {
        let namespace = &self.secret.namespace;
        namespaces::check_open_to_secrets(&issuance.client, namespace, &issuance.own_namespace)
            .await?
            .map_err(IssuanceError::forbidden)?;
        self.asker.layout().map_err(IssuanceError::forbidden)?;
        self.asker.certificate(namespace, &issuance.rules()).map_err(IssuanceError::forbidden)
    }
}

impl Requester for SecretRequest<'_> {
    /// The new key, and what was asked for.
    type Output = (PrivateKey, SecretCertificate);

    fn credential(&self) -> &'static str {
        if self.asker.service().is_some() { "service" } else { "secret" }
    }

    async fn authorize(
        &mut self,
        issuance: &Issuance,
        _: &Issuer,
        record: &mut AuditRecord,
    ) -> Result<Approved<Self::Output>, IssuanceError> {
        let Self { secret, asker, .. } = *self;
        record.service = asker.service().map(|name| format!("{}/{name}", secret.namespace));
        record.secret = Some(secret.to_string());
        record.uid = Some(asker.uid().into());
        let names = [annotations::NAME, annotations::SANS].map(|key| asker.metadata.annotation(key));
        record.names = Some(names.into_iter().flatten().collect::<Vec<_>>().join(","));
        record.previous_serial.clone_from(&self.previous_serial);
        let wanted = self.permitted(issuance).await?;

        // An RSA key can take seconds.
        let key_type = wanted.key_type;
        let generate = move || PrivateKey::generate(key_type).and_then(|key| Ok((Csr::nameless(&key)?, key)));
        let made = tokio::task::spawn_blocking(generate)
            .await
            .map_err(|error| IssuanceError::new(ErrorKind::Unavailable, error))?;
        let (csr, key) = made.map_err(|error: PkiError| IssuanceError::new(ErrorKind::Unavailable, error))?;
        Ok(Approved { key: SubjectKey::Requested(csr), spec: wanted.spec.clone(), output: (key, wanted) })
    }
}
