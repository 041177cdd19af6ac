//! The issuer, in three parts that hide whether a local key or step-ca is behind them.
//!
//! ```text
//! Issuer ─┬─ signer   a key and a spec in, a chain out     a local key, or step-ca
//!         ├─ roots    what everyone is told to trust
//!         └─ tokens   one-time tokens for new pods         ours, or a step-ca provisioner's
//! ```
//!
//! An [`Issuer`] is a snapshot. Rotation and reloads publish a new one through [`LiveIssuer`].

mod roots;
mod signer;
pub mod step_ca;
pub mod store;
mod tokens;
pub mod vault;

use std::sync::Arc;

pub use roots::Roots;
pub use signer::{Signer, SubjectKey};
pub use tokens::Tokens;
use tokio::sync::watch;

use self::step_ca::StepCa;
use crate::{
    ca::Ca,
    pki::{self, Cert},
    token::{self, TokenKeys},
};

pub type LiveIssuer = watch::Receiver<Arc<Issuer>>;

pub struct Issuer {
    pub signer: Arc<Signer>,
    pub roots: Roots,
    pub tokens: Arc<Tokens>,
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Signing(#[from] pki::Error),
    #[error(transparent)]
    Token(#[from] token::Error),
    #[error(transparent)]
    StepCa(#[from] Arc<step_ca::Error>),
    #[error("step-ca needs a CSR")]
    NeedsCsr,
    #[error("step-ca is the issuer; redeem the token there")]
    RedeemedElsewhere,
    #[error("no issuer can sign yet; `gatehouse status` says why")]
    Absent,
}

impl Error {
    /// Whether asking again would not help.
    pub fn is_permanent(&self) -> bool {
        match self {
            Self::Signing(_) | Self::Token(_) | Self::Absent => false,
            Self::StepCa(error) => matches!(**error, step_ca::Error::Refused(_)),
            Self::NeedsCsr | Self::RedeemedElsewhere => true,
        }
    }
}

impl Issuer {
    /// `step_ca` is the connection to the signer, where that is a step-ca.
    pub fn new(ca: &Ca, step_ca: Option<StepCa>) -> Result<Self, pki::Error> {
        let roots = Roots::new(ca);
        let (signer, tokens) = match (ca.signer.local()?, step_ca.map(Arc::new)) {
            (Some(local), _) => (Signer::local(local), Tokens::local(TokenKeys(ca.token_keys()), &roots)),
            (None, Some(step_ca)) => (Signer::step_ca(step_ca.clone()), Tokens::step_ca(step_ca, &roots)),
            (None, None) => (Signer::absent(), Tokens::local(TokenKeys(Vec::new()), &roots)),
        };
        Ok(Self { signer: signer.into(), tokens: tokens.into(), roots })
    }

    pub fn with_additional_roots<'a>(&self, roots: impl IntoIterator<Item = &'a Cert>) -> Self {
        Self {
            signer: self.signer.clone(),
            tokens: self.tokens.clone(),
            roots: self.roots.clone().with_additional(roots),
        }
    }
}
