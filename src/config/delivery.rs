//! What a pod can ask of its agent. The webhook checks these, and the agent reads them again.

use std::str::FromStr;

use clap::ValueEnum;
use url::Url;

use super::InvalidValue;
use crate::pki::Name;

/// Files besides `site.crt`, `site.key` and `root.crt`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, ValueEnum)]
pub enum Format {
    /// site.pem: the key, then the chain
    CombinedPem,
    /// keystore.p12 and truststore.p12
    Pkcs12,
    /// with-public-roots.crt, and with pkcs12 also with-public-roots.p12: the roots, followed by the public web's roots
    PublicRoots,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, ValueEnum)]
#[value(rename_all = "UPPER")]
pub enum Signal {
    #[default]
    #[value(alias = "SIGHUP")]
    Hup,
    #[value(alias = "SIGUSR1")]
    Usr1,
    #[value(alias = "SIGUSR2")]
    Usr2,
    #[value(alias = "SIGINT")]
    Int,
    #[value(alias = "SIGTERM")]
    Term,
}

/// A URL that stays inside the pod.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LoopbackUrl(pub Url);

impl FromStr for LoopbackUrl {
    type Err = InvalidValue;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        Url::parse(text)
            .ok()
            .filter(|url| url.as_str().len() <= 2048)
            .filter(|url| {
                matches!(url.scheme(), "http" | "https")
                    && url.username().is_empty()
                    && url.password().is_none()
            })
            .filter(|url| Name::host_of(url).is_some_and(|host| host.is_loopback()))
            .map(Self)
            .ok_or(InvalidValue(
                "write an http or https URL on loopback, such as `http://127.0.0.1:8080/-/reload`",
            ))
    }
}

/// Parses file permissions that are written in octal.
pub fn parse_mode(text: &str) -> Result<u32, InvalidValue> {
    match u32::from_str_radix(text.trim_start_matches("0o"), 8) {
        Ok(mode @ 0o400..=0o777) => Ok(mode),
        Ok(..0o400) => {
            Err(InvalidValue("the owner must be able to read the files; write a mode such as `0640`"))
        }
        _ => Err(InvalidValue("write an octal mode up to 0777, such as `0640`")),
    }
}

#[derive(Debug, thiserror::Error)]
#[error("choose from `{}`", .0.join("`, `"))]
pub struct UnknownChoice(Vec<String>);

/// Picks one of a fixed set of words, in any case.
pub fn choose<T: ValueEnum>(text: &str) -> Result<T, UnknownChoice> {
    T::from_str(text, true).map_err(|_| UnknownChoice(T::value_variants().iter().map(word).collect()))
}

pub fn word(choice: &impl ValueEnum) -> String {
    choice.to_possible_value().map(|value| value.get_name().to_owned()).unwrap_or_default()
}
