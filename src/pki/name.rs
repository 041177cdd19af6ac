//! The names that a certificate can carry, each in one canonical spelling.

use std::{fmt, net::IpAddr, str::FromStr};

use url::Url;
use x509_parser::extensions::GeneralName;

use super::Attribute;
use crate::text::quote;

/// Public CAs have the same limit, and a certificate with this many SANs still fits in one TLS record.
pub const MAX_SANS: usize = 100;
/// RFC 5280 sets this limit. A longer name is left out of the subject, and must be among the SANs.
pub const MAX_COMMON_NAME: usize = 64;
const MAX_URI_LEN: usize = 2048;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Name {
    /// A DNS name in lower case, with no dot at either end. Only the first label may be `*`.
    Dns(String),
    Ip(IpAddr),
    Uri(String),
    Email(String),
}

/// Who a certificate says that its holder is.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Subject {
    /// The common name as it was written, because servers that authorize by common name compare it exactly.
    pub common_name: String,
    pub sans: Vec<Name>,
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum InvalidName {
    #[error("`{text}` is not a valid name: {advice}")]
    Syntax { text: String, advice: &'static str },
    #[error("an IP address SAN has the wrong length")]
    AddressLength,
    #[error("a SAN is not a DNS name, IP address, URI or email address")]
    UnsupportedType,
    #[error("`{0}` is given as the wrong type of SAN")]
    WrongType(Name),
}

impl FromStr for Name {
    type Err = InvalidName;

    /// Reads `text` as the first type that fits: an IP address, a URI, an email address or a DNS name.
    fn from_str(text: &str) -> Result<Self, InvalidName> {
        if let Ok(ip) = text.trim_matches('.').parse::<IpAddr>() {
            return Ok(Self::Ip(ip.to_canonical()));
        }
        let parsed = if !text.bytes().all(|c| c.is_ascii_graphic()) {
            Err(
                "it holds a space or a character outside ASCII; separate names with commas, and write international names in punycode",
            )
        } else if text.contains(':') {
            uri(text).map(Self::Uri)
        } else if let Some((user, host)) = text.split_once('@') {
            email(user, host).map(Self::Email)
        } else {
            dns(text).map(Self::Dns)
        };
        parsed.map_err(|advice| InvalidName::Syntax { text: quote(text).to_string(), advice })
    }
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Dns(text) | Self::Uri(text) | Self::Email(text) => f.write_str(text),
            Self::Ip(ip) => ip.fmt(f),
        }
    }
}

impl fmt::Display for Subject {
    /// Writes the common name, then the SANs.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "CN={}", self.common_name)?;
        self.sans.iter().try_for_each(|san| write!(f, ",{san}"))
    }
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("a certificate with a SPIFFE ID and another URI is not a valid SVID; keep only one of the URIs")]
pub struct NotAnSvid;

impl Subject {
    /// The names as they are displayed, followed by these attributes.
    pub fn with(&self, attributes: &[Attribute]) -> String {
        attributes.iter().fold(self.to_string(), |text, attribute| format!("{text},{attribute}"))
    }

    pub fn check_svid(&self) -> Result<(), NotAnSvid> {
        let uris =
            || self.sans.iter().filter_map(|san| if let Name::Uri(uri) = san { Some(uri) } else { None });
        if uris().count() > 1 && uris().any(|uri| uri.starts_with("spiffe://")) {
            Err(NotAnSvid)
        } else {
            Ok(())
        }
    }
}

impl Name {
    /// The most bytes that the name takes in a certificate.
    pub fn size(&self) -> usize {
        match self {
            Self::Dns(text) | Self::Uri(text) | Self::Email(text) => text.len(),
            Self::Ip(_) => 16,
        }
    }

    /// The DNS name or address inside a URI or an email address.
    pub fn host(&self) -> Option<Self> {
        match self {
            Self::Dns(_) | Self::Ip(_) => None,
            Self::Uri(uri) => Self::host_of(&Url::parse(uri).ok()?),
            Self::Email(email) => email.split_once('@')?.1.parse().ok(),
        }
    }

    pub fn host_of(url: &Url) -> Option<Self> {
        url.host_str()?.trim_matches(['[', ']']).parse().ok()
    }

    pub fn is_loopback(&self) -> bool {
        match self {
            Self::Dns(name) => name == "localhost",
            Self::Ip(ip) => ip.is_loopback(),
            Self::Uri(_) | Self::Email(_) => false,
        }
    }

