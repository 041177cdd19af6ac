//! One replica of the operator, as a local process.

use std::ops::{Deref, DerefMut};

use reqwest::blocking::Client;

use super::{
    eventually,
    kube::{Answer, send},
    process::Daemon,
    proxy::Proxy,
    until,
};

pub struct Operator {
    pub process: Daemon,
    /// Its way to the API server.
    pub link: Proxy,
    pub webhooks: String,
    pub authority: String,
    pub probes: String,
    pub http: Client,
}

impl Operator {
    pub fn probe(&self, path: &str) -> Answer {
        send(self.http.get(format!("http://{}{path}", self.probes)))
    }

    #[track_caller]
    pub fn ready(self) -> Self {
        eventually("the operator to be ready", || self.probe("/readyz"));
        self
    }

    /// A series that has not appeared yet counts as 0.
    pub fn metric(&self, series: &str) -> u64 {
        let page = self.probe("/metrics").unwrap();
        super::text(&page)
            .lines()
            .find_map(|line| line.strip_prefix(series)?.strip_prefix(' ')?.parse().ok())
            .unwrap_or(0)
    }

    pub fn leads(&self) -> bool {
        self.metric("gatehouse_leader") == 1
    }

    #[track_caller]
    pub fn await_lead(&self) {
        until("the replica to lead", || self.leads());
    }

    /// Stops it as a rollout does, which hands the Lease over.
    #[track_caller]
    pub fn stop(mut self) {
        self.signal(rustix::process::Signal::TERM);
        assert!(self.await_exit().success());
    }

    #[track_caller]
    pub fn assert_fails_with(mut self, parts: &[&str]) {
        assert!(!self.await_exit().success());
        super::assert_has(self.log(), parts);
    }
}

impl Deref for Operator {
    type Target = Daemon;

    fn deref(&self) -> &Daemon {
        &self.process
    }
}

impl DerefMut for Operator {
    fn deref_mut(&mut self) -> &mut Daemon {
        &mut self.process
    }
}
