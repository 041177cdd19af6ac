//! An intermediate from a real Vault.

use serde_json::{Value, json};

use crate::{
    intermediate::{ROTATE, await_move},
    issuer_changes::Peers,
    local_pod::LocalPod,
    support::{
        assert_has, eventually,
        kube::{WORKLOAD_CA, await_refusal, pod, with},
        openssl,
        operator::Operator,
        site::Site,
        unbase64, until,
        vault::Vault,
    },
};

pub fn install(site: &Site, vault: &Vault, change: &Value) {
    site.upgrade(&json!({"config": {"ca": with(vault.config(), &json!({"vault": change}))}}).to_string());
}

pub fn intermediate(site: &Site) -> String {
    let signer: Value = unbase64(&site.get(WORKLOAD_CA).unwrap()["data"]["signer.json"]).parse().unwrap();
    signer["key"]["chain"][0].as_str().unwrap_or_default().into()
}

#[track_caller]
pub fn await_failure(site: &Site, cause: &[&str]) {
    site.await_event("gatehouse", "VaultFailed", cause);
    site.await_status(&[&["FAILED   CA source"], cause].concat());
}

#[test]
fn a_first_start_names_each_fault_and_one_replica_asks() {
    let site = Site::empty();
    let vault = Vault::start(&site.plane);
    install(&site, &vault, &json!({"caBundle": ""}));
    let operator = site.replica(&[]);
    await_failure(&site, &["Vault's certificate is not trusted", "ca.vault.caBundle"]);
    operator.stop();

    vault.bind("someone-else");
    vault.allow("other/*");
    vault.write("sys/mounts/pki/tune", &json!({"max_lease_ttl": "72h", "default_lease_ttl": "72h"}));
    install(&site, &vault, &json!({}));
    let replicas = [(); 2].map(|()| site.replica(&[]));
    await_failure(&site, &["refused the login as role `gatehouse`", "not authorized"]);
    vault.bind("gatehouse");
    await_failure(&site, &["refused to sign", "pki/root/sign-intermediate", "permission denied"]);
    let allowed_at = jiff::Timestamp::now().as_second();
    vault.allow("pki/root/sign-intermediate");
    site.await_event("gatehouse", "VaultShortenedLifetime", &["short of the 168h", "max_lease_ttl"]);

    let pod = LocalPod::create(&site, &pod("web", "web.shop.svc"));
    pod.sync_volume();
    pod.bootstrap().unwrap();
    assert!(pod.certs.read("site.crt").ends_with(&intermediate(&site)));
    openssl::verify(&pod.certs.read("site.crt"), &site.bundle("shop")).unwrap();
    assert_has(openssl::show(&intermediate(&site)), &["CA:TRUE, pathlen:0", "Vault Root"]);
    until("the fault to clear", || !site.status().contains("CA source"));
    let logs = replicas.each_ref().map(|replica| replica.log());
    assert_eq!(logs.iter().filter(|log| log.contains("VaultFailed")).count(), 1);
    assert!(!logs.concat().contains("hvs.") && !logs.concat().contains("eyJ"), "a token is in the log");
    let expiry = r#"gatehouse_ca_expiry_timestamp_seconds{certificate="workload_issuer"}"#;
    let signed_at = i64::try_from(replicas[0].metric(expiry)).unwrap() - 72 * 3600;
    let possible = allowed_at..=jiff::Timestamp::now().as_second();
    assert!(possible.contains(&signed_at), "72h before the expiry is {signed_at}, outside {possible:?}");
}

#[test]
fn renews_the_intermediate_and_outlasts_a_seal() {
    let site = Site::empty();
    let vault = Vault::start(&site.plane);
    install(&site, &vault, &json!({"lifetime": "100s"}));
    let _operator = site.replica(&[]);
    let root = site.bundle("shop");
    vault.write("sys/seal", &json!({}));
    let (first, pod) = (intermediate(&site), LocalPod::create(&site, &pod("web", "web.shop.svc")));
    await_failure(&site, &["Vault is sealed"]);
    pod.bootstrap().unwrap();
    assert!(pod.certs.read("site.crt").ends_with(&first));

    vault.unseal();
    until("a new intermediate", || intermediate(&site) != first);
    until("the fault to clear", || !site.status().contains("CA source"));
    assert_eq!(site.bundle("shop"), root);
    let chain = eventually("a certificate", || site.ca().enroll(&pod.enrollment.read("token"))).pem;
    assert!(!chain.ends_with(&first) && openssl::verify(&chain, &root).is_ok());
}

