//! Notices certificates whose renewal is overdue, also when no request for one arrives. It watches only the
//! metadata of pods and Secrets that have a record, and keeps only a name and two times for each.

use std::{collections::HashMap, convert::Infallible, pin::pin, time::Duration};

use futures::{StreamExt, stream::FuturesUnordered};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::{Pod, Secret};
use kube::{
    Client,
    core::{ObjectMeta, PartialObjectMeta},
};
use kube_runtime::watcher::{self, Event};

use crate::{
    cluster::{
        Kind,
        api::{fields, watch},
        events::Events,
        service_secrets,
    },
    telemetry::metrics::Counts,
    wellknown::RECORDED_LABEL,
    workload::record::{CertificateRecord, State},
};

/// A tick makes no API call unless an Event is due.
const TICK: Duration = Duration::from_secs(2);
/// After a long outage, every certificate in the cluster has expired.
const MAX_EVENTS_AT_ONCE: usize = 20;
/// A team can forge any number of records, and must not use up the others' Events.
const MAX_EVENTS_PER_NAMESPACE: usize = MAX_EVENTS_AT_ONCE / 2;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Holder {
    Pod,
    Secret,
}

struct Tracked {
    namespace: Box<str>,
    name: Box<str>,
    overdue_at: Timestamp,
    not_after: Timestamp,
    /// What the last Event about this certificate said.
    reported: State,
    /// Whether the list that is under way has had it.
    is_listed: bool,
}

struct Certificates {
    by_uid: HashMap<Box<str>, Tracked>,
    holder: Holder,
    counts: Counts,
    events: Events,
}

pub async fn of_pods(client: Client, events: Events) -> Infallible {
    let running = watch::all()
        .labels(&format!("{RECORDED_LABEL}=true"))
        .fields("status.phase!=Succeeded,status.phase!=Failed");
    let counts = Counts::pod_certificates();
    run::<Pod>(&client, running, Certificates { by_uid: [].into(), holder: Holder::Pod, counts, events })
        .await
}

pub async fn of_secrets(client: Client, events: Events) -> Infallible {
    let (ours, counts) = (watch::all().labels(&service_secrets::selector()), Counts::secret_certificates());
    run::<Secret>(&client, ours, Certificates { by_uid: [].into(), holder: Holder::Secret, counts, events })
        .await
}

async fn run<K: Kind>(
    client: &Client,
    chosen: watcher::Config,
    mut certificates: Certificates,
) -> Infallible {
    let mut changes = pin!(watch::objects(fields::RECORD.all::<PartialObjectMeta<K>>(client), chosen));
    let (mut ticks, mut reports) = (tokio::time::interval(TICK), FuturesUnordered::new());
    loop {
        tokio::select! {
            Some(change) = changes.next() => certificates.apply(change),
            Some(()) = reports.next() => {}
            _ = ticks.tick() => {
                for (events, reason, note) in certificates.review(Timestamp::now(), MAX_EVENTS_AT_ONCE - reports.len()) {
                    reports.push(async move { events.warning(reason, &note).await });
                }
            }
        }
    }
}

impl Certificates {
    fn apply<K>(&mut self, change: Event<PartialObjectMeta<K>>) {
        match change {
            Event::Init => self.by_uid.values_mut().for_each(|tracked| tracked.is_listed = false),
            Event::InitDone => self.by_uid.retain(|_, tracked| tracked.is_listed),
            Event::Delete(pod) => drop(self.by_uid.remove(pod.metadata.uid.as_deref().unwrap_or_default())),
            Event::InitApply(pod) | Event::Apply(pod) => {
                self.track(pod.metadata);
            }
        }
    }

    fn track(&mut self, ObjectMeta { namespace, name, uid, annotations, .. }: ObjectMeta) -> Option<()> {
        let before = self.by_uid.remove(uid.as_deref()?);
        let (uid, issued) = (uid?, CertificateRecord::read(annotations.as_ref()).issued);
        let issued = issued.filter(|issued| self.holder == Holder::Secret || issued.pod_uid == uid)?;
        let reported = before
            .filter(|before| before.not_after == issued.not_after)
            .map_or(State::Valid, |before| before.reported);
        let (overdue_at, not_after) = (issued.overdue_at, issued.not_after);
        let tracked = Tracked {
            namespace: namespace?.into(),
            name: name?.into(),
            overdue_at,
            not_after,
            reported,
            is_listed: true,
        };
        self.by_uid.insert(uid.into(), tracked).map(drop)
    }

    /// Sets the metric, and returns up to `limit` Events that have become due.
    fn review(&mut self, now: Timestamp, limit: usize) -> Vec<(Events, &'static str, String)> {
        let (mut overdue, mut expired, mut due) = (0, 0, Vec::new());
        let mut namespaces = Vec::new();
        for (uid, tracked) in self.by_uid.iter_mut().filter(|(_, tracked)| now >= tracked.overdue_at) {
            let (count, state, reason, words) = if now >= tracked.not_after {
                (&mut expired, State::Expired, "CertificateExpired", "the certificate expired")
            } else {
                (
                    &mut overdue,
                    State::Overdue,
                    "RenewalOverdue",
                    "the certificate has not been renewed, and expires",
                )
            };
            *count += 1;
            let has_room = || {
                namespaces.iter().filter(|it| **it == tracked.namespace).count() < MAX_EVENTS_PER_NAMESPACE
            };
            if tracked.reported != state && due.len() < limit && has_room() {
                tracked.reported = state;
                let Tracked { namespace, name, not_after, .. } = tracked;
                let (kind, command) = match self.holder {
                    Holder::Pod => ("Pod", format!("status {namespace}/{name}")),
                    Holder::Secret => ("Secret", format!("list -n {namespace}")),
                };
                let events = self.events.about_core(kind, namespace, name, uid);
                due.push((events, reason, format!("{words} at {not_after}; run `gatehouse {command}`")));
                namespaces.push(namespace.clone());
            }
        }
        self.counts.set([
            ("valid", self.by_uid.len() - overdue - expired),
            ("overdue", overdue),
            ("expired", expired),
        ]);
        due
    }
}
