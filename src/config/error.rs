//! What can be wrong with a file or a value that a user wrote.

use crate::config::yaml::YamlError;

type BoxedError = Box<dyn std::error::Error + Send + Sync>;

#[derive(Debug, thiserror::Error)]
pub enum ConfigError {
    #[error(transparent)]
    Yaml(#[from] YamlError),
    #[error("`{key}`: {source}")]
    Value { key: String, source: BoxedError },
}

impl ConfigError {
    pub fn at(key: &str, cause: impl Into<BoxedError>) -> Self {
        Self::Value { key: key.into(), source: cause.into() }
    }
}

/// A value that does not have the expected form, with advice on how to write it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct InvalidValue(pub &'static str);
