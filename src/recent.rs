//! Counts how often each key has come up lately, in bounded memory. Time is passed in.

use std::{
    collections::HashMap,
    hash::{BuildHasher, Hash, RandomState},
    time::{Duration, Instant},
};

use parking_lot::Mutex;

/// Teams can cause any number of keys. Past this many, all are forgotten.
const MAX_KEYS: usize = 20_000;

/// A key's count starts over `SECONDS` after it began. Only a hash of the key is kept.
#[derive(Default)]
pub struct Recent<const SECONDS: u64>(Mutex<HashMap<u64, (u32, Instant)>>, RandomState);

impl<const SECONDS: u64> Recent<SECONDS> {
    /// Returns the new count.
    pub fn add(&self, key: impl Hash, now: Instant) -> u32 {
        let mut counts = self.0.lock();
        if counts.len() >= MAX_KEYS {
            counts.clear();
        } else if counts.len() == counts.capacity() {
            counts.retain(|_, (_, since)| Self::is_recent(*since, now));
        }
        let entry = counts.entry(self.1.hash_one(key)).or_insert((0, now));
        *entry = if Self::is_recent(entry.1, now) { (entry.0.saturating_add(1), entry.1) } else { (1, now) };
        entry.0
    }

    pub fn contains(&self, key: impl Hash, now: Instant) -> bool {
        self.0.lock().get(&self.1.hash_one(key)).is_some_and(|(_, since)| Self::is_recent(*since, now))
    }

    fn is_recent(since: Instant, now: Instant) -> bool {
        now.duration_since(since) < Duration::from_secs(SECONDS)
    }
}
