//! When a namespace may be deleted.

use kube::core::ObjectMeta;

use super::{Denial, value_of};
use crate::config::GroupResource;

pub const PROTECTED_LABEL: &str = "gatehouse.dev/protected";
pub const ALLOW_ANNOTATION: &str = "gatehouse.dev/allow-deletion";

/// How many objects of each kind a denial names.
pub const SHOWN: u8 = 3;

#[derive(Debug, PartialEq, Eq)]
pub enum Deletion {
    Allowed,
    AllowedIfEmpty,
}

pub fn classify(name: &str, namespace: &ObjectMeta, own_namespace: &str) -> Result<Deletion, Denial> {
    let is_true = |map, key| value_of(map, key).is_some_and(|value| value.eq_ignore_ascii_case("true"));
    // Once deletion has begun, a denial could only keep it from finishing.
    if namespace.deletion_timestamp.is_some() {
        return Ok(Deletion::Allowed);
    }
    if name == own_namespace {
        return Err(Denial::forbidden(format!(
            "namespace `{name}` holds Gatehouse and its CA; uninstall Gatehouse first"
        )));
    }
    if is_true(namespace.labels.as_ref(), PROTECTED_LABEL) {
        return Err(Denial::forbidden(format!(
            "namespace `{name}` has the label {PROTECTED_LABEL}=true; to delete it, first run `kubectl label namespace {name} {PROTECTED_LABEL}-`"
        )));
    }
    Ok(if is_true(namespace.annotations.as_ref(), ALLOW_ANNOTATION) {
        Deletion::Allowed
    } else {
        Deletion::AllowedIfEmpty
    })
}

/// For each kind, `contents` has up to [`SHOWN`] objects, plus one to tell whether there are more.
pub fn check_empty(name: &str, contents: &[(&GroupResource, Vec<ObjectMeta>)]) -> Result<(), Denial> {
    let describe = |(kind, objects): &(&GroupResource, Vec<ObjectMeta>)| {
        let names: Vec<_> =
            objects.iter().take(SHOWN.into()).filter_map(|object| object.name.as_deref()).collect();
        format!(
            "{kind} ({}{})",
            names.join(", "),
            if objects.len() > usize::from(SHOWN) { " and more" } else { "" }
        )
    };
    let held: Vec<_> = contents.iter().filter(|(_, objects)| !objects.is_empty()).map(describe).collect();
    if held.is_empty() {
        return Ok(());
    }
    Err(Denial::forbidden(format!(
        "namespace `{name}` still holds {}. Delete them first, or {}",
        held.join(" and "),
        how_to_override(name)
    )))
}

pub fn how_to_override(name: &str) -> String {
    format!(
        "run `kubectl annotate namespace {name} {ALLOW_ANNOTATION}=true` to allow deleting it with everything in it"
    )
}

#[cfg(test)]
mod tests;
