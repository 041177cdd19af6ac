//! What the reconcilers run on.
//!
//! ```text
//! watch ─▶ Index ─ keys ─▶ Turns ─▶ reconcile ─▶ Next
//!                            ▲                     │
//!                            └────── timers ◀──────┘
//! ```
//!
//! kube-runtime's controller has one line for all objects, where a namespace with much work keeps the others waiting.

mod turns;

use std::{collections::HashMap, convert::Infallible, pin::pin, time::Duration};

use futures::{Stream, StreamExt, stream::FuturesUnordered};
use jiff::Timestamp;
use tokio_util::time::{DelayQueue, delay_queue};

use self::turns::Turns;
use crate::cluster::api::{backoff::Backoff, index::Key};

/// Timers stop while a machine is suspended, and can't wait for years.
const LONGEST_WAIT: Duration = Duration::from_hours(12);

/// When to reconcile an object again, if it does not change before then.
#[derive(Clone, Copy)]
pub enum Requeue {
    OnChange,
    After(Duration),
    /// The delay doubles with each failure in a row.
    Retry,
}

/// Reconciles each key that `changes` yields. A namespace gets at most half of `concurrency`.
pub async fn run(
    changes: impl Stream<Item = Key>,
    concurrency: usize,
    reconcile: impl AsyncFn(&Key) -> Requeue,
) -> Infallible {
    let (mut changes, reconcile) = (pin!(changes.fuse()), &reconcile);
    let (mut turns, mut running) = (Turns::new(concurrency), FuturesUnordered::new());
    let mut timers = Timers::default();
    loop {
        while let Some(key) = turns.start() {
            running.push(async move { (reconcile(&key).await, key) });
        }
        tokio::select! {
            Some(key) = changes.next() => turns.add(key),
            Some(due) = timers.queue.next() => turns.add(timers.expired(due.into_inner())),
            Some((next, key)) = running.next() => {
                turns.finish(&key);
                timers.set(key, next);
            }
            else => return std::future::pending().await,
        }
    }
}

#[derive(Default)]
struct Timers {
    queue: DelayQueue<Key>,
    by_key: HashMap<Key, (Option<delay_queue::Key>, Backoff)>,
}

impl Timers {
    fn expired(&mut self, key: Key) -> Key {
        self.by_key.entry(key.clone()).or_default().0 = None;
        key
    }

    fn set(&mut self, key: Key, next: Requeue) {
        let (timer, mut backoff) = self.by_key.remove(&key).unwrap_or_default();
        timer.map(|timer| self.queue.try_remove(&timer));
        let (delay, backoff) = match next {
            Requeue::OnChange => return,
            Requeue::After(delay) => (delay.min(LONGEST_WAIT), Backoff::default()),
            Requeue::Retry => (backoff.next_delay(), backoff),
        };
        self.by_key.insert(key.clone(), (Some(self.queue.insert(key, delay)), backoff));
    }
}

impl Requeue {
    pub fn at(time: Timestamp) -> Self {
        Self::After(time.duration_since(Timestamp::now()).try_into().unwrap_or_default())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn each_object_backs_off_by_itself_and_is_forgotten_once_it_succeeds() {
        let (mut timers, [failing, other]) =
            (Timers::default(), ["a", "b"].map(|name| Key::new("shop", name)));
        let mut assert_about = |key: &Key, next, millis: u128| {
            let before = tokio::time::Instant::now();
            timers.set(key.clone(), next);
            let deadline = timers.queue.deadline(&timers.by_key[key].0.unwrap());
            let [most, least] = [before, tokio::time::Instant::now()].map(|now| (deadline - now).as_millis());
            assert!(
                most >= millis * 4 / 5 - 1 && least <= millis + 1,
                "{key}: {most} ms, not about {millis}"
            );
        };
        for millis in [250, 500, 1000, 2000, 4000, 8000, 16000].into_iter().chain([30000; 40]) {
            assert_about(&failing, Requeue::Retry, millis);
        }
        assert_about(&other, Requeue::Retry, 250);
        assert_about(&failing, Requeue::After(Duration::MAX), LONGEST_WAIT.as_millis());
        assert_about(&failing, Requeue::Retry, 250);

        for key in [failing, other] {
            timers.set(key, Requeue::OnChange);
        }
        assert!(timers.queue.is_empty() && timers.by_key.is_empty());
    }
}
