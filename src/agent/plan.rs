//! The agent's choice of what to do next, from what it sees now.

use std::time::Duration;

use jiff::Timestamp;

use super::credentials::{Credentials, CredentialsDefect, Expected};
use crate::pki::Cert;

/// The kubelet's copy of the bundle can lag for a minute, and step-ca may publish more roots than it holds.
const ROOTS_RECHECK: Duration = Duration::from_mins(1);

pub struct Observed {
    pub files: Result<Credentials, CredentialsDefect>,
    pub expected: Expected,
    /// The trust bundle. It is empty until the namespace has one and the kubelet has noticed.
    pub bundle: Vec<Cert>,
    /// The serial number of a later certificate on the pod's record, which someone else must have been given.
    pub rival: Option<String>,
    pub now: Timestamp,
}

/// State that the agent keeps from one round to the next.
#[derive(Default)]
pub struct AgentMemory {
    /// A random number from 0 to 1, which spreads out the renewals of pods that started together.
    pub jitter: f64,
    pub got_sighup: bool,
    /// The rival that the last renewal has superseded. The kubelet may still show it.
    pub answered_rival: Option<String>,
    roots_asked: Option<RootsAsked>,
}

struct RootsAsked {
    /// The trust bundle at the time that the CA was asked.
    bundle: Vec<Cert>,
    answer: Option<Vec<Cert>>,
    again_at: Timestamp,
}

#[derive(Debug, PartialEq)]
pub enum AgentStep {
    Enroll(EnrollReason),
    /// The bundle differs from the files. The kubelet's copy of it can lag, so the roots are fetched from the CA.
    RefreshRoots,
    Wait {
        renew_at: Timestamp,
    },
}

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum EnrollReason {
    #[error(transparent)]
    Defect(CredentialsDefect),
    #[error("it is due for renewal")]
    Due,
    #[error("SIGHUP asked for it")]
    Sighup,
    #[error("someone else has been given a later certificate for this pod")]
    Rival,
}

impl AgentMemory {
    /// `now` must be the time after the call to the CA, because that call can take longer than the pause.
    pub fn asked_for_roots(&mut self, seen: &Observed, answer: Option<Vec<Cert>>, now: Timestamp) {
        let pause = if answer.is_some() { ROOTS_RECHECK } else { Duration::from_secs(4) };
        self.roots_asked = Some(RootsAsked { bundle: seen.bundle.clone(), answer, again_at: now + pause });
    }
}

pub fn next_step(seen: &Observed, memory: &AgentMemory) -> AgentStep {
    let files = match &seen.files {
        Ok(files) => files,
        Err(defect) => return AgentStep::Enroll(EnrollReason::Defect(defect.clone())),
    };
    // This comes first, so that a pod whose renewals are refused still follows the roots.
    let has_asked = memory.roots_asked.as_ref().is_some_and(|asked| {
        asked.bundle == seen.bundle
            && asked.answer.as_ref().is_none_or(|roots| *roots == files.roots)
            && seen.now < asked.again_at
    });
    if !seen.bundle.is_empty() && seen.bundle != files.roots && !has_asked {
        return AgentStep::RefreshRoots;
    }
    let renew_at = files.leaf.at_age(2.0 / 3.0 - memory.jitter / 20.0);
    match files.check(&seen.expected, seen.now) {
        Err(defect) => AgentStep::Enroll(EnrollReason::Defect(defect)),
        Ok(()) if memory.got_sighup => AgentStep::Enroll(EnrollReason::Sighup),
        Ok(()) if seen.rival.is_some() && seen.rival != memory.answered_rival => {
            AgentStep::Enroll(EnrollReason::Rival)
        }
        Ok(()) if seen.now >= renew_at => AgentStep::Enroll(EnrollReason::Due),
        Ok(()) => AgentStep::Wait { renew_at },
    }
}

/// How long to wait when the CA has asked for a pause. Only a pod whose certificate outlasts the pause can afford
/// all of it: one with no certificate, or a defective one, is holding back its app.
pub fn busy_pause(
    asked: Duration,
    reason: &EnrollReason,
    expires: Option<Timestamp>,
    now: Timestamp,
) -> Duration {
    const ALWAYS_AFFORDABLE: Duration = Duration::from_secs(3);
    let usable_until = expires.filter(|_| !matches!(reason, EnrollReason::Defect(_)));
    let left =
        usable_until.and_then(|at| Duration::try_from(at.duration_since(now)).ok()).unwrap_or_default();
    asked.min(ALWAYS_AFFORDABLE.max(left / 2))
}

#[cfg(test)]
mod tests {
    use std::net::IpAddr;

    use proptest::{collection::vec, prelude::*, sample::select};

    use super::*;
    use crate::pki::{CaKeyPair, CertificateSpec, Csr, KeyType, Name, PrivateKey, SigningCa, Subject};

