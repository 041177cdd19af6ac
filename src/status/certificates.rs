//! The state of certificates, from the record on each pod and each Secret.

use std::{collections::BTreeMap, fmt};

use futures::TryFutureExt;
use jiff::Timestamp;
use kube::{Client, core::ObjectMeta};
use serde::Serialize;

use super::CheckError;
use crate::{
    cluster::{ClusterError, bundle::Bundle, events, pods, secrets},
    pki::Cert,
    workload::{
        annotations,
        pod::Pod,
        record::{CertificateRecord, Failure},
        secret::{self, SecretOwner, takeover},
        state::State,
    },
};

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Row {
    pub namespace: String,
    #[serde(flatten)]
    pub holder: Holder,
    pub state: State,
    pub serial: Option<String>,
    pub names: Option<String>,
    pub not_after: Option<Timestamp>,
    pub last_failure: Option<Failure>,
    /// Why the state is not `Valid`.
    pub detail: String,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub enum Holder {
    Pod(String),
    Service(String),
    /// A Secret that is no Service's.
    Secret(String),
}

#[derive(Default, Serialize)]
pub struct Listing {
    pub certificates: Vec<Row>,
    /// Checks that could not be made.
    pub skipped: Vec<String>,
}

/// Lists the certificates of one namespace, or of all.
pub async fn list(client: &Client, namespace: Option<&str>) -> Result<Listing, CheckError> {
    let mut found = BTreeMap::<String, Vec<_>>::new();
    let collect = |pod: Pod| {
        let record = CertificateRecord::of(&pod.metadata);
        let asks = pod.annotation(annotations::NAME).is_some() || pod.is_served_by_kubelet();
        if !pod.has_finished() && (record.issued.is_some() || asks) {
            let summary = (
                Holder::Pod(pod.metadata.name.clone().unwrap_or_default()),
                record,
                ListedDelivery::of(&pod),
            );
            found.entry(pod.metadata.namespace.unwrap_or_default()).or_default().push(summary);
        }
    };
    pods::for_each(client, namespace, collect).await?;

    let mut listing = Listing::default();
    let delivered =
        secrets::delivered(client, namespace).map_ok(|all| all.into_iter().map(|it| (None, Some(it))));
    match futures::try_join!(secrets::list(client, namespace), delivered) {
        Ok((renewed, delivered)) => {
            for pair in renewed.into_iter().chain(delivered) {
                if let Some(SecretRecord { namespace, holder, record, delivery }) =
                    of_pair(client, pair).await
                {
                    found.entry(namespace).or_default().push((holder, record, delivery));
                }
            }
        }
        Err(error) => listing.skipped.push(format!("the Secrets of Services: {error}")),
    }
    for (namespace, pods) in found {
        let roots = trusted_roots(client, &namespace).await.unwrap_or_else(|error| {
            listing
                .skipped
                .push(format!("whether the certificates in `{namespace}` are under a trusted root: {error}"));
            None
        });
        let row = |(name, record, delivery)| Row::new(&namespace, name, record, &delivery, roots.as_deref());
        listing.certificates.extend(pods.into_iter().map(row));
    }
    Ok(listing)
}

/// The roots that pods in the namespace are told to trust.
pub(super) async fn trusted_roots(
    client: &Client,
    namespace: &str,
) -> Result<Option<Vec<Cert>>, ClusterError> {
    Ok(Bundle::read(client, namespace).await?.map(|bundle| bundle.roots()).filter(|roots| !roots.is_empty()))
}

pub(super) struct SecretRecord {
    pub namespace: String,
    pub holder: Holder,
    pub record: CertificateRecord,
    pub delivery: ListedDelivery,
}

/// Takes a Service and its Secret, or either. Where there is no record, the last Event stands in.
pub(super) async fn of_pair(
    client: &Client,
    (service, secret): (Option<ObjectMeta>, Option<ObjectMeta>),
) -> Option<SecretRecord> {
    let asker = service.as_ref().or(secret.as_ref())?;
    let mut record = CertificateRecord::read(secret.as_ref().and_then(|it| it.annotations.as_ref()));
    let delivery = match secret.as_ref().map(|it| (it, secret::owner(it))) {
        Some((it, _)) if takeover::is_under_way(it) => ListedDelivery::Takeover,
        Some((_, SecretOwner::Csr(name))) => ListedDelivery::Csr(name.into()),
        Some((_, SecretOwner::Service(_))) if service.is_none() => ListedDelivery::Orphan,
        _ => ListedDelivery::Secret,
    };
    if delivery == ListedDelivery::Secret && record.issued.is_none() && record.failure.is_none() {
        record.failure = last_warning(client, asker).await;
    }
    let holder = if service.is_some() { Holder::Service } else { Holder::Secret }(asker.name.clone()?);
    Some(SecretRecord { namespace: asker.namespace.clone()?, holder, record, delivery })
}

async fn last_warning(client: &Client, object: &ObjectMeta) -> Option<Failure> {
    let (namespace, uid) = (object.namespace.as_ref()?, object.uid.as_ref()?);
    let ours = format!("involvedObject.uid={uid},type=Warning,reportingComponent={}", events::CONTROLLER);
    let last = events::latest(client, namespace, &ours).await.ok()??;
    Some(Failure {
        pod_uid: String::new(),
        time: last.event_time?.0,
        reason: last.reason?,
        message: last.message?,
        serial: None,
    })
}

/// How the certificates get to where they are used.
#[derive(Clone, PartialEq, Eq)]
pub(super) enum ListedDelivery {
    NotInjected,
    Once,
    Renewed,
    Kubelet,
    Secret,
    /// A Secret that still has somebody else's certificate.
    Takeover,
    /// A Secret whose Service is gone.
    Orphan,
    /// A Secret that the CSR of this name was delivered to.
    Csr(String),
}

impl ListedDelivery {
    pub fn of(pod: &Pod) -> Self {
        match pod.init_agents().next() {
            None if pod.is_served_by_kubelet() => Self::Kubelet,
            None => Self::NotInjected,
            Some(_) if pod.is_renewed() => Self::Renewed,
            Some(_) => Self::Once,
        }
    }
}

impl fmt::Display for Holder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Pod(name) => f.write_str(name),
            Self::Service(name) => write!(f, "service/{name}"),
            Self::Secret(name) => write!(f, "secret/{name}"),
        }
    }
}

