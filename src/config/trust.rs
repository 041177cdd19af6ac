//! Roots that everyone is told to trust beside the issuer's own.

use k8s_openapi::api::core::v1::ConfigMap;
use serde::Deserialize;

use super::Error;
use crate::{
    pki::{self, Cert},
    wellknown::is_object_name,
};

/// The number is limited because each root is copied into every namespace, twice, and into every Service's Secret.
const MAX_ROOTS: usize = 50;

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Trust {
    additional_roots: Vec<String>,
    /// The name of a ConfigMap in the operator's namespace. Each of its entries holds roots as PEM text.
    pub config_map: Option<String>,
}

#[derive(Debug, thiserror::Error)]
pub enum BadRoots {
    #[error(transparent)]
    Pem(#[from] pki::Error),
    #[error("the certificate for {0} is not a CA's; give the root certificate that it chains to")]
    NotACa(String),
    #[error(
        "there are more than {MAX_ROOTS} certificates; to trust the public web's roots, give pods the annotation gatehouse.dev/formats=public-roots instead"
    )]
    TooMany,
}

#[derive(Debug, thiserror::Error)]
pub enum BadConfigMap {
    #[error(
        "ConfigMap `{0}`, which `trust.configMap` names, is not in the operator's namespace; create it there, with no entries if you want no additional roots"
    )]
    Missing(String),
    #[error("entry `{key}` of ConfigMap `{name}` is not usable as additional roots: {source}")]
    Entry { name: String, key: String, source: BadRoots },
}

impl Trust {
    /// Returns the roots of every valid entry, and the first problem.
    pub fn read(name: &str, map: Option<ConfigMap>) -> (Vec<Cert>, Option<BadConfigMap>) {
        let Some(map) = map else { return (Vec::new(), Some(BadConfigMap::Missing(name.into()))) };
        // kubectl puts text that is not UTF-8 into `binaryData`.
        let binary = map.binary_data.into_iter().flatten().map(|(key, bytes)| (key, bytes.0));
        let (mut roots, mut problem) = (Vec::new(), None);
        for (key, pem) in map.data.into_iter().flatten().map(|(key, text)| (key, text.into())).chain(binary) {
            let fits = |found: Vec<Cert>| {
                if roots.len() + found.len() > MAX_ROOTS { Err(BadRoots::TooMany) } else { Ok(found) }
            };
            match additional_roots(&pem).and_then(fits) {
                Ok(found) => roots.extend(found),
                Err(source) => {
                    problem = problem.or(Some(BadConfigMap::Entry { name: name.into(), key, source }));
                }
            }
        }
        (roots, problem)
    }

    pub fn roots(&self) -> Vec<Cert> {
        self.additional_roots.iter().flat_map(|pem| additional_roots(pem.as_bytes())).flatten().collect()
    }

    pub(super) fn check(&self) -> Result<(), Error> {
        for (index, pem) in self.additional_roots.iter().enumerate() {
            additional_roots(pem.as_bytes())
                .map_err(|why| Error::at(&format!("trust.additionalRoots[{index}]"), why))?;
        }
        match &self.config_map {
            Some(name) if !is_object_name(name) => {
                Err(Error::at("trust.configMap", format!("`{name}` is not a ConfigMap name")))
            }
            _ => Ok(()),
        }
    }
}

fn additional_roots(pem: &[u8]) -> Result<Vec<Cert>, BadRoots> {
    let roots = Cert::all_from_pem(pem)?;
    if roots.len() > MAX_ROOTS {
        return Err(BadRoots::TooMany);
    }
    match roots.iter().find(|root| !root.is_ca()) {
        Some(leaf) => Err(BadRoots::NotACa(leaf.subject().to_string())),
        None => Ok(roots),
    }
}
