//! The state of one world, and its clock.

use std::{fmt, rc::Rc, time::Duration};

use fastrand::Rng;
use jiff::Timestamp;

use super::{CheckResult, MINUTE, SECOND, between, consumers::SimulatedConsumers};
use crate::{
    ca::{
        Ca, CaSigner, Offer, SignerSource, Stored,
        goal::Goal,
        rotation::{self, Schedule},
    },
    config::Config,
    pki::{CaKeyPair, Cert, Name},
};

const START: Timestamp = Timestamp::constant(1_800_000_000, 0);
const ISSUERS: [&str; 6] = [
    "ca: {",
    "ca: {",
    "ca: {secretName: own,",
    "ca: {imported: true,",
    "ca: {vault: {address: 'https://vault', role: gatehouse},",
    "caUrl: 'https://step-ca', ca: {",
];

#[derive(Clone, Copy, Debug, Default)]
pub struct SimulatedLifetimes {
    pod: Duration,
    secret: Option<Duration>,
    root: Duration,
    intermediate: Duration,
}

/// One revision of the chart's values.
pub struct Values {
    pub issuer: &'static str,
    pub lifetimes: SimulatedLifetimes,
    pub schedule: Schedule,
    pub pod_lifetime: Duration,
    pub secret_lifetime: Option<Duration>,
}

pub struct SimulatedReplica {
    pub values: Rc<Values>,
    /// This is `None` while it is not running.
    pub view: Option<Rc<Stored>>,
    /// When its watch brings the last write.
    pub catches_up_at: Option<Timestamp>,
    /// When it starts, or a rollout replaces it.
    pub starts_at: Option<Timestamp>,
}

pub struct Leader {
    pub replica: usize,
    pub since: Timestamp,
    pub offer: Offer,
    pub unable_since: Option<Timestamp>,
    /// The goal of a hurried stage, and since when it has waited for that.
    pub awaits: Option<(Goal, Timestamp)>,
}

/// A source outside the operator.
pub struct Outside {
    pub source: SignerSource,
    pub root: CaKeyPair,
    pub intermediate_lifetime: Duration,
    /// Until then it is down, or holds an unusable key, or its admin signs nothing.
    pub fails_until: Timestamp,
    /// What is in the user's Secret.
    pub supplied: Option<CaSigner>,
}

pub struct World {
    pub rng: Rng,
    pub now: Timestamp,
    /// The lifetimes of the CAs are drawn around this, so that a world sees a few rotations and not thousands.
    pub scale: Duration,
    is_verbose: bool,
    pub authority: Name,

    pub deployed: Rc<Values>,
    pub previous: Rc<Values>,
    pub sources: Vec<Outside>,
    /// The intermediates that Vault has revoked.
    pub revoked: Vec<Cert>,
    pub stored: Rc<Stored>,
    pub backup: Rc<Stored>,
    pub replicas: [SimulatedReplica; 2],
    pub leader: Option<Leader>,
    pub consumers: SimulatedConsumers,
    /// The trust bundles can't be written until then.
    pub bundles_fail_until: Timestamp,
    /// The times at which the stored CA could call for a step.
    milestones: Vec<Timestamp>,
    /// When the CA or the world last changed. While nothing can sign, the clock takes growing steps from there.
    pub changed_at: Timestamp,

    /// The source that the operator has been told of last.
    pub wanted: Option<SignerSource>,
    pub supplied_roots: Vec<Cert>,
    /// Whether the admin has ended the first wait.
    pub has_deadline: bool,
    /// The roots that had to sign before their first wait was over.
    pub hurried_roots: Vec<Cert>,
    pub cutting_until: Timestamp,
    pub unable_since: Option<Timestamp>,
    /// When a fault last gave the operator a reason not to sign.
    pub disturbed_at: Timestamp,
}

