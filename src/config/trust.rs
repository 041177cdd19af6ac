//! Roots that everyone is told to trust beside the issuer's own.

use k8s_openapi::api::core::v1::ConfigMap;
use serde::Deserialize;

use super::ConfigError;
use crate::{
    pki::{Cert, CertFile, Flaw, PkiError},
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
enum BadRoots {
    #[error(transparent)]
    Pem(#[from] PkiError),
    #[error("the certificate for {0} is not a CA's; give the root certificate that it chains to")]
    NotACa(String),
    #[error(
        "there are more than {MAX_ROOTS} certificates; to trust the public web's roots, give pods the annotation gatehouse.dev/formats=public-roots instead"
    )]
    TooMany,
}

#[derive(Default)]
pub struct FoundRoots {
    pub roots: Vec<Cert>,
    /// Why something that the admin has given is not published.
    pub faults: Vec<String>,
    /// What is wrong with a root that is published all the same.
    pub warnings: Vec<String>,
    /// Whether a root may be missing by mistake, so that none is withdrawn.
    is_incomplete: bool,
}

impl Trust {
    /// Reads the config's roots and those in `map`. `published` are the additional roots that pods trust now.
    pub fn read(&self, map: Option<ConfigMap>, published: &[Cert]) -> FoundRoots {
        let mut found = FoundRoots::default();
        for (index, pem) in self.additional_roots.iter().enumerate() {
            found.add(&format!("`trust.additionalRoots[{index}]`"), pem.as_bytes(), published, usize::MAX);
        }
        match (&self.config_map, map) {
            (Some(name), None) => found.incomplete(format!(
                "ConfigMap `{name}`, which `trust.configMap` names, is not in the operator's namespace; create it there, with no entries if you want no additional roots"
            )),
            (Some(name), Some(map)) => {
                // kubectl puts text that is not UTF-8 into `binaryData`.
                let binary = map.binary_data.into_iter().flatten().map(|(key, bytes)| (key, bytes.0));
                let limit = found.roots.len() + MAX_ROOTS;
                for (key, pem) in map.data.into_iter().flatten().map(|(key, text)| (key, text.into())).chain(binary) {
                    found.add(&format!("entry `{key}` of ConfigMap `{name}`"), &pem, published, limit);
                }
            }
            (None, _) => {}
        }
        if found.is_incomplete {
            found.roots.retain(|root| !published.contains(root));
            found.roots.splice(..0, published.iter().cloned());
        }
        found
    }

    pub fn is_set(&self) -> bool {
        !self.additional_roots.is_empty() || self.config_map.is_some()
    }

    pub(super) fn check(&self) -> Result<(), ConfigError> {
        for (index, pem) in self.additional_roots.iter().enumerate() {
            let file = read_entry(pem.as_bytes(), MAX_ROOTS);
            file.and_then(|file| leaf_in(&file).map_or(Ok(()), Err))
                .map_err(|why| ConfigError::at(&format!("trust.additionalRoots[{index}]"), why))?;
        }
        match &self.config_map {
            Some(name) if !is_object_name(name) => {
                Err(ConfigError::at("trust.configMap", format!("`{name}` is not a ConfigMap name")))
            }
            _ => Ok(()),
        }
    }
}

impl FoundRoots {
    fn add(&mut self, place: &str, bytes: &[u8], published: &[Cert], limit: usize) {
        let unusable = |why| format!("{place} is not usable as additional roots: {why}");
        let file = match read_entry(bytes, MAX_ROOTS.min(limit - self.roots.len())) {
            Ok(file) => file,
            Err(why) => return self.incomplete(unusable(why)),
        };
        if let Some(why) = leaf_in(&file) {
            return self.incomplete(unusable(why));
        }
        if file.is_damaged {
            self.incomplete(format!(
                "{place} is cut off or damaged, so no root is withdrawn until you store the whole file"
            ));
        }
        let usable = file.certs.into_iter().map(|root| (root.defect().map(Flaw::from), root));
        for (flaw, root) in
            usable.chain(file.distrusted.into_iter().map(|root| (Some(Flaw::Distrusted), root)))
        {
            match flaw.map(|flaw| flaw.of(&root)) {
                Some(why) if !published.contains(&root) => {
                    self.faults.push(format!("a root in {place} is left out: {why}"));
                }
                why => {
                    let kept = |why| {
                        format!("a root in {place} stays published because pods trust it already: {why}")
                    };
                    self.warnings.extend(why.map(kept));
                    self.roots.push(root);
                }
            }
        }
    }

    fn incomplete(&mut self, why: String) {
        self.is_incomplete = true;
        self.faults.push(why);
    }
}

fn read_entry(bytes: &[u8], room: usize) -> Result<CertFile, BadRoots> {
    Some(CertFile::read(bytes)?).filter(|file| file.certs.len() <= room).ok_or(BadRoots::TooMany)
}

fn leaf_in(file: &CertFile) -> Option<BadRoots> {
    file.certs.iter().find(|cert| !cert.may_be_ca()).map(|leaf| BadRoots::NotACa(leaf.subject().to_string()))
}
