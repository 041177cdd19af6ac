//! What every replica answers: the webhooks, the authority, and the kubelet's requests.

use std::{
    net::TcpListener,
    sync::Arc,
    time::{Duration, Instant},
};

use actix_server::Server;
use anyhow::{Context as _, Result};
use k8s_openapi::api::core::v1::Pod;
use kube::{Api, Client};
use tokio::sync::watch;
use tracing::warn;

use super::{
    Context, DEFAULT_IMAGE, Tasks, config_name, retry_until_ok,
    trust::{ServingCa, WorkloadCa},
    until,
};
use crate::{
    authority::{self, Authority},
    cluster::{
        ClusterError, api::index::Index, certificate_apis::CertificateApis, namespaces::EnabledNamespaces,
        signing_keys::SigningKeys,
    },
    config::Enrollment,
    controller::{pod_certificates, pod_certificates::KubeletSigner},
    https::{
        body::Bodies,
        server::{Lifecycle, Listener},
    },
    inject::{AgentImage, Injector},
    issuance::{Issuance, credential::Authenticator},
    live::{
        addresses::Addresses,
        discovery::{self, LiveApis},
        limit_ranges,
    },
    webhook::{self, Webhooks},
};

/// This limits one call on behalf of a review or an enrollment, each of which has under 10 s in all.
const CALL_DEADLINE: Duration = Duration::from_secs(5);
const WEBHOOK_CONNECTIONS: usize = 192;
const AUTHORITY_CONNECTIONS: usize = 288;

pub async fn injector(context: &Context) -> Result<Injector> {
    let Context { flags, config, client, installation, .. } = context;
    let mut name = flags.agent_image.clone();
    // Tools such as kustomize rewrite the operator's image, and would miss a copy of it in a flag.
    if let (None, Some(pod)) = (&name, &flags.pod_name) {
        let pods = Api::<Pod>::namespaced(client.clone(), &installation.namespace);
        let own =
            retry_until_ok(context, async || pods.get_opt(pod).await.map_err(ClusterError::from)).await?;
        let containers = own.and_then(|own| own.spec).into_iter().flat_map(|spec| spec.containers);
        name =
            containers.filter(|container| container.name == "operator").find_map(|container| container.image);
        if name.is_none() {
            warn!(
                "pod {pod} is not in this namespace, or has no container `operator`; the agent's image is {DEFAULT_IMAGE}"
            );
        }
    }
    let image = AgentImage {
        name: name.unwrap_or_else(|| DEFAULT_IMAGE.into()),
        pull_policy: flags.agent_pull_policy.clone(),
    };
    Injector::new(config, &image).with_context(|| config_name(flags.config.as_deref()))
}

pub async fn certificate_apis(context: &Context, tasks: &mut Tasks) -> Result<LiveApis> {
    let Context { client, config, events, .. } = context;
    let found =
        retry_until_ok(context, async || CertificateApis::discover(client, config.enrollment).await).await?;
    if config.enrollment == Enrollment::PodCertificate
        && let Err(why) = found.kubelet_support(config.issuer().needs_csr())
    {
        events.warning("NoPodCertificates", &format!("every pod gets the agent, as {why}")).await;
    }
    let (current, apis) = watch::channel(found);
    tasks.spawn("discovery", discovery::follow(client.clone(), config.enrollment, current));
    Ok(apis)
}

/// What the webhooks, the authority and the kubelets' signer are built from.
pub struct Services<'a> {
    pub context: &'a Context,
    pub addresses: Addresses,
    pub workload: WorkloadCa,
    pub apis: LiveApis,
    pub enabled: EnabledNamespaces,
    pub lifecycle: &'a Lifecycle,
}

impl Services<'_> {
    pub async fn webhooks(
        &self,
        socket: TcpListener,
        serving: &ServingCa,
        injector: Injector,
        tasks: &mut Tasks,
    ) -> Result<Server> {
        let Context { flags, config, installation, .. } = self.context;
        let limit_ranges = Arc::<Index<_>>::default();
        tasks.spawn("limit-ranges", limit_ranges::follow(self.context.client.clone(), limit_ranges.clone()));
        // Most pods can be admitted without the LimitRanges, so a missing permission must not block the start.
        tokio::time::timeout(CALL_DEADLINE, until(|| limit_ranges.is_complete())).await.ok();
        let webhooks = Webhooks {
            limit_ranges,
            apis: self.apis.clone(),
            client: self.context.connect(CALL_DEADLINE)?,
            bodies: Bodies::new(&webhook::BODY_CLASSES),
            rules: self.addresses.rules.subscribe(),
            authority: self.addresses.authority.subscribe(),
            injector,
            issuer: self.workload.issuer.clone(),
            token_lifetime: config.token_lifetime(),
            own_namespace: installation.namespace.clone(),
            internal_domain: config.internal_domain.clone(),
            protected_kinds: config.namespace_protection.kinds.clone(),
            service_secrets: config.has_service_secrets(),
            needs_client_certificate: flags.client_ca.is_some(),
        };
        let (tls, lifecycle) = (Some(serving.tls.clone()), self.lifecycle.clone());
        Ok(Listener { socket, tls, slots: WEBHOOK_CONNECTIONS, lifecycle }
            .serve(webhook::routes(webhooks))?)
    }

    pub fn authority(&self, socket: TcpListener, tasks: &mut Tasks) -> Result<Server> {
        let (client, keys) = (self.context.connect(CALL_DEADLINE)?, Arc::<SigningKeys>::default());
        let authority = Authority {
            issuance: self.issuance(client.clone()),
            authenticator: Authenticator::new(client.clone(), keys.clone()),
            bodies: Bodies::new(&authority::BODY_CLASSES),
            events: self.context.events.clone(),
        };
        tasks.spawn("signing-keys", async move { keys.follow(&client).await });
        let (tls, lifecycle) = (Some(self.workload.tls.clone()), self.lifecycle.clone());
        Ok(Listener { socket, tls, slots: AUTHORITY_CONNECTIONS, lifecycle }
            .serve(authority::routes(authority))?)
    }

    pub fn kubelet_signer(&self, is_leader: watch::Receiver<bool>, tasks: &mut Tasks) -> Result<()> {
        let client = self.context.connect(CALL_DEADLINE)?;
        let signer = KubeletSigner {
            issuance: self.issuance(client.clone()),
            client,
            events: self.context.events.clone(),
            is_leader,
            standby: pod_certificates::Standby::new(&self.context.instance, Instant::now()),
        };
        let run = async move |kind| pod_certificates::run(&signer, &kind).await;
        tasks.spawn(
            "pod-certificate-requests",
            discovery::while_served(self.apis.clone(), |apis| &apis.requests, run),
        );
        Ok(())
    }

    pub fn issuance(&self, client: Client) -> Issuance {
        let (issuer, rules) = (self.workload.issuer.clone(), self.addresses.rules.subscribe());
        Issuance::new(client, issuer, rules, self.enabled.clone(), &self.context.installation)
    }
}
