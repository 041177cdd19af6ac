//! A cluster with two nodes, one of which is drained, cut off, or asks for what is not its own.

use serde_json::{Value, json};

use crate::{
    availability::admit,
    pods::VALUES,
    support::{
        assert_has,
        cluster::Cluster,
        eventually, has,
        kube::{ENROLLMENT, LEASE, MUTATING, annotated, at, with},
        kubelet::{api_version, request},
        kubernetes,
        node::{self, SecondNode, on},
        openssl,
        process::{feed, tool},
        space::{app, is_ready},
        text,
        traffic::without_failure,
        until,
    },
};

/// When the API server carried out each write by that replica to the operator's own objects.
fn writes_by(replica: &str) -> Vec<jiff::Timestamp> {
    let log = std::fs::read_to_string(node::file("log/audit.log")).unwrap();
    let entries =
        log.lines().filter(|line| line.contains(replica)).map(|line| line.parse::<Value>().unwrap());
    let done = entries.filter(|it| it["responseStatus"]["code"].as_u64() < Some(300));
    done.map(|it| text(&it["stageTimestamp"]).parse().unwrap()).collect()
}

#[test]
fn with_the_leaders_node_cut_off_the_other_replica_does_everything_and_the_old_leader_writes_nothing() {
    let (cluster, _second) = (Cluster::empty(), SecondNode::start(&kubernetes()));
    cluster.upgrade(VALUES);
    let (old, space) = (SecondNode::spread(&cluster, "second"), cluster.space("cut-off"));
    let (old_path, old_leader) = (at("gatehouse", &format!("pods/{old}")), cluster.leader());
    space.run(&on("node", annotated(app("short", "localhost"), &[("autocert.step.sm/duration", "30s")])));

    // The leader still hears of this, so its repair is on the way when the last packet gets through.
    node::tell("mute-second");
    cluster.delete(&at("gatehouse", "configmaps/gatehouse-ca-bundle")).unwrap();
    node::tell("cut-off-second");
    cluster.await_event("gatehouse", "ReplicaUnreachable", &[&old, "node second"]);
    assert!(!is_ready(&cluster.get(&old_path).unwrap()));
    // Each connection that the API server has kept open to that replica fails one call.
    eventually("only good connections", || (0..10).try_for_each(|_| admit(&cluster, &space)));
    until("the other replica to lead", || cluster.leader() != old_leader);
    let taken_at: jiff::Timestamp =
        text(&cluster.get(LEASE).unwrap()["spec"]["acquireTime"]).parse().unwrap();
    for mode in ["tokenSecret", "serviceAccount", "podCertificate"] {
        space.run(&on("node", annotated(app(&mode.to_lowercase(), "localhost"), &[(ENROLLMENT, mode)])));
        space.first_chain(&mode.to_lowercase());
    }
    let before = space.read("short", "site.crt");
    until("a renewal", || space.read("short", "site.crt") != before);
    openssl::verify(&space.read("short", "site.crt"), &cluster.bundle("cut-off")).unwrap();

    // The old leader will hear of this, and must leave it to the new one.
    cluster.delete(MUTATING).unwrap();
    cluster.await_object(MUTATING);
    node::tell("reconnect-second");
    until("the replica to be back", || is_ready(&cluster.get(&old_path).unwrap()));
    eventually("its log", || has(cluster.kubectl(&["-n", "gatehouse", "logs", &old])?, &["lost the Lease"]));
    eventually("a healthy installation", || cluster.gatehouse(&["status"]));
    assert!(writes_by(&old).into_iter().max().unwrap() < taken_at);
    let blamed = cluster.events("gatehouse", "ReplicaUnreachable");
    assert!(blamed.iter().all(|event| event.to_string().contains("node second")), "{blamed:#?}");
}

#[test]
fn draining_either_node_fails_no_admission() {
    let (cluster, _second) = (Cluster::empty(), SecondNode::start(&kubernetes()));
    cluster.upgrade(VALUES);
    let space = cluster.space("drains");
    // The second drain finds both replicas on its node.
    let drains = || {
        for node in ["second", "node"] {
            let drained =
                cluster.kubectl(&["drain", node, "--force", "--delete-emptydir-data", "--timeout=2m"]);
            cluster.kubectl(&["uncordon", node]).unwrap();
            drained.unwrap();
        }
        cluster.await_rollout();
    };
    SecondNode::spread(&cluster, "second");
    without_failure(|| admit(&cluster, &space), drains);
    assert!(cluster.replicas().iter().all(|pod| pod["spec"]["nodeName"] == "second"));
}

#[test]
fn a_node_cannot_get_the_certificate_of_another_nodes_pod() {
    let (cluster, _second) = (Cluster::empty(), SecondNode::start(&kubernetes()));
    cluster.upgrade("config: {enrollment: podCertificate}");
    let space = cluster.space("theirs");
    let [own, other] = ["second", "node"].map(|node| space.run(&on(node, app(node, "localhost"))));
    let uid = |path: &str| cluster.get(path).unwrap()["metadata"]["uid"].take();
    let ask_as_second = |pod: &Value, node: &str| {
        let spec = json!({"nodeName": node, "nodeUID": uid(&format!("/api/v1/nodes/{node}")),
            "serviceAccountUID": uid(&space.at("serviceaccounts/default"))});
        let version = format!("certificates.k8s.io/{}", api_version());
        let request = with(
            request(pod),
            &json!({"apiVersion": version, "kind": "PodCertificateRequest", "spec": spec}),
        );
        let mut kubectl = tool("kubectl");
        kubectl.arg("--kubeconfig").arg(node::file("second/kubelet.kubeconfig"));
        feed(kubectl.args(["-n", "theirs", "create", "-f", "-"]), request.to_string())
    };
    ask_as_second(&own, "second").unwrap();
    assert_has(ask_as_second(&other, "node").unwrap_err(), &["is not the requesting node"]);
    assert_has(ask_as_second(&other, "second").unwrap_err(), &["is not running on node"]);
}
