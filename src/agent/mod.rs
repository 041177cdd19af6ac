//! The agent, which runs in each pod and talks to no API server.
//!
//! ```text
//! files, bundle, annotations ─ plan::next_step ─┬─ enroll ────────┬─▶ files, swapped at once ─▶ reload, verify, confirm
//!            ▲                                  ├─ refresh roots ─┘                │
//!            └───────────────────────────────── └─ wait ◀──────────────────────────┘
//! ```
//!
//! Each round starts from what is on disk, so it also checks the outcome of the round before.

mod confirm;
mod credentials;
mod enroll;
mod error;
mod files;
mod plan;
mod projected;
mod reload;
mod settings;
mod trust;
mod verify;
pub mod wait;

use std::{io::Write, time::Duration};

use backon::{BackoffBuilder, ExponentialBackoff, ExponentialBuilder};
pub use credentials::Expected;
use futures::future::OptionFuture;
use jiff::Timestamp;
pub use settings::Settings;
use tokio::{signal::unix::Signal, time::sleep};
use tracing::{info, warn};

use self::{
    confirm::Confirmer,
    credentials::{Credentials, CredentialsDefect},
    enroll::Caller,
    error::AgentError,
    plan::{AgentMemory, AgentStep, EnrollReason, Observed},
    verify::Verifier,
};
use crate::{
    https::step::{AgentReport, FailureKind},
    memory,
    pki::Cert,
};

/// How often the renewer looks at the wall clock, its files, the trust bundle and the annotations.
const POLL_INTERVAL: Duration = Duration::from_secs(5);
const RELOAD_RETRY: Duration = Duration::from_secs(15);
/// The kubelet takes up to this long to show the pod's record in the annotations file.
const RECORD_LAG: Duration = Duration::from_mins(2);
/// A few failures in a row are not worth a report while the operator restarts.
const QUIET_FAILURES: u32 = 5;

struct Agent<'a> {
    settings: &'a Settings,
    memory: AgentMemory,
    current: Option<Credentials>,
    /// When to exit if there is still no new certificate. That is the one way to show the cause in
    /// `kubectl describe pod` while the operator can't be reached.
    give_up_at: Option<Timestamp>,
    has_enrolled: bool,
    /// The number of failed attempts since the last certificate.
    failures: u32,
    /// Whether one of them may have been given a certificate that never reached the files.
    has_lost_answer: bool,
    pauses: ExponentialBackoff,
    /// The pause before the next renewal, while new certificates are already due when they arrive.
    clock_skew_pause: Duration,
    /// When to check that the pod's record names the current certificate, and the delay that leads up to that check.
    record_check: (Timestamp, Duration),
    /// When to tell the app that its files have changed.
    reload_at: Option<Timestamp>,
    reported: Option<(FailureKind, String)>,
    verifier: Verifier,
    confirmer: Confirmer,
}

/// Gets the first certificate, unless the volume already has a valid one.
pub async fn bootstrap(settings: &Settings) -> Result<(), AgentError> {
    if settings.trust_only {
        return trust::first_roots(settings).await;
    }
    let mut agent = Agent::new(settings);
    agent.give_up_at = Some(Timestamp::now() + settings.patience);
    // If this node's clock is far ahead, even a new certificate looks due, so the first one is accepted.
    while agent.act().await?.is_none() && !agent.has_enrolled {}
    Ok(())
}

/// Keeps the certificate valid and current for as long as the pod lives. SIGHUP forces a renewal.
pub async fn renew(settings: &Settings, mut hangups: Signal) -> Result<(), AgentError> {
    if settings.trust_only {
        return trust::follow(settings).await;
    }
    let (mut agent, mut announced) = (Agent::new(settings), None);
    loop {
        let Some(renew_at) = agent.act().await? else { continue };
        agent.reload().await;
        agent.check_app().await;
        agent.check_record().await;
        if announced.replace(renew_at) != Some(renew_at) {
            info!("will renew at {renew_at:.0}");
        }
        memory::release();
        let left = Duration::try_from(renew_at.duration_since(Timestamp::now())).unwrap_or_default();
        tokio::select! {
            _ = hangups.recv() => agent.memory.got_sighup = true,
            () = sleep(left.min(POLL_INTERVAL)) => {}
        }
    }
}

impl<'a> Agent<'a> {
    fn new(settings: &'a Settings) -> Self {
        let (now, current) = (Timestamp::now(), files::load(&settings.dir, &settings.layout).ok());
        // If the certificate has already expired, the agent never gives up: a crash loop would only delay the recovery.
        let give_up_at = match &current {
            Some(current) => Some(current.leaf.not_after).filter(|expiry| *expiry > now),
            None => Some(now + settings.patience),
        };
        let mut memory = AgentMemory::default();
        memory.jitter = fastrand::f64();
        Self {
            settings,
            memory,
            current,
            give_up_at,
            has_enrolled: false,
            failures: 0,
            has_lost_answer: false,
            pauses: pauses(),
            clock_skew_pause: Duration::ZERO,
            record_check: (now + RECORD_LAG, RECORD_LAG),
            reload_at: None,
            reported: None,
            verifier: Verifier::default(),
            confirmer: Confirmer::default(),
        }
    }

