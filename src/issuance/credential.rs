//! From each kind of credential to the live pod that it stands for. Nothing is spent on a caller
//! before it has proved something: each credential is first checked without the API server.

use std::{sync::Arc, time::Instant};

use jiff::Timestamp;
use k8s_openapi::api::{
    authentication::v1::{TokenReview, TokenReviewSpec, UserInfo},
    core::v1::{self as core, Secret},
};
use kube::{
    Api, Client, ResourceExt,
    api::{DeleteParams, ListParams, PostParams},
};
use parking_lot::Mutex;

use super::{
    AuditRecord, ErrorKind, IssuanceError,
    throttle::{NamespaceShares, RateLimit},
};
use crate::{
    cluster::{api::fields, found, pods, signing_keys::SigningKeys},
    issuer::{Issuer, IssuerError},
    pki::{Cert, PodRef},
    recent::Recent,
    text::cut,
    token::{
        SecretRef,
        service_account::{BadServiceAccountToken, Signature},
    },
    wellknown::{AUDIENCE, TOKEN_ID_LABEL, is_dns_label, is_object_name},
    workload::pod::Pod,
};

/// Each replica makes at most this many calls for credentials that turn out to be bad.
const WASTED_CALLS_PER_SECOND: u16 = 20;
/// The most that it takes to find out that a credential is bad.
const CALLS_PER_CREDENTIAL: u16 = 4;
const MAX_PER_NAMESPACE: usize = super::MAX_IN_FLIGHT / 2;

/// What a pod presents. `None` stands for a request that lacks what its route asks for.
#[derive(Clone, Copy)]
pub enum Credential<'a> {
    /// A step client doesn't say which pod it is in, so then the token's label finds it.
    Token {
        token: Option<&'a str>,
        pod_name: Option<&'a str>,
    },
    ServiceAccount(Option<&'a str>),
    /// The TLS handshake has verified it.
    Certificate(Option<&'a Cert>),
}

pub struct Authenticator {
    client: Client,
    keys: Arc<SigningKeys>,
    /// Credentials that looked right, and that the API server then showed to be dead.
    dead: Recent<86400>,
    wasted_calls: Mutex<RateLimit>,
    shares: Arc<Mutex<NamespaceShares>>,
}

/// One request's place in its namespace's share. It is held until the pod's record is written, the costliest call.
pub struct Place(Arc<Mutex<NamespaceShares>>, String);

#[derive(Debug, thiserror::Error)]
#[error("{MAX_PER_NAMESPACE} enrollments are under way for this namespace; try again")]
struct NamespaceIsBusy;

/// A credential that passed the checks that need no call.
enum Claim<'a> {
    Token { id: String, secret: SecretRef, pod_name: Option<&'a str> },
    ServiceAccount(&'a str),
    Certificate(PodRef),
}

/// A pod that exists and has not finished, and for which the caller has a credential.
pub(super) struct LivePod {
    pub pod: Pod,
    pub reference: PodRef,
    pub token: OneTimeToken,
    pub place: Option<Place>,
}

/// The Secret of the one-time token, if that was the credential.
pub(super) struct OneTimeToken(Option<SecretRef>);

#[derive(Debug, thiserror::Error)]
enum BadCredential {
    #[error("the body has no `ott`")]
    NoToken,
    #[error(transparent)]
    Token(IssuerError),
    #[error("the pod that this token was made for does not exist")]
    NoPod,
    #[error("more than one pod has this token's label")]
    SeveralPods,
    #[error(
        "the token's Secret has a finalizer, so the token can't be invalidated after use; remove the finalizer"
    )]
    Finalizer,
    #[error("the token has been used, or its Secret was deleted")]
    Used,
    #[error("send the ServiceAccount token as `Authorization: Bearer`")]
    NoBearer,
    #[error(transparent)]
    ServiceAccount(#[from] BadServiceAccountToken),
    #[error("the API server does not accept the token: {}", cut(.0, 300))]
    Rejected(String),
    #[error("this issuer's certificates don't name their pod; use the ServiceAccount token")]
    CertificatesNotAccepted,
    #[error("this route needs the current certificate, over mTLS")]
    NoCertificate,
    #[error(
        "the certificate is from an intermediate that has been withdrawn, or whose root is retiring; use the ServiceAccount token"
    )]
    Disowned,
    #[error("the certificate was not issued to a pod")]
    NotAPod,
    #[error("the pod's name is not valid")]
    InvalidName,
    #[error("the pod {0} that this credential is for does not exist")]
    Gone(PodRef),
    #[error("pod {0} has finished")]
    Finished(PodRef),
    #[error(
        "this credential has failed before or is signed by an unknown key, and too many credentials like it are being checked; try again"
    )]
    Throttled,
}

