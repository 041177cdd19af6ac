//! A real step-ca as the issuer, set up through the chart's values.

use serde_json::json;

use crate::support::{
    cluster::{Cluster, NODE_ADDRESS},
    kube::annotated,
    openssl,
    process::Daemon,
    space::app,
    step_ca::StepCa,
    until,
};

fn start_step_ca(cluster: &Cluster) -> (StepCa, Daemon) {
    let step_ca = StepCa::init(NODE_ADDRESS, 9443);
    let process = step_ca.start();
    cluster.kubectl(&["create", "namespace", "gatehouse"]).ok();
    // It is no part of an installation, so another test's may still be there.
    cluster
        .kubectl(&["-n", "gatehouse", "delete", "secret", "step-ca-password", "--ignore-not-found"])
        .unwrap();
    step_ca.store_password(cluster);
    (step_ca, process)
}

#[test]
fn pods_get_and_renew_step_cas_certificates_in_both_modes() {
    let cluster = Cluster::empty();
    let (step_ca, _process) = start_step_ca(&cluster);
    let space = cluster.space("step");
    for (name, enrollment) in [("direct", "tokenSecret"), ("relayed", "serviceAccount")] {
        cluster.upgrade(&step_ca.values(json!({"enrollment": enrollment, "minCertLifetime": "5s"})));
        space.run(&annotated(app(name, "web.step.svc"), &[("autocert.step.sm/duration", "9s")]));
        let first = space.first_chain(name);
        until("a renewal", || space.read(name, "site.crt") != first);
        openssl::verify(&space.read(name, "site.crt"), &step_ca.api.roots).unwrap();
        // The first certificate always comes through the operator.
        assert_eq!(cluster.metric("gatehouse_issuances_total") > 1.0, name == "relayed");
    }
}

/// Needs Kubernetes 1.37.
#[test]
fn step_ca_signs_the_kubelets_request() {
    let cluster = Cluster::empty();
    let (step_ca, _process) = start_step_ca(&cluster);
    cluster.upgrade(&step_ca.values(json!({"enrollment": "podCertificate"})));
    let space = cluster.space("step-kubelet");
    for (name, duration) in [("day", "24h"), ("hour", "1h")] {
        let pod = space.run(&annotated(app(name, "localhost"), &[("autocert.step.sm/duration", duration)]));
        assert!(pod["spec"]["initContainers"].is_null());
        openssl::verify(&space.first_chain(name), &step_ca.api.roots).unwrap();
    }
}
