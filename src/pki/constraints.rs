//! The name constraints of a CA and of those above it (RFC 5280, 4.2.1.10).

use std::{fmt, net::IpAddr};

use ipnet::IpNet;
use x509_parser::extensions::{GeneralName, GeneralSubtree};

use super::{Cert, Name, OutsideConstraints};
use crate::text::summarize;

/// A name must pass each CA's constraints.
#[derive(Clone, Debug, Default)]
pub struct NameConstraints(Vec<CaConstraints>);

#[derive(Clone, Debug)]
struct CaConstraints {
    permitted: Vec<Subtree>,
    excluded: Vec<Subtree>,
}

#[derive(Clone, Debug)]
enum Subtree {
    Dns(String),
    Ip(IpNet),
    Uri(String),
    Email(String),
}

impl NameConstraints {
    pub(super) fn of<'a>(cas: impl IntoIterator<Item = &'a Cert>) -> Self {
        let subtrees = |list: &Option<Vec<GeneralSubtree<'_>>>| {
            list.iter().flatten().filter_map(|subtree| Subtree::new(&subtree.base)).collect()
        };
        let read = |ca: &Cert| {
            let x509 = ca.x509().ok()?;
            let found = x509.name_constraints().ok()??.value;
            Some(CaConstraints {
                permitted: subtrees(&found.permitted_subtrees),
                excluded: subtrees(&found.excluded_subtrees),
            })
        };
        Self(cas.into_iter().filter_map(read).collect())
    }

    /// A name that can't be read does not pass, since another parser may see an excluded one in it.
    pub(super) fn permit_names_of(&self, cert: &Cert) -> bool {
        let passes = |san| Name::from_x509(san).is_ok_and(|name| self.check(&name).is_ok());
        let Ok(x509) = cert.x509() else { return false };
        let sans = x509.subject_alternative_name().map(|sans| sans.map(|it| &it.value.general_names));
        self.0.is_empty() || sans.is_ok_and(|sans| sans.into_iter().flatten().all(passes))
    }

    pub fn check(&self, name: &Name) -> Result<(), OutsideConstraints> {
        for CaConstraints { permitted, excluded } in &self.0 {
            if let Some(subtree) = excluded.iter().find(|subtree| subtree.excludes(name)) {
                return Err(OutsideConstraints::Excluded {
                    name: name.clone(),
                    excluded: subtree.to_string(),
                });
            }
            // A type of name that the list does not mention is unconstrained.
            let of_its_type: Vec<_> =
                permitted.iter().filter(|subtree| subtree.contains(name).is_some()).collect();
            if !of_its_type.is_empty()
                && of_its_type.iter().all(|subtree| subtree.contains(name) == Some(false))
            {
                return Err(OutsideConstraints::NotPermitted {
                    name: name.clone(),
                    permitted: summarize(&of_its_type, ", "),
                });
            }
        }
        Ok(())
    }
}

impl Subtree {
    fn new(base: &GeneralName<'_>) -> Option<Self> {
        let address = |bytes: &[u8]| {
            <[u8; 4]>::try_from(bytes)
                .map(IpAddr::from)
                .or_else(|_| <[u8; 16]>::try_from(bytes).map(IpAddr::from))
                .ok()
        };
        Some(match base {
            GeneralName::DNSName(domain) => Self::Dns(domain.to_ascii_lowercase()),
            GeneralName::URI(host) => Self::Uri(host.to_ascii_lowercase()),
            GeneralName::RFC822Name(host) => Self::Email(host.to_ascii_lowercase()),
            GeneralName::IPAddress(bytes) => {
                let (network, mask) = bytes.split_at(bytes.len() / 2);
                Self::Ip(IpNet::with_netmask(address(network)?, address(mask)?).ok()?)
            }
            _ => return None,
        })
    }

    /// Where clients differ, the one that excludes more decides.
    fn excludes(&self, name: &Name) -> bool {
        let is_also_meant = match (self, name) {
            // A wildcard stands for names that it does not spell out.
            (Self::Dns(domain), _) => name.covers(&Name::Dns(domain.clone())),
            // Go takes a host to mean its subdomains too.
            (Self::Uri(domain), Name::Uri(_)) | (Self::Email(domain), Name::Email(_)) => {
                name.host().is_some_and(|host| host.to_string().ends_with(&format!(".{domain}")))
            }
            _ => false,
        };
        is_also_meant || self.contains(name) == Some(true)
    }

    /// Returns `None` if `name` is of a different type than the subtree.
    fn contains(&self, name: &Name) -> Option<bool> {
        // A pattern with a leading dot matches only subdomains.
        let is_host = |pattern: &str, host: &str| {
            if pattern.starts_with('.') { host.ends_with(pattern) } else { host == pattern }
        };
        let host = || name.host().map(|host| host.to_string()).unwrap_or_default();
        match (self, name) {
            (Self::Dns(domain), Name::Dns(dns)) => {
                Some(domain.is_empty() || is_host(domain, dns) || dns.ends_with(&format!(".{domain}")))
            }
            (Self::Ip(network), Name::Ip(ip)) => Some(network.contains(ip)),
            (Self::Uri(pattern), Name::Uri(_)) => Some(is_host(pattern, &host())),
            (Self::Email(pattern), Name::Email(email)) => {
                Some(pattern.eq_ignore_ascii_case(email) || is_host(pattern, &host()))
            }
            _ => None,
        }
    }
}

impl fmt::Display for Subtree {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Dns(text) | Self::Uri(text) | Self::Email(text) => write!(f, "`{text}`"),
            Self::Ip(network) => write!(f, "`{network}`"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_must_be_permitted_and_not_excluded() {
        let dns = |domain: &str| Subtree::Dns(domain.into());
        let constraints = NameConstraints(vec![
            CaConstraints {
                permitted: vec![dns("svc"), dns(".example.com"), Subtree::Uri("cluster.local".into())],
                excluded: vec![dns("db.billing.svc"), Subtree::Uri("example.com".into())],
            },
            CaConstraints {
                permitted: vec![Subtree::Ip("10.0.0.0/8".parse().unwrap())],
                excluded: vec![Subtree::Email(".org".into()), Subtree::Email("example.net".into())],
            },
        ]);
        for (name, refusal) in [
            ("web.shop.svc", ""),
            ("*.shop.svc", ""),
            ("a.example.com", ""),
            ("example.com", "permit only `svc`, `.example.com`"),
            ("websvc", "permit only"),
            ("a.db.billing.svc", "exclude `db.billing.svc`"),
            ("*.billing.svc", "exclude `db.billing.svc`"),
            ("10.1.2.3", ""),
            ("::1", "permit only `10.0.0.0/8`"),
            ("spiffe://cluster.local/ns/shop/sa/web", ""),
            ("spiffe://a.cluster.local/web", "permit only `cluster.local`"),
            ("spiffe://a.example.com/web", "exclude `example.com`"),
            ("a@mail.example.net", "exclude `example.net`"),
            ("a@example.com", ""),
            ("a@example.org", "exclude `.org`"),
        ] {
            let said = constraints
                .check(&name.parse().unwrap())
                .err()
                .map(|error| error.to_string())
                .unwrap_or_default();
            assert!(said.contains(refusal) && said.is_empty() == refusal.is_empty(), "{name}: {said}");
        }
    }
}
