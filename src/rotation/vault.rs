//! Keeps an intermediate from Vault. It asks for another when this one is getting old, is withdrawn, or is no longer under
//! Vault's issuer.

use std::{
    cell::RefCell,
    convert::Infallible,
    time::{Duration, Instant},
};

use jiff::Timestamp;
use tokio::time::sleep;
use tracing::debug;

use super::Keeper;
use crate::{
    ca::{self, CaSigner, HeldKey, Offer, Stored},
    cluster::api::backoff::Backoff,
    config::{VaultConfig, duration},
    issuer::{
        LiveIssuer,
        vault::{Vault, VaultError, VaultIssuer},
    },
    pki::{BACKDATE, Cert},
    telemetry::metrics::{self, Counts},
    text::message,
};

/// A check takes a few reads, and no login.
const CHECK_INTERVAL: Duration = Duration::from_secs(30);
const RETRY_INTERVAL: Duration = Duration::from_secs(5);
const TICK: Duration = Duration::from_millis(250);
/// The pause after an attempt that has left a useless certificate in Vault. It doubles each time.
const FIRST_PAUSE: Duration = Duration::from_mins(10);
const LONGEST_PAUSE: Duration = Duration::from_hours(2);

/// What the leader has found out about Vault.
#[derive(Default)]
struct Known {
    issuer: Option<VaultIssuer>,
    /// Whether that issuer has yet to be asked, because the newest intermediate is not under it.
    is_new: bool,
    /// The last issuer that has given an intermediate.
    asked: Option<VaultIssuer>,
    pause: Option<Pause>,
}

struct Pause {
    since: Instant,
    length: Duration,
    why: String,
    /// The issuer, and the last intermediate that was withdrawn. A change in either ends the pause.
    during: (Option<VaultIssuer>, Option<Cert>),
}

impl Known {
    fn situation(&self, stored: &Stored) -> (Option<VaultIssuer>, Option<Cert>) {
        (self.issuer.clone(), stored.withdrawn.first().map(|it| it.cert.clone()))
    }

    fn paused(&self, stored: &Stored) -> Option<&str> {
        let holds =
            |pause: &&Pause| pause.since.elapsed() < pause.length && pause.during == self.situation(stored);
        self.pause.as_ref().filter(holds).map(|pause| pause.why.as_str())
    }
}

impl Keeper {
    pub(super) async fn follow_vault(
        &self,
        config: &VaultConfig,
        issuer: &LiveIssuer,
        offer: &RefCell<Offer>,
    ) -> Infallible {
        let (mut backoff, mut problems) = (Backoff::default(), Counts::vault_problems());
        let (mut known, mut check_at, mut try_at) = (Known::default(), Instant::now(), Instant::now());
        loop {
            let seen = issuer.borrow().clone();
            let (stored, source) = (&seen.stored, &self.schedule.wanted.source);
            let is_due = |signer: &CaSigner| {
                ca::needs_intermediate(signer, source, Timestamp::now()) || stored.is_withdrawn(signer)
            };
            let (newest, last) = (ca::in_care_of(&self.schedule, stored), offer.borrow().clone());
            let is_wanted = newest.is_some_and(|it| is_due(it) || known.is_new);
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
                    let checked = self.check_vault(config, stored, &mut known).await;
                    debug!(is_ok = checked.is_ok(), "checked Vault");
                    check_at = Instant::now() + if checked.is_ok() { CHECK_INTERVAL } else { RETRY_INTERVAL };
                    offer.replace(match checked {
                        Ok(Some(revoked)) => Offer::Revoked(revoked),
                        // The next request has its own outcome.
                        _ if is_wanted => continue,
                        Ok(None) => Offer::NothingNew,
                        Err(error) => self.failed("VaultFailed", &error.to_string()).await,
                    });
                }
                _ if is_wanted && let Some(why) = known.paused(stored) => {
                    offer.replace(Offer::Failed(why.into()));
                }
                _ if is_wanted && Instant::now() < try_at => {}
                _ if is_wanted => {
                    offer.replace(self.try_vault(config, stored, &mut known).await);
                    try_at = Instant::now() + backoff.next_delay();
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
        let signers = [&ca.signer].into_iter().chain(ca.next.as_ref().map(|next| &next.signer));
        signers.filter_map(CaSigner::held).filter(|held| held.source == self.schedule.wanted.source)
    }

    /// Returns an intermediate that is newly found to be revoked.
    async fn check_vault(
        &self,
        config: &VaultConfig,
        stored: &Stored,
        known: &mut Known,
    ) -> Result<Option<Cert>, VaultError> {
        let vault = Vault::new(config, &self.client, &self.store.namespace).await?;
        let Some(newest) = self.own_keys(stored).last() else {
            known.issuer = Some(vault.issuer().await?);
            return Ok(None);
        };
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
        let found = vault.issuer().await?;
        let parent = newest.chain.get(1).or(newest.roots.first());
        let is_used =
            parent.is_some_and(|it| it.is_twin_of(&found.cert) && it.not_after >= found.cert.not_after);
        let is_new = !is_used && known.asked.as_ref() != Some(&found);
        if is_new && !known.is_new {
            let which = config
                .issuer()
                .map_or("default issuer".into(), |name| format!("certificate for issuer `{name}`"));
            let note = format!("Vault has a new {which}, which is asked for an intermediate");
            self.events.warning("VaultIssuerChanged", &note).await;
        }
        (known.issuer, known.is_new) = (Some(found), is_new);
        Ok(None)
    }

    async fn try_vault(&self, config: &VaultConfig, stored: &Stored, known: &mut Known) -> Offer {
        let attempt = async {
            let vault = Vault::new(config, &self.client, &self.store.namespace).await?;
            known.issuer = vault.issuer().await.ok().or(known.issuer.take());
            let material = vault.new_intermediate(known.issuer.as_ref()).await?;
            Ok::<_, VaultError>(material.assemble(
                &stored.ca.in_use(),
                &self.authority.host,
                Timestamp::now(),
            )?)
        };
        let signer = match attempt.await {
            Ok(held) => CaSigner::Key(held),
            Err(error) if error.is_costly() => {
                let length =
                    known.pause.as_ref().map_or(FIRST_PAUSE, |last| (last.length * 2).min(LONGEST_PAUSE));
                let why = format!(
                    "{}. Vault keeps every intermediate for good, so it is asked again only after {}, or when its issuer changes or the operator restarts",
                    message(&error),
                    duration::display(length)
                );
                let offer = self.failed("VaultFailed", &why).await;
                known.pause =
                    Some(Pause { since: Instant::now(), length, why, during: known.situation(stored) });
                return offer;
            }
            Err(error) => return self.failed("VaultFailed", &error.to_string()).await,
        };
        (known.asked, known.is_new, known.pause) = (known.issuer.clone(), false, None);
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
