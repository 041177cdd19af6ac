//! The agent's choice of what to do next, from what it sees now.

use std::time::Duration;

use jiff::Timestamp;

use super::credentials::{Credentials, Defect, Expected};
use crate::pki::Cert;

/// The kubelet's copy of the bundle can lag for a minute, and step-ca may publish more roots than it holds.
const ROOTS_RECHECK: Duration = Duration::from_mins(1);

pub struct Observed {
    pub files: Result<Credentials, Defect>,
    pub expected: Expected,
    /// The trust bundle. It is empty until the namespace has one and the kubelet has noticed.
    pub bundle: Vec<Cert>,
    /// The serial number of a later certificate on the pod's record, which someone else must have been given.
    pub rival: Option<String>,
    pub now: Timestamp,
}

/// State that the agent keeps from one round to the next.
#[derive(Default)]
pub struct Memory {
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
pub enum Step {
    Enroll(Reason),
    /// The bundle differs from the files. The kubelet's copy of it can lag, so the roots are fetched from the CA.
    RefreshRoots,
    Wait {
        renew_at: Timestamp,
    },
}

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum Reason {
    #[error(transparent)]
    Defect(Defect),
    #[error("it is due for renewal")]
    Due,
    #[error("SIGHUP asked for it")]
    Sighup,
    #[error("someone else has been given a later certificate for this pod")]
    Rival,
}

impl Memory {
    /// `now` must be the time after the call to the CA, because that call can take longer than the pause.
    pub fn asked_for_roots(&mut self, seen: &Observed, answer: Option<Vec<Cert>>, now: Timestamp) {
        let pause = if answer.is_some() { ROOTS_RECHECK } else { Duration::from_secs(4) };
        self.roots_asked = Some(RootsAsked { bundle: seen.bundle.clone(), answer, again_at: now + pause });
    }
}

pub fn next_step(seen: &Observed, memory: &Memory) -> Step {
    let files = match &seen.files {
        Ok(files) => files,
        Err(defect) => return Step::Enroll(Reason::Defect(defect.clone())),
    };
    // This comes first, so that a pod whose renewals are refused still follows the roots.
    let has_asked = memory.roots_asked.as_ref().is_some_and(|asked| {
        asked.bundle == seen.bundle
            && asked.answer.as_ref().is_none_or(|roots| *roots == files.roots)
            && seen.now < asked.again_at
    });
    if !seen.bundle.is_empty() && seen.bundle != files.roots && !has_asked {
        return Step::RefreshRoots;
    }
    let renew_at = files.leaf.at_age(2.0 / 3.0 - memory.jitter / 20.0);
    match files.check(&seen.expected, seen.now) {
        Err(defect) => Step::Enroll(Reason::Defect(defect)),
        Ok(()) if memory.got_sighup => Step::Enroll(Reason::Sighup),
        Ok(()) if seen.rival.is_some() && seen.rival != memory.answered_rival => Step::Enroll(Reason::Rival),
        Ok(()) if seen.now >= renew_at => Step::Enroll(Reason::Due),
        Ok(()) => Step::Wait { renew_at },
    }
}

/// How long to wait when the CA has asked for a pause. Only a pod whose certificate outlasts the pause can afford
/// all of it: one with no certificate, or a defective one, is holding back its app.
pub fn busy_pause(asked: Duration, reason: &Reason, expires: Option<Timestamp>, now: Timestamp) -> Duration {
    const ALWAYS_AFFORDABLE: Duration = Duration::from_secs(3);
    let usable_until = expires.filter(|_| !matches!(reason, Reason::Defect(_)));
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
    enum Fault {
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
    struct World {
        ca: CaKeyPair,
        roots: Vec<Cert>,
        is_down: bool,
        seen: Observed,
        memory: Memory,
    }

    fn root() -> CaKeyPair {
        CaKeyPair::new_ca("root", None, 10_000 * HOUR, START).unwrap()
    }

    impl World {
        fn healthy() -> Self {
            let ca = root();
            let (roots, expected) =
                (vec![ca.cert.clone()], Expected { request: Some("first".into()), addresses: vec![] });
            let seen = Observed {
                files: Err(Defect::Incomplete),
                expected,
                bundle: roots.clone(),
                rival: None,
                now: START,
            };
            let mut world = Self { ca, roots, is_down: false, seen, memory: Memory::default() };
            world.act();
            world
        }

        fn suffer(&mut self, fault: Fault) {
            let Self { seen, .. } = self;
            match fault {
                Fault::Wipe => seen.files = Err(Defect::Incomplete),
                Fault::ForeignKey => {
                    seen.files = seen
                        .files
                        .clone()
                        .and_then(|it| Credentials::new(root().key, it.chain, it.roots, it.request));
                }
                Fault::ForeignRoots => {
                    seen.files.iter_mut().for_each(|files| files.roots = vec![root().cert]);
                }
                Fault::ReplaceCa => {
                    self.ca = root();
                    self.roots = vec![self.ca.cert.clone()];
                }
                Fault::PublishNextRoot => self.roots.push(root().cert),
                Fault::SyncBundle => seen.bundle.clone_from(&self.roots),
                Fault::EditAnnotations => {
                    seen.expected.request.iter_mut().for_each(|request| request.push('+'));
                }
                Fault::NewAddress(host) => seen.expected.addresses = vec![IpAddr::from([10, 0, 0, host])],
                Fault::DropAddresses => seen.expected.addresses.clear(),
                Fault::Sleep(hours) => seen.now += hours * HOUR,
                Fault::Outage(is_down) => self.is_down = is_down,
                Fault::Restart => self.memory = Memory::default(),
            }
        }

        /// Takes one step as the agent would, and returns it.
        fn act(&mut self) -> Step {
            let step = next_step(&self.seen, &self.memory);
            match step {
                Step::Enroll(_) if !self.is_down => {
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
                Step::RefreshRoots => {
                    let answer = (!self.is_down).then(|| self.roots.clone());
                    self.seen.now += POLL * u32::from(self.is_down);
                    self.memory.asked_for_roots(&self.seen, answer, self.seen.now);
                    self.seen
                        .files
                        .iter_mut()
                        .filter(|_| !self.is_down)
                        .for_each(|files| files.roots.clone_from(&self.roots));
                }
                Step::Enroll(_) | Step::Wait { .. } => self.seen.now += POLL,
            }
            step
        }
    }

    #[test]
    fn each_fault_gets_its_step() {
        let defect = |defect| Step::Enroll(Reason::Defect(defect));
        let wait = || Step::Wait { renew_at: World::healthy().seen.files.unwrap().leaf.renewal_due() };
        let untrusted = || defect(Defect::Untrusted(webpki::Error::UnknownIssuer));
        for (faults, expected) in [
            (&[Fault::Sleep(15)][..], vec![wait()]),
            (&[Fault::Sleep(17)], vec![Step::Enroll(Reason::Due)]),
            (&[Fault::Sleep(100)], vec![Step::Enroll(Reason::Due)]),
            (&[Fault::Wipe], vec![defect(Defect::Incomplete), wait()]),
            (&[Fault::ForeignKey], vec![defect(Defect::WrongKey), wait()]),
            (&[Fault::EditAnnotations], vec![defect(Defect::OtherRequest), wait()]),
            (&[Fault::PublishNextRoot, Fault::SyncBundle], vec![Step::RefreshRoots, wait()]),
            (&[Fault::ReplaceCa], vec![wait()]),
            (&[Fault::ReplaceCa, Fault::SyncBundle], vec![Step::RefreshRoots, untrusted(), wait()]),
            // A call for the roots that times out leaves room for the other steps.
            (
                &[Fault::PublishNextRoot, Fault::SyncBundle, Fault::Outage(true), Fault::Sleep(17)],
                vec![Step::RefreshRoots, Step::Enroll(Reason::Due)],
            ),
            // The bundle lags behind what the agent has fetched, and asking once is enough.
            (&[Fault::ReplaceCa, Fault::Wipe], vec![defect(Defect::Incomplete), Step::RefreshRoots, wait()]),
        ] {
            let mut world = World::healthy();
            for fault in faults {
                world.suffer(*fault);
            }
            assert_eq!(expected.iter().map(|_| world.act()).collect::<Vec<_>>(), expected, "{faults:?}");
        }
        let mut world = World::healthy();
        world.memory.got_sighup = true;
        assert_eq!(world.act(), Step::Enroll(Reason::Sighup));
    }

    fn any_fault() -> impl Strategy<Value = Fault> {
        use Fault::*;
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
            let mut world = World::healthy();
            for (fault, steps) in history {
                world.suffer(fault);
                (0..steps).for_each(|_| drop(world.act()));
            }
            world.suffer(Fault::Outage(false));
            world.suffer(Fault::SyncBundle);
            let (deadline, mut enrollments) = (world.seen.now + 6 * POLL, 0);
            while world.seen.now < deadline {
                enrollments += usize::from(matches!(world.act(), Step::Enroll(_)));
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
                busy_pause(seconds(asked), &Reason::Due, left.map(|left| now + seconds(left)), now),
                seconds(wanted)
            );
        }
        let untrusted = Reason::Defect(Defect::Untrusted(webpki::Error::UnknownIssuer));
        assert_eq!(busy_pause(seconds(40), &untrusted, Some(now + HOUR), now), seconds(3));
    }
}
