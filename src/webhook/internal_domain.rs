//! The internal-domain validator: gathers the facts that the policy asks for.

use k8s_openapi::api::core::v1::Secret;
use kube::{ResourceExt, api::ListParams};

use super::{
    Webhooks,
    response::{Allowed, Verdict},
    review::{Operation, Request},
};
use crate::{
    cluster::{ClusterError, api::fields, lookup},
    policy::{
        Denial,
        internal_domain::{self, DomainChange, Scope},
    },
    wellknown::is_object_name,
};

pub async fn admit(webhooks: &Webhooks, request: &Request<'_>) -> Verdict {
    let config = &webhooks.internal_domain;
    let Some(scope) = internal_domain::scope(config, &request.namespace).filter(|_| request.is_for("Secret"))
    else {
        return Ok(Allowed::default());
    };
    let keys = [&*config.label_key, &config.domain_annotation, &config.provider_annotation];
    let (old, new) = match request.operation {
        Operation::Create => (None, Some(request.metadata(&keys)?)),
        Operation::Update => (Some(request.old_metadata(&keys)?), Some(request.metadata(&keys)?)),
        Operation::Delete => (Some(request.old_metadata(&keys)?), None),
        Operation::Connect => (None, None),
    };

    match internal_domain::classify(config, old.as_ref(), new.as_ref())? {
        DomainChange::Harmless => {}
        DomainChange::Claim { incomplete } => {
            let name = new.and_then(|new| new.name).filter(|name| is_object_name(name));
            // If the name is taken, let the API server answer with its own AlreadyExists error.
            if let (None, Some(name)) = (&old, &name)
                && first_secret(
                    webhooks,
                    request,
                    ListParams::default().fields(&format!("metadata.name={name}")),
                )
                .await?
                .is_some()
            {
                return Ok(Allowed::default());
            }
            let labeled =
                ListParams::default().labels(&format!("{}={}", config.label_key, config.label_value));
            if let Some(existing) = first_secret(webhooks, request, labeled).await? {
                return Err(internal_domain::duplicate(&request.namespace, &existing));
            }
            incomplete.map_or(Ok(()), Err)?;
        }
        DomainChange::Withdraw(verb) => {
            let fields = match scope {
                Scope::Garden => None,
                Scope::Seed(seed) => Some(format!("{}={seed}", config.seed_field)),
            };
            let dependents = lookup::first(&webhooks.client, &config.dependents, None, fields, 1).await;
            let dependents = dependents.map_err(|error| {
                Denial::undecided(format!("can't look up {}: {error}", config.dependents))
            })?;
            if let Some(dependent) = dependents.into_iter().next() {
                let name =
                    [dependent.namespace, dependent.name].into_iter().flatten().collect::<Vec<_>>().join("/");
                return Err(internal_domain::in_use(config, verb, &scope, &name));
            }
        }
    }
    Ok(Allowed::default())
}

async fn first_secret(
    webhooks: &Webhooks,
    request: &Request<'_>,
    params: ListParams,
) -> Result<Option<String>, Denial> {
    let list =
        fields::IDENTITY.within::<Secret>(&webhooks.client, &request.namespace).list_metadata(&params).await;
    let list = list.map_err(|error| {
        Denial::undecided(format!("can't look up Secrets: {}", ClusterError::from(error)))
    })?;
    Ok(list.items.first().map(ResourceExt::name_any))
}
