//! Keeps a listener's certificate fresh. Each replica has its own, whose key is only in its memory.

use std::{convert::Infallible, sync::Arc, time::Duration};

use jiff::Timestamp;
use tokio::sync::watch;
use tracing::{debug, warn};

use crate::{
    cluster::api::backoff::Backoff,
    https::tls::ServerTls,
    issuer::{Issuer, IssuerError, LiveIssuer, SubjectKey},
    pki::{Cert, CertificateSpec, Csr, KeyType, PkiError, PrivateKey, Subject, Usage},
};

/// Timers stop while a machine is suspended, so the wall clock is checked at least this often.
const LONGEST_SLEEP: Duration = Duration::from_mins(1);

pub struct ListenerRenewer {
    pub tls: Arc<ServerTls>,
    pub issuer: LiveIssuer,
    pub subject: watch::Receiver<Subject>,
    pub lifetime: Duration,
}

#[derive(Debug, thiserror::Error)]
enum ListenerCertError {
    #[error(transparent)]
    Key(#[from] PkiError),
    #[error(transparent)]
    Issuer(#[from] IssuerError),
    #[error(transparent)]
    Tls(#[from] rustls::Error),
}

impl ListenerRenewer {
    /// Renews when the certificate is due or the CA or the names change, and tells `renewed` of each.
    pub async fn run(mut self, renewed: impl Fn(&Issuer, &Cert)) -> Infallible {
        let mut backoff = Backoff::default();
        loop {
            let issuer = self.issuer.borrow_and_update().clone();
            let subject = self.subject.borrow_and_update().clone();
            let due = match self.renew(&issuer, &subject).await {
                Ok(leaf) => {
                    debug!(names = %subject, serial = leaf.serial(), "renewed a listener's certificate");
                    backoff = Backoff::default();
                    renewed(&issuer, &leaf);
                    leaf.renewal_due().max(Timestamp::now() + Duration::from_secs(1))
                }
                Err(error) => {
                    warn!(names = %subject, "can't renew a listener's certificate: {error}");
                    Timestamp::now() + backoff.next_delay()
                }
            };
            while let Ok(left) = Duration::try_from(due.duration_since(Timestamp::now())) {
                tokio::select! {
                    Ok(()) = self.issuer.changed() => break,
                    Ok(()) = self.subject.changed() => break,
                    () = tokio::time::sleep(left.min(LONGEST_SLEEP)) => {}
                }
            }
        }
    }

    async fn renew(&self, issuer: &Issuer, subject: &Subject) -> Result<Cert, ListenerCertError> {
        let key = PrivateKey::generate(KeyType::EcP256)?;
        // One name outside the CA's constraints would spoil the whole certificate.
        let (mut subject, constraints) = (subject.clone(), issuer.constraints());
        subject.sans.retain(|san| constraints.check(san).is_ok());
        let spec = CertificateSpec { usage: Usage::Server, ..CertificateSpec::new(subject, self.lifetime) };
        let chain = issuer.sign(&SubjectKey::Requested(Csr::nameless(&key)?), &spec).await?;
        self.tls.present(&chain, &key)?;
        Ok(chain.into_iter().next().ok_or(rustls::Error::NoCertificatesPresented)?)
    }
}
