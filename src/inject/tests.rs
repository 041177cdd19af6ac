use proptest::{collection::vec, option, prelude::*, sample::select};
use serde_json::{Value, json};

use super::*;
use crate::{
    config::{ConfigError, yaml},
    policy::{Denial, Rules},
    properties::seeded,
    wellknown::{CERTS_DIR, env},
    workload::{self, pod::Identity},
};

const AUTOCERT: &str = include_str!("../../examples/autocert-config.yaml");

struct TestWebhook {
    injector: Injector,
    rules: Rules,
    step_ca: Option<BaseUrl>,
}

impl TestWebhook {
    fn decide<'a>(&'a self, pod: &'a object::Pod) -> Result<Option<Decision<'a>>, Denial> {
        workload::pod::decide(
            pod,
            "shop",
            &self.rules,
            &[],
            &self.injector.profile(Ok(()), self.step_ca.is_some()),
        )
    }
}

fn webhook(config: &str) -> TestWebhook {
    let parsed = Config::parse(config.as_bytes()).unwrap();
    TestWebhook {
        injector: try_injector(config).unwrap(),
        rules: Rules::new(&parsed, Vec::new()),
        step_ca: parsed.issuer().remote_url().cloned(),
    }
}

fn try_injector(config: &str) -> Result<Injector, ConfigError> {
    let config = Config::parse(config.as_bytes()).unwrap();
    let image = AgentImage { name: "gatehouse".into(), pull_policy: None };
    Injector::new(&config, &image)
}

fn pod(annotations: &[(&str, &str)]) -> Value {
    let mut pod = json!({"metadata": {"generateName": "web-", "annotations": {annotations::NAME: "web.shop.svc"}}, "spec": {"containers": [{"name": "app"}]}});
    for (key, value) in annotations {
        pod["metadata"]["annotations"][key] = (*value).into();
    }
    pod
}

/// The pod as the API server would have it after our patch.
fn admit(webhook: &TestWebhook, object: &Value) -> Result<Value, Denial> {
    let (pod, mut patched) = (yaml::typed(object).unwrap(), object.clone());
    if let Some(decision) = webhook.decide(&pod)? {
        let authority = AuthorityUrls {
            by_name: "https://ca:9000".parse().unwrap(),
            by_address: "https://10.96.0.9:9000".parse().ok(),
        };
        let token = decision.token_subject().map(|subject| TokenRef::new(subject, "uid"));
        if let Some(patch) = webhook.injector.patch(
            &decision,
            &BootstrapInputs {
                authority: &authority,
                step_ca: webhook.step_ca.as_ref(),
                fingerprint: "abcd",
                token: token.as_ref(),
            },
        )? {
            json_patch::patch(&mut patched, &serde_json::from_slice::<json_patch::Patch>(&patch).unwrap())
                .unwrap();
        }
    }
    Ok(patched)
}

fn names(list: &Value) -> Vec<&str> {
    list.as_array().into_iter().flatten().map(|item| item["name"].as_str().unwrap()).collect()
}

fn variable<'a>(container: &'a Value, name: &str) -> &'a Value {
    container["env"].as_array().unwrap().iter().find(|variable| variable["name"] == name).unwrap()
}

#[test]
fn autocerts_images_get_exactly_autocerts_env() {
    let pod = admit(
        &webhook(AUTOCERT),
        &pod(&[(annotations::OWNER, "10:20"), (annotations::MODE, "600"), (annotations::DURATION, "90m")]),
    )
    .unwrap();
    let [bootstrapper, renewer] = [0, 1].map(|index| &pod["spec"]["initContainers"][index]);
    let shared = ["COMMON_NAME", "STEP_CA_URL", "POD_NAME", "NAMESPACE", "CLUSTER_DOMAIN"];
    assert_eq!(names(&renewer["env"]), shared);
    assert_eq!(
        names(&bootstrapper["env"]),
        [&shared[..], &["DURATION", "OWNER", "MODE", "STEP_FINGERPRINT", "STEP_NOT_AFTER", "STEP_TOKEN"]]
            .concat()
    );
    for (name, value) in [
        ("DURATION", "1h30m"),
        ("OWNER", "10:20"),
        ("MODE", "0600"),
        ("STEP_NOT_AFTER", "24h"),
        ("STEP_CA_URL", "https://ca.step.svc.cluster.local"),
    ] {
        assert_eq!(variable(bootstrapper, name)["value"], value);
    }
    assert_eq!(variable(bootstrapper, "STEP_TOKEN")["valueFrom"]["secretKeyRef"]["optional"], true);
    assert_eq!((&bootstrapper["args"], &bootstrapper["securityContext"]), (&Value::Null, &Value::Null));
    assert_eq!(names(&pod["spec"]["volumes"]), ["certs"]);
}

