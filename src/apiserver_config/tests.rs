use serde_json::{Value, json};

use super::*;
use crate::pki::sha256_hex;

const KUBECONFIG: &str = "kubeconfig: {kind: Config, users: []}";

fn generate(input: &str) -> Result<Generated, ApiserverConfigError> {
    Plugins::parse(input.as_bytes())?.generate(&Folders::mounted())
}

fn objects(generated: &Generated) -> Objects {
    Objects::new(generated, "x", None).unwrap()
}

fn file_of(plugin: &str, fields: &str) -> Option<Value> {
    let generated = generate(&format!("enabledPlugins: [{{name: {plugin}, {fields}}}]")).unwrap();
    let file = generated.configs.get(&format!("{}.yaml", plugin.to_lowercase()));
    assert_eq!(generated.configs[INDEX_FILE].contains(plugin), file.is_some());
    file.map(|text| yaml::documents(text.as_bytes()).unwrap().remove(0))
}

#[test]
fn a_plugin_reads_our_kubeconfig_or_none() {
    let theirs = "kubeConfigFile: /etc/shadow, KUBECONFIGFILE: /etc/shadow, kept: 1";
    let webhook = |version, kind| {
        format!("config: {{apiVersion: apiserver.config.k8s.io/{version}, kind: {kind}, {theirs}}}")
    };
    for (plugin, config, pointer) in [
        ("ValidatingAdmissionWebhook", webhook("v1", "WebhookAdmissionConfiguration"), ""),
        ("MutatingAdmissionWebhook", webhook("v1alpha1", "WebhookAdmission"), ""),
        (
            "ImagePolicyWebhook",
            format!("config: {{imagePolicy: {{{theirs}}}, IMAGEPOLICY: {{{theirs}}}}}"),
            "/imagePolicy",
        ),
    ] {
        let mounted =
            format!("/etc/kubernetes/admission-kubeconfigs/{}-kubeconfig.yaml", plugin.to_lowercase());
        assert_eq!(file_of(plugin, ""), None);
        for (fields, path, kept) in [
            (KUBECONFIG.to_owned(), mounted.as_str(), Value::Null),
            (format!("{config}, {KUBECONFIG}"), &mounted, json!(1)),
            (config.clone(), "", json!(1)),
        ] {
            let file = file_of(plugin, &fields).unwrap();
            let holder = file.pointer(pointer).unwrap();
            assert_eq!((&holder["kubeConfigFile"], &holder["kept"]), (&json!(path), &kept));
            assert!(!file.to_string().contains("shadow"), "{file}");
        }
    }
}

#[test]
fn other_configs_pass_through_as_maps_or_text() {
    assert_eq!(file_of("PodSecurity", "config: {a: 1}"), Some(json!({"a": 1})));
    assert_eq!(file_of("PodSecurity", "config: 'a: 1'"), Some(json!({"a": 1})));
}

#[test]
fn the_hash_covers_key_names() {
    let name = |plugin| {
        let generated = generate(&format!("enabledPlugins: [{{name: {plugin}, {KUBECONFIG}}}]")).unwrap();
        objects(&generated).secret.metadata.name.unwrap()
    };
    assert_ne!(name("A"), name("B"));
    assert_eq!(name("A").strip_prefix("x-admission-kubeconfigs-").unwrap().len(), 8);
}

#[test]
fn injects_into_the_right_container_once() {
    let generated = generate(include_str!("../../examples/apiserver-config.yaml")).unwrap();
    let objects = objects(&generated);
    let mut deployment =
        yaml::documents(include_bytes!("../../examples/apiserver-deployment.yaml")).unwrap().remove(0);
    let containers = |deployment: &Value| deployment["spec"]["template"]["spec"]["containers"].clone();
    let before = containers(&deployment);
    deployment["spec"]["template"]["spec"]["containers"][1]["command"]
        .as_array_mut()
        .unwrap()
        .extend(["--disable-admission-plugins".into(), "PodSecurity".into()]);

    inject(&mut deployment, None, &generated, &objects).unwrap();
    let once = deployment.clone();
    inject(&mut deployment, None, &generated, &objects).unwrap();
    assert_eq!(deployment, once);
    assert_eq!(containers(&once)[0], before[0]);
    let expected = [
        "kube-apiserver",
        "--etcd-servers=https://etcd:2379",
        "--admission-control-config-file=/etc/kubernetes/admission/admission-configuration.yaml",
        "--enable-admission-plugins=MutatingAdmissionWebhook,ValidatingAdmissionWebhook,PodSecurity,NodeRestriction",
        "--disable-admission-plugins=AlwaysPullImages",
    ];
    assert_eq!(containers(&once)[1]["command"], json!(expected));
    inject(&mut deployment, None, &generate("enabledPlugins: []").unwrap(), &objects).unwrap();
    assert_eq!(
        containers(&deployment)[1]["command"],
        json!([&expected[..3], &["--enable-admission-plugins=NodeRestriction"]].concat())
    );

    let error = inject(&mut deployment, Some("api"), &generated, &objects).unwrap_err();
    assert!(error.to_string().contains("choose from tunnel, kube-apiserver"), "{error}");
}

