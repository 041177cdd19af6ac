//! From each release to the working tree and back, while a root is being replaced.

use serde_json::{Value, json};

use crate::{
    availability::admit,
    support::{
        FIRST_RELEASE, LAST_RELEASE, assert_has, base64,
        cluster::Cluster,
        items,
        kube::{MUTATING, SERVING_CA, VALIDATING, WORKLOAD_CA, annotated, at, await_refusal, with},
        mtls,
        openssl::{self, CA, P256},
        process::{run, tool},
        released,
        site::OPERATOR_USER,
        space::{Space, app},
        traffic::without_failure,
        unbase64, until,
    },
};

const PODS: [&str; 3] = ["server", "client", "newer"];

/// The rotation's overlap is an hour, so it stays at one stage until the test moves it on.
fn values(enrollment: &str, ca: &str) -> String {
    format!("config: {{enrollment: {enrollment}, minCertLifetime: 5s, maxCertLifetime: 1h, ca: {{{ca}}}}}")
}

fn short_lived(name: &str) -> Value {
    annotated(app(name, &format!("{name}.upgrade.svc")), &[("autocert.step.sm/duration", "18s")])
}

#[track_caller]
fn assert_all_renew(space: &Space<'_>, pods: &[&str]) {
    let before: Vec<_> = pods.iter().map(|pod| space.read(pod, "site.crt")).collect();
    for (pod, before) in pods.iter().zip(before) {
        until("a renewal", || space.read(pod, "site.crt") != before);
        space.await_started(pod);
    }
    mtls::assert_no_failure(space, "client");
}

#[track_caller]
fn assert_image(containers: &Value, tag: &str) {
    assert!(!items(containers).is_empty());
    for container in items(containers) {
        assert_eq!(container["image"], format!("localhost/gatehouse:{tag}"));
    }
}

#[track_caller]
fn assert_operator(cluster: &Cluster, tag: &str) {
    cluster.replicas().iter().for_each(|pod| assert_image(&pod["spec"]["containers"], tag));
}

/// Leaves out the entries that no release reads.
fn stored(cluster: &Cluster) -> [Value; 2] {
    [WORKLOAD_CA, SERVING_CA].map(|path| {
        with(cluster.get(path).unwrap()["data"].take(), &json!({"wanted.json": null, "issued-until": null}))
    })
}

/// Puts a new CA into the Secret `own`, and returns its root.
fn supply_ca(cluster: &Cluster) -> String {
    let root = openssl::certificate("/CN=Supplied", None, &[P256, CA]);
    let issuing = openssl::certificate("/CN=Issuing", Some(&root), &[P256, CA]);
    let data = json!({"tls.crt": issuing.pem, "tls.key": issuing.key, "ca.crt": root.pem});
    cluster.delete(&at("gatehouse", "secrets/own")).ok();
    cluster
        .create(&at("gatehouse", "secrets"), &json!({"metadata": {"name": "own"}, "stringData": data}))
        .unwrap();
    root.pem
}

/// Installs the release, with a server of one mode and a client of the other.
fn start_peers<'a>(cluster: &'a Cluster, release: &str, ca: &str) -> Space<'a> {
    cluster.install_release(release, &values("serviceAccount", ca));
    let space = cluster.space("upgrade");
    let server = mtls::serve(&space, short_lived("server"));
    cluster.install_release(release, &values("tokenSecret", ca));
    mtls::connect(&space, short_lived("client"), &server);
    for (pod, agents) in [("server", 1), ("client", 2)] {
        let injected = space.get(pod)["spec"]["initContainers"].take();
        assert_eq!(items(&injected).len(), agents);
        assert_image(&injected, release);
    }
    space
}

