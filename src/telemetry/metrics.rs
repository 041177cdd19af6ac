//! The Prometheus metrics. Label values are `'static`, which keeps them bounded, except in [`Troubled`].

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::LazyLock,
    time::Duration,
};

use jiff::Timestamp;
use prometheus_client::{
    metrics::{counter::Counter, family::Family, gauge::Gauge, histogram::Histogram},
    registry::Registry,
};

type Labels<const N: usize> = [(&'static str, &'static str); N];
type Gauges = Family<Labels<1>, Gauge>;
type TroubledLabels = [(&'static str, String); 3];

/// Certificates in further namespaces are counted together, under no namespace.
const MAX_TROUBLED_NAMESPACES: usize = 200;

/// The buckets go up to the webhooks' timeout. The chart alerts on the bound of one second.
const SECONDS: [f64; 11] = [0.0001, 0.0003, 0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1.0, 3.0, 10.0];

/// Declares each metric once, with its name, type and help text.
macro_rules! metrics {
    ($($name:ident: $type:ty = $new:expr, $help:literal;)*) => {
        struct Metrics {
            $($name: $type,)*
        }

        static METRICS: LazyLock<Metrics> = LazyLock::new(|| Metrics { $($name: $new,)* });

        pub fn render() -> Result<String, std::fmt::Error> {
            let (mut text, mut registry) = (String::new(), Registry::with_prefix("gatehouse"));
            $(registry.register(stringify!($name), $help, METRICS.$name.clone());)*
            prometheus_client::encoding::text::encode(&mut text, &registry).map(|()| text)
        }
    };
}

metrics! {
    admissions: Family<Labels<2>, Counter> = Family::default(), "Admission reviews answered";
    admission_duration_seconds: Family<Labels<1>, Histogram> =
        Family::new_with_constructor(|| Histogram::new(SECONDS)), "Time to answer a review";
    issuances: Family<Labels<2>, Counter> = Family::default(), "Requests for a certificate";
    ca_expiry_timestamp_seconds: Gauges = Family::default(), "When each certificate in use expires";
    registration_repairs: Family<Labels<1>, Counter> = Family::default(), "Webhook configurations repaired";
    tokens_collected: Counter = Counter::default(), "Expired token Secrets deleted";
    csr_decisions: Family<Labels<1>, Counter> = Family::default(), "Steps taken on owned CSRs";
    leader: Gauge = Gauge::default(), "Whether this replica holds the Lease";
    pod_certificates: Gauges = Family::default(), "Running pods by the state of their certificate";
    secret_certificates: Gauges = Family::default(), "Secrets by the state of their certificate";
    troubled_certificates: Family<TroubledLabels, Gauge> = Family::default(), "Certificates that are not valid, by namespace";
    trust_bundles: Gauges = Family::default(), "Namespaces by the state of their trust bundle";
    rotation_holdups: Gauges = Family::default(), "What a rotation is waiting for";
    vault_problems: Gauges = Family::default(), "What stands in the way of the next intermediate from Vault";
    vault_revocations: Counter = Counter::default(), "Intermediates found to be revoked in Vault";
    superseded_certificates: Counter = Counter::default(), "Renewals refused because the pod has a newer certificate";
}

pub fn admission(hook: &'static str, outcome: &'static str, took: Duration) {
    METRICS.admissions.get_or_create(&[("hook", hook), ("outcome", outcome)]).inc();
    METRICS.admission_duration_seconds.get_or_create(&[("hook", hook)]).observe(took.as_secs_f64());
}

pub fn issuance(credential: &'static str, outcome: &'static str) {
    METRICS.issuances.get_or_create(&[("credential", credential), ("outcome", outcome)]).inc();
}

/// `None` removes the series.
pub fn expiry(certificate: &'static str, at: Option<Timestamp>) {
    let labels = [("certificate", certificate)];
    match at {
        Some(at) => drop(METRICS.ca_expiry_timestamp_seconds.get_or_create(&labels).set(at.as_second())),
        None => drop(METRICS.ca_expiry_timestamp_seconds.remove(&labels)),
    }
}

pub fn repair(configuration: &'static str) {
    METRICS.registration_repairs.get_or_create(&[("configuration", configuration)]).inc();
}

pub fn token_collected() {
    METRICS.tokens_collected.inc();
}

pub fn csr_decision(decision: &'static str) {
    METRICS.csr_decisions.get_or_create(&[("decision", decision)]).inc();
}

pub fn vault_revocation() {
    METRICS.vault_revocations.inc();
}

pub fn superseded_certificate() {
    METRICS.superseded_certificates.inc();
}

pub fn leading(leading: bool) {
    METRICS.leader.set(leading.into());
}

/// Series of a gauge that only the leader may report. They go when this is dropped.
pub struct Counts {
    family: &'static Gauges,
    label: &'static str,
    reported: BTreeMap<&'static str, usize>,
}

impl Counts {
    pub fn pod_certificates() -> Self {
        Self::new(&METRICS.pod_certificates, "state")
    }

    pub fn secret_certificates() -> Self {
        Self::new(&METRICS.secret_certificates, "state")
    }

    pub fn trust_bundles() -> Self {
        Self::new(&METRICS.trust_bundles, "state")
    }

    pub fn rotation_holdups() -> Self {
        Self::new(&METRICS.rotation_holdups, "cause")
    }

    pub fn vault_problems() -> Self {
        Self::new(&METRICS.vault_problems, "problem")
    }

    /// Counts for the same value are added up. The series of any other value goes.
    pub fn set(&mut self, counts: impl IntoIterator<Item = (&'static str, usize)>) {
        let before = std::mem::take(&mut self.reported);
        counts.into_iter().for_each(|(value, count)| *self.reported.entry(value).or_default() += count);
        for value in before.keys().filter(|value| !self.reported.contains_key(*value)) {
            self.family.remove(&[(self.label, value)]);
        }
        for (value, count) in &self.reported {
            self.family.get_or_create(&[(self.label, value)]).set((*count).try_into().unwrap_or(i64::MAX));
        }
    }

    fn new(family: &'static Gauges, label: &'static str) -> Self {
        Self { family, label, reported: BTreeMap::new() }
    }
}

impl Drop for Counts {
    fn drop(&mut self) {
        self.set([]);
    }
}

/// The series of `troubled_certificates` for pods or for Secrets. They go when this is dropped.
pub struct Troubled {
    kind: String,
    reported: BTreeMap<TroubledLabels, usize>,
}

impl Troubled {
    pub fn new(kind: &str) -> Self {
        Self { kind: kind.to_ascii_lowercase(), reported: BTreeMap::new() }
    }

    /// Takes each state and namespace with its count. The first namespaces get series of their own.
    pub fn set<'a>(&mut self, counts: impl IntoIterator<Item = (&'static str, &'a str, usize)>) {
        let (before, mut named) = (std::mem::take(&mut self.reported), BTreeSet::new());
        for (state, namespace, count) in counts {
            named.extend((named.len() < MAX_TROUBLED_NAMESPACES).then_some(namespace));
            let namespace = named.get(namespace).copied().unwrap_or_default();
            let labels = [("kind", &*self.kind), ("state", state), ("certificate_namespace", namespace)];
            *self.reported.entry(labels.map(|(key, value)| (key, value.into()))).or_default() += count;
        }
        for labels in before.keys().filter(|labels| !self.reported.contains_key(*labels)) {
            METRICS.troubled_certificates.remove(labels);
        }
        for (labels, count) in &self.reported {
            METRICS.troubled_certificates.get_or_create(labels).set((*count).try_into().unwrap_or(i64::MAX));
        }
    }
}

impl Drop for Troubled {
    fn drop(&mut self) {
        self.set([]);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn many_troubled_namespaces_make_a_bounded_number_of_series_and_lose_no_count() {
        let names: Vec<_> = (0..5000).map(|index| format!("team-{index}")).collect();
        let series = || {
            render()
                .unwrap()
                .lines()
                .filter(|it| it.contains(r#"kind="test""#))
                .map(String::from)
                .collect::<Vec<_>>()
        };
        let mut troubled = Troubled::new("Test");
        troubled.set(names.iter().map(|name| ("expired", &**name, 1)));
        assert_eq!(series().len(), MAX_TROUBLED_NAMESPACES + 1);
        assert!(series().iter().any(|line| line.ends_with(r#"certificate_namespace=""} 4800"#)));
        drop(troubled);
        assert_eq!(series().len(), 0);
    }
}
