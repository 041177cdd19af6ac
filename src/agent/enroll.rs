//! The agent's calls to the CA: get a certificate by trying each credential in turn, fetch the roots, and
//! report problems.

use jiff::Timestamp;
use secrecy::ExposeSecret;
use serde::de::IgnoredAny;
use tracing::debug;

use super::{
    AgentError, Settings,
    credentials::{Credentials, Expected},
    error::FailedAttempt,
    projected::Endpoints,
};
use crate::{
    config::BaseUrl,
    https::{
        client::Client,
        step::{AgentReport, SignRequest, StepClient},
    },
    pki::{self, Cert, Csr, PrivateKey, Usage},
    wellknown::POD_HEADER,
};

#[derive(Clone, Copy)]
enum Method<'a> {
    Certificate(&'a Credentials),
    Token(&'a str),
    ServiceAccount,
}

pub struct Caller<'a> {
    pub settings: &'a Settings,
    /// The last credentials that the agent had, even if their files are gone.
    pub current: Option<&'a Credentials>,
}

impl Caller<'_> {
    /// Returns new credentials, and whether step-ca issued them, in which case the operator has no record of them.
    /// With `prefers_token`, the current certificate is tried last. After a lost answer, it would be taken for a stolen copy.
    pub async fn enroll(
        &self,
        expected: &Expected,
        prefers_token: bool,
    ) -> Result<(Credentials, bool), AgentError> {
        let key = PrivateKey::generate(self.settings.key_type)?;
        let csr = Csr::nameless(&key)?.to_pem();
        let endpoints = self.settings.endpoints();
        let mut failures = Vec::<FailedAttempt>::new();
        let mut attempts = self.attempts(&endpoints, expected);
        if prefers_token && endpoints.step_ca.is_none() {
            attempts.sort_by_key(|(method, _)| matches!(method, Method::Certificate(_)));
        }
        for (method, url) in attempts {
            // A CA that is busy would turn away every other credential too.
            if failures.iter().any(|failed| failed.url == *url && failed.source.retry_after().is_some()) {
                continue;
            }
            match self.present(url, method, csr.clone()).await {
                Ok((chain, roots)) => {
                    let fresh = Credentials::new(key, chain, roots, expected.request.clone())?;
                    fresh.check(expected, Timestamp::now())?;
                    return Ok((fresh, endpoints.step_ca.as_ref() == Some(url)));
                }
                Err(source) => {
                    let credential = match method {
                        Method::Certificate(_) => "the current certificate",
                        Method::Token(_) => "the one-time token",
                        Method::ServiceAccount => "the ServiceAccount token",
                    };
                    failures.push(FailedAttempt { credential, url: url.clone(), source: Box::new(source) });
                }
            }
        }
        Err(AgentError::Attempts(failures))
    }

    pub async fn roots(&self) -> Result<Vec<Cert>, AgentError> {
        let Endpoints { authorities, step_ca } = self.settings.endpoints();
        let urls = step_ca.map_or(authorities, |url| vec![url]);
        self.first_answer(&urls, async |ca| self.roots_of(&ca).await).await
    }

    /// The operator may be down, or too old to know this kind of report.
    pub async fn report(&self, report: &AgentReport) -> Result<(), AgentError> {
        let send = async |ca: StepClient| {
            Ok(ca.post::<IgnoredAny>("/report", Some(("authorization", &self.bearer()?)), report).await?)
        };
        let answer = self.first_answer(&self.settings.endpoints().authorities, send).await;
        answer.inspect_err(|error| debug!("the operator did not take a report: {error}")).map(drop)
    }

    fn attempts<'a>(
        &'a self,
        endpoints: &'a Endpoints,
        expected: &Expected,
    ) -> Vec<(Method<'a>, &'a BaseUrl)> {
        let token = self.settings.token.as_ref().map(|token| token.expose_secret().trim());
        let valid = self.current.filter(|current| current.leaf.not_after > Timestamp::now());
        // step-ca's renewal copies the old names, so it is of no use once the pod needs other ones.
        let is_renewable = |current: &&Credentials| {
            endpoints.step_ca.is_none() || current.check(expected, Timestamp::now()).is_ok()
        };
        let own = [
            valid.filter(is_renewable).map(Method::Certificate),
            token.filter(|token| !token.is_empty()).map(Method::Token),
        ];

        let mut attempts = Vec::new();
        attempts.extend(
            endpoints
                .step_ca
                .iter()
                .flat_map(|url| own.into_iter().flatten().map(move |method| (method, url))),
        );
        for url in &endpoints.authorities {
            let methods = own.into_iter().flatten().filter(|_| endpoints.step_ca.is_none());
            attempts.extend(methods.chain([Method::ServiceAccount]).map(|method| (method, url)));
        }
        attempts
    }

    /// Returns the chain and the roots.
    async fn present(
        &self,
        url: &BaseUrl,
        method: Method<'_>,
        csr: String,
    ) -> Result<(Vec<Cert>, Vec<Cert>), AgentError> {
        let settings = self.settings;
        let ca = self
            .connect(url, if let Method::Certificate(identity) = method { Some(identity) } else { None })
            .await?;
        // The roots come first, so that a failure here doesn't waste a token that works only once.
        let roots = self.roots_of(&ca).await?;
        let mut request = SignRequest { csr, ..SignRequest::default() };
        let chain = match method {
            Method::Certificate(_) => ca.sign("/rekey", None, &request).await,
            Method::Token(token) => {
                request.ott = Some(token.to_owned());
                request.not_after = [&settings.duration, &settings.not_after]
                    .into_iter()
                    .flatten()
                    .find(|text| !text.is_empty())
                    .cloned();
                ca.sign("/sign", settings.pod_name.as_deref().map(|name| (POD_HEADER, name)), &request).await
            }
            Method::ServiceAccount => {
                ca.sign("/enroll", Some(("authorization", &self.bearer()?)), &request).await
            }
        };
        Ok((chain?, roots))
    }

    /// step-ca lists only its own roots, so the bundle supplies the additional roots and those of an issuer change.
    async fn roots_of(&self, ca: &StepClient) -> Result<Vec<Cert>, AgentError> {
        let mut roots = ca.roots().await?;
        if self.settings.endpoints().step_ca.as_ref() == Some(&ca.url) {
            let bundle = self.settings.bundle();
            roots.retain(|root| !bundle.contains(root));
            roots.splice(..0, bundle);
        }
        Ok(roots)
    }

    async fn first_answer<T>(
        &self,
        urls: &[BaseUrl],
        call: impl AsyncFn(StepClient) -> Result<T, AgentError>,
    ) -> Result<T, AgentError> {
        let mut result = Err(AgentError::Attempts(Vec::new()));
        for url in urls {
            result = async { call(self.connect(url, None).await?).await }.await;
            if result.is_ok() {
                break;
            }
        }
        result
    }

    /// The fingerprint is frozen in the pod's spec and its root may have retired, so it is a last resort.
    async fn connect(&self, url: &BaseUrl, identity: Option<&Credentials>) -> Result<StepClient, AgentError> {
        // Another cluster's operator has the same DNS name as ours, and must not get this pod's token. So
        // additional roots are not trusted here, and neither is a root that was just removed from the bundle.
        let (mut trusted, additional) = (self.settings.bundle(), self.settings.additional_roots());
        let has_bundle = !trusted.is_empty();
        if let Some(Credentials { chain, roots, leaf, .. }) = self.current {
            let own = pki::verify_chain(chain, roots, Usage::Server, leaf.renewal_due()).ok();
            trusted.extend(roots.iter().filter(|root| !has_bundle || own == Some(root)).cloned());
        }
        trusted.retain(|root| !additional.contains(root));
        if trusted.is_empty() {
            // The fingerprint is empty in a pod that was admitted before there was a CA.
            let fingerprint =
                self.settings.fingerprint.as_ref().filter(|it| !it.is_empty()).ok_or(AgentError::NoRoots)?;
            trusted.push(StepClient::root_by_fingerprint(url, fingerprint).await?);
        }
        let client =
            Client::new(&trusted, identity.map(|identity| (identity.chain.as_slice(), &identity.key)))?;
        Ok(StepClient { url: url.clone(), client })
    }

    fn bearer(&self) -> Result<String, AgentError> {
        Ok(format!(
            "Bearer {}",
            self.settings.service_account_token().map_err(AgentError::ReadToken)?.expose_secret()
        ))
    }
}
