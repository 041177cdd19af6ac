//! The key of a step-ca JWK provisioner, which step-ca hands out encrypted under a password.

use std::num::NonZeroU32;

use aws_lc_rs::{
    aead::{AES_128_GCM, AES_256_GCM, Aad, LessSafeKey, Nonce, UnboundKey},
    key_wrap::{AES_128, AesKek, KeyWrap},
    pbkdf2,
};
use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD};
use secrecy::SecretString;
use serde::Deserialize;
use serde_json::{Value, json};

use super::{TokenClaims, TokenError, jwk::SigningKey};

const KEY_WRAP: &str = "PBES2-HS256+A128KW";
/// step uses up to 600,000. The bound keeps a bad answer from occupying a thread for hours.
const MAX_ITERATIONS: u32 = 5_000_000;

pub struct ProvisionerKey {
    kid: String,
    key: SigningKey,
}

#[derive(Deserialize)]
struct Protected {
    alg: String,
    enc: String,
    p2c: NonZeroU32,
    p2s: String,
}

impl ProvisionerKey {
    /// Decrypts a compact JWE (RFC 7516). Key derivation is slow on purpose, so call this off the async threads.
    pub fn decrypt(kid: &str, jwe: &str, password: &[u8]) -> Result<Self, TokenError> {
        let jwk = serde_json::from_slice(&open(jwe, password)?).map_err(unsupported)?;
        Ok(Self { kid: kid.to_owned(), key: SigningKey::from_jwk(&jwk).ok_or(TokenError::UnsupportedKey)? })
    }

    /// Encodes and signs the JWT itself, because jsonwebtoken has no ES512.
    pub fn mint(&self, claims: &TokenClaims) -> Result<SecretString, TokenError> {
        let encode = |part: Value| BASE64_URL_SAFE_NO_PAD.encode(part.to_string());
        let header = json!({"typ": "JWT", "alg": self.key.algorithm, "kid": self.kid});
        let signed = format!("{}.{}", encode(header), encode(json!(claims)));
        let signature = self.key.sign(signed.as_bytes()).ok_or(TokenError::Signing)?;
        Ok(format!("{signed}.{}", BASE64_URL_SAFE_NO_PAD.encode(signature)).into())
    }
}

fn open(jwe: &str, password: &[u8]) -> Result<Vec<u8>, TokenError> {
    let [header, wrapped, iv, ciphertext, tag] =
        jwe.split('.').collect::<Vec<_>>().try_into().map_err(unsupported)?;
    let protected: Protected = serde_json::from_slice(&decode(header)?).map_err(unsupported)?;
    let cipher = match (protected.alg.as_str(), protected.enc.as_str(), protected.p2c.get()) {
        (KEY_WRAP, "A256GCM", ..=MAX_ITERATIONS) => &AES_256_GCM,
        (KEY_WRAP, "A128GCM", ..=MAX_ITERATIONS) => &AES_128_GCM,
        _ => return Err(TokenError::UnsupportedKey),
    };
    let wrapped = decode(wrapped)?;
    if wrapped.len() != cipher.key_len() + 8 {
        return Err(TokenError::UnsupportedKey);
    }

    let salt = [KEY_WRAP.as_bytes(), &[0], &decode(&protected.p2s)?].concat();
    let (mut wrapping_key, mut content_key) = ([0; 16], vec![0; cipher.key_len()]);
    pbkdf2::derive(pbkdf2::PBKDF2_HMAC_SHA256, protected.p2c, &salt, password, &mut wrapping_key);
    AesKek::new(&AES_128, &wrapping_key)
        .and_then(|kek| kek.unwrap(&wrapped, &mut content_key))
        .map_err(|_| TokenError::WrongPassword)?;

    let mut sealed = [decode(ciphertext)?, decode(tag)?].concat();
    let nonce = Nonce::try_assume_unique_for_key(&decode(iv)?).map_err(unsupported)?;
    let key = LessSafeKey::new(UnboundKey::new(cipher, &content_key).map_err(unsupported)?);
    Ok(key.open_in_place(nonce, Aad::from(header), &mut sealed).map_err(unsupported)?.to_vec())
}

fn decode(text: &str) -> Result<Vec<u8>, TokenError> {
    BASE64_URL_SAFE_NO_PAD.decode(text).map_err(unsupported)
}

fn unsupported<E>(_: E) -> TokenError {
    TokenError::UnsupportedKey
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::properties::{damaged, seeded};

    const SECRET: &[u8] = b"the provisioner's key";

    /// Encrypts a key with only one PBKDF2 iteration, so that hundreds of cases stay quick.
    fn seal(password: &[u8]) -> String {
        let encode = |bytes: &[u8]| BASE64_URL_SAFE_NO_PAD.encode(bytes);
        let header = json!({"alg": KEY_WRAP, "enc": "A256GCM", "p2c": 1, "p2s": encode(b"salt")});
        let header = encode(header.to_string().as_bytes());
        let (mut wrapping_key, content_key, iv, mut wrapped) = ([0; 16], [7; 32], [9; 12], [0; 40]);
        let salt = [KEY_WRAP.as_bytes(), b"\0salt"].concat();
        pbkdf2::derive(pbkdf2::PBKDF2_HMAC_SHA256, NonZeroU32::MIN, &salt, password, &mut wrapping_key);
        AesKek::new(&AES_128, &wrapping_key).unwrap().wrap(&content_key, &mut wrapped).unwrap();
        let (cipher, mut text) =
            (LessSafeKey::new(UnboundKey::new(&AES_256_GCM, &content_key).unwrap()), SECRET.to_vec());
        let tag = cipher.seal_in_place_separate_tag(
            Nonce::assume_unique_for_key(iv),
            Aad::from(&header),
            &mut text,
        );
        [header, encode(&wrapped), encode(&iv), encode(&text), encode(tag.unwrap().as_ref())].join(".")
    }

    #[test]
    fn opens_with_the_right_password_only() {
        assert_eq!(open(&seal(b"right"), b"right").as_deref(), Ok(SECRET));
        assert_eq!(open(&seal(b"right"), b"wrong"), Err(TokenError::WrongPassword));
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn a_damaged_jwe_never_opens(bytes in damaged(seal(b"right").into())) {
            let (intact, jwe) = (seal(b"right"), String::from_utf8_lossy(&bytes));
            let key_parts = |jwe: &str| jwe.split('.').take(2).collect::<Vec<_>>().join(".");
            match open(&jwe, b"right") {
                Ok(opened) => prop_assert_eq!((jwe.as_ref(), opened.as_slice()), (intact.as_str(), SECRET)),
                // The password is suspected only when the salt or the wrapped key has changed.
                Err(TokenError::WrongPassword) => prop_assert_ne!(key_parts(&jwe), key_parts(&intact)),
                Err(error) => prop_assert_eq!((error, jwe != intact), (TokenError::UnsupportedKey, true)),
            }
        }
    }
}
