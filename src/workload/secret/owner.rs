//! Whose a Secret is, and the marks that say so.

use k8s_openapi::{api::core::v1::Secret, apimachinery::pkg::apis::meta::v1::OwnerReference};
use kube::{ResourceExt, core::ObjectMeta};

use super::Asker;
use crate::{
    policy::{annotation, csr::KIND_LABEL, value_of},
    wellknown::{ISSUE_LABEL, RELEASED, RENEWED, SERVICE_SECRET_LABEL},
    workload::annotations::{NAME, SANS},
};

/// The name of the Service. An owner reference would not outlast a restore from a backup.
pub const SERVICE: &str = "gatehouse.dev/service";
/// The name of the CSR whose certificate was delivered to the Secret.
pub const CSR: &str = "gatehouse.dev/csr";
/// The namespace and name under which Gatehouse wrote the Secret, which tell it from a copy.
pub const WRITTEN_AS: &str = "gatehouse.dev/written-as";
/// The types that Gatehouse fills. The first is that of the Secrets that it makes.
pub const TYPES: [&str; 2] = ["kubernetes.io/tls", "Opaque"];

#[derive(Debug, PartialEq, Eq)]
pub enum SecretOwner<'a> {
    /// Gatehouse did not make it, and may not fill it.
    Foreign,
    /// Any Service may have it.
    Nobody,
    Service(&'a str),
    Itself,
    Csr(&'a str),
}

pub fn owner(secret: &ObjectMeta) -> SecretOwner<'_> {
    let label = |key| value_of(secret.labels.as_ref(), key);
    let has_names = [NAME, SANS].into_iter().any(|key| annotation(secret, key).is_some());
    match (label(SERVICE_SECRET_LABEL), annotation(secret, SERVICE)) {
        _ if has_consent(secret) && has_names => SecretOwner::Itself,
        (Some(RENEWED), Some(service)) => SecretOwner::Service(service),
        (Some(_), _) => SecretOwner::Nobody,
        (None, _) if has_consent(secret) => SecretOwner::Nobody,
        (None, _) => annotation(secret, CSR)
            .filter(|_| label(KIND_LABEL.0).is_some())
            .map_or(SecretOwner::Foreign, SecretOwner::Csr),
    }
}

pub fn has_consent(secret: &ObjectMeta) -> bool {
    value_of(secret.labels.as_ref(), ISSUE_LABEL) == Some("true")
}

/// Whether it has the label, and is neither a Service's nor a copy. It may still lack the names.
pub fn asks_for_itself(secret: &ObjectMeta) -> bool {
    has_consent(secret) && !matches!(owner(secret), SecretOwner::Service(_)) && !is_copy(secret)
}

/// Whether a replicator has made it from one of ours, with the labels and perhaps the annotations. A released
/// Secret is left alone in the same way.
pub fn is_copy(secret: &ObjectMeta) -> bool {
    let place = secret.namespace.as_deref().zip(secret.name.as_deref());
    match annotation(secret, WRITTEN_AS) {
        Some(written_as) if written_as.split_once('/') != place => true,
        _ => {
            owner(secret) == SecretOwner::Nobody
                && value_of(secret.labels.as_ref(), SERVICE_SECRET_LABEL).is_some()
        }
    }
}

/// Marks `found`, or a new Secret, as belonging to `asker`. What others have added to it stays.
pub fn claim(found: Option<&Secret>, namespace: &str, name: &str, asker: &Asker) -> Secret {
    let mut secret = found.cloned().unwrap_or_default();
    secret.metadata.name = Some(name.into());
    secret.type_.get_or_insert_with(|| TYPES[0].into());
    secret.annotations_mut().insert(WRITTEN_AS.into(), format!("{namespace}/{name}"));
    let Some(service) = asker.service() else {
        if let Some(former) = secret.annotations_mut().remove(SERVICE) {
            secret.labels_mut().remove(SERVICE_SECRET_LABEL);
            secret.owner_references_mut().retain(|owner| owner.kind != "Service" || owner.name != former);
        }
        return secret;
    };
    secret.labels_mut().insert(SERVICE_SECRET_LABEL.into(), RENEWED.into());
    secret.annotations_mut().insert(SERVICE.into(), service.into());
    let owner = OwnerReference {
        api_version: "v1".into(),
        kind: "Service".into(),
        name: service.into(),
        uid: asker.uid().into(),
        controller: Some(true),
        block_owner_deletion: None,
    };
    let owners = secret.owner_references_mut();
    if !owners.contains(&owner) {
        owners.retain(|other| other.controller != Some(true));
        owners.push(owner);
    }
    secret
}

/// Marks the Secret as no longer renewed, so that rotations don't wait for it. It is kept, since pods may
/// still mount it.
pub fn release(secret: &mut Secret) {
    secret.labels_mut().insert(SERVICE_SECRET_LABEL.into(), RELEASED.into());
}
