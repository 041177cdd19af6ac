//! What keeps Go, Java or the API server from reading a certificate at all. One such root can spoil a whole bundle.

use x509_parser::{
    asn1_rs::Tag,
    certificate::X509Certificate,
    oid_registry::{
        OID_EC_P256, OID_KEY_TYPE_EC_PUBLIC_KEY, OID_NIST_EC_P384, OID_NIST_EC_P521, OID_PKCS1_RSAENCRYPTION,
        OID_PKIX_AUTHORITY_INFO_ACCESS, OID_X509_EXT_AUTHORITY_KEY_IDENTIFIER,
        OID_X509_EXT_SUBJECT_KEY_IDENTIFIER,
    },
    x509::AttributeTypeAndValue,
};

use super::Cert;

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Defect {
    #[error(
        "has a negative serial number, which Go and the API server can't read; issue it again with a positive one"
    )]
    NegativeSerial,
    #[error("has an empty subject or issuer, which Java can't read; issue it again with a common name")]
    EmptyName,
    #[error(
        "has a name in an encoding that Go and the API server can't read; issue it again with UTF-8 names"
    )]
    NameEncoding,
    #[error(
        "has a key on a curve, or with parameters, that Go and the API server can't read; use RSA, or a named NIST curve"
    )]
    Key,
    #[error("names two different signature algorithms, which Go and Java refuse; issue it again")]
    TwoAlgorithms,
    #[error("repeats an extension, which Go and Java refuse; issue it again")]
    RepeatedExtension,
    #[error(
        "has the extension {0} malformed, or wrongly marked as critical, which Go and the API server refuse; issue it again"
    )]
    Extension(String),
}

impl Cert {
    pub fn defect(&self) -> Option<Defect> {
        let x509 = self.x509().ok()?;
        let names = [x509.subject(), x509.issuer()];
        let never_critical = [
            OID_X509_EXT_AUTHORITY_KEY_IDENTIFIER,
            OID_X509_EXT_SUBJECT_KEY_IDENTIFIER,
            OID_PKIX_AUTHORITY_INFO_ACCESS,
        ];
        // The arc 2.5.29 has the standard extensions. Go and Java don't look into the others.
        let malformed = x509.extensions().iter().find(|it| {
            it.parsed_extension().error().is_some() && it.oid.to_id_string().starts_with("2.5.29.")
                || it.critical && never_critical.contains(&it.oid)
        });
        Some(match malformed {
            _ if x509.raw_serial().first().is_some_and(|byte| *byte >= 0x80) => Defect::NegativeSerial,
            _ if names.iter().any(|name| name.iter_attributes().next().is_none()) => Defect::EmptyName,
            _ if !names.iter().flat_map(|name| name.iter_attributes()).all(is_text) => Defect::NameEncoding,
            _ if !has_readable_key(&x509) => Defect::Key,
            _ if x509.signature != x509.signature_algorithm => Defect::TwoAlgorithms,
            _ if x509.extensions_map().is_err() => Defect::RepeatedExtension,
            Some(extension) => Defect::Extension(extension.oid.to_id_string()),
            None => return None,
        })
    }
}

fn is_text(attribute: &AttributeTypeAndValue<'_>) -> bool {
    let bytes = attribute.attr_value().data;
    match attribute.attr_value().tag() {
        Tag::Utf8String => str::from_utf8(bytes).is_ok(),
        Tag::PrintableString => {
            bytes.iter().all(|c| c.is_ascii_alphanumeric() || b" '()+,-./:=?*&".contains(c))
        }
        Tag::Ia5String | Tag::NumericString => bytes.is_ascii(),
        tag => [Tag::T61String, Tag::BmpString].contains(&tag),
    }
}

/// A key of a type that they don't know is skipped, and does no harm.
fn has_readable_key(x509: &X509Certificate<'_>) -> bool {
    let key = &x509.public_key().algorithm;
    let parameters = key.parameters.as_ref();
    if key.algorithm == OID_KEY_TYPE_EC_PUBLIC_KEY {
        let curve = parameters.filter(|it| it.tag() == Tag::Oid).and_then(|it| it.as_oid().ok());
        curve.is_some_and(|curve| [OID_EC_P256, OID_NIST_EC_P384, OID_NIST_EC_P521].contains(&curve))
    } else {
        key.algorithm != OID_PKCS1_RSAENCRYPTION || parameters.is_some_and(|it| it.tag() == Tag::Null)
    }
}