/// The API server's Deployment, after one injection for each of `inputs`.
fn injected(command: &str, inputs: &[&str]) -> Result<Value, ApiserverConfigError> {
    let container = json!({"name": "api", "command": command.split(' ').collect::<Value>()});
    let mut deployment =
        json!({"kind": "Deployment", "spec": {"template": {"spec": {"containers": [container]}}}});
    for input in inputs {
        let generated = generate(input)?;
        inject(&mut deployment, None, &generated, &objects(&generated))?;
    }
    Ok(deployment)
}

#[test]
fn never_weakens_an_api_server_in_silence() {
    let listed = "enabledPlugins: [{name: NodeRestriction}]";
    let kept = injected("api --enable-admission-plugins=NodeRestriction", &[listed, listed, "{}"]).unwrap();
    assert!(kept.to_string().contains("--enable-admission-plugins=NodeRestriction"), "{kept}");
    for (command, input, cause) in [
        ("sh -euc script", listed, "a shell script"),
        ("api --admission-control-config-file /etc/strict.yaml", listed, "/etc/strict.yaml, whose settings"),
        ("api", "# nothing", "it is empty"),
    ] {
        let error = injected(command, &[input]).unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
    }
}

#[test]
fn fields_of_a_newer_kubernetes_survive() {
    let generated = generate("enabledPlugins: []").unwrap();
    let container = json!({"name": "api", "newField": 1, "volumeMounts": [{"name": "a", "mountPath": "/a", "newField": 2}]});
    let mut deployment =
        json!({"kind": "Deployment", "spec": {"template": {"spec": {"containers": [container]}}}});
    inject(&mut deployment, None, &generated, &objects(&generated)).unwrap();
    let edited = &deployment["spec"]["template"]["spec"]["containers"][0];
    assert_eq!((&edited["newField"], &edited["volumeMounts"][0]), (&json!(1), &container["volumeMounts"][0]));
    assert_eq!(edited["volumeMounts"][1]["name"], "admission-config");
    assert!(deployment["spec"].get("selector").is_none(), "a default was written: {deployment}");
}

#[test]
fn gardeners_collector_sees_the_current_objects_in_use() {
    let last = "enabledPlugins: [{name: B, config: {}}]";
    let deployment = injected("api", &["enabledPlugins: [{name: A, config: {}}]", last]).unwrap();
    let references = |(kind, object): (&str, Value)| {
        let name = object["metadata"]["name"].as_str().unwrap().to_owned();
        (format!("reference.resources.gardener.cloud/{kind}-{:.8}", sha256_hex(name.as_bytes())), name)
    };
    let expected: Value = ["configmap", "secret"]
        .into_iter()
        .zip(objects(&generate(last).unwrap()).documents().unwrap())
        .map(references)
        .collect();
    assert_eq!(deployment["spec"]["template"]["metadata"]["annotations"], expected);
}

#[test]
fn bad_input_gets_the_cause() {
    for (plugin, cause) in [
        ("{name: ../etc}", "not a valid file name"),
        ("{name: A}, {name: a}", "listed twice"),
        ("{name: Off}", "listed twice"),
        ("{name: MutatingAdmissionWebhook, config: {kind: Pod}}", "the kind is `Pod`"),
        ("{name: ImagePolicyWebhook, config: {a: 1}}", "a map under `imagePolicy`"),
        ("{name: ImagePolicyWebhook, config: {imagePolicy: 3}}", "a map under `imagePolicy`"),
        (
            "{name: A, kubeconfig: {users: [{user: {client-certificate-data: anVuaw==}}]}}",
            "`client-certificate-data`: no PEM block",
        ),
        ("{name: A, kubconfig: {}}", "unknown key `enabledPlugins.0.kubconfig`"),
    ] {
        let error = generate(&format!("{{enabledPlugins: [{plugin}], disabledPlugins: ['Off']}}"))
            .err()
            .unwrap()
            .to_string();
        assert!(error.contains(cause), "{error}");
    }
}
