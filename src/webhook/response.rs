//! From a verdict to the AdmissionReview that answers the API server.

use k8s_openapi::ByteString;
use serde::Serialize;

use crate::policy::Denial;

#[derive(Default)]
pub struct Allowed {
    pub patch: Option<Vec<u8>>,
    pub warnings: Vec<String>,
}

pub type Verdict = Result<Allowed, Denial>;

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct ResponseReview<'a> {
    api_version: &'static str,
    kind: &'static str,
    response: Response<'a>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Response<'a> {
    uid: &'a str,
    allowed: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    status: Option<Denial>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    warnings: Vec<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    patch_type: Option<&'static str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    patch: Option<ByteString>,
}

pub fn encode(uid: &str, verdict: Verdict) -> serde_json::Result<String> {
    let status = verdict.as_ref().err().cloned();
    let Allowed { patch, warnings } = verdict.unwrap_or_default();
    let (patch_type, patch) = patch.map(|patch| ("JSONPatch", ByteString(patch))).unzip();
    let response = Response { uid, allowed: status.is_none(), status, warnings, patch_type, patch };
    serde_json::to_string(&ResponseReview {
        api_version: "admission.k8s.io/v1",
        kind: "AdmissionReview",
        response,
    })
}
