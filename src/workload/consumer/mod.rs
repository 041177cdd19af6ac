//! The evidence that a pod or a Secret has followed a change of root or of intermediate.
//!
//! A team can write all of it. That can only cut off the team's own pods, or make a stage last until the admin's deadline.

pub mod eviction;
mod pod;

use std::{rc::Rc, time::Duration};

use jiff::Timestamp;
use kube::core::ObjectMeta;
pub use pod::PodOutline;

use super::{
    annotations::{CONFIRMED, RELOAD_URL, RENEW, VERIFY_PORT},
    record::{CertificateRecord, Issued},
};
use crate::{
    ca::{
        goal::{Aim, Goal},
        rotation::PROPAGATION,
    },
    pki::{BACKDATE, PodRef},
    policy::annotation,
};

/// This is long enough for every replica to hear of a step, and for an agent to write its files and report a failed
/// reload.
pub const SETTLE: Duration = Duration::from_secs(10);

/// A reload URL that hangs is tried five times before that is reported.
const SETTLE_WITH_URL: Duration = Duration::from_secs(70);

/// How a pod gets its roots and its own certificate.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Route {
    Renewer,
    /// The renewer of the first release, which can't be asked to renew.
    FirstRenewer,
    Bootstrapper,
    Autocert,
    Kubelet,
    /// It mounts the trust bundle.
    Bundle,
    SecretsOnly,
}

#[expect(clippy::struct_excessive_bools, reason = "they are independent facts")]
pub struct PodConsumer {
    pub namespace: String,
    pub name: String,
    pub uid: String,
    /// The UID of what would replace it. A Job does not count, since an eviction can fail it for good.
    pub controller: Option<String>,
    pub is_ready: bool,
    pub is_terminating: bool,
    /// When it was last asked to renew.
    pub asked_at: Option<Timestamp>,
    route: Route,
    has_certificate: bool,
    /// Whether its agent reports what the app has. Those of earlier releases don't.
    confirms: bool,
    verifies: bool,
    settle: Duration,
    /// This is `None` while it holds nothing yet.
    started: Option<Timestamp>,
    record: CertificateRecord,
    secrets: Vec<Rc<SecretConsumer>>,
}

/// What a Service's Secret holds. It is small, since one is kept for each while the pods are read.
pub struct SecretConsumer {
    root: String,
    issuer: String,
    bundle: String,
    written_at: Option<Timestamp>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Standing {
    Unconcerned,
    Followed,
    Behind(Lag),
}

/// Why a pod or a Secret has not followed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, thiserror::Error)]
pub enum Lag {
    #[error("it has no renewer")]
    NoRenewer,
    #[error(
        "it runs autocert's images, which can't follow: after a new root its handshakes fail, and after a new intermediate its renewals, until it is restarted"
    )]
    Autocert,
    #[error("its agent is too old to be asked to renew")]
    OldAgent,
    #[error("the kubelet holds its key, and renews only on its schedule")]
    KubeletKey,
    #[error("it mounts a Secret, and there is no telling whether the app has read that again")]
    MountsSecret,
    #[error("the Secret that it mounts is not written yet")]
    AwaitsSecret,
    #[error("its renewal or its reload is failing")]
    Failing,
    #[error("the app does not serve its new certificate yet")]
    NotServed,
    #[error("it is not written yet")]
    NotWritten,
    #[error("its agent has not confirmed the new root")]
    Unconfirmed,
    #[error("its agent has not renewed yet")]
    NotRenewed,
    #[error("the kubelet may still be bringing it the bundle")]
    Syncing,
    #[error("it has only just renewed")]
    Settling,
}

impl Lag {
    pub fn needs_restart(self) -> bool {
        matches!(
            self,
            Self::NoRenewer | Self::Autocert | Self::OldAgent | Self::KubeletKey | Self::MountsSecret
        )
    }
}

impl SecretConsumer {
    pub fn new(secret: &ObjectMeta) -> Option<Self> {
        let Issued { root, issuer, bundle, written_at, .. } =
            CertificateRecord::read(secret.annotations.as_ref()).issued?;
        let [root, issuer, bundle] =
            [Some(root), issuer, bundle].map(|hash| format!("{:.64}", hash.unwrap_or_default()));
        Some(Self { root, issuer, bundle, written_at })
    }

    /// `bundle` is the checksum of the published roots.
    pub fn standing(&self, goal: &Goal, bundle: &str) -> Standing {
        let has_followed = match &goal.aim {
            Aim::TrustNewRoot => self.bundle == bundle,
            Aim::LeaveRoots(old) => !old.contains(&self.root),
            Aim::UseIntermediate(new) => self.issuer == *new,
        };
        if has_followed { Standing::Followed } else { Standing::Behind(Lag::NotWritten) }
    }
}

