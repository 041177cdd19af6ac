//! `enrollment: podCertificate`, where the kubelet holds the key.

use serde_json::{Value, json};

use crate::{
    pods::assert_a_job_finishes,
    support::{
        assert_has,
        cluster::{Cluster, signal_container},
        eventually, has, items,
        kube::{ENROLLMENT, annotated, with},
        mtls,
        node::restart_kubelet,
        openssl,
        process::{run, tool},
        space::{Space, app, gated, with_container},
        text, until,
    },
    tokenless::assert_members_have_their_own_names,
};

const VALUES: &str = "config: {enrollment: podCertificate}";

fn status(cluster: &Cluster, space: &Space<'_>, pod: &str) -> Result<String, String> {
    cluster.gatehouse(&["status", &format!("{}/{pod}", space.name)])
}

/// The node is shared, so a test that fails must still put it back.
fn then_always<T>(work: impl FnOnce() -> T, undo: impl FnOnce()) -> T {
    let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(work));
    undo();
    outcome.unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}

#[test]
fn a_guaranteed_restricted_pod_gets_its_files_and_nothing_else() {
    let cluster = Cluster::shared(VALUES);
    let space = cluster.space("kubelet");
    let amounts = json!({"cpu": "50m", "memory": "32Mi"});
    let pod = with_container(app("web", "web.kubelet.svc"), &json!({"resources": {"limits": amounts}}));
    let options = [
        ("gatehouse.dev/formats", "combined-pem"),
        ("gatehouse.dev/key-type", "ec-p384"),
        ("autocert.step.sm/duration", "2h"),
    ];
    let pod = space.run(&annotated(pod, &options));
    assert_eq!(
        (&pod["spec"]["initContainers"], &pod["status"]["qosClass"]),
        (&Value::Null, &json!("Guaranteed"))
    );
    assert_eq!(cluster.list(&space.at("secrets")).len(), 0);

    let (chain, key) = (space.first_chain("web"), space.read("web", "site.key"));
    assert_eq!((openssl::sans(&chain).as_str(), openssl::lifetime(&chain)), ("DNS:web.kubelet.svc", 7200));
    assert_has(openssl::show(&chain), &["P-384"]);
    assert!(openssl::is_key_of(&key, &chain));
    assert_eq!(space.read("web", "site.pem"), key + &chain);
    assert_eq!(space.read("web", "root.crt"), cluster.bundle("kubelet"));
    assert_has(eventually("a healthy pod", || status(&cluster, &space, "web")), &["valid until"]);
    assert_has(cluster.gatehouse(&["list", "-n", "kubelet"]).unwrap(), &["web", "Valid"]);
    assert_has(cluster.gatehouse(&["renew", "kubelet/web"]).unwrap_err(), &["the kubelet renews"]);
    assert_has(cluster.gatehouse(&["status"]).unwrap(), &["every kubelet uses it"]);

    let copy = ["-n", "kubelet", "debug", "web", "--copy-to=copy", "--set-image=*=localhost/busybox:test"];
    cluster.kubectl(&[&copy[..], &["--keep-annotations", "--profile=restricted"]].concat()).unwrap();
    space.await_started("copy");
    assert_eq!(openssl::sans(&space.first_chain("copy")), "DNS:web.kubelet.svc");
}

#[test]
fn the_kubelet_makes_each_type_of_key() {
    let cluster = Cluster::shared(VALUES);
    let space = cluster.space("key-types");
    let types = [
        ("ec-p256", "P-256"),
        ("rsa-3072", "(3072 bit)"),
        ("rsa-4096", "(4096 bit)"),
        ("ed25519", "ED25519"),
    ];
    for (key_type, _) in types {
        space.create(&annotated(app(key_type, "localhost"), &[("gatehouse.dev/key-type", key_type)]));
    }
    for (key_type, shown) in types {
        assert_eq!(space.await_started(key_type)["spec"]["initContainers"], Value::Null);
        assert_has(openssl::show(&space.first_chain(key_type)), &[shown]);
    }
}

#[test]
fn a_kubelet_that_restarts_while_the_operator_is_down_leaves_running_pods_their_files() {
    let cluster = Cluster::alone(VALUES);
    let space = cluster.space("forgetful");
    let probe = json!({"readinessProbe": {"exec": {"command": ["true"]}, "periodSeconds": 1}});
    space.run(&with_container(app("web", "localhost"), &probe));
    let first = space.first_chain("web");
    let await_failed_mount = || {
        cluster.kubectl(&["-n", "forgetful", "delete", "events", "--all"]).unwrap();
        until("a failed mount", || !cluster.events("forgetful", "FailedMount").is_empty());
    };
    let container = || space.get("web")["status"]["containerStatuses"][0].take();
    cluster.scale(0);
    restart_kubelet("");
    await_failed_mount();
    assert_eq!(space.read("web", "site.crt"), first);
    assert_eq!(container()["ready"], true);

    // The kubelet starts no container of a pod whose volumes it can't set up.
    signal_container(text(&container()["containerID"]), "KILL").unwrap();
    for _ in 0..3 {
        await_failed_mount();
    }
    assert!(space.exec("web", "true").is_err());
    cluster.scale(1);
    until("a new certificate", || space.try_read("web", "site.crt").is_ok_and(|it| it != first));
}

#[test]
fn a_job_finishes_and_members_have_their_own_names() {
    let cluster = Cluster::shared(VALUES);
    assert_a_job_finishes(&cluster, &cluster.space("kubelet-job"));
    assert_members_have_their_own_names(&cluster);
}