impl Row {
    pub(super) fn new(
        namespace: &str,
        holder: Holder,
        record: CertificateRecord,
        delivery: &ListedDelivery,
        roots: Option<&[Cert]>,
    ) -> Self {
        // The root of another signer is not on record.
        let roots = roots.filter(|_| {
            record.issued.as_ref().is_none_or(|it| !it.root.is_empty())
                || !matches!(delivery, ListedDelivery::Csr(_))
        });
        let state = record.state(roots, Timestamp::now());
        let problem = match state {
            State::Valid | State::NotServed | State::Failing => None,
            State::Expired => Some("the certificate has expired"),
            State::Untrusted => Some("its root is no longer in the trust bundle"),
            State::Overdue => Some("the renewal is overdue"),
            State::Stale => Some("its `ca.crt` differs from the trust bundle; its Events say why"),
            State::Unknown if *delivery == ListedDelivery::NotInjected => Some("nothing was injected"),
            State::Unknown if *delivery == ListedDelivery::Kubelet => {
                Some("no certificate has been issued yet")
            }
            State::Unknown if *delivery == ListedDelivery::Secret => {
                Some("it has no certificate; is `serviceSecrets.enabled` on?")
            }
            State::Unknown if *delivery == ListedDelivery::Takeover => {
                Some("it is being taken over, and still has its old key")
            }
            State::Unknown => Some(
                "no certificate is on record: either none has been issued yet, or it was issued before Gatehouse was upgraded, or autocert's image got it directly from step-ca",
            ),
        };
        let advice = match (delivery, state) {
            (ListedDelivery::Once, State::Expired | State::Untrusted | State::Overdue) => {
                Some("the pod has no renewer, so create it again")
            }
            (ListedDelivery::Kubelet, State::Untrusted) => {
                Some("the kubelet won't renew early, so create the pod again")
            }
            (ListedDelivery::Orphan, _) => Some("no Service asks for it, so it is not renewed; delete it"),
            _ => None,
        };
        let parts = [
            problem.map(String::from),
            advice.map(String::from),
            if let ListedDelivery::Csr(name) = delivery {
                Some(format!("from CSR {name}, and not renewed"))
            } else {
                None
            },
            record
                .current_failure()
                .map(|failure| format!("{} at {}: {}", failure.reason, failure.time, failure.message)),
        ];
        let CertificateRecord { issued, failure, .. } = record;
        Self {
            namespace: namespace.into(),
            holder,
            state,
            not_after: issued.as_ref().map(|issued| issued.not_after),
            serial: issued.as_ref().map(|issued| issued.serial.clone()),
            names: issued.map(|issued| issued.names),
            last_failure: failure,
            detail: parts.into_iter().flatten().collect::<Vec<_>>().join("; "),
        }
    }
}
