//! The signer of PodCertificateRequests, with the test in the kubelet's place.

use serde_json::{Value, json};

use crate::support::{
    assert_has, eventually, has, is_at_least, items,
    kube::{ENROLLMENT, NAMESPACES, annotated, at, pod, with},
    kubelet::{hand_written, on_node, projection, request, request_with_bare_key, requests, trust_bundle},
    kubernetes, openssl,
    operator::Operator,
    process::{run, tool},
    project,
    site::Site,
    step_ca::StepCa,
    text, until,
};

const VALUES: &str = "config: {enrollment: podCertificate}";
const SANS: &str = "autocert.step.sm/sans";

pub fn start(values: &str) -> (Site, Operator) {
    let site = Site::empty();
    site.plane.command("serve-pod-certificates");
    site.upgrade(values);
    let operator = site.replica(&[]);
    (site, operator)
}

/// Returns the request's path.
pub fn ask(site: &Site, pod: &Value, change: &Value) -> String {
    let collection = requests(text(&pod["metadata"]["namespace"]));
    let created = site.create(&collection, &with(request(pod), change)).unwrap();
    format!("{collection}/{}", text(&created["metadata"]["name"]))
}

#[track_caller]
pub fn answer(site: &Site, path: &str) -> Value {
    eventually("an answer", || {
        Some(site.get(path).unwrap()["status"].take())
            .filter(|it| it["conditions"].is_array())
            .ok_or("pending")
    })
}

#[track_caller]
fn chain(site: &Site, path: &str) -> String {
    let chain = text(&answer(site, path)["certificateChain"]).to_owned();
    openssl::verify(&chain, &site.bundle("shop")).unwrap();
    chain
}

#[test]
fn a_pod_that_needs_more_than_the_kubelet_can_do_gets_the_agent_and_the_reason() {
    let (site, _operator) = start(VALUES);
    let shared = json!({"spec": {"shareProcessNamespace": true}});
    for (key, value, reason) in [
        (SANS, "{podIPs}", "wait for the pod's addresses ({podIPs})"),
        ("gatehouse.dev/formats", "pkcs12", "write PKCS#12"),
        ("gatehouse.dev/reload-process", "nginx", "signal the app"),
        ("gatehouse.dev/reload-url", "http://localhost/", "call the app"),
        ("gatehouse.dev/verify-port", "443", "check what the app serves"),
        ("autocert.step.sm/owner", "1000", "set the files' owner"),
        ("autocert.step.sm/mode", "0640", "set the files' mode"),
        ("autocert.step.sm/duration", "59m", "a lifetime under an hour"),
        ("gatehouse.dev/key-type", "rsa-2048", "make a key of type rsa-2048"),
        (ENROLLMENT, "tokenSecret", "makes no token Secrets"),
    ] {
        let pod = with(annotated(pod("web", "web.shop.svc"), &[(key, value)]), &shared);
        assert_has(site.apply(&pod.to_string(), &["-n", "shop", "--dry-run=server"]).unwrap(), &[reason]);
        let admitted = site.dry_run(&at("shop", "pods"), &pod).unwrap();
        assert_eq!(
            (items(&admitted["spec"]["initContainers"]).len(), projection(&admitted)),
            (1, &Value::Null)
        );
    }
    for (key_type, expected) in
        [("ec-p384", "ECDSAP384"), ("rsa-3072", "RSA3072"), ("rsa-4096", "RSA4096"), ("ed25519", "ED25519")]
    {
        let pod = annotated(pod("web", "web.shop.svc"), &[("gatehouse.dev/key-type", key_type)]);
        assert_eq!(site.apply(&pod.to_string(), &["-n", "shop", "--dry-run=server"]).unwrap(), "");
        assert_eq!(projection(&site.dry_run(&at("shop", "pods"), &pod).unwrap())["keyType"], expected);
    }

    let mut copy = site.dry_run(&at("shop", "pods"), &pod("web", "web.shop.svc")).unwrap();
    assert_eq!(site.dry_run(&at("shop", "pods"), &copy).unwrap()["spec"], copy["spec"]);
    copy["metadata"] = json!({"name": "copy"});
    assert_has(
        site.apply(&copy.to_string(), &["-n", "shop", "--dry-run=server"]).unwrap(),
        &["SPIFFE ID alone"],
    );
    let own = annotated(hand_written(pod("own", "own.shop.svc")), &[("gatehouse.dev/formats", "pkcs12")]);
    assert_has(
        site.apply(&own.to_string(), &["-n", "shop", "--dry-run=server"]).unwrap(),
        &["formats has no effect"],
    );
    assert_eq!(site.dry_run(&at("shop", "pods"), &own).unwrap()["spec"]["initContainers"], Value::Null);
}

