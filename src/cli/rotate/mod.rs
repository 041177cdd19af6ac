//! `gatehouse ca rotate`

mod plan;
mod restart;

use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use jiff::Timestamp;
use tokio::time::{Instant, sleep};

use self::plan::RotationPlan;
use super::{print, target::Target};
use crate::{
    ca::{
        SignerSource, Stored,
        notes::Note,
        orders::{self, OrderRefusal},
        rotation::Schedule,
    },
    cluster::{Retry, Retryable, installed::Installed},
    config::{Config, InvalidValue, duration},
    issuer::store::CaStore,
    text::message,
};

const HELP: &str = "\
Examples:
  gatehouse ca rotate --within 15m --dry-run
  gatehouse ca rotate --within 15m --restart
  gatehouse ca rotate --intermediate

The operator does the work. It publishes the new root, signs with it once pods trust it, and then removes the old one.
Without --within, each stage lasts until every earlier certificate has expired.
Follow the progress with `gatehouse status`.";

#[derive(clap::Args)]
#[command(after_help = HELP)]
#[expect(clippy::struct_excessive_bools, reason = "they are flags")]
pub struct RotateArgs {
    /// Be done within this time, and end each stage as soon as everyone has followed; apps must reload or be restarted
    #[arg(long, value_name = "DURATION", value_parser = window)]
    within: Option<Duration>,
    /// Change nothing; print how long it would take, and which pods can't follow by themselves
    #[arg(long)]
    dry_run: bool,
    /// Stay until it is done, and evict the pods that can't follow by themselves, within their disruption budgets
    #[arg(long)]
    restart: bool,
    /// Replace only the intermediate, and move every certificate to the new one; --within then only limits --restart
    #[arg(long)]
    intermediate: bool,
    /// Withdraw a new root that does not sign yet
    #[arg(long, conflicts_with_all = ["within", "restart", "intermediate"])]
    cancel: bool,
    #[command(flatten)]
    pub target: Target,
}

#[derive(Clone, Copy)]
pub struct Rotation<'a> {
    pub installed: &'a Installed,
    pub config: &'a Config,
    pub store: &'a CaStore,
    pub args: &'a RotateArgs,
}

/// It is stored in whole seconds.
fn window(text: &str) -> Result<Duration, InvalidValue> {
    let seconds = duration::parse(text).ok().map(|it| it.as_secs()).filter(|seconds| *seconds > 0);
    seconds
        .map(Duration::from_secs)
        .ok_or(InvalidValue("write a duration such as `15m` or `72h`; the largest unit is `h`"))
}

impl Rotation<'_> {
    pub async fn run(self) -> Result<()> {
        let RotateArgs { within, dry_run, restart, intermediate, cancel, .. } = *self.args;
        if cancel {
            self.order(dry_run, |stored| orders::cancel(stored, Timestamp::now())).await?;
            let verb = if dry_run { "would be" } else { "is" };
            return Ok(print(format!(
                "The new root {verb} withdrawn, and the current one keeps signing.\n"
            ))?);
        }
        let before = self.load().await?;
        if restart && within.is_none() && !intermediate {
            ensure!(
                before.deadline.is_some() || before.intermediate_goal().is_some(),
                "--restart needs --within or --intermediate, unless one of the two is under way"
            );
            return self.finish(&before, before.deadline.is_some()).await;
        }
        let schedule = Schedule::workload(self.config);
        let order = |stored: &mut Stored| {
            if intermediate {
                orders::replace_intermediate(stored).map(|()| true)
            } else {
                orders::rotate(&schedule, stored, within, Timestamp::now())
            }
        };
        if restart {
            // Past the switch there is no way back, so a missing right has to show before anything starts.
            let (planned, _) = self.order(true, order).await?;
            self.check_rights(&RotationPlan::make(self, &planned, !intermediate).await?).await?;
        }
        let (after, is_new) = self.order(dry_run, order).await?;
        match (dry_run, intermediate, is_new) {
            (true, ..) => print("This is a dry run, and changes nothing.\n")?,
            (_, true, _) => {}
            (.., true) => print("Rotation started: a new root is being published.\n")?,
            (.., false) => print("A rotation is already under way.\n")?,
        }
        if intermediate && !self.await_intermediate(&after).await? {
            return Ok(());
        }
        self.finish(&after, !intermediate).await
    }

    async fn finish(self, stored: &Stored, is_root: bool) -> Result<()> {
        let outcome = if self.args.dry_run { "nothing was changed" } else { "the operator carries on" };
        let plan = RotationPlan::make(self, stored, is_root)
            .await
            .with_context(|| format!("{outcome}, but the pods can't be surveyed"))?;
        print(plan.to_string())?;
        if self.args.restart && !self.args.dry_run {
            self.restart_until_done(stored, is_root).await
        } else {
            Ok(())
        }
    }

    async fn load(self) -> Result<Stored> {
        self.store
            .load()
            .await?
            .with_context(|| format!("{} does not exist; restore it from a backup", self.store))
    }

    /// Returns what is stored afterward, or would be.
    async fn order<T>(
        self,
        is_dry_run: bool,
        order: impl Fn(&mut Stored) -> Result<T, OrderRefusal>,
    ) -> Result<(Stored, T)> {
        loop {
            let secret = self.store.get().await?;
            let secret =
                secret.with_context(|| format!("{} does not exist; restore it from a backup", self.store))?;
            let before = self.store.decode(&secret)?;
            let mut after = before.clone();
            let outcome = order(&mut after)?;
            if !is_dry_run && after != before {
                match self.store.write(Some(secret), &after).await {
                    Err(error) if error.retry() == Retry::AtOnce => continue,
                    written => written?,
                }
            }
            return Ok((after, outcome));
        }
    }

    /// Returns whether there is a new intermediate to move to, or would be one.
    async fn await_intermediate(self, Stored { ca, .. }: &Stored) -> Result<bool> {
        let old = ca.signer.issuing_cert().context("there is no intermediate")?;
        let next_step = match ca.signer.source() {
            Some(SignerSource::Imported) => Some(
                "have the new CSR from `gatehouse ca request` signed, and run `gatehouse ca import`".into(),
            ),
            Some(SignerSource::Supplied(name)) => {
                Some(format!("put an intermediate with a new key in Secret `{name}`"))
            }
            _ => None,
        };
        let deadline = Instant::now() + Duration::from_mins(1);
        while next_step.is_none() && !self.args.dry_run {
            let stored = self.load().await?;
            if stored.ca.signer.issuing_cert() != Some(old)
                || stored.ca.newest().roots() != ca.newest().roots()
            {
                print("A new intermediate is issued.\n")?;
                break;
            }
            if Instant::now() >= deadline {
                let why = stored
                    .notes
                    .get(Note::Problem)
                    .unwrap_or("the operator has not answered within a minute");
                bail!("there is no new intermediate yet, and the request stands: {}", message(&why));
            }
            sleep(Duration::from_millis(200)).await;
        }
        if let Some(step) = &next_step {
            print(format!("The old intermediate signs until you {step}.\n"))?;
        }
        print(format!(
            "Every certificate moves to the new intermediate, and those from the old one stop being credentials for a renewal.\n\
             Peers still accept whatever the old intermediate signs, until it expires at {} or its root is removed. \
             If its key was stolen, replace the root too.\n",
            old.not_after
        ))?;
        Ok(next_step.is_none() || self.args.dry_run)
    }
}
