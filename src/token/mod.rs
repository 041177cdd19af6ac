//! One-time tokens, in the shape that step-ca and its clients read, and ServiceAccount tokens.

mod jwk;
mod provisioner;
pub mod service_account;

use std::time::Duration;

use jiff::Timestamp;
use jsonwebtoken::{Algorithm, DecodingKey, EncodingKey, Header, Validation};
pub use provisioner::ProvisionerKey;
use secrecy::SecretString;
use serde::{Deserialize, Serialize};

use crate::pki::Subject;

/// How far the clocks of two replicas may differ.
const SKEW_SECONDS: i64 = 60;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct TokenClaims {
    pub iss: String,
    pub sub: String,
    pub sans: Vec<String>,
    pub aud: String,
    /// The fingerprint of the root, which a step client uses to bootstrap its trust.
    pub sha: String,
    pub iat: i64,
    pub nbf: i64,
    pub exp: i64,
    pub jti: String,
    /// Deleting this Secret is what uses up a token of the built-in CA.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub secret: Option<SecretRef>,
    /// The subject's O and OU, for step-ca's template. They are claims because whoever holds a token can add other data.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub o: Vec<String>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub ou: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SecretRef {
    pub namespace: String,
    pub name: String,
}

/// Why a token was refused. It never quotes the token.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum TokenError {
    #[error("the token is malformed, or was not signed by this CA")]
    Forged,
    #[error("the token has expired")]
    Expired,
    #[error("the token is not valid yet")]
    Early,
    #[error("the token could not be signed")]
    Signing,
    #[error("wrong password: it does not decrypt the key")]
    WrongPassword,
    #[error("the encrypted key is not an EC, Ed25519 or RSA JWK under PBES2-HS256+A128KW and AES-GCM")]
    UnsupportedKey,
}

impl TokenClaims {
    /// The issuer adds `iss`, `aud` and `sha`.
    pub fn new(id: &str, subject: &Subject, lifetime: Duration, now: Timestamp) -> Self {
        let iat = now.as_second();
        Self {
            // step-ca refuses a token that has no subject.
            sub: match (subject.common_name.as_str(), subject.sans.first()) {
                ("", Some(san)) => san.to_string(),
                (name, _) => name.into(),
            },
            sans: subject.sans.iter().map(ToString::to_string).collect(),
            jti: id.to_owned(),
            iat,
            nbf: iat,
            exp: iat.saturating_add_unsigned(lifetime.as_secs()),
            ..Self::default()
        }
    }
}

/// Signs and checks our own tokens. The first key signs, and all of them verify.
pub struct TokenKeys(pub Vec<Vec<u8>>);

impl TokenKeys {
    pub fn mint(&self, claims: &TokenClaims) -> Result<SecretString, TokenError> {
        let key = self
            .0
            .first()
            .and_then(|key| EncodingKey::from_secret(key.as_ref()).ok())
            .ok_or(TokenError::Signing)?;
        jsonwebtoken::encode(&Header::new(Algorithm::HS256), claims, &key)
            .map(Into::into)
            .map_err(|_| TokenError::Signing)
    }

    pub fn verify(&self, token: &str, now: Timestamp) -> Result<TokenClaims, TokenError> {
        // The library checks only the signature, because it would read the clock itself, and skip `nbf`.
        let mut validation = Validation::new(Algorithm::HS256);
        validation.validate_exp = false;
        validation.validate_aud = false;
        let decode = |key: &[u8]| {
            jsonwebtoken::decode::<TokenClaims>(token, &DecodingKey::from_secret(key)?, &validation)
        };
        let claims =
            self.0.iter().find_map(|key| decode(key.as_ref()).ok()).ok_or(TokenError::Forged)?.claims;
        match now.as_second() {
            now if now >= claims.exp => Err(TokenError::Expired),
            now if now + SKEW_SECONDS < claims.nbf => Err(TokenError::Early),
            _ => Ok(claims),
        }
    }
}

#[cfg(test)]
mod tests {
    use secrecy::ExposeSecret;

    use super::*;

    #[test]
    fn a_token_holds_only_in_its_time_and_under_a_trusted_key() {
        let [old, new] = [1, 2].map(|byte| vec![byte; 32]);
        let (now, lifetime) = (Timestamp::constant(1_800_000_000, 0), Duration::from_mins(5));
        let claims =
            TokenClaims::new("id", &Subject { common_name: "db".into(), sans: vec![] }, lifetime, now);
        let token = TokenKeys(vec![old.clone()]).mint(&claims).unwrap();
        let token = token.expose_secret();

        let overlapping = TokenKeys(vec![new.clone(), old.clone()]);
        assert_eq!(overlapping.verify(token, now), Ok(claims));
        assert_eq!(overlapping.verify(token, now + lifetime), Err(TokenError::Expired));
        assert_eq!(overlapping.verify(token, now - lifetime), Err(TokenError::Early));
        assert_eq!(TokenKeys(vec![new.clone()]).verify(token, now), Err(TokenError::Forged));
    }
}
