//! A real step-ca as the issuer, and smallstep's own client against the built-in CA.

use serde_json::{Value, json};

use crate::{
    csr,
    local_pod::LocalPod,
    support::{
        assert_has, eventually, has,
        kube::{WORKLOAD_CA, annotated, assert_refused, at, pod},
        openssl::{self, CA, P256},
        operator::Operator,
        process::{run, tool},
        project,
        site::Site,
        step_ca::StepCa,
        text, unbase64,
    },
};

const RELAYED: &str = r#"gatehouse_issuances_total{credential="service_account",outcome="issued"}"#;

fn install(config: Value) -> (Site, StepCa) {
    let site = Site::empty();
    let step_ca = StepCa::init(&site.plane.address, 9443);
    step_ca.store_password(&site);
    site.upgrade(&step_ca.values(config));
    (site, step_ca)
}

fn connected(operator: Operator) -> Operator {
    operator.await_log(&["found the provisioner's key"]);
    operator
}

#[test]
fn smallsteps_client_signs_and_renews_with_the_built_in_ca() {
    let (site, _operator) = Site::start("");
    let ca = site.ca();
    let token = site.token_of(&site.create(&at("shop", "pods"), &pod("web", "web.shop.svc")).unwrap());
    assert_eq!(
        run(tool("step-client").args([&token, &format!("{}/roots.pem", ca.url)])).unwrap().trim(),
        ca.roots.trim()
    );
    let token = site.token_of(&site.create(&at("shop", "pods"), &pod("next", "web.shop.svc")).unwrap());
    let output = run(tool("step-client").args([&ca.url, &openssl::fingerprint(&ca.roots), &token])).unwrap();
    let output: Value = serde_json::from_str(&output).unwrap();
    assert_ne!(output["signed"], output["renewed"]);
    for chain in [text(&output["signed"]), text(&output["renewed"])] {
        openssl::verify(chain, &ca.roots).unwrap();
        assert_eq!(openssl::sans(chain), "DNS:web.shop.svc");
    }
}

#[test]
fn an_autocert_config_and_env_work_unchanged() {
    let (site, step_ca) = install(json!({}));
    let example = std::fs::read_to_string(project("examples/autocert-config.yaml")).unwrap();
    let paths = format!(
        "rootCAPath: {}\nprovisionerPasswordPath: {}\n",
        step_ca.dir.path("root.crt"),
        step_ca.dir.path("password")
    );
    let config = site.files.write(
        "autocert.yaml",
        example.replace("https://ca.step.svc.cluster.local", &step_ca.api.url) + &paths,
    );
    // The chart's flags would hide autocert's variables.
    let args = "/spec/template/spec/containers/0/args";
    site.patch(
        crate::support::site::DEPLOYMENT,
        &json!([{"op": "replace", "path": args, "value": ["operator", "--config", config]}]),
    )
    .unwrap();
    let operator = site.launch_with(|command| {
        let variables = [
            ("NAMESPACE", "gatehouse"),
            ("PROVISIONER_NAME", "autocert"),
            ("PROVISIONER_KID", &step_ca.dir.read("kid")),
        ];
        command.envs(variables).args(["--webhook-url", &site.webhooks.url()])
    });
    let operator = operator.ready();
    site.await_hooks();
    site.patch(
        "/api/v1/namespaces/shop",
        &json!({"metadata": {"labels": {"pod-security.kubernetes.io/enforce": null}}}),
    )
    .unwrap();
    // autocert's bootstrapper has only the token, so its pods must wait for step-ca.
    assert_refused(
        site.create(&at("shop", "pods"), &pod("web", "web")),
        500,
        &["can't get its token", "step-ca"],
    );

    let _process = step_ca.start();
    let _operator = connected(operator);
    let admitted = eventually("admission", || site.create(&at("shop", "pods"), &pod("web", "web")));
    assert_eq!(admitted["spec"]["initContainers"][0]["name"], "autocert-bootstrapper");
    let fingerprint = openssl::fingerprint(&step_ca.api.roots);
    assert_has(&admitted, &[&fingerprint]);
    assert_has(
        run(tool("step-client").args([&step_ca.api.url, &fingerprint, &site.token_of(&admitted)])).unwrap(),
        &["renewed"],
    );

    // It would redeem the token of a forged review too, so that is stored only in an enabled namespace.
    for namespace in ["default", "kube-system"] {
        let forged = json!({"namespace": namespace, "object": pod("forged", "localhost")});
        crate::limits::Caller::new(&site, None).review("/mutate", &forged).unwrap();
        assert_eq!(site.list(&at(namespace, "secrets")).len(), 0);
    }
}

