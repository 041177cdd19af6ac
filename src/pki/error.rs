//! Why key material was refused, worded for whoever supplied it. No message quotes the material.

use std::fmt::Display;

use jiff::Timestamp;

use super::{FlawedCert, InvalidName, Name};
use crate::text::quote;

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum PkiError {
    #[error("{place}: {source}")]
    Within { place: String, source: Box<Self> },
    #[error("a PEM block is cut off or malformed")]
    MalformedPem,
    #[error("no PEM block `{0}` found")]
    NoPemBlock(&'static str),
    #[error("a PEM block does not hold an X.509 certificate")]
    NotACertificate,
    #[error("it holds no certificate as PEM, DER or PKCS#7")]
    NoCertificates,
    #[error("the key is encrypted; decrypt it with `openssl pkey`")]
    EncryptedKey,
    #[error("not an EC (P-256, P-384, P-521), Ed25519 or RSA key of 2048 bits or more")]
    UnsupportedKey,
    #[error(transparent)]
    Weak(#[from] Weakness),
    #[error(transparent)]
    Request(#[from] BadRequest),
    #[error(transparent)]
    Name(#[from] InvalidName),
    #[error(transparent)]
    Ca(#[from] BadCa),
    #[error(transparent)]
    Layout(#[from] BadLayout),
    #[error("the validity period is out of range")]
    ValidityOutOfRange,
    #[error("the system's random number generator failed")]
    NoRandomness,
    #[error(transparent)]
    Encoding(#[from] rcgen::Error),
}

/// The material is well-formed, and only too weak.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum Weakness {
    #[error("the RSA key has {0} bits; use 2048 to 8192")]
    RsaSize(usize),
    #[error("the key is weak or of an unknown type; use P-256, P-384, P-521, Ed25519 or RSA")]
    KeyType,
    #[error("the request is signed with SHA-1; use SHA-256")]
    Sha1,
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum BadRequest {
    #[error("the PEM block does not hold a PKCS#10 request")]
    NotPkcs10,
    #[error("the request's signature does not verify")]
    Signature,
    #[error("the subject holds text that is not UTF-8")]
    SubjectEncoding,
    #[error("the request repeats an attribute")]
    RepeatedAttribute,
    #[error("an extension is malformed")]
    MalformedExtension,
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum BadCa {
    #[error("there is no CA certificate")]
    Empty,
    #[error("the key does not belong to any of the certificates")]
    WrongKey,
    #[error(
        "none of the certificates is for the key of the request; run `gatehouse ca request` again, and have that CSR signed"
    )]
    NotRequested,
    #[error(transparent)]
    Flawed(#[from] FlawedCert),
    #[error("each certificate must be followed by the one that signed it")]
    Order,
    #[error("the chain does not lead to any of the root certificates")]
    NoRoot,
    #[error("no pod could reach the operator: {0}")]
    ExcludesAuthority(#[source] Box<OutsideConstraints>),
    #[error("a trial certificate from it does not verify with rustls, the agent's TLS library: {}", explain(.0))]
    Trial(#[source] Box<webpki::Error>),
    #[error("the CA expired at {0}")]
    Expired(Timestamp),
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum OutsideConstraints {
    #[error("`{}` is outside the CA's name constraints, which permit only {permitted}", quote(&.name.to_string()))]
    NotPermitted { name: Name, permitted: String },
    #[error("`{}` is outside the CA's name constraints, which exclude {excluded}", quote(&.name.to_string()))]
    Excluded { name: Name, excluded: String },
}

/// A stored CA whose parts don't make up a format that this release reads.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum BadLayout {
    #[error("the key `{0}` is missing")]
    Missing(String),
    #[error("it has format `{0:.8}`, but this release reads only formats 1 and 2")]
    Format(String),
    #[error("{0}: not an RFC 3339 time")]
    Time(&'static str),
    #[error("{0}.key does not belong to {0}.crt")]
    WrongKey(&'static str),
    #[error("{0} can't be read")]
    Entry(&'static str),
    #[error("it holds both a next and a previous root")]
    TwoStages,
    #[error("intermediate.crt is not signed by root.crt")]
    ForeignIntermediate,
}

impl PkiError {
    /// Says which file or Secret key held the material.
    pub fn within(self, place: impl Display) -> Self {
        Self::Within { place: place.to_string(), source: Box::new(self) }
    }
}

/// The causes that have a fix are found before the trial, so these are rare.
fn explain(error: &webpki::Error) -> String {
    match error {
        webpki::Error::NameConstraintViolation => {
            "a CA in the chain has a name outside the constraints of one above it; issue it again without that name".into()
        }
        _ => format!("it can't read a certificate in the chain (its code is {error}); `openssl verify -x509_strict` may say why"),
    }
}