    /// Takes one step. If the files are right as they are, returns when they are due for renewal.
    async fn act(&mut self) -> Result<Option<Timestamp>, AgentError> {
        let seen = self.observe();
        match plan::next_step(&seen, &self.memory) {
            AgentStep::Wait { renew_at } => return Ok(Some(renew_at)),
            AgentStep::RefreshRoots => {
                let roots = self.refresh_roots(&seen).await;
                self.memory.asked_for_roots(
                    &seen,
                    roots.inspect_err(|error| warn!("can't refresh the roots: {error}")).ok(),
                    Timestamp::now(),
                );
            }
            AgentStep::Enroll(reason) => {
                if let Err(error) = self.enroll(&seen, &reason).await {
                    self.recover_from(error, &reason).await?;
                }
            }
        }
        Ok(None)
    }

    fn observe(&mut self) -> Observed {
        let (settings, expected) = (self.settings, self.settings.expected());
        let mut files = files::load_complete(&settings.dir, &settings.layout);
        if let Ok(files) = &mut files {
            // autocert's bootstrapper doesn't record the request, so we assume the first request that we saw.
            let known = self.current.as_ref().and_then(|current| current.request.clone());
            files.request = files.request.take().or(known).or_else(|| expected.request.clone());
            self.current = Some(files.clone());
        }
        let rival = self.current.as_ref().and_then(|current| settings.recorded_after(&current.leaf));
        Observed { files, expected, bundle: settings.bundle(), rival, now: Timestamp::now() }
    }

    async fn enroll(&mut self, seen: &Observed, reason: &EnrollReason) -> Result<(), AgentError> {
        // The operator asks for a renewal through an annotation, and then no longer accepts the old certificate.
        let prefers_token =
            self.has_lost_answer || *reason == EnrollReason::Defect(CredentialsDefect::OtherRequest);
        let (fresh, is_unrecorded) = self.caller().enroll(&seen.expected, prefers_token).await?;
        self.publish(fresh.clone())?;
        info!(serial = fresh.leaf.serial(), not_after = %fresh.leaf.not_after, because = %reason, "got a certificate");
        set_termination_message("");
        (self.memory.got_sighup, self.memory.jitter) = (false, fastrand::f64());
        self.memory.answered_rival.clone_from(&seen.rival);
        (self.failures, self.has_lost_answer, self.pauses, self.reported) = (0, false, pauses(), None);
        self.record_check = (Timestamp::now() + RECORD_LAG, RECORD_LAG);
        (self.give_up_at, self.has_enrolled) = (Some(fresh.leaf.not_after), true);
        if is_unrecorded {
            self.report_certificate().await;
        }
        // If this node's clock is far ahead, every certificate is due on arrival, and the app must still get it.
        if matches!(plan::next_step(&self.observe(), &self.memory), AgentStep::Enroll(_)) {
            self.reload().await;
            self.clock_skew_pause =
                (2 * self.clock_skew_pause).clamp(Duration::from_secs(1), Duration::from_mins(5));
            warn!("the new certificate is already due for renewal; is this node's clock right?");
            sleep(self.clock_skew_pause).await;
        } else {
            self.clock_skew_pause = Duration::ZERO;
        }
        Ok(())
    }

    /// Waits for the next attempt, or returns the error if the agent should give up.
    async fn recover_from(&mut self, error: AgentError, reason: &EnrollReason) -> Result<(), AgentError> {
        // The kubelet may kill the container before we exit, when the `postStart` hook times out.
        set_termination_message(&format!("can't get a certificate: {error}"));
        self.failures += 1;
        self.has_lost_answer |= error.may_have_issued();
        if error.is_local() {
            // The record names the certificate that was just lost, which hides both the failure and the expiry.
            self.report_certificate().await;
            self.reported = None;
        }
        if error.is_local() || (self.failures > QUIET_FAILURES && !error.is_permanent()) {
            self.report(FailureKind::Renewal, error.to_string()).await;
        }
        if (error.is_permanent() && self.current.is_none())
            || self.give_up_at.is_some_and(|at| Timestamp::now() >= at)
        {
            return Err(error);
        }
        let pause = match error.retry_after() {
            // `Retry-After` counts in whole seconds, so many agents get the same delay. Jitter spreads them out.
            Some(asked) => {
                let expires = self.current.as_ref().map(|it| it.leaf.not_after);
                plan::busy_pause(asked, reason, expires, Timestamp::now())
                    + Duration::from_millis(fastrand::u64(..1000))
            }
            None => self.pauses.next().unwrap_or(POLL_INTERVAL),
        };
        warn!(retry_in_seconds = pause.as_secs(), "can't get a certificate yet: {error}");
        // The roots may have changed meanwhile.
        self.reload().await;
        sleep(pause).await;
        Ok(())
    }