impl Values {
    pub fn new(issuer: &'static str, lifetimes: SimulatedLifetimes) -> Self {
        let [pod, root, intermediate] =
            [lifetimes.pod, lifetimes.root, lifetimes.intermediate].map(|it| it.as_secs());
        let config = format!(
            "{{maxCertLifetime: {pod}s, {issuer} rootLifetime: {root}s, intermediateLifetime: {intermediate}s}}}}"
        );
        let schedule = Schedule::workload(&Config::parse(config.as_bytes()).unwrap());
        Self { issuer, lifetimes, schedule, pod_lifetime: lifetimes.pod, secret_lifetime: lifetimes.secret }
    }
}

impl World {
    pub fn new(seed: u64, is_verbose: bool) -> Self {
        let mut rng = Rng::with_seed(seed);
        let scale = between(&mut rng, 120 * MINUTE, Duration::from_hours(24 * 365));
        let deployed = Rc::new(Values::new(draw_issuer(&mut rng), draw_lifetimes(&mut rng, scale)));
        let stored = Rc::new(Stored::new(Ca::new(CaSigner::Absent { roots: Vec::new() })));
        let replica = |()| SimulatedReplica {
            values: deployed.clone(),
            view: None,
            catches_up_at: None,
            starts_at: None,
        };
        Self {
            rng,
            now: START,
            scale,
            is_verbose,
            authority: "gatehouse.gatehouse.svc".parse().unwrap(),
            replicas: [(); 2].map(replica),
            previous: deployed.clone(),
            deployed,
            sources: Vec::new(),
            revoked: Vec::new(),
            backup: stored.clone(),
            stored,
            leader: None,
            consumers: SimulatedConsumers::default(),
            bundles_fail_until: START,
            milestones: Vec::new(),
            changed_at: START,
            wanted: None,
            supplied_roots: Vec::new(),
            has_deadline: false,
            hurried_roots: Vec::new(),
            cutting_until: START,
            unable_since: None,
            disturbed_at: START,
        }
    }

    pub fn run(&mut self) -> CheckResult {
        self.note(format_args!("installs {} {:?}", self.deployed.issuer, self.deployed.lifetimes));
        self.init();
        self.backup = self.stored.clone();
        for _ in 0..self.rng.usize(2..10) {
            // Half of the faults come just before the end of a wait, where they do the most harm.
            let pause = between(&mut self.rng, 10 * SECOND, 2 * self.scale);
            let end = self.stored.ca.end_of_wait().filter(|_| self.rng.bool());
            let at = end.map_or(self.now + pause, |end| end - pause.min(3 * MINUTE));
            while self.now < at {
                self.tick(at)?;
            }
            self.cause_fault();
            (self.disturbed_at, self.changed_at) = (self.now, self.now);
            self.tick(self.now + SECOND)?;
        }
        let deadline = self.now + 20 * self.scale;
        while !self.is_steady() {
            if self.now >= deadline {
                return Err("it did not end steady, on the configured source");
            }
            self.tick(deadline)?;
        }
        Ok(())
    }

    /// Moves the clock to the next moment at which anything can happen, and no further than `limit`.
    fn tick(&mut self, limit: Timestamp) -> CheckResult {
        self.now = self.timers().filter(|at| *at > self.now).fold(limit, Timestamp::min);
        self.note_disturbance();
        // Certificates are issued on both sides of whatever happens now.
        self.issue();
        self.consumers.advance(self.now);
        self.import();
        self.run_replicas()?;
        self.issue();
        self.note_disturbance();
        self.check_signing()?;
        self.check_deadline()?;
        self.check_trust()
    }

