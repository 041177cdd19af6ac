//! The AdmissionReview envelope: from an HTTP request to a handler's verdict, and back.

use std::time::{Duration, Instant};

use actix_web::{
    HttpMessage, HttpRequest, HttpResponse,
    http::{StatusCode, header::ContentType},
    web::{Data, Payload},
};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::core::ObjectMeta;
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::value::RawValue;
use tracing::{debug, info, warn};

use super::{
    Webhooks,
    response::{Verdict, encode},
};
use crate::{
    https::{body::SizeClass, server::client_certificate},
    object::narrow,
    policy::Denial,
    telemetry::metrics,
    text::{cut, message},
    wellknown::is_dns_label,
};

/// An update carries two objects of up to 3 MiB each.
pub const BODY_CLASSES: [SizeClass; 3] = [
    // Half of all connections fit, and a stalled upload gives way after 0.5 s, so an ordinary review has its turn in time.
    SizeClass { patience: Duration::from_millis(1500), ..SizeClass::new(128 << 10, 12 << 20) },
    SizeClass::new(1 << 20, 4 << 20),
    SizeClass::new(7 << 20, 14 << 20),
];
/// The API server takes no larger object, and what is read from one is a few times its size.
const MAX_OBJECT: usize = 3 << 20;
/// This is within the hooks' timeout of 10 s, so that the user gets our cause and not a bare timeout.
const DEADLINE: Duration = Duration::from_secs(8);

#[derive(Deserialize)]
struct RequestReview<'a> {
    #[serde(borrow)]
    request: Option<Request<'a>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Request<'a> {
    pub uid: String,
    kind: GroupKind,
    #[serde(default)]
    sub_resource: String,
    #[serde(default)]
    pub namespace: String,
    pub operation: Operation,
    #[serde(default)]
    pub dry_run: bool,
    #[serde(borrow)]
    object: Option<&'a RawValue>,
    #[serde(borrow)]
    old_object: Option<&'a RawValue>,
}

#[derive(Deserialize)]
struct GroupKind {
    #[serde(default)]
    group: String,
    kind: String,
}

#[derive(Clone, Copy, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "UPPERCASE")]
pub enum Operation {
    Create,
    Update,
    Delete,
    Connect,
}

/// An object of which only a little of the metadata is read, so a Secret's data is never copied.
#[derive(Deserialize)]
struct Object<'a> {
    #[serde(borrow)]
    metadata: RawMetadata<'a>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct RawMetadata<'a> {
    name: Option<String>,
    deletion_timestamp: Option<Time>,
    #[serde(borrow)]
    labels: Option<&'a RawValue>,
    #[serde(borrow)]
    annotations: Option<&'a RawValue>,
}

impl Request<'_> {
    /// Whether this is about an object of a core kind itself, and not a subresource of one.
    pub fn is_for(&self, kind: &str) -> bool {
        self.kind.group.is_empty() && self.kind.kind == kind && self.sub_resource.is_empty()
    }

    pub fn is_for_ingress(&self) -> bool {
        self.kind.group == "networking.k8s.io" && self.kind.kind == "Ingress"
    }

    pub fn object<T: DeserializeOwned>(&self) -> Result<T, Denial> {
        decode("object", self.object, |text| {
            if text.len() > MAX_OBJECT {
                return Err(serde::de::Error::custom("it is larger than the limit of 3 MiB"));
            }
            serde_json::from_str(text)
        })
    }

    /// The object's name and deletion time, and of its labels and annotations those in `keys`.
    pub fn metadata(&self, keys: &[&str]) -> Result<ObjectMeta, Denial> {
        decode("object", self.object, |text| read_metadata(text, keys))
    }

    /// A DELETE has only the old object's metadata.
    pub fn old_metadata(&self, keys: &[&str]) -> Result<ObjectMeta, Denial> {
        decode("oldObject", self.old_object, |text| read_metadata(text, keys))
    }
}

fn read_metadata(text: &str, keys: &[&str]) -> serde_json::Result<ObjectMeta> {
    let RawMetadata { name, deletion_timestamp, labels, annotations } =
        serde_json::from_str::<Object<'_>>(text)?.metadata;
    let pick =
        |map: Option<&RawValue>| map.map_or(Ok(None), |map| narrow::entries(map, |key| keys.contains(&key)));
    Ok(ObjectMeta {
        name,
        deletion_timestamp,
        labels: pick(labels)?,
        annotations: pick(annotations)?,
        ..ObjectMeta::default()
    })
}

fn decode<T>(
    field: &str,
    raw: Option<&RawValue>,
    read: impl FnOnce(&str) -> serde_json::Result<T>,
) -> Result<T, Denial> {
    let raw = raw.ok_or_else(|| Denial::undecided(format!("the review has no `{field}`")))?;
    read(raw.get()).map_err(|error| {
        // Any user can send an object past a limit, so that must not count as the operator's error.
        let denial = if narrow::is_past_a_limit(&error) { Denial::invalid } else { Denial::undecided };
        denial(format!("the review's `{field}` does not decode: {}", cut(&error.to_string(), 300)))
    })
}