#[test]
fn init_first_and_bootstrapper_only_shape_the_init_containers() {
    let order = |config, annotations| {
        let mut pod = pod(annotations);
        pod["spec"]["initContainers"] = json!([{"name": "own"}]);
        names(&admit(&webhook(config), &pod).unwrap()["spec"]["initContainers"]).join(" ")
    };
    assert_eq!(order("", &[]), "own gatehouse-bootstrapper gatehouse-renewer");
    assert_eq!(
        order("", &[(annotations::INIT_FIRST, "TRUE")]),
        "gatehouse-bootstrapper gatehouse-renewer own"
    );
    assert_eq!(order("", &[(annotations::BOOTSTRAPPER_ONLY, "True")]), "own gatehouse-bootstrapper");
    assert_eq!(order("enrollment: serviceAccount", &[]), "own gatehouse-renewer");
}

#[test]
fn a_pod_keeps_its_own_certs_volume() {
    let mut pod = pod(&[]);
    pod["spec"]["volumes"] = json!([{"name": "certs"}]);
    let spec = &admit(&webhook(AUTOCERT), &pod).unwrap()["spec"];
    assert_eq!(names(&spec["volumes"]), ["certs", "certs-2"]);
    assert_eq!(names(&spec["initContainers"][0]["volumeMounts"]), ["certs-2"]);
}

#[test]
fn only_a_real_injection_is_believed() {
    let claimed = pod(&[(annotations::STATUS, "injected"), (annotations::VOLUME, "gatehouse-certs")]);
    assert_eq!(names(&admit(&webhook(""), &claimed).unwrap()["spec"]["initContainers"]).len(), 2);

    let mut autocerts = pod(&[(annotations::STATUS, "injected")]);
    autocerts["spec"]["volumes"] = json!([{"name": "certs"}]);
    autocerts["spec"]["initContainers"] = json!([{"name": "boot", "env": [{"name": "STEP_CA_URL"}], "volumeMounts": [{"name": "certs", "mountPath": CERTS_DIR}]}]);
    assert_eq!(admit(&webhook(""), &autocerts), Ok(autocerts));
}

#[test]
fn a_second_pass_mounts_only_new_containers() {
    let webhook = webhook("imagePullSecrets: [{name: pull}]");
    let mut pod = admit(&webhook, &pod(&[])).unwrap();
    assert_eq!(names(&pod["spec"]["imagePullSecrets"]), ["pull"]);
    pod["spec"]["containers"].as_array_mut().unwrap().push(json!({"name": "proxy"}));
    assert!(webhook.decide(&yaml::typed(&pod).unwrap()).unwrap().unwrap().token_subject().is_none());
    let again = admit(&webhook, &pod).unwrap();
    pod["spec"]["containers"][1]["volumeMounts"] =
        json!([{"name": "gatehouse-certs", "mountPath": CERTS_DIR, "readOnly": true}]);
    assert_eq!(again, pod);
}

#[test]
fn a_pod_restored_from_a_backup_gets_todays_addresses() {
    let step_ca = "caUrl: https://step";
    for (then, now) in [("", ""), ("", step_ca), (step_ca, "")] {
        let saved = admit(&webhook(then), &pod(&[])).unwrap().to_string();
        let saved = saved.replace("https://ca:9000", "https://old:9000").replace("abcd", "0123");
        let restored = admit(&webhook(now), &serde_json::from_str(&saved).unwrap()).unwrap();
        for agent in restored["spec"]["initContainers"].as_array().unwrap() {
            let ca = if now.is_empty() { "https://ca:9000" } else { "https://step" };
            assert_eq!(variable(agent, env::CA_URL)["value"], ca);
            assert_eq!(variable(agent, env::FINGERPRINT)["value"], "abcd");
            assert!(
                agent.to_string().contains("https://ca:9000") && !agent.to_string().contains("old"),
                "{agent}"
            );
        }
    }
}