    const START: Timestamp = Timestamp::constant(1_800_000_000, 0);
    const HOUR: Duration = Duration::from_hours(1);
    const POLL: Duration = Duration::from_secs(5);

    #[derive(Clone, Copy, Debug)]
    enum AgentFault {
        Wipe,
        ForeignKey,
        ForeignRoots,
        /// Replaces the CA, like `gatehouse ca init` or a change of issuer. The bundle follows only on `SyncBundle`.
        ReplaceCa,
        PublishNextRoot,
        SyncBundle,
        EditAnnotations,
        NewAddress(u8),
        DropAddresses,
        Sleep(u32),
        Outage(bool),
        Restart,
    }

    /// A pod and its CA.
    struct AgentWorld {
        ca: CaKeyPair,
        roots: Vec<Cert>,
        is_down: bool,
        seen: Observed,
        memory: AgentMemory,
    }

    fn root() -> CaKeyPair {
        CaKeyPair::new_ca("root", None, 10_000 * HOUR, START).unwrap()
    }

    impl AgentWorld {
        fn healthy() -> Self {
            let ca = root();
            let (roots, expected) =
                (vec![ca.cert.clone()], Expected { request: Some("first".into()), addresses: vec![] });
            let seen = Observed {
                files: Err(CredentialsDefect::Incomplete),
                expected,
                bundle: roots.clone(),
                rival: None,
                now: START,
            };
            let mut world = Self { ca, roots, is_down: false, seen, memory: AgentMemory::default() };
            world.act();
            world
        }

        fn suffer(&mut self, fault: AgentFault) {
            let Self { seen, .. } = self;
            match fault {
                AgentFault::Wipe => seen.files = Err(CredentialsDefect::Incomplete),
                AgentFault::ForeignKey => {
                    seen.files = seen
                        .files
                        .clone()
                        .and_then(|it| Credentials::new(root().key, it.chain, it.roots, it.request));
                }
                AgentFault::ForeignRoots => {
                    seen.files.iter_mut().for_each(|files| files.roots = vec![root().cert]);
                }
                AgentFault::ReplaceCa => {
                    self.ca = root();
                    self.roots = vec![self.ca.cert.clone()];
                }
                AgentFault::PublishNextRoot => self.roots.push(root().cert),
                AgentFault::SyncBundle => seen.bundle.clone_from(&self.roots),
                AgentFault::EditAnnotations => {
                    seen.expected.request.iter_mut().for_each(|request| request.push('+'));
                }
                AgentFault::NewAddress(host) => {
                    seen.expected.addresses = vec![IpAddr::from([10, 0, 0, host])];
                }
                AgentFault::DropAddresses => seen.expected.addresses.clear(),
                AgentFault::Sleep(hours) => seen.now += hours * HOUR,
                AgentFault::Outage(is_down) => self.is_down = is_down,
                AgentFault::Restart => self.memory = AgentMemory::default(),
            }
        }

        /// Takes one step as the agent would, and returns it.
        fn act(&mut self) -> AgentStep {
            let step = next_step(&self.seen, &self.memory);
            match step {
                AgentStep::Enroll(_) if !self.is_down => {
                    let (key, expected) =
                        (PrivateKey::generate(KeyType::EcP256).unwrap(), &self.seen.expected);
                    let sans = expected.addresses.iter().copied().map(Name::Ip).collect();
                    let subject = Subject { common_name: "web".into(), sans };
                    let spec = CertificateSpec::new(subject, 24 * HOUR);
                    let signer =
                        SigningCa::new(self.ca.key.clone(), vec![self.ca.cert.clone()], self.roots.clone())
                            .unwrap();
                    let chain = signer.sign(&Csr::nameless(&key).unwrap().key, &spec, self.seen.now).unwrap();
                    self.seen.files =
                        Credentials::new(key, chain, self.roots.clone(), expected.request.clone());
                }
                AgentStep::RefreshRoots => {
                    let answer = (!self.is_down).then(|| self.roots.clone());
                    self.seen.now += POLL * u32::from(self.is_down);
                    self.memory.asked_for_roots(&self.seen, answer, self.seen.now);
                    self.seen
                        .files
                        .iter_mut()
                        .filter(|_| !self.is_down)
                        .for_each(|files| files.roots.clone_from(&self.roots));
                }
                AgentStep::Enroll(_) | AgentStep::Wait { .. } => self.seen.now += POLL,
            }
            step
        }
    }

