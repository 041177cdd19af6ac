//! The rules of Kubernetes' PodCertificateRequest API, by which the kubelet asks for a pod's certificate.

use std::time::Duration;

use jiff::{SignedDuration, Timestamp};

use crate::pki::{BACKDATE, Cert};

/// The API server's bounds on a lifetime. They count the backdating too.
const SHORTEST: Duration = Duration::from_hours(1);
const LONGEST: Duration = Duration::from_hours(91 * 24);
/// The kubelet adds up to five minutes of jitter to `beginRefreshAt`, and checks once a minute.
const REFRESH_DELAY: Duration = Duration::from_mins(10);

/// Why this cluster can't use PodCertificateRequests for any pod.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum NoKubeletSupport {
    #[error(
        "the cluster does not serve PodCertificateRequests; they need Kubernetes 1.37, or 1.34 and later with the \
         feature gate PodCertificateRequest"
    )]
    NotServed,
    #[error(
        "step-ca signs only CSRs, and before Kubernetes 1.37 a kubelet may send a bare public key instead"
    )]
    NeedsCsr,
    #[error("the CA expires within the hour, and the kubelet needs certificates that last at least an hour")]
    CaExpires,
    #[error(
        "some nodes run a kubelet that does not support this cluster's version of PodCertificateRequests"
    )]
    OtherKubelets,
}

/// `version` is the version of the PodCertificateRequest API, if the cluster serves it.
pub fn support(version: Option<&str>, issuer_needs_csr: bool) -> Result<(), NoKubeletSupport> {
    match version {
        None => Err(NoKubeletSupport::NotServed),
        // `v1beta1` has a field for a CSR from 1.36, but an older kubelet still sends a bare key.
        Some("v1alpha1" | "v1beta1") if issuer_needs_csr => Err(NoKubeletSupport::NeedsCsr),
        Some(_) => Ok(()),
    }
}

/// The one version of the API that a kubelet speaks, given the kubelet's own version, such as `v1.34.3`.
pub fn version_of_kubelet(kubelet: &str) -> Option<&'static str> {
    match kubelet.split('.').nth(1)?.parse::<u32>().ok()? {
        ..34 => None,
        34 => Some("v1alpha1"),
        35 | 36 => Some("v1beta1"),
        37.. => Some("v1"),
    }
}

/// Kubernetes deletes a request after 15 minutes, and the kubelet of 1.34 crashes if it was still waiting for
/// that one (kubernetes/kubernetes#135635). A denial ends the pod's renewals for good, so a running pod is spared while
/// the obstacle is an outage. It is not spared a refusal, which its owner could cause in order to crash the kubelet.
pub fn must_give_up(version: &str, age: SignedDuration, is_running: bool, is_outage: bool) -> bool {
    version == "v1alpha1" && age > SignedDuration::from_mins(12) && !(is_running && is_outage)
}

/// Rejects a CA that is about to expire: no leaf outlives its CA, and the API server refuses a leaf that is too short.
pub fn check_ca(not_after: Option<Timestamp>, now: Timestamp) -> Result<(), NoKubeletSupport> {
    if not_after.is_some_and(|end| end < now + SHORTEST) { Err(NoKubeletSupport::CaExpires) } else { Ok(()) }
}

/// The `maxExpirationSeconds` that a projection needs for `lifetime`, or `None` if the API can't allow that lifetime.
pub fn max_expiration_seconds(lifetime: Duration) -> Option<u64> {
    (SHORTEST..=LONGEST.saturating_sub(BACKDATE)).contains(&lifetime).then(|| (lifetime + BACKDATE).as_secs())
}

/// The lifetime nearest to `wanted` that the API server takes.
pub fn lifetime(wanted: Duration, max_expiration: Duration) -> Duration {
    wanted.max(SHORTEST).min(max_expiration.saturating_sub(BACKDATE))
}

/// When the kubelet should start to renew: early enough that a healthy pod is never reported as overdue.
pub fn refresh_at(leaf: &Cert) -> Timestamp {
    leaf.renewal_due().min(leaf.overdue_at() - REFRESH_DELAY)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::{pki::CaKeyPair, properties::seeded};

    #[test]
    fn gives_up_before_the_kubelet_would_crash_unless_a_running_pod_meets_an_outage() {
        for (version, minutes, is_running, is_outage, expected) in [
            ("v1alpha1", 13, false, true, true),
            ("v1alpha1", 13, false, false, true),
            ("v1alpha1", 13, true, false, true),
            ("v1alpha1", 13, true, true, false),
            ("v1alpha1", 11, false, false, false),
            ("v1beta1", 13, false, false, false),
        ] {
            let age = SignedDuration::from_mins(minutes);
            assert_eq!(must_give_up(version, age, is_running, is_outage), expected, "{version} {age}");
        }
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn every_answer_is_within_the_api_servers_bounds(wanted in 1..9_000_000_u64, max in 3600..=7_862_400_u64, is_short: bool) {
            let max = Duration::from_secs(if is_short { 3600 + max % 120 } else { max });
            let now = Timestamp::constant(1_800_000_000, 999_000_000);
            let leaf = CaKeyPair::new_ca("it", None, lifetime(Duration::from_secs(wanted), max), now).unwrap().cert;
            let (span, margin) = (leaf.not_after.duration_since(leaf.not_before).unsigned_abs(), Duration::from_mins(10));
            prop_assert!((SHORTEST..=max).contains(&span));
            prop_assert!((leaf.not_before + margin..=leaf.not_after - margin).contains(&refresh_at(&leaf)));
        }

        #[test]
        fn an_injected_projection_gives_the_lifetime_that_was_asked_for(wanted in 3600..=7_862_340_u64) {
            let wanted = Duration::from_secs(wanted);
            prop_assert_eq!(lifetime(wanted, Duration::from_secs(max_expiration_seconds(wanted).unwrap())), wanted);
        }
    }
}
