//! Rewrites manifests that use cert-manager, so that they ask Gatehouse for their certificates.
//!
//! ```text
//! text ─▶ objects ─▶ trust: what may move ─▶ request: each Secret's annotations ─▶ edit ─▶ text
//! ```

mod edit;
mod model;
mod request;
mod trust;

use serde_json::{Value, json};

use self::{edit::Editor, model::Id};
use crate::{
    config::yaml::{self, DocumentText, YamlError},
    policy::Rules,
};

pub struct ConvertOptions<'a> {
    pub rules: &'a Rules,
    pub namespace: Option<&'a str>,
    /// The Certificates to convert whatever speaks against it, each by `NAME` or `NAMESPACE/NAME`.
    pub include: &'a [String],
}

pub struct Converted {
    pub manifests: String,
    /// What the user has to know, a line each.
    pub notes: Vec<String>,
}

#[derive(Debug, thiserror::Error)]
pub enum ConvertError {
    #[error(transparent)]
    Yaml(#[from] YamlError),
    #[error("the document that starts at line {line}: {source}")]
    Document { line: usize, source: YamlError },
    #[error("the spec of Certificate {id}: {source}")]
    Certificate { id: Id, source: YamlError },
    #[error("Certificate {0} has no `secretName`")]
    NoSecretName(Id),
    #[error("it has more than the limit of {MAX_CERTIFICATES} Certificates or Issuers; convert it in parts")]
    TooMany,
    #[error("there is no Certificate `{0}` to include")]
    NotFound(String),
    #[error(
        "Certificate {0} can't be included: it is a CA that signs none of these Certificates, and Gatehouse issues no CA"
    )]
    LoneCa(Id),
}

/// Certificates are compared with each other, so the work grows with the square of this.
const MAX_CERTIFICATES: usize = 1000;

/// A document that needs no change comes out as it went in.
pub fn convert(bytes: &[u8], options: &ConvertOptions<'_>) -> Result<Converted, ConvertError> {
    let text = yaml::decode(bytes)?;
    let documents = yaml::split(&text).into_iter().map(|source| Ok((objects_in(&source)?, source)));
    let documents = documents.collect::<Result<Vec<_>, ConvertError>>()?;
    let objects: Vec<_> = documents.iter().flat_map(|(objects, _)| objects).collect();
    let (edited, notes) = Editor::run(&objects, options)?;

    let (mut manifests, mut edited) = (String::new(), edited.into_iter());
    for (before, source) in &documents {
        let after: Vec<_> = edited.by_ref().take(before.len()).flatten().collect();
        if after == *before {
            manifests += source.text;
        } else if !after.is_empty() {
            manifests.extend(["---\n", &source.heading(), &yaml::to_stream(&after)?]);
        }
    }
    Ok(Converted { manifests, notes })
}

fn objects_in(source: &DocumentText<'_>) -> Result<Vec<Value>, ConvertError> {
    match yaml::manifests(source.text) {
        Ok(documents) => Ok(yaml::objects(documents).collect()),
        // Helm and kubectl take some YAML that we don't, such as a repeated key. It may still name a CA's Secret.
        Err(_)
            if !["cert-manager.io/v1", "cert-manager.io/inject-"]
                .iter()
                .any(|it| source.text.contains(it)) =>
        {
            Ok(vec![json!({"text": source.text})])
        }
        Err(error) => Err(ConvertError::Document { line: source.line, source: error }),
    }
}

#[cfg(test)]
mod tests;
