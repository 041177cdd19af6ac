//! Requests that go on in the background, none of which may fail.

use std::{
    fmt::Debug,
    sync::atomic::{AtomicBool, Ordering},
    time::Duration,
};

const AT_LEAST: usize = 11;

/// Repeats `request` for as long as `work` runs, and a little longer if that ends within a few requests.
pub fn without_failure<T, E: Debug + Send>(
    mut request: impl FnMut() -> Result<(), E> + Send,
    work: impl FnOnce() -> T,
) -> T {
    struct Stop<'a>(&'a AtomicBool);
    impl Drop for Stop<'_> {
        fn drop(&mut self) {
            self.0.store(true, Ordering::Relaxed);
        }
    }

    let stopped = AtomicBool::new(false);
    std::thread::scope(|scope| {
        let traffic = scope.spawn(|| {
            let mut results = Vec::new();
            while !stopped.load(Ordering::Relaxed) || results.len() < AT_LEAST {
                results.push(request().map_err(|error| (jiff::Timestamp::now(), error)));
                // The pace of the traffic, which leaves the cluster its share of the machine.
                std::thread::sleep(Duration::from_millis(50));
            }
            results
        });
        let done = {
            let _also_on_panic = Stop(&stopped);
            work()
        };
        let results = traffic.join().unwrap();
        let failures: Vec<_> = results.iter().filter_map(|result| result.as_ref().err()).collect();
        assert!(
            failures.is_empty(),
            "{} of {} requests failed: {failures:#?}",
            failures.len(),
            results.len()
        );
        done
    })
}
