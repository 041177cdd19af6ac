//! Keeps an intermediate from Vault. It asks for another when this one is getting old, is withdrawn, or is no longer under
//! Vault's default issuer.

use std::{
    cell::RefCell,
    convert::Infallible,
    time::{Duration, Instant},
};

use jiff::Timestamp;
use tokio::time::sleep;

use super::Keeper;
use crate::{
    ca::{self, CaSigner, HeldKey, Offer, Stored},
    cluster::api::backoff::Backoff,
    config::{VaultConfig, duration},
    issuer::{
        LiveIssuer,
        vault::{self, Vault},
    },
    pki::{BACKDATE, Cert},
    telemetry::metrics::{self, Counts},
    text::message,
};

/// A check takes two reads, and no login.
const CHECK_INTERVAL: Duration = Duration::from_secs(30);
const RETRY_INTERVAL: Duration = Duration::from_secs(5);
const TICK: Duration = Duration::from_millis(250);

/// What is known of Vault's default issuer.
#[derive(Default)]
struct DefaultIssuer {
    /// One that the newest intermediate is not under.
    unused: Option<Cert>,
    /// The last one that has been asked. Vault keeps every intermediate for good, so none is asked twice.
    asked: Option<Cert>,
    /// Why its intermediate could not be used.
    fault: Option<String>,
}

impl Keeper {
    pub(super) async fn follow_vault(
        &self,
        config: &VaultConfig,
        issuer: &LiveIssuer,
        offer: &RefCell<Offer>,
    ) -> Infallible {
        let (mut backoff, mut problems) = (Backoff::default(), Counts::vault_problems());
        let (mut default, mut check_at) = (DefaultIssuer::default(), Instant::now());
        loop {
            let seen = issuer.borrow().clone();
            let (stored, source) = (&seen.stored, &self.schedule.wanted.source);
            let is_due = |signer: &CaSigner| {
                ca::needs_intermediate(signer, source, Timestamp::now()) || stored.is_withdrawn(signer)
            };
            let (newest, last) = (ca::in_care_of(&self.schedule, stored), offer.borrow().clone());
            let is_wanted = newest.is_some_and(|it| is_due(it) || default.unused.is_some());
            problems.set([
                ("unavailable", matches!(last, Offer::Failed(_)).into()),
                ("revoked", stored.has_revoked_signer().into()),
                ("new_root", (stored.ca.next.is_some() && self.own_keys(stored).count() == 2).into()),
            ]);
            match last {
                // An intermediate exists nowhere else, so it stays on offer until it is stored.
                Offer::Signer(signer) if newest.is_some_and(|it| *it != signer) && !is_due(&signer) => {}
                Offer::Revoked(cert) if !stored.is_revoked(&cert) => {}
                _ if Instant::now() >= check_at => {
                    let checked = self.check_vault(config, stored, &mut default).await;
                    check_at = Instant::now() + if checked.is_ok() { CHECK_INTERVAL } else { RETRY_INTERVAL };
                    offer.replace(match checked {
                        Ok(Some(revoked)) => Offer::Revoked(revoked),
                        // The next request has its own outcome.
                        _ if is_wanted => continue,
                        Ok(None) => default.fault.clone().map_or(Offer::NothingNew, Offer::Failed),
                        Err(error) => self.failed("VaultFailed", &error.to_string()).await,
                    });
                }
                _ if is_wanted => {
                    offer.replace(self.try_vault(config, &mut default).await);
                    backoff.wait().await;
                }
                Offer::Failed(_) => {}
                _ => {
                    offer.replace(Offer::NothingNew);
                    backoff = Backoff::default();
                }
            }
            sleep(TICK).await;
        }
    }

    /// The signer and the next one, as far as they are from this Vault.
    fn own_keys<'a>(&self, Stored { ca, .. }: &'a Stored) -> impl Iterator<Item = &'a HeldKey> {
        [&ca.signer].into_iter().chain(ca.next.as_ref().map(|next| &next.signer)).filter_map(|signer| {
            match signer {
                CaSigner::Key(held) if held.source == self.schedule.wanted.source => Some(held),
                _ => None,
            }
        })
    }

    /// Returns an intermediate that is newly found to be revoked.
    async fn check_vault(
        &self,
        config: &VaultConfig,
        stored: &Stored,
        default: &mut DefaultIssuer,
    ) -> Result<Option<Cert>, vault::Error> {
        let Some(newest) = self.own_keys(stored).last() else { return Ok(None) };
        let vault = Vault::new(config)?;
        // Most leaves are still under the intermediate from before the last renewal.
        let former = stored.ca.former_issuers.iter().filter(|cert| cert.not_after > Timestamp::now());
        for cert in self.own_keys(stored).filter_map(|held| held.chain.first()).chain(former) {
            if !stored.is_revoked(cert) && vault.is_revoked(cert).await? {
                let note = format!(
                    "Vault has revoked the intermediate with serial {}, so it signs nothing more, and every certificate leaves it",
                    cert.serial()
                );
                metrics::vault_revocation();
                self.events.warning("VaultRevoked", &note).await;
                return Ok(Some(cert.clone()));
            }
        }
        let found = vault.default_issuer().await?;
        let is_used = newest.chain.iter().chain(&newest.roots).any(|cert| *cert == found);
        let is_new = !is_used && default.asked.as_ref() != Some(&found);
        if is_used {
            *default = DefaultIssuer::default();
        }
        if is_new {
            self.events
                .warning(
                    "VaultIssuerChanged",
                    "Vault has a new default issuer, which is asked for an intermediate",
                )
                .await;
        }
        default.unused = is_new.then_some(found);
        Ok(None)
    }

    async fn try_vault(&self, config: &VaultConfig, default: &mut DefaultIssuer) -> Offer {
        let answer = async { Vault::new(config)?.new_intermediate(&self.authority.host).await }.await;
        if matches!(answer, Ok(_) | Err(vault::Error::Unusable(_))) && default.unused.is_some() {
            default.asked = default.unused.take();
            default.fault = answer.as_ref().err().map(message);
        }
        let signer = match answer {
            Ok(held) => CaSigner::Key(held),
            Err(error) => return self.failed("VaultFailed", &error.to_string()).await,
        };
        // Vault shortens a lifetime to its own limit, and signs all the same.
        let end = signer.limit().map(|cert| cert.not_after);
        if let Some(end) = end.filter(|end| *end + BACKDATE < Timestamp::now() + config.lifetime) {
            let note = format!(
                "the intermediate expires at {end}, short of the {} in `ca.vault.lifetime`; raise the PKI engine's `max_lease_ttl`, or renew its issuer",
                duration::display(config.lifetime)
            );
            self.events.warning("VaultShortenedLifetime", &note).await;
        }
        Offer::Signer(signer)
    }
}
