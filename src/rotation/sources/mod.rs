//! Where new signers come from, other than the built-in CA. The leader runs the configured source, which
//! only proposes; [`super::ca_rotation`] does the rest.

mod import;
mod vault;

use std::{convert::Infallible, pin::pin, sync::Arc, time::Duration};

use futures::StreamExt;
use kube_runtime::watcher::watch_object;
use tracing::warn;

use super::leader::{Audience, Rotator};
use crate::{
    ca::{CaSigner, notes::Note, rotation},
    cluster::{
        Retry, Retryable,
        api::{backoff::Backoff, watch::logged},
    },
    config::{StepCaConfig, VaultConfig},
    issuer::{
        step_ca::{self, StepCa},
        store::{self, CaStore},
    },
    pki::Name,
    text::message,
};

/// A signer is proposed when it changes, and again at this interval, in case the CA's Secret was restored
/// from a backup.
const REMINDER: Duration = Duration::from_mins(5);
const FILE_CHECK: Duration = Duration::from_secs(3);

#[derive(Clone)]
pub enum Source {
    BuiltIn,
    Supplied(CaStore),
    Vault(Box<VaultConfig>),
    Imported,
    StepCa { config: StepCaConfig, provisioner_name: Option<String>, provisioner_kid: Option<String> },
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Store(#[from] store::Error),
    #[error(transparent)]
    StepCa(#[from] step_ca::Error),
    #[error(transparent)]
    Connection(#[from] Arc<step_ca::Error>),
}

impl Retryable for Error {
    fn retry(&self) -> Retry {
        if let Self::Store(error) = self { error.retry() } else { Retry::Never }
    }
}

impl Source {
    /// Reads the signer from a Secret or from files. `None` for a source whose signer is not read that way.
    /// `authority` is the name by which pods reach the operator.
    pub async fn read_signer(&self, authority: &Name) -> Result<Option<CaSigner>, Error> {
        Ok(match self {
            Self::BuiltIn | Self::Vault(_) | Self::Imported => None,
            Self::Supplied(store) => {
                let secret = store
                    .get()
                    .await?
                    .ok_or_else(|| store::Error::NotSupplied { secret: store.to_string() })?;
                Some(CaSigner::Key(store.decode_supplied(&secret, authority)?))
            }
            Self::StepCa { config, provisioner_name, provisioner_kid } => Some(CaSigner::StepCa(
                step_ca::read_access(config, provisioner_name.clone(), provisioner_kid.clone())?,
            )),
        })
    }
}

pub struct Proposer<'a, A> {
    pub rotator: &'a Rotator,
    pub audience: &'a A,
    pub authority: Name,
}

impl<A: Audience> Proposer<'_, A> {
    pub async fn run(&self, source: &Source) -> Infallible {
        if !matches!(source, Source::Imported) {
            self.note(&[(Note::Request, None), (Note::Problem, None)]).await;
        }
        match source {
            Source::BuiltIn => std::future::pending().await,
            Source::Supplied(store) => self.follow_secret(source, store).await,
            Source::Vault(config) => self.renew_from_vault(config).await,
            Source::Imported => self.serve_imports().await,
            Source::StepCa { .. } => self.follow_files(source).await,
        }
    }

    async fn follow_secret(&self, source: &Source, store: &CaStore) -> Infallible {
        let mut changes = pin!(logged(&store.name, watch_object(store.api.clone(), &store.name)));
        let mut backoff = Backoff::default();
        loop {
            let mut pause = REMINDER;
            match source.read_signer(&self.authority).await {
                Ok(signer) => self.propose(signer.as_ref()).await,
                Err(Error::Store(store::Error::Api(error))) => {
                    warn!("can't read {store}: {error}");
                    pause = backoff.next_delay();
                }
                Err(Error::Store(store::Error::NotSupplied { .. })) => {
                    self.report(
                        "CAMissing",
                        &format!("{store} was deleted. The CA stays in use until the replicas restart"),
                    )
                    .await;
                }
                Err(error) => {
                    self.report("CAUnusable", &format!("{error}. The last valid CA stays in use")).await;
                }
            }
            tokio::time::timeout(pause, changes.next()).await.ok();
        }
    }

    async fn follow_files(&self, source: &Source) -> Infallible {
        let mut proposed: Option<(CaSigner, tokio::time::Instant)> = None;
        loop {
            match self.step_ca(source).await {
                Ok(signer)
                    if proposed.as_ref().is_some_and(|(last, at)| {
                        signer.as_ref() == Some(last) && at.elapsed() < REMINDER
                    }) => {}
                Ok(signer) => {
                    self.propose(signer.as_ref()).await;
                    proposed = signer.map(|signer| (signer, tokio::time::Instant::now()));
                }
                Err(why) => {
                    self.report("StepCAUnavailable", &why.to_string()).await;
                    proposed = None;
                }
            }
            tokio::time::sleep(FILE_CHECK).await;
        }
    }

    /// A step-ca with a new root has to prove that it works before every pod is told to trust it.
    async fn step_ca(&self, source: &Source) -> Result<Option<CaSigner>, Error> {
        let (signer, ca) = (source.read_signer(&self.authority).await?, self.rotator.ca.borrow().clone());
        if let Some(new @ CaSigner::StepCa(access)) = &signer
            && new != ca.newest()
            && !rotation::is_trusted(&ca, new)
        {
            StepCa::new(access, None)?.connect(access).await?;
        }
        Ok(signer)
    }

    /// Keeps trying, since a signer from Vault exists nowhere else.
    async fn propose(&self, signer: Option<&CaSigner>) {
        let Some(signer) = signer else { return };
        let mut backoff = Backoff::default();
        while let Err(error) = self.rotator.propose(signer, self.audience).await {
            if error.retry() != Retry::AtOnce {
                self.rotator
                    .events
                    .warning("RotationStalled", &format!("can't store {signer}: {error}"))
                    .await;
            }
            backoff.wait().await;
        }
        self.note(&[(Note::Problem, None)]).await;
    }

    /// Reports a problem as an Event, and as a note for `gatehouse status`.
    async fn report(&self, reason: &str, why: &str) {
        self.rotator.events.warning(reason, why).await;
        self.note(&[(Note::Problem, Some(&message(&why)))]).await;
    }

    async fn note(&self, notes: &[(Note, Option<&str>)]) {
        let mut backoff = Backoff::default();
        while let Err(error) = self.rotator.store.replace_notes(notes).await {
            if error.retry() != Retry::AtOnce {
                warn!("can't annotate {}: {error}", self.rotator.store);
            }
            backoff.wait().await;
        }
    }
}
