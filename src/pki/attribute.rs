//! The O and OU of a certificate's subject, which servers read as users and groups.

use std::{fmt, str::FromStr};

use x509_parser::{
    oid_registry::{OID_X509_ORGANIZATION_NAME, OID_X509_ORGANIZATIONAL_UNIT},
    x509::{AttributeTypeAndValue, X509Name},
};
use yasna::models::ObjectIdentifier;

use crate::text::quote;

/// No server that we know of reads more.
pub const MAX_ATTRIBUTES: usize = 16;
/// RFC 5280 sets this limit.
const MAX_LENGTH: usize = 64;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Attribute {
    is_unit: bool,
    value: String,
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("`{text}` can't be in a subject: {advice}")]
pub struct InvalidAttribute {
    text: String,
    advice: &'static str,
}

impl Attribute {
    /// Reads a list such as `O=Example\, Inc., OU=shop`.
    pub fn list(text: &str) -> impl Iterator<Item = Result<Self, InvalidAttribute>> {
        let mut is_escaped = false;
        let is_separator = move |c| !std::mem::replace(&mut is_escaped, c == '\\') && c == ',';
        text.split(is_separator).filter(|item| !item.trim().is_empty()).map(str::parse)
    }

    pub fn organization(value: &str) -> Result<Self, InvalidAttribute> {
        Self { is_unit: false, value: value.into() }.checked()
    }

    pub fn unit(value: &str) -> Result<Self, InvalidAttribute> {
        Self { is_unit: true, value: value.into() }.checked()
    }

    pub fn is_unit(&self) -> bool {
        self.is_unit
    }

    pub fn value(&self) -> &str {
        &self.value
    }

    /// Every O and OU in the name.
    pub(super) fn all_of(name: &X509Name<'_>) -> Vec<Result<Self, InvalidAttribute>> {
        let read = |it: &AttributeTypeAndValue<'_>| match (it.attr_type(), it.as_str().ok()?) {
            (oid, value) if *oid == OID_X509_ORGANIZATION_NAME => Some(Self::organization(value)),
            (oid, value) if *oid == OID_X509_ORGANIZATIONAL_UNIT => Some(Self::unit(value)),
            _ => None,
        };
        name.iter_attributes().filter_map(read).collect()
    }

    /// The DER of a subject with these attributes, followed by the common name.
    pub(super) fn subject(attributes: &[Self], common_name: Option<&str>) -> Vec<u8> {
        let parts = attributes.iter().map(|it| (if it.is_unit { 11 } else { 10 }, it.value()));
        yasna::construct_der(|der| {
            der.write_sequence(|name| {
                for (arc, value) in parts.chain(common_name.map(|name| (3, name))) {
                    name.next().write_set(|set| {
                        set.next().write_sequence(|pair| {
                            pair.next().write_oid(&ObjectIdentifier::from_slice(&[2, 5, 4, arc]));
                            pair.next().write_utf8_string(value);
                        });
                    });
                }
            });
        })
    }

    fn checked(self) -> Result<Self, InvalidAttribute> {
        let Self { value, .. } = &self;
        let advice = if !(1..=MAX_LENGTH).contains(&value.chars().count()) {
            "a value has 1 to 64 characters"
        } else if value.contains(|c: char| c.is_control() || c == '\\') || value.trim() != value {
            "a value has no control character or backslash, and no space at either end"
        } else if value.to_ascii_lowercase().starts_with("system:") {
            "Kubernetes reserves names that start with `system:`"
        } else {
            return Ok(self);
        };
        Err(InvalidAttribute { text: quote(&self.to_string()).to_string(), advice })
    }
}

impl FromStr for Attribute {
    type Err = InvalidAttribute;

    fn from_str(text: &str) -> Result<Self, InvalidAttribute> {
        let (key, value) = text.split_once('=').unwrap_or_default();
        let value = value.trim().replace(r"\,", ",");
        match &*key.trim().to_ascii_uppercase() {
            "O" => Self::organization(&value),
            "OU" => Self::unit(&value),
            _ => Err(InvalidAttribute {
                text: quote(text.trim()).to_string(),
                advice: r"write `O=...` or `OU=...`, and `\,` for a comma in a value",
            }),
        }
    }
}

impl fmt::Display for Attribute {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}={}", if self.is_unit { "OU" } else { "O" }, self.value.replace(',', r"\,"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_list_reads_back_as_it_is_written() {
        let read: Vec<_> =
            Attribute::list(r" o = Example\, Inc. ,OU=a=b,, OU=ü,").map(Result::unwrap).collect();
        assert_eq!(read.iter().map(Attribute::value).collect::<Vec<_>>(), ["Example, Inc.", "a=b", "ü"]);
        assert_eq!(
            read.iter().map(ToString::to_string).collect::<Vec<_>>(),
            [r"O=Example\, Inc.", "OU=a=b", "OU=ü"]
        );
    }

    #[test]
    fn refuses_with_the_cause() {
        for (text, cause) in [
            ("O=Example, Inc.", "for a comma"),
            ("CN=admin", "write `O=...`"),
            ("O=", "1 to 64"),
            ("OU=a\0b", "control character"),
            ("O=System:masters", "reserves"),
        ] {
            let error = Attribute::list(text).find_map(Result::err).unwrap().to_string();
            assert!(error.contains(cause), "{text}: {error}");
        }
    }
}
