//! Two replicas, which do what [`crate::rotation`] does, each with its own config and its own late view of the Secret.

use std::{rc::Rc, time::Duration};

use jiff::Timestamp;

use super::{
    CheckResult, MINUTE, SECOND, between,
    world::{Leader, SimulatedReplica, Values, World},
};
use crate::ca::{
    self, CaFacts, Offer, Stored,
    deadline::Evidence,
    goal::Aim,
    holdup::LastingSecret,
    notes::Note,
    recovery::{self, Configured},
};

impl World {
    pub fn run_replicas(&mut self) -> CheckResult {
        for index in 0..self.replicas.len() {
            let is_due = |at: &mut Timestamp| *at <= self.now;
            let SimulatedReplica { view, catches_up_at, starts_at, .. } = &mut self.replicas[index];
            if catches_up_at.take_if(is_due).is_some() && view.is_some() {
                *view = Some(self.stored.clone());
            }
            if starts_at.take_if(is_due).is_some() {
                self.start(index)?;
            }
        }
        if self.leader.is_none() {
            let running: Vec<_> =
                (0..self.replicas.len()).filter(|index| self.replicas[*index].view.is_some()).collect();
            let since = self.now + between(&mut self.rng, SECOND, 20 * SECOND);
            let elect =
                |replica| Leader { replica, since, offer: Offer::Unknown, unable_since: None, awaits: None };
            self.leader = self.rng.choice(running).map(elect);
        }
        self.lead()
    }

    pub fn stop(&mut self, index: usize) {
        self.replicas[index].view = None;
        self.leader.take_if(|leader| leader.replica == index);
    }

    /// A running replica is replaced by one with the deployed values. A stopped one starts with the values that it had.
    fn start(&mut self, index: usize) -> CheckResult {
        let SimulatedReplica { values, view, .. } = &self.replicas[index];
        let values = if view.is_some() { &self.deployed } else { values }.clone();
        let configured = match self.read_signer(&values.schedule.wanted.source) {
            Err(()) if !recovery::can_start_without_source(&self.stored) => {
                self.replicas[index].starts_at =
                    self.outside(&values.schedule.wanted.source).map(|it| it.fails_until);
                return self.check_failed_start();
            }
            read => read.unwrap_or_default(),
        };
        let is_current = Rc::ptr_eq(&values, &self.deployed);
        let examine = |signer| Configured {
            verdict: recovery::judge(&self.stored, &signer, &self.consumers.published, None),
            works: self.signs_until(&signer).is_some(),
            signer,
        };
        let stored = recovery::start(
            &values.schedule,
            Stored::clone(&self.stored),
            configured.map(examine),
            is_current,
            self.now,
        );
        self.note(format_args!("replica {index} starts, for {:?}", values.schedule.wanted.source));
        self.stop(index);
        if is_current {
            self.wanted = Some(values.schedule.wanted.source.clone());
        }
        self.write(stored)?;
        let starts_at = (!is_current).then(|| self.now + between(&mut self.rng, SECOND, 5 * MINUTE));
        self.replicas[index] =
            SimulatedReplica { values, view: Some(self.stored.clone()), catches_up_at: None, starts_at };
        Ok(())
    }

    /// The leader's values and view, once it is elected.
    pub fn leading(&self) -> Option<(Rc<Values>, Rc<Stored>)> {
        let replica = &self.replicas[self.leader.as_ref().filter(|leader| leader.since <= self.now)?.replica];
        Some((replica.values.clone(), replica.view.clone()?))
    }

