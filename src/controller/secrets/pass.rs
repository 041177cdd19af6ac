//! One pass over one Secret, whoever has asked for it.

use std::{
    ops::ControlFlow,
    time::{Duration, Instant},
};

use jiff::Timestamp;
use k8s_openapi::api::core::v1::Secret;

use super::{Due, SecretError, SecretReconciler};
use crate::{
    cluster::{
        api::{fields, index::Key, patch},
        events::Events,
    },
    issuance::{ErrorKind, IssuanceError, secret::SecretRequest},
    issuer::Issuer,
    pki::Cert,
    workload::{
        record::CertificateRecord,
        secret::{
            self, Asker, Contents, TrustedRoots,
            dependents::{PlannedTakeover, foreign_store},
            takeover,
        },
    },
};

/// Past this many in one namespace, a write that failed costs a new certificate.
const MAX_UNWRITTEN: usize = 32;
/// What a takeover waits for is not watched.
const SHORTEST_WAIT: Duration = Duration::from_secs(5);
const LONGEST_WAIT: Duration = Duration::from_mins(5);

pub struct SecretPass<'a> {
    pub reconciler: &'a SecretReconciler,
    /// The Secret's name.
    pub key: &'a Key,
    pub asker: &'a Asker,
    pub events: &'a Events,
}

