//! A private JSON Web Key (RFC 7517) of any type that step-ca takes for a provisioner.

use aws_lc_rs::{
    rand::SystemRandom,
    signature::{self, EcdsaKeyPair, Ed25519KeyPair, RsaEncoding, RsaKeyPair},
};
use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD};
use serde_json::Value;

pub struct SigningKey {
    /// The algorithm's name for a token's `alg` header, such as `ES256`.
    pub algorithm: String,
    pair: Pair,
}

enum Pair {
    Ec(EcdsaKeyPair),
    Ed25519(Ed25519KeyPair),
    Rsa(RsaKeyPair, &'static dyn RsaEncoding),
}

impl SigningKey {
    pub fn from_jwk(jwk: &Value) -> Option<Self> {
        let bytes = |name: &str| BASE64_URL_SAFE_NO_PAD.decode(jwk[name].as_str()?).ok();
        let ec = |curve| {
            let point = [vec![0x04], bytes("x")?, bytes("y")?].concat();
            EcdsaKeyPair::from_private_key_and_public_key(curve, &bytes("d")?, &point).ok().map(Pair::Ec)
        };
        let rsa = |encoding| {
            let numbers = ["n", "e", "d", "p", "q", "dp", "dq", "qi"]
                .map(bytes)
                .into_iter()
                .collect::<Option<Vec<_>>>()?;
            let pkcs1 = yasna::construct_der(|der| {
                der.write_sequence(|der| {
                    der.next().write_u8(0);
                    for number in &numbers {
                        der.next().write_bigint_bytes(number, true);
                    }
                });
            });
            RsaKeyPair::from_der(&pkcs1).ok().map(|pair| Pair::Rsa(pair, encoding))
        };
        let algorithm = match jwk["crv"].as_str() {
            Some("P-256") => "ES256",
            Some("P-384") => "ES384",
            Some("P-521") => "ES512",
            Some("Ed25519") => "EdDSA",
            _ => jwk["alg"].as_str().unwrap_or("RS256"),
        };
        let pair = match algorithm {
            "ES256" => ec(&signature::ECDSA_P256_SHA256_FIXED_SIGNING),
            "ES384" => ec(&signature::ECDSA_P384_SHA384_FIXED_SIGNING),
            "ES512" => ec(&signature::ECDSA_P521_SHA512_FIXED_SIGNING),
            "EdDSA" => {
                Ed25519KeyPair::from_seed_and_public_key(&bytes("d")?, &bytes("x")?).ok().map(Pair::Ed25519)
            }
            "RS256" => rsa(&signature::RSA_PKCS1_SHA256),
            "RS384" => rsa(&signature::RSA_PKCS1_SHA384),
            "RS512" => rsa(&signature::RSA_PKCS1_SHA512),
            "PS256" => rsa(&signature::RSA_PSS_SHA256),
            "PS384" => rsa(&signature::RSA_PSS_SHA384),
            "PS512" => rsa(&signature::RSA_PSS_SHA512),
            _ => None,
        }?;
        Some(Self { algorithm: algorithm.into(), pair })
    }

    pub fn sign(&self, message: &[u8]) -> Option<Vec<u8>> {
        Some(match &self.pair {
            Pair::Ec(pair) => pair.sign(&SystemRandom::new(), message).ok()?.as_ref().to_vec(),
            Pair::Ed25519(pair) => pair.try_sign(message).ok()?.as_ref().to_vec(),
            Pair::Rsa(pair, encoding) => {
                let mut signature = vec![0; pair.public_modulus_len()];
                pair.sign(*encoding, &SystemRandom::new(), message, &mut signature).ok()?;
                signature
            }
        })
    }
}
