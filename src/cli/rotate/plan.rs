//! How long a rotation takes, who sets that time, and who can't follow by themselves.
//!
//! It gives lengths of time, and no date but the deadline, so that a second run does not contradict the first.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
    time::Duration,
};

use anyhow::Result;
use jiff::Timestamp;

use super::Rotation;
use crate::{
    ca::{
        Stored,
        deadline::Deadline,
        goal::{Aim, Goal},
        notes::Note,
        rotation::{PROPAGATION, Schedule},
    },
    cluster::{
        consumers::Consumers,
        survey::{Consumer, Survey},
    },
    pki::PodRef,
    rotation::evidence::USUAL_SPACING,
    status::progress::{self, Tally},
    workload::consumer::{Lag, SETTLE, Standing},
};

pub struct RotationPlan {
    stages: Vec<Tally>,
    pace: Pace,
    restarts: bool,
    /// The pods that need a restart in any stage, and that a controller would replace.
    pub evictable: Vec<PodRef>,
    /// Those that nothing would replace.
    unmanaged: BTreeSet<String>,
}

enum Pace {
    /// How long each stage lasts, and what sets that time.
    Patient(Vec<Duration>, String),
    Deadline(Deadline),
    /// Nothing waits for the pods to leave an old intermediate.
    AtOnce,
}

impl Pace {
    /// Why such a pod will need a restart in that stage, if it will.
    fn cause_of_restart(&self, aim: &Aim, lag: Lag) -> Option<Lag> {
        match (self, aim, lag) {
            (Self::Patient(..), Aim::TrustNewRoot, Lag::NoRenewer) | (_, _, Lag::Autocert) => Some(lag),
            // The wait outlasts every certificate.
            (Self::Patient(..), ..) => None,
            (.., Lag::AwaitsSecret) => Some(Lag::MountsSecret),
            _ => lag.needs_restart().then_some(lag),
        }
    }
}

impl RotationPlan {
    pub async fn make(rotation: Rotation<'_>, stored: &Stored, is_root: bool) -> Result<Self> {
        let Rotation { installed, config, args, .. } = rotation;
        let pace = match stored.deadline {
            _ if !is_root => Pace::AtOnce,
            Some(deadline) => Pace::Deadline(deadline),
            None => patient(rotation, stored).await,
        };
        // Nobody has a bundle that is not published yet.
        let bundle =
            if stored.root_goal().is_some() { progress::published(installed).await? } else { "none".into() };
        let stages = goals(stored, is_root).into_iter().map(Tally::new).collect();
        let mut plan =
            Self { stages, pace, restarts: args.restart, evictable: Vec::new(), unmanaged: BTreeSet::new() };
        Survey::new(&installed.client, config).for_each(|consumer| plan.add(consumer, &bundle)).await?;
        Ok(plan)
    }

    fn add(&mut self, consumer: Consumer, bundle: &str) {
        let mut is_stuck = false;
        for stage in &mut self.stages {
            if let Standing::Behind(lag) = stage.add(&consumer, bundle) {
                is_stuck |= self.pace.cause_of_restart(&stage.goal.aim, lag).is_some();
            }
        }
        let name = consumer.to_string();
        match consumer {
            Consumer::Pod(pod) if is_stuck && pod.controller.is_some() => {
                self.evictable.push(pod.reference());
            }
            Consumer::Pod(_) if is_stuck => drop(self.unmanaged.insert(name)),
            _ => {}
        }
    }

    fn stuck<'a>(&self, stage: &'a Tally) -> BTreeMap<&'a String, Lag> {
        let causes = stage
            .stragglers
            .iter()
            .filter_map(|(lag, names)| Some((self.pace.cause_of_restart(&stage.goal.aim, *lag)?, names)));
        causes.flat_map(|(lag, names)| names.iter().map(move |name| (name, lag))).collect()
    }

    /// How long the stage takes from `start`, and what sets that time.
    fn length(&self, index: usize, stage: &Tally, start: Timestamp) -> (Duration, String) {
        let count = |lag| stage.stragglers.get(&lag).map_or(0, Vec::len);
        let (needed, who) = match (&self.pace, &stage.goal.aim) {
            (Pace::Patient(lengths, who), _) => {
                return (lengths.get(index).copied().unwrap_or_default(), who.clone());
            }
            _ if stage.stragglers.is_empty() => (SETTLE, "nobody has to be waited for".into()),
            (_, Aim::TrustNewRoot) => (PROPAGATION, "the kubelets bring the new root to the pods".into()),
            _ => {
                let (pods, secrets) = (count(Lag::NotRenewed), count(Lag::NotWritten));
                let renewals = USUAL_SPACING * u32::try_from(pods).unwrap_or(u32::MAX);
                (
                    3 * SETTLE + renewals,
                    format!("agents renew ({pods}), and Secrets are issued again ({secrets})"),
                )
            }
        };
        let Pace::Deadline(deadline) = self.pace else { return (needed, who) };
        let end =
            if stage.goal.aim == Aim::TrustNewRoot { deadline.switch_by() } else { deadline.retire_by() };
        let left = end.duration_since(start).try_into().unwrap_or_default();
        if self.stuck(stage).keys().any(|name| !self.restarts || self.unmanaged.contains(*name)) {
            (left, "it lasts until its share of the time is up, unless you restart the pods below".into())
        } else if needed > left {
            (
                left,
                format!(
                    "{who}, which may need {}, so some pods may be cut off; give it more time",
                    about(needed)
                ),
            )
        } else if self.stuck(stage).is_empty() {
            (needed, who)
        } else {
            (needed, format!("{who}, or longer if the evicted pods are slow to come back"))
        }
    }
}

