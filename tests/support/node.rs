//! Changes to the cluster of `hack/node`. The test must have the cluster alone.

use std::path::PathBuf;

use serde_json::{Value, json};

use super::{
    cluster::Cluster,
    kube::{at, with},
    kubernetes, text, until,
};

/// A file in the state of `hack/node`.
pub fn file(name: &str) -> PathBuf {
    PathBuf::from(std::env::var("GATEHOUSE_TEST_NODE").unwrap()).with_file_name(name)
}

/// One of the commands of `hack/node tell`.
pub fn tell(command: &str) {
    std::fs::write(file("commands"), format!("{command}\n")).unwrap();
    assert_eq!(std::fs::read_to_string(file("answers")).unwrap(), "ok\n");
}

/// The kubelet keeps pods' keys in memory alone, so afterwards it asks for every certificate again.
pub fn restart_kubelet(flags: &str) {
    tell(&format!("kubelet {} {flags}", kubernetes()));
}

pub fn on(node: &str, pod: Value) -> Value {
    with(pod, &json!({"spec": {"nodeSelector": {"kubernetes.io/hostname": node}}}))
}

/// The node `second`, for as long as this lives.
pub struct SecondNode;

impl SecondNode {
    pub fn start(version: &str) -> Self {
        tell(&format!("start-second {version}"));
        Self
    }

    /// Leaves the leader on `node` and the other replica on the other node. Returns the replica on the second node.
    pub fn spread(cluster: &Cluster, node: &str) -> String {
        let node_of = |pod: &Value| text(&pod["spec"]["nodeName"]).to_owned();
        until("the replicas to spread", || {
            let (leader, replicas) = (cluster.leading_pod(), cluster.replicas());
            let is_spread = node_of(&replicas[0]) != node_of(&replicas[1]);
            let is_done = is_spread && node_of(&leader) == node;
            if !is_done {
                cluster
                    .delete(&at("gatehouse", &format!("pods/{}", text(&leader["metadata"]["name"]))))
                    .unwrap();
                cluster.await_rollout();
            }
            is_done
        });
        let replicas = cluster.replicas();
        text(&replicas.iter().find(|pod| node_of(pod) == "second").unwrap()["metadata"]["name"]).into()
    }
}

impl Drop for SecondNode {
    fn drop(&mut self) {
        tell("stop-second");
    }
}
