//! What the kernel says about a process.

use std::{fs, time::Duration};

use serde_json::Value;

use crate::support::{
    cluster::{Cluster, ctr},
    text,
};

pub struct Process(pub u32);

impl Process {
    /// The only replica.
    pub fn operator(cluster: &Cluster) -> Self {
        let [replica] = &cluster.replicas()[..] else { panic!("install with `replicaCount: 1`") };
        Self::of(&replica["status"]["containerStatuses"][0])
    }

    pub fn of(container_status: &Value) -> Self {
        let id = text(&container_status["containerID"]).trim_start_matches("containerd://");
        let tasks = ctr(&["tasks", "list"]).unwrap();
        let pid = tasks.lines().find_map(|line| line.strip_prefix(id)?.split_whitespace().next());
        Self(pid.unwrap().parse().unwrap())
    }

    /// User and system time of all threads while `work` runs, for each of its `count` requests.
    pub fn cpu_per(&self, count: usize, work: impl FnOnce()) -> Duration {
        let before = self.cpu();
        work();
        self.cpu().checked_sub(before).unwrap() / u32::try_from(count).unwrap()
    }

    /// A size in `/proc/PID/status`, such as `VmRSS`.
    pub fn mebibytes(&self, field: &str) -> f64 {
        self.status(field) / 1024.0
    }

    pub fn status(&self, field: &str) -> f64 {
        let status = fs::read_to_string(format!("/proc/{}/status", self.0)).unwrap();
        let value = status.lines().find_map(|line| line.strip_prefix(field)?.strip_prefix(':'));
        value.unwrap().trim_end_matches("kB").trim().parse().unwrap()
    }

    /// In ticks of 10 ms, so a measurement should take a good part of a second.
    fn cpu(&self) -> Duration {
        let stat = fs::read_to_string(format!("/proc/{}/stat", self.0)).unwrap();
        let times = stat.rsplit(") ").next().unwrap().split(' ').skip(11).take(2);
        Duration::from_millis(10) * times.map(|ticks| ticks.parse::<u32>().unwrap()).sum()
    }
}