#[test]
fn denies_only_what_can_never_be_right() {
    let (site, operator) = start(VALUES);
    let web = site.create(&at("shop", "pods"), &on_node(pod("web", "web.shop.svc"))).unwrap();
    let agents = annotated(on_node(pod("agent", "web.shop.svc")), &[(ENROLLMENT, "serviceAccount")]);
    let agents = site.create(&at("shop", "pods"), &agents).unwrap();
    let exempt = site.create(&at("gatehouse", "pods"), &hand_written(pod("own", ""))).unwrap();
    for (pod, change, reason, message) in [
        (
            &with(web.clone(), &json!({"metadata": {"uid": "earlier"}})),
            json!({}),
            "NoSuchPod",
            "does not exist",
        ),
        (&web, json!({"spec": {"nodeName": "other"}}), "NoSuchPod", "on another node"),
        (&web, json!({"spec": {"serviceAccountName": "other"}}), "NoSuchPod", "another ServiceAccount"),
        (&agents, json!({}), "NoSuchPod", "has no volume for the signer"),
        (&exempt, json!({}), "ExemptNamespace", "never get a certificate"),
    ] {
        assert_has(&answer(&site, &ask(&site, pod, &change))["conditions"], &["Denied", reason, message]);
    }

    let relabel = |value| {
        site.patch(
            &format!("{NAMESPACES}/shop"),
            &json!({"metadata": {"labels": {"autocert.step.sm": value}}}),
        )
        .unwrap()
    };
    let rename = |name: &str| {
        site.patch(&at("shop", "pods/web"), &json!({"metadata": {"annotations": {SANS: name}}})).unwrap()
    };
    relabel("disabled");
    rename("db.billing.svc");
    let path = ask(&site, &web, &json!({}));
    site.await_event("shop", "CertificatePending", &["stays pending", "is not enabled"]);
    relabel("enabled");
    site.await_event("shop", "CertificatePending", &["belongs to namespace `billing`"]);
    assert_has(site.gatehouse(&["list", "-n", "shop"]).unwrap(), &["Failing", "belongs to namespace"]);
    assert_eq!(site.get(&path).unwrap()["status"]["conditions"], Value::Null);
    rename("db.shop.svc");
    let first = chain(&site, &path);
    assert_eq!((openssl::sans(&first).as_str(), openssl::lifetime(&first)), ("DNS:db.shop.svc", 86400));
    eventually("the record", || has(site.gatehouse(&["list", "-n", "shop"])?, &["Valid", "db.shop.svc"]));

    let shortest = chain(&site, &ask(&site, &web, &json!({"spec": {"maxExpirationSeconds": 3600}})));
    assert_eq!(openssl::lifetime(&shortest), 3600 - 60);
    let issued = r#"gatehouse_issuances_total{credential="pod_certificate_request",outcome="issued"}"#;
    assert_eq!(operator.metric(issued), 2);
    assert_has(operator.log(), &[r#""user":"system:node:node""#]);

    site.patch(
        &at("shop", "pods/web"),
        &json!({"metadata": {"annotations": {"autocert.step.sm/name": null}}}),
    )
    .unwrap();
    ask(&site, &web, &json!({}));
    site.await_event("shop", "CertificatePending", &["has lost its annotation"]);
}

/// Only etcd can make an object older.
fn backdate(site: &Site, path: &str) {
    let mut request = site.get(path).unwrap();
    let created = jiff::Timestamp::now() - std::time::Duration::from_mins(13);
    request["metadata"]["creationTimestamp"] = format!("{created:.0}").into();
    request["metadata"]["resourceVersion"].take();
    let key = format!("/registry/podcertificaterequests/shop/{}", text(&request["metadata"]["name"]));
    run(tool("etcdctl").args([
        "--endpoints",
        &site.plane.dir.read("etcd"),
        "put",
        &key,
        &request.to_string(),
    ]))
    .unwrap();
}

#[test]
fn a_team_cannot_keep_a_request_pending_until_the_kubelet_crashes() {
    let (site, operator) = start(VALUES);
    site.make_admin("shop", "team");
    let team = site.impersonating("team");
    let create = |pod: Value, phase: &str| {
        let path = at("shop", &format!("pods/{}", text(&pod["metadata"]["name"])));
        team.create(&at("shop", "pods"), &pod).unwrap();
        (site.patch(&format!("{path}/status"), &json!({"status": {"phase": phase}})).unwrap(), path)
    };
    let mut crowded = hand_written(pod("crowded", ""));
    let app = crowded["spec"]["containers"][0].take();
    crowded["spec"]["containers"] =
        (0..129).map(|index| with(app.clone(), &json!({"name": format!("c{index}")}))).collect();
    let volumes = (0..1100).map(|index| json!({"name": format!("v{index}"), "emptyDir": {}}));
    crowded["spec"]["volumes"].as_array_mut().unwrap().extend(volumes);
    for (pod, phase, cause) in [
        (on_node(pod("forged", "web.shop.svc")), "Pending", "belongs to namespace `billing`"),
        (on_node(pod("renewing", "web.shop.svc")), "Running", "belongs to namespace `billing`"),
    ] {
        let (pod, path) = create(pod, phase);
        let record = json!({"podUid": pod["metadata"]["uid"], "serial": "1", "names": "", "root": "", "notAfter": "2099-01-01T00:00:00Z", "overdueAt": "2099-01-01T00:00:00Z"});
        let edit = [(SANS, "db.billing.svc"), ("gatehouse.dev/certificate", &record.to_string())];
        team.patch(&path, &annotated(json!({}), &edit)).unwrap();
        let request = ask(&site, &pod, &json!({}));
        backdate(&site, &request);
        if is_at_least("1.35") {
            // These kubelets ask again when a request is deleted, so it stays pending until the team relents.
            let failure =
                || site.get(&path).unwrap()["metadata"]["annotations"]["gatehouse.dev/last-failure"].take();
            eventually("the refusal", || has(failure(), &[cause]));
            team.patch(&path, &annotated(json!({}), &[(SANS, "web.shop.svc")])).unwrap();
            chain(&site, &request);
        } else {
            assert_has(&answer(&site, &request)["conditions"], &["Denied", "TimedOut", cause]);
        }
    }

    // A pod that is past the limits of admission can still be read, so it gets its answer.
    chain(&site, &ask(&site, &create(crowded, "Pending").0, &json!({})));

    // An outage is not the pod's fault, so its renewal waits.
    let (pod, _) = create(on_node(pod("innocent", "web.shop.svc")), "Running");
    let rules = site.revoke("get", "pods");
    let request = ask(&site, &pod, &json!({}));
    backdate(&site, &request);
    let failures = || {
        operator.metric(r#"gatehouse_issuances_total{credential="pod_certificate_request",outcome="error"}"#)
    };
    let before = failures();
    until("more tries", || failures() > before + 2);
    site.set_rules(&rules);
    chain(&site, &request);
}

#[test]
fn another_replica_answers_before_it_leads() {
    let (site, leader) = start(VALUES);
    leader.await_lead();
    let standby = site.replica(&[]);
    let web = site.create(&at("shop", "pods"), &on_node(pod("web", "web.shop.svc"))).unwrap();
    // Without the right to the Lease, it can't take over, however slow this machine is.
    let role = "/apis/rbac.authorization.k8s.io/v1/namespaces/gatehouse/roles/gatehouse";
    site.patch(role, &json!({"rules": []})).unwrap();
    drop(leader);
    chain(&site, &ask(&site, &web, &json!({})));
    assert!(!standby.leads());
}

#[test]
fn a_refusal_that_comes_after_another_replica_has_signed_is_not_recorded() {
    let (site, old) = start(VALUES);
    old.await_lead();
    let web = site.create(&at("shop", "pods"), &on_node(pod("web", "web.shop.svc"))).unwrap();
    site.patch(&at("shop", "pods/web"), &annotated(json!({}), &[(SANS, "shop.example.com")])).unwrap();
    let request = ask(&site, &web, &json!({}));
    site.await_event("shop", "CertificatePending", &["shop.example.com"]);

    // The old replica keeps trying, and does not hear of the answer.
    site.upgrade("config: {enrollment: podCertificate, allowedNames: {shop: [shop.example.com]}}");
    site.revoke("watch", "podcertificaterequests");
    old.link.drop_connections();
    old.await_log(&["cannot watch resource \\\"podcertificaterequests"]);
    let _new = site.replica(&[]);
    chain(&site, &request);
    old.await_log(&["another replica has answered"]);
    until("the record", || has(site.get(&at("shop", "pods/web")).unwrap(), &["notAfter"]).is_ok());
    assert_has(site.gatehouse(&["list", "-n", "shop"]).unwrap(), &["Valid", "shop.example.com"]);
}

#[test]
fn follows_the_cluster_as_it_starts_to_serve_the_api_and_its_kubelets_catch_up() {
    let site = Site::empty();
    if is_at_least("1.37") {
        site.plane.command("start-apiserver --feature-gates=PodCertificateRequest=false");
    }
    let values = site.files.write("refused.yaml", VALUES);
    let install = site.helm(&["install", "gatehouse", &project("charts/gatehouse"), "-f", &values]);
    assert_has(install.unwrap_err(), &["does not serve PodCertificateRequests", "Set it to auto"]);
    site.upgrade("config: {enrollment: auto}");
    let _operator = site.replica(&[]);
    let web = on_node(pod("web", "web.shop.svc"));
    let warnings = |pod: &Value| site.apply(&pod.to_string(), &["-n", "shop", "--dry-run=server"]).unwrap();
    assert_eq!(warnings(&web), "");
    assert_eq!(items(&site.dry_run(&at("shop", "pods"), &web).unwrap()["spec"]["initContainers"]).len(), 1);
    let insisting = annotated(web.clone(), &[(ENROLLMENT, "podCertificate")]);
    assert_has(warnings(&insisting), &["gets the agent", "does not serve PodCertificateRequests"]);

    site.plane.command("serve-pod-certificates");
    until("the projection", || {
        site.dry_run(&at("shop", "pods"), &web).is_ok_and(|pod| projection(&pod).is_object())
    });
    let web = site.create(&at("shop", "pods"), &web).unwrap();
    chain(&site, &ask(&site, &web, &json!({})));

    // In an upgrade, the control plane goes first.
    let later = on_node(pod("later", "web.shop.svc"));
    let await_agent = |is_wanted: bool| {
        until("the change of mode", || {
            site.dry_run(&at("shop", "pods"), &later)
                .is_ok_and(|pod| pod["spec"]["initContainers"].is_array() == is_wanted)
        });
    };
    site.create(
        "/api/v1/nodes",
        &json!({"metadata": {"name": "old"}, "status": {"nodeInfo": {"kubeletVersion": "v1.33.5"}}}),
    )
    .unwrap();
    await_agent(true);
    site.patch(
        "/api/v1/nodes/old/status",
        &json!({"status": {"nodeInfo": {"kubeletVersion": format!("v{}", kubernetes())}}}),
    )
    .unwrap();
    await_agent(false);
}

#[test]
fn the_cluster_trust_bundle_is_repaired_and_holds_up_a_rotation() {
    let (site, _operator) = start("");
    let is_current =
        || site.get(&trust_bundle()).is_ok_and(|it| it["spec"]["trustBundle"] == site.bundle("shop"));
    until("the bundle", is_current);
    site.delete(&trust_bundle()).unwrap();
    until("its repair", is_current);

    let rules = site.revoke("patch", "clustertrustbundles");
    site.gatehouse(&["ca", "rotate"]).unwrap();
    site.await_event("gatehouse", "TrustBundleFailed", &["ClusterTrustBundle", "holds up any root rotation"]);
    site.await_renewals(3);
    assert_has(
        site.gatehouse(&["status"]).unwrap_err(),
        &["is being published", "ClusterTrustBundle", "out of date"],
    );
    site.set_rules(&rules);
    site.await_event("gatehouse", "CARotation", &["a new root is published"]);
    assert!(is_current() && openssl::count(&site.bundle("shop")) == 2);
}

#[test]
fn step_ca_signs_only_for_a_kubelet_that_sends_a_csr() {
    let site = Site::empty();
    site.plane.command("serve-pod-certificates");
    let step_ca = StepCa::init(&site.plane.address, 9443);
    step_ca.store_password(&site);
    site.upgrade(&step_ca.values(json!({"enrollment": "podCertificate"})));
    let (_process, _operator) = (step_ca.start(), site.replica(&[]));
    if is_at_least("1.37") {
        let web = site.create(&at("shop", "pods"), &on_node(pod("web", "web.shop.svc"))).unwrap();
        let own = site.create(&at("shop", "pods"), &hand_written(pod("own", ""))).unwrap();
        for (pod, names) in
            [(web, "DNS:web.shop.svc"), (own, "URI:spiffe://cluster.local/ns/shop/sa/default")]
        {
            assert_eq!(openssl::sans(&chain(&site, &ask(&site, &pod, &json!({})))), names);
        }
        return;
    }
    let web = pod("web", "web.shop.svc").to_string();
    assert_has(site.apply(&web, &["-n", "shop"]).unwrap(), &["gets the agent", "step-ca signs only CSRs"]);
    assert_has(site.gatehouse(&["status"]).unwrap_err(), &["every pod gets the agent"]);
    let own = site.create(&at("shop", "pods"), &hand_written(pod("own", ""))).unwrap();
    ask(&site, &own, &json!({}));
    site.await_event("shop", "CertificatePending", &["step-ca signs only CSRs"]);
}

/// Needs Kubernetes 1.37.
#[test]
fn an_older_kubelets_request_is_signed_at_the_version_that_shows_its_key() {
    const SERVE_BOTH: &str = "start-apiserver --runtime-config=certificates.k8s.io/v1beta1=true";
    let site = Site::install(VALUES);
    site.plane.command(SERVE_BOTH);
    let operator = site.replica(&[]);
    let web = site.create(&at("shop", "pods"), &on_node(pod("web", "web.shop.svc"))).unwrap();
    let ask_as_before = || {
        let request = request_with_bare_key(&web, &openssl::request("/", &[openssl::P256]).key);
        let created = site.create(&requests("shop").replace("/v1/", "/v1beta1/"), &request).unwrap();
        format!("{}/{}", requests("shop"), text(&created["metadata"]["name"]))
    };
    chain(&site, &ask_as_before());
    chain(&site, &ask(&site, &web, &json!({})));

    operator.stop();
    let hidden = ask_as_before();
    site.plane.command("start-apiserver");
    let _operator = site.replica(&[]);
    site.await_event("shop", "CertificatePending", &["this version of the API hides"]);
    let node = json!({"metadata": {"name": "node"}, "status": {"nodeInfo": {"kubeletVersion": "v1.35.4"}}});
    site.create("/api/v1/nodes", &node).unwrap();
    site.await_status(&[
        "FAILED   kubelets",
        "can't start or renew on node",
        "v1beta1=true",
        "affects shop/web",
    ]);
    site.plane.command(SERVE_BOTH);
    chain(&site, &hidden);
}