impl From<BadCredential> for IssuanceError {
    fn from(cause: BadCredential) -> Self {
        let kind = match cause {
            BadCredential::NoToken | BadCredential::NoCertificate | BadCredential::InvalidName => {
                ErrorKind::Malformed
            }
            BadCredential::Throttled => ErrorKind::Busy,
            _ => ErrorKind::Unauthenticated,
        };
        Self::new(kind, cause)
    }
}

impl Credential<'_> {
    pub(super) fn name(&self) -> &'static str {
        match self {
            Self::Token { .. } => "token",
            Self::ServiceAccount(_) => "service_account",
            Self::Certificate(_) => "certificate",
        }
    }

    /// The same for every spelling of one credential.
    fn bytes(&self) -> &[u8] {
        match self {
            Self::Token { token, .. } | Self::ServiceAccount(token) => {
                token.and_then(|token| token.split('.').nth(1)).unwrap_or_default().as_bytes()
            }
            Self::Certificate(cert) => cert.map_or(&[], |cert| cert.der()),
        }
    }
}

impl Authenticator {
    pub fn new(client: Client, keys: Arc<SigningKeys>) -> Self {
        let wasted_calls = Mutex::new(RateLimit::new(WASTED_CALLS_PER_SECOND, Instant::now()));
        Self { client, keys, dead: Recent::default(), wasted_calls, shares: Arc::default() }
    }

    /// Finds the caller's pod and hands it to `work`. A credential that fails in either step is throttled from then on.
    pub(super) async fn with_pod<T, F: Future<Output = Result<T, IssuanceError>>>(
        &self,
        credential: Credential<'_>,
        issuer: &Issuer,
        record: &mut AuditRecord,
        work: impl FnOnce(LivePod, &mut AuditRecord) -> F,
    ) -> Result<T, IssuanceError> {
        let (claim, is_verified) = self.check_offline(credential, issuer, record)?;
        let namespace = match &claim {
            Claim::Token { secret, .. } => Some(&secret.namespace),
            _ => record.pod.as_ref().map(|pod| &pod.namespace),
        };
        let place = namespace.map(|namespace| self.take_place(namespace)).transpose();
        let place = place.inspect_err(|_| record.is_repeat = true)?;
        record.is_repeat = self.dead.contains(credential.bytes(), Instant::now());
        let is_doubtful = !is_verified || record.is_repeat;
        if is_doubtful && !self.wasted_calls.lock().try_take(CALLS_PER_CREDENTIAL, Instant::now()) {
            return Err(BadCredential::Throttled.into());
        }
        let result = async { work(self.find_pod(claim, place, record).await?, record).await }.await;
        match &result {
            Err(error) if error.kind == ErrorKind::Unauthenticated && !is_doubtful => {
                self.dead.add(credential.bytes(), Instant::now());
            }
            Ok(_) if is_doubtful => self.wasted_calls.lock().give_back(CALLS_PER_CREDENTIAL),
            _ => {}
        }
        result
    }

    fn take_place(&self, namespace: &str) -> Result<Place, IssuanceError> {
        let taken = self.shares.lock().take(namespace, MAX_PER_NAMESPACE, Instant::now());
        taken.map_err(|wait| IssuanceError::new(ErrorKind::Busy, NamespaceIsBusy).retry_after(wait))?;
        Ok(Place(self.shares.clone(), namespace.into()))
    }