#[test]
fn a_live_pod_gets_its_first_certificate_through_the_operator_and_renews_at_step_ca() {
    let (site, step_ca) = install(json!({}));
    let process = step_ca.start();
    let operator = connected(site.replica(&[]));
    assert_eq!(site.ca().roots, step_ca.api.roots);

    let direct = LocalPod::create(
        &site,
        &annotated(pod("direct", "web.shop.svc"), &[("autocert.step.sm/duration", "1h")]),
    );
    direct.bootstrap().unwrap();
    let first = direct.certs.read("site.crt");
    openssl::verify(&first, &step_ca.api.roots).unwrap();
    assert_eq!((openssl::sans(&first).as_str(), openssl::lifetime(&first)), ("DNS:web.shop.svc", 3600));
    let renewer = direct.renewer();
    renewer.await_log(&["will renew"]);
    renewer.signal(rustix::process::Signal::HUP);
    direct.await_certificate(&first);
    assert_eq!(operator.metric(RELAYED), 1);

    // step-ca would redeem the token of a forged review, so none is made.
    let forged = json!({"object": pod("forged", "localhost")});
    assert_eq!(crate::limits::Caller::new(&site, None).review("/mutate", &forged).unwrap()["allowed"], true);
    assert_eq!(site.list(&at("shop", "secrets")).len(), 0);

    drop(process);
    let late = LocalPod::create(&site, &pod("late", "late.shop.svc"));
    assert_refused(
        site.ca().enroll(&late.enrollment.read("token")).map(drop),
        503,
        &["step-ca", "not available"],
    );
    let _process = step_ca.start();
    late.bootstrap().unwrap();
    assert_eq!(openssl::sans(&late.certs.read("site.crt")), "DNS:late.shop.svc");
}

#[test]
fn the_operator_checks_and_relays_enrollments_and_csrs() {
    let (site, step_ca) = install(json!({"enrollment": "serviceAccount", "certLifetime": "10s"}));
    // It starts, registers and guards while step-ca is down.
    let operator = site.replica(&[]);
    let pod = LocalPod::create(&site, &pod("web-0", "{podName}.shop.svc"));
    let _sidecar = pod.renewer();
    csr::submit(&site, "db", &csr::valid_request(), &json!({"spec": {"expirationSeconds": 600}}));
    operator.await_log(&["will try the CSR again"]);

    let _process = step_ca.start();
    let renewed = pod.await_certificate(&pod.await_certificate(""));
    assert_eq!(openssl::sans(&renewed), "DNS:web-0.shop.svc");
    let data = site.await_object(&at("shop", "secrets/db"))["data"].clone();
    assert_eq!(unbase64(&data["ca"]), step_ca.api.roots);
    openssl::verify(&unbase64(&data["certificate"]), &step_ca.api.roots).unwrap();

    site.delete(&at("shop", "pods/web-0")).unwrap();
    assert_refused(site.ca().enroll(&pod.enrollment.read("token")).map(drop), 401, &["does not"]);
}

