//! The one-time tokens with which new pods get their first certificate.

use jiff::Timestamp;
use secrecy::SecretString;

use super::{Backend, Issuer, IssuerError};
use crate::{
    config::BaseUrl,
    token::{TokenClaims, TokenError},
};

impl Issuer {
    /// A token that its holder can redeem at `authority`, unless the issuer redeems its own.
    pub fn mint_token(&self, claims: TokenClaims, authority: &BaseUrl) -> Result<SecretString, IssuerError> {
        let claims = TokenClaims { sha: self.roots.fingerprint().into(), ..claims };
        match &self.backend {
            Backend::Absent => Err(IssuerError::Absent),
            Backend::Local(_, keys) => Ok(keys.mint(&TokenClaims {
                iss: "gatehouse".into(),
                aud: format!("{authority}/1.0/sign"),
                ..claims
            })?),
            Backend::StepCa(step_ca) => step_ca.mint(claims),
        }
    }

    pub fn verify_token(&self, token: &str, now: Timestamp) -> Result<TokenClaims, IssuerError> {
        match &self.backend {
            Backend::Local(_, keys) => Ok(keys.verify(token, now)?),
            Backend::StepCa(_) => Err(IssuerError::RedeemedElsewhere),
            Backend::Absent => Err(TokenError::Forged.into()),
        }
    }

    /// Whether a token is worthless without a live pod in an enabled namespace.
    pub fn tokens_need_a_live_pod(&self) -> bool {
        !matches!(self.backend, Backend::StepCa(_))
    }
}
