//! Key pairs, and the check that a public key is strong enough to certify.

use std::{fmt, sync::Arc};

use aws_lc_rs::{hmac, rand::SystemRandom, signature::Ed25519KeyPair};
use rcgen::{KeyPair, PublicKeyData, RsaKeySize, SignatureAlgorithm, SigningKey};
use rustls::pki_types::{PrivateKeyDer, PrivatePkcs8KeyDer};
use x509_parser::{prelude::FromDer, public_key, x509::SubjectPublicKeyInfo};

use super::{PkiError, error::Weakness, pem_blocks, pem_encode};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum KeyType {
    #[default]
    #[value(alias = "ec")]
    EcP256,
    EcP384,
    #[value(name = "rsa-2048", alias = "rsa")]
    Rsa2048,
    #[value(name = "rsa-3072")]
    Rsa3072,
    #[value(name = "rsa-4096")]
    Rsa4096,
    Ed25519,
}

/// A private key that is cheap to clone and never shows in logs.
#[derive(Clone)]
pub struct PrivateKey(Arc<(KeyPair, PrivateKeyDer<'static>)>);

/// A public key of a type and size that Gatehouse certifies.
#[derive(Debug)]
pub struct PublicKey(rcgen::SubjectPublicKeyInfo);

impl PrivateKey {
    pub fn generate(key_type: KeyType) -> Result<Self, PkiError> {
        let rsa = |size| KeyPair::generate_rsa_for(&rcgen::PKCS_RSA_SHA256, size);
        let pair = match key_type {
            KeyType::EcP256 => KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256),
            KeyType::EcP384 => KeyPair::generate_for(&rcgen::PKCS_ECDSA_P384_SHA384),
            KeyType::Rsa2048 => rsa(RsaKeySize::_2048),
            KeyType::Rsa3072 => rsa(RsaKeySize::_3072),
            KeyType::Rsa4096 => rsa(RsaKeySize::_4096),
            // rcgen would write PKCS#8 version 2, which OpenSSL 3.0 can't read.
            KeyType::Ed25519 => Ed25519KeyPair::generate_pkcs8v1(&SystemRandom::new())
                .map_err(|_| rcgen::Error::KeyGenerationUnavailable)
                .and_then(|der| KeyPair::try_from(der.as_ref())),
        }?;
        let der = PrivatePkcs8KeyDer::from(pair.serialize_der()).into();
        Ok(Self(Arc::new((pair, der))))
    }

    /// Reads PKCS#8, SEC1 or PKCS#1.
    pub fn from_pem(pem: &[u8]) -> Result<Self, PkiError> {
        let block = pem_blocks(pem, "PRIVATE KEY")?.swap_remove(0);
        if block.tag().starts_with("ENCRYPTED") || block.headers().get("DEK-Info").is_some() {
            return Err(PkiError::EncryptedKey);
        }
        let der = PrivateKeyDer::try_from(block.into_contents()).map_err(|_| PkiError::UnsupportedKey)?;
        let pair = KeyPair::try_from(&der).map_err(|_| PkiError::UnsupportedKey)?;
        Ok(Self(Arc::new((pair, der))))
    }

    pub fn to_pem(&self) -> String {
        let label = match self.der() {
            PrivateKeyDer::Pkcs1(_) => "RSA PRIVATE KEY",
            PrivateKeyDer::Sec1(_) => "EC PRIVATE KEY",
            _ => "PRIVATE KEY",
        };
        pem_encode(label, self.der().secret_der())
    }

    pub fn der(&self) -> &PrivateKeyDer<'static> {
        &self.0.1
    }

    pub(super) fn public(&self) -> Result<PublicKey, PkiError> {
        Ok(PublicKey(rcgen::SubjectPublicKeyInfo::from_der(&self.subject_public_key_info())?))
    }

    /// Derives a symmetric key for `purpose`. Every holder of this private key derives the same one.
    pub fn derive(&self, purpose: &str) -> hmac::Tag {
        hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, self.der().secret_der()), purpose.as_bytes())
    }
}

impl PublicKeyData for PrivateKey {
    fn der_bytes(&self) -> &[u8] {
        self.0.0.der_bytes()
    }

    fn algorithm(&self) -> &'static SignatureAlgorithm {
        self.0.0.algorithm()
    }
}

impl SigningKey for PrivateKey {
    fn sign(&self, message: &[u8]) -> Result<Vec<u8>, rcgen::Error> {
        self.0.0.sign(message)
    }
}

impl PartialEq for PrivateKey {
    fn eq(&self, other: &Self) -> bool {
        self.der_bytes() == other.der_bytes()
    }
}

impl fmt::Debug for PrivateKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("PrivateKey(..)")
    }
}

impl PublicKey {
    /// Reads a SubjectPublicKeyInfo.
    pub fn from_der(der: &[u8]) -> Result<Self, PkiError> {
        let (_, info) = SubjectPublicKeyInfo::from_der(der).map_err(|_| Weakness::KeyType)?;
        Self::from_x509(&info)
    }

    pub(super) fn from_x509(info: &SubjectPublicKeyInfo<'_>) -> Result<Self, PkiError> {
        if let Ok(public_key::PublicKey::RSA(rsa)) = info.parsed() {
            let mut modulus = rsa.modulus.iter().skip_while(|&&byte| byte == 0);
            let top = modulus.next().map_or(0, |byte| 8 - byte.leading_zeros() as usize);
            let bits = top + 8 * modulus.count();
            if !(2048..=8192).contains(&bits) {
                return Err(Weakness::RsaSize(bits).into());
            }
        }
        rcgen::SubjectPublicKeyInfo::from_der(info.raw).map(Self).map_err(|_| Weakness::KeyType.into())
    }

    pub fn is_rsa(&self) -> bool {
        [&rcgen::PKCS_RSA_SHA256, &rcgen::PKCS_RSA_SHA384, &rcgen::PKCS_RSA_SHA512]
            .contains(&self.algorithm())
    }
}

impl PublicKeyData for PublicKey {
    fn der_bytes(&self) -> &[u8] {
        self.0.der_bytes()
    }

    fn algorithm(&self) -> &'static SignatureAlgorithm {
        self.0.algorithm()
    }
}
