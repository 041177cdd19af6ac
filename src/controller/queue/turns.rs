//! Decides which object is reconciled next. Namespaces take turns, and none may use more than half of the workers, so a
//! namespace that has nothing running starts at once however much work another has.

use std::{
    collections::{HashMap, HashSet, VecDeque},
    sync::Arc,
};

use crate::cluster::api::index::Key;

pub struct Turns {
    workers: usize,
    /// The namespaces that have a line, the next one first.
    order: VecDeque<Arc<str>>,
    lines: HashMap<Arc<str>, VecDeque<Key>>,
    /// The keys in the lines, and the running ones that have changed meanwhile.
    wanted: HashSet<Key>,
    running: Vec<Key>,
}

impl Turns {
    pub fn new(workers: usize) -> Self {
        Self { workers, order: [].into(), lines: [].into(), wanted: [].into(), running: Vec::new() }
    }

    pub fn add(&mut self, key: Key) {
        if self.wanted.insert(key.clone()) && !self.running.contains(&key) {
            self.line_up(key);
        }
    }

    pub fn start(&mut self) -> Option<Key> {
        if self.running.len() >= self.workers {
            return None;
        }
        let has_room = |namespace: &Arc<str>| {
            2 * self.running.iter().filter(|key| key.namespace == *namespace).count() < self.workers
        };
        let namespace = self.order.remove(self.order.iter().position(has_room)?)?;
        let line = self.lines.get_mut(&namespace)?;
        let key = line.pop_front()?;
        if line.is_empty() {
            self.lines.remove(&namespace);
        } else {
            self.order.push_back(namespace);
        }
        self.wanted.remove(&key);
        self.running.push(key.clone());
        Some(key)
    }

    pub fn finish(&mut self, key: &Key) {
        self.running.retain(|other| other != key);
        if self.wanted.contains(key) {
            self.line_up(key.clone());
        }
    }

    fn line_up(&mut self, key: Key) {
        let line = self.lines.entry(key.namespace.clone()).or_default();
        if line.is_empty() {
            self.order.push_back(key.namespace.clone());
        }
        line.push_back(key);
    }
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, prelude::*};

    use super::*;
    use crate::properties::seeded;

    #[test]
    fn a_busy_namespace_leaves_workers_free_and_two_take_turns_with_a_third() {
        let mut turns = Turns::new(4);
        let fill = |turns: &mut Turns, namespace| {
            (0..100).for_each(|index| turns.add(Key::new(namespace, &index.to_string())));
            std::iter::from_fn(|| turns.start()).collect::<Vec<_>>()
        };
        assert_eq!(fill(&mut turns, "busy").len(), 2);
        let second = fill(&mut turns, "also-busy");
        assert_eq!(second.len(), 2);

        turns.add(Key::new("shop", "web"));
        let mut next_after = |done| {
            turns.finish(done);
            turns.start().unwrap().to_string()
        };
        assert_eq!([next_after(&second[0]), next_after(&second[1])], ["also-busy/2", "shop/web"]);
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn every_change_is_followed_by_a_run_and_no_key_runs_twice_at_once(steps in vec((0..3, 0..3, 0..4_usize), 0..200)) {
            let (mut turns, mut running, mut changed) = (Turns::new(4), Vec::new(), HashSet::new());
            for (action, namespace, index) in steps.into_iter().chain([(1, 0, 0), (2, 0, 0)].repeat(20)) {
                let key = Key::new(&namespace.to_string(), &index.to_string());
                match action {
                    0 => {
                        changed.insert(key.clone());
                        turns.add(key);
                    }
                    1 => if let Some(key) = turns.start() {
                        prop_assert!(changed.remove(&key) && !running.contains(&key) && running.len() < 4);
                        running.push(key);
                    },
                    _ if index < running.len() => turns.finish(&running.remove(index)),
                    _ => {}
                }
            }
            prop_assert!(changed.is_empty() && turns.lines.is_empty() && turns.order.is_empty());
        }
    }
}
