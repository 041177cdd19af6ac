//! step-ca's API: its bodies, which our authority also speaks, and a client for either.

use http::{Request, header::CONTENT_TYPE, request::Builder};
use serde::{Deserialize, Serialize, de::DeserializeOwned};

use super::client::{Client, HttpsError};
use crate::{config::BaseUrl, pki::Cert, text::message};

/// The body of `/sign`, `/rekey` and `/enroll`. It holds a token, so it has no `Debug`.
#[derive(Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct SignRequest {
    pub csr: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ott: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub not_before: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub not_after: Option<String>,
    /// Data for the template of a step-ca provisioner. Our authority ignores it.
    #[serde(skip_serializing_if = "Option::is_none", skip_deserializing)]
    pub template_data: Option<serde_json::Value>,
}

/// The body of `/report`, with which an agent tells the operator what it can't see for itself.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum AgentReport {
    /// The agent's current chain, which it sends when the pod's record may name another certificate.
    Certificate(String),
    Failure {
        trouble: FailureKind,
        message: String,
    },
    /// A reload that had failed has worked now.
    Reloaded,
    /// What the app has: the checksum of a trust bundle, and the serial number of the certificate that it serves.
    Confirmed {
        bundle: Option<String>,
        served: Option<String>,
    },
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum FailureKind {
    Renewal,
    Reload,
    NotServed,
    PortClosed,
    PortNotTls,
}

#[derive(Serialize, Deserialize)]
pub struct RootResponse {
    pub ca: String,
}

#[derive(Serialize, Deserialize)]
pub struct RootsResponse {
    pub crts: Vec<String>,
}

#[derive(Serialize, Deserialize)]
pub struct Problem {
    pub status: u16,
    pub message: String,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct SignResponse {
    cert_chain: Vec<String>,
}

#[derive(Clone)]
pub struct StepClient {
    pub url: BaseUrl,
    pub client: Client,
}

impl StepClient {
    /// Fetches a root for a client that trusts none yet. The fingerprint vouches for the answer.
    pub async fn root_by_fingerprint(url: &BaseUrl, fingerprint: &str) -> Result<Cert, HttpsError> {
        let fingerprint: String =
            fingerprint.to_ascii_lowercase().chars().filter(char::is_ascii_hexdigit).collect();
        let root: RootResponse = Self { url: url.clone(), client: Client::unverified(None)? }
            .get(&format!("/root/{fingerprint}"))
            .await?;
        Some(Cert::from_pem(root.ca.as_bytes())?)
            .filter(|root| root.fingerprint() == fingerprint)
            .ok_or(HttpsError::WrongFingerprint)
    }

    pub async fn roots(&self) -> Result<Vec<Cert>, HttpsError> {
        certs(&self.get::<RootsResponse>("/roots").await?.crts)
    }

    /// Returns the leaf, then its chain.
    pub async fn sign(
        &self,
        path: &str,
        header: Option<(&str, &str)>,
        body: &SignRequest,
    ) -> Result<Vec<Cert>, HttpsError> {
        certs(&self.post::<SignResponse>(path, header, body).await?.cert_chain)
    }

    pub async fn post<T: DeserializeOwned>(
        &self,
        path: &str,
        header: Option<(&str, &str)>,
        body: &impl Serialize,
    ) -> Result<T, HttpsError> {
        let request = Request::post(format!("{}{path}", self.url)).header(CONTENT_TYPE, "application/json");
        let request = header.into_iter().fold(request, |request, (name, value)| request.header(name, value));
        self.call(request, serde_json::to_vec(body)?).await
    }

    pub async fn get<T: DeserializeOwned>(&self, path: &str) -> Result<T, HttpsError> {
        self.call(Request::get(format!("{}{path}", self.url)), Vec::new()).await
    }

    async fn call<T: DeserializeOwned>(&self, request: Builder, body: Vec<u8>) -> Result<T, HttpsError> {
        let answer = self.client.send(request.body(body)).await?;
        let status = answer.status();
        if !status.is_success() {
            let reason = serde_json::from_slice::<Problem>(answer.body())
                .map_or_else(|_| "refused".into(), |problem| message(&problem.message));
            return Err(HttpsError::Refused {
                status,
                message: reason,
                retry_after: super::retry_after(answer.headers()),
            });
        }
        Ok(serde_json::from_slice(answer.body())?)
    }
}

fn certs(pems: &[String]) -> Result<Vec<Cert>, HttpsError> {
    Ok(Cert::all_from_pem(pems.join("\n").as_bytes())?)
}
