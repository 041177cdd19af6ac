//! Gets a CA from its Secret at start, or creates it.

use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::api::core::v1::Secret;
use tracing::info;

use super::Keeper;
use crate::{
    ca::{
        CaSigner, Stored,
        recovery::{self, Verdict},
    },
    cluster::bundle::{self, Bundle},
    https::{client::Client, step::StepClient},
    issuer::store::{Error, Result},
    pki::Cert,
};

/// After a reinstall, no replica is there to answer.
const ANSWER_DEADLINE: Duration = Duration::from_secs(3);

impl Keeper {
    /// On a conflict another replica was first, and the next attempt reads what it wrote.
    pub async fn open(&self) -> Result<Stored> {
        let configured = self.read_signer().await?;
        let Some(secret) = self.store.get().await? else {
            return self.create(None, configured.as_ref()).await;
        };
        let before = match self.store.decode(&secret) {
            Err(error) if error.is_damage() && self.schedule.is_serving => {
                return self.create(Some(secret), None).await;
            }
            decoded => decoded?,
        };
        let Some(configured) = configured else { return Ok(before) };
        let verdict = self.judge(&before, &configured).await?;
        let after = recovery::resume(&self.schedule, before.clone(), &configured, verdict, Timestamp::now());
        if after != before {
            self.store.write(Some(secret), &after).await?;
        }
        match verdict {
            Verdict::Keep => {}
            Verdict::SetAside(why) => self.report_set_aside(&before, &after, why).await,
            Verdict::InDoubt => self.events.warning("CAInDoubt", &self.store.explain_doubt(&after.ca)).await,
        }
        Ok(after)
    }

    async fn create(&self, damaged: Option<Secret>, configured: Option<&CaSigner>) -> Result<Stored> {
        let Self { client, store, schedule, events, .. } = self;
        // A new root would break every pod, when there may be a backup of the old one.
        if schedule.is_built_in()
            && !schedule.is_serving
            && let Some(namespace) = bundle::any_holder(client, &store.namespace).await?
        {
            return Err(Error::Lost { secret: store.to_string(), namespace });
        }
        let stored = recovery::create(schedule, configured, self.published().await?, Timestamp::now())?;
        store.write(damaged.clone(), &stored).await?;
        match damaged {
            Some(_) => {
                events.warning("CARestored", &format!("{store} was damaged, and holds a new CA")).await
            }
            None => info!("created a CA in {store}"),
        }
        Ok(stored)
    }

    async fn judge(&self, stored: &Stored, configured: &CaSigner) -> Result<Verdict> {
        let published = self.published().await?;
        let verdict = recovery::judge(stored, configured, &published, None);
        if verdict != Verdict::InDoubt {
            return Ok(verdict);
        }
        let served = self.served(&[&stored.ca.roots(), configured.roots()].concat()).await;
        Ok(recovery::judge(stored, configured, &published, served.as_deref()))
    }

    /// The issuer's roots, as this installation last published them.
    async fn published(&self) -> Result<Vec<Cert>> {
        Ok(Bundle::read(&self.client, &self.store.namespace).await?.unwrap_or_default().own_roots())
    }

    /// The roots of the replicas that are running, if they prove to be under one of the admin's `roots`.
    async fn served(&self, roots: &[Cert]) -> Option<Vec<Cert>> {
        let authority = StepClient { url: self.authority.clone(), client: Client::new(roots, None).ok()? };
        tokio::time::timeout(ANSWER_DEADLINE, authority.roots()).await.ok()?.ok()
    }
}