#[test]
fn users_text_is_not_expanded_by_the_kubelet() {
    let pod = admit(&webhook(""), &pod(&[(annotations::PKCS12_PASSWORD, "$(STEP_TOKEN)")])).unwrap();
    assert_eq!(variable(&pod["spec"]["initContainers"][0], env::PKCS12_PASSWORD)["value"], "$$(STEP_TOKEN)");
}

#[test]
fn spaces_and_empty_items_in_lists_do_not_matter() {
    let sans = |list| {
        let pod = yaml::typed(&pod(&[(annotations::SANS, list)])).unwrap();
        Identity::of(&pod, "shop", &webhook("").rules).unwrap().unwrap().subject.to_string()
    };
    assert_eq!(sans(" a ,, B.,\n10.0.0.1, a,"), "CN=web.shop.svc,a,b,10.0.0.1");
    assert_eq!(sans(" , "), "CN=web.shop.svc,web.shop.svc");
}

#[test]
fn a_patch_has_room_for_the_most_names_and_containers_but_not_for_padding() {
    let longest = |index| format!("{index:063}.{0}.{0}.{1}", "a".repeat(63), "a".repeat(61));
    let sans = (1..crate::pki::MAX_SANS).map(longest).collect::<Vec<_>>().join(",");
    let mut largest = pod(&[(annotations::SANS, &sans)]);
    for list in ["initContainers", "containers"] {
        largest["spec"][list] = (0..126).map(|index| json!({"name": format!("{list}-{index}")})).collect();
    }
    let admitted = admit(&webhook("namePolicy: open"), &largest).unwrap();
    assert_eq!(names(&admitted["spec"]["containers"][125]["volumeMounts"]), ["gatehouse-certs"]);

    let padded = format!("localhost,{}127.0.0.1", " ".repeat(patch::MAX_SIZE));
    let denial = admit(&webhook(""), &pod(&[(annotations::SANS, &padded)])).unwrap_err();
    assert!(denial.code == 422 && denial.message.contains("the limit is 80 KiB"), "{denial}");
}

#[test]
fn short_templates_cannot_expand_to_a_huge_certificate() {
    let with_uris = |count| {
        let uris: Vec<_> = (0..count)
            .map(|index| format!("https://web.shop.svc/{index}/{}", "{podName}".repeat(8)))
            .collect();
        let mut pod = pod(&[(annotations::SANS, &uris.join(","))]);
        pod["metadata"]["name"] = "a".repeat(250).into();
        admit(&webhook("namePolicy: open"), &pod)
    };
    with_uris(16).unwrap();
    let message = with_uris(17).unwrap_err().message;
    assert!(message.contains("at most 32 KiB"), "{message}");
}

