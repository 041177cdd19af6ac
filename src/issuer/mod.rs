//! The issuer, which hides whether a local key or step-ca is behind it. It signs certificates, mints one-time tokens,
//! and knows the roots that everyone is told to trust.
//!
//! An [`Issuer`] is a snapshot. Each change to the CA publishes a new one through [`LiveIssuer`].

mod roots;
mod signer;
pub mod step_ca;
pub mod store;
mod tokens;
pub mod vault;

use std::sync::Arc;

pub use roots::Roots;
pub use signer::SubjectKey;
use tokio::sync::watch;

use self::step_ca::{StepCa, StepCaError};
use crate::{
    ca::Stored,
    pki::{Cert, PkiError, SigningCa},
    token::{TokenError, TokenKeys},
};

pub type LiveIssuer = watch::Receiver<Arc<Issuer>>;

pub struct Issuer {
    pub stored: Stored,
    pub roots: Roots,
    backend: Backend,
}

enum Backend {
    Local(Box<SigningCa>, TokenKeys),
    StepCa(Box<StepCa>),
    Absent,
}

#[derive(Debug, thiserror::Error)]
pub enum IssuerError {
    #[error(transparent)]
    Signing(#[from] PkiError),
    #[error(transparent)]
    Token(#[from] TokenError),
    #[error(transparent)]
    StepCa(#[from] Arc<StepCaError>),
    #[error("step-ca needs a CSR")]
    NeedsCsr,
    #[error("step-ca is the issuer; redeem the token there")]
    RedeemedElsewhere,
    #[error("no issuer can sign yet; `gatehouse status` says why")]
    Absent,
    #[error("Vault has revoked the intermediate, and has given no other yet; `gatehouse status` says why")]
    Revoked,
}

impl IssuerError {
    /// Whether asking again would not help.
    pub fn is_permanent(&self) -> bool {
        match self {
            Self::Signing(_) | Self::Token(_) | Self::Absent | Self::Revoked => false,
            Self::StepCa(error) => matches!(**error, StepCaError::Refused(_)),
            Self::NeedsCsr | Self::RedeemedElsewhere => true,
        }
    }
}

impl Issuer {
    /// `step_ca` is the connection to the signer, where that is a step-ca.
    pub fn new(stored: Stored, step_ca: Option<StepCa>, additional: &[Cert]) -> Result<Self, PkiError> {
        let backend = match (stored.ca.signer.local()?, step_ca) {
            (Some(local), _) => Backend::Local(local.into(), TokenKeys(stored.ca.token_keys())),
            (None, Some(step_ca)) => Backend::StepCa(step_ca.into()),
            (None, None) => Backend::Absent,
        };
        Ok(Self { roots: Roots::new(&stored.ca, additional), stored, backend })
    }
}
