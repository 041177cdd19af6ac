//! Every change of root has the overlap, whatever the sources. Two agents' files are used for one mTLS
//! handshake after another, and the tests cut each wait short once both pods have what it is for.

use std::sync::Arc;

use rustls::{
    ClientConfig, ClientConnection, Connection, RootCertStore, ServerConfig, ServerConnection,
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
    server::WebPkiClientVerifier,
};
use serde_json::{Value, json};

use crate::{
    ca::tls_secret,
    imported_ca,
    local_pod::LocalPod,
    support::{
        assert_has, eventually, has,
        kube::{LEASE, WORKLOAD_CA, annotated, at, pod},
        openssl::{self, CA, P256},
        operator::Operator,
        process::Daemon,
        site::Site,
        step_ca::StepCa,
        traffic::without_failure,
        unbase64, until,
        vault::Vault,
    },
};

const SET_ASIDE: &str = "gatehouse.dev/set-aside";

type Failure = Box<dyn std::error::Error + Send + Sync>;

pub struct Peers<'a> {
    site: &'a Site,
    pub pods: [(LocalPod<'a>, Daemon); 2],
}

impl<'a> Peers<'a> {
    pub fn start(site: &'a Site) -> Self {
        site.ca();
        let pods = ["server", "client"].map(|name| {
            let pod = LocalPod::create(site, &pod(name, &format!("{name}.shop.svc")));
            pod.sync_volume();
            let agent = pod.renewer();
            agent.await_log(&["will renew"]);
            (pod, agent)
        });
        Self { site, pods }
    }

    pub fn without_failure<T>(&self, work: impl FnOnce() -> T) -> T {
        let folders = self.pods.each_ref().map(|(pod, _)| pod.certs.path("..data"));
        without_failure(|| handshake(&folders), work)
    }

    /// One after the other, so that handshakes meet a pod of each kind.
    fn renew(&self) {
        for (pod, agent) in &self.pods {
            let before = pod.certs.read("site.crt");
            pod.sync_volume();
            agent.signal(rustix::process::Signal::HUP);
            pod.await_certificate(&before);
            handshake(&self.pods.each_ref().map(|(pod, _)| pod.certs.path("..data"))).unwrap();
        }
    }

    /// Plays the kubelet for both pods until `condition` holds.
    #[track_caller]
    pub fn sync_until(&self, what: &str, mut condition: impl FnMut() -> bool) {
        until(what, || {
            self.pods.iter().for_each(|(pod, _)| pod.sync_volume());
            condition()
        });
    }

    pub fn assert_under(&self, root: &str) {
        for (pod, _) in &self.pods {
            openssl::verify(&pod.certs.read("site.crt"), root).unwrap();
        }
    }

    /// Takes a change that has just been asked for through its stages. `between` runs before each.
    pub fn see_through(&self, old_root: &str, mut between: impl FnMut()) {
        let site = self.site;
        until("both roots", || openssl::count(&site.bundle("shop")) == 2);
        between();
        self.renew();
        self.assert_under(old_root);
        eventually("the stage", || {
            has(site.gatehouse(&["status"]).unwrap_or_else(|it| it), &["a new root is published, for "])
        });
        site.end_wait("switch-at");

        until("the switch", || !site.bundle("shop").starts_with(old_root));
        between();
        let new_root = site.bundle("shop").replace(old_root, "");
        self.renew();
        self.assert_under(&new_root);
        site.end_wait("retire-at");

        between();
        until("the retirement", || site.bundle("shop") == new_root);
        self.renew();
        assert!(self.pods.iter().all(|(pod, _)| pod.certs.read("root.crt") == new_root));
    }
}

fn handshake(folders: &[String; 2]) -> Result<(), Failure> {
    let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
    let read = |folder: &String| loop {
        let generation = std::fs::canonicalize(folder).unwrap();
        // The agent deletes a generation two renewals later, which on a busy machine can be while it is read.
        if let [Ok(chain), Ok(key), Ok(roots)] =
            ["site.crt", "site.key", "root.crt"].map(|name| std::fs::read(generation.join(name)))
        {
            let mut store = RootCertStore::empty();
            store.add_parsable_certificates(CertificateDer::pem_slice_iter(&roots).flatten());
            break (
                CertificateDer::pem_slice_iter(&chain).flatten().collect::<Vec<_>>(),
                PrivateKeyDer::from_pem_slice(&key).unwrap(),
                Arc::new(store),
            );
        }
    };
    let [(chain, key, roots), (client_chain, client_key, client_roots)] = folders.each_ref().map(read);
    let verifier = WebPkiClientVerifier::builder_with_provider(roots, provider.clone()).build()?;
    let server =
        ServerConfig::builder_with_provider(provider.clone()).with_safe_default_protocol_versions()?;
    let server = server.with_client_cert_verifier(verifier).with_single_cert(chain, key)?;
    let client = ClientConfig::builder_with_provider(provider).with_safe_default_protocol_versions()?;
    let client =
        client.with_root_certificates(client_roots).with_client_auth_cert(client_chain, client_key)?;
    let mut ends: [Connection; 2] = [
        ClientConnection::new(client.into(), "server.shop.svc".try_into()?)?.into(),
        ServerConnection::new(server.into())?.into(),
    ];
    while ends.iter().any(|end| end.is_handshaking()) {
        let mut flight = Vec::new();
        while ends[0].write_tls(&mut flight)? > 0 {}
        let mut unread = &flight[..];
        while !unread.is_empty() {
            ends[1].read_tls(&mut unread)?;
            ends[1].process_new_packets()?;
        }
        ends.swap(0, 1);
    }
    Ok(())
}

pub fn supply_new_root(site: &Site) {
    let root = openssl::certificate("/CN=Supplied", None, &[P256, CA]);
    let issuing = openssl::certificate("/CN=Issuing", Some(&root), &[P256, CA]);
    site.apply(&tls_secret("own", &issuing.pem, &issuing.key, &root.pem), &[]).unwrap();
}

/// As in a rollout, the old replica goes once the new one is ready, and its volumes go with it.
pub fn upgrade(site: &Site, old: Operator, values: &str) -> Operator {
    site.upgrade(values);
    let new = site.replica(&[]);
    old.stop();
    if !values.contains("caUrl") {
        std::fs::remove_dir_all(site.files.path("var/run/gatehouse/step-ca-password")).ok();
    }
    new
}

/// Visits the five sources in steps of `stride`. The strides 1 to 4 together make all twenty changes.
fn tour(stride: usize) {
    let (site, mut operator) = Site::start("");
    let (vault, step_ca) = (Vault::start(&site.plane), StepCa::init(&site.plane.address, 9443));
    let _process = step_ca.start();
    step_ca.store_password(&site);
    supply_new_root(&site);
    let ca = |ca| json!({"config": {"ca": ca}}).to_string();
    let sources = [
        ("the built-in CA", String::new()),
        ("your own CA", ca(json!({"secretName": "own"}))),
        ("an imported intermediate", ca(json!({"imported": true}))),
        ("an intermediate from Vault", ca(vault.config())),
        ("step-ca at", step_ca.values(json!({}))),
    ];
    let peers = Peers::start(&site);
    peers.without_failure(|| {
        for (name, values) in (1..=5).map(|step| &sources[step * stride % 5]) {
            let old_root = site.bundle("shop");
            operator = upgrade(&site, operator, values);
            if values.contains("imported") {
                imported_ca::import_under(&site, &openssl::certificate("/CN=Offline", None, &[P256, CA]));
            }
            peers.see_through(&old_root, || {});
            assert_has(
                site.gatehouse(&["status"]).unwrap_or_else(|it| it),
                &[name, "no rotation is under way"],
            );
        }
    });
    assert_eq!(unbase64(&site.get(WORKLOAD_CA).unwrap()["data"]["format"]), "1");
}

#[test]
fn built_in_to_supplied_to_imported_to_vault_to_step_ca_and_back() {
    tour(1);
}

#[test]
fn built_in_to_imported_to_step_ca_to_supplied_to_vault_and_back() {
    tour(2);
}

#[test]
fn built_in_to_vault_to_supplied_to_step_ca_to_imported_and_back() {
    tour(3);
}

#[test]
fn built_in_to_step_ca_to_vault_to_imported_to_supplied_and_back() {
    tour(4);
}

#[test]
fn a_new_root_in_the_users_secret_survives_a_crash_at_each_step() {
    let site = Site::install("config: {ca: {secretName: own}}");
    supply_new_root(&site);
    let mut operator = Some(site.replica(&[]));
    let (peers, old_root) = (Peers::start(&site), site.bundle("shop"));
    peers.without_failure(|| {
        supply_new_root(&site);
        peers.see_through(&old_root, || {
            drop(operator.take());
            // The next replica need not wait for the dead one's Lease to run out.
            site.delete(LEASE).unwrap();
            operator = Some(site.replica(&[]));
        });
    });
}

#[test]
fn an_old_issuer_that_is_gone_is_named_and_not_waited_for() {
    let site = Site::empty();
    let step_ca = StepCa::init(&site.plane.address, 9443);
    step_ca.store_password(&site);
    site.upgrade(&step_ca.values(json!({})));
    let (process, operator) = (step_ca.start(), site.replica(&[]));
    let peers = Peers::start(&site);
    drop(process);
    let operator = upgrade(&site, operator, "");
    site.await_event(
        "gatehouse",
        "OldIssuerCannotSign",
        &["the old issuer can't sign", "the built-in CA takes over"],
    );
    for (pod, _) in &peers.pods {
        pod.sync_volume();
    }
    // The stored switch is a day away. A step-ca is waited for half an hour, or a quarter of `maxCertLifetime`.
    let _operator = upgrade(&site, operator, "config: {maxCertLifetime: 5s}");
    until("the switch", || !site.bundle("shop").starts_with(&step_ca.api.roots));
    LocalPod::create(&site, &pod("new", "new.shop.svc")).bootstrap().unwrap();
}

/// As release 6d79b97 leaves a cluster whose issuer it changed: it switched at once, never touched the built-in CA's
/// Secret again, and kept no bundle of its own. Returns the root that pods trust, and the Secret's entries.
fn leave_a_ca_behind(site: &Site, operator: Operator) -> (String, Value) {
    site.bundle("gatehouse");
    operator.stop();
    supply_new_root(site);
    let root = unbase64(&site.get(&at("gatehouse", "secrets/own")).unwrap()["data"]["ca.crt"]);
    site.delete(&at("gatehouse", "configmaps/gatehouse-ca-bundle")).unwrap();
    site.upgrade("config: {ca: {secretName: own}}");
    (root, site.get(WORKLOAD_CA).unwrap()["data"].take())
}

#[track_caller]
fn assert_set_aside(site: &Site, operator: &Operator, root: &str, left: &Value) {
    let fingerprint = openssl::fingerprint(&unbase64(&left["root.crt"]));
    site.await_event("gatehouse", "CASetAside", &[&fingerprint, "the admin asked for that"]);
    operator.await_log(&[&format!(r#""audit":true,"reason":"CASetAside","fingerprint":"{fingerprint}""#)]);
    until("the configured root alone", || site.bundle("shop") == root);
    assert_eq!(site.ca().get("/roots").unwrap()["crts"], json!([root]));
    let stored = site.get(WORKLOAD_CA).unwrap()["data"].take();
    // A change of issuer that has started has already moved the entries to format 2.
    let signer = stored.get("unused-signer.json").map(unbase64).unwrap_or_default();
    for name in ["root.crt", "root.key", "intermediate.crt", "intermediate.key"] {
        let is_in_signer = signer.contains(&json!(unbase64(&left[name])).to_string());
        assert!(is_in_signer || stored[format!("unused-{name}")] == left[name], "{name} is lost");
    }
    assert!(!site.gatehouse(&["status"]).unwrap_or_else(|it| it).contains("CA in use"));
}

#[test]
fn a_ca_that_may_be_left_over_stays_until_the_admin_runs_the_command_that_status_gives() {
    let (site, operator) = Site::start("");
    let (root, left) = leave_a_ca_behind(&site, operator);
    let operator = site.replica(&[]);
    site.await_event("gatehouse", "CAInDoubt", &["can't tell", "kubectl -n gatehouse annotate"]);
    until("both roots", || site.bundle("shop") == unbase64(&left["root.crt"]) + &root);

    site.patch(WORKLOAD_CA, &annotated(json!({}), &[(SET_ASIDE, &openssl::fingerprint(&root))])).unwrap();
    let status = site.gatehouse(&["status"]).unwrap_or_else(|it| it);
    assert_has(&status, &["has not taken effect"]);
    let command =
        status.split('`').find_map(|part| part.strip_prefix("kubectl -n gatehouse annotate")).unwrap();
    site.kubectl(
        &["-n", "gatehouse", "annotate"].into_iter().chain(command.split_whitespace()).collect::<Vec<_>>(),
    )
    .unwrap();
    assert_set_aside(&site, &operator, &root, &left);
}

#[test]
fn a_ca_that_the_admin_marks_before_the_upgrade_causes_no_overlap() {
    let (site, operator) = Site::start("");
    let (root, left) = leave_a_ca_behind(&site, operator);
    let printed =
        openssl::filter(&["x509", "-noout", "-fingerprint", "-sha256"], &unbase64(&left["root.crt"]));
    site.patch(WORKLOAD_CA, &annotated(json!({}), &[(SET_ASIDE, printed.split_once('=').unwrap().1)]))
        .unwrap();
    let operator = site.replica(&[]);
    assert_set_aside(&site, &operator, &root, &left);
    assert!(!operator.log().contains("CARotation"));
}

#[test]
fn a_change_that_is_called_off_loses_no_key_and_keeps_format_1() {
    let imported = "config: {ca: {imported: true}}";
    let (site, operator) = Site::start("");
    let (built_in, offline) = (site.bundle("shop"), openssl::certificate("/CN=Offline", None, &[P256, CA]));
    let operator = upgrade(&site, operator, imported);
    let signed = imported_ca::import_under(&site, &offline);
    until("both roots", || site.bundle("shop").contains(&offline.pem));
    let operator = upgrade(&site, operator, "");
    until("the built-in root alone", || site.bundle("shop") == built_in);
    assert_eq!(unbase64(&site.get(WORKLOAD_CA).unwrap()["data"]["format"]), "1");

    let operator = upgrade(&site, operator, imported);
    site.gatehouse(&["ca", "import", &site.files.write("again", signed + &offline.pem)]).unwrap();
    site.end_wait("switch-at");
    site.end_wait("retire-at");
    until("the imported root alone", || site.bundle("shop") == offline.pem);
    let operator = upgrade(&site, operator, "");
    until("a new built-in root", || openssl::count(&site.bundle("shop")) == 2);
    let _operator = upgrade(&site, operator, imported);
    until("the imported root alone again", || site.bundle("shop") == offline.pem);
}
