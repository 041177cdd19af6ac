//! Notices certificates that have gone bad, also when no request for one arrives. It watches only the metadata of pods
//! and Secrets that have a record.

use std::{cell::Cell, collections::BTreeMap, convert::Infallible, rc::Rc, sync::Arc, time::Duration};

use futures::{
    StreamExt,
    stream::{self, FuturesUnordered},
};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::{Pod, Secret};
use kube::{
    Client,
    core::{ObjectMeta, PartialObjectMeta},
};
use kube_runtime::watcher;

use crate::{
    cluster::{
        Watchable,
        api::{
            fields,
            index::{Index, Key},
            watch,
        },
        events::Events,
        pods, secrets,
    },
    issuer::LiveIssuer,
    telemetry::metrics::{Counts, Troubled},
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

/// How many certificates are in each state, the worst first. Those that are not valid are counted by namespace.
type StateCounts = BTreeMap<(State, Option<Arc<str>>), usize>;

struct Tracked {
    uid: Box<str>,
    health: Health,
    /// What the last Event about this certificate said.
    reported: Cell<State>,
}

pub async fn of_pods(client: Client, issuer: LiveIssuer, events: Events) -> Infallible {
    let running = watch::all().labels(&pods::recorded()).fields(pods::UNFINISHED);
    run::<Pod>(&client, &[running], &issuer, &events, Counts::pod_certificates()).await
}

pub async fn of_secrets(client: Client, issuer: LiveIssuer, events: Events) -> Infallible {
    let ours = secrets::selectors().map(|selector| watch::all().labels(&selector));
    run::<Secret>(&client, &ours, &issuer, &events, Counts::secret_certificates()).await
}

async fn run<K: Watchable>(
    client: &Client,
    chosen: &[watcher::Config],
    issuer: &LiveIssuer,
    events: &Events,
    mut counts: Counts,
) -> Infallible {
    let (kind, indexes) = (K::kind(&()), chosen.iter().map(|_| Index::default()).collect::<Vec<_>>());
    let mut changes = stream::select_all(indexes.iter().zip(chosen).map(|(index, chosen)| {
        let records = watch::objects(fields::RECORD.all::<PartialObjectMeta<K>>(client), chosen.clone());
        Box::pin(index.follow(records, |object| track(&kind, object.metadata)))
    }));
    let mut troubled = Troubled::new(&kind);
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
                let (tally, due) = review(&indexes, trusted.as_ref(), MAX_EVENTS_AT_ONCE - reports.len());
                publish(&tally, &mut counts, &mut troubled);
                for (key, tracked) in due {
                    reports.push(report(events, &kind, key, tracked));
                }
            }
        }
    }
}

/// A Secret that never got its certificate counts too. A pod that gets none does not start, which is alarm enough.
fn track(kind: &str, object: ObjectMeta) -> Option<Rc<Tracked>> {
    let record = CertificateRecord::read(object.annotations.as_ref());
    let record = if kind == "Pod" { record.of_pod(object.uid.as_deref()) } else { record };
    let counts = match kind {
        "Pod" => record.issued.is_some(),
        _ => !secret::is_copy(&object) && (record.issued.is_some() || record.failure.is_some()),
    };
    let tracked = Tracked { uid: object.uid?.into(), health: record.health(), reported: State::Valid.into() };
    counts.then(|| tracked.into())
}

/// Reviews the certificates, and returns up to `limit` for which an Event has become due.
fn review(
    indexes: &[Index<Rc<Tracked>>],
    trusted: Option<&Trusted>,
    limit: usize,
) -> (StateCounts, Vec<(Key, Rc<Tracked>)>) {
    let (now, mut tally, mut due) = (Timestamp::now(), StateCounts::new(), Vec::<(Key, _)>::new());
    for index in indexes {
        index.for_each(|key, tracked| {
            let state = tracked.health.state(trusted, now);
            *tally.entry((state, (state != State::Valid).then(|| key.namespace.clone()))).or_default() += 1;
            let has_room = || {
                due.iter().filter(|(it, _)| it.namespace == key.namespace).count() < MAX_EVENTS_PER_NAMESPACE
            };
            if warning(state).is_some() && tracked.reported.get() != state && due.len() < limit && has_room()
            {
                tracked.reported.set(state);
                due.push((key.clone(), tracked.clone()));
            }
        });
    }
    (tally, due)
}

fn publish(tally: &StateCounts, counts: &mut Counts, troubled: &mut Troubled) {
    let labeled = tally.iter().filter_map(|((state, namespace), count)| {
        Some((LABELS.iter().find(|(it, _)| it == state)?.1, namespace.as_deref(), *count))
    });
    let totals = labeled.clone().map(|(state, _, count)| (state, count));
    counts.set(LABELS.map(|(_, state)| (state, 0)).into_iter().chain(totals));
    troubled.set(labeled.filter_map(|(state, namespace, count)| Some((state, namespace?, count))));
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
