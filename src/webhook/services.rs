//! Early warnings for a Service that asks for a Secret.

use k8s_openapi::api::core::v1::Secret;

use super::{Webhooks, review::Request};
use crate::{
    cluster::{ClusterError, api::fields, namespaces, secrets},
    workload::secret::Service,
};

pub async fn warnings(webhooks: &Webhooks, request: &Request<'_>) -> Vec<String> {
    let Ok(service) = request.object::<Service>() else { return Vec::new() };
    let (name, secret) = (service.metadata.name.clone().unwrap_or_default(), service.secret_name());
    let mut warnings = service.warnings(&request.namespace, &webhooks.rules.borrow().clone());
    if let Ok(Some(secret)) = secret {
        let refusal =
            reason_to_refuse(webhooks, &request.namespace, &name, &secret).await.unwrap_or_default();
        warnings.extend(refusal.map(|why| format!("Gatehouse will refuse the Secret: {why}")));
    }
    warnings
}

async fn reason_to_refuse(
    webhooks: &Webhooks,
    namespace: &str,
    service: &str,
    secret: &str,
) -> Result<Option<String>, ClusterError> {
    let client = &webhooks.client;
    if !webhooks.service_secrets {
        return Ok(Some("this installation has `serviceSecrets.enabled` off".into()));
    }
    if let Err(closed) = namespaces::check_open_to_secrets(client, namespace, &webhooks.own_namespace).await?
    {
        return Ok(Some(closed.to_string()));
    }
    let Some(found) =
        fields::SECRET_OWNER.within::<Secret>(client, namespace).get_metadata_opt(secret).await?
    else {
        return Ok(None);
    };
    Ok(secrets::check_free(client, &found.metadata, service).await?.err().map(|taken| taken.to_string()))
}
