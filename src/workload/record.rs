//! What the operator notes on a pod, or on a Service's Secret: the certificate that it last got, and its last failure.

use std::collections::BTreeMap;

use jiff::Timestamp;
use serde::{Deserialize, Serialize, de::DeserializeOwned};

use super::{
    annotations,
    metadata::Metadata,
    state::{CertificateSummary, Health, State, Trusted},
};
use crate::{pki::Cert, policy::value_of};

/// We write no longer record. The object's owner can, and such a record counts as none.
pub const MAX_ISSUED: usize = 40 << 10;
pub const MAX_FAILURE: usize = 4 << 10;
pub const MAX_CONFIRMED: usize = 512;
/// A serial number in hexadecimal is far shorter.
pub const MAX_SERIAL: usize = 128;
/// The reason of the failure of an app that serves another certificate than the pod's.
pub const NOT_SERVED: &str = "CertificateNotServed";

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Issued {
    /// Tells the pod's own record from one that was copied along with its annotations. Empty on a Secret.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub pod_uid: String,
    pub serial: String,
    pub names: String,
    /// Earlier releases don't record this, or the `issuer`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub not_before: Option<Timestamp>,
    pub not_after: Timestamp,
    pub overdue_at: Timestamp,
    /// The fingerprint of the root that it is under.
    pub root: String,
    /// The fingerprint of the certificate that signed it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub issuer: Option<String>,
    /// The serial number of the certificate that was presented for it, if the key was kept.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub renewed_from: Option<String>,
    /// On a Secret, this is when it first had this issuer and these roots.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub written_at: Option<Timestamp>,
    /// On a Secret, this is a checksum of the roots that were written with it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub bundle: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Failure {
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub pod_uid: String,
    pub time: Timestamp,
    /// The Event's reason.
    pub reason: String,
    pub message: String,
    /// The serial number of the certificate that the pod had then. Any later one supersedes the failure.
    pub serial: Option<String>,
}

/// What a pod's agent has found its app to have.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Confirmed {
    #[serde(skip_serializing_if = "String::is_empty")]
    pub pod_uid: String,
    /// The checksum of a trust bundle whose roots are in the files, and that the app was told to reload.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub bundle: Option<String>,
    /// The serial number of the certificate that the app serves.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub served: Option<String>,
}

#[derive(Debug, Default)]
pub struct CertificateRecord {
    pub issued: Option<Issued>,
    pub failure: Option<Failure>,
    pub confirmed: Option<Confirmed>,
}

impl Issued {
    /// `above` is the rest of the chain. It is empty if the root has signed the leaf itself.
    pub fn new(pod_uid: &str, leaf: &Cert, above: &[Cert], root: &str) -> Self {
        let overdue_at = leaf.overdue_at();
        Self {
            pod_uid: pod_uid.into(),
            serial: leaf.serial(),
            names: leaf.subject().with(&leaf.attributes()),
            not_before: Some(leaf.not_before),
            not_after: leaf.not_after,
            overdue_at: overdue_at.round(jiff::Unit::Second).unwrap_or(overdue_at),
            root: root.into(),
            issuer: Some(above.first().map_or_else(|| root.into(), Cert::fingerprint)),
            renewed_from: None,
            written_at: None,
            bundle: None,
        }
    }
}

impl CertificateRecord {
    pub fn of(pod: &Metadata) -> Self {
        Self::read(pod.annotations.as_ref()).of_pod(pod.uid.as_deref())
    }

    /// Leaves out what was copied from another pod.
    pub fn of_pod(self, uid: Option<&str>) -> Self {
        Self {
            issued: self.issued.filter(|it| Some(&*it.pod_uid) == uid),
            failure: self.failure.filter(|it| Some(&*it.pod_uid) == uid),
            confirmed: self.confirmed.filter(|it| Some(&*it.pod_uid) == uid),
        }
    }

    /// Does not check the UID. That suits Secrets, where a copy holds the same certificate.
    pub fn read(annotations: Option<&BTreeMap<String, String>>) -> Self {
        fn parse<T: DeserializeOwned>(text: Option<&str>, limit: usize) -> Option<T> {
            serde_json::from_str(text.filter(|text| text.len() <= limit)?).ok()
        }
        Self {
            issued: parse(value_of(annotations, annotations::CERTIFICATE), MAX_ISSUED)
                .filter(|issued: &Issued| issued.serial.len() <= MAX_SERIAL),
            failure: parse(value_of(annotations, annotations::LAST_FAILURE), MAX_FAILURE),
            confirmed: parse(value_of(annotations, annotations::CONFIRMED), MAX_CONFIRMED),
        }
    }

    pub fn serial(&self) -> Option<&String> {
        self.issued.as_ref().map(|issued| &issued.serial)
    }

