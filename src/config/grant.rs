//! One entry of `allowedNames`.

use ipnet::IpNet;
use serde::Deserialize;

use crate::pki::{Attribute, InvalidAttribute, InvalidName, Name};

const PLACEHOLDER: &str = "{namespace}";

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(try_from = "String")]
pub enum Grant {
    Exact(Name),
    /// `*.example.com` grants every DNS name below that domain, at any depth. The string is `.example.com`.
    Below(String),
    /// `spiffe://example.org/shop/*` grants every URI with that prefix. The string is the prefix, without the `*`.
    UriPrefix(String),
    Network(IpNet),
    Attribute(Attribute),
    /// This is any of the above with `{namespace}` in it.
    Template(String),
}

#[derive(Debug, thiserror::Error)]
pub enum InvalidGrant {
    #[error(transparent)]
    Name(#[from] InvalidName),
    #[error(transparent)]
    Attribute(#[from] InvalidAttribute),
    #[error("`{0}`: the only placeholder is {PLACEHOLDER}")]
    Placeholder(String),
}

impl TryFrom<String> for Grant {
    type Error = InvalidGrant;

    fn try_from(text: String) -> Result<Self, InvalidGrant> {
        let text = text.trim();
        let sample = text.replace(PLACEHOLDER, "namespace");
        let grant = Self::parse(&sample);
        match grant {
            Err(_) if sample.contains('{') => Err(InvalidGrant::Placeholder(text.into())),
            Ok(_) if sample != text => Ok(Self::Template(text.into())),
            _ => grant,
        }
    }
}

impl Grant {
    pub fn allows(&self, name: &Name) -> bool {
        match (self, name) {
            (Self::Exact(granted), _) => granted == name,
            (Self::Below(suffix), Name::Dns(name)) => name.ends_with(suffix),
            (Self::UriPrefix(prefix), Name::Uri(uri)) => {
                // A reader that resolves dot segments must not end up outside the prefix.
                uri.starts_with(prefix) && !uri.to_ascii_lowercase().replace("%2e", ".").contains("/..")
            }
            (Self::Network(network), Name::Ip(ip)) => network.contains(ip),
            _ => false,
        }
    }

    /// Whether it gives out all that `other` does.
    pub fn includes(&self, other: &Self) -> bool {
        match (self, other) {
            (_, Self::Exact(name)) => self.allows(name),
            (Self::Below(wide), Self::Below(narrow)) => narrow.ends_with(wide),
            (Self::UriPrefix(wide), Self::UriPrefix(narrow)) => narrow.starts_with(wide),
            _ => self == other,
        }
    }

    /// What a template grants to `namespace`. That is nothing if the namespace's name would make an address of it,
    /// or a top-level domain that `is_taken`.
    pub fn for_namespace(&self, namespace: &str, is_taken: impl Fn(&str) -> bool) -> Option<Self> {
        let Self::Template(text) = self else { return None };
        let [grant, other] =
            [namespace, "a-namespace"].map(|it| Self::parse(&text.replace(PLACEHOLDER, it)).ok());
        let [host, other] = [grant.as_ref(), other.as_ref()].map(|grant| grant?.host());
        let top = |host: &str| host.rsplit('.').next().map(String::from);
        match (&grant, host, other) {
            (Some(Self::Network(_)), ..) | (_, Some(Name::Ip(_)), Some(Name::Dns(_))) => None,
            (_, Some(Name::Dns(host)), Some(Name::Dns(other))) if top(&host) != top(&other) => {
                grant.filter(|_| !top(&host).is_some_and(|top| is_taken(&top)))
            }
            _ => grant,
        }
    }

    fn parse(text: &str) -> Result<Self, InvalidGrant> {
        if let Ok(network) = text.parse() {
            return Ok(Self::Network(network));
        }
        if text
            .split_once('=')
            .is_some_and(|(key, _)| ["O", "OU"].contains(&&*key.trim().to_ascii_uppercase()))
        {
            return Ok(Self::Attribute(text.parse()?));
        }
        if let Some(prefix) = text.strip_suffix('*').filter(|prefix| prefix.ends_with('/')) {
            format!("{prefix}x").parse::<Name>()?;
            return Ok(Self::UriPrefix(prefix.to_owned()));
        }
        Ok(match text.parse()? {
            Name::Dns(name) if name.starts_with('*') => Self::Below(name.trim_start_matches('*').to_owned()),
            name => Self::Exact(name),
        })
    }

    fn host(&self) -> Option<Name> {
        match self {
            Self::Exact(name) => name.host().or_else(|| Some(name.clone())),
            Self::Below(suffix) => Some(Name::Dns(suffix.clone())),
            Self::UriPrefix(prefix) => Name::Uri(prefix.clone()).host(),
            Self::Network(_) | Self::Attribute(_) | Self::Template(_) => None,
        }
    }
}