fn start() -> (Site, Vault, Operator) {
    let site = Site::empty();
    let vault = Vault::start(&site.plane);
    install(&site, &vault, &json!({}));
    let operator = site.replica(&[]);
    (site, vault, operator)
}

#[track_caller]
fn await_problem(operator: &Operator, problem: &str, value: u64) {
    until(problem, || {
        operator.metric(&format!(r#"gatehouse_vault_problems{{problem="{problem}"}}"#)) == value
    });
}

#[test]
fn a_new_root_in_vault_is_noticed_and_has_the_overlap() {
    let (site, vault, operator) = start();
    let (peers, old_root) = (Peers::start(&site), site.bundle("shop"));
    peers.without_failure(|| {
        let new_root = vault.new_root();
        site.await_event("gatehouse", "VaultIssuerChanged", &["a new default issuer"]);
        await_problem(&operator, "new_root", 1);
        peers.see_through(&old_root, || {});
        assert_eq!(site.bundle("shop"), new_root);
    });
    await_problem(&operator, "new_root", 0);
}

#[test]
fn a_revoked_intermediate_signs_nothing_more_and_every_certificate_leaves_it() {
    let (site, vault, operator) = start();
    let (peers, old) = (Peers::start(&site), intermediate(&site));
    let (ca, (web, _)) = (site.ca(), &peers.pods[0]);
    let copied = web.credentials();
    vault.allow("other/*");
    vault.write("pki/revoke", &json!({"certificate": old}));
    site.await_event("gatehouse", "VaultRevoked", &["has revoked the intermediate with serial"]);
    await_problem(&operator, "revoked", 1);
    await_refusal(&["Vault has revoked the intermediate"], || ca.renew(&copied));
    site.await_status(&["FAILED   intermediate", "permission denied"]);

    vault.allow("pki/root/sign-intermediate");
    await_move(&peers, &old);
    await_refusal(&["an intermediate that has been withdrawn"], || ca.renew(&copied));
    await_problem(&operator, "revoked", 0);
    assert_eq!(operator.metric("gatehouse_vault_revocations_total"), 1);
}

#[test]
fn a_revocation_of_the_intermediate_before_a_routine_renewal_is_noticed_too() {
    let (site, vault, _operator) = start();
    let (peers, old) = (Peers::start(&site), intermediate(&site));
    // An intermediate from another engine is replaced at once, which stands in for five days passing.
    let signer =
        unbase64(&site.get(WORKLOAD_CA).unwrap()["data"]["signer.json"]).replace("/v1/pki", "/v1/old");
    // The leader puts the first one back for as long as it still has that on offer.
    until("a new intermediate", || {
        let stored = site.get(WORKLOAD_CA).unwrap();
        let is_old = intermediate(&site) == old;
        if is_old {
            let metadata = json!({"resourceVersion": stored["metadata"]["resourceVersion"]});
            site.patch(WORKLOAD_CA, &json!({"metadata": metadata, "stringData": {"signer.json": signer}}))
                .ok();
        }
        !is_old
    });
    vault.write("pki/revoke", &json!({"certificate": old}));
    await_move(&peers, &old);
}

#[test]
fn an_outage_is_noticed_long_before_a_renewal_and_an_intermediate_can_be_had_at_once() {
    let (site, vault, operator) = start();
    let (peers, root, old) = (Peers::start(&site), site.bundle("shop"), intermediate(&site));
    vault.write("sys/seal", &json!({}));
    await_failure(&site, &["Vault is sealed"]);
    await_problem(&operator, "unavailable", 1);
    vault.unseal();
    await_problem(&operator, "unavailable", 0);
    assert_eq!(intermediate(&site), old);

    assert_has(site.gatehouse(&ROTATE).unwrap(), &["A new intermediate is issued"]);
    await_move(&peers, &old);

    operator.stop();
    site.delete(WORKLOAD_CA).unwrap();
    assert_has(site.gatehouse(&["ca", "init"]).unwrap(), &["If that root is unchanged, peers still accept"]);
    let _operator = site.replica(&[]);
    until("another intermediate", || !intermediate(&site).is_empty());
    assert_eq!(site.bundle("shop"), root);
}
