//! Other people's code judges our files, for each issuer, each way of delivery and each type of key.

use serde_json::{Value, json};

use crate::{
    ca::tls_secret,
    csr,
    local_pod::LocalPod,
    pod_certificates::{answer, ask},
    service_secrets::service,
    support::{
        Scratch, assert_has, is_at_least,
        judges::{folder, judge},
        kube::{annotated, at, pod},
        kubelet::{on_node, request_for},
        manual::{commands, shell},
        openssl::{self, CA, P256},
        process::{run, tool},
        site::Site,
        step_ca::StepCa,
        text, unbase64, until,
        vault::Vault,
    },
};

const NAME: &str = "web.shop.svc";
const STORES: [&str; 2] = ["keystore.p12", "truststore.p12"];
const KEY_TYPES: [(&str, &[&str]); 6] = [
    ("ec-p256", P256),
    ("ec-p384", &["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-384"]),
    ("rsa-2048", &["-newkey", "rsa:2048"]),
    ("rsa-3072", &["-newkey", "rsa:3072"]),
    ("rsa-4096", &["-newkey", "rsa:4096"]),
    ("ed25519", &["-newkey", "ed25519"]),
];

fn site() -> Site {
    let site = Site::empty();
    site.plane.command("serve-pod-certificates");
    site
}

fn install(site: &Site, ca: &Value) {
    site.upgrade(&json!({"config": {"enrollment": "serviceAccount", "ca": ca}}).to_string());
}

fn from_agent(site: &Site, key_type: &str) -> Scratch {
    let options = [
        ("gatehouse.dev/key-type", key_type),
        ("gatehouse.dev/formats", "pkcs12"),
        ("gatehouse.dev/spiffe", "true"),
        ("autocert.step.sm/bootstrapper-only", "true"),
    ];
    let pod = LocalPod::create(site, &annotated(pod(&format!("agent-{key_type}"), NAME), &options));
    pod.sync_volume();
    pod.bootstrap().unwrap();
    let files = folder(&pod.certs.read("site.crt"), &pod.certs.read("site.key"), &pod.certs.read("root.crt"));
    assert_has(openssl::sans(&files.read("tls.crt")), &["URI:spiffe://"]);
    for store in STORES {
        std::fs::copy(pod.certs.path(store), files.path(store)).unwrap();
    }
    files
}

fn from_secret(site: &Site, key_type: &str) -> Scratch {
    let options = [
        ("gatehouse.dev/key-type", key_type),
        ("gatehouse.dev/formats", "pkcs12"),
        ("autocert.step.sm/sans", NAME),
    ];
    site.create(&at("shop", "services"), &annotated(service(key_type, key_type), &options)).unwrap();
    Scratch::of_secret(&site.await_object(&at("shop", &format!("secrets/{key_type}"))))
}

fn from_csr(site: &Site, key_type: &str, request: &openssl::Pair) -> Scratch {
    let name = format!("csr-{key_type}");
    csr::store_key(site, &name, &request.key);
    csr::submit(
        site,
        &name,
        request,
        &json!({"spec": {"usages": ["digital signature", "server auth", "client auth"]}}),
    );
    let data = site.await_object(&at("shop", &format!("secrets/{name}")))["data"].take();
    let [chain, key, roots] = ["certificate", "private_key", "ca"].map(|entry| unbase64(&data[entry]));
    folder(&chain, &key, &roots)
}

fn from_kubelet(site: &Site, key_type: &str, key: &str) -> Scratch {
    let options = [
        ("gatehouse.dev/key-type", key_type),
        ("gatehouse.dev/enrollment", "podCertificate"),
        ("gatehouse.dev/spiffe", "true"),
    ];
    let pod = on_node(annotated(pod(&format!("kubelet-{key_type}"), NAME), &options));
    let pod = site.create(&at("shop", "pods"), &pod).unwrap();
    let status = answer(site, &ask(site, &pod, &request_for(&pod, key)));
    folder(text(&status["certificateChain"]), key, &site.bundle("shop"))
}

