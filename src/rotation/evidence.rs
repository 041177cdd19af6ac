//! While a change is being hurried, the leader surveys the pods and Secrets, and asks the agents that are behind to renew.
//!
//! It lists the pods again and again. A watch would cost fewer calls, but needs an entry in memory for every pod.

use std::{
    cell::RefCell,
    collections::HashMap,
    convert::Infallible,
    time::{Duration, Instant},
};

use futures::{StreamExt, stream};
use jiff::Timestamp;
use tokio::time::{MissedTickBehavior, sleep};
use tracing::{info, warn};

use crate::{
    ca::{Stored, deadline::Evidence, goal::Goal},
    cluster::{
        ClusterError,
        api::index::Key,
        pods,
        survey::{Consumer, Survey},
    },
    issuer::{Issuer, LiveIssuer},
    workload::{
        consumer::{SETTLE, Standing},
        state::Trusted,
    },
};

/// Agents are asked at 50 a second, which the authority keeps up with, and at up to 200 if the deadline calls for that.
pub const USUAL_SPACING: Duration = Duration::from_millis(20);
const CLOSEST_SPACING: Duration = Duration::from_millis(5);
const CONCURRENCY: usize = 8;
/// An agent may have got its certificate from a replica that had not heard of the new signer.
const ASK_AGAIN: Duration = Duration::from_mins(2);
const TICK: Duration = Duration::from_millis(500);
const LONGEST_PAUSE: Duration = Duration::from_mins(5);

/// The goal of the root's stage, and that of a new intermediate.
type Goals = [Option<Goal>; 2];

/// What the last survey has found.
#[derive(Default)]
pub(super) struct Surveyed(RefCell<[Option<GoalState>; 2]>);

struct GoalState {
    goal: Goal,
    awaited_since: Instant,
    is_met: bool,
}

fn goals(stored: &Stored) -> Goals {
    [stored.hurried_root_goal(), stored.intermediate_goal()]
}

impl Surveyed {
    /// The evidence for each of the goals. What was found for an earlier goal does not count.
    pub fn evidence(&self, stored: &Stored) -> [Evidence; 2] {
        let findings = self.0.borrow();
        goals(stored).map(|goal| {
            let found = findings.iter().flatten().find(|it| Some(&it.goal) == goal.as_ref());
            found
                .map(|it| Evidence { is_complete: it.is_met, awaited_for: it.awaited_since.elapsed() })
                .unwrap_or_default()
        })
    }

    pub async fn keep_up(&self, survey: &Survey, issuer: &LiveIssuer) -> Infallible {
        let current = || goals(&issuer.borrow().stored);
        loop {
            let goals = current();
            for (finding, goal) in self.0.borrow_mut().iter_mut().zip(goals.clone()) {
                let new = |goal| GoalState { goal, awaited_since: Instant::now(), is_met: false };
                *finding = finding.take().filter(|it| Some(&it.goal) == goal.as_ref()).or(goal.map(new));
            }
            // The issuer's channel wakes nobody for a note or a deadline.
            let changed = async {
                while current() == goals {
                    sleep(TICK).await;
                }
            };
            tokio::select! {
                () = changed => {}
                never = self.pursue(&goals, survey, issuer), if goals.iter().any(Option::is_some) => return never,
            }
        }
    }

    async fn pursue(&self, goals: &Goals, survey: &Survey, issuer: &LiveIssuer) -> Infallible {
        let began = Instant::now();
        sleep(SETTLE).await;
        loop {
            let (started, seen) = (Instant::now(), issuer.borrow().clone());
            let behind = self.survey(goals, survey, &seen).await;
            // The API server gets at least as much rest as work, and more while a straggler takes hours.
            let pause = started.elapsed().max((began.elapsed() / 50).clamp(4 * TICK, LONGEST_PAUSE));
            match behind {
                Ok(pods) => drop(tokio::join!(ask_to_renew(survey, pods, &seen.stored), sleep(pause))),
                Err(error) => {
                    warn!("can't tell which pods and Secrets have followed the CA: {error}");
                    sleep(pause).await;
                }
            }
        }
    }

    /// Returns the pods to ask for a renewal. Namespaces take turns, so that a large one does not use up the others' time.
    async fn survey(
        &self,
        goals: &Goals,
        survey: &Survey,
        issuer: &Issuer,
    ) -> Result<Vec<Key>, ClusterError> {
        let (bundle, now) = (Trusted::new(issuer.roots.published()).checksum(), Timestamp::now());
        let (mut is_met, mut to_ask, mut turns) = ([true; 2], Vec::new(), HashMap::new());
        let visit = |consumer: Consumer| {
            for (goal, is_met) in goals.iter().zip(&mut is_met) {
                *is_met &= goal
                    .as_ref()
                    .is_none_or(|it| !matches!(consumer.standing(it, &bundle), Standing::Behind(_)));
            }
            let Consumer::Pod(pod) = consumer else { return };
            let is_due = |goal: &Goal| {
                pod.can_be_asked(goal, now)
                    && pod.asked_at.is_none_or(|at| at < goal.since.max(now - ASK_AGAIN))
            };
            if goals.iter().flatten().any(is_due) {
                let (namespace, turn) =
                    turns.entry(pod.namespace).or_insert_with_key(|name| (Key::new(name, ""), 0_u32));
                *turn += 1;
                to_ask.push((*turn, Key { name: pod.name.into(), ..namespace.clone() }));
            }
        };
        survey.for_each(visit).await?;
        for (finding, is_met) in self.0.borrow_mut().iter_mut().zip(is_met) {
            if let Some(finding) = finding {
                finding.is_met = is_met;
            }
        }
        to_ask.sort_unstable();
        Ok(to_ask.into_iter().map(|(_, key)| key).collect())
    }
}

/// A write that fails is left to the next survey.
async fn ask_to_renew(survey: &Survey, pods: Vec<Key>, stored: &Stored) {
    let Some(count) = u32::try_from(pods.len()).ok().filter(|count| *count > 0) else { return };
    let left = stored
        .deadline
        .map(|it| it.retire_by().duration_since(Timestamp::now()).try_into().unwrap_or_default());
    // A fifth of the time stays for the last renewals, and for a second round.
    let spacing = left
        .map_or(USUAL_SPACING, |left: Duration| (left / 5 * 4 / count).clamp(CLOSEST_SPACING, USUAL_SPACING));
    info!(pods = count, "asking agents to renew");
    let mut ticks = tokio::time::interval(spacing);
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    let ticks = stream::poll_fn(|context| ticks.poll_tick(context).map(Some));
    let ask = async |(pod, _): (Key, _)| {
        if let Err(error) = pods::ask_to_renew(&survey.client, &pod).await {
            warn!(%pod, "can't ask the pod's agent to renew: {error}");
        }
    };
    stream::iter(pods).zip(ticks).for_each_concurrent(CONCURRENCY, ask).await;
}
