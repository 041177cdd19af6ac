//! The namespace protector: looks for objects of the protected kinds.

use futures::future::try_join_all;

use super::{
    Webhooks,
    response::{Allowed, Verdict},
    review::{Operation, Request},
};
use crate::{
    cluster::lookup,
    policy::{
        Denial,
        namespace::{self, ALLOW_ANNOTATION, Deletion, PROTECTED_LABEL, SHOWN},
    },
    wellknown::is_dns_label,
};

pub async fn admit(webhooks: &Webhooks, request: &Request<'_>) -> Verdict {
    if !request.is_for("Namespace") || request.operation != Operation::Delete {
        return Ok(Allowed::default());
    }
    let metadata = request.old_metadata(&[PROTECTED_LABEL, ALLOW_ANNOTATION])?;
    let name = metadata.name.as_deref().filter(|name| is_dns_label(name));
    let name = name.ok_or_else(|| Denial::undecided("the review's `oldObject` has no valid name"))?;
    if namespace::classify(name, &metadata, &webhooks.own_namespace)? == Deletion::AllowedIfEmpty {
        let look_ups = webhooks.protected_kinds.iter().map(async |kind| {
            match lookup::first(&webhooks.client, kind, Some(name), None, u32::from(SHOWN) + 1).await {
                Ok(objects) => Ok((kind, objects)),
                Err(error) => Err(Denial::undecided(format!(
                    "can't tell whether namespace `{name}` holds {kind}: {error}. Try again, or {}",
                    namespace::how_to_override(name)
                ))),
            }
        });
        namespace::check_empty(name, &try_join_all(look_ups).await?)?;
    }
    Ok(Allowed::default())
}
