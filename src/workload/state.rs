//! The state of a certificate. `list`, `status`, the metrics and the Events all take it from [`Health::state`].

use jiff::Timestamp;
use serde::Serialize;

use crate::pki::{Cert, sha256_hex};

/// The states, from the worst to the best.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
pub enum State {
    Expired,
    /// Its root is no longer in the trust bundle.
    Untrusted,
    Overdue,
    /// The app serves another certificate than the one in its files.
    NotServed,
    /// Something has gone wrong since the last certificate, or there has never been one.
    Failing,
    /// A Secret holds other roots than the trust bundle does.
    Stale,
    /// Nothing is on record.
    Unknown,
    Valid,
}

/// The part of a record that the state depends on. It is small enough to keep for every pod.
#[derive(Clone, Copy)]
pub struct Health {
    pub certificate: Option<CertificateSummary>,
    pub is_failing: bool,
    pub is_not_served: bool,
}

#[derive(Clone, Copy, PartialEq)]
pub struct CertificateSummary {
    overdue_at: Timestamp,
    pub not_after: Timestamp,
    root: u64,
    bundle: Option<u64>,
}

/// A trust bundle, by its fingerprints.
pub struct Trusted {
    roots: Vec<u64>,
    bundle: u64,
}

impl Health {
    pub fn state(&self, trusted: Option<&Trusted>, now: Timestamp) -> State {
        match (self.certificate, trusted) {
            (Some(it), _) if now >= it.not_after => State::Expired,
            (Some(it), Some(trusted)) if !trusted.roots.contains(&it.root) => State::Untrusted,
            (Some(it), _) if now >= it.overdue_at => State::Overdue,
            _ if self.is_not_served => State::NotServed,
            _ if self.is_failing => State::Failing,
            (Some(it), Some(trusted)) if it.bundle.is_some_and(|bundle| bundle != trusted.bundle) => {
                State::Stale
            }
            (Some(_), _) => State::Valid,
            (None, _) => State::Unknown,
        }
    }
}

impl CertificateSummary {
    pub fn new(overdue_at: Timestamp, not_after: Timestamp, root: &str, bundle: Option<&str>) -> Self {
        Self { overdue_at, not_after, root: shorten(root), bundle: bundle.map(shorten) }
    }
}

impl Trusted {
    pub fn new(roots: &[Cert]) -> Self {
        let fingerprints: Vec<_> = roots.iter().map(Cert::fingerprint).collect();
        let bundle = shorten(&sha256_hex(fingerprints.concat().as_bytes()));
        Self { roots: fingerprints.iter().map(|it| shorten(it)).collect(), bundle }
    }

    pub fn checksum(&self) -> String {
        format!("{:016x}", self.bundle)
    }
}

/// The first 64 bits of a hash are enough to tell the admin's few roots apart.
fn shorten(hex: &str) -> u64 {
    hex.get(..16).and_then(|start| u64::from_str_radix(start, 16).ok()).unwrap_or_default()
}