#[test]
fn a_hand_written_volume_gets_the_spiffe_id_and_the_cluster_trust_bundle() {
    let cluster = Cluster::shared(VALUES);
    let space = cluster.space("by-hand");
    let signer = "gatehouse.dev/workload";
    let sources = json!([
        {"podCertificate": {"signerName": signer, "keyType": "ECDSAP521", "certificateChainPath": "site.crt", "keyPath": "site.key"}},
        {"clusterTrustBundle": {"signerName": signer, "labelSelector": {}, "path": "root.crt"}},
    ]);
    let mounts = json!([{"name": "own", "mountPath": "/var/run/autocert.step.sm"}]);
    let pod = with_container(app("own", ""), &json!({"volumeMounts": mounts}));
    space
        .run(&with(pod, &json!({"spec": {"volumes": [{"name": "own", "projected": {"sources": sources}}]}})));
    let chain = space.first_chain("own");
    assert_eq!(openssl::sans(&chain), "URI:spiffe://cluster.local/ns/by-hand/sa/default");
    assert_eq!(openssl::lifetime(&chain), 86400 - 60);
    openssl::verify(&chain, &space.read("own", "root.crt")).unwrap();
}

#[test]
fn a_pod_needs_no_network_and_waits_out_an_absent_operator() {
    let cluster = Cluster::alone(VALUES);
    let space = cluster.space("absent");
    space.create(&gated(app("late", "late.absent.svc")));
    cluster.scale(0);
    space.release("late");
    eventually("the reason", || {
        has(status(&cluster, &space, "late").unwrap_err(), &["no signer has answered"])
    });
    cluster.scale(1);
    space.await_started("late");

    // This node enforces no NetworkPolicy, so its firewall stands in for one that closes all egress.
    let operator = text(&cluster.replicas()[0]["status"]["podIP"]).to_owned();
    let firewall = |action| {
        for chain in ["FORWARD", "INPUT"] {
            let rule = [
                action,
                chain,
                "-i",
                "pods",
                "!",
                "-s",
                &operator,
                "-m",
                "conntrack",
                "--ctstate",
                "NEW",
                "-j",
                "REJECT",
            ];
            run(tool("iptables").args(rule)).unwrap();
        }
    };
    let connect = || space.exec("closed", &format!("nc -w 2 {} 9000 -e true", cluster.service_address()));
    firewall("-I");
    let reached = then_always(
        || space.run(&app("closed", "closed.absent.svc")).is_object() && connect().is_ok(),
        || firewall("-D"),
    );
    assert!(!reached, "the pod's egress is open");
    eventually("the same connection with no firewall", connect);
    assert_eq!(openssl::sans(&space.first_chain("closed")), "DNS:closed.absent.svc");
}

#[test]
fn status_names_a_kubelet_that_lacks_the_gate() {
    let cluster = Cluster::alone(VALUES);
    let space = cluster.space("gateless");
    restart_kubelet("--feature-gates=PodCertificateRequest=false");
    space.create(&app("web", "web.gateless.svc"));
    let fix = "feature gate PodCertificateRequest";
    let check = || {
        eventually("the node", || {
            has(cluster.gatehouse(&["status"]).unwrap_or_else(|it| it), &["never start on node", fix])
        });
        eventually("the pod", || {
            has(status(&cluster, &space, "web").unwrap_err(), &["can't ask for a certificate", fix])
        });
    };
    then_always(check, || restart_kubelet(""));
    space.await_started("web");
}

/// The API allows no lifetime under an hour, so the test cuts each wait short in the CA's Secret, and has
/// the kubelet renew by restarting it.
#[test]
fn mtls_with_an_agents_pod_fails_no_handshake_through_a_renewal_and_a_root_rotation() {
    let cluster = Cluster::alone(VALUES);
    let space = cluster.space("mixed");
    let server = mtls::serve(&space, app("server", "server.mixed.svc"));
    mtls::connect(
        &space,
        annotated(app("client", "client.mixed.svc"), &[(ENROLLMENT, "serviceAccount")]),
        &server,
    );
    assert_eq!(items(&space.get("client")["spec"]["initContainers"]).len(), 1);

    let await_roots = |count| {
        until("the bundle", || openssl::count(&cluster.bundle("mixed")) == count);
        for pod in ["server", "client"] {
            until("the pod to follow", || {
                // The kubelet would take up to a minute and a half to look by itself.
                space.patch(pod, &json!({"metadata": {"annotations": {"example.com/look": fastrand::u64(..).to_string()}}}));
                space.read(pod, "root.crt") == cluster.bundle("mixed")
            });
        }
    };
    let (old_root, old_key) = (cluster.bundle("mixed"), space.read("server", "site.key"));
    assert_has(cluster.gatehouse(&["ca", "rotate"]).unwrap(), &["No pod needs a restart"]);
    await_roots(2);
    cluster.end_wait("switch-at");
    until("the switch", || !cluster.bundle("mixed").starts_with(&old_root));

    restart_kubelet("");
    cluster.gatehouse(&["renew", "mixed/client"]).unwrap();
    for pod in ["server", "client"] {
        until("a renewal", || {
            let chain = space.exec(pod, "cat /var/run/autocert.step.sm/site.crt");
            chain.is_ok_and(|chain| openssl::verify(&chain, &old_root).is_err())
        });
    }
    assert_ne!(space.read("server", "site.key"), old_key);
    cluster.end_wait("retire-at");
    await_roots(1);
    mtls::assert_no_failure(&space, "client");
}
