//! Long-running jobs, each with a name and a span. None should ever end, so one that does stops the replica.

use std::{collections::HashMap, convert::Infallible};

use actix_web::dev::{Server, ServerHandle};
use anyhow::{Error, Result, anyhow};
use tokio::task::{Id, JoinSet};
use tracing::{Instrument, info_span};

/// Dropping it stops the jobs.
#[derive(Default)]
pub struct Tasks {
    running: JoinSet<Error>,
    names: HashMap<Id, &'static str>,
    servers: Vec<ServerHandle>,
}

impl Tasks {
    pub fn spawn(&mut self, name: &'static str, job: impl Future<Output = Infallible> + 'static) {
        self.spawn_fallible(name, async { match job.await {} });
    }

    /// Spawns a job that returns only to say why it has failed.
    pub fn spawn_fallible(&mut self, name: &'static str, job: impl Future<Output = Error> + 'static) {
        let task = self.running.spawn_local(job.instrument(info_span!(parent: None, "task", task = name)));
        self.names.insert(task.id(), name);
    }

    pub fn serve(&mut self, name: &'static str, server: Server) {
        self.servers.push(server.handle());
        self.spawn_fallible(name, async {
            server.await.map_or_else(Error::from, |()| anyhow!("it was stopped"))
        });
    }

    /// Waits until a job ends or panics, and says which.
    pub async fn failure(&mut self) -> Error {
        let (id, cause) = match self.running.join_next_with_id().await {
            Some(Ok(ended)) => ended,
            Some(Err(panic)) => (panic.id(), panic.into()),
            None => std::future::pending().await,
        };
        cause.context(format!("the task `{}` has failed", self.names.get(&id).unwrap_or(&"")))
    }

    /// Runs `work`, unless a job fails first.
    pub async fn during<T>(&mut self, work: impl Future<Output = T>) -> Result<T> {
        tokio::select! {
            biased;
            failure = self.failure() => Err(failure),
            done = work => Ok(done),
        }
    }

    /// Finishes the requests that are under way.
    pub async fn stop(self) {
        futures::future::join_all(self.servers.iter().map(|server| server.stop(true))).await;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_panic_is_reported_with_the_name_of_its_task() {
        let supervise = async {
            let mut tasks = Tasks::default();
            tasks.spawn("steady", std::future::pending());
            tasks.spawn("faulty", async { panic!("out of bounds") });
            tasks.during(std::future::pending::<()>()).await
        };
        let failure = format!("{:#}", tokio::task::LocalSet::new().run_until(supervise).await.unwrap_err());
        assert!(failure.contains("`faulty` has failed") && failure.contains("out of bounds"), "{failure}");
    }
}