impl PodConsumer {
    /// Returns `None` if it uses nothing of ours. `secret` finds one of our Secrets in the pod's namespace.
    pub fn new(pod: &PodOutline, secret: impl Fn(&str) -> Option<Rc<SecretConsumer>>) -> Option<Self> {
        let (route, metadata) = (pod.route(), &pod.metadata);
        let secrets: Vec<_> = pod.secret_names().filter_map(secret).collect();
        if route == Route::SecretsOnly && secrets.is_empty() {
            return None;
        }
        let record = CertificateRecord::read(metadata.annotations.as_ref()).of_pod(metadata.uid.as_deref());
        let owners = metadata.owner_references.iter().flatten();
        let created = metadata.creation_timestamp.as_ref().map(|time| time.0);
        let started = match route {
            // Its root was chosen at admission, by a replica that may have been a moment behind.
            Route::Autocert => created.and_then(|time| time.checked_sub(SETTLE / 2).ok()),
            _ if pod.start_time().is_none() && record.issued.is_none() => None,
            // With the later of the two, a node whose clock is behind does not make its new pods look old.
            _ => pod.start_time().max(created),
        };
        Some(Self {
            namespace: metadata.namespace.clone()?,
            name: metadata.name.clone()?,
            uid: metadata.uid.clone()?,
            controller: owners
                .filter(|it| it.controller == Some(true) && it.kind != "Job")
                .map(|it| it.uid.clone())
                .next(),
            is_ready: pod.is_ready(),
            is_terminating: metadata.deletion_timestamp.is_some(),
            asked_at: annotation(metadata, RENEW).and_then(|time| time.parse().ok()),
            route,
            has_certificate: !pod.is_trust_only() && !matches!(route, Route::Bundle | Route::SecretsOnly),
            confirms: annotation(metadata, CONFIRMED).is_some(),
            verifies: annotation(metadata, VERIFY_PORT).is_some(),
            settle: annotation(metadata, RELOAD_URL).map_or(SETTLE, |_| SETTLE_WITH_URL),
            started,
            record,
            secrets,
        })
    }

    /// `bundle` is the checksum of the published roots.
    pub fn standing(&self, goal: &Goal, bundle: &str, now: Timestamp) -> Standing {
        let Some(started) = self.started else { return Standing::Unconcerned };
        let own = match goal.aim {
            Aim::TrustNewRoot => self.of_roots(goal, bundle, started, now),
            _ => self.of_certificate(goal, started, now),
        };
        let of_secret = |secret: &Rc<SecretConsumer>| match secret.standing(goal, bundle) {
            Standing::Behind(_) => Standing::Behind(Lag::AwaitsSecret),
            _ => followed_if(started > secret.written_at.unwrap_or(goal.since), Lag::MountsSecret),
        };
        // One restart has to do for all of them, so it waits until every Secret is written.
        self.secrets.iter().map(of_secret).fold(own, |worst, standing| match (worst, standing) {
            (Standing::Behind(Lag::AwaitsSecret), _) | (Standing::Behind(_), Standing::Followed) => worst,
            _ => standing,
        })
    }

    pub fn reference(&self) -> PodRef {
        PodRef { namespace: self.namespace.clone(), name: self.name.clone(), uid: self.uid.clone() }
    }

    /// Whether its agent would fetch a certificate that meets the goal, if it were asked.
    pub fn can_be_asked(&self, goal: &Goal, now: Timestamp) -> bool {
        let own = self.started.map(|started| self.of_certificate(goal, started, now));
        goal.aim != Aim::TrustNewRoot && own == Some(Standing::Behind(Lag::NotRenewed))
    }

    fn of_roots(&self, goal: &Goal, bundle: &str, started: Timestamp, now: Timestamp) -> Standing {
        let confirmed = self.record.confirmed.as_ref().and_then(|it| it.bundle.as_deref());
        match self.route {
            // autocert's images can't get a root before it signs.
            Route::Autocert | Route::SecretsOnly => Standing::Unconcerned,
            _ if started > goal.since => Standing::Followed,
            Route::Bootstrapper => Standing::Behind(Lag::NoRenewer),
            Route::Renewer if self.confirms => {
                followed_if(confirmed == Some(bundle), self.failing_or(Lag::Unconfirmed))
            }
            Route::Renewer | Route::FirstRenewer | Route::Kubelet | Route::Bundle => {
                followed_if(now >= goal.since + PROPAGATION, Lag::Syncing)
            }
        }
    }

    fn of_certificate(&self, goal: &Goal, started: Timestamp, now: Timestamp) -> Standing {
        let issued = self.record.issued.as_ref();
        if !self.has_certificate || issued.is_some_and(|it| it.not_after <= now) {
            return Standing::Unconcerned;
        }
        let has_moved = match (&goal.aim, issued) {
            (Aim::UseIntermediate(new), Some(issued)) => issued.issuer.as_ref() == Some(new),
            // With autocert's images, even a renewed pod trusts only the root that it started with.
            (Aim::LeaveRoots(old), Some(issued)) if self.route != Route::Autocert => {
                !old.contains(&issued.root)
            }
            _ => started > goal.since,
        };
        match self.route {
            Route::Renewer if has_moved => self.of_app(now),
            Route::Renewer => Standing::Behind(Lag::NotRenewed),
            Route::FirstRenewer => followed_if(has_moved, Lag::OldAgent),
            Route::Autocert => followed_if(has_moved, Lag::Autocert),
            Route::Kubelet => followed_if(has_moved, Lag::KubeletKey),
            Route::Bootstrapper | Route::Bundle | Route::SecretsOnly => {
                followed_if(has_moved, Lag::NoRenewer)
            }
        }
    }

    /// The record is written before the agent has the certificate, let alone the app.
    fn of_app(&self, now: Timestamp) -> Standing {
        let CertificateRecord { issued, confirmed, .. } = &self.record;
        if self.confirms && self.verifies {
            let served = confirmed.as_ref().and_then(|it| it.served.as_ref());
            return followed_if(served.is_some() && served == self.record.serial(), Lag::NotServed);
        }
        let issued_at = issued.as_ref().and_then(|it| it.not_before?.checked_add(BACKDATE).ok());
        let is_settled = self.record.current_failure().is_none() && issued_at < Some(now - self.settle);
        followed_if(is_settled, self.failing_or(Lag::Settling))
    }

    fn failing_or(&self, lag: Lag) -> Lag {
        self.record.current_failure().map_or(lag, |_| Lag::Failing)
    }
}

fn followed_if(has_followed: bool, lag: Lag) -> Standing {
    if has_followed { Standing::Followed } else { Standing::Behind(lag) }
}

#[cfg(test)]
mod tests;
