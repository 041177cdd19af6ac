//! Finds the provisioner's key at step-ca.

use std::{path::Path, sync::Arc};

use serde::Deserialize;

use super::{Provisioner, StepCa, StepCaError};
use crate::{
    ca::StepCaAccess,
    config::{BaseUrl, StepCaConfig},
    https::{client::Client, step::StepClient},
    pki::{CertFile, sha256_hex},
    token::ProvisionerKey,
};

/// Bounds a list whose cursor never ends, at 100 provisioners a page.
const MAX_PAGES: usize = 100;

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Page {
    provisioners: Option<Vec<ProvisionerEntry>>,
    next_cursor: String,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct ProvisionerEntry {
    r#type: String,
    name: String,
    key: serde_json::Value,
    encrypted_key: String,
}

/// Reads the files that the config names.
pub fn read_access(config: &StepCaConfig) -> Result<StepCaAccess, StepCaError> {
    let decode = |bytes: &[u8]| Ok(encoding_rs::UTF_8.decode(bytes).0.trim_end().into());
    Ok(StepCaAccess {
        url: config.url.to_string(),
        password: read("provisionerPasswordPath", &config.password_path, decode)?,
        roots: read("rootCAPath", &config.root_path, |pem| Ok(CertFile::read(pem)?.whole()?))?,
        provisioner_name: config.provisioner_name.clone(),
        provisioner_kid: config.provisioner_kid.clone(),
        password_path: config.password_path.clone(),
    })
}

impl StepCa {
    /// It can sign once [`Self::reconnect`] has found the provisioner's key. Until then it uses the key of
    /// `before`, if that has the same URL.
    pub fn new(access: &StepCaAccess, before: Option<Self>) -> Result<Self, StepCaError> {
        let url: BaseUrl = access.url.parse().map_err(|error| StepCaError::Access(Box::new(error)))?;
        let client =
            Client::new(&access.roots, None).map_err(|error| StepCaError::Access(Box::new(error)))?;
        let provisioner = match before.filter(|before| *before.url() == url) {
            Some(before) => before.provisioner,
            None => Err(StepCaError::NotConnected(url.clone()).into()),
        };
        Ok(Self { client: StepClient { url, client }, provisioner })
    }

    /// Returns whether the key is a new one. After an error, the last key stays in use.
    pub async fn reconnect(
        connection: &mut Option<Self>,
        access: &StepCaAccess,
    ) -> Result<bool, Arc<StepCaError>> {
        let step_ca = Self::new(access, connection.take())?;
        let step_ca = connection.insert(step_ca);
        match step_ca.find_provisioner(access).await.map_err(Arc::new) {
            Ok(None) => Ok(false),
            Ok(Some(found)) => {
                step_ca.provisioner = Ok(found.into());
                Ok(true)
            }
            Err(error) => {
                step_ca.provisioner = step_ca.provisioner.clone().or(Err(error.clone()));
                Err(error)
            }
        }
    }

    /// Returns `None` if the provisioner and its key have not changed.
    async fn find_provisioner(&self, access: &StepCaAccess) -> Result<Option<Provisioner>, StepCaError> {
        let candidates = self.candidates(access).await?;
        let origin = |entry: &ProvisionerEntry| {
            sha256_hex(format!("{} {} {}", entry.name, entry.encrypted_key, access.password).as_bytes())
        };
        if self
            .provisioner
            .as_ref()
            .is_ok_and(|known| candidates.iter().any(|entry| origin(entry) == known.origin))
        {
            return Ok(None);
        }

        let mut failure = StepCaError::NoProvisioner { url: self.url().clone(), wanted: wanted(access) };
        for entry in candidates {
            let (name, origin, password) = (entry.name.clone(), origin(&entry), access.password.clone());
            let decrypt =
                move || ProvisionerKey::decrypt(entry.kid(), &entry.encrypted_key, password.as_bytes());
            match tokio::task::spawn_blocking(decrypt).await? {
                Ok(key) => return Ok(Some(Provisioner { name, key, origin })),
                Err(source) => {
                    failure = StepCaError::ProvisionerKey {
                        name,
                        password_path: access.password_path.clone(),
                        source,
                    }
                }
            }
        }
        Err(failure)
    }

    /// The provisioners that match the name and the kid, as far as those are given.
    async fn candidates(&self, access: &StepCaAccess) -> Result<Vec<ProvisionerEntry>, StepCaError> {
        let (mut matching, mut cursor) = (Vec::new(), String::new());
        for _ in 0..MAX_PAGES {
            let cursor_query: String = url::form_urlencoded::byte_serialize(cursor.as_bytes()).collect();
            let page =
                self.client.get::<Page>(&format!("/provisioners?limit=100&cursor={cursor_query}")).await;
            let page = page.map_err(|error| StepCaError::of_call(error, self.url()))?;
            matching.extend(page.provisioners.into_iter().flatten().filter(|entry| {
                entry.r#type.eq_ignore_ascii_case("JWK")
                    && access.provisioner_name.as_ref().is_none_or(|name| *name == entry.name)
                    && access.provisioner_kid.as_ref().is_none_or(|kid| kid == entry.kid())
            }));
            cursor = page.next_cursor;
            if cursor.is_empty() {
                break;
            }
        }
        Ok(matching)
    }
}

fn wanted(access: &StepCaAccess) -> String {
    let parts = [("named", &access.provisioner_name), ("with kid", &access.provisioner_kid)];
    parts
        .iter()
        .filter_map(|(what, value)| Some(format!("{what} `{}`", value.as_ref()?)))
        .collect::<Vec<_>>()
        .join(" ")
}

impl ProvisionerEntry {
    fn kid(&self) -> &str {
        self.key["kid"].as_str().unwrap_or_default()
    }
}

/// Reads the file that the config names under `key`.
fn read<T>(
    key: &'static str,
    path: &Path,
    parse: impl FnOnce(&[u8]) -> Result<T, Box<dyn std::error::Error + Send + Sync>>,
) -> Result<T, StepCaError> {
    let parsed = std::fs::read(path).map_err(Into::into).and_then(|bytes| parse(&bytes));
    parsed.map_err(|source| StepCaError::File { key, path: path.into(), source })
}
