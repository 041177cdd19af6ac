//! Asks the configured source for its signer. The source only offers, and the leader does the rest.

use std::{cell::RefCell, convert::Infallible, pin::pin, time::Duration};

use futures::StreamExt;
use tokio::time::{sleep, timeout};
use tracing::warn;

use super::Keeper;
use crate::{
    ca::{CaSigner, Offer},
    cluster::api::watch,
    config::IssuerConfig,
    issuer::{
        LiveIssuer,
        step_ca::{self, StepCa},
        store::{CaStore, Error, Result},
    },
    text::message,
};

/// The user's CA is read this often even if it does not change, since it can expire.
const SECRET_CHECK: Duration = Duration::from_mins(5);
const FILE_CHECK: Duration = Duration::from_secs(3);

impl Keeper {
    /// Reads the signer from a Secret or from files. `None` for a source whose signer is not read that way.
    pub(super) async fn read_signer(&self) -> Result<Option<CaSigner>> {
        Ok(match &self.config {
            IssuerConfig::BuiltIn | IssuerConfig::Vault(_) | IssuerConfig::Imported => None,
            IssuerConfig::Supplied { secret_name } => {
                Some(CaSigner::Key(self.supplied(secret_name).load_supplied(&self.authority.host).await?))
            }
            IssuerConfig::StepCa(config) => {
                Some(CaSigner::StepCa(step_ca::read_access(config).map_err(Box::new)?))
            }
        })
    }

    pub(super) async fn ask_source(&self, issuer: &LiveIssuer, offer: &RefCell<Offer>) -> Infallible {
        match &self.config {
            IssuerConfig::BuiltIn | IssuerConfig::Imported => {
                offer.replace(Offer::NothingNew);
                std::future::pending().await
            }
            IssuerConfig::Supplied { secret_name } => {
                self.follow_secret(&self.supplied(secret_name), offer).await
            }
            IssuerConfig::Vault(config) => self.follow_vault(config, issuer, offer).await,
            IssuerConfig::StepCa(_) => {
                let mut connection = None;
                loop {
                    offer.replace(self.try_step_ca(issuer, &mut connection).await);
                    sleep(FILE_CHECK).await;
                }
            }
        }
    }

    async fn follow_secret(&self, store: &CaStore, offer: &RefCell<Offer>) -> Infallible {
        let mut changes = pin!(watch::changes(store.api.clone(), &store.name));
        loop {
            offer.replace(match store.load_supplied(&self.authority.host).await {
                Ok(held) => Offer::Signer(CaSigner::Key(held)),
                Err(Error::Api(error)) => {
                    warn!("can't read {store}: {error}");
                    sleep(FILE_CHECK).await;
                    continue;
                }
                Err(Error::NotSupplied { .. }) => {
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
    async fn try_step_ca(&self, issuer: &LiveIssuer, connection: &mut Option<StepCa>) -> Offer {
        let signer = match self.read_signer().await {
            Ok(signer) => signer,
            Err(error) => return self.failed("StepCAUnavailable", &error.to_string()).await,
        };
        let current = issuer.borrow().clone();
        if let Some(new @ CaSigner::StepCa(access)) = &signer
            && *new != current.stored.ca.signer
            && let Err(error) = StepCa::reconnect(connection, access).await
        {
            return self.failed("StepCAUnavailable", &error.to_string()).await;
        }
        signer.map_or(Offer::NothingNew, Offer::Signer)
    }

    pub(super) async fn failed(&self, reason: &str, why: &str) -> Offer {
        self.events.warning(reason, why).await;
        Offer::Failed(message(&why))
    }

    fn supplied(&self, name: &str) -> CaStore {
        CaStore::new(&self.client, &self.store.namespace, name.into())
    }
}