impl SecretPass<'_> {
    pub async fn run(&self, found: Option<Secret>) -> Result<Due, SecretError> {
        let issuer = self.reconciler.issuance.issuer();
        let Some(found) = found else { return self.renew(None, &issuer).await };
        if let Some(other) = found.type_.as_ref().filter(|it| !secret::TYPES.contains(&it.as_str())) {
            return Err(SecretError::Type(other.clone()));
        }
        if found.immutable == Some(true) {
            return Err(self.note(&found, SecretError::Immutable).await);
        }
        if let Some(old) = takeover::old_certificate(&found, Timestamp::now())
            && Contents::of(&found).is_none()
            && let ControlFlow::Break(due) = self.take_over(&found, &old, &issuer).await?
        {
            return Ok(due);
        }
        if self.keep_old_roots(&found, &issuer).await? {
            // The watch brings the Secret back.
            return Ok(None);
        }
        self.renew(Some(&found), &issuer).await
    }

    /// A Secret with no certificate to take over may still be what verifies another's. Returns whether it was written.
    async fn keep_old_roots(&self, found: &Secret, issuer: &Issuer) -> Result<bool, SecretError> {
        let former_roots = &takeover::unclaimed_roots(found, issuer.roots.own());
        let Some(our_root) = issuer.roots.own().first().filter(|_| !former_roots.is_empty()) else {
            return Ok(false);
        };
        if self
            .request(None)
            .permitted(&self.reconciler.issuance)
            .await
            .is_err_and(|it| it.kind == ErrorKind::Forbidden)
        {
            return Ok(false);
        }
        let change = PlannedTakeover { secret: found, old: None, former_roots, new_names: &[] };
        let Some(until) = self.reconciler.dependents.judge(&change, our_root).await?.until else {
            return Ok(false);
        };
        let mut secret = self.claim(Some(found));
        takeover::keep_roots(&mut secret, former_roots, until);
        self.write(Some(found), &secret).await.map(|()| true)
    }

    /// Continues once the key may be replaced.
    async fn take_over(
        &self,
        found: &Secret,
        old: &Cert,
        issuer: &Issuer,
    ) -> Result<ControlFlow<Due>, SecretError> {
        let SecretReconciler { issuance, dependents, .. } = self.reconciler;
        let wanted = match self.request(None).permitted(issuance).await {
            Ok(wanted) => wanted,
            Err(error) => return Err(self.note(found, error.into()).await),
        };
        let Some(our_root) = issuer.roots.own().first() else { return Ok(ControlFlow::Break(None)) };
        let is_forced = takeover::is_forced(&found.metadata);
        if let Some(store) = foreign_store(found).filter(|_| !is_forced) {
            return Ok(self.wait(found, old, &self.note(found, store.into()).await).await);
        }

        let (mut secret, now) = (self.claim(Some(found)), Timestamp::now());
        let former_roots = &takeover::prepare(&mut secret, old, &self.asker.layout()?, trusted(issuer))?;
        let change = PlannedTakeover {
            secret: found,
            old: Some(old),
            former_roots,
            new_names: &wanted.spec.subject.sans,
        };
        let verdict = dependents.judge(&change, our_root).await?;
        let switch_at = takeover::schedule(&mut secret, &verdict, now);
        if secret == *found && (is_forced || switch_at.is_some_and(|time| time <= now)) {
            return Ok(ControlFlow::Continue(()));
        }
        let waiting = verdict.waiting.map(SecretError::from);
        secret::note_failure(&mut secret, waiting.as_ref().map(SecretError::note), now);
        if secret != *found {
            self.write(Some(found), &secret).await?;
            if let Some(time) = switch_at {
                let unchecked = if dependents.has_ca_injection {
                    ""
                } else {
                    "; no `caBundle` was checked, as `caInjection.enabled` is off"
                };
                let note = format!(
                    "`ca.crt` has Gatehouse's roots beside the old CA, and the key is replaced at {time}{unchecked}"
                );
                self.events.normal("TakeoverScheduled", &note).await;
            }
        }
        Ok(match waiting {
            Some(why) => self.wait(&secret, old, &why).await,
            None => ControlFlow::Break(switch_at.min(Some(takeover::last_chance(old)))),
        })
    }

    /// The delay is the time waited so far, so it doubles with each look.
    async fn wait(&self, secret: &Secret, old: &Cert, why: &SecretError) -> ControlFlow<Due> {
        self.events.warning(why.reason(), &why.to_string()).await;
        let (now, failure) =
            (Timestamp::now(), CertificateRecord::read(secret.metadata.annotations.as_ref()).failure);
        let waited = failure.map(|it| now.duration_since(it.time).unsigned_abs()).unwrap_or_default();
        ControlFlow::Break(Some(
            takeover::last_chance(old).min(now + waited.clamp(SHORTEST_WAIT, LONGEST_WAIT)),
        ))
    }

    async fn renew(&self, found: Option<&Secret>, issuer: &Issuer) -> Result<Due, SecretError> {
        let Self { reconciler, key, asker, .. } = *self;
        let wanted = asker.certificate(&key.namespace, &reconciler.issuance.rules());
        let request = wanted.map(|wanted| wanted.checksum()).unwrap_or_default();
        let due = |held: &Contents| match held.chain.first() {
            Some(leaf) if issuer.stored.must_reissue(leaf) => Some(Timestamp::MIN),
            // Some charts ask for a year because their app demands months of it left. A Service's key outlasts an upgrade.
            _ if asker.service().is_none() && held.can_last_longer(issuer.not_after()) => {
                Some(Timestamp::MIN)
            }
            _ => held.due(&request, issuer.roots.own(), issuer.not_after()),
        };
        let unwritten = || reconciler.unwritten.borrow_mut();
        let mut fresh = unwritten().get(asker.uid()).map(|(_, contents)| contents.clone());
        let (mut held, layout) = (fresh.clone().or_else(|| found.and_then(Contents::of)), asker.layout());
        let mut failure = layout.as_ref().err().cloned().map(SecretError::from);
        if held.as_ref().is_none_or(|held| due(held).is_some_and(|due| due <= Timestamp::now())) {
            match self.issue(issuer, held.as_ref()).await {
                Ok(new) => (held, fresh) = (Some(new.clone()), Some(new)),
                Err(error) => failure = Some(error.into()),
            }
        }

        // Write even after a refusal, so that the Secret's roots stay current and its old certificate keeps
        // working through a rotation.
        let now = Timestamp::now();
        if held.is_some() || found.is_some() {
            let mut secret = self.claim(found);
            if let (Some(held), Ok(layout)) = (&held, &layout) {
                secret::fill(&mut secret, held, layout, trusted(issuer), now)?;
            }
            secret::note_failure(&mut secret, failure.as_ref().map(SecretError::note), now);
            if found != Some(&secret) {
                let kept = unwritten().values().filter(|(it, _)| it.namespace == key.namespace).count();
                if let Some(fresh) = fresh.filter(|_| kept < MAX_UNWRITTEN) {
                    unwritten().insert(asker.uid().into(), (key.clone(), fresh));
                }
                self.write(found, &secret).await?;
            }
            unwritten().remove(asker.uid());
        }
        let former_ca_goes = found.and_then(|it| takeover::until(&it.metadata)).filter(|time| *time > now);
        failure.map_or(Ok(held.as_ref().and_then(due).into_iter().chain(former_ca_goes).min()), Err)
    }

    async fn issue(&self, issuer: &Issuer, held: Option<&Contents>) -> Result<Contents, IssuanceError> {
        let (chain, (key, wanted)) = self.reconciler.issuance.issue(&mut self.request(held)).await?;
        for (reason, note) in chain.iter().take(1).flat_map(|leaf| wanted.spec.shortfalls(leaf)) {
            self.events.warning(reason, &note).await;
        }
        Ok(Contents { key, chain, request: wanted.checksum(), signer: issuer.roots.fingerprint().into() })
    }

    async fn write(&self, found: Option<&Secret>, secret: &Secret) -> Result<(), SecretError> {
        match (self.try_write(self.asker.uid(), found, secret).await, found) {
            (Err(error), Some(found)) if !error.is_conflict() => Err(self.note(found, error).await),
            (written, _) => written,
        }
    }

    /// Puts the failure on record where the contents can't be written, so that the Secret does not count as valid.
    async fn note(&self, found: &Secret, error: SecretError) -> SecretError {
        let mut noted = found.clone();
        secret::note_failure(&mut noted, Some(error.note()), Timestamp::now());
        if noted != *found {
            // If this fails too, the Event remains.
            self.try_write(&self.key.to_string(), Some(found), &noted).await.ok();
        }
        error
    }

    async fn try_write(
        &self,
        budget: &str,
        found: Option<&Secret>,
        secret: &Secret,
    ) -> Result<(), SecretError> {
        self.reconciler.writes.take(budget, Instant::now())?;
        patch::write(&fields::IDENTITY.within(&self.reconciler.client, &self.key.namespace), found, secret)
            .await?;
        Ok(())
    }

    fn request(&self, held: Option<&Contents>) -> SecretRequest<'_> {
        let previous_serial = held.and_then(|held| held.chain.first()).map(Cert::serial);
        SecretRequest { secret: self.key, asker: self.asker, previous_serial }
    }

    fn claim(&self, found: Option<&Secret>) -> Secret {
        secret::claim(found, &self.key.namespace, &self.key.name, self.asker)
    }
}

fn trusted(issuer: &Issuer) -> TrustedRoots<'_> {
    TrustedRoots { own: issuer.roots.own(), published: issuer.roots.published() }
}
