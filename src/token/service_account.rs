//! Checks ServiceAccount tokens against the API server's public keys. That needs no API call, and keeps
//! forged tokens from costing a TokenReview.

use aws_lc_rs::signature::{ECDSA_P521_SHA512_FIXED, UnparsedPublicKey};
use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD};
use jiff::Timestamp;
use jsonwebtoken::{DecodingKey, Validation, jwk::Jwk};
use serde::{Deserialize, de::DeserializeOwned};

use super::SKEW_SECONDS;
use crate::{pki::PodRef, wellknown::AUDIENCE};

#[derive(Default)]
pub struct ServiceAccountKeys(Vec<(String, VerifyingKey)>);

enum VerifyingKey {
    /// The JWT library lacks ES512, which Kubernetes uses with such a key.
    P521(UnparsedPublicKey<Vec<u8>>),
    Other(DecodingKey),
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum BadServiceAccountToken {
    #[error("the token is not a ServiceAccount token for the audience {AUDIENCE}")]
    Audience,
    #[error("the token is not bound to a pod")]
    Unbound,
    #[error("the token has expired")]
    Expired,
    #[error("the cluster does not accept the token: its signature does not verify")]
    Signature,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Signature {
    /// The token is valid, and is bound to this pod.
    Verified(PodRef),
    /// It may be forged, or of a key that the API server got after we last looked.
    UnknownKey,
}

#[derive(Deserialize)]
struct Header {
    kid: Option<String>,
}

#[derive(Deserialize)]
struct ServiceAccountClaims {
    aud: Vec<String>,
    exp: i64,
    #[serde(rename = "kubernetes.io")]
    kubernetes: Binding,
}

#[derive(Deserialize)]
struct Binding {
    #[serde(default)]
    namespace: String,
    pod: Option<BoundPod>,
}

#[derive(Deserialize)]
struct BoundPod {
    name: String,
    uid: String,
}

/// The answer of `/openid/v1/jwks`.
#[derive(Deserialize)]
pub struct KeySet {
    keys: Vec<serde_json::Value>,
}

impl From<KeySet> for ServiceAccountKeys {
    /// Leaves out keys of a type that can't be checked here.
    fn from(set: KeySet) -> Self {
        let read = |jwk: serde_json::Value| {
            let coordinate = |name: &str| BASE64_URL_SAFE_NO_PAD.decode(jwk[name].as_str()?).ok();
            let key = if jwk["crv"] == "P-521" {
                let point = [vec![4], coordinate("x")?, coordinate("y")?].concat();
                VerifyingKey::P521(UnparsedPublicKey::new(&ECDSA_P521_SHA512_FIXED, point))
            } else {
                VerifyingKey::Other(DecodingKey::from_jwk(&Jwk::deserialize(&jwk).ok()?).ok()?)
            };
            Some((jwk["kid"].as_str()?.into(), key))
        };
        Self(set.keys.into_iter().filter_map(read).collect())
    }
}

impl ServiceAccountKeys {
    pub fn check(&self, token: &str, now: Timestamp) -> Result<Signature, BadServiceAccountToken> {
        let (header, claims) = part::<Header>(token, 0)
            .zip(part::<ServiceAccountClaims>(token, 1))
            .filter(|(_, claims)| claims.aud.iter().any(|audience| audience == AUDIENCE))
            .ok_or(BadServiceAccountToken::Audience)?;
        let BoundPod { name, uid } = claims.kubernetes.pod.ok_or(BadServiceAccountToken::Unbound)?;
        if claims.exp.saturating_add(SKEW_SECONDS) < now.as_second() {
            return Err(BadServiceAccountToken::Expired);
        }
        let Some((_, key)) = self.0.iter().find(|(id, _)| Some(id) == header.kid.as_ref()) else {
            return Ok(Signature::UnknownKey);
        };
        key.verify(token).ok_or(BadServiceAccountToken::Signature)?;
        Ok(Signature::Verified(PodRef { namespace: claims.kubernetes.namespace, name, uid }))
    }
}

impl VerifyingKey {
    fn verify(&self, token: &str) -> Option<()> {
        match self {
            Self::P521(key) => {
                let (signed, signature) = token.rsplit_once('.')?;
                key.verify(signed.as_bytes(), &BASE64_URL_SAFE_NO_PAD.decode(signature).ok()?).ok()
            }
            Self::Other(key) => {
                // The library refuses an algorithm that is not of the key's family.
                let mut validation = Validation::new(jsonwebtoken::decode_header(token).ok()?.alg);
                (validation.validate_exp, validation.validate_aud) = (false, false);
                jsonwebtoken::decode::<ServiceAccountClaims>(token, key, &validation).ok().map(drop)
            }
        }
    }
}

fn part<T: DeserializeOwned>(token: &str, index: usize) -> Option<T> {
    serde_json::from_slice(&BASE64_URL_SAFE_NO_PAD.decode(token.split('.').nth(index)?).ok()?).ok()
}
