//! Asks the configured source for its signer. The source only offers, and the leader does the rest.

use std::{cell::RefCell, convert::Infallible, pin::pin, time::Duration};

use futures::StreamExt;
use jiff::Timestamp;
use tokio::time::{sleep, timeout};
use tracing::warn;

use super::Keeper;
use crate::{
    ca::{CaSigner, HeldKey, Material, Offer},
    cluster::api::watch,
    config::{IssuerConfig, StepCaConfig},
    issuer::{
        LiveIssuer,
        step_ca::{self, StepCa},
        store::{CaStore, StoreError},
    },
    pki::path::InUse,
    text::message,
};

/// The user's CA is read this often even if it does not change, since it can expire.
const SECRET_CHECK: Duration = Duration::from_mins(5);
const FILE_CHECK: Duration = Duration::from_secs(3);

impl Keeper {
    pub(super) async fn ask_source(&self, issuer: &LiveIssuer, offer: &RefCell<Offer>) -> Infallible {
        match &self.config {
            IssuerConfig::BuiltIn | IssuerConfig::Imported => {
                offer.replace(Offer::NothingNew);
                std::future::pending().await
            }
            IssuerConfig::Supplied { secret_name } => {
                self.follow_secret(&self.supplied(secret_name), issuer, offer).await
            }
            IssuerConfig::Vault(config) => self.follow_vault(config, issuer, offer).await,
            IssuerConfig::StepCa(config) => {
                let mut connection = None;
                loop {
                    offer.replace(self.try_step_ca(config, issuer, &mut connection).await);
                    sleep(FILE_CHECK).await;
                }
            }
        }
    }

    async fn follow_secret(
        &self,
        store: &CaStore,
        issuer: &LiveIssuer,
        offer: &RefCell<Offer>,
    ) -> Infallible {
        let mut changes = pin!(watch::changes(store.api.clone(), &store.name));
        loop {
            let ca = issuer.borrow().stored.ca.clone();
            let held =
                store.load_supplied(Some(&ca)).await.and_then(|it| self.assemble(store, &it, &ca.in_use()));
            offer.replace(match held {
                Ok(held) => Offer::Signer(CaSigner::Key(held)),
                Err(StoreError::Api(error)) => {
                    warn!("can't read {store}: {error}");
                    sleep(FILE_CHECK).await;
                    continue;
                }
                Err(StoreError::NotSupplied { .. }) => {
                    self.failed(
                        "CAMissing",
                        &format!("{store} does not exist. The last valid CA stays in use"),
                    )
                    .await
                }
                Err(error) => {
                    self.failed("CAUnusable", &format!("{error}. The last valid CA stays in use")).await
                }
            });
            timeout(SECRET_CHECK, changes.next()).await.ok();
        }
    }

    /// A step-ca that does not sign yet has to answer, for as long as it waits to take over.
    async fn try_step_ca(
        &self,
        config: &StepCaConfig,
        issuer: &LiveIssuer,
        connection: &mut Option<StepCa>,
    ) -> Offer {
        let access = match step_ca::read_access(config) {
            Ok(access) => access,
            Err(error) => return self.failed("StepCAUnavailable", &error.to_string()).await,
        };
        let signer = CaSigner::StepCa(access.clone());
        let is_new = signer != issuer.borrow().stored.ca.signer;
        if is_new && let Err(error) = StepCa::reconnect(connection, &access).await {
            return self.failed("StepCAUnavailable", &error.to_string()).await;
        }
        Offer::Signer(signer)
    }

    pub(super) fn assemble(
        &self,
        store: &CaStore,
        material: &Material,
        in_use: &InUse,
    ) -> Result<HeldKey, StoreError> {
        material.assemble(in_use, &self.authority.host, Timestamp::now()).map_err(|why| store.unusable(why))
    }

    pub(super) async fn failed(&self, reason: &str, why: &str) -> Offer {
        self.events.warning(reason, why).await;
        Offer::Failed(message(&why))
    }

    pub(super) fn supplied(&self, name: &str) -> CaStore {
        CaStore::new(&self.client, &self.store.namespace, name.into())
    }
}
