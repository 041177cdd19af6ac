//! From a key and a spec to a chain.

use jiff::Timestamp;

use super::{Backend, Issuer, IssuerError};
use crate::{
    config::BaseUrl,
    pki::{Cert, CertificateSpec, Csr, NameConstraints, PublicKey},
};

/// The key to certify, and how its holder proved to have it. Nothing else is taken from either.
pub enum SubjectKey {
    Requested(Csr),
    /// Its holder has proved itself in an mTLS handshake, or to the API server.
    Certified(PublicKey),
}

impl Issuer {
    pub async fn can_sign(&self) -> bool {
        match &self.backend {
            Backend::Local(ca, _) => ca.not_after() > Timestamp::now() && !self.stored.has_revoked_signer(),
            Backend::StepCa(step_ca) => step_ca.answers().await,
            Backend::Absent => false,
        }
    }

    /// Where pods can renew without the operator.
    pub fn step_ca_url(&self) -> Option<&BaseUrl> {
        if let Backend::StepCa(step_ca) = &self.backend { Some(step_ca.url()) } else { None }
    }

    /// Returns the leaf, then its chain.
    pub async fn sign(&self, key: &SubjectKey, spec: &CertificateSpec) -> Result<Vec<Cert>, IssuerError> {
        match (&self.backend, key) {
            _ if self.stored.has_revoked_signer() => Err(IssuerError::Revoked),
            (Backend::Local(ca, _), SubjectKey::Requested(Csr { key, .. }) | SubjectKey::Certified(key)) => {
                Ok(ca.sign(key, spec, Timestamp::now())?)
            }
            (Backend::StepCa(step_ca), SubjectKey::Requested(csr)) => step_ca.sign(csr, spec).await,
            (Backend::StepCa(_), SubjectKey::Certified(_)) => Err(IssuerError::NeedsCsr),
            (Backend::Absent, _) => Err(IssuerError::Absent),
        }
    }

    pub fn needs_csr(&self) -> bool {
        matches!(self.backend, Backend::StepCa(_))
    }

    /// These are empty for step-ca, which checks its own.
    pub fn constraints(&self) -> NameConstraints {
        match &self.backend {
            Backend::Local(ca, _) => ca.constraints().clone(),
            Backend::StepCa(_) | Backend::Absent => NameConstraints::default(),
        }
    }

    /// When it stops being able to sign, if that is known.
    pub fn not_after(&self) -> Option<Timestamp> {
        match &self.backend {
            Backend::Local(ca, _) => Some(ca.not_after()),
            Backend::StepCa(_) | Backend::Absent => None,
        }
    }
}
