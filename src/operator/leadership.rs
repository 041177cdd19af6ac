//! Runs the election on a thread of its own, where no reconciler can delay a renewal of the Lease.

use std::{convert::Infallible, time::Duration};

use anyhow::{Error, Result, anyhow};
use tokio::sync::{oneshot, watch};
use tracing::{Instrument, info_span, warn};

use super::{Context, Tasks};
use crate::cluster::{self, lease::Election};

const CALL_DEADLINE: Duration = Duration::from_secs(3);
/// This is far longer than any reconciler keeps the main thread busy.
const HANG: Duration = Duration::from_mins(1);

pub struct Leadership {
    pub is_leader: watch::Receiver<bool>,
    /// The pod of the replica that leads, if that is another.
    pub leader: watch::Receiver<Option<String>>,
    resign: oneshot::Sender<()>,
    resigned: oneshot::Receiver<()>,
}

impl Leadership {
    pub fn start(context: &Context, tasks: &mut Tasks) -> Result<Self> {
        let (announce, is_leader) = watch::channel(false);
        let ((resign, told_to_resign), (finish, resigned)) = (oneshot::channel(), oneshot::channel());
        let (heartbeat, heartbeats) = watch::channel(());
        tasks.spawn("heartbeat", beat(heartbeat));
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        // A client's connections are driven by the runtime in which it is made.
        let entered = runtime.enter();
        let mut election = Election::new(
            cluster::connect(&context.cluster, CALL_DEADLINE)?,
            &context.installation,
            &context.instance,
        );
        drop(entered);
        let leader = election.other_leader.subscribe();
        let campaign = async move {
            tokio::select! {
                never = election.campaign(&announce) => match never {},
                _ = told_to_resign => {}
                () = stalled(heartbeats) => warn!("the reconcilers have hung, so this replica gives up the Lease"),
            }
            election.resign().await.unwrap_or_else(|error| warn!("can't hand the Lease over: {error}"));
            finish.send(()).ok();
        };
        let campaign = campaign.instrument(info_span!("task", task = "lease"));
        std::thread::Builder::new().name("lease".into()).spawn(move || runtime.block_on(campaign))?;
        Ok(Self { is_leader, leader, resign, resigned })
    }

    /// Runs the tasks that `start` spawns whenever this replica leads. Returns only if one of them fails.
    pub async fn lead(&mut self, start: impl Fn() -> Tasks) -> Error {
        while self.is_leader.wait_for(|leads| *leads).await.is_ok() {
            let mut reconcilers = start();
            tokio::select! {
                biased;
                changed = self.is_leader.changed() => if changed.is_err() { break },
                failure = reconcilers.failure() => return failure,
            }
        }
        anyhow!("the task `lease` has failed")
    }

    /// Lets another replica take over at once. The reconcilers have stopped, as `lead` borrows `self`.
    pub async fn resign(self) {
        self.resign.send(()).ok();
        self.resigned.await.ok();
    }
}

async fn beat(heartbeat: watch::Sender<()>) -> Infallible {
    loop {
        tokio::time::sleep(HANG / 6).await;
        heartbeat.send_replace(());
    }
}

/// Returns when the main thread has hung. It takes two timeouts in a row, since suspending the machine can cause one.
async fn stalled(mut heartbeats: watch::Receiver<()>) {
    let mut silences = 0;
    while silences < 2 {
        let is_alive = matches!(tokio::time::timeout(HANG / 2, heartbeats.changed()).await, Ok(Ok(())));
        silences = if is_alive { 0 } else { silences + 1 };
    }
}
