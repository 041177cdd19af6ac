//! The reconcilers, which run in one replica at a time.

use std::rc::Rc;

use k8s_openapi::{
    api::admissionregistration::v1::{MutatingWebhookConfiguration, ValidatingWebhookConfiguration},
    apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition,
    kube_aggregator::pkg::apis::apiregistration::v1::APIService,
};

use super::{
    Context, Services, Tasks,
    audiences::{ApiServer, Workloads},
    trust::ServingCa,
};
use crate::{
    cluster::{consumers::Consumers, survey::Survey},
    controller::{
        ca_injection, ca_injection::CaInjector, cluster_trust_bundle, csr, csr::CsrReconciler, expiry,
        registration::Registrar, secrets::SecretReconciler, token_gc, trust_bundle::Publisher,
        write_limit::WriteLimit,
    },
    live::discovery,
    policy::webhooks::WebhookSettings,
    recent::Recent,
};

/// Returns `None` if the webhooks are registered by hand.
pub fn registrar(context: &Context, serving: &ServingCa) -> Option<Rc<Registrar>> {
    let Context { flags, config, client, events, installation, .. } = context;
    let registrar = Registrar {
        client: client.clone(),
        settings: WebhookSettings {
            installation: installation.clone(),
            service_port: flags.service_port,
            url: flags.webhook_url.clone(),
            internal_domain: config.internal_domain.clone(),
            namespace_protection: flags.enable_namespace_protection,
        },
        roots: serving.roots.clone(),
        keep_selector_keys: config.registration.keep_selector_keys.clone(),
        owner: flags.owner_cluster_role.clone(),
        pod_name: flags.pod_name.clone(),
        events: events.clone(),
    };
    flags.enable_webhooks_registration.then(|| Rc::new(registrar))
}

pub fn spawn(services: &Services<'_>, serving: &ServingCa, registrar: Option<Rc<Registrar>>) -> Tasks {
    let Services { context, workload, apis, .. } = services;
    let Context { flags, config, client, events, .. } = context;
    let mut tasks = Tasks::default();
    let publish = {
        let (client, issuer, events) = (client.clone(), workload.issuer.clone(), events.clone());
        async move |kind| cluster_trust_bundle::run(&client, &kind, &issuer, &events).await
    };
    tasks.spawn(
        "cluster-trust-bundle",
        discovery::while_served(apis.clone(), |apis| &apis.trust_bundles, publish),
    );
    tasks.spawn("pod-expiry", expiry::of_pods(client.clone(), workload.issuer.clone(), events.clone()));
    if let Some(registrar) = registrar.clone() {
        tasks.spawn("registration", async move { registrar.run().await });
    }
    spawn_workload_ca(services, &mut tasks);
    if let Some((keeper, issuer)) = serving.kept.clone() {
        tasks.spawn("serving-ca-rotation", async move {
            Box::pin(keeper.lead(&issuer, &ApiServer(registrar))).await
        });
    }
    if config.token_collector.enabled {
        let (client, lifetime) = (client.clone(), config.token_lifetime());
        tasks.spawn("token-collector", async move { token_gc::run(&client, lifetime).await });
    }
    if config.csr.enabled {
        let reconciler = CsrReconciler {
            client: client.clone(),
            issuance: services.issuance(client.clone()),
            monitored_id: flags.monitored_id.clone(),
            other_signers: config.csr.signers.clone(),
            events: events.clone(),
            superseded: Recent::default(),
        };
        tasks.spawn("csrs", csr::run(reconciler));
    }
    if config.has_service_secrets() {
        spawn_secrets(services, &mut tasks);
    }
    if config.ca_injection.enabled {
        spawn_ca_injection(services, &mut tasks);
    }
    tasks
}

fn spawn_workload_ca(services: &Services<'_>, tasks: &mut Tasks) {
    let Services { context, addresses, workload, apis, .. } = services;
    let Context { client, config, events, installation, .. } = context;
    let (namespace, urls) = (installation.namespace.clone(), addresses.authority.subscribe());
    let bundles =
        Rc::new(Publisher::new(client.clone(), namespace, workload.issuer.clone(), urls, events.clone()));
    let audience = Workloads {
        bundles: bundles.clone(),
        consumers: Consumers::new(client, config),
        survey: Survey::new(client, config),
        apis: apis.clone(),
    };
    tasks.spawn("trust-bundles", async move { Box::pin(bundles.run()).await });
    let (keeper, issuer) = (workload.keeper.clone(), workload.issuer.clone());
    tasks.spawn("workload-ca-rotation", async move { Box::pin(keeper.lead(&issuer, &audience)).await });
}

fn spawn_secrets(services: &Services<'_>, tasks: &mut Tasks) {
    let Context { client, config, events, .. } = services.context;
    let issuance = services.issuance(client.clone());
    let reconciler =
        Rc::new(SecretReconciler::new(client.clone(), issuance, events.clone(), config.ca_injection.enabled));
    let inputs =
        || (reconciler.clone(), services.workload.issuer.clone(), services.addresses.rules.subscribe());
    let (reconciler, issuer, rules) = inputs();
    tasks.spawn("service-secrets", async move { reconciler.serve_services(issuer, rules).await });
    let (reconciler, issuer, rules) = inputs();
    tasks.spawn("secrets", async move { reconciler.serve_secrets(issuer, rules).await });
    tasks.spawn(
        "secret-expiry",
        expiry::of_secrets(client.clone(), services.workload.issuer.clone(), events.clone()),
    );
}

fn spawn_ca_injection(services: &Services<'_>, tasks: &mut Tasks) {
    let reconciler = Rc::new(CaInjector {
        client: services.context.client.clone(),
        issuer: services.workload.issuer.clone(),
        events: services.context.events.clone(),
        writes: WriteLimit::default(),
        has_secrets: services.context.config.has_service_secrets(),
    });
    tasks.spawn("mutating-ca-bundles", ca_injection::run::<MutatingWebhookConfiguration>(reconciler.clone()));
    tasks.spawn(
        "validating-ca-bundles",
        ca_injection::run::<ValidatingWebhookConfiguration>(reconciler.clone()),
    );
    tasks.spawn("crd-ca-bundles", ca_injection::run::<CustomResourceDefinition>(reconciler.clone()));
    tasks.spawn("api-service-ca-bundles", ca_injection::run::<APIService>(reconciler));
}
