//! Signatures, and the algorithms that they are made with.

use aws_lc_rs::signature::{RSA_PKCS1_2048_8192_SHA1_FOR_LEGACY_USE_ONLY, UnparsedPublicKey};
use webpki::ALL_VERIFICATION_ALGS;
use x509_parser::{
    certificate::X509Certificate, signature_algorithm::SignatureAlgorithm, x509::SubjectPublicKeyInfo,
};

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum BadSignature {
    #[error("is signed with {0}, which Go rejects; have it signed with SHA-256, by RSA or ECDSA")]
    Algorithm(String),
    #[error(
        "is signed with RSA-PSS whose salt or mask does not match its hash, which Go rejects; sign it with `-sigopt rsa_pss_saltlen:digest`, or without PSS"
    )]
    Pss,
}

/// Accepts any algorithm that a TLS peer does, and also SHA-1 with RSA, which many old roots are self-signed with.
pub(super) fn is_signature(signature: &[u8], message: &[u8], signer: &SubjectPublicKeyInfo<'_>) -> bool {
    let key = &signer.subject_public_key.data;
    ALL_VERIFICATION_ALGS.iter().any(|algorithm| algorithm.verify_signature(key, message, signature).is_ok())
        || UnparsedPublicKey::new(&RSA_PKCS1_2048_8192_SHA1_FOR_LEGACY_USE_ONLY, key)
            .verify(message, signature)
            .is_ok()
}

/// Whether OpenSSL, Go and Java all accept the algorithm.
pub(super) fn check(x509: &X509Certificate<'_>) -> Result<(), BadSignature> {
    if let Ok(SignatureAlgorithm::RSASSA_PSS(pss)) = SignatureAlgorithm::try_from(&x509.signature_algorithm) {
        let hash = pss.hash_algorithm_oid();
        let length = match hash.to_id_string().as_str() {
            "2.16.840.1.101.3.4.2.1" => 32,
            "2.16.840.1.101.3.4.2.2" => 48,
            "2.16.840.1.101.3.4.2.3" => 64,
            _ => return Err(BadSignature::Algorithm("RSA-PSS and a weak hash".into())),
        };
        let is_usual =
            pss.salt_length() == length && pss.mask_gen_algorithm().is_ok_and(|mask| mask.hash == *hash);
        return if is_usual { Ok(()) } else { Err(BadSignature::Pss) };
    }
    let oid = x509.signature_algorithm.algorithm.to_id_string();
    Err(BadSignature::Algorithm(match oid.as_str() {
        // These are RSA and ECDSA with SHA-256, SHA-384 and SHA-512, and Ed25519.
        "1.2.840.113549.1.1.11"
        | "1.2.840.113549.1.1.12"
        | "1.2.840.113549.1.1.13"
        | "1.2.840.10045.4.3.2"
        | "1.2.840.10045.4.3.3"
        | "1.2.840.10045.4.3.4"
        | "1.3.101.112" => return Ok(()),
        "1.2.840.113549.1.1.5" | "1.3.14.3.2.29" | "1.2.840.10045.4.1" => "SHA-1".into(),
        "1.2.840.113549.1.1.4" => "MD5".into(),
        _ => format!("the algorithm {oid}"),
    }))
}

/// Whether [`is_signature`] knows the algorithm.
pub(super) fn can_verify(x509: &X509Certificate<'_>) -> bool {
    check(x509).is_ok()
        || x509.signature_algorithm.algorithm == x509_parser::oid_registry::OID_PKCS1_SHA1WITHRSA
}
