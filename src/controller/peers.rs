//! Takes a replica out of the Service as soon as its node is lost.
//!
//! The webhooks fail closed, and Kubernetes takes most of a minute to give up on a node. Until then, the API server sends
//! some of its calls there. So each replica probes the others, and does what the node controller would do later: it marks a
//! silent one as not ready. If that was wrong, the kubelet puts it right within seconds.

use std::{
    collections::HashMap,
    convert::Infallible,
    io::ErrorKind,
    net::SocketAddr,
    time::{Duration, Instant},
};

use futures::{StreamExt, future::join_all};
use k8s_openapi::api::core::v1::Pod;
use kube::{Api, Client, api::Patch};
use serde_json::json;
use tokio::{
    net::TcpStream,
    time::{sleep, timeout},
};
use tracing::warn;

use crate::{
    cluster::{
        ClusterError,
        api::{
            index::{Index, Key},
            patch, watch,
        },
        events::Events,
        pods,
    },
    wellknown::Installation,
};

const INTERVAL: Duration = Duration::from_secs(1);
/// The peer's kernel answers a probe, however busy the process is, so this need only outlast a few lost packets.
const SILENCE: Duration = Duration::from_secs(3);
/// If only the path between two replicas breaks, each finds the other silent. The one with the later name waits this much
/// longer, and by then finds itself marked.
const DEFERENCE: Duration = Duration::from_secs(3);

#[derive(Clone)]
struct Replica {
    node: String,
    address: SocketAddr,
    resource_version: Option<String>,
}

/// When each peer last answered. One that never has, as behind a NetworkPolicy, is not judged.
#[derive(Default)]
struct Answers(HashMap<Key, Instant>);

pub async fn run(client: Client, installation: Installation, own_pod: String, events: Events) -> Infallible {
    let (api, ready) = (Api::<Pod>::namespaced(client, &installation.namespace), Index::default());
    let ours = watch::all().fields(&format!("spec.serviceAccountName={}", installation.name));
    let follow = ready.follow(watch::objects(api.clone(), ours), |pod| Replica::if_ready(&pod)).count();
    let probe = async {
        let (own, mut answers) = (Key::new(&installation.namespace, &own_pod), Answers::default());
        loop {
            // A replica that is not ready itself must not take the last one away.
            let own_node = ready.get(&own).map(|own| own.node);
            let mut peers = ready.in_namespace(&installation.namespace);
            peers.retain(|(_, peer)| own_node.as_ref().is_some_and(|own| *own != peer.node));
            let probes = join_all(peers.iter().map(|(_, peer)| answers_a_probe(peer.address)));
            let (results, ()) = tokio::join!(probes, sleep(INTERVAL));

            for key in answers.note(&own_pod, peers.iter().map(|(key, _)| key).zip(results), Instant::now()) {
                let Some(peer) = ready.get(&key) else { continue };
                match mark_not_ready(&api, &own, &key, &peer).await {
                    Ok(false) => {}
                    Ok(true) => {
                        // If its kubelet disagrees, it stays ready.
                        answers.0.remove(&key);
                        let note = format!(
                            "replica {} on node {} does not answer, and gets no more calls",
                            key.name, peer.node
                        );
                        events.warning("ReplicaUnreachable", &note).await;
                    }
                    Err(error) => warn!("can't mark the silent replica {} as not ready: {error}", key.name),
                }
            }
        }
    };
    tokio::join!(follow, probe).1
}

impl Replica {
    fn if_ready(pod: &Pod) -> Option<Self> {
        let (spec, status) = (pod.spec.as_ref()?, pod.status.as_ref()?);
        pods::readiness(pod)?;
        let mut ports = spec.containers.iter().flat_map(|container| container.ports.iter().flatten());
        let port = ports.find(|port| port.name.as_deref() == Some("metrics"))?.container_port;
        let replica = Self {
            node: spec.node_name.clone()?,
            address: SocketAddr::new(status.pod_ip.as_ref()?.parse().ok()?, port.try_into().ok()?),
            resource_version: pod.metadata.resource_version.clone(),
        };
        pod.metadata.deletion_timestamp.is_none().then_some(replica)
    }
}

impl Answers {
    /// Takes whether each peer has answered, and returns those that have fallen silent.
    fn note<'a>(
        &mut self,
        own_pod: &str,
        results: impl Iterator<Item = (&'a Key, bool)>,
        now: Instant,
    ) -> Vec<Key> {
        let last = |(key, has_answered): (&Key, bool)| {
            Some((key.clone(), if has_answered { now } else { *self.0.get(key)? }))
        };
        self.0 = results.filter_map(last).collect();
        let patience = |key: &Key| if *key.name < *own_pod { SILENCE + DEFERENCE } else { SILENCE };
        self.0
            .iter()
            .filter(|(key, at)| now.duration_since(**at) >= patience(key))
            .map(|(key, _)| key.clone())
            .collect()
    }
}

/// A refusal is an answer too. The node is there, and its kubelet deals with the rest.
async fn answers_a_probe(address: SocketAddr) -> bool {
    let connected = timeout(INTERVAL, TcpStream::connect(address)).await;
    connected
        .is_ok_and(|stream| stream.err().is_none_or(|error| error.kind() == ErrorKind::ConnectionRefused))
}

/// Reading its own pod fails if this replica is the one that is cut off. If that has just ended, the peer answers again.
async fn mark_not_ready(api: &Api<Pod>, own: &Key, key: &Key, peer: &Replica) -> Result<bool, ClusterError> {
    let is_due =
        Replica::if_ready(&api.get(&own.name).await?).is_some() && !answers_a_probe(peer.address).await;
    if is_due {
        let condition = json!({"type": "Ready", "status": "False", "reason": "Unreachable"});
        let change = json!({"metadata": {"resourceVersion": peer.resource_version}, "status": {"conditions": [condition]}});
        api.patch_status(&key.name, &patch::params(), &Patch::Strategic(change)).await?;
    }
    Ok(is_due)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_peer_that_has_answered_before_can_fall_silent() {
        let (peer, mut answers, start) = (Key::new("gatehouse", "peer"), Answers::default(), Instant::now());
        for (seconds, answer, is_silent) in [
            (0, Some(false), false),
            (9, Some(false), false),
            (10, Some(true), false),
            (12, Some(false), false),
            (13, Some(false), true),
            (15, None, false),
            (30, Some(false), false),
        ] {
            let silent = answers.note(
                "own",
                answer.map(|it| (&peer, it)).into_iter(),
                start + Duration::from_secs(seconds),
            );
            assert_eq!(!silent.is_empty(), is_silent, "after {seconds} s");
        }
    }

    #[test]
    fn of_two_replicas_that_lose_each_other_only_one_acts_at_first() {
        let start = Instant::now();
        let finds_silent = |own, peer, after| {
            let (peer, mut answers) = (Key::new("gatehouse", peer), Answers::default());
            answers.note(own, [(&peer, true)].into_iter(), start);
            !answers.note(own, [(&peer, false)].into_iter(), start + after).is_empty()
        };
        assert!(finds_silent("a", "b", SILENCE) && !finds_silent("b", "a", SILENCE + INTERVAL));
        assert!(finds_silent("b", "a", SILENCE + DEFERENCE));
    }
}