#[test]
fn a_bad_annotation_is_named_with_its_value_and_the_fix() {
    let many = (0..101).map(|n| format!("n{n}")).collect::<Vec<_>>().join(",");
    for (key, value, fix) in [
        (annotations::NAME, "a.shop.svc, b.shop.svc", annotations::SANS),
        (annotations::SANS, "spiffe://a/b, https://example.com", "not a valid SVID"),
        (annotations::NAME, "{pod}.shop.svc", "the placeholders are {podName}"),
        (annotations::SANS, "kubernetes.default.svc", "reserved"),
        (annotations::SANS, &many, "at most 100 SANs"),
        (annotations::DURATION, "1d", "such as `90s`"),
        (annotations::DURATION, "25h", "to 24h (`maxCertLifetime`)"),
        (annotations::INIT_FIRST, "yes", "`true` or `false`"),
        (annotations::OWNER, "www-data", "`1000:1000`"),
        (annotations::MODE, "0888", "octal"),
        (annotations::MODE, "0044", "owner must be able to read"),
        (annotations::KEY_TYPE, "dsa", "`rsa-2048`"),
        (annotations::FORMATS, "jks", "`pkcs12`"),
        (annotations::MOUNT_PATH, "tls", "absolute path"),
        (annotations::MOUNT_PATH, "/run/secrets/", "inside the certificate's folder"),
        (annotations::AGENT_RESOURCES, "memory=64m", "`cpu=100m, memory=64Mi`"),
        (annotations::CONTAINERS, "ap", "choose from app"),
        (annotations::RELOAD_URL, "http://example.com/", "on loopback"),
        (annotations::VERIFY_PORT, "0", "from 1 to 65535"),
        (annotations::VERIFY_PORT, "https", "one port number"),
        (annotations::RELOAD_SIGNAL, "HUP", "name the process"),
        (annotations::RELOAD_PROCESS, "nginx", "shareProcessNamespace"),
    ] {
        let message = admit(&webhook(""), &pod(&[(key, value)])).unwrap_err().message;
        assert!(message.contains(&format!("{key}=\"{value:.100}")) && message.contains(fix), "{message}");
    }
}

#[test]
fn an_address_in_the_authors_status_is_not_the_pods_own() {
    let mut pod = pod(&[(annotations::SANS, "10.9.9.9")]);
    pod["status"] = json!({"podIPs": [{"ip": "10.9.9.9"}]});
    let denial = admit(&webhook("namePolicy: strict"), &pod).unwrap_err();
    assert!(denial.message.contains("`10.9.9.9` is not a name of namespace"), "{denial}");
}

#[test]
fn a_nodes_addresses_need_a_grant() {
    let mut pod = pod(&[(annotations::SANS, "{podIPs}")]);
    pod["spec"]["hostNetwork"] = true.into();
    assert!(admit(&webhook("namePolicy: strict"), &pod).unwrap_err().message.contains("grant its network"));
    admit(&webhook("{namePolicy: strict, allowedNames: {shop: [10.0.0.0/8]}}"), &pod).unwrap();
}

#[test]
fn a_signal_needs_a_running_container_of_the_agents_user() {
    let mut pod = pod(&[(annotations::RELOAD_PROCESS, "nginx")]);
    pod["spec"] = json!({
        "shareProcessNamespace": true,
        "securityContext": {"runAsUser": 1000},
        "initContainers": [{"name": "setup"}],
        "containers": [{"name": "app", "securityContext": {"runAsUser": 101}, "env": [{"name": "STEP_CA_URL"}]}],
    });
    assert!(admit(&webhook(""), &pod).unwrap_err().message.contains("the same user"));
    pod["spec"]["containers"][0]["securityContext"] = Value::Null;
    admit(&webhook(""), &pod).unwrap();
}

#[test]
fn a_container_that_mounts_the_volume_itself_gets_the_usual_mount_too() {
    let mut pod = pod(&[]);
    pod["spec"]["containers"][0]["volumeMounts"] = json!([{"name": "certs", "mountPath": "/etc/tls"}]);
    assert_eq!(
        admit(&webhook(AUTOCERT), &pod).unwrap()["spec"]["containers"][0]["volumeMounts"][1]["mountPath"],
        CERTS_DIR
    );
}

#[test]
fn autocerts_images_are_known_under_a_mirrors_name() {
    let is_autocert = |image| {
        webhook(&format!("renewer: {{name: autocert-renewer, image: '{image}'}}"))
            .injector
            .renewer
            .is_autocert
    };
    assert_eq!(["mirror/step-renewer:1", "mirror/gatehouse:1", ""].map(is_autocert), [true, false, false]);
}

#[test]
fn a_template_that_would_break_every_pod_is_a_config_error() {
    for (config, cause) in [
        ("renewer: {name: Bad_Name}", "`renewer.name`: `Bad_Name`"),
        ("certsVolume: {name: Bad_Name}", "`certsVolume.name`: `Bad_Name`"),
        ("renewer: {name: gatehouse-bootstrapper}", "the bootstrapper's name too"),
        ("bootstrapper: {livenessProbe: {periodSeconds: 1}}", "no probe"),
        ("renewer: {securityContext: {runAsUser: 7}}", "the same user"),
    ] {
        let error = try_injector(config).unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
    }
}