    async fn refresh_roots(&mut self, seen: &Observed) -> Result<Vec<Cert>, AgentError> {
        let (files, roots) = (seen.files.clone()?, self.caller().roots().await?);
        if roots != files.roots {
            self.publish(Credentials { roots: roots.clone(), ..files })?;
            info!("the roots have changed");
        }
        Ok(roots)
    }

    fn publish(&mut self, credentials: Credentials) -> Result<(), AgentError> {
        self.settings.write(&files::render(&credentials, &self.settings.layout)?)?;
        // An app that has yet to start will read the first files by itself.
        if self.current.replace(credentials).is_some() {
            self.reload_at = Some(Timestamp::MIN);
        }
        Ok(())
    }

    /// Tells the app to reload. A failure is retried, or the app would keep a certificate that will expire.
    async fn reload(&mut self) {
        let is_due = self.reload_at.take_if(|at| *at <= Timestamp::now()).is_some();
        let Some(current) = self.current.as_ref().filter(|_| is_due) else { return };
        if let Err(error) = reload::notify(self.settings, Some(current)).await {
            let message = format!("can't tell the app to reload: {error}");
            warn!("{message}");
            // What the app is found to serve says more.
            if self
                .reported
                .as_ref()
                .is_none_or(|(kind, _)| matches!(kind, FailureKind::Renewal | FailureKind::Reload))
            {
                self.report(FailureKind::Reload, message).await;
            }
            self.reload_at = Some(Timestamp::now() + RELOAD_RETRY);
        } else if self.reported.take_if(|(trouble, _)| *trouble == FailureKind::Reload).is_some() {
            self.caller().report(&AgentReport::Reloaded).await.ok();
        }
    }

    async fn check_app(&mut self) {
        let (settings, Some(current)) = (self.settings, &self.current) else { return };
        let checked = OptionFuture::from(
            settings.verify_port.map(|port| self.verifier.check(port, &settings.pod_ips, current)),
        )
        .await;
        let loaded = if self.reload_at.is_none() { &current.roots[..] } else { &[] };
        let caller = Caller { settings, current: Some(current) };
        self.confirmer.update(&caller, loaded, self.verifier.served.clone()).await;
        if let Some(Err(problem)) = checked {
            let message = problem.to_string();
            if self.reported.as_ref().is_none_or(|(_, last)| *last != message) {
                warn!("{message}");
            }
            self.report(problem.kind(), message).await;
        }
    }

    /// Reports the certificate if the pod's record lacks it. The operator writes the record once; step-ca never does.
    async fn check_record(&mut self) {
        let ((at, wait), now) = (self.record_check, Timestamp::now());
        if now < at {
            return;
        }
        let wait = (2 * wait).min(Duration::from_hours(1));
        self.record_check = (now + wait, wait);
        if self.current.as_ref().is_some_and(|current| self.settings.record_lacks(&current.leaf)) {
            self.report_certificate().await;
        }
    }

    async fn report_certificate(&self) {
        if let Some(current) = &self.current {
            self.caller().report(&AgentReport::Certificate(Cert::bundle(&current.chain))).await.ok();
        }
    }

    async fn report(&mut self, trouble: FailureKind, message: String) {
        let failure = Some((trouble, message.clone()));
        if self.reported != failure
            && self
                .caller()
                .report(&AgentReport::Failure { trouble, message })
                .await
                .err()
                .is_none_or(|it| it.is_not_understood())
        {
            self.reported = failure;
        }
    }

    fn caller(&self) -> Caller<'_> {
        Caller { settings: self.settings, current: self.current.as_ref() }
    }
}

impl Settings {
    fn write(&self, files: &[(&str, Vec<u8>)]) -> Result<(), AgentError> {
        files::swap_in(&self.dir, files, self.mode)
            .map_err(|source| AgentError::Write { dir: self.dir.clone(), source })
    }
}

fn pauses() -> ExponentialBackoff {
    let backoff = ExponentialBuilder::new()
        .with_min_delay(Duration::from_millis(200))
        .with_max_delay(Duration::from_secs(8));
    backoff.with_jitter().without_max_times().build()
}

/// Outside a pod the termination log doesn't exist, and this doesn't create it.
fn set_termination_message(message: &str) {
    if let Ok(mut file) = std::fs::File::options().write(true).truncate(true).open("/dev/termination-log") {
        drop(file.write_all(message.as_bytes()));
    }
}
