//! How long to wait before trying again.

use std::time::Duration;

use backon::{BackoffBuilder, ExponentialBackoff, ExponentialBuilder};

const LONGEST: Duration = Duration::from_secs(30);
const DELAYS: ExponentialBuilder = ExponentialBuilder::new()
    .with_min_delay(Duration::from_millis(250))
    .with_max_delay(LONGEST)
    .without_max_times();

/// The delay doubles with each failure in a row.
#[derive(Default)]
pub struct Backoff(Option<Box<ExponentialBackoff>>);

impl Backoff {
    pub fn next_delay(&mut self) -> Duration {
        let delay = self.0.get_or_insert_with(|| DELAYS.build().into()).next().unwrap_or(LONGEST);
        // Jitter spreads out the retries of objects that failed together. backon's own could double the delay.
        delay.mul_f64(0.8 + fastrand::f64() / 5.0)
    }

    pub async fn wait(&mut self) {
        tokio::time::sleep(self.next_delay()).await;
    }
}
