//! Limits what doubtful credentials can cost, and spreads out a burst of good ones. Time is passed in.

use std::{
    collections::HashMap,
    time::{Duration, Instant},
};

/// Callers come back to each replica at 80 a second. An API server on two shared cores keeps up with about 90.
const RETRY_SPACING: Duration = Duration::from_micros(12_500);
const LONGEST_RETRY: Duration = Duration::from_secs(59);

/// Allows a steady number of things each second, and as many at once.
pub struct RateLimit {
    per_second: f64,
    available: f64,
    updated: Instant,
}

impl RateLimit {
    pub fn new(per_second: u16, now: Instant) -> Self {
        Self { per_second: per_second.into(), available: per_second.into(), updated: now }
    }

    pub fn try_take(&mut self, amount: u16, now: Instant) -> bool {
        let gained = now.saturating_duration_since(self.updated).as_secs_f64() * self.per_second;
        (self.available, self.updated) = ((self.available + gained).min(self.per_second), now);
        let is_allowed = self.available >= amount.into();
        if is_allowed {
            self.available -= f64::from(amount);
        }
        is_allowed
    }

    pub fn give_back(&mut self, amount: u16) {
        self.available += f64::from(amount);
    }
}

/// Gives each caller that is turned away a later time than the one before, so that they don't all return at once.
pub struct RetrySchedule {
    last: Instant,
}

impl RetrySchedule {
    pub fn new(now: Instant) -> Self {
        Self { last: now }
    }

    pub fn next_wait(&mut self, now: Instant) -> Duration {
        let next = self.last.saturating_duration_since(now) + RETRY_SPACING;
        // A full schedule starts over at its middle. Giving everyone its end would bring them all back at once.
        let wait = if next > LONGEST_RETRY { LONGEST_RETRY / 2 } else { next };
        self.last = now + wait;
        wait
    }
}

/// Keeps one namespace from taking every place for an enrollment, or pushing back the others' retries.
#[derive(Default)]
pub struct NamespaceShares(HashMap<String, (usize, RetrySchedule)>);

impl NamespaceShares {
    /// A refusal says how long to wait.
    pub fn take(&mut self, namespace: &str, share: usize, now: Instant) -> Result<(), Duration> {
        if self.0.len() == self.0.capacity() {
            self.0.retain(|_, (in_flight, retries)| *in_flight > 0 || retries.last > now);
        }
        let (in_flight, retries) = self.0.entry(namespace.into()).or_insert((0, RetrySchedule::new(now)));
        if *in_flight >= share {
            return Err(retries.next_wait(now));
        }
        *in_flight += 1;
        Ok(())
    }

    pub fn give_back(&mut self, namespace: &str) {
        if let Some((in_flight, _)) = self.0.get_mut(namespace) {
            *in_flight = in_flight.saturating_sub(1);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_burst_is_told_to_return_at_a_steady_rate_and_then_forgotten() {
        let start = Instant::now();
        let mut schedule = RetrySchedule::new(start);
        let waits: Vec<_> = (0..5000).map(|_| schedule.next_wait(start).as_millis()).collect();
        assert_eq!([waits[0], waits[99], waits[1999]], [12, 1250, 25_000]);
        assert_eq!(waits[4719..4722], [59_000, 29_500, 29_512]);
        assert_eq!(schedule.next_wait(start + Duration::from_secs(59)).as_millis(), 12);
    }

    #[test]
    fn a_namespace_over_its_share_waits_in_a_line_of_its_own() {
        let (mut shares, now) = (NamespaceShares::default(), Instant::now());
        let mut ask = |namespace| shares.take(namespace, 2, now).err().map(|wait| wait.as_millis());
        assert_eq!(["busy"; 4].map(&mut ask), [None, None, Some(12), Some(25)]);
        assert_eq!(["shop"; 3].map(&mut ask), [None, None, Some(12)]);
        shares.give_back("busy");
        assert_eq!(shares.take("busy", 2, now), Ok(()));

        for namespace in (0..1000).map(|index| index.to_string()) {
            shares.take(&namespace, 2, now).unwrap();
            shares.give_back(&namespace);
        }
        assert!(shares.0.len() < 10 && shares.take("busy", 2, now).is_err());
    }

    #[test]
    fn a_flood_gets_the_rate_and_what_is_given_back_costs_nothing() {
        let start = Instant::now();
        let mut limit = RateLimit::new(20, start);
        let allowed =
            (0..10_000).filter(|millis| limit.try_take(4, start + Duration::from_millis(*millis))).count();
        assert_eq!(allowed, 54, "five at once, then five a second");

        let later = start + Duration::from_hours(1);
        for _ in 0..100 {
            assert!(limit.try_take(4, later));
            limit.give_back(4);
        }
        assert_eq!((0..100).filter(|_| limit.try_take(4, later)).count(), 5);
    }
}