/// The release has published a new root. The working tree switches to it, and the release must then open that
/// work. Returns the workload CA as each of the two wrote it.
fn upgrade_and_roll_back(cluster: &Cluster, space: &Space<'_>, release: &str, ca: &str) -> [Value; 2] {
    until("the new root to be published", || stored(cluster)[0]["switch-at"].is_string());
    let publishing = stored(cluster);
    let hooks = || [MUTATING, VALIDATING].map(|path| cluster.get(path).unwrap()["webhooks"].take());
    let released_hooks = hooks();

    let there_and_back = || {
        cluster.upgrade(&values("tokenSecret", ca));
        assert_operator(cluster, "dev");
        assert_image(&space.run(&short_lived("newer"))["spec"]["initContainers"], "dev");
        let widened = json!([{"op": "add", "path": "/webhooks/0/rules/0/resources/-", "value": "secrets"}]);
        let account = cluster.impersonating(OPERATOR_USER);
        await_refusal(&["rules that it ships with"], || {
            account.patch(&format!("{MUTATING}?dryRun=All"), &widened)
        });
        // A replica of the release that starts meanwhile must be able to register its own hooks.
        account.patch(&format!("{MUTATING}?dryRun=All"), &json!({"webhooks": released_hooks[0]})).unwrap();
        account.patch(&format!("{VALIDATING}?dryRun=All"), &json!({"webhooks": released_hooks[1]})).unwrap();
        assert_all_renew(space, &PODS);
        assert!(stored(cluster) == publishing, "the upgrade changed a stored CA");

        let now = base64(&format!("{:.0}", jiff::Timestamp::now()));
        cluster.patch(WORKLOAD_CA, &json!({"data": {"switch-at": now}})).unwrap();
        until("the switch", || stored(cluster)[0]["retire-at"].is_string());
        let retiring = stored(cluster);

        cluster.helm(&["rollback", "gatehouse"]).unwrap();
        cluster.await_rollout();
        assert_operator(cluster, release);
        until("the release's hooks", || hooks() == released_hooks);
        assert_all_renew(space, &PODS);
        assert!(
            stored(cluster) == retiring && retiring[1] == publishing[1],
            "the rollback changed a stored CA"
        );
        [publishing[0].clone(), retiring[0].clone()]
    };
    without_failure(|| admit(cluster, space), there_and_back)
}

#[track_caller]
fn assert_all_under(space: &Space<'_>, root: &str) {
    for pod in PODS {
        openssl::verify(&space.read(pod, "site.crt"), root).unwrap();
    }
}

#[test]
fn the_last_release_hands_over_a_change_of_issuer_in_format_2_and_takes_it_back() {
    let cluster = Cluster::empty();
    let space = start_peers(&cluster, LAST_RELEASE, "");
    let (old_root, new_root) = (cluster.bundle("upgrade"), supply_ca(&cluster));
    cluster.install_release(LAST_RELEASE, &values("tokenSecret", "secretName: own"));

    let [publishing, retiring] = upgrade_and_roll_back(&cluster, &space, LAST_RELEASE, "secretName: own");
    assert_eq!([&publishing, &retiring].map(|data| unbase64(&data["format"])), ["2", "2"]);
    assert!(publishing["next-signer.json"] == retiring["signer.json"], "the new signer has changed");
    assert_eq!(unbase64(&retiring["previous-root.crt"]), old_root);
    assert_all_under(&space, &new_root);
}

#[test]
fn the_first_release_hands_over_a_rotation_in_format_1_and_takes_it_back() {
    let cluster = Cluster::empty();
    let space = start_peers(&cluster, FIRST_RELEASE, "");
    let rotate = run(cluster.aimed(tool(&released(FIRST_RELEASE, "gatehouse"))).args(["ca", "rotate"]));
    assert_has(rotate.unwrap(), &["Rotation started"]);

    let [publishing, retiring] = upgrade_and_roll_back(&cluster, &space, FIRST_RELEASE, "");
    for (before, after) in [("next-root", "root"), ("root", "previous-root")] {
        for suffix in ["crt", "key"] {
            let is_kept = publishing[format!("{before}.{suffix}")] == retiring[format!("{after}.{suffix}")];
            assert!(is_kept, "{before}.{suffix} did not become {after}.{suffix}");
        }
    }
    assert_all_under(&space, &unbase64(&retiring["root.crt"]));
}

/// That release changed its issuer at once, and left the built-in CA in its Secret.
#[test]
fn a_ca_that_the_first_release_left_behind_is_set_aside_and_fails_no_handshake() {
    let cluster = Cluster::empty();
    cluster.install_release(FIRST_RELEASE, "");
    let ([left, _], root) = (stored(&cluster), supply_ca(&cluster));
    let space = start_peers(&cluster, FIRST_RELEASE, "secretName: own");

    cluster.upgrade(&values("tokenSecret", "secretName: own"));
    let fingerprint = openssl::fingerprint(&unbase64(&left["root.crt"]));
    cluster.await_event("gatehouse", "CASetAside", &[&fingerprint, "the running replicas don't use it"]);
    space.run(&short_lived("newer"));
    assert_all_renew(&space, &PODS);
    assert_all_under(&space, &root);
    assert_eq!(cluster.bundle("upgrade"), root);
    assert!(stored(&cluster)[0]["unused-root.key"] == left["root.key"], "the old key is lost");
}
