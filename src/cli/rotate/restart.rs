//! Evicts the pods that can't follow by themselves, each at its stage and with the caller's rights.

use std::{collections::BTreeSet, time::Duration};

use anyhow::{Result, bail, ensure};
use futures::{StreamExt, stream};
use jiff::Timestamp;
use tokio::time::{Instant, sleep};

use super::{Rotation, plan::RotationPlan};
use crate::{
    ca::{Stored, goal::Goal},
    cli::print,
    cluster::{
        pods,
        survey::{Consumer, Survey},
    },
    status::progress::{self, Tally},
    text::{message, summarize},
    workload::consumer::{
        PodConsumer, SETTLE, Standing,
        eviction::{Evictions, Round},
    },
};

const PAUSE: Duration = Duration::from_secs(2);
const CONCURRENCY: usize = 8;
/// How long the command stays past the deadline. For an intermediate, how long it stays unless `--within` says so.
const PATIENCE: Duration = Duration::from_mins(15);

/// What has been printed, so that each round adds only what is new.
#[derive(Default)]
struct Said(BTreeSet<String>);

impl Said {
    fn once(&mut self, line: &impl ToString) -> Result<()> {
        let line = message(line) + "\n";
        if self.0.insert(line.clone()) {
            print(line)?;
        }
        Ok(())
    }
}

impl Rotation<'_> {
    pub(super) async fn check_rights(self, plan: &RotationPlan) -> Result<()> {
        let mut namespaces = BTreeSet::new();
        for pod in plan.evictable.iter().filter(|pod| namespaces.insert(&pod.namespace)) {
            if let Err(error) = pods::evict(&self.installed.client, pod, true).await
                && error.code() == Some(403)
            {
                bail!("nothing was changed, because you may not evict pod {pod}: {error}");
            }
        }
        Ok(())
    }

    pub(super) async fn restart_until_done(self, start: &Stored, is_root: bool) -> Result<()> {
        let (mut said, mut evictions, mut behind) = (Said::default(), Evictions::default(), Vec::new());
        let mut give_up_at = Timestamp::now() + self.args.within.unwrap_or(PATIENCE);
        let end = loop {
            let started = Instant::now();
            // An API server that restarts must not leave the rotation without its evictions.
            let round = async {
                let stored = self.load().await?;
                give_up_at = stored.deadline.filter(|_| is_root).map_or(give_up_at, |it| it.at + PATIENCE);
                let goal = if is_root { stored.hurried_root_goal() } else { stored.intermediate_goal() };
                let is_pending = if is_root {
                    stored.deadline.is_some()
                } else {
                    stored.withdrawn.iter().any(|it| !it.is_left)
                };
                // Until then, a replica may not have heard of the step, and give a new pod the old certificate.
                if let Some(goal) = goal.filter(|goal| Timestamp::now() >= goal.since + SETTLE) {
                    behind = self.restart_round(goal, &mut evictions, &mut said).await?;
                }
                anyhow::Ok((!is_pending).then_some(stored))
            };
            match round.await {
                Ok(Some(end)) => break end,
                Ok(None) => {}
                Err(error) => said.once(&format!("Trying again: {error}"))?,
            }
            ensure!(
                Timestamp::now() < give_up_at,
                "it is not done yet, and the operator carries on; see `gatehouse status`. Still behind: {}",
                summarize(&behind, ", ")
            );
            sleep(started.elapsed().max(PAUSE)).await;
        };
        let is_done = if is_root {
            end.ca.roots() == start.ca.newest().roots()
        } else {
            start.withdrawn.iter().all(|old| end.ca.signer.issuing_cert() != Some(&old.cert))
                && !end.withdrawn.is_empty()
        };
        ensure!(
            is_done,
            "it did not finish: it was canceled, the issuer has changed, or an operator of an earlier release has dropped the order; see `gatehouse status`"
        );
        said.once(&"It is over. `gatehouse status` shows whether any pod was left behind.")
    }

    /// Returns the names of those that are behind.
    async fn restart_round(
        self,
        goal: Goal,
        evictions: &mut Evictions,
        said: &mut Said,
    ) -> Result<Vec<String>> {
        let client = &self.installed.client;
        let (bundle, mut tally, mut all) =
            (progress::published(self.installed).await?, Tally::new(goal), Vec::new());
        let visit = |consumer| {
            let standing = tally.add(&consumer, &bundle);
            if let Consumer::Pod(pod) = consumer {
                all.push((*pod, matches!(standing, Standing::Behind(lag) if lag.needs_restart())));
            }
        };
        Survey::new(client, self.config).for_each(visit).await?;
        said.once(&format!("{tally}."))?;

        let Round { evict, blocked } = evictions.next(&all);
        for PodConsumer { namespace, name, .. } in blocked {
            said.once(&format!(
                "{namespace}/{name} waits for the other pods of its controller to be there and ready."
            ))?;
        }
        let evict =
            stream::iter(evict).map(async |pod| (pod, pods::evict(client, &pod.reference(), false).await));
        for (pod, outcome) in evict.buffered(CONCURRENCY).collect::<Vec<_>>().await {
            match outcome {
                Ok(()) => {
                    evictions.note_evicted(pod);
                    print(format!("Evicted {}.\n", pod.reference()))?;
                }
                Err(error) => said.once(&format!("Can't evict {} yet: {error}", pod.reference()))?,
            }
        }
        Ok(tally.stragglers.into_values().flatten().collect())
    }
}
