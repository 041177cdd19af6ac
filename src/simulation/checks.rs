//! The promises. They go by what the world knows to be true, and not by what the operator believes.

use std::rc::Rc;

use super::{
    CheckResult, MINUTE,
    world::{Outside, World},
};
use crate::{
    ca::{CaSigner, SignerSource, Stored, notes::Note},
    pki::{Cert, PrivateKey},
    workload::{
        record::{CertificateRecord, Issued},
        state::State,
    },
};

fn ensure(holds: bool, broken: &'static str) -> CheckResult {
    holds.then_some(()).ok_or(broken)
}

impl World {
    /// Something can sign, unless the source that the admin gave has failed.
    pub fn check_signing(&mut self) -> CheckResult {
        let (signer, now) = (&self.stored.ca.signer, self.now);
        self.unable_since = self.signs_until(signer).is_none().then(|| self.unable_since.unwrap_or(now));
        let Some(since) = self.unable_since else { return Ok(()) };
        let leading = self.leading().map(|(values, _)| values.schedule.wanted.source.clone());
        let wanted = self.sources.iter().filter(|it| Some(&it.source) == leading.as_ref());
        let has_worked_since = wanted.map(|it| it.fails_until).fold(since.max(self.disturbed_at), Ord::max);
        // A step-ca may come back, so it is waited for.
        let patience = if matches!(signer, CaSigner::StepCa(_)) { 45 * MINUTE } else { 5 * MINUTE };
        ensure(now < has_worked_since + patience, "nothing can sign, though the source works")
    }

    /// A change that has a deadline is over by then, or a few minutes after whatever held it up.
    pub fn check_deadline(&self) -> CheckResult {
        let Some(deadline) = self.stored.deadline.filter(|_| self.stored.ca.is_changing()) else {
            return Ok(());
        };
        // Another source can take any time to give a signer that works.
        let is_built_in =
            self.stored.ca.next.is_none() || self.stored.ca.newest().source() == Some(SignerSource::BuiltIn);
        let is_late = self.now > deadline.at.max(self.disturbed_at.max(self.changed_at) + 7 * MINUTE);
        ensure(!(is_built_in && is_late), "a rotation outlasted its deadline")
    }

    /// While a rollout is stuck, the leader can only keep the signer fresh that its own source has given.
    pub fn note_disturbance(&mut self) {
        let (signer, now) = (&self.stored.ca.signer, self.now);
        let leading = self.leading().map(|(values, _)| values.schedule.wanted.source.clone());
        let renews = |it: &Outside| {
            Some(&it.source) == leading.as_ref()
                && signer.source() == leading
                && signer.roots().contains(&it.root.cert)
        };
        let can_renew = matches!(leading, Some(SignerSource::Vault(_) | SignerSource::Supplied(_)))
            && self.sources.iter().any(renews);
        if leading.is_none() || !(self.is_rolled_out() || can_renew) || now <= self.bundles_fail_until {
            self.disturbed_at = now;
        }
    }

    pub fn check_failed_start(&self) -> CheckResult {
        ensure(
            self.signs_until(&self.stored.ca.signer).is_none(),
            "a replica did not start, though the stored CA can sign",
        )
    }

    /// Every live certificate verifies under every consumer's roots, unless it was cut off and `status` says so.
    pub fn check_trust(&self) -> CheckResult {
        let consumers = &self.consumers;
        for certificate in &consumers.certificates {
            let (root, is_published) = (&certificate.what, consumers.published.contains(&certificate.what));
            if certificate.is_cut_off {
                ensure(
                    is_published || self.state_of(root) == State::Untrusted,
                    "a certificate was cut off, and is not shown as untrusted",
                )?;
                continue;
            }
            ensure(
                is_published || self.stored.ca.roots().contains(root),
                "a root was dropped under a live certificate",
            )?;
            let is_in_bundles = is_published && consumers.delivered.contains(root);
            let is_in_apps = consumers.read_once.iter().all(|app| app.is_cut_off || app.what.contains(root));
            if !(is_in_bundles && is_in_apps) {
                let is_hurried = self.hurried_roots.contains(root);
                ensure(is_hurried || is_in_bundles, "a root signed before it had reached the pods")?;
                ensure(is_hurried, "a root signed while an app that reads its roots once lacked it")?;
                let is_told = self.stored.notes.time(Note::CutShort) > Some(self.now);
                ensure(is_told, "a wait was cut short, and `status` does not say so")?;
            }
        }
        Ok(())
    }

    fn state_of(&self, root: &Cert) -> State {
        let issued =
            Issued { not_after: self.now + MINUTE, ..Issued::new("", root, &[], &root.fingerprint()) };
        CertificateRecord { issued: Some(issued), ..CertificateRecord::default() }
            .state(Some(&self.consumers.published), self.now)
    }

