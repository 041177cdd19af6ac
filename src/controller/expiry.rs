//! Notices certificates that have gone bad, also when no request for one arrives. It watches only the metadata of pods
//! and Secrets that have a record.

use std::{cell::Cell, collections::HashMap, convert::Infallible, pin::pin, rc::Rc, time::Duration};

use futures::{StreamExt, stream::FuturesUnordered};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::{Pod, Secret};
use kube::{
    Client,
    core::{ObjectMeta, PartialObjectMeta},
};
use kube_runtime::watcher;

use crate::{
    cluster::{
        Kind,
        api::{
            fields,
            index::{Index, Key},
            watch,
        },
        events::Events,
        pods, service_secrets,
    },
    issuer::LiveIssuer,
    telemetry::metrics::Counts,
    workload::{
        record::CertificateRecord,
        secret,
        state::{Health, State, Trusted},
    },
};

/// A tick makes no API call unless an Event is due.
const TICK: Duration = Duration::from_secs(2);
/// The Events are spread out, since after a long outage every certificate in the cluster has expired.
const MAX_EVENTS_AT_ONCE: usize = 20;
/// A team can forge any number of records, and must not use up the others' Events.
const MAX_EVENTS_PER_NAMESPACE: usize = MAX_EVENTS_AT_ONCE / 2;

const LABELS: [(State, &str); 7] = [
    (State::Expired, "expired"),
    (State::Untrusted, "untrusted"),
    (State::Overdue, "overdue"),
    (State::NotServed, "not_served"),
    (State::Failing, "failing"),
    (State::Stale, "stale"),
    (State::Valid, "valid"),
];

struct Tracked {
    uid: Box<str>,
    health: Health,
    /// What the last Event about this certificate said.
    reported: Cell<State>,
}

pub async fn of_pods(client: Client, issuer: LiveIssuer, events: Events) -> Infallible {
    let running = watch::all().labels(&pods::recorded()).fields(pods::UNFINISHED);
    run::<Pod>(&client, running, &issuer, &events, Counts::pod_certificates()).await
}

pub async fn of_secrets(client: Client, issuer: LiveIssuer, events: Events) -> Infallible {
    let ours = watch::all().labels(&service_secrets::selector());
    run::<Secret>(&client, ours, &issuer, &events, Counts::secret_certificates()).await
}

async fn run<K: Kind>(
    client: &Client,
    chosen: watcher::Config,
    issuer: &LiveIssuer,
    events: &Events,
    mut counts: Counts,
) -> Infallible {
    let (kind, index) = (K::kind(&()), Index::default());
    let records = watch::objects(fields::RECORD.all::<PartialObjectMeta<K>>(client), chosen);
    let mut changes = pin!(index.follow(records, |object| track(
        &kind,
        Some(object.metadata).filter(|it| kind == "Pod" || !secret::is_copy(it))?
    )));
    let (mut ticks, mut reports) = (tokio::time::interval(TICK), FuturesUnordered::new());
    loop {
        tokio::select! {
            Some(change) = changes.next() => if let [Some(old), Some(new)] = change.entries
                && old.health.certificate == new.health.certificate
            {
                new.reported.set(old.reported.get());
            },
            Some(()) = reports.next() => {}
            _ = ticks.tick() => {
                let trusted = Some(issuer.borrow().roots.published()).filter(|roots| !roots.is_empty()).map(Trusted::new);
                for (key, tracked) in review(&index, trusted.as_ref(), &mut counts, MAX_EVENTS_AT_ONCE - reports.len()) {
                    reports.push(report(events, &kind, key, tracked));
                }
            }
        }
    }
}

fn track(kind: &str, ObjectMeta { uid, annotations, .. }: ObjectMeta) -> Option<Rc<Tracked>> {
    let record = CertificateRecord::read(annotations.as_ref());
    let record = if kind == "Pod" { record.of_pod(uid.as_deref()) } else { record };
    let tracked = Tracked { uid: uid?.into(), health: record.health(), reported: State::Valid.into() };
    record.issued.map(|_| tracked.into())
}

/// Sets the metric, and returns up to `limit` certificates for which an Event has become due.
fn review(
    index: &Index<Rc<Tracked>>,
    trusted: Option<&Trusted>,
    counts: &mut Counts,
    limit: usize,
) -> Vec<(Key, Rc<Tracked>)> {
    let (now, mut due) = (Timestamp::now(), Vec::<(Key, _)>::new());
    let mut tally = HashMap::from(LABELS.map(|(state, label)| (state, (label, 0))));
    index.for_each(|key, tracked| {
        let state = tracked.health.state(trusted, now);
        tally.entry(state).and_modify(|(_, count)| *count += 1);
        let has_room =
            || due.iter().filter(|(it, _)| it.namespace == key.namespace).count() < MAX_EVENTS_PER_NAMESPACE;
        if warning(state).is_some() && tracked.reported.get() != state && due.len() < limit && has_room() {
            tracked.reported.set(state);
            due.push((key.clone(), tracked.clone()));
        }
    });
    counts.set(tally.into_values());
    due
}

/// A failure has had its Event where it happened.
fn warning(state: State) -> Option<(&'static str, &'static str)> {
    match state {
        State::Expired => Some(("CertificateExpired", "the certificate expired")),
        State::Untrusted => {
            Some(("CertificateUntrusted", "peers no longer trust the root of the certificate that expires"))
        }
        State::Overdue => Some(("RenewalOverdue", "the certificate has not been renewed, and expires")),
        State::NotServed | State::Failing | State::Stale | State::Unknown | State::Valid => None,
    }
}

async fn report(events: &Events, kind: &str, key: Key, tracked: Rc<Tracked>) {
    let Some(((reason, words), certificate)) =
        warning(tracked.reported.get()).zip(tracked.health.certificate)
    else {
        return;
    };
    let command = if kind == "Pod" { format!("status {key}") } else { format!("list -n {}", key.namespace) };
    let note = format!("{words} at {}; run `gatehouse {command}`", certificate.not_after);
    events.about_core(kind, &key.namespace, &key.name, &tracked.uid).warning(reason, &note).await;
}
