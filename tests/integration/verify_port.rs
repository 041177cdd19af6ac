//! `gatehouse.dev/verify-port`, with an app that reads its files once. `tests/e2e` has the same with nginx.

use std::{io::Write, net::TcpListener};

use serde_json::json;

use crate::{
    local_pod::LocalPod,
    support::{
        assert_has, eventually, has,
        kube::{annotated, assert_refused, at, pod},
        process::{Daemon, tool},
        site::Site,
        until,
    },
};

const VERIFY: (&str, &str) = ("gatehouse.dev/verify-port", "16379");

#[test]
fn a_closed_port_a_port_without_tls_and_an_old_certificate_are_each_reported_as_that() {
    let (site, operator) = Site::start("config: {minCertLifetime: 1m}");
    for (other, reason) in [
        ("autocert.step.sm/bootstrapper-only", "the check needs the renewer"),
        ("gatehouse.dev/trust-only", "no certificate to check"),
    ] {
        let pod = annotated(pod("refused", "localhost"), &[VERIFY, (other, "true")]);
        assert_refused(site.create(&at("shop", "pods"), &pod), 403, &[reason]);
    }
    let db = LocalPod::create(
        &site,
        &annotated(pod("db", "db.shop.svc"), &[VERIFY, ("autocert.step.sm/duration", "5m")]),
    );
    // The app listens on the pod's address alone.
    site.patch(&format!("{}/status", db.path()), &json!({"status": {"podIP": site.plane.address}})).unwrap();
    let address = format!("{}:{}", site.plane.address, VERIFY.1);
    site.ca();
    db.sync_volume();
    let agent = db.renewer();
    site.await_event("shop", "VerifyPortClosed", &["port 16379 is closed"]);

    let plain = TcpListener::bind(&address).unwrap();
    plain.set_nonblocking(true).unwrap();
    let mut connections = Vec::new();
    until("a report on the port", || {
        if let Ok((mut connection, _)) = plain.accept() {
            connection.write_all(b"-ERR unknown command\r\n").unwrap();
            connections.push(connection);
        }
        !site.events("shop", "VerifyPortNotTLS").is_empty()
    });
    drop(plain);

    // With TLS 1.2, a server that rejects the client's certificate fails the handshake itself.
    let serve = || {
        let [cert, key] = ["site.crt", "site.key"].map(|name| db.certs.path(name));
        let demands = ["-tls1_2", "-Verify", "1", "-verify_return_error", "-www"];
        Daemon::start(
            tool("openssl")
                .args(["s_server", "-accept", &address, "-cert", &cert, "-key", &key])
                .args(demands),
        )
    };
    let await_served = || {
        eventually("the app's certificate", || {
            has(
                site.gatehouse(&["status", "shop/db"]).unwrap_or_else(|it| it),
                &["port 16379 serves this certificate"],
            )
        });
    };
    let app = serve();
    await_served();

    agent.signal(rustix::process::Signal::HUP);
    site.await_event(
        "shop",
        "CertificateNotServed",
        &["port 16379 serves the certificate with serial", "which expires at"],
    );
    until("the metric", || operator.metric(r#"gatehouse_pod_certificates{state="not_served"}"#) == 1);
    assert_has(site.gatehouse(&["list", "-n", "shop"]).unwrap(), &["NotServed", "make the app reload"]);
    drop(app);
    let _app = serve();
    await_served();
}