    /// Checks a write by the operator, before it is made.
    pub fn check_write(&mut self, after: &Stored) -> CheckResult {
        let before = self.stored.clone();
        let (old, new) = (&before.ca, &after.ca);
        if self.rng.u8(..32) == 0 {
            let decoded = Stored::decode(after.encode(), after.notes.clone());
            ensure(decoded.is_ok_and(|decoded| decoded == *after), "what was written does not open again")?;
        }
        let is_in_use = |key: &PrivateKey| matches!(&new.signer, CaSigner::Key(held) if held.key == *key);
        let is_kept =
            old.request_key.as_ref().is_none_or(|key| old.request_key == new.request_key || is_in_use(key));
        let is_set_aside = after.unused != before.unused;
        ensure(is_kept || is_set_aside, "the key of a request was lost")?;
        let is_unused = |bytes: &[u8]| after.unused.values().any(|kept| kept == bytes);
        let loses_nothing = before.unused.values().all(|bytes| is_unused(bytes))
            && (!is_set_aside || old.encode().values().all(|text| is_unused(text.as_bytes())));
        ensure(loses_nothing, "a key that was set aside was lost")?;

        let is_wanted = |signer: &CaSigner| self.wanted.is_none() || signer.source() == self.wanted;
        let is_undone = is_wanted(old.newest()) && !is_wanted(new.newest());
        ensure(!is_undone, "an old replica undid a change of issuer")?;
        let takes_over = new.signer.source() != old.signer.source();
        ensure(!takes_over || is_wanted(&new.signer), "an abandoned issuer took over")?;
        if new.newest().source() == Some(SignerSource::BuiltIn) && is_wanted(new.newest()) {
            self.supplied_roots
                .extend(new.newest().roots().iter().filter(|root| !old.roots().contains(root)).cloned());
        }
        ensure(
            new.roots().iter().all(|root| self.supplied_roots.contains(root)),
            "a root is trusted that the admin did not supply",
        )?;
        if is_set_aside {
            self.cut_off();
        }
        // A deadline is the admin's word that apps reload or are restarted, and that whoever is left may be cut off.
        if before.deadline.is_some() && old.retiring.is_some() && new.retiring.is_none() {
            self.cut_off();
        } else if before.deadline.is_some() && old.next.is_some() && new.signer.roots() != old.signer.roots()
        {
            self.consumers.read_once.iter_mut().for_each(|app| app.is_cut_off = true);
        }
        if before.has_revoked_signer() && new.signer != old.signer {
            self.hurried_roots.extend_from_slice(new.signer.roots());
        }
        if new.signer == old.signer || is_set_aside {
            Ok(())
        } else {
            self.check_switch(&old.signer, &new.signer)
        }
    }

    fn check_switch(&mut self, old: &CaSigner, new: &CaSigner) -> CheckResult {
        // The first root after `ca init` ends the trust in all that went before.
        if old.roots().is_empty() {
            self.cut_off();
        }
        let (old_end, new_end) = (self.signs_until(old), self.signs_until(new));
        ensure(old_end.is_none() || new_end.is_some(), "a signer that can't sign replaced one that can")?;
        let is_past =
            |signer: &CaSigner, age| signer.limit().is_some_and(|cert| self.now >= cert.at_age(age));
        let has_minutes_left = is_past(new, 0.9) && new_end < Some(self.now + 2 * MINUTE);
        ensure(!has_minutes_left || new_end >= old_end, "a signer with minutes left replaced a better one")?;

        // The lifetimes that the admin chose are a deadline too. So is an outage that is longer than a node drain, or
        // than the shortest certificates can bear.
        let bearable = self.replicas.iter().map(|it| it.values.pod_lifetime / 5).fold(10 * MINUTE, Ord::min);
        let is_gone =
            !self.is_down_for_now(old) || self.unable_since.is_some_and(|since| self.now >= since + bearable);
        let is_expiring =
            is_past(old, 0.9) || new.source() == Some(SignerSource::BuiltIn) && is_past(new, 0.6);
        if std::mem::take(&mut self.has_deadline) || is_expiring || old_end.is_none() && is_gone {
            self.hurried_roots.extend_from_slice(new.roots());
        } else if old_end.is_none() {
            let is_known =
                |root| self.consumers.read_once.iter().all(|app| app.is_cut_off || app.what.contains(root));
            ensure(
                new.roots().iter().all(|root| is_known(root) || self.hurried_roots.contains(root)),
                "a short outage of the old issuer cut the first wait short",
            )?;
        }
        Ok(())
    }

    /// Whether it is a step-ca that will sign again.
    fn is_down_for_now(&self, signer: &CaSigner) -> bool {
        let has_its_root = self
            .sources
            .iter()
            .any(|it| Some(&it.source) == signer.source().as_ref() && signer.roots().contains(&it.root.cert));
        matches!(signer, CaSigner::StepCa(_)) && has_its_root
    }

    pub fn is_rolled_out(&self) -> bool {
        self.replicas.iter().all(|it| it.view.is_some() && Rc::ptr_eq(&it.values, &self.deployed))
    }

    pub fn is_steady(&self) -> bool {
        let ca = &self.stored.ca;
        self.is_rolled_out()
            && (ca.next.is_none() && ca.retiring.is_none() && *self.consumers.delivered == ca.roots())
            && ca.signer.source().as_ref() == Some(&self.deployed.schedule.wanted.source)
            && self.signs_until(&ca.signer).is_some()
            && !self.stored.is_withdrawn(&ca.signer)
            && ca.signer.issuing_cert().is_none_or(|cert| !self.revoked.contains(cert))
    }
}