    /// Whether a client that wants `other` accepts a certificate with this name.
    pub fn covers(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Dns(ours), Self::Dns(theirs)) if ours.starts_with("*.") => {
                theirs.split_once('.').map(|(_, parent)| parent) == ours.strip_prefix("*.")
            }
            _ => self == other,
        }
    }

    pub(super) fn from_x509(san: &GeneralName<'_>) -> Result<Self, InvalidName> {
        let name = match *san {
            GeneralName::DNSName(text) | GeneralName::URI(text) | GeneralName::RFC822Name(text) => {
                text.parse()?
            }
            GeneralName::IPAddress(bytes) => <[u8; 4]>::try_from(bytes)
                .map(IpAddr::from)
                .or_else(|_| <[u8; 16]>::try_from(bytes).map(IpAddr::from))
                .map(|ip| Self::Ip(ip.to_canonical()))
                .map_err(|_| InvalidName::AddressLength)?,
            _ => return Err(InvalidName::UnsupportedType),
        };
        match (san, &name) {
            (GeneralName::DNSName(_), Self::Dns(_))
            | (GeneralName::URI(_), Self::Uri(_))
            | (GeneralName::RFC822Name(_), Self::Email(_))
            | (GeneralName::IPAddress(_), _) => Ok(name),
            _ => Err(InvalidName::WrongType(name)),
        }
    }

    pub(super) fn to_san(&self) -> Result<rcgen::SanType, rcgen::Error> {
        Ok(match self {
            Self::Dns(text) => rcgen::SanType::DnsName(text.as_str().try_into()?),
            Self::Uri(text) => rcgen::SanType::URI(text.as_str().try_into()?),
            Self::Email(text) => rcgen::SanType::Rfc822Name(text.as_str().try_into()?),
            Self::Ip(ip) => rcgen::SanType::IpAddress(*ip),
        })
    }
}

fn dns(text: &str) -> Result<String, &'static str> {
    let name = text.trim_matches('.').to_ascii_lowercase();
    let labels = name.strip_prefix("*.").unwrap_or(&name);
    if labels.contains('*') {
        return Err("`*` may only be the whole first label, as in `*.example.com`");
    }
    if name.len() > 253 || labels.split('.').any(|label| label.is_empty() || label.len() > 63) {
        return Err("a DNS name has at most 253 characters, in labels of 1 to 63");
    }
    if !labels.bytes().all(|c| c.is_ascii_alphanumeric() || b"-_.".contains(&c)) {
        return Err("a DNS name holds only letters, digits, `-`, `_` and dots");
    }
    // Some clients would read `010.96.0.1` as an address that the policy never saw.
    if labels.rsplit('.').next().is_some_and(|last| last.bytes().all(|c| c.is_ascii_digit())) {
        return Err("it ends in a number but is not an IP address");
    }
    Ok(name)
}

fn email(user: &str, host: &str) -> Result<String, &'static str> {
    if user.is_empty() || user.len() > 64 || host.contains('*') {
        return Err("an email address looks like `user@example.com`");
    }
    Ok(format!("{user}@{}", dns(host)?))
}

fn uri(text: &str) -> Result<String, &'static str> {
    if text.len() > MAX_URI_LEN {
        return Err("a URI has at most 2048 characters");
    }
    if text.split_once(':').is_some_and(|(_, rest)| rest.bytes().all(|c| c.is_ascii_digit())) {
        return Err("a certificate names a host, not a port; leave out the colon and what follows");
    }
    let url = Url::parse(text).map_err(|_| "it holds a colon but is neither a URI nor an IPv6 address")?;
    // Parsers disagree on where the host ends once a backslash is involved.
    if text.contains('\\') || (url.has_host() && Name::host_of(&url).is_none()) {
        return Err("the URI's host is not a DNS name or an IP address");
    }
    match url.scheme() {
        "system" => Err("Kubernetes reserves names that start with `system:`"),
        "spiffe" if !is_canonical_spiffe_id(text) => Err(
            "a SPIFFE ID looks like `spiffe://example.org/path`: a lower-case domain, and no port, query, escape or dot segment",
        ),
        _ => Ok(text.to_owned()),
    }
}

/// With one spelling for each ID, the policy can compare them as text.
fn is_canonical_spiffe_id(text: &str) -> bool {
    let Some((domain, path)) = text.strip_prefix("spiffe://").and_then(|rest| rest.split_once('/')) else {
        return false;
    };
    let plain = |part: &str| part.bytes().all(|c| c.is_ascii_alphanumeric() || b"-_.".contains(&c));
    plain(domain)
        && dns(domain).is_ok_and(|canonical| canonical == domain)
        && path.split('/').all(|segment| !matches!(segment, "" | "." | "..") && plain(segment))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_kind_has_one_spelling() {
        let parse = |text: &str| text.parse::<Name>().unwrap();
        assert_eq!(parse(".DB.Shop.svc."), Name::Dns("db.shop.svc".into()));
        assert_eq!(parse("::ffff:10.96.0.1"), Name::Ip([10, 96, 0, 1].into()));
        assert_eq!(parse("10.96.0.1."), Name::Ip([10, 96, 0, 1].into()));
        assert_eq!(parse("Ops@Example.COM"), Name::Email("Ops@example.com".into()));
        assert_eq!(parse("urn:shop:db"), Name::Uri("urn:shop:db".into()));
    }

    #[test]
    fn malformed_names_are_refused_with_the_cause() {
        for (text, cause) in [
            ("a b", "commas"),
            ("bücher.example", "punycode"),
            ("a..b", "labels of 1 to 63"),
            ("a.*.b", "whole first label"),
            ("*", "whole first label"),
            ("010.96.0.1", "not an IP address"),
            ("db.shop.svc:5432", "not a port"),
            ("system:masters", "reserves"),
            ("x://db.%62illing.svc", "host"),
            ("spiffe://cluster.local/ns/a/../b", "dot segment"),
            ("SPIFFE://cluster.local/ns/b", "lower-case"),
            ("@example.com", "user@example.com"),
        ] {
            let error = text.parse::<Name>().unwrap_err().to_string();
            assert!(error.contains(cause), "{text}: {error}");
        }
    }
}