/// Whether all of `part` is in `whole`, with lists in their order.
fn contains(whole: &Value, part: &Value) -> bool {
    match (whole, part) {
        (Value::Object(whole), Value::Object(part)) => {
            part.iter().all(|(key, value)| whole.get(key).is_some_and(|kept| contains(kept, value)))
        }
        (Value::Array(whole), Value::Array(part)) => {
            let mut rest = whole.iter();
            part.iter().all(|item| rest.any(|kept| contains(kept, item)))
        }
        _ => part.is_null() || whole == part,
    }
}

fn any_pod() -> impl Strategy<Value = Value> {
    let name =
        || select(&["app", "certs", "gatehouse-certs", "gatehouse-renewer", "gatehouse-enrolment"][..]);
    let mount = move || {
        (name(), select(&["/data", CERTS_DIR][..]))
            .prop_map(|(name, path)| json!({"name": name, "mountPath": path}))
    };
    let container = move || {
        (name(), option::of(vec(mount(), 0..3)))
            .prop_map(|(name, mounts)| json!({"name": name, "volumeMounts": mounts, "fieldOfTomorrow": 1}))
    };
    let volumes = option::of(vec(name().prop_map(|name| json!({"name": name})), 0..3));
    (vec(container(), 1..4), option::of(vec(container(), 0..3)), volumes, any::<[bool; 3]>()).prop_map(
        |(containers, init, volumes, flags)| {
            let mut pod = pod(&[
                (annotations::INIT_FIRST, &flags[0].to_string()),
                (annotations::BOOTSTRAPPER_ONLY, &flags[1].to_string()),
            ]);
            pod["metadata"]["labels"] = json!(flags[2].then(|| json!({"a/b~c": "d"})));
            pod["spec"] = json!({"containers": containers, "initContainers": init, "volumes": volumes});
            pod
        },
    )
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn a_patch_applies_keeps_every_field_and_is_empty_the_second_time(
        pod in any_pod(),
        config in select(&["", "enrollment: serviceAccount", AUTOCERT][..]),
    ) {
        let webhook = webhook(config);
        let once = admit(&webhook, &pod).unwrap();
        prop_assert!(once != pod && contains(&once, &pod));
        prop_assert_eq!(admit(&webhook, &once).unwrap(), once);
    }

    #[test]
    fn any_annotation_text_is_admitted_or_named_in_the_denial(key in select(&annotations::ALL[..]), value in r"\PC{0,12}|[0-9a-z:.,*{}@/%\[\] -]{0,20}|[0-9.e+-]{1,25}[hms]") {
        if let Err(denial) = admit(&webhook(""), &pod(&[(key, &value)])) {
            prop_assert!(denial.message.contains(key), "{}", denial);
        }
    }
}

#[test]
fn the_agents_user_suits_every_container_or_stays_as_it_is() {
    let (private, reload) = ((annotations::MODE, "0600"), (annotations::RELOAD_PROCESS, "nginx"));
    for (annotation, users, expected) in [
        (private, [Some(7), Some(7)], Some(7)),
        (private, [Some(7), Some(0)], Some(7)),
        (private, [Some(7), None], None),
        (private, [Some(7), Some(8)], None),
        (reload, [Some(7), Some(7)], Some(7)),
        (reload, [None, Some(65534)], Some(0)),
    ] {
        let mut pod = pod(&[annotation]);
        let container = |(name, user)| json!({"name": name, "securityContext": {"runAsUser": user}});
        let containers: Vec<_> = ["a", "b"].into_iter().zip(users).map(container).collect();
        pod["spec"] = json!({"shareProcessNamespace": true, "containers": containers});
        let admitted = admit(&webhook(""), &pod).unwrap();
        let user = admitted["spec"]["initContainers"][0]["securityContext"]["runAsUser"].as_i64();
        assert_eq!(user, expected, "{annotation:?} {users:?}");
    }
}