#[test]
fn a_wrong_password_root_or_provisioner_is_named_as_such() {
    let (site, step_ca) = install(json!({}));
    let _process = step_ca.start();
    for (flag, cause) in [
        ("--provisioner-name=autocert-locked", &["wrong password", "autocert-locked"][..]),
        ("--provisioner-name=absent", &["wrong provisioner", "named `absent`"]),
        ("--provisioner-kid=absent", &["wrong provisioner", "with kid `absent`"]),
    ] {
        let operator = site.launch(&[flag]).ready();
        site.await_event("gatehouse", "StepCAUnavailable", cause);
        operator.stop();
    }
    let other = openssl::certificate("/CN=Other", None, &[P256, CA]).pem;
    site.upgrade(
        &step_ca.values(json!({})).replace(&json!(step_ca.api.roots).to_string(), &json!(other).to_string()),
    );
    let operator = site.replica(&[]);
    operator.await_log(&["wrong root", "rootCAPath"]);

    site.files.write("etc/gatehouse/step-ca-root.crt", &step_ca.api.roots);
    let operator = connected(operator);
    assert!(!operator.log().contains(step_ca.dir.read("password").trim()));
}

#[test]
fn a_direct_certificate_is_on_record_and_pods_follow_a_change_of_issuer() {
    let (site, step_ca) = install(json!({}));
    let _process = step_ca.start();
    let operator = connected(site.replica(&[]));
    site.ca();
    let pod = LocalPod::create(&site, &pod("web", "web.shop.svc"));
    pod.sync_volume();
    pod.bootstrap().unwrap();
    let (relayed, renewer) = (pod.certs.read("site.crt"), pod.renewer());
    renewer.await_log(&["will renew"]);
    renewer.signal(rustix::process::Signal::HUP);
    let first = pod.await_certificate(&relayed);
    let serial = openssl::filter(&["x509", "-noout", "-serial"], &first);
    eventually("the record", || {
        has(
            site.gatehouse(&["list", "-n", "shop", "-o", "json"])?,
            &[serial.trim().trim_start_matches("serial=")],
        )
    });
    assert_eq!(operator.metric(RELAYED), 1);

    // step-ca would renew the old names.
    pod.annotate("autocert.step.sm/sans", "other.shop.svc");
    pod.sync_volume();
    assert_eq!(openssl::sans(&pod.await_certificate(&first)), "DNS:other.shop.svc");

    // It also keeps running after the change, and would renew under its own root.
    operator.stop();
    site.upgrade("");
    site.delete(WORKLOAD_CA).unwrap();
    site.gatehouse(&["ca", "init"]).unwrap();
    let _operator = site.replica(&[]);
    crate::support::until("the new bundle", || site.bundle("shop") != step_ca.api.roots);
    pod.sync_volume();
    crate::healing::await_healed(&site, &pod);
}

#[test]
fn each_kind_of_provisioner_key_signs_and_a_csr_gets_its_usages_and_subject_or_a_warning() {
    let (site, step_ca) = install(json!({"allowedNames": {"shop": ["O=admins"]}}));
    let request = openssl::request("/O=admins/CN=db.shop.svc", &[openssl::P256]);
    let _process = step_ca.start();
    for provisioner in ["ES384", "ES512", "EdDSA", "RS256", "autocert"] {
        let operator = connected(site.replica(&[&format!("--provisioner-name={provisioner}")]));
        let name = provisioner.to_lowercase();
        csr::submit(&site, &name, &request, &json!({}));
        let chain =
            unbase64(&site.await_object(&at("shop", &format!("secrets/{name}")))["data"]["certificate"]);
        openssl::verify(&chain, &step_ca.api.roots).unwrap();
        // Only this one has step-ca's default template, which always gives both usages.
        assert_eq!(openssl::show(&chain).contains("Client Authentication"), provisioner == "autocert");
        assert_eq!(openssl::show(&chain).contains("O = admins"), provisioner != "autocert");
        operator.stop();
    }
    site.await_event("shop", "UsagesIgnored", &[".Insecure.User.extKeyUsage"]);
    site.await_event("shop", "SubjectDropped", &[".Token.o"]);
}