    #[test]
    fn each_fault_gets_its_step() {
        let defect = |defect| AgentStep::Enroll(EnrollReason::Defect(defect));
        let wait =
            || AgentStep::Wait { renew_at: AgentWorld::healthy().seen.files.unwrap().leaf.renewal_due() };
        let untrusted = || defect(CredentialsDefect::Untrusted(webpki::Error::UnknownIssuer));
        for (faults, expected) in [
            (&[AgentFault::Sleep(15)][..], vec![wait()]),
            (&[AgentFault::Sleep(17)], vec![AgentStep::Enroll(EnrollReason::Due)]),
            (&[AgentFault::Sleep(100)], vec![AgentStep::Enroll(EnrollReason::Due)]),
            (&[AgentFault::Wipe], vec![defect(CredentialsDefect::Incomplete), wait()]),
            (&[AgentFault::ForeignKey], vec![defect(CredentialsDefect::WrongKey), wait()]),
            (&[AgentFault::EditAnnotations], vec![defect(CredentialsDefect::OtherRequest), wait()]),
            (&[AgentFault::PublishNextRoot, AgentFault::SyncBundle], vec![AgentStep::RefreshRoots, wait()]),
            (&[AgentFault::ReplaceCa], vec![wait()]),
            (
                &[AgentFault::ReplaceCa, AgentFault::SyncBundle],
                vec![AgentStep::RefreshRoots, untrusted(), wait()],
            ),
            // A call for the roots that times out leaves room for the other steps.
            (
                &[
                    AgentFault::PublishNextRoot,
                    AgentFault::SyncBundle,
                    AgentFault::Outage(true),
                    AgentFault::Sleep(17),
                ],
                vec![AgentStep::RefreshRoots, AgentStep::Enroll(EnrollReason::Due)],
            ),
            // The bundle lags behind what the agent has fetched, and asking once is enough.
            (
                &[AgentFault::ReplaceCa, AgentFault::Wipe],
                vec![defect(CredentialsDefect::Incomplete), AgentStep::RefreshRoots, wait()],
            ),
        ] {
            let mut world = AgentWorld::healthy();
            for fault in faults {
                world.suffer(*fault);
            }
            assert_eq!(expected.iter().map(|_| world.act()).collect::<Vec<_>>(), expected, "{faults:?}");
        }
        let mut world = AgentWorld::healthy();
        world.memory.got_sighup = true;
        assert_eq!(world.act(), AgentStep::Enroll(EnrollReason::Sighup));
    }

    fn any_fault() -> impl Strategy<Value = AgentFault> {
        use AgentFault::*;
        let plain = [
            Wipe,
            ForeignKey,
            ForeignRoots,
            ReplaceCa,
            PublishNextRoot,
            SyncBundle,
            EditAnnotations,
            NewAddress(1),
            NewAddress(2),
            DropAddresses,
            Restart,
        ];
        prop_oneof![5 => select(plain.to_vec()), 1 => (0..30_u32).prop_map(Sleep), 1 => any::<bool>().prop_map(Outage)]
    }

    proptest! {
        #![proptest_config(crate::properties::seeded())]

        #[test]
        fn after_any_faults_the_files_are_right_within_30_seconds(history in vec((any_fault(), 0..3), 0..12)) {
            let mut world = AgentWorld::healthy();
            for (fault, steps) in history {
                world.suffer(fault);
                (0..steps).for_each(|_| drop(world.act()));
            }
            world.suffer(AgentFault::Outage(false));
            world.suffer(AgentFault::SyncBundle);
            let (deadline, mut enrollments) = (world.seen.now + 6 * POLL, 0);
            while world.seen.now < deadline {
                enrollments += usize::from(matches!(world.act(), AgentStep::Enroll(_)));
                prop_assert!(enrollments <= 2, "it keeps enrolling");
            }

            // These assertions avoid `Credentials::check`, which is under test.
            let (files, expected) = (world.seen.files.unwrap(), world.seen.expected);
            prop_assert!(files.leaf.certifies(&files.key) && files.leaf.is_signed_by(&world.ca.cert));
            prop_assert!(files.leaf.not_after > world.seen.now + 7 * HOUR);
            prop_assert_eq!((files.roots, files.request), (world.roots, expected.request));
            prop_assert!(expected.addresses.iter().all(|ip| files.leaf.subject().sans.contains(&Name::Ip(*ip))));
        }
    }

    #[test]
    fn a_busy_ca_gets_its_pause_unless_the_app_is_waiting_or_the_certificate_would_expire() {
        let (now, seconds) = (Timestamp::now(), Duration::from_secs);
        for (asked, left, wanted) in
            [(40, Some(3600), 40), (40, Some(20), 10), (40, Some(0), 3), (40, None, 3), (1, None, 1)]
        {
            assert_eq!(
                busy_pause(seconds(asked), &EnrollReason::Due, left.map(|left| now + seconds(left)), now),
                seconds(wanted)
            );
        }
        let untrusted = EnrollReason::Defect(CredentialsDefect::Untrusted(webpki::Error::UnknownIssuer));
        assert_eq!(busy_pause(seconds(40), &untrusted, Some(now + HOUR), now), seconds(3));
    }
}