/// step-ca signs only what has a CSR, which the kubelet of Kubernetes 1.34 does not send.
fn assert_all_accepted(site: &Site, signs_for_kubelet: bool) {
    let mut all = Vec::new();
    for (key_type, options) in KEY_TYPES {
        let request = openssl::request(&format!("/CN={NAME}"), &[options]);
        all.push(("the agent", key_type, from_agent(site, key_type)));
        all.push(("a Secret", key_type, from_secret(site, key_type)));
        all.push(("a CSR", key_type, from_csr(site, key_type, &request)));
        if signs_for_kubelet && key_type != "rsa-2048" {
            all.push(("the kubelet", key_type, from_kubelet(site, key_type, &request.key)));
        }
    }
    let folders: Vec<_> = all.iter().map(|(.., folder)| folder).collect();
    let rejected: Vec<_> =
        all.iter().zip(judge(&folders)).filter(|(_, verdicts)| *verdicts != ["ok"; 4]).collect();
    let rejected: Vec<_> =
        rejected.iter().map(|((way, key_type, _), verdicts)| (way, key_type, verdicts)).collect();
    assert!(rejected.is_empty(), "{rejected:#?}");

    // The Java judge has opened every store with the same code, and keytool is slow to start.
    for (folder, (store, entry)) in folders
        .iter()
        .flat_map(|it| {
            STORES.iter().zip(["PrivateKeyEntry", "trustedCertEntry"]).map(move |store| (it, store))
        })
        .take(4)
    {
        let listed =
            run(tool("keytool").args(["-list", "-storepass", "changeit", "-keystore", &folder.path(store)]));
        assert_has(listed.unwrap(), &[entry]);
    }
    assert!(!site.status().contains("CA files"), "{}", site.status());
}

#[test]
fn from_the_built_in_ca() {
    let site = site();
    install(&site, &json!({}));
    let _operator = site.replica(&[]);
    assert_all_accepted(&site, true);
}

#[test]
fn from_a_supplied_ca() {
    let (site, rsa) = (site(), KEY_TYPES[2].1);
    let root = openssl::certificate("/DC=com/DC=example/CN=Root", None, &[rsa, CA]);
    let policy = openssl::certificate("/CN=Policy", Some(&root), &[P256, CA]);
    let issuing = openssl::certificate("/CN=Issuing", Some(&policy), &[rsa, CA]);
    let (root_first, chain_file) = (root.pem.clone() + &issuing.pem, policy.pem + &root.pem);
    site.apply(&tls_secret("own", &root_first, &issuing.key, &chain_file), &[]).unwrap();
    install(&site, &json!({"secretName": "own"}));
    let _operator = site.replica(&[]);
    assert_eq!(site.bundle("shop"), root.pem);
    assert_all_accepted(&site, true);
}

#[test]
fn from_an_intermediate_that_the_manuals_commands_have_signed() {
    let (site, dir, page) = (site(), Scratch::new(), include_str!("../../docs/tasks/issuers.md"));
    install(&site, &json!({"imported": true}));
    let _operator = site.replica(&[]);
    let steps = ["gatehouse ca request >gatehouse.csr", "gatehouse ca import gatehouse.crt root.crt"];
    assert_has(page, &steps);
    let recipe = ["Making a root with OpenSSL", "Signing the request with OpenSSL"]
        .map(|it| commands(page, it))
        .concat();
    run(shell(&site, &[steps[0], &recipe, steps[1]].join("\n")).current_dir(dir.path(""))).unwrap();
    until("the root", || site.bundle("shop") == dir.read("root.crt"));
    assert_all_accepted(&site, true);
}

#[test]
fn from_vault() {
    let site = site();
    let vault = Vault::start(&site.plane);
    install(&site, &vault.config());
    let _operator = site.replica(&[]);
    assert_all_accepted(&site, true);
}

#[test]
fn from_step_ca() {
    let site = Site::empty();
    let step_ca = StepCa::init(&site.plane.address, 9443);
    let _process = step_ca.start();
    step_ca.store_password(&site);
    site.upgrade(&step_ca.values(json!({"enrollment": "serviceAccount"})));
    let operator = site.replica(&[]);
    operator.await_log(&["found the provisioner's key"]);
    assert_all_accepted(&site, is_at_least("1.37"));
}
