//! Gets a CA from its Secret at start, or creates it.

use std::time::Duration;

use jiff::Timestamp;
use tracing::info;

use super::Keeper;
use crate::{
    ca::{
        Ca, CaSigner, HeldKey, SignerSource, Stored,
        recovery::{self, Configured, RecoveryVerdict},
        rotation::RotationStep,
    },
    cluster::bundle::{self, Bundle},
    config::IssuerConfig,
    https::{client::Client, step::StepClient},
    issuer::{
        step_ca::{self, StepCa},
        store::{CaStore, StoreError},
    },
    pki::Cert,
};

/// After a reinstall, no replica is there to answer.
const ANSWER_DEADLINE: Duration = Duration::from_secs(3);

impl Keeper {
    /// On a conflict another replica was first, and the next attempt reads what it wrote.
    pub async fn open(&self) -> Result<Stored, StoreError> {
        let Self { store, schedule, events, .. } = self;
        let secret = store.get().await?;
        let found = match secret.as_ref().map(|secret| store.decode(secret)).transpose() {
            Err(error) if error.is_damage() && schedule.is_serving => None,
            found => found?,
        };
        let configured = match self.read_signer(found.as_ref().map(|it| &it.ca)).await {
            // The leader reports it.
            Err(error)
                if !matches!(error, StoreError::Api(_))
                    && found.as_ref().is_some_and(recovery::can_start_without_source) =>
            {
                None
            }
            read => read?,
        };
        let before = match found.clone() {
            Some(stored) => stored,
            None => self.create().await?,
        };
        let is_current = self.is_current().await?;
        let configured = match configured.filter(|_| is_current) {
            Some(signer) => Some(self.examine(&before, signer).await?),
            None => None,
        };
        let verdict = configured.as_ref().map_or(RecoveryVerdict::Keep, |it| it.verdict);
        let after = recovery::start(schedule, before.clone(), configured, is_current, Timestamp::now());
        if found.as_ref() != Some(&after) {
            store.write(secret.clone(), &after).await?;
        }
        match (secret, found, verdict) {
            (None, ..) => info!("created a CA in {store}"),
            (_, None, _) => {
                events.warning("CARestored", &format!("{store} was damaged, and holds a new CA")).await;
            }
            (.., RecoveryVerdict::SetAside(why)) => self.report_set_aside(&before, &after, why).await,
            (.., RecoveryVerdict::InDoubt) => {
                events.warning("CAInDoubt", &store.explain_doubt(&after.ca)).await;
            }
            _ if before.ca.next.is_some() && after.ca.next.is_none() => {
                self.announce(RotationStep::Cancel, &before, &after).await;
            }
            _ => {}
        }
        Ok(after)
    }

    /// Reads the signer from a Secret or from files. `None` for a source whose signer is not read that way.
    async fn read_signer(&self, ca: Option<&Ca>) -> Result<Option<CaSigner>, StoreError> {
        Ok(match &self.config {
            IssuerConfig::BuiltIn | IssuerConfig::Vault(_) | IssuerConfig::Imported => None,
            IssuerConfig::Supplied { secret_name } => {
                Some(CaSigner::Key(self.read_supplied(&self.supplied(secret_name), ca).await?))
            }
            IssuerConfig::StepCa(config) => {
                Some(CaSigner::StepCa(step_ca::read_access(config).map_err(Box::new)?))
            }
        })
    }

    async fn read_supplied(&self, store: &CaStore, ca: Option<&Ca>) -> Result<HeldKey, StoreError> {
        let (material, mut in_use) = (store.load_supplied(ca).await?, ca.map(Ca::in_use).unwrap_or_default());
        let held = self.assemble(store, &material, &in_use);
        let is_stored =
            ca.is_some_and(|ca| ca.newest().source().is_some_and(|it| it != SignerSource::BuiltIn));
        if is_stored || held.as_ref().is_ok_and(|held| held.warnings.is_empty()) {
            return held;
        }
        // Release 0.1.0 did not store the admin's CA, so only its replicas can show that this one is in use.
        in_use.roots.extend(self.published().await?);
        if let Some(served) = self.served(&material.listed).await {
            in_use.roots.extend(served);
            in_use.intermediates.extend(material.certs.clone());
        }
        self.assemble(store, &material, &in_use)
    }

    async fn create(&self) -> Result<Stored, StoreError> {
        let Self { client, store, schedule, .. } = self;
        // A new root would break every pod, when there may be a backup of the old one.
        if schedule.is_built_in()
            && !schedule.is_serving
            && let Some(namespace) = bundle::any_holder(client, &store.namespace).await?
        {
            return Err(StoreError::Lost { secret: store.to_string(), namespace });
        }
        Ok(recovery::create(schedule, self.published().await?, Timestamp::now())?)
    }

    async fn examine(&self, stored: &Stored, signer: CaSigner) -> Result<Configured, StoreError> {
        let published = self.published().await?;
        let mut verdict = recovery::judge(stored, &signer, &published, None);
        if verdict == RecoveryVerdict::InDoubt {
            let served = self.served(&[&stored.ca.roots(), signer.roots()].concat()).await;
            verdict = recovery::judge(stored, &signer, &published, served.as_deref());
        }
        let works = match &signer {
            CaSigner::StepCa(access) => {
                recovery::has_same_roots(stored, &signer)
                    && StepCa::reconnect(&mut None, access).await.is_ok()
            }
            _ => true,
        };
        Ok(Configured { signer, verdict, works })
    }

    /// The issuer's roots, as this installation last published them.
    async fn published(&self) -> Result<Vec<Cert>, StoreError> {
        Ok(Bundle::read(&self.client, &self.store.namespace).await?.unwrap_or_default().own_roots())
    }

    /// The roots of the replicas that are running, if they prove to be under one of the admin's `roots`.
    async fn served(&self, roots: &[Cert]) -> Option<Vec<Cert>> {
        let authority = StepClient { url: self.authority.clone(), client: Client::new(roots, None).ok()? };
        tokio::time::timeout(ANSWER_DEADLINE, authority.roots()).await.ok()?.ok()
    }
}
