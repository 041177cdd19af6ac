//! Asks Vault for a new intermediate at two thirds of the last one's life.

use std::{convert::Infallible, time::Duration};

use jiff::Timestamp;

use super::Proposer;
use crate::{
    ca::{CaSigner, HeldKey, KeySource},
    cluster::api::backoff::Backoff,
    config::{VaultConfig, duration},
    issuer::vault,
    pki::BACKDATE,
    rotation::leader::Audience,
};

impl<A: Audience> Proposer<'_, A> {
    pub(super) async fn renew_from_vault(&self, config: &VaultConfig) -> Infallible {
        let (source, mut backoff, mut states) =
            (KeySource::Vault(config.place()), Backoff::default(), self.rotator.ca.clone());
        loop {
            let due = match states.borrow().newest() {
                CaSigner::Key(held) if held.source == source => renewal_due(held),
                _ => None,
            };
            if due.is_some_and(|due| due > Timestamp::now()) {
                tokio::time::sleep(Duration::from_secs(1)).await;
                continue;
            }
            match vault::new_intermediate(config, &self.authority).await {
                Ok(held) => {
                    self.warn_if_short(&held, config).await;
                    let signer = CaSigner::Key(held);
                    self.propose(Some(&signer)).await;
                    // Until the watch delivers the new intermediate, the old one would still look due for renewal.
                    tokio::time::timeout(
                        Duration::from_mins(1),
                        states.wait_for(|ca| *ca.newest() == signer),
                    )
                    .await
                    .ok();
                    backoff = Backoff::default();
                }
                Err(error) => self.report("VaultFailed", &error.to_string()).await,
            }
            backoff.wait().await;
        }
    }

    /// Vault shortens a lifetime to its own limit, and signs all the same.
    async fn warn_if_short(&self, held: &HeldKey, config: &VaultConfig) {
        let end = end(held);
        if let Some(end) = end.filter(|end| *end + BACKDATE < Timestamp::now() + config.lifetime) {
            let note = format!(
                "the intermediate expires at {end}, short of the {} in `ca.vault.lifetime`; raise the PKI engine's `max_lease_ttl`, or renew its issuer",
                duration::display(config.lifetime)
            );
            self.rotator.events.warning("VaultShortenedLifetime", &note).await;
        }
    }
}

/// The earliest expiry in the chain, since Vault may sign an intermediate that outlives its issuer.
fn end(held: &HeldKey) -> Option<Timestamp> {
    held.chain.iter().chain(&held.roots).map(|cert| cert.not_after).min()
}

fn renewal_due(held: &HeldKey) -> Option<Timestamp> {
    let (start, end) = (held.chain.first()?.not_before, end(held)?);
    Some(end - end.duration_since(start) / 3)
}
