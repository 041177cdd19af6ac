//! The authority's routes.

use std::time::Duration;

use actix_web::{
    HttpRequest, HttpResponse,
    http::header::AUTHORIZATION,
    web::{self, Data, Path, Payload, ServiceConfig},
};
use serde::de::DeserializeOwned;
use serde_json::json;
use tokio::time::Instant;

use super::{Authority, error::ApiError};
use crate::{
    https::{
        body::Body,
        server::{client_certificate, slow_down},
        step::{RootResponse, RootsResponse, SignRequest},
    },
    issuance::{credential::Credential, pod::PodRequest, pod_record::Recorder},
    pki::Cert,
    wellknown::POD_HEADER,
};

/// How long a large body may wait for memory.
const QUEUE_DEADLINE: Duration = Duration::from_secs(2);

type RouteResult = Result<HttpResponse, ApiError>;

pub fn routes(authority: Authority) -> impl Fn(&mut ServiceConfig) + Clone + Send {
    let authority = Data::new(authority);
    move |app| {
        let at = |path: &str| web::resource([path.to_owned(), format!("/1.0{path}")]);
        app.app_data(authority.clone())
            .service(at("/sign").post(sign))
            .service(at("/enroll").post(enroll))
            .service(at("/rekey").post(rekey))
            .service(at("/renew").post(renew))
            .service(at("/report").post(report))
            .service(at("/roots").get(roots))
            .service(at("/federation").get(roots))
            .service(at("/roots.pem").get(roots_pem))
            .service(at("/version").get(async || web::Json(json!({"version": env!("CARGO_PKG_VERSION")}))))
            .service(at("/root/{fingerprint}").get(root))
            .service(at("/health").get(async || web::Json(json!({"status": "ok"}))))
            .default_service(web::to(async || RouteResult::Err(ApiError::NoRoute)));
    }
}

async fn roots(authority: Data<Authority>) -> HttpResponse {
    let crts = authority.issuance.issuer().roots.published().iter().map(Cert::to_pem).collect();
    // step-ca answers 201 here, and its clients may depend on that.
    HttpResponse::Created().json(RootsResponse { crts })
}

async fn roots_pem(authority: Data<Authority>) -> HttpResponse {
    HttpResponse::Ok()
        .content_type("application/x-pem-file")
        .body(Cert::bundle(authority.issuance.issuer().roots.published()))
}

async fn root(authority: Data<Authority>, fingerprint: Path<String>) -> RouteResult {
    let (wanted, issuer) = (fingerprint.replace('-', "").to_ascii_lowercase(), authority.issuance.issuer());
    let root = issuer.roots.published().iter().find(|root| root.fingerprint() == wanted);
    Ok(HttpResponse::Ok().json(RootResponse { ca: root.ok_or(ApiError::NoRoot)?.to_pem() }))
}

async fn sign(authority: Data<Authority>, http: HttpRequest, payload: Payload) -> RouteResult {
    let (body, _memory): (SignRequest, _) = authority.read(&http, payload).await?;
    let credential = Credential::Token { token: body.ott.as_deref(), pod_name: header(&http, POD_HEADER) };
    let [not_before, not_after] =
        [&body.not_before, &body.not_after].map(|time| time.as_deref().unwrap_or_default());
    authority
        .respond(
            &http,
            PodRequest { not_before, not_after, ..authority.request(&http, credential, Some(&body.csr)) },
        )
        .await
}

async fn enroll(authority: Data<Authority>, http: HttpRequest, payload: Payload) -> RouteResult {
    let (body, _memory): (SignRequest, _) = authority.read(&http, payload).await?;
    authority.respond(&http, authority.request(&http, bearer(&http), Some(&body.csr))).await
}

async fn rekey(authority: Data<Authority>, http: HttpRequest, payload: Payload) -> RouteResult {
    let (body, _memory): (SignRequest, _) = authority.read(&http, payload).await?;
    let credential = Credential::Certificate(client_certificate(&http));
    authority.respond(&http, authority.request(&http, credential, Some(&body.csr))).await
}

async fn renew(authority: Data<Authority>, http: HttpRequest) -> RouteResult {
    authority
        .respond(&http, authority.request(&http, Credential::Certificate(client_certificate(&http)), None))
        .await
}

async fn report(authority: Data<Authority>, http: HttpRequest, payload: Payload) -> RouteResult {
    let (report, _memory) = authority.read(&http, payload).await?;
    authority.recorder().report(&authority.authenticator, bearer(&http), &report).await?;
    Ok(HttpResponse::Ok().json(json!({"status": "ok"})))
}

impl Authority {
    /// The body keeps its share of the memory for as long as the caller holds it.
    async fn read<T: DeserializeOwned>(
        &self,
        http: &HttpRequest,
        payload: Payload,
    ) -> Result<(T, Body<'_>), ApiError> {
        let body = self.bodies.read(http, payload, Instant::now() + QUEUE_DEADLINE).await?;
        let decoded = serde_json::from_slice(&body);
        Ok((decoded.map_err(|error| ApiError::Json { line: error.line(), column: error.column() })?, body))
    }

    fn request<'a>(
        &'a self,
        http: &HttpRequest,
        credential: Credential<'a>,
        csr: Option<&'a str>,
    ) -> PodRequest<'a> {
        let (authenticator, source) = (&self.authenticator, http.peer_addr().map(|peer| peer.ip()));
        PodRequest { authenticator, credential, source, csr, not_before: "", not_after: "", found: None }
    }

    fn recorder(&self) -> Recorder<'_> {
        Recorder { issuance: &self.issuance, events: &self.events }
    }

    async fn respond(&self, http: &HttpRequest, mut request: PodRequest<'_>) -> RouteResult {
        let outcome = self.issuance.issue(&mut request).await.map(|(chain, ())| chain);
        if let Some((pod, _place)) = request.found {
            self.recorder().outcome(&pod, outcome.as_deref()).await;
        }
        if outcome.as_ref().is_err_and(|error| error.is_in_flood) {
            slow_down(http).await;
        }
        let pems: Vec<_> = outcome?.iter().map(Cert::to_pem).collect();
        let ca = pems
            .get(1)
            .cloned()
            .or_else(|| self.issuance.issuer().roots.published().first().map(Cert::to_pem));
        let tls_options = json!({
            "cipherSuites": ["TLS_ECDHE_ECDSA_WITH_CHACHA20_POLY1305_SHA256", "TLS_ECDHE_ECDSA_WITH_AES_128_GCM_SHA256"],
            "minVersion": 1.2, "maxVersion": 1.3, "renegotiation": false,
        });
        Ok(HttpResponse::Created()
            .json(json!({"crt": pems.first(), "ca": ca, "certChain": pems, "tlsOptions": tls_options})))
    }
}

fn bearer(http: &HttpRequest) -> Credential<'_> {
    Credential::ServiceAccount(
        header(http, AUTHORIZATION.as_str()).and_then(|value| value.strip_prefix("Bearer ")),
    )
}

fn header<'a>(http: &'a HttpRequest, name: &str) -> Option<&'a str> {
    http.headers().get(name)?.to_str().ok()
}
