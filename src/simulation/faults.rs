//! What the admin does, and what goes wrong.

use std::{rc::Rc, time::Duration};

use super::{
    MINUTE, SECOND, between,
    consumers::KUBELET_DELAY,
    world::{Values, World},
};
use crate::{
    ca::{
        CaSigner, SignerSource, Stored,
        notes::Note,
        orders::{self, OrderRefusal},
        recovery,
    },
    pki::Cert,
};

#[derive(Clone, Copy, Debug)]
enum Fault {
    ChangeSource,
    ChangeLifetimes,
    /// The admin runs `helm rollback`, which keeps the old replicas that are still running.
    RollBack,
    /// An earlier release writes the Secret, and drops the entries that it does not know.
    RollBackRelease,
    KillLeader,
    BundlesFail,
    SourceFails,
    SourceRotatesRoot,
    Rotate,
    /// `ca rotate --within`
    Hurry,
    Cancel,
    WithdrawIntermediate,
    VaultRevokes,
    SetAside,
    /// The admin puts an earlier time into `switch-at` or `retire-at`.
    EndWait,
    Restore,
    Init,
}

impl World {
    pub fn cause_fault(&mut self) {
        use Fault::*;
        let usual =
            [ChangeSource, ChangeLifetimes, RollBack, KillLeader, SourceFails, SourceRotatesRoot, Rotate];
        let all = [
            &usual[..],
            &usual,
            &[
                ChangeSource,
                ChangeSource,
                SourceFails,
                EndWait,
                Restore,
                Init,
                RollBackRelease,
                BundlesFail,
                SetAside,
            ],
            &[Hurry, Hurry, Cancel, WithdrawIntermediate, VaultRevokes],
        ]
        .concat();
        let (fault, now, deployed) = (self.rng.choice(all).unwrap(), self.now, self.deployed.clone());
        self.note(format_args!("{fault:?}"));
        if self.rng.bool() {
            self.backup = self.stored.clone();
        }
        let involved = [self.stored.ca.signer.source(), Some(deployed.schedule.wanted.source.clone())];
        let source = self.rng.choice(involved).flatten().unwrap_or(deployed.schedule.wanted.source.clone());
        match fault {
            ChangeSource | ChangeLifetimes => {
                let issuer = if matches!(fault, ChangeSource) { self.draw_issuer() } else { deployed.issuer };
                let lifetimes =
                    if matches!(fault, ChangeSource) { deployed.lifetimes } else { self.draw_lifetimes() };
                self.deploy(Values::new(issuer, lifetimes).into());
            }
            RollBack => self.deploy(self.previous.clone()),
            // That release keeps no account, so only what its config allows can be waited for afterward.
            RollBackRelease => {
                let is_usual = |until| until <= now + deployed.pod_lifetime;
                if self.is_rolled_out() && self.consumers.certificates.iter().all(|it| is_usual(it.until)) {
                    self.edit(|stored| {
                        *stored = Stored {
                            notes: stored.notes.clone(),
                            unused: stored.unused.clone(),
                            ..Stored::new(stored.ca.clone())
                        }
                    });
                }
            }
            KillLeader => {
                let Some(index) = self.leader.as_ref().map(|leader| leader.replica) else { return };
                self.stop(index);
                self.replicas[index].starts_at = Some(now + between(&mut self.rng, SECOND, MINUTE));
            }
            BundlesFail if now >= self.cutting_until => {
                self.bundles_fail_until = now + between(&mut self.rng, MINUTE, 20 * MINUTE);
            }
            SetAside
                if self.stored.ca.next.is_some()
                    && self.stored.ca.newest().source() != Some(SignerSource::BuiltIn) =>
            {
                let root = self.stored.ca.roots().first().map(Cert::fingerprint);
                self.edit(|stored| stored.notes.set(Note::SetAside, root.as_deref()));
            }
            SourceFails => {
                let until = now + between(&mut self.rng, MINUTE, 2 * self.scale);
                self.outside(&source).into_iter().for_each(|it| it.fails_until = until);
            }
            SourceRotatesRoot => {
                let root = self.new_root();
                self.outside(&source).into_iter().for_each(|it| it.root = root.clone());
            }
            Rotate | Hurry => {
                let within =
                    matches!(fault, Hurry).then(|| between(&mut self.rng, 8 * MINUTE, 60 * MINUTE).as_secs());
                self.order(|stored| {
                    orders::rotate(&deployed.schedule, stored, within.map(Duration::from_secs), now).map(drop)
                });
            }
            Cancel => self.order(|stored| orders::cancel(stored, now)),
            WithdrawIntermediate => self.order(orders::replace_intermediate),
            VaultRevokes => {
                let signer = Some(&self.stored.ca.signer)
                    .filter(|it| matches!(it.source(), Some(SignerSource::Vault(_))));
                self.revoked.extend(signer.and_then(CaSigner::issuing_cert).cloned());
            }
            SetAside | BundlesFail => {}
            EndWait => self.end_wait(),
            Restore => {
                let backup = Stored::clone(&self.backup);
                self.cut_off();
                self.wanted = None;
                self.edit(|stored| *stored = backup);
            }
            Init => self.init(),
        }
    }

