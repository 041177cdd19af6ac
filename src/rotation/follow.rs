//! Turns each version of the CA's Secret into an issuer, and stays connected to step-ca while that signs.

use std::{convert::Infallible, pin::pin, sync::Arc, time::Duration};

use futures::{StreamExt, stream};
use tokio::sync::watch::Sender;

use super::{Keeper, additional_roots::AdditionalRoots};
use crate::{
    ca::{CaSigner, Stored},
    cluster::{Retry, Retryable, api::watch},
    issuer::{Issuer, step_ca::StepCa},
    pki::PkiError,
    telemetry::metrics,
};

/// How often step-ca's provisioner is checked.
const CHECK_INTERVAL: Duration = Duration::from_secs(30);
const RETRY_INTERVAL: Duration = Duration::from_secs(3);

#[derive(Default)]
struct StepCaConnection {
    step_ca: Option<StepCa>,
    failure: Option<String>,
}

impl Keeper {
    /// The issuer to start with. It has its roots at once, but with step-ca it can sign only after [`Self::follow`] has
    /// found the provisioner's key.
    pub fn first_issuer(
        stored: Stored,
        additional: &AdditionalRoots,
    ) -> Result<Sender<Arc<Issuer>>, PkiError> {
        let step_ca = if let CaSigner::StepCa(access) = &stored.ca.signer {
            StepCa::new(access, None).ok()
        } else {
            None
        };
        Ok(Sender::new(Issuer::new(stored, step_ca, additional.all())?.into()))
    }

    /// Whatever happens to the Secret, the replica keeps the last CA that was valid.
    pub async fn follow(&self, live: Sender<Arc<Issuer>>, mut additional: AdditionalRoots) -> Infallible {
        let edits = watch::changes(self.store.api.clone(), &self.store.name);
        let mut changes = pin!(stream::select(edits, additional.changes()).ready_chunks(16));
        let (mut connection, mut pause, mut is_stale) = (StepCaConnection::default(), Duration::ZERO, false);
        loop {
            self.report_expiry(&live.borrow());
            is_stale |= tokio::time::timeout(pause, changes.next()).await.is_ok();
            let (last, mut stored) = (live.borrow().clone(), None);
            if is_stale {
                stored = self.read(&last.stored).await;
                is_stale = additional.refresh().await.is_err() || stored.is_none();
            }
            let stored = stored.unwrap_or_else(|| last.stored.clone());
            let is_reconnected = self.connect(&stored.ca.signer, &mut connection).await;
            match Issuer::new(stored, connection.step_ca.clone(), additional.all()) {
                Ok(issuer) => {
                    // Each wake-up makes the reconcilers go over all their objects, and a new note is no reason for that.
                    let is_new = issuer.stored.ca != last.stored.ca
                        || issuer.stored.withdrawn != last.stored.withdrawn
                        || issuer.roots.published() != last.roots.published();
                    live.send_if_modified(|current| {
                        *current = issuer.into();
                        is_new || is_reconnected
                    });
                }
                Err(error) => {
                    self.events
                        .warning("CAUnusable", &format!("{error}. The last valid CA stays in use"))
                        .await;
                }
            }
            pause = if is_stale || connection.failure.is_some() { RETRY_INTERVAL } else { CHECK_INTERVAL };
        }
    }

    fn report_expiry(&self, issuer: &Issuer) {
        let root = issuer.roots.own().first().map(|root| root.not_after);
        if self.schedule.is_serving {
            metrics::expiry("serving_root", root);
        } else {
            metrics::expiry("workload_root", root);
            metrics::expiry("workload_issuer", issuer.not_after());
        }
    }

    /// Writes `last` back in place of a deleted Secret, or of a damaged serving CA. `None` means to try again soon.
    async fn read(&self, last: &Stored) -> Option<Stored> {
        let Self { store, events, .. } = self;
        let secret = store.get().await.ok()?;
        let what = match secret.as_ref().map(|secret| store.decode(secret)) {
            Some(Ok(stored)) => return Some(stored),
            Some(Err(error)) if error.is_damage() && self.schedule.is_serving => "damaged",
            Some(Err(error)) => {
                events.warning("CAUnusable", &format!("{error}. The last valid CA stays in use")).await;
                return Some(last.clone());
            }
            None => "deleted",
        };
        match store.write(secret, last).await {
            Ok(()) => {
                events
                    .warning("CARestored", &format!("{store} was {what}, and is restored from memory"))
                    .await;
            }
            Err(error) if error.retry() == Retry::AtOnce => {}
            Err(error) => {
                events
                    .warning("CAMissing", &format!("{store} was {what}, and can't be restored: {error}"))
                    .await;
            }
        }
        None
    }

    /// Returns whether there is a new key, or a new failure that the issuer has to tell its callers.
    async fn connect(&self, signer: &CaSigner, connection: &mut StepCaConnection) -> bool {
        let before = std::mem::take(connection);
        let CaSigner::StepCa(access) = signer else { return false };
        connection.step_ca = before.step_ca;
        match StepCa::reconnect(&mut connection.step_ca, access).await {
            Ok(is_new_key) => {
                if is_new_key || before.failure.is_some() {
                    self.events
                        .normal("StepCAConnected", &format!("found the provisioner's key of {signer}"))
                        .await;
                }
                is_new_key
            }
            Err(error) => {
                self.events.warning("StepCAUnavailable", connection.failure.insert(error.to_string())).await;
                connection.failure != before.failure
            }
        }
    }
}
