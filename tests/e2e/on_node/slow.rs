//! What takes too long for CI. `make test TIERS=slow` runs it.

use std::time::Duration;

use crate::support::{
    assert_has,
    cluster::Cluster,
    eventually, eventually_within, has,
    kube::{ENROLLMENT, annotated},
    mtls,
    node::{SecondNode, on, tell},
    openssl,
    space::{CERTS, IDLE, app, running},
};

const DURATION: &str = "autocert.step.sm/duration";
const SERVE_V1BETA1: &str = "--runtime-config=certificates.k8s.io/v1beta1=true";

/// Needs a cluster that starts at Kubernetes 1.34.
#[test]
fn a_cluster_upgrade_loses_no_certificate_and_status_says_what_kubernetes_stops() {
    let cluster = Cluster::alone("config: {minCertLifetime: 5s}");
    let space = cluster.space("skew");
    let with_mode =
        |name: &str, mode| annotated(app(name, &format!("{name}.skew.svc")), &[(ENROLLMENT, mode)]);
    let server = mtls::serve(&space, with_mode("server", "podCertificate"));
    mtls::connect(&space, with_mode("client", "serviceAccount"), &server);
    for (name, mode) in [("token", "tokenSecret"), ("account", "serviceAccount")] {
        space.run(&annotated(with_mode(name, mode), &[(DURATION, "3m")]));
    }
    let chain = |pod| eventually("the files", || space.try_read(pod, "site.crt"));
    let assert_all_valid = || {
        for pod in ["server", "client", "token", "account"] {
            openssl::verify(&chain(pod), &cluster.bundle("skew")).unwrap();
        }
    };
    // A kubelet that restarts asks for every certificate again, as it does at a renewal.
    let renew_with = |kubelet: &str| {
        let before = chain("server");
        tell(&format!("kubelet {kubelet}"));
        eventually("a new certificate", || (chain("server") != before).then_some(()).ok_or(kubelet));
        assert_all_valid();
    };
    cluster.await_status(&["warning  kubelets", "Kubernetes 1.35 drops v1alpha1"]);

    let old_node = SecondNode::start("1.33.4");
    let pod = on("second", with_mode("unlucky", "podCertificate"));
    space.run(&running(pod, IDLE));
    assert_eq!(space.exec("unlucky", &format!("ls {CERTS}")).unwrap(), "root.crt\n");
    cluster.await_status(&["start without their key and certificate on second", "affects skew/unlucky"]);
    assert_has(cluster.gatehouse(&["status", "skew/unlucky"]).unwrap_err(), &["older than 1.34"]);
    drop(old_node);

    cluster.kubectl(&["delete", "podcertificaterequests", "--all-namespaces", "--all"]).unwrap();
    tell("control-plane 1.35.4");
    cluster.await_status(&[
        "can't start or renew on node, where the kubelet uses v1alpha1",
        "affects skew/server",
    ]);
    assert_all_valid();
    renew_with("1.35.4");

    tell("control-plane 1.37.2");
    cluster.await_status(&["can't start or renew on node", SERVE_V1BETA1]);
    tell(&format!("control-plane 1.37.2 {SERVE_V1BETA1}"));
    cluster.await_status(&["keep serving v1beta1, which the kubelet uses on node"]);
    renew_with("1.35.4");
    space.run(&with_mode("between", "podCertificate"));
    renew_with("1.37.2");
    tell("control-plane 1.37.2");
    renew_with("1.37.2");

    eventually("a healthy cluster", || {
        has(cluster.gatehouse(&["status"])?, &["served at v1, and every kubelet"])
    });
    for pod in ["server", "client", "token", "account", "between"] {
        space.await_started(pod);
    }
    mtls::assert_no_failure(&space, "client");
}

#[test]
fn the_kubelet_renews_on_its_own_schedule_before_the_certificate_is_overdue() {
    let cluster = Cluster::alone("config: {enrollment: podCertificate}");
    let space = cluster.space("schedule");
    space.run(&annotated(app("web", "localhost"), &[(DURATION, "1h")]));
    let (first, first_key) = (space.first_chain("web"), space.read("web", "site.key"));
    let renewed = eventually_within(Duration::from_mins(50), "a renewal", || {
        Some(space.read("web", "site.crt")).filter(|chain| *chain != first).ok_or("not yet")
    });
    openssl::verify(&renewed, &cluster.bundle("schedule")).unwrap();
    let key = space.read("web", "site.key");
    assert!(key != first_key && openssl::is_key_of(&key, &renewed));
    assert_eq!(cluster.events("schedule", "RenewalOverdue").len(), 0);
    space.await_started("web");
}
