//! The Prometheus metrics. Label values are `'static`, which keeps them bounded.

use std::{collections::BTreeMap, sync::LazyLock, time::Duration};

use jiff::Timestamp;
use prometheus_client::{
    metrics::{counter::Counter, family::Family, gauge::Gauge, histogram::Histogram},
    registry::Registry,
};

type Labels<const N: usize> = [(&'static str, &'static str); N];
type Gauges = Family<Labels<1>, Gauge>;

/// Up to the webhooks' timeout. The chart alerts on the bound of one second.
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
    secret_certificates: Gauges = Family::default(), "Services' Secrets by the state of their certificate";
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
