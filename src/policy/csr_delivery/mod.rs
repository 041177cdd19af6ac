//! What to write and delete once a CSR has its certificate. The plan comes from what is in the
//! cluster, never from memory, so a restart between any two steps finishes the job.

use std::collections::BTreeMap;

use k8s_openapi::{ByteString, api::core::v1::Secret};

use super::{
    csr::{Destination, KIND_LABEL, Undeliverable},
    field, value_of,
};
use crate::pki::{Cert, PrivateKey};

/// The UID of the CSR whose key Secret was moved here. It tells a delivery that was cut short from
/// a CSR that never had a key Secret.
pub const KEY_ORIGIN: &str = "gatehouse.dev/key-from-csr";
/// The keys of a Secret's data that a delivery reads or writes.
pub const ENTRIES: [&str; 4] = ["ca", "certificate", "private_key", "is_ca"];

pub struct DeliveryFacts<'a> {
    pub destination: &'a Destination,
    pub csr_uid: &'a str,
    /// `status.certificate`, as the signer wrote it.
    pub certificate: &'a [u8],
    pub ca: &'a [Cert],
    pub key_secret: Option<&'a Secret>,
    pub target: Option<&'a Secret>,
}

#[derive(Debug)]
pub struct DeliveryPlan {
    /// The Secret to write. It has a resource version if it replaces an existing target.
    pub write: Option<Secret>,
    /// Whether to delete the key Secret and then the CSR, after the write.
    pub clean_up: bool,
}

pub fn check_target(destination: &Destination, target: Option<&Secret>) -> Result<(), Undeliverable> {
    let ((key, value), path) = (KIND_LABEL, destination.path(&destination.secret));
    match target {
        Some(target) if value_of(target.metadata.labels.as_ref(), key) != Some(value) => {
            Err(Undeliverable::NotGenerated(path))
        }
        Some(target) if target.type_.as_deref().is_some_and(|kind| kind != "Opaque") => {
            Err(Undeliverable::NotOpaque(path))
        }
        _ => Ok(()),
    }
}

pub fn plan(facts: &DeliveryFacts<'_>) -> Result<DeliveryPlan, Undeliverable> {
    let DeliveryFacts { destination, target, .. } = *facts;
    check_target(destination, target)?;
    let leaf = Cert::from_pem(facts.certificate).map_err(Undeliverable::Certificate)?;
    let fits = |pem: &[u8]| PrivateKey::from_pem(pem).map(|key| leaf.certifies(&key));
    let mut secret = target.cloned().unwrap_or_default();
    let mut data = BTreeMap::from([
        ("ca", Cert::bundle(facts.ca).into_bytes()),
        ("certificate", facts.certificate.to_vec()),
    ]);

    if let Some(source) = facts.key_secret {
        let path = destination.path(&destination.key_secret);
        let Some(key) = field(source, "private_key") else { return Err(Undeliverable::NoKey(path)) };
        let is_ca = field(source, "is_ca").unwrap_or(b"false");
        match fits(key) {
            Err(source) => return Err(Undeliverable::UnreadableKey { secret: path, source }),
            Ok(false) => return Err(Undeliverable::WrongKey(path)),
            Ok(true) if is_ca.trim_ascii().eq_ignore_ascii_case(b"true") => {
                return Err(Undeliverable::IsCa(path));
            }
            Ok(true) => {}
        }
        data.extend([("private_key", key.to_vec()), ("is_ca", is_ca.to_vec())]);
        secret.metadata.annotations.get_or_insert_default().insert(KEY_ORIGIN.into(), facts.csr_uid.into());
    } else if let Some(target) = target {
        if value_of(target.metadata.annotations.as_ref(), KEY_ORIGIN) == Some(facts.csr_uid) {
            return Ok(DeliveryPlan { write: None, clean_up: true });
        }
        // An earlier CSR must not undo the work of a later one. Within one second, the later delivery wins.
        let delivered = field(target, "certificate").and_then(|pem| Cert::from_pem(pem).ok());
        if delivered.is_some_and(|delivered| delivered.not_before > leaf.not_before) {
            return Ok(DeliveryPlan { write: None, clean_up: false });
        }
        if field(target, "private_key").is_some_and(|key| fits(key) != Ok(true)) {
            return Err(Undeliverable::StaleKey {
                secret: destination.path(&destination.secret),
                key_secret: destination.key_secret.clone(),
            });
        }
    }

    secret.metadata.name = Some(destination.secret.clone());
    secret.metadata.labels.get_or_insert_default().insert(KIND_LABEL.0.into(), KIND_LABEL.1.into());
    secret
        .data
        .get_or_insert_default()
        .extend(data.into_iter().map(|(key, value)| (key.into(), ByteString(value))));
    Ok(DeliveryPlan {
        write: Some(secret).filter(|secret| Some(secret) != target),
        clean_up: facts.key_secret.is_some(),
    })
}

#[cfg(test)]
mod tests;