    /// Whether a later certificate has replaced `presented` as the pod's credential. One that is later than the record
    /// passes, since the record's write may have failed. So does a repeat of a renewal that keeps the key: its answer
    /// may have been lost, and autocert's renewer has no other credential.
    pub fn supersedes(&self, presented: &Cert, keeps_key: bool) -> bool {
        self.issued.as_ref().is_some_and(|newest| {
            let serial = presented.serial();
            let is_repeat = keeps_key && newest.renewed_from.as_ref() == Some(&serial);
            newest.serial != serial && !is_repeat && Some(presented.not_before) <= newest.not_before
        })
    }

    /// The last failure, unless a certificate was issued after it.
    pub fn current_failure(&self) -> Option<&Failure> {
        self.failure.as_ref().filter(|failure| failure.serial.as_ref() == self.serial())
    }

    pub fn health(&self) -> Health {
        let certificate = self
            .issued
            .as_ref()
            .map(|it| CertificateSummary::new(it.overdue_at, it.not_after, &it.root, it.bundle.as_deref()));
        let failure = self.current_failure();
        Health {
            certificate,
            is_failing: failure.is_some(),
            is_not_served: failure.is_some_and(|it| it.reason == NOT_SERVED),
        }
    }

    /// `trusted` is the trust bundle, if that is known.
    pub fn state(&self, trusted: Option<&[Cert]>, now: Timestamp) -> State {
        self.health().state(trusted.map(Trusted::new).as_ref(), now)
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::pki::CaKeyPair;

    #[test]
    fn the_state_is_the_worst_that_the_record_shows() {
        let start = Timestamp::constant(1_800_000_000, 0);
        let [cert, other] =
            [(); 2].map(|()| CaKeyPair::new_ca("it", None, Duration::from_hours(24), start).unwrap().cert);
        let issued = Issued::new("uid", &cert, &[], &cert.fingerprint());
        let failure = |serial: Option<String>| {
            Some(Failure {
                pod_uid: "uid".into(),
                time: start,
                reason: String::new(),
                message: String::new(),
                serial,
            })
        };
        for (uid, issued, failure, root, hours, expected) in [
            ("uid", Some(&issued), None, Some(&cert), 17, State::Valid),
            ("uid", Some(&issued), None, None, 18, State::Overdue),
            ("uid", Some(&issued), None, Some(&other), 1, State::Untrusted),
            ("uid", Some(&issued), None, Some(&other), 24, State::Expired),
            ("uid", Some(&issued), failure(Some(cert.serial())), None, 1, State::Failing),
            ("uid", Some(&issued), failure(Some(other.serial())), None, 1, State::Valid),
            ("uid", Some(&issued), failure(None), None, 1, State::Valid),
            ("uid", None, failure(None), None, 1, State::Failing),
            ("uid", None, None, None, 1, State::Unknown),
            ("a copy", Some(&issued), failure(None), None, 1, State::Unknown),
        ] {
            let annotations = [
                (annotations::CERTIFICATE.into(), serde_json::to_string(&issued).unwrap()),
                (annotations::LAST_FAILURE.into(), serde_json::to_string(&failure).unwrap()),
            ];
            let pod = Metadata {
                uid: Some(uid.into()),
                annotations: Some(annotations.into()),
                ..Metadata::default()
            };
            let state = CertificateRecord::of(&pod)
                .state(root.map(std::slice::from_ref), start + Duration::from_hours(hours));
            assert_eq!(state, expected, "{pod:?} after {hours} h");
        }

        let bundle = Some(Trusted::new(std::slice::from_ref(&cert)).checksum());
        let secret =
            CertificateRecord { issued: Some(Issued { bundle, ..issued }), ..CertificateRecord::default() };
        let states = [vec![cert.clone()], vec![cert, other]].map(|roots| secret.state(Some(&roots), start));
        assert_eq!(states, [State::Valid, State::Stale]);
    }

    #[test]
    fn only_the_newest_certificate_is_a_credential() {
        let start = Timestamp::constant(1_800_000_000, 0);
        let [first, second, twin, newest, unrecorded] = [0, 1, 2, 2, 3].map(|minutes| {
            CaKeyPair::new_ca("it", None, Duration::from_hours(1), start + Duration::from_mins(minutes))
                .unwrap()
                .cert
        });
        let issued = Issued { renewed_from: Some(second.serial()), ..Issued::new("", &newest, &[], "") };
        let refused = |issued: Option<Issued>, keeps_key| {
            let record = CertificateRecord { issued, ..CertificateRecord::default() };
            [&first, &second, &twin, &newest, &unrecorded].map(|cert| record.supersedes(cert, keeps_key))
        };
        assert_eq!(refused(Some(issued.clone()), false), [true, true, true, false, false]);
        assert_eq!(refused(Some(issued.clone()), true), [true, false, true, false, false]);
        assert_eq!(refused(Some(Issued { not_before: None, ..issued }), false), [false; 5]);
        assert_eq!(refused(None, false), [false; 5]);
    }
}
