//! Tells the operator what the app has. That is the evidence on which a stage of a rotation ends.

use std::time::{Duration, Instant};

use super::enroll::Caller;
use crate::{https::step::AgentReport, pki::Cert, workload::state::Trusted};

const RETRY: Duration = Duration::from_secs(15);
const RETRY_OLD_OPERATOR: Duration = Duration::from_mins(10);

#[derive(Default)]
pub struct Confirmer {
    /// The bundle's checksum and the served serial number, as the operator last accepted them.
    sent: (Option<String>, Option<String>),
    again_at: Option<Instant>,
}

impl Confirmer {
    /// Reports what is new. `loaded` are the roots that the app was last told to reload. They are confirmed only while
    /// the bundle asks for that.
    pub async fn update(&mut self, caller: &Caller<'_>, loaded: &[Cert], served: Option<String>) {
        let asking = caller.settings.asks_to_confirm().then(|| caller.settings.bundle());
        let bundle =
            asking.filter(|bundle| !bundle.is_empty() && bundle.iter().all(|root| loaded.contains(root)));
        let bundle = bundle.map(|roots| Trusted::new(&roots).checksum()).or_else(|| self.sent.0.clone());
        let latest = (bundle.clone(), served.clone());
        if latest == self.sent || Some(Instant::now()) < self.again_at {
            return;
        }
        match caller.report(&AgentReport::Confirmed { bundle, served }).await {
            Ok(()) => self.sent = latest,
            Err(error) => {
                let usual = if error.is_not_understood() { RETRY_OLD_OPERATOR } else { RETRY };
                self.again_at = Some(Instant::now() + error.retry_after().unwrap_or(usual));
            }
        }
    }
}
