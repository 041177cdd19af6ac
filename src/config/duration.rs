//! Durations in Go's syntax, which is what autocert and step-ca use.

use std::{fmt, time::Duration};

use serde::{Deserialize, Deserializer, Serializer, de::Error};

/// The limit is longer than any certificate should live, and short enough that date arithmetic can't overflow.
const MAX: Duration = Duration::from_hours(100 * 365 * 24);

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum Invalid {
    #[error("it is longer than 100 years")]
    TooLong,
    #[error("write a duration such as `90s`, `45m` or `1h30m`; the largest unit is `h`")]
    Syntax,
}

pub fn parse(text: &str) -> Result<Duration, Invalid> {
    let parsed = text.trim().parse::<kube::core::Duration>().ok();
    // kube's parser reads text with no digits as zero, and the conversion to `std` drops a minus sign.
    match parsed.filter(|parsed| !parsed.is_negative() && text.contains(|c: char| c.is_ascii_digit())) {
        Some(parsed) if Duration::from(parsed) <= MAX => Ok(parsed.into()),
        Some(_) => Err(Invalid::TooLong),
        None => Err(Invalid::Syntax),
    }
}

/// Shows whole seconds the way that users write them, such as `1h30m`.
pub fn display(duration: Duration) -> impl fmt::Display {
    let total = duration.as_secs();
    fmt::from_fn(move |f| {
        let parts = [(total / 3600, 'h'), (total / 60 % 60, 'm'), (total % 60, 's')];
        parts
            .into_iter()
            .filter(|&(count, unit)| count > 0 || (total == 0 && unit == 's'))
            .try_for_each(|(count, unit)| write!(f, "{count}{unit}"))
    })
}

pub fn serialize<S: Serializer>(duration: &Duration, to: S) -> Result<S::Ok, S::Error> {
    to.collect_str(&display(*duration))
}

pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Duration, D::Error> {
    let value = serde_json::Value::deserialize(deserializer)?;
    let text = value.as_str().map_or_else(|| value.to_string(), String::from);
    match parse(&text) {
        Ok(duration) if duration >= Duration::from_secs(1) => Ok(duration),
        Ok(_) => Err(D::Error::custom(format!("`{text}` is less than a second"))),
        Err(why) => Err(D::Error::custom(format!("`{text}` is not usable: {why}"))),
    }
}

pub(super) fn optional<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<Duration>, D::Error> {
    deserialize(deserializer).map(Some)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_go_syntax_and_writes_it_back() {
        for (text, shown) in [("24h", "24h"), (" 1.5h ", "1h30m"), ("90s", "1m30s"), ("0", "0s")] {
            assert_eq!(display(parse(text).unwrap()).to_string(), shown);
        }
    }

    #[test]
    fn refuses_what_the_library_would_misread() {
        for text in ["", "+", "-1h", "1d", "5"] {
            assert_eq!(parse(text), Err(Invalid::Syntax), "{text}");
        }
        assert_eq!(["999999h", "9999999h"].map(parse), [Err(Invalid::TooLong), Err(Invalid::TooLong)]);
    }
}