pub async fn answer(
    hook: &'static str,
    handler: impl AsyncFn(&Webhooks, &Request<'_>) -> Verdict,
    webhooks: Data<Webhooks>,
    http: HttpRequest,
    payload: Payload,
) -> HttpResponse {
    let started = Instant::now();
    let refuse = |status: StatusCode, why: &str| {
        // Anyone can cause these, so they are counted and can't fill the log.
        debug!(hook, %status, "{why}");
        metrics::admission(hook, "rejected", started.elapsed());
        HttpResponse::build(status).content_type("text/plain").body(format!("{why}\n"))
    };
    if webhooks.needs_client_certificate && client_certificate(&http).is_none() {
        return refuse(
            StatusCode::UNAUTHORIZED,
            "this route needs a client certificate from the CA in --client-ca",
        );
    }
    let body = match webhooks.bodies.read(&http, payload, (started + DEADLINE).into()).await {
        Ok(body) if body.is_empty() => return refuse(StatusCode::BAD_REQUEST, "the body is empty"),
        Ok(body) => body,
        Err(error) => return refuse(error.status(), &error.to_string()),
    };
    if !http.content_type().eq_ignore_ascii_case("application/json") {
        return refuse(StatusCode::UNSUPPORTED_MEDIA_TYPE, "the Content-Type must be application/json");
    }
    let request = match parse(&body) {
        Ok(request) => request,
        Err(why) => return refuse(StatusCode::BAD_REQUEST, &why.to_string()),
    };

    let too_slow = |_| {
        Err(Denial::undecided("Gatehouse's look-ups got no answer from the API server in time; try again"))
    };
    let verdict = tokio::time::timeout_at((started + DEADLINE).into(), handler(&webhooks, &request))
        .await
        .unwrap_or_else(too_slow)
        .map_err(|denial| Denial { message: message(&denial), ..denial });
    metrics::admission(hook, log(hook, &request, &verdict), started.elapsed());
    match encode(&request.uid, verdict) {
        Ok(answer) => HttpResponse::Ok().content_type(ContentType::json()).body(answer),
        Err(error) => HttpResponse::InternalServerError().body(error.to_string()),
    }
}

#[derive(Debug, thiserror::Error)]
pub(crate) enum BadReview {
    #[error("the body is not an AdmissionReview: {}", cut(&.0.to_string(), 300))]
    Json(#[from] serde_json::Error),
    #[error("the AdmissionReview has no `request`")]
    NoRequest,
    #[error("the review's `namespace` is not a namespace name")]
    Namespace,
    #[error("the review's `uid` is longer than 128 characters")]
    Uid,
}

pub(crate) fn parse(body: &[u8]) -> Result<Request<'_>, BadReview> {
    let request = serde_json::from_slice::<RequestReview<'_>>(body)?.request.ok_or(BadReview::NoRequest)?;
    // Anyone who reaches the port can send a review, and the namespace goes into URLs.
    if !request.namespace.is_empty() && !is_dns_label(&request.namespace) {
        return Err(BadReview::Namespace);
    }
    if request.uid.len() > 128 {
        return Err(BadReview::Uid);
    }
    Ok(request)
}

/// Returns the outcome's name.
fn log(hook: &str, request: &Request<'_>, verdict: &Verdict) -> &'static str {
    let Request { uid, namespace, .. } = request;
    match verdict {
        Ok(allowed) => {
            debug!(hook, uid, namespace, patched = allowed.patch.is_some(), "allowed");
            if allowed.patch.is_some() { "patched" } else { "allowed" }
        }
        Err(Denial { code: ..500, message }) => {
            info!(hook, uid, namespace, "denied: {message}");
            "denied"
        }
        Err(Denial { message, .. }) => {
            warn!(hook, uid, namespace, "could not decide: {message}");
            "error"
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::workload::pod::Pod;

    const REVIEW: &str = r#"{"request": {"uid": "1", "kind": {"kind": "Pod"}, "namespace": "shop", "operation": "CREATE",
        "object": {"metadata": {"name": "a"}, "spec": {"containers": [{"name": "app"}]}}}}"#;

    proptest! {
        #![proptest_config(crate::properties::seeded())]

        #[test]
        fn a_damaged_review_is_read_as_plain_json_would_be_or_refused(body in crate::properties::damaged(REVIEW.into())) {
            let json = serde_json::from_slice::<serde_json::Value>(&body);
            match (parse(&body), json) {
                (Ok(request), Ok(json)) => {
                    let expected = &json["request"];
                    prop_assert_eq!(expected["uid"].as_str(), Some(request.uid.as_str()));
                    prop_assert_eq!(expected["namespace"].as_str().unwrap_or_default(), &request.namespace);
                    prop_assert!(request.namespace.bytes().all(|c| c.is_ascii_alphanumeric() || c == b'-'));
                    match request.object::<Pod>() {
                        Ok(pod) => prop_assert_eq!(pod.metadata.name.as_deref(), expected["object"]["metadata"]["name"].as_str()),
                        Err(denial) => prop_assert!(denial.code == 500 && denial.message.contains("`object`"), "{}", denial),
                    }
                }
                // A string that is skipped is not decoded.
                (Ok(_), Err(error)) => prop_assert!(error.to_string().contains("unicode"), "{}", error),
                (Err(BadReview::NoRequest), Ok(json)) => prop_assert!(json["request"].is_null()),
                (Err(BadReview::Namespace), Ok(json)) => prop_assert_ne!(&json["request"]["namespace"], "shop"),
                (Err(error), Ok(json)) => prop_assert_ne!(json, serde_json::from_str::<serde_json::Value>(REVIEW).unwrap(), "{}", error),
                (Err(_), Err(_)) => {}
            }
        }
    }
}
