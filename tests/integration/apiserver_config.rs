//! `gatehouse apiserver-config`, and the client certificate that it lets an API server present.

use std::os::unix::fs::PermissionsExt;

use serde_json::json;

use crate::{
    limits::Caller,
    local_pod::LocalPod,
    support::{
        Scratch, assert_has,
        kube::{assert_refused, at, await_refusal, pod},
        openssl::{self, CA, P256},
        plane::Plane,
        process::{gatehouse, run},
        project,
        site::Site,
    },
};

#[test]
fn a_real_api_server_on_the_generated_files_passes_the_client_ca() {
    let ca = openssl::certificate("/CN=Clients", None, &[P256, CA]);
    let identity = openssl::certificate(
        "/CN=apiserver",
        Some(&ca),
        &[P256, &["-addext", "extendedKeyUsage=clientAuth"]],
    );
    let site = Site::install(&json!({"webhooks": {"clientCA": ca.pem}}).to_string());
    let _operator = site.launch(&[]).ready();
    await_refusal(&["failed calling webhook", "provide credentials"], || {
        site.dry_run(&at("shop", "pods"), &pod("web", "web.shop.svc"))
    });

    site.files.write("webhook-client.crt", &identity.pem);
    site.files.write("webhook-client.key", &identity.key);
    let example = std::fs::read_to_string(project("examples/apiserver-config.yaml")).unwrap();
    let input = example
        .replace("/etc/kubernetes/pki/", &site.files.path(""))
        .replace("gatehouse.gatehouse.svc:443", &site.webhooks.address);
    let args = [
        "apiserver-config",
        "-f",
        &site.files.write("plugins.yaml", input),
        "--output-dir",
        &site.files.path("out"),
    ];
    let flags = site.gatehouse(&args).unwrap();
    let kubeconfig = || {
        std::fs::metadata(
            site.files.path("out/admission-kubeconfigs/mutatingadmissionwebhook-kubeconfig.yaml"),
        )
        .unwrap()
    };
    let written = kubeconfig();
    assert_eq!(
        (site.gatehouse(&args).unwrap(), kubeconfig().modified().unwrap()),
        (flags.clone(), written.modified().unwrap())
    );
    assert_eq!(written.permissions().mode() & 0o777, 0o600);

    site.plane.command(&format!("start-apiserver {}", flags.replace('\n', " ")));
    site.await_hooks();
    let admitted = LocalPod::create(&site, &pod("web", "web.shop.svc"));
    admitted.bootstrap().unwrap();

    let anonymous = Caller::new(&site, None);
    assert_refused(anonymous.review("/mutate", &json!({})), 401, &["--client-ca"]);
    assert_eq!(anonymous.http.get(format!("{}/healthz", anonymous.url)).send().unwrap().status(), 200);
    let workload =
        openssl::Pair { key: admitted.certs.read("site.key"), pem: admitted.certs.read("site.crt") };
    assert_eq!(
        Caller::new(&site, Some(&workload)).review("/mutate", &json!({})).unwrap_err().code,
        0,
        "the handshake must fail"
    );
    assert_eq!(Caller::new(&site, Some(&identity)).review("/mutate", &json!({})).unwrap()["allowed"], true);
}

#[test]
fn applying_twice_changes_nothing() {
    let plane = Plane::start();
    let (kube, plugins, manifest) = (
        &plane.kube,
        project("examples/apiserver-config.yaml"),
        project("examples/apiserver-deployment.yaml"),
    );
    let apply =
        || kube.gatehouse(&["apiserver-config", "-f", &plugins, "--apply", "--deployment", "kube-apiserver"]);
    assert_has(apply().unwrap_err(), &["kube-apiserver", "not found"]);
    assert_eq!(kube.list(&at("default", "secrets")).len(), 0);

    kube.kubectl(&["apply", "-f", &manifest]).unwrap();
    assert_has(apply().unwrap(), &["created", "Deployment kube-apiserver configured"]);
    assert_eq!(apply().unwrap().matches("unchanged").count(), 3);
    let [secret] = kube.list(&at("default", "secrets")).try_into().unwrap();
    assert_eq!(
        (&secret["immutable"], &secret["metadata"]["labels"]),
        (&json!(true), &json!({"resources.gardener.cloud/garbage-collectable-reference": "true"}))
    );
    let deployment =
        || kube.get("/apis/apps/v1/namespaces/default/deployments/kube-apiserver").unwrap()["spec"].clone();
    let applied = deployment();
    assert_has(
        &applied,
        &[crate::support::text(&secret["metadata"]["name"]), "/etc/kubernetes/admission-kubeconfigs"],
    );

    // The printed form says the same, and is its own fixed point.
    let print = |manifest: &str| {
        kube.gatehouse(&["apiserver-config", "-f", &plugins, "--deployment-file", manifest]).unwrap()
    };
    let printed = print(&manifest);
    assert_eq!(print(&plane.dir.write("printed.yaml", &printed)), printed);
    kube.apply(&printed, &[]).unwrap();
    assert_eq!(deployment(), applied);
}

#[test]
fn bad_input_writes_nothing() {
    let dir = Scratch::new();
    let input = dir.write("plugins.yaml", "enabledPlugins: [{name: Fine, config: {a: 1}}, {name: ImagePolicyWebhook, config: {imagePolicy: []}}]");
    let error = run(gatehouse().args(["apiserver-config", "-f", &input, "--output-dir", &dir.path("out")]))
        .unwrap_err();
    assert_has(error, &["plugin `ImagePolicyWebhook`", "a map under `imagePolicy`"]);
    assert!(!std::fs::exists(dir.path("out")).unwrap());
}