    fn lead(&mut self) -> CheckResult {
        let (Some((values, seen)), now) = (self.leading(), self.now) else { return Ok(()) };
        let mut leader = self.leader.take().unwrap();
        if now >= self.bundles_fail_until {
            self.consumers.publish(seen.ca.roots(), now);
        }

        leader.offer = self.ask(&values.schedule, &seen, leader.offer);
        let is_scheduled = seen.ca.next.as_ref().is_some_and(|next| next.switch_at.is_some());
        let is_unable =
            is_scheduled && (self.signs_until(&seen.ca.signer).is_none() || seen.has_revoked_signer());
        leader.unable_since = is_unable.then(|| leader.unable_since.unwrap_or(now));
        let unable_for = leader.unable_since.map(|since| now.duration_since(since).unsigned_abs());
        let lasting = self
            .consumers
            .secret
            .zip(values.secret_lifetime)
            .map(|(until, longest)| until.min(now + longest));
        let evidence = self.survey(&mut leader, &seen);
        let facts = CaFacts {
            authority: &self.authority,
            offer: leader.offer.clone(),
            is_current: Rc::ptr_eq(&values, &self.deployed),
            is_published: *self.consumers.published == seen.ca.roots(),
            unable_for,
            evidence,
            has_moved: self.rng.bool(),
            lasting: lasting.map(|until| LastingSecret { name: "shop/web-tls".into(), until }),
        };
        let change = ca::decide(&values.schedule, &seen, &facts, now).unwrap();
        let index = self.leader.insert(leader).replica;
        if !Rc::ptr_eq(&seen, &self.stored) {
            return Ok(());
        }
        if Rc::ptr_eq(&values, &self.deployed) {
            self.wanted = Some(values.schedule.wanted.source.clone());
        }
        let Some(change) = change else { return Ok(()) };
        self.note(format_args!("replica {index} writes {:?}", change.step));
        self.write(change.stored)
    }

    /// In half of the stages, a straggler withholds its evidence.
    fn survey(&mut self, leader: &mut Leader, seen: &Rc<Stored>) -> Evidence {
        let goal = seen.hurried_root_goal();
        let known = leader.awaits.take().filter(|(it, _)| Some(it) == goal.as_ref());
        leader.awaits = known.or(goal.map(|goal| (goal, self.now)));
        let Some((goal, since)) = &leader.awaits else { return Evidence::default() };
        let has_followed = match goal.aim {
            Aim::TrustNewRoot => *self.consumers.delivered == seen.ca.roots(),
            _ => self.now >= goal.since + MINUTE,
        };
        let is_complete = has_followed && goal.since.as_second() % 2 == 0;
        Evidence { is_complete, awaited_for: self.now.duration_since(*since).unsigned_abs() }
    }

    /// Each replica issues a certificate for a pod, and now and then the leader issues one for a Service's Secret.
    pub fn issue(&mut self) {
        for index in 0..self.replicas.len() {
            let SimulatedReplica { values, view: Some(seen), .. } = &self.replicas[index] else { continue };
            self.sign(&seen.clone(), values.pod_lifetime, false);
        }
        if let Some((values, seen)) = self.leading().filter(|_| self.rng.u8(..8) == 0)
            && let Some(lifetime) = values.secret_lifetime
        {
            self.consumers.secret = self.sign(&seen, lifetime, true).or(self.consumers.secret);
        }
    }

    fn sign(&mut self, seen: &Stored, lifetime: Duration, is_secret: bool) -> Option<Timestamp> {
        let until = self
            .signs_until(&seen.ca.signer)
            .filter(|_| !seen.has_revoked_signer())?
            .min(self.now + lifetime);
        let root = seen.ca.signer.roots().first()?;
        if !seen.covers(until, self.now) {
            let now = self.now;
            self.edit(|stored| stored.cover(&seen.ca, until, now));
        }
        let roots = if is_secret { Rc::new(seen.ca.roots()) } else { self.consumers.delivered.clone() };
        // A pod does not start before its namespace has a bundle.
        if !self.consumers.delivered.is_empty() {
            // A pod that lacks the root of its own certificate works with nobody, so it is restarted on `status`'s warning.
            let missed_its_root =
                !roots.contains(root) && self.stored.notes.time(Note::CutShort) > Some(self.now);
            self.consumers.start(root, &roots, until, self.now < self.cutting_until, missed_its_root);
        }
        Some(until)
    }
}