    /// The result also says whether the credential's signature is known to be good.
    fn check_offline<'a>(
        &self,
        credential: Credential<'a>,
        issuer: &Issuer,
        record: &mut AuditRecord,
    ) -> Result<(Claim<'a>, bool), BadCredential> {
        let claim = match credential {
            Credential::Token { token, pod_name } => {
                let token = token.ok_or(BadCredential::NoToken)?.trim();
                let claims = issuer.verify_token(token, Timestamp::now()).map_err(BadCredential::Token)?;
                Claim::Token { id: claims.jti, secret: claims.secret.ok_or(BadCredential::NoPod)?, pod_name }
            }
            Credential::ServiceAccount(token) => {
                let token = token.ok_or(BadCredential::NoBearer)?;
                match self.keys.check(token)? {
                    Signature::Verified(pod) => record.pod = Some(pod),
                    Signature::UnknownKey => return Ok((Claim::ServiceAccount(token), false)),
                }
                Claim::ServiceAccount(token)
            }
            Credential::Certificate(_) if !issuer.roots.accept_renewals() => {
                return Err(BadCredential::CertificatesNotAccepted);
            }
            Credential::Certificate(cert) => {
                let cert = cert.ok_or(BadCredential::NoCertificate)?;
                (record.presented_serial, record.pod) = (Some(cert.serial()), cert.pod());
                if issuer.stored.has_disowned(cert) {
                    record.is_repeat = true;
                    return Err(BadCredential::Disowned);
                }
                Claim::Certificate(cert.pod().ok_or(BadCredential::NotAPod)?)
            }
        };
        Ok((claim, true))
    }

    /// TokenReview answers are cached for a while after a pod is deleted, so only a look at the pod counts.
    async fn find_pod(
        &self,
        claim: Claim<'_>,
        place: Option<Place>,
        record: &mut AuditRecord,
    ) -> Result<LivePod, IssuanceError> {
        let (mut reference, token_id, secret) = match claim {
            Claim::Token { id, secret, pod_name } => {
                let name = match pod_name {
                    Some(name) => name.to_owned(),
                    None => self.pod_with_token(&secret.namespace, &id).await?,
                };
                (
                    PodRef { namespace: secret.namespace.clone(), name, uid: String::new() },
                    Some(id),
                    Some(secret),
                )
            }
            Claim::ServiceAccount(token) => {
                let pod = bound_pod(&self.review_token(token).await?);
                (pod.ok_or(BadCredential::from(BadServiceAccountToken::Unbound))?, None, None)
            }
            Claim::Certificate(reference) => (reference, None, None),
        };
        if !is_dns_label(&reference.namespace) || !is_object_name(&reference.name) {
            return Err(BadCredential::InvalidName.into());
        }
        record.pod = Some(reference.clone());

        // A pod has no UID at admission, so its token is tied to it by a label.
        let is_theirs = |pod: &Pod| match &token_id {
            Some(id) => pod.label(TOKEN_ID_LABEL) == Some(id),
            None => pod.metadata.uid.as_ref() == Some(&reference.uid),
        };
        let pod = pods::get(&self.client, &reference.namespace, &reference.name).await?.filter(is_theirs);
        let Some(pod) = pod else { return Err(BadCredential::Gone(reference).into()) };
        reference.uid = pod.metadata.uid.clone().unwrap_or_default();
        record.pod = Some(reference.clone());
        record.service_account = Some(pod.service_account().into());
        if pod.has_finished() {
            return Err(BadCredential::Finished(reference).into());
        }
        Ok(LivePod { pod, reference, token: OneTimeToken(secret), place })
    }

    async fn pod_with_token(&self, namespace: &str, token_id: &str) -> Result<String, IssuanceError> {
        let labeled = ListParams::default().labels(&format!("{TOKEN_ID_LABEL}={token_id}")).limit(2);
        match &fields::IDENTITY
            .within::<core::Pod>(&self.client, namespace)
            .list_metadata(&labeled)
            .await?
            .items[..]
        {
            [pod] => Ok(pod.name_any()),
            [] => Err(BadCredential::NoPod.into()),
            _ => Err(BadCredential::SeveralPods.into()),
        }
    }

    async fn review_token(&self, token: &str) -> Result<UserInfo, IssuanceError> {
        let spec = TokenReviewSpec { token: Some(token.to_owned()), audiences: Some(vec![AUDIENCE.into()]) };
        let review = TokenReview { spec, ..TokenReview::default() };
        let status = Api::all(self.client.clone())
            .create(&PostParams::default(), &review)
            .await?
            .status
            .unwrap_or_default();
        if status.authenticated != Some(true)
            || status.audiences.iter().flatten().all(|audience| audience != AUDIENCE)
        {
            return Err(BadCredential::Rejected(status.error.unwrap_or_default()).into());
        }
        Ok(status.user.unwrap_or_default())
    }
}

impl Drop for Place {
    fn drop(&mut self) {
        self.0.lock().give_back(&self.1);
    }
}

fn bound_pod(user: &UserInfo) -> Option<PodRef> {
    let extra = |key: &str| user.extra.as_ref()?.get(key)?.first().cloned();
    let (namespace, _) = user.username.as_deref()?.strip_prefix("system:serviceaccount:")?.split_once(':')?;
    Some(PodRef {
        namespace: namespace.to_owned(),
        name: extra("authentication.kubernetes.io/pod-name")?,
        uid: extra("authentication.kubernetes.io/pod-uid")?,
    })
}

impl OneTimeToken {
    /// Only one delete of its Secret can succeed, whichever replica sends it.
    pub async fn consume(self, client: &Client) -> Result<(), IssuanceError> {
        let Some(SecretRef { namespace, name }) = self.0 else { return Ok(()) };
        match found(
            fields::IDENTITY
                .within::<Secret>(client, &namespace)
                .delete(&name, &DeleteParams::default())
                .await,
        )? {
            Some(answer) if answer.is_right() => Ok(()),
            // The API server answers with the object when a finalizer keeps it, as often as it is asked.
            Some(_) => Err(BadCredential::Finalizer.into()),
            None => Err(BadCredential::Used.into()),
        }
    }
}
