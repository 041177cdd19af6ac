//! The pod mutator: plans the injection, and stores the token if the pod gets one.

use jiff::Timestamp;
use k8s_openapi::{ByteString, api::core::v1::Secret};
use kube::{Api, api::PostParams, core::ObjectMeta};
use secrecy::ExposeSecret;
use tracing::warn;

use super::{
    Webhooks,
    response::{Allowed, Verdict},
    review::{Operation, Request},
};
use crate::{
    cluster::{ClusterError, namespaces},
    inject::{BootstrapInputs, TokenRef},
    issuer::{Issuer, IssuerError},
    pki::Subject,
    policy::{self, ClosedNamespace, Denial},
    token::{SecretRef, TokenClaims},
    wellknown::{TOKEN_EXPIRY_ANNOTATION, TOKEN_ID_LABEL, TOKEN_KEY, TOKEN_LABEL},
    workload::pod::{Delivery, Pod},
};

pub async fn admit(webhooks: &Webhooks, request: &Request<'_>) -> Verdict {
    let is_exempt = policy::is_exempt(&request.namespace, &webhooks.own_namespace);
    if !request.is_for("Pod") || request.operation != Operation::Create || is_exempt {
        return Ok(Allowed::default());
    }
    let issuer = webhooks.issuer.borrow().clone();
    let (allowed, token) = plan(webhooks, &issuer, request, true)?;
    let Some((token, subject)) = token else { return Ok(allowed) };
    match store_token(webhooks, &issuer, request, &token, &subject).await {
        Ok(()) => Ok(allowed),
        Err(why) if webhooks.injector.depends_on_token() => {
            Err(Denial::undecided(format!("the pod can't get its token: {why}")))
        }
        // A full quota or an absent step-ca need not hold up a deployment.
        Err(why) => {
            warn!(uid = request.uid, namespace = request.namespace, "injected a pod without a token: {why}");
            let (mut allowed, _) = plan(webhooks, &issuer, request, false)?;
            allowed.warnings.push(format!(
                "the pod gets no token Secret, and will enroll with its ServiceAccount token: {why}"
            ));
            Ok(allowed)
        }
    }
}

/// The answer, and the token that it counts on. Not async, so that only one pod is in memory at a time.
fn plan(
    webhooks: &Webhooks,
    issuer: &Issuer,
    request: &Request<'_>,
    with_token: bool,
) -> Result<(Allowed, Option<(TokenRef, Subject)>), Denial> {
    let mut pod: Pod = request.object()?;
    pod.restore_annotations();
    let Some(decision) = webhooks.decide(&pod, &request.namespace)? else {
        return Ok((Allowed::default(), None));
    };
    let subject = decision.token_subject().filter(|_| with_token);
    let token = subject.map(|subject| TokenRef::new(subject, &request.uid));
    let inputs = BootstrapInputs {
        authority: &webhooks.authority.borrow(),
        step_ca: issuer.step_ca_url(),
        fingerprint: issuer.roots.fingerprint(),
        token: token.as_ref(),
    };
    let has_agent = matches!(decision.delivery, Delivery::Agent(_));
    if let Some(url) = inputs.authority.by_address.as_ref().filter(|_| has_agent && !pod.uses_cluster_dns()) {
        webhooks.rules.borrow().names.constraints.check(&url.host).map_err(|why| {
            Denial::forbidden(format!(
                "without cluster DNS the agent reaches the CA by its address, and {why}; set `dnsPolicy: ClusterFirstWithHostNet`"
            ))
        })?;
    }
    let patch = webhooks.injector.patch(&decision, &inputs)?;
    Ok((Allowed { patch, warnings: decision.warnings() }, token.zip(subject.cloned())))
}

#[derive(Debug, thiserror::Error)]
enum NoToken {
    #[error(transparent)]
    Namespace(#[from] ClosedNamespace),
    #[error(transparent)]
    Issuer(#[from] IssuerError),
    #[error(transparent)]
    Api(#[from] ClusterError),
}

async fn store_token(
    webhooks: &Webhooks,
    issuer: &Issuer,
    request: &Request<'_>,
    reference: &TokenRef,
    subject: &Subject,
) -> Result<(), NoToken> {
    // A review can be forged, so a token that works with no pod is stored only in an enabled namespace.
    if !issuer.tokens_need_a_live_pod() {
        namespaces::check_open(&webhooks.client, &request.namespace, &webhooks.own_namespace).await??;
    }
    let now = Timestamp::now();
    let claims = TokenClaims {
        secret: Some(SecretRef { namespace: request.namespace.clone(), name: reference.secret.clone() }),
        ..TokenClaims::new(&reference.id, subject, webhooks.token_lifetime, now)
    };
    let token = issuer.mint_token(claims, &webhooks.authority.borrow().by_name)?;
    if request.dry_run {
        return Ok(());
    }
    let secret = Secret {
        metadata: ObjectMeta {
            name: Some(reference.secret.clone()),
            labels: Some(
                [(TOKEN_LABEL.into(), "true".into()), (TOKEN_ID_LABEL.into(), reference.id.clone())].into(),
            ),
            annotations: Some(
                [(TOKEN_EXPIRY_ANNOTATION.into(), format!("{:.0}", now + webhooks.token_lifetime))].into(),
            ),
            ..ObjectMeta::default()
        },
        data: Some([(TOKEN_KEY.into(), ByteString(token.expose_secret().into()))].into()),
        ..Secret::default()
    };
    let secrets = Api::namespaced(webhooks.client.clone(), &request.namespace);
    match secrets.create(&PostParams::default(), &secret).await.map_err(ClusterError::from) {
        // A conflict means that the API server sent this very review before.
        Err(error) if !error.is_conflict() => Err(error.into()),
        _ => Ok(()),
    }
}
