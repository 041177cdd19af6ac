//! The kubelet's part in a PodCertificateRequest, for where there is no kubelet.

use base64::{Engine, prelude::BASE64_STANDARD};
use serde_json::{Value, json};

use super::{
    Scratch, is_at_least, items,
    kube::with,
    openssl::{self, P256},
    process::{run, tool},
    text,
};

/// The version of the API that a kubelet of the test cluster uses.
pub fn api_version() -> &'static str {
    [("1.37", "v1"), ("1.35", "v1beta1")]
        .into_iter()
        .find(|(since, _)| is_at_least(since))
        .map_or("v1alpha1", |it| it.1)
}

pub fn requests(namespace: &str) -> String {
    format!("/apis/certificates.k8s.io/{}/namespaces/{namespace}/podcertificaterequests", api_version())
}

pub fn trust_bundle() -> String {
    let version = if is_at_least("1.37") { "v1" } else { "v1beta1" };
    format!("/apis/certificates.k8s.io/{version}/clustertrustbundles/gatehouse.dev:workload:roots")
}

pub fn on_node(pod: Value) -> Value {
    with(pod, &json!({"spec": {"nodeName": "node"}}))
}

pub fn hand_written(pod: Value) -> Value {
    let source = json!({"signerName": "gatehouse.dev/workload", "keyType": "ECDSAP256", "credentialBundlePath": "pem"});
    with(
        on_node(pod),
        &json!({"spec": {"volumes": [{"name": "own", "projected": {"sources": [{"podCertificate": source}]}}]}}),
    )
}

pub fn projection(pod: &Value) -> &Value {
    let sources = items(&pod["spec"]["volumes"])
        .iter()
        .map(|volume| &volume["projected"]["sources"][0]["podCertificate"]);
    sources.into_iter().find(|source| source.is_object()).unwrap_or(&Value::Null)
}

/// What a kubelet of the test cluster sends for a stored pod.
pub fn request(pod: &Value) -> Value {
    request_for(pod, &openssl::request("/", &[P256]).key)
}

pub fn request_for(pod: &Value, key: &str) -> Value {
    let request = request_with_bare_key(pod, key);
    if !is_at_least("1.36") {
        return request;
    }
    let dir = Scratch::new();
    let args = [
        "req",
        "-new",
        "-subj",
        "/",
        "-outform",
        "DER",
        "-key",
        &dir.write("key", key),
        "-out",
        &dir.path("csr"),
    ];
    run(tool("openssl").args(args)).unwrap();
    let csr = BASE64_STANDARD.encode(std::fs::read(dir.path("csr")).unwrap());
    with(
        request,
        &json!({"spec": {"stubPKCS10Request": csr, "pkixPublicKey": null, "proofOfPossession": null}}),
    )
}

/// What a kubelet of 1.34 or 1.35 sends.
pub fn request_with_bare_key(pod: &Value, key: &str) -> Value {
    let dir = Scratch::new();
    let (file, uid) = (dir.write("key", key), dir.write("uid", text(&pod["metadata"]["uid"])));
    let sign: &[&str] = match openssl::filter(&["pkey", "-noout", "-text_pub"], key) {
        shown if shown.contains("ED25519") => &["pkeyutl", "-sign", "-rawin", "-inkey", &file, "-in", &uid],
        shown if shown.contains("Modulus") => {
            &["dgst", "-sha256", "-sigopt", "rsa_padding_mode:pss", "-sign", &file, &uid]
        }
        _ => &["dgst", "-sha256", "-sign", &file, &uid],
    };
    let output = |args: &[&str]| {
        run(tool("openssl").args([args[0], "-out", &dir.path("out")]).args(&args[1..])).unwrap();
        BASE64_STANDARD.encode(std::fs::read(dir.path("out")).unwrap())
    };
    let spec = json!({
        "signerName": "gatehouse.dev/workload", "podName": pod["metadata"]["name"], "podUID": pod["metadata"]["uid"],
        "serviceAccountName": "default", "serviceAccountUID": "account", "nodeName": "node", "nodeUID": "node",
        "maxExpirationSeconds": projection(pod)["maxExpirationSeconds"],
        "pkixPublicKey": output(&["pkey", "-in", &file, "-pubout", "-outform", "DER"]),
        "proofOfPossession": output(sign),
    });
    json!({"metadata": {"generateName": "req-"}, "spec": spec})
}
