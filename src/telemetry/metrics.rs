//! The Prometheus metrics. Label values are `'static`, which keeps them bounded.

use std::{collections::BTreeMap, sync::LazyLock, time::Duration};

use jiff::Timestamp;
use prometheus_client::{
    metrics::{counter::Counter, family::Family, gauge::Gauge, histogram::Histogram},
    registry::Registry,
};

type Labels<const N: usize> = [(&'static str, &'static str); N];

/// Up to the webhooks' timeout. The chart alerts on the bound of one second.
const SECONDS: [f64; 11] = [0.0001, 0.0003, 0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1.0, 3.0, 10.0];

static METRICS: LazyLock<Metrics> = LazyLock::new(Metrics::new);

struct Metrics {
    admissions: Family<Labels<2>, Counter>,
    admission_duration: Family<Labels<1>, Histogram>,
    issuances: Family<Labels<2>, Counter>,
    expiry: Family<Labels<1>, Gauge>,
    repairs: Family<Labels<1>, Counter>,
    tokens_collected: Counter,
    csr_decisions: Family<Labels<1>, Counter>,
    leader: Gauge,
    pod_certificates: Family<Labels<1>, Gauge>,
    secret_certificates: Family<Labels<1>, Gauge>,
    trust_bundles: Family<Labels<1>, Gauge>,
    rotation_holdups: Family<Labels<1>, Gauge>,
}

impl Metrics {
    fn new() -> Self {
        Self {
            admissions: Family::default(),
            admission_duration: Family::new_with_constructor(|| Histogram::new(SECONDS)),
            issuances: Family::default(),
            expiry: Family::default(),
            repairs: Family::default(),
            tokens_collected: Counter::default(),
            csr_decisions: Family::default(),
            leader: Gauge::default(),
            pod_certificates: Family::default(),
            secret_certificates: Family::default(),
            trust_bundles: Family::default(),
            rotation_holdups: Family::default(),
        }
    }
}

pub fn render() -> Result<String, std::fmt::Error> {
    let (metrics, mut registry) = (&*METRICS, Registry::with_prefix("gatehouse"));
    registry.register("admissions", "Admission reviews answered", metrics.admissions.clone());
    registry.register(
        "admission_duration_seconds",
        "Time to answer a review",
        metrics.admission_duration.clone(),
    );
    registry.register("issuances", "Requests for a certificate", metrics.issuances.clone());
    registry.register(
        "ca_expiry_timestamp_seconds",
        "When each certificate in use expires",
        metrics.expiry.clone(),
    );
    registry.register("registration_repairs", "Webhook configurations repaired", metrics.repairs.clone());
    registry.register("tokens_collected", "Expired token Secrets deleted", metrics.tokens_collected.clone());
    registry.register("csr_decisions", "Steps taken on owned CSRs", metrics.csr_decisions.clone());
    registry.register("leader", "Whether this replica holds the Lease", metrics.leader.clone());
    registry.register(
        "pod_certificates",
        "Running pods by the state of their certificate",
        metrics.pod_certificates.clone(),
    );
    registry.register(
        "secret_certificates",
        "Services' Secrets by the state of their certificate",
        metrics.secret_certificates.clone(),
    );
    registry.register(
        "trust_bundles",
        "Namespaces by the state of their trust bundle",
        metrics.trust_bundles.clone(),
    );
    registry.register("rotation_holdups", "What a rotation is waiting for", metrics.rotation_holdups.clone());
    let mut text = String::new();
    prometheus_client::encoding::text::encode(&mut text, &registry).map(|()| text)
}

pub fn admission(hook: &'static str, outcome: &'static str, took: Duration) {
    METRICS.admissions.get_or_create(&[("hook", hook), ("outcome", outcome)]).inc();
    METRICS.admission_duration.get_or_create(&[("hook", hook)]).observe(took.as_secs_f64());
}

pub fn issuance(credential: &'static str, outcome: &'static str) {
    METRICS.issuances.get_or_create(&[("credential", credential), ("outcome", outcome)]).inc();
}

/// `None` removes the series.
pub fn expiry(certificate: &'static str, at: Option<Timestamp>) {
    let labels = [("certificate", certificate)];
    match at {
        Some(at) => drop(METRICS.expiry.get_or_create(&labels).set(at.as_second())),
        None => drop(METRICS.expiry.remove(&labels)),
    }
}

pub fn repair(configuration: &'static str) {
    METRICS.repairs.get_or_create(&[("configuration", configuration)]).inc();
}

pub fn token_collected() {
    METRICS.tokens_collected.inc();
}

pub fn csr_decision(decision: &'static str) {
    METRICS.csr_decisions.get_or_create(&[("decision", decision)]).inc();
}

pub fn leading(leading: bool) {
    METRICS.leader.set(leading.into());
}

/// Series of a gauge that only the leader may report. They go when this is dropped.
pub struct Counts {
    family: &'static Family<Labels<1>, Gauge>,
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

    fn new(family: &'static Family<Labels<1>, Gauge>, label: &'static str) -> Self {
        Self { family, label, reported: BTreeMap::new() }
    }
}

impl Drop for Counts {
    fn drop(&mut self) {
        self.set([]);
    }
}
