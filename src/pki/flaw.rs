//! Why OpenSSL, Go or Java would reject whatever is signed under a CA certificate, and what only stricter clients mind.

use std::fmt;

use jiff::Timestamp;
use x509_parser::extensions::{GeneralName, ParsedExtension, X509Extension};

use super::{
    Cert, Defect,
    signature::{self, BadSignature},
};
use crate::text::quote;

/// A flaw, with the certificate that has it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct FlawedCert {
    pub name: String,
    pub flaw: Flaw,
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Flaw {
    #[error(transparent)]
    Unreadable(#[from] Defect),
    #[error("expired at {0}; renew it")]
    Expired(Timestamp),
    #[error("is not valid until {0}; wait until then, or check the clock of the CA that signed it")]
    NotYetValid(Timestamp),
    #[error("is missing; add `{0}`, as the chain must go up to a self-signed root for OpenSSL to accept it")]
    NoIssuer(String),
    #[error(
        "was signed by another key than that of the `{0}` that is given; add the certificate for that key"
    )]
    OtherKey(String),
    #[error(
        "has the name of its issuer `{0}` in another encoding than the issuer does, which Go rejects; issue it again"
    )]
    IssuerEncoding(String),
    #[error(
        "names its issuer by a serial number or key identifier that another copy of `{0}` has, so OpenSSL does not chain it to this one; issue it again under this one"
    )]
    OtherCopy(String),
    #[error(
        "is not a root, so clients would skip the constraints of the CAs above it; list its root instead"
    )]
    NotARoot,
    #[error("is not a CA: it lacks `basicConstraints = CA:TRUE`")]
    NotACa,
    #[error("may not sign certificates: its key usage lacks `keyCertSign`")]
    KeyUsage,
    #[error("has a `pathlen` that allows no further CA below it; use a CA that may have intermediates")]
    PathLength,
    #[error("has an extended key usage that lacks `serverAuth` or `clientAuth`, and pods need both")]
    ExtendedKeyUsage,
    #[error(
        "has `anyExtendedKeyUsage`, which OpenSSL does not take for `serverAuth` and `clientAuth`; list those two, or leave the extension out"
    )]
    AnyExtendedKeyUsage,
    #[error(
        "has a key that is weak or of an unusual type; use P-256, P-384, P-521, Ed25519, or RSA of 2048 to 8192 bits"
    )]
    Key,
    #[error(transparent)]
    Signature(#[from] BadSignature),
    #[error(
        "has the critical extension {0}, which TLS clients don't know and so reject; issue it again with that not critical"
    )]
    CriticalExtension(String),
    #[error(
        "has critical certificate policies with a notice or a CPS link, which Java rejects; issue it again with them not critical"
    )]
    CriticalQualifiers,
    #[error(
        "has `requireExplicitPolicy`, so Go and Java reject Gatehouse's certificates, which name no policy; use a CA without it"
    )]
    ExplicitPolicy,
    #[error(
        "has name constraints on directory names, which the agent's TLS library rejects; use a CA without those"
    )]
    DirectoryConstraint,
    #[error(
        "has critical name constraints on a type of name that Go does not know, such as a UPN; issue it again with them not critical"
    )]
    UnknownConstraint,
    #[error(
        "has trust settings that rule out TLS; to trust it all the same, convert it with `openssl x509 -clrtrust -clrreject`"
    )]
    Distrusted,

    // Only some clients mind the rest.
    #[error("lacks {0}, so strict clients such as Python 3.13 reject it; issue it again with that")]
    Lacks(&'static str),
    #[error(
        "has a critical extension about policies, so peers that use rustls reject it, as do agents of earlier Gatehouse releases"
    )]
    CriticalPolicy,
    #[error(
        "is a version 1 certificate, which the API server refuses in a ClusterTrustBundle, so it is left out of that"
    )]
    Version1,
}

impl Flaw {
    pub fn of(self, cert: &Cert) -> FlawedCert {
        FlawedCert { name: cert.name(), flaw: self }
    }

    pub fn is_minor(&self) -> bool {
        matches!(self, Self::Lacks(_) | Self::CriticalPolicy | Self::Version1)
    }

    pub fn is_about_time(&self) -> bool {
        matches!(self, Self::Expired(_) | Self::NotYetValid(_))
    }
}

impl fmt::Display for FlawedCert {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let which = if matches!(self.flaw, Flaw::NoIssuer(_)) { "that signed " } else { "" };
        write!(f, "the certificate {which}`{}` {}", quote(&self.name), self.flaw)
    }
}