impl fmt::Display for RotationPlan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (now, mut total) = (Timestamp::now(), Duration::ZERO);
        for (index, stage) in self.stages.iter().enumerate() {
            let (length, who) = self.length(index, stage, now + total);
            let (title, when) = match stage.goal.aim {
                Aim::TrustNewRoot => ("Publishing the new root", "before the new root signs"),
                Aim::LeaveRoots(_) => ("Retiring the old root", "right after the new root starts to sign"),
                Aim::UseIntermediate(_) => {
                    ("Moving to the new intermediate", "to leave the old intermediate")
                }
            };
            total += length;
            writeln!(f, "{title} takes {}: {who}.", about(length))?;
            let stuck = self.stuck(stage);
            if !stuck.is_empty() {
                let (what, hint) = match (&self.pace, self.restarts) {
                    (_, true) => ("are evicted", ""),
                    (Pace::Patient(..), _) => ("need a restart", ""),
                    _ => ("need a restart", ", which `gatehouse ca rotate --restart` does"),
                };
                writeln!(f, "  These pods can't follow by themselves, and {what} {when}{hint}:")?;
            }
            for (name, lag) in stuck {
                let note = if self.unmanaged.contains(name) {
                    "; it has no controller or belongs to a Job, so it is never evicted"
                } else {
                    ""
                };
                writeln!(f, "    {name}: {lag}{note}")?;
            }
            for (lag, names) in
                stage.stragglers.iter().filter(|(lag, _)| matches!(lag, Lag::Failing | Lag::NotServed))
            {
                names.iter().try_for_each(|name| writeln!(f, "  {name} may not follow: {lag}"))?;
            }
        }
        if self.evictable.is_empty() && self.unmanaged.is_empty() {
            writeln!(f, "No pod needs a restart.")?;
        }
        match self.pace {
            Pace::AtOnce => return Ok(()),
            Pace::Patient(..) => {
                writeln!(f, "It is done in {}. To be done sooner, add --within.", about(total))?;
            }
            Pace::Deadline(it) => {
                writeln!(f, "It is done in {}, and by {} at the latest.", about(total), it.at)?;
            }
        }
        writeln!(
            f,
            "Not tracked, and yours to update: clients outside the cluster, certificates from CSRs, Secrets that are read through environment variables, and bundles that are mounted with subPath."
        )
    }
}

/// The stages that are still to come. Nobody has followed one that has not begun.
fn goals(stored: &Stored, is_root: bool) -> Vec<Goal> {
    let ahead = |aim| Goal { aim, since: Timestamp::now() };
    if !is_root {
        return vec![
            stored.intermediate_goal().unwrap_or_else(|| ahead(Aim::UseIntermediate("none".into()))),
        ];
    }
    let mut old = stored.ca.roots();
    old.retain(|root| !stored.ca.newest().roots().contains(root));
    let coming = stored.ca.next.iter().map(|_| Aim::TrustNewRoot).chain([Aim::leave(&old)]);
    let current = stored.root_goal();
    let begun = usize::from(current.is_some());
    current.into_iter().chain(coming.skip(begun).map(ahead)).collect()
}

async fn patient(Rotation { installed, config, .. }: Rotation<'_>, stored: &Stored) -> Pace {
    let lasting = Consumers::new(&installed.client, config).lasting_secret(&stored.ca).await.ok().flatten();
    let (schedule, now) =
        (Schedule::workload(config).following(stored, lasting.as_ref().map(|it| it.until)), Timestamp::now());
    let until = |end: Timestamp| end.duration_since(now).try_into().unwrap_or_default();
    let overlap: Duration = until(schedule.end_of_overlap(now));
    let secret = lasting.filter(|it| stored.is_last_to_expire(it.until)).map(|it| it.name);
    let who = match secret.as_deref().or(stored.notes.get(Note::WaitsFor)) {
        _ if overlap <= schedule.overlap() => {
            "an app may keep its files for as long as `maxCertLifetime`".into()
        }
        Some(name) => {
            format!("an app may keep what is in the Service's Secret {name} until that certificate expires")
        }
        None => "an app may keep a long-lived certificate that was issued earlier".into(),
    };
    Pace::Patient(vec![stored.ca.end_of_wait().map_or(overlap, until), overlap], who)
}

fn about(length: Duration) -> String {
    let seconds = length.as_secs();
    let units = [(86_400, "days"), (3600, "hours"), (60, "minutes")];
    match units.into_iter().find(|(size, _)| 2 * seconds >= 3 * size) {
        Some((size, unit)) => format!("about {} {unit}", (seconds + size / 2) / size),
        None => "about a minute or less".into(),
    }
}
