//! A semaphore that tells its holders when someone is waiting, so that idle ones can release their share.

use tokio::sync::{Semaphore, SemaphorePermit, watch};

pub struct Budget {
    available: Semaphore,
    waiting: watch::Sender<usize>,
}

struct Waiter<'a>(&'a watch::Sender<usize>);

impl Budget {
    pub fn new(size: usize) -> Self {
        Self { available: Semaphore::new(size), waiting: watch::Sender::new(0) }
    }

    pub fn try_take(&self, amount: usize) -> Option<SemaphorePermit<'_>> {
        self.available.try_acquire_many(amount.try_into().ok()?).ok()
    }

    /// Waits until `amount` is available. Waiters are served in the order of their arrival.
    pub async fn take(&self, amount: usize) -> Option<SemaphorePermit<'_>> {
        if let Some(permit) = self.try_take(amount) {
            return Some(permit);
        }
        let _waiter = Waiter::new(&self.waiting);
        self.available.acquire_many(amount.try_into().ok()?).await.ok()
    }

    pub fn is_contended(&self) -> bool {
        *self.waiting.borrow() > 0
    }

    /// Returns once someone is waiting.
    pub async fn contended(&self) {
        self.waiting.subscribe().wait_for(|waiting| *waiting > 0).await.ok();
    }
}

impl<'a> Waiter<'a> {
    fn new(waiting: &'a watch::Sender<usize>) -> Self {
        // Notify only for the first waiter, so that a flood does not wake every holder again and again.
        waiting.send_if_modified(|count| {
            *count += 1;
            *count == 1
        });
        Self(waiting)
    }
}

impl Drop for Waiter<'_> {
    fn drop(&mut self) {
        self.0.send_if_modified(|count| {
            *count -= 1;
            false
        });
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;

    use super::*;

    #[test]
    fn holders_hear_of_a_waiter_until_it_is_served_or_gives_up() {
        let budget = Budget::new(3);
        let held = budget.try_take(2).unwrap();
        assert!(budget.contended().now_or_never().is_none());
        let [mut first, mut second] = [2, 1].map(|amount| Box::pin(budget.take(amount)));
        assert!((&mut first).now_or_never().is_none());
        assert!((&mut second).now_or_never().is_none(), "a small request has jumped the line");
        drop(second);
        assert!(budget.contended().now_or_never().is_some());
        drop(held);
        assert!(first.now_or_never().flatten().is_some() && !budget.is_contended());
    }
}