impl std::error::Error for FlawedCert {}

/// `depth` is the number of CAs between `cert` and a leaf. Clients take much of a root on trust, such as its signature.
pub(super) fn flaws(cert: &Cert, depth: u32, is_root: bool, now: Timestamp) -> Vec<Flaw> {
    let Ok(x509) = cert.x509() else { return vec![Flaw::NotACa] };
    let is_version_1 = is_root && cert.is_version_1();
    let mut flaws = Vec::from_iter(cert.defect().map(Flaw::from));
    flaws.extend((now >= cert.not_after).then_some(Flaw::Expired(cert.not_after)));
    flaws.extend((now < cert.not_before).then_some(Flaw::NotYetValid(cert.not_before)));
    flaws.extend((!x509.is_ca()).then_some(if is_version_1 { Flaw::Version1 } else { Flaw::NotACa }));
    flaws.extend(cert.public_key().is_err().then_some(Flaw::Key));
    flaws.extend(signature::check(&x509).err().filter(|_| !is_root).map(Flaw::from));
    flaws.extend(x509.extensions().iter().filter_map(|it| of_extension(it, depth, is_root)));

    let has = |is_it: fn(&ParsedExtension<'_>) -> bool| {
        x509.extensions().iter().any(|it| is_it(it.parsed_extension()))
    };
    let needed = [
        (has(|it| matches!(it, ParsedExtension::SubjectKeyIdentifier(_))), "a subject key identifier"),
        (
            is_root || has(|it| matches!(it, ParsedExtension::AuthorityKeyIdentifier(_))),
            "an authority key identifier",
        ),
        (has(|it| matches!(it, ParsedExtension::KeyUsage(_))), "a key usage"),
    ];
    flaws.extend(
        needed.into_iter().filter(|(has, _)| !has && !is_version_1).map(|(_, what)| Flaw::Lacks(what)),
    );
    flaws.dedup();
    flaws
}

fn of_extension(extension: &X509Extension<'_>, depth: u32, is_root: bool) -> Option<Flaw> {
    use ParsedExtension as Parsed;

    let critical = extension.critical;
    match extension.parsed_extension() {
        Parsed::BasicConstraints(it) if it.path_len_constraint.is_some_and(|max| max < depth) => {
            Some(Flaw::PathLength)
        }
        Parsed::BasicConstraints(_) => {
            (!critical).then_some(Flaw::Lacks("`critical` on its basic constraints"))
        }
        Parsed::KeyUsage(usage) => (!usage.key_cert_sign()).then_some(Flaw::KeyUsage),
        Parsed::ExtendedKeyUsage(usage) if usage.server_auth && usage.client_auth => None,
        Parsed::ExtendedKeyUsage(usage) => {
            Some(if usage.any { Flaw::AnyExtendedKeyUsage } else { Flaw::ExtendedKeyUsage })
        }
        Parsed::NameConstraints(it) => {
            let subtrees = it.permitted_subtrees.iter().chain(&it.excluded_subtrees).flatten();
            subtrees.into_iter().find_map(|subtree| match subtree.base {
                GeneralName::DNSName(_)
                | GeneralName::IPAddress(_)
                | GeneralName::URI(_)
                | GeneralName::RFC822Name(_) => None,
                GeneralName::DirectoryName(_) => Some(Flaw::DirectoryConstraint),
                _ => critical.then_some(Flaw::UnknownConstraint),
            })
        }
        Parsed::PolicyConstraints(it)
            if !is_root && it.require_explicit_policy.is_some_and(|skip| skip <= depth + 1) =>
        {
            Some(Flaw::ExplicitPolicy)
        }
        Parsed::CertificatePolicies(all)
            if !is_root && critical && all.iter().any(|it| it.policy_qualifiers.is_some()) =>
        {
            Some(Flaw::CriticalQualifiers)
        }
        Parsed::CertificatePolicies(_)
        | Parsed::PolicyConstraints(_)
        | Parsed::PolicyMappings(_)
        | Parsed::InhibitAnyPolicy(_) => (critical && !is_root).then_some(Flaw::CriticalPolicy),
        Parsed::SubjectAlternativeName(_) => None,
        Parsed::CRLDistributionPoints(_) if is_root => None,
        _ => critical.then(|| Flaw::CriticalExtension(extension.oid.to_id_string())),
    }
}
