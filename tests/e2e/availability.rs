//! Replicas come and go, and users don't notice.

use serde_json::json;

use crate::{
    pods::VALUES,
    support::{
        cluster::Cluster,
        eventually, has,
        kube::{Refusal, annotated, assert_refused, with},
        openssl::{self, Pair},
        space::{IDLE, Space, app, gated, running},
        text,
        traffic::without_failure,
        until,
    },
};

/// Creates an annotated pod that never runs, and checks that it got its token.
pub fn admit(cluster: &Cluster, space: &Space<'_>) -> Result<(), String> {
    let pod =
        with(gated(app("", "localhost")), &json!({"metadata": {"name": null, "generateName": "load-"}}));
    let explain = |refusal: Refusal| refusal.message;
    let admitted = cluster.create(&space.at("pods"), &pod).map_err(explain)?;
    cluster.delete(&space.at(&format!("pods/{}", text(&admitted["metadata"]["name"])))).map_err(explain)?;
    has(admitted, &["STEP_TOKEN"])
}

#[test]
fn a_rolling_restart_fails_no_admission_and_no_renewal() {
    let cluster = Cluster::alone(VALUES);
    let space = cluster.space("rolling");
    space.run(&annotated(app("short", "localhost"), &[("autocert.step.sm/duration", "6s")]));
    // The test renews for this pod. A renewer would take that for a theft, and supersede its certificate.
    space.run(&annotated(app("long", "localhost"), &[("autocert.step.sm/bootstrapper-only", "true")]));
    let held = Pair { key: space.read("long", "site.key"), pem: space.read("long", "site.crt") };
    let (authority, leader) = (cluster.authority(&space), cluster.leader());

    let restart = || {
        cluster.kubectl(&["-n", "gatehouse", "rollout", "restart", "deployment/gatehouse"]).unwrap();
        cluster.await_rollout();
    };
    without_failure(
        || admit(&cluster, &space),
        || without_failure(|| authority.renew(&held).map(drop), restart),
    );
    assert_ne!(cluster.leader(), leader);
    let log = space.logs("short", "gatehouse-renewer");
    assert!(log.contains("got a certificate") && !log.contains("can't"), "{log}");
}

#[test]
fn with_every_replica_down_pods_keep_their_certificates_and_the_operator_can_start() {
    let cluster = Cluster::alone(VALUES);
    let space = cluster.space("outage");
    space.run(&app("long", "localhost"));
    space.run(&annotated(app("short", "localhost"), &[("autocert.step.sm/duration", "6s")]));
    cluster.scale(0);

    assert_refused(
        cluster.create(&space.at("pods"), &app("new", "localhost")),
        500,
        &["failed calling webhook"],
    );
    space.run(&running(app("plain", ""), IDLE));
    assert_eq!(space.read("long", "site.crt"), space.first_chain("long"));
    let verify = || openssl::verify(&space.read("short", "site.crt"), &cluster.bundle("outage"));
    until("the expiry", || verify().is_err_and(|why| why.contains("expired")));
    eventually("the cause", || {
        has(space.describe(), &["can't get a certificate", "gatehouse.gatehouse.svc"])
    });

    cluster.scale(2);
    eventually("a new certificate", verify);
    assert_eq!(space.get("short")["status"]["containerStatuses"][0]["restartCount"], 0);
}
