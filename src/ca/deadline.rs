//! The admin's deadline for a change of root. It is also their word that apps reload or may be restarted, so each stage
//! can end as soon as everyone has followed.

use std::time::Duration;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{Ca, state::PROPAGATION};
use crate::config::duration;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Deadline {
    pub at: Timestamp,
    #[serde(with = "duration")]
    pub within: Duration,
}

/// What the leader has seen of the pods and Secrets that have to follow.
#[derive(Clone, Copy, Debug, Default)]
pub struct Evidence {
    pub is_complete: bool,
    /// How long this leader has been waiting for them.
    pub awaited_for: Duration,
}

impl Deadline {
    pub fn new(within: Duration, now: Timestamp) -> Self {
        let at = now + within;
        Self { at: at.round(jiff::Unit::Second).unwrap_or(at), within }
    }

    pub fn switch_by(&self) -> Timestamp {
        self.at - self.within / 2
    }

    /// This leaves time to take the old root out of the bundles.
    pub fn retire_by(&self) -> Timestamp {
        self.at - (self.within / 10).min(PROPAGATION)
    }

    /// A stage that starts late, as after an outage of the operator, still gives pods a chance to follow.
    pub fn ends_stage(&self, ca: &Ca, evidence: Evidence, now: Timestamp) -> bool {
        let end = if ca.next.is_some() { self.switch_by() } else { self.retire_by() };
        evidence.is_complete || now >= end && evidence.awaited_for >= (self.within / 4).min(PROPAGATION)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        ca::{CaFacts, CaSigner, NextSigner, Offer, Stored, decide, orders, rotation::Schedule},
        config::Config,
    };

    #[test]
    fn a_deadline_does_not_carry_over_to_another_root() {
        let (start, schedule) =
            (Timestamp::constant(1_800_000_000, 0), Schedule::workload(&Config::parse(b"").unwrap()));
        let mut stored = Stored::new(schedule.create(start).unwrap());
        orders::rotate(&schedule, &mut stored, Some(Duration::from_mins(15)), start).unwrap();
        let facts = CaFacts {
            authority: &"gatehouse".parse().unwrap(),
            is_current: true,
            offer: Offer::NothingNew,
            is_published: false,
            unable_for: None,
            evidence: Evidence::default(),
            has_moved: false,
            lasting: None,
        };
        let after = |now| decide(&schedule, &stored, &facts, now).unwrap().unwrap().stored;
        assert_eq!(after(start).deadline, stored.deadline);
        // By then the leader has replaced the root that it could never publish.
        assert_eq!(after(stored.ca.newest().roots()[0].not_after).deadline, None);
    }

    #[test]
    fn a_stage_ends_on_evidence_or_at_its_share_of_the_time() {
        let (start, minutes) = (Timestamp::UNIX_EPOCH, Duration::from_mins);
        let (deadline, signer) = (Deadline::new(minutes(20), start), CaSigner::Absent { roots: Vec::new() });
        let retiring = Ca::new(signer.clone());
        let publishing = Ca { next: Some(NextSigner { signer, switch_at: None }), ..retiring.clone() };
        let ends = |ca, is_complete, awaited, elapsed| {
            let evidence = Evidence { is_complete, awaited_for: minutes(awaited) };
            deadline.ends_stage(ca, evidence, start + minutes(elapsed))
        };
        assert!(ends(&publishing, true, 0, 0) && ends(&retiring, true, 0, 0));
        assert!(!ends(&publishing, false, 9, 9) && ends(&publishing, false, 10, 10));
        assert!(!ends(&retiring, false, 7, 17) && ends(&retiring, false, 8, 18));
        // The operator was down past the deadline.
        assert!(!ends(&publishing, false, 1, 60) && ends(&publishing, false, 2, 61));
    }
}
