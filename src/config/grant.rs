//! One entry of `allowedNames`.

use ipnet::IpNet;
use serde::Deserialize;

use crate::pki::Name;

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(try_from = "String")]
pub enum Grant {
    Exact(Name),
    /// `*.example.com` grants every DNS name below that domain, at any depth. The string is `.example.com`.
    Below(String),
    /// `spiffe://example.org/shop/*` grants every URI with that prefix. The string is the prefix, without the `*`.
    UriPrefix(String),
    Network(IpNet),
}

impl TryFrom<String> for Grant {
    type Error = crate::pki::InvalidName;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        let text = text.trim();
        if let Ok(network) = text.parse() {
            return Ok(Self::Network(network));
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
}
