//! Which pods to evict next, so that a workload keeps serving even if it has no disruption budget.

use std::collections::{BTreeMap, BTreeSet};

use super::PodConsumer;

/// What is remembered from one round to the next.
#[derive(Default)]
pub struct Evictions {
    /// The UIDs of the last round's pods.
    known: BTreeSet<String>,
    /// This counts, for each controller, the evicted pods that it has yet to replace.
    owed: BTreeMap<String, usize>,
}

#[derive(Default)]
pub struct Round<'a> {
    pub evict: Vec<&'a PodConsumer>,
    /// One pod of each controller that has too many away for another eviction.
    pub blocked: Vec<&'a PodConsumer>,
}

impl Evictions {
    /// Takes each pod, and whether it needs a restart. At most a quarter of a controller's pods, or one, is away at a
    /// time, as in a Deployment's rollout. A pod that has no controller would not come back, so it is never chosen.
    pub fn next<'a>(&mut self, pods: &'a [(PodConsumer, bool)]) -> Round<'a> {
        let mut by_controller = BTreeMap::<_, Vec<_>>::new();
        for entry @ (pod, _) in pods {
            pod.controller
                .iter()
                .for_each(|controller| by_controller.entry(controller).or_default().push(entry));
        }
        let known = std::mem::replace(&mut self.known, pods.iter().map(|(pod, _)| pod.uid.clone()).collect());
        let mut round = Round::default();
        for (controller, siblings) in by_controller {
            let owed = self.owed.entry(controller.clone()).or_default();
            *owed = owed.saturating_sub(siblings.iter().filter(|(pod, _)| !known.contains(&pod.uid)).count());
            let (terminating, staying): (Vec<_>, Vec<_>) =
                siblings.into_iter().partition(|(pod, _)| pod.is_terminating);
            let starting =
                staying.iter().filter(|(pod, needs_restart)| !needs_restart && !pod.is_ready).count();
            // A pod that is going and the one that replaces it count once.
            let room =
                ((staying.len() + *owed) / 4).max(1).saturating_sub(terminating.len().max(starting + *owed));
            let mut waiting: Vec<_> =
                staying.iter().filter(|(_, needs_restart)| *needs_restart).map(|(pod, _)| pod).collect();
            waiting.sort_by_key(|pod| pod.is_ready);
            round.blocked.extend(waiting.first().filter(|_| room == 0));
            round.evict.extend(waiting.into_iter().take(room));
        }
        round
    }

    pub fn note_evicted(&mut self, pod: &PodConsumer) {
        pod.controller.iter().for_each(|controller| *self.owed.entry(controller.clone()).or_default() += 1);
    }
}
