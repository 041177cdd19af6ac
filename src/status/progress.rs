//! How many pods and Secrets have followed a change of root or of intermediate, and which have not.

use std::{collections::BTreeMap, fmt};

use super::{Finding, Outcome, Report, certificates::trusted_roots};
use crate::{
    ca::{Stored, goal::Goal},
    cluster::{
        ClusterError,
        installed::Installed,
        survey::{Consumer, Survey},
    },
    config::Config,
    text::summarize,
    workload::{
        consumer::{Lag, Standing},
        state::Trusted,
    },
};

pub struct Tally {
    pub goal: Goal,
    followed: usize,
    pub stragglers: BTreeMap<Lag, Vec<String>>,
}

impl Tally {
    pub fn new(goal: Goal) -> Self {
        Self { goal, followed: 0, stragglers: BTreeMap::new() }
    }

    /// `bundle` is the checksum of the published roots.
    pub fn add(&mut self, consumer: &Consumer, bundle: &str) -> Standing {
        let standing = consumer.standing(&self.goal, bundle);
        match standing {
            Standing::Unconcerned => {}
            Standing::Followed => self.followed += 1,
            Standing::Behind(lag) => self.stragglers.entry(lag).or_default().push(consumer.to_string()),
        }
        standing
    }
}

impl fmt::Display for Tally {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let all = self.followed + self.stragglers.values().map(Vec::len).sum::<usize>();
        write!(f, "{} of {all} pods and Secrets {}", self.followed, self.goal.aim)
    }
}

/// The checksum of the roots that the operator has published.
pub async fn published(Installed { client, installation }: &Installed) -> Result<String, ClusterError> {
    Ok(Trusted::new(&trusted_roots(client, &installation.namespace).await?.unwrap_or_default()).checksum())
}

pub(super) async fn check(installed: &Installed, config: &Config, stored: &Stored, report: &mut Report) {
    for (goal, is_hurried) in
        [(stored.root_goal(), stored.deadline.is_some()), (stored.intermediate_goal(), true)]
    {
        if let Some(goal) = goal {
            report.add("progress", count(installed, config, goal, is_hurried).await);
        }
    }
}

async fn count(installed: &Installed, config: &Config, goal: Goal, is_hurried: bool) -> Finding {
    let (bundle, mut tally) = (published(installed).await?, Tally::new(goal));
    Survey::new(&installed.client, config).for_each(|consumer| _ = tally.add(&consumer, &bundle)).await?;
    let needs_restart = is_hurried && tally.stragglers.keys().any(|lag| lag.needs_restart());
    let advice = match (is_hurried, needs_restart) {
        (true, false) => None,
        (true, true) => Some("`gatehouse ca rotate --restart` evicts those that need a restart".into()),
        (false, _) => Some("`gatehouse ca rotate --within` ends the wait once all have followed".into()),
    };
    let stragglers =
        tally.stragglers.iter().map(|(lag, names)| format!("waiting for {}: {lag}", summarize(names, ", ")));
    let parts: Vec<_> = [tally.to_string()].into_iter().chain(stragglers).chain(advice).collect();
    if needs_restart { Outcome::Warning } else { Outcome::Ok }.with(parts.join("; "))
}
