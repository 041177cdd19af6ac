//! The rules for Gardener's internal-domain Secret: one for each namespace, complete, and fixed
//! while Shoots use it.

use kube::core::ObjectMeta;

use super::{Denial, value_of};
use crate::config::InternalDomain;

/// What a request does to the guarded Secret, and so which look-up decides it.
#[derive(Debug, PartialEq, Eq)]
pub enum DomainChange {
    Harmless,
    /// A Secret becomes the internal-domain Secret. It must be the only one, and complete.
    Claim {
        incomplete: Option<Denial>,
    },
    /// The domain goes away, so nothing may depend on it. The string is the verb for the denial.
    Withdraw(&'static str),
}

/// Whose Secret a namespace holds.
#[derive(Debug, PartialEq, Eq)]
pub enum Scope<'a> {
    Garden,
    Seed(&'a str),
}

pub fn scope<'a>(config: &InternalDomain, namespace: &'a str) -> Option<Scope<'a>> {
    if namespace == config.namespace {
        return Some(Scope::Garden);
    }
    namespace.strip_prefix(&config.seed_namespace_prefix).filter(|seed| !seed.is_empty()).map(Scope::Seed)
}

/// The label is what marks the Secret, so adding it counts as a create, and removing it as a delete.
pub fn classify(
    config: &InternalDomain,
    old: Option<&ObjectMeta>,
    new: Option<&ObjectMeta>,
) -> Result<DomainChange, Denial> {
    let labeled =
        |meta: &&ObjectMeta| value_of(meta.labels.as_ref(), &config.label_key) == Some(&config.label_value);
    let domain = |meta: &ObjectMeta| meta.annotations.as_ref()?.get(&config.domain_annotation).cloned();
    Ok(match (old.filter(labeled), new.filter(labeled)) {
        (None, None) => DomainChange::Harmless,
        (None, Some(new)) => DomainChange::Claim { incomplete: check_complete(config, new).err() },
        (Some(_), None) if new.is_some() => DomainChange::Withdraw("remove the label from"),
        (Some(_), None) => DomainChange::Withdraw("delete"),
        (Some(old), Some(new)) => {
            check_complete(config, new)?;
            // Without an old domain there is nothing that a Shoot could rely on: this is a repair.
            let had_domain = value_of(old.annotations.as_ref(), &config.domain_annotation).is_some();
            if had_domain && domain(old) != domain(new) {
                DomainChange::Withdraw("change the domain of")
            } else {
                DomainChange::Harmless
            }
        }
    })
}

pub fn duplicate(namespace: &str, existing: &str) -> Denial {
    Denial::forbidden(format!(
        "namespace `{namespace}` already has the internal-domain Secret `{existing}`, and there can be only one; update that one"
    ))
}

pub fn in_use(config: &InternalDomain, verb: &str, scope: &Scope<'_>, dependent: &str) -> Denial {
    let place = match scope {
        Scope::Garden => String::new(),
        Scope::Seed(seed) => format!(" on seed `{seed}`"),
    };
    Denial::forbidden(format!(
        "can't {verb} the internal-domain Secret while {} exist{place}, such as `{dependent}`; delete them first",
        config.dependents
    ))
}

fn check_complete(config: &InternalDomain, secret: &ObjectMeta) -> Result<(), Denial> {
    let missing: Vec<_> = [&config.domain_annotation, &config.provider_annotation]
        .into_iter()
        .filter(|key| value_of(secret.annotations.as_ref(), key).is_none())
        .map(|key| format!("`{key}`"))
        .collect();
    if missing.is_empty() {
        return Ok(());
    }
    Err(Denial::invalid(format!(
        "the internal-domain Secret needs a value in the annotation {}",
        missing.join(" and in ")
    )))
}

#[cfg(test)]
mod tests;
