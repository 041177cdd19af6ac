//! The state of certificates, from the record on each pod and on each Service's Secret.

use std::{collections::BTreeMap, fmt};

use jiff::Timestamp;
use kube::{Client, core::ObjectMeta};
use serde::Serialize;

use super::Error;
use crate::{
    cluster::{self, bundle::Bundle, events, pods, service_secrets},
    pki::Cert,
    workload::{
        annotations,
        pod::Pod,
        record::{CertificateRecord, Failure},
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
    /// A Secret that was made for a Service that is not there.
    Secret(String),
}

#[derive(Default, Serialize)]
pub struct Listing {
    pub certificates: Vec<Row>,
    /// Checks that could not be made.
    pub skipped: Vec<String>,
}

/// Lists the certificates of one namespace, or of all.
pub async fn list(client: &Client, namespace: Option<&str>) -> Result<Listing, Error> {
    let mut found = BTreeMap::<String, Vec<_>>::new();
    let collect = |pod: Pod| {
        let record = CertificateRecord::of(&pod.metadata);
        let asks = pod.annotation(annotations::NAME).is_some() || pod.is_served_by_kubelet();
        if !pod.has_finished() && (record.issued.is_some() || asks) {
            let summary =
                (Holder::Pod(pod.metadata.name.clone().unwrap_or_default()), record, Delivery::of(&pod));
            found.entry(pod.metadata.namespace.unwrap_or_default()).or_default().push(summary);
        }
    };
    pods::for_each(client, namespace, collect).await?;

    let mut listing = Listing::default();
    match of_services(client, namespace).await {
        Ok(services) => {
            for (namespace, holder, record) in services {
                found.entry(namespace).or_default().push((holder, record, Delivery::Secret));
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
        let row = |(name, record, delivery)| Row::new(&namespace, name, record, delivery, roots.as_deref());
        listing.certificates.extend(pods.into_iter().map(row));
    }
    Ok(listing)
}

/// The roots that pods in the namespace are told to trust.
pub(super) async fn trusted_roots(client: &Client, namespace: &str) -> cluster::Result<Option<Vec<Cert>>> {
    Ok(Bundle::read(client, namespace).await?.map(|bundle| bundle.roots()).filter(|roots| !roots.is_empty()))
}

/// Returns each record with its namespace.
pub(super) async fn of_services(
    client: &Client,
    namespace: Option<&str>,
) -> Result<Vec<(String, Holder, CertificateRecord)>, Error> {
    let mut found = Vec::new();
    for pair in service_secrets::list(client, namespace).await? {
        found.extend(of_pair(client, pair).await);
    }
    Ok(found)
}

/// A Service that has no Secret has no record, so its last Event stands in.
pub(super) async fn of_pair(
    client: &Client,
    pair: (Option<ObjectMeta>, Option<ObjectMeta>),
) -> Option<(String, Holder, CertificateRecord)> {
    let read = |secret: &ObjectMeta| CertificateRecord::read(secret.annotations.as_ref());
    let name = |object: &ObjectMeta| object.name.clone().unwrap_or_default();
    let (holder, record, namespace) = match pair {
        (Some(service), Some(secret)) => (Holder::Service(name(&service)), read(&secret), service.namespace),
        (None, Some(secret)) => (Holder::Secret(name(&secret)), read(&secret), secret.namespace),
        (Some(service), None) => {
            let failure = last_warning(client, &service).await;
            (
                Holder::Service(name(&service)),
                CertificateRecord { failure, ..CertificateRecord::default() },
                service.namespace,
            )
        }
        (None, None) => return None,
    };
    Some((namespace?, holder, record))
}

async fn last_warning(client: &Client, service: &ObjectMeta) -> Option<Failure> {
    let (namespace, uid) = (service.namespace.as_ref()?, service.uid.as_ref()?);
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
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Delivery {
    NotInjected,
    Once,
    Renewed,
    Kubelet,
    Secret,
}

impl Delivery {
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
        delivery: Delivery,
        roots: Option<&[Cert]>,
    ) -> Self {
        let state = record.state(roots, Timestamp::now());
        let problem = match state {
            State::Valid | State::NotServed | State::Failing => None,
            State::Expired => Some("the certificate has expired"),
            State::Untrusted => Some("its root is no longer in the trust bundle"),
            State::Overdue => Some("the renewal is overdue"),
            State::Stale => Some("its `ca.crt` differs from the trust bundle; the Service's Events say why"),
            State::Unknown if delivery == Delivery::NotInjected => Some("nothing was injected"),
            State::Unknown if delivery == Delivery::Kubelet => Some("no certificate has been issued yet"),
            State::Unknown if delivery == Delivery::Secret => {
                Some("it has no Secret; is `serviceSecrets.enabled` on?")
            }
            State::Unknown => Some(
                "no certificate is on record: either none has been issued yet, or it was issued before Gatehouse was upgraded, or autocert's image got it directly from step-ca",
            ),
        };
        let advice = match (delivery, state) {
            (Delivery::Once, State::Expired | State::Untrusted | State::Overdue) => {
                Some("the pod has no renewer, so create it again")
            }
            (Delivery::Kubelet, State::Untrusted) => {
                Some("the kubelet won't renew early, so create the pod again")
            }
            _ if matches!(holder, Holder::Secret(_)) => {
                Some("no Service asks for it, so it is not renewed; delete it")
            }
            _ => None,
        };
        let parts = [
            problem.map(String::from),
            advice.map(String::from),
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
