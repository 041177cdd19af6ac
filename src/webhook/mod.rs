//! The admission webhooks: one envelope, and one handler for each route.

mod internal_domain;
mod namespaces;
mod pods;
mod response;
pub(crate) mod review;
mod services;
mod workloads;

use std::{sync::Arc, time::Duration};

use actix_web::{
    HttpResponse,
    web::{self, Data, ServiceConfig},
};
use jiff::Timestamp;
use kube::Client;
pub use review::BODY_CLASSES;
use tokio::sync::watch;

use self::review::answer;
use crate::{
    cluster::{api::index::Index, certificate_apis::CertificateApis},
    config::{GroupResource, InternalDomain},
    https::body::Bodies,
    inject::{AuthorityUrls, Injector},
    issuance::LiveRules,
    issuer::LiveIssuer,
    policy::{Denial, pod_certificate},
    wellknown::route,
    workload::{
        self,
        pod::{Decision, LimitRule, Pod},
    },
};

pub struct Webhooks {
    pub client: Client,
    pub bodies: Bodies,
    pub rules: LiveRules,
    pub authority: watch::Receiver<AuthorityUrls>,
    pub limit_ranges: Arc<Index<Vec<LimitRule>>>,
    pub apis: watch::Receiver<CertificateApis>,
    pub injector: Injector,
    pub issuer: LiveIssuer,
    pub token_lifetime: Duration,
    pub own_namespace: String,
    pub internal_domain: InternalDomain,
    pub protected_kinds: Vec<GroupResource>,
    pub service_secrets: bool,
    pub needs_client_certificate: bool,
}

impl Webhooks {
    fn decide<'a>(&'a self, pod: &'a Pod, namespace: &'a str) -> Result<Option<Decision<'a>>, Denial> {
        let limits: Vec<_> =
            self.limit_ranges.in_namespace(namespace).into_iter().flat_map(|(_, rules)| rules).collect();
        let issuer = self.issuer.borrow().clone();
        let kubelet = self
            .apis
            .borrow()
            .kubelet_support(issuer.needs_csr())
            .and_then(|()| pod_certificate::check_ca(issuer.not_after(), Timestamp::now()));
        workload::pod::decide(
            pod,
            namespace,
            &self.rules.borrow(),
            &limits,
            &self.injector.profile(kubelet, issuer.step_ca_url().is_some()),
        )
    }
}

pub fn routes(webhooks: Webhooks) -> impl Fn(&mut ServiceConfig) + Clone + Send {
    let webhooks = Data::new(webhooks);
    move |app| {
        app.app_data(webhooks.clone())
            .service(
                web::resource(route::PODS)
                    .post(|state, http, body| answer("pods", pods::admit, state, http, body)),
            )
            .service(
                web::resource(route::WORKLOADS)
                    .post(|state, http, body| answer("workloads", workloads::admit, state, http, body)),
            )
            .service(web::resource(route::INTERNAL_DOMAIN).post(|state, http, body| {
                answer("internal_domain", internal_domain::admit, state, http, body)
            }))
            .service(
                web::resource(route::NAMESPACES)
                    .post(|state, http, body| answer("namespaces", namespaces::admit, state, http, body)),
            )
            .route("/healthz", web::get().to(async || HttpResponse::Ok().body("ok\n")));
    }
}
