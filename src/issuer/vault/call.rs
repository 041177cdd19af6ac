//! One call to Vault's API, through the redirects and the passing errors of a cluster with several nodes.

use http::{Method, Request, StatusCode, header::LOCATION};
use serde_json::Value;
use url::Url;

use super::{
    Vault,
    error::{VaultError, VaultRefusal},
};
use crate::cluster::api::backoff::Backoff;

const MAX_REDIRECTS: usize = 3;
const MAX_RETRIES: usize = 4;

/// The outer error means that Vault did not deal with the request, and the inner one that it refused it.
type VaultAnswer = Result<Result<Value, VaultRefusal>, VaultError>;

enum Reply {
    Done(Value),
    Refused(VaultRefusal),
    Redirect(String),
}

impl Vault<'_> {
    /// A call with a body is a POST.
    pub(super) async fn call(&self, path: &str, token: Option<&str>, body: Option<&Value>) -> VaultAnswer {
        let (mut backoff, mut retries) = (Backoff::default(), 0..MAX_RETRIES);
        loop {
            let refusal = match self.follow(path, token, body).await? {
                Ok(answer) => return Ok(Ok(answer)),
                Err(refusal) => refusal,
            };
            match refusal.status.as_u16() {
                503 => return Err(VaultError::Sealed(refusal)),
                // A proxy may have passed the request on, and Vault keeps whatever it has signed.
                502 if token.is_some() => return Err(VaultError::Failing(refusal)),
                // A standby answers 412 until the token has reached it, so a new login would not help.
                412 | 429 | 500 | 502 if retries.next().is_some() => backoff.wait().await,
                // Older versions answer 500 for a lasting cause too, which their words give.
                500 if !refusal.errors.is_empty() => return Ok(Err(refusal)),
                412 | 429 | 500.. => return Err(VaultError::Failing(refusal)),
                _ => return Ok(Err(refusal)),
            }
        }
    }

    /// The token goes along, so the next node has to pass the same check of its certificate.
    async fn follow(&self, path: &str, token: Option<&str>, body: Option<&Value>) -> VaultAnswer {
        let (mut url, mut node) = (format!("{}/v1/{path}", self.config.address), None);
        for _ in 0..=MAX_REDIRECTS {
            let reply = self.send(&url, token, body).await.map_err(|error| match node.take() {
                Some(to) => VaultError::AfterRedirect { to, source: error.into() },
                None => error,
            });
            let location = match reply? {
                Reply::Done(answer) => return Ok(Ok(answer)),
                Reply::Refused(refusal) => return Ok(Err(refusal)),
                Reply::Redirect(location) => location,
            };
            let next = Url::parse(&url).and_then(|url| url.join(&location)).ok();
            let next =
                next.filter(|it| it.scheme() == "https").ok_or(VaultError::InsecureRedirect(location))?;
            (node, url) = (Some(next.origin().ascii_serialization()), next.into());
        }
        Err(VaultError::RedirectLoop(node.unwrap_or_default()))
    }

    async fn send(&self, url: &str, token: Option<&str>, body: Option<&Value>) -> Result<Reply, VaultError> {
        let namespace = Some(self.config.namespace.as_str()).filter(|name| !name.is_empty());
        let method = if body.is_some() { Method::POST } else { Method::GET };
        let mut request = Request::builder().method(method).uri(url).header("x-vault-request", "true");
        for (name, value) in [("x-vault-token", token), ("x-vault-namespace", namespace)] {
            request = value.into_iter().fold(request, |request, value| request.header(name, value));
        }
        let response =
            self.client.send(request.body(body.map(Value::to_string).unwrap_or_default().into())).await?;
        let (status, answer) =
            (response.status(), serde_json::from_slice::<Value>(response.body()).unwrap_or_default());
        Ok(match response.headers().get(LOCATION).and_then(|it| it.to_str().ok()) {
            _ if status.is_success() => Reply::Done(answer),
            Some(location) if status.is_redirection() && status != StatusCode::SEE_OTHER => {
                Reply::Redirect(location.into())
            }
            _ => {
                let errors = answer["errors"].as_array().into_iter().flatten().filter_map(Value::as_str);
                Reply::Refused(VaultRefusal {
                    status,
                    errors: errors.map(str::trim).collect::<Vec<_>>().join("; "),
                })
            }
        })
    }
}