    fn timers(&self) -> impl Iterator<Item = Timestamp> {
        let replicas = self.replicas.iter().flat_map(|it| [it.catches_up_at, it.starts_at]);
        let others = [
            self.leader.as_ref().map(|leader| leader.since),
            self.consumers.on_the_way.front().map(|(at, _)| *at),
            self.unable_since.map(|since| {
                self.now
                    + (self.now.duration_since(since.max(self.changed_at)) / 3).unsigned_abs().max(MINUTE / 2)
            }),
            self.outside_root_due(),
            // The leader surveys the pods for as long as a hurried stage may end.
            self.stored
                .deadline
                .filter(|it| self.now < it.at.max(self.disturbed_at.max(self.changed_at)) + 10 * MINUTE)
                .map(|_| self.now + MINUTE),
            Some(self.bundles_fail_until),
        ];
        let sources = self.sources.iter().map(|it| it.fails_until);
        replicas.chain(others).flatten().chain(sources).chain(self.milestones.iter().copied())
    }

    fn outside_root_due(&self) -> Option<Timestamp> {
        let outside = self.sources.iter().find(|it| it.source == self.deployed.schedule.wanted.source)?;
        Some(outside.root.cert.renewal_due())
    }

    /// A write by the operator.
    pub fn write(&mut self, after: Stored) -> CheckResult {
        if after != *self.stored {
            self.check_write(&after)?;
            self.edit(|stored| *stored = after);
        }
        Ok(())
    }

    /// A write by anyone. Most reach a replica within a second.
    pub fn edit(&mut self, change: impl FnOnce(&mut Stored)) {
        let mut after = Stored::clone(&self.stored);
        change(&mut after);
        if after.ca != self.stored.ca {
            self.note(format_args!("    {} signs, and {}", after.ca.signer, rotation::describe(&after)));
            self.has_deadline &=
                after.ca.next.as_ref().is_some_and(|next| next.switch_at.is_some_and(|at| at <= self.now));
            (self.milestones, self.changed_at) = (milestones(&after.ca), self.now);
        }
        self.stored = after.into();
        for replica in &mut self.replicas {
            let delay =
                if self.rng.u8(..4) == 0 { between(&mut self.rng, SECOND, 20 * SECOND) } else { SECOND };
            replica.catches_up_at.get_or_insert(self.now + delay);
        }
    }

    pub fn note(&self, what: fmt::Arguments<'_>) {
        if self.is_verbose {
            println!("{:.0} {what}", self.now);
        }
    }

    pub fn draw_issuer(&mut self) -> &'static str {
        draw_issuer(&mut self.rng)
    }

    pub fn draw_lifetimes(&mut self) -> SimulatedLifetimes {
        draw_lifetimes(&mut self.rng, self.scale)
    }

    pub fn root_lifetime(&mut self) -> Duration {
        self.draw_lifetimes().root
    }

    pub fn intermediate_lifetime(&mut self) -> Duration {
        self.draw_lifetimes().intermediate
    }
}

fn draw_issuer(rng: &mut Rng) -> &'static str {
    rng.choice(ISSUERS).unwrap()
}

fn draw_lifetimes(rng: &mut Rng, scale: Duration) -> SimulatedLifetimes {
    let shortest = if rng.bool() { 10 * SECOND } else { scale / 20 };
    SimulatedLifetimes {
        pod: between(rng, shortest, scale),
        secret: rng.bool().then(|| between(rng, scale / 20, 2 * scale)),
        root: between(rng, scale / 2, 20 * scale),
        intermediate: between(rng, scale / 2, 4 * scale),
    }
}

fn milestones(ca: &Ca) -> Vec<Timestamp> {
    let certs = [&ca.signer, ca.newest()]
        .into_iter()
        .flat_map(|signer| signer.issuing_cert().into_iter().chain(signer.roots()));
    let ages = |cert: &Cert| {
        [
            cert.renewal_due(),
            cert.overdue_at(),
            cert.at_age(0.95),
            cert.not_after - 2 * MINUTE,
            cert.not_after,
        ]
    };
    let waits =
        [ca.next.as_ref().and_then(|next| next.switch_at), ca.retiring.as_ref().map(|old| old.retire_at)];
    let mut all: Vec<_> = certs.flat_map(ages).chain(waits.into_iter().flatten()).collect();
    all.dedup();
    all
}
