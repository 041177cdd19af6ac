//! The metadata that Gatehouse reads from a pod or a Service, and a reader that gathers the errors in its annotations.

use std::{collections::BTreeMap, fmt::Display};

use serde::{Deserialize, Deserializer};

use super::annotations::{ALL, PKCS12_PASSWORD, PREFIXES};
use crate::{
    object::narrow,
    policy::{Denial, value_of},
    text::{quote, summarize},
    wellknown::TOKEN_ID_LABEL,
};

/// More warnings than this would only be noise.
pub const MAX_WARNINGS: usize = 10;

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Metadata {
    pub name: Option<String>,
    pub generate_name: Option<String>,
    pub namespace: Option<String>,
    pub uid: Option<String>,
    /// The labels, of which only [`TOKEN_ID_LABEL`] is kept.
    #[serde(deserialize_with = "our_labels")]
    pub labels: Option<BTreeMap<String, String>>,
    /// The annotations, of which only those under our prefixes are kept.
    #[serde(deserialize_with = "our_annotations")]
    pub annotations: Option<BTreeMap<String, String>>,
}

impl Metadata {
    pub fn annotation(&self, key: &str) -> Option<&str> {
        value_of(self.annotations.as_ref(), key)
    }
}

pub struct AnnotationReader<'a> {
    metadata: &'a Metadata,
    problems: Vec<String>,
}

impl<'a> AnnotationReader<'a> {
    pub fn new(metadata: &'a Metadata) -> Self {
        Self { metadata, problems: Vec::new() }
    }

    /// Returns `None` if the annotation is absent, empty or invalid.
    pub fn parse<T, E: Display>(
        &mut self,
        key: &str,
        parse: impl FnOnce(&'a str) -> Result<T, E>,
    ) -> Option<T> {
        parse(self.metadata.annotation(key)?).map_err(|why| self.reject(key, why)).ok()
    }

    pub fn has(&self, key: &str) -> bool {
        self.metadata.annotation(key).is_some()
    }

    pub fn flag(&mut self, key: &str) -> bool {
        self.parse(key, |text| text.to_ascii_lowercase().parse().map_err(|_| "write `true` or `false`"))
            .unwrap_or(false)
    }

    pub fn list(&self, key: &str) -> impl Iterator<Item = &'a str> + use<'a> {
        self.metadata
            .annotation(key)
            .unwrap_or_default()
            .split(',')
            .map(str::trim)
            .filter(|item| !item.is_empty())
    }

    pub fn reject(&mut self, key: &str, why: impl Display) {
        self.problems.push(match self.metadata.annotation(key) {
            None => format!("{why} (annotation {key})"),
            Some(value) => format!(
                "annotation {key}=\"{}\": {why}",
                quote(if key == PKCS12_PASSWORD { "…" } else { value })
            ),
        });
    }

    pub fn finish(self) -> Result<(), Denial> {
        if self.problems.is_empty() {
            Ok(())
        } else {
            Err(Denial::forbidden(summarize(&self.problems, "; ")))
        }
    }
}

/// Returns a warning for each unknown key under our prefixes.
pub fn misspelled(metadata: &Metadata) -> impl Iterator<Item = String> {
    let keys = metadata.annotations.iter().flatten().map(|(key, _)| key.as_str());
    keys.filter(|key| !ALL.contains(key))
        .filter_map(|key| {
            let word = quote(PREFIXES.iter().find_map(|prefix| key.strip_prefix(prefix))?)
                .to_string()
                .to_ascii_lowercase();
            let distance =
                |known: &str| strsim::osa_distance(&word, known.rsplit('/').next().unwrap_or(known));
            let hint =
                ALL.into_iter().min_by_key(|known| distance(known)).filter(|known| distance(known) <= 2);
            let hint = hint.map(|known| format!("; did you mean {known}?")).unwrap_or_default();
            Some(format!("annotation {} is not one that Gatehouse knows{hint}", quote(key)))
        })
        .take(MAX_WARNINGS)
}

fn our_labels<'de, D: Deserializer<'de>>(from: D) -> Result<Option<BTreeMap<String, String>>, D::Error> {
    narrow::entries(from, |key| key == TOKEN_ID_LABEL)
}

fn our_annotations<'de, D: Deserializer<'de>>(from: D) -> Result<Option<BTreeMap<String, String>>, D::Error> {
    narrow::entries(from, |key| PREFIXES.iter().any(|prefix| key.starts_with(prefix)))
}