    fn end_wait(&mut self) {
        let now = self.now;
        match &self.stored.ca.next {
            Some(next) if next.switch_at.is_some() => {
                self.has_deadline = true;
                self.edit(|stored| stored.ca.next.iter_mut().for_each(|next| next.switch_at = Some(now)));
            }
            _ if self.stored.ca.retiring.is_some() => {
                self.cut_off();
                self.edit(|stored| stored.ca.retiring.iter_mut().for_each(|old| old.retire_at = now));
            }
            _ => {}
        }
    }

    /// An order that is refused changes nothing.
    fn order(&mut self, order: impl FnOnce(&mut Stored) -> Result<(), OrderRefusal>) {
        let mut after = Stored::clone(&self.stored);
        if order(&mut after).is_ok() {
            self.supplied_roots
                .extend(after.ca.roots().into_iter().filter(|root| !self.stored.ca.roots().contains(root)));
            self.edit(|stored| *stored = after);
        }
    }

    /// The admin stops the replicas, deletes the Secret, and runs `gatehouse ca init`.
    pub fn init(&mut self) {
        let new = recovery::create(&self.deployed.schedule, Vec::new(), self.now).unwrap();
        self.supplied_roots.extend(new.ca.roots());
        self.cut_off();
        self.edit(|stored| *stored = new);
        for index in 0..self.replicas.len() {
            self.stop(index);
            self.replicas[index].values = self.deployed.clone();
            self.replicas[index].starts_at = Some(self.now + SECOND);
        }
    }

    /// A rollout replaces one replica after the other, and sometimes gets stuck at the second.
    fn deploy(&mut self, values: Rc<Values>) {
        self.note(format_args!("deploys {} {:?}", values.issuer, values.lifetimes));
        self.previous = std::mem::replace(&mut self.deployed, values);
        let (first, mut at) = (self.rng.usize(..2), self.now);
        for replica in [first, 1 - first] {
            let is_stuck = replica != first && self.rng.u8(..8) == 0;
            at += if is_stuck { 2 * self.scale } else { between(&mut self.rng, SECOND, 10 * MINUTE) };
            let replica = &mut self.replicas[replica];
            if replica.view.is_some() {
                replica.starts_at = (!Rc::ptr_eq(&replica.values, &self.deployed)).then_some(at);
            } else {
                (replica.values, replica.starts_at) = (self.deployed.clone(), Some(at));
            }
        }
    }

    /// The cut also takes what is issued until every replica and every pod has heard of it.
    pub fn cut_off(&mut self) {
        self.consumers.cut_off();
        self.cutting_until = self.now.max(self.bundles_fail_until) + 2 * MINUTE + KUBELET_DELAY;
    }
}
