//! What `docs/reference/security.md` says that a namespace's admin can't do, tried with that user's rights. The team
//! has most of the enabled namespaces, and those that are listed first. Its neighbor is `shop`.

use std::{net::TcpListener, time::Duration};

use jiff::Timestamp;
use serde_json::{Value, json};

use crate::{
    ca::tls_secret,
    ca_injection,
    local_pod::LocalPod,
    pod_certificates,
    service_secrets::{entry, service},
    support::{
        assert_has,
        authority::{self, AUDIENCE},
        eventually, has, items,
        kube::{Kube, WORKLOAD_CA, annotated, assert_refused, at, await_refusal, pod, send, with},
        kubelet::trust_bundle,
        openssl::{self, CA, P256},
        operator::Operator,
        process::{run, tool},
        site::Site,
        text,
        traffic::without_failure,
        unbase64, until,
    },
};

const NAMESPACES: [&str; 4] = ["a-team", "b-team", "c-team", "d-team"];

/// A user who is the admin of these namespaces, and has no other right.
pub fn team(site: &Site, namespaces: &[&str]) -> Kube {
    for namespace in namespaces {
        site.enabled_namespace(namespace);
        site.make_admin(namespace, "team");
        site.bundle(namespace);
    }
    site.impersonating("team")
}

fn bundle(namespace: &str) -> String {
    at(namespace, "configmaps/gatehouse-ca-bundle")
}

fn in_namespace(object: Value, namespace: &str) -> Value {
    with(object, &json!({"metadata": {"namespace": namespace}}))
}

fn stored(site: &Site, key: &str) -> Value {
    site.get(WORKLOAD_CA).unwrap()["data"][key].take()
}

/// A Secret with our label, and a record that ends in `year`.
fn forged_secret(name: &str, chain: &str, year: u16) -> Value {
    let end = format!("{year}-01-01T00:00:00Z");
    let record = json!({"serial": "1", "names": "", "root": "", "notAfter": end, "overdueAt": end});
    let metadata = json!({
        "name": name, "labels": {"gatehouse.dev/service-secret": "renewed"},
        "annotations": {"gatehouse.dev/service": name, "gatehouse.dev/certificate": record.to_string()},
    });
    json!({"metadata": metadata, "stringData": {"tls.crt": chain}})
}

#[track_caller]
fn assert_announced(site: &Site, operator: &Operator, root: &str) {
    let fingerprint = openssl::fingerprint(root);
    site.await_event("gatehouse", "RootTrusted", &[&fingerprint]);
    operator.await_log(&[&format!(r#""audit":true,"reason":"RootTrusted","fingerprint":"{fingerprint}""#)]);
    let events = site.list(&at("gatehouse", "events?fieldSelector=reason=RootTrusted"));
    let its = events.iter().filter(|event| text(&event["message"]).contains(&fingerprint));
    assert_eq!(its.map(|event| text(&event["type"])).collect::<Vec<_>>(), ["Warning"]);
}

/// Its name, the roots that the team plants, the admin's config, what else happens, and the roots to be published.
type Case<'a> = (&'a str, &'a str, &'a str, &'a dyn Fn(), &'a str);

#[test]
fn cannot_add_a_root_or_have_the_ca_set_aside() {
    let (site, mut operator) = pod_certificates::start("");
    let (team, built_in) = (team(&site, &NAMESPACES), site.bundle("shop"));
    assert_announced(&site, &operator, &built_in);
    let [planted, other, supplied] = ["/CN=Planted", "/CN=Other", "/CN=Supplied"]
        .map(|name| openssl::certificate(name, None, &[P256, CA]));
    site.apply(&tls_secret("own", &supplied.pem, &supplied.key, &supplied.pem), &[]).unwrap();
    site.create(ca_injection::VALIDATING, &ca_injection::configuration("https://127.0.0.1:1")).unwrap();
    let others = at("gatehouse", "configmaps/others");
    let plant = |roots: &str| {
        for namespace in NAMESPACES {
            let data = json!({"ca.crt": format!("{roots}{}", planted.pem), "additional.crt": planted.pem});
            let forged =
                json!({"metadata": {"name": "gatehouse-ca-bundle"}, "immutable": true, "data": data});
            team.delete(&bundle(namespace)).unwrap();
            team.create(&at(namespace, "configmaps"), &forged).unwrap();
        }
    };
    let forget = |path: &str| drop(site.delete(path).unwrap());
    let (new_issuer, with_others) =
        ("ca: {secretName: own}", "ca: {secretName: own}, trust: {configMap: others}");
    let (both, all) =
        (format!("{built_in}{}", supplied.pem), format!("{built_in}{}{}", supplied.pem, other.pem));

    let cases: [Case<'_>; 9] = [
        ("a change of issuer", &planted.pem, new_issuer, &|| (), &both),
        ("calling it off", &planted.pem, "", &|| (), &built_in),
        ("the admin's next root, to skip the overlap", &supplied.pem, new_issuer, &|| (), &both),
        ("calling it off again", &supplied.pem, "", &|| (), &built_in),
        (
            "a change in the upgrade from a release",
            &supplied.pem,
            new_issuer,
            &|| forget(&bundle("gatehouse")),
            &both,
        ),
        ("a reinstall with the CA's Secret lost", &planted.pem, new_issuer, &|| forget(WORKLOAD_CA), &both),
        (
            "an additional root",
            &planted.pem,
            with_others,
            &|| {
                let map = json!({"metadata": {"name": "others"}, "data": {"other": other.pem}});
                site.create(&at("gatehouse", "configmaps"), &map).unwrap();
            },
            &all,
        ),
        ("the recovery of additional roots", &planted.pem, with_others, &|| forget(&others), &all),
        (
            "a reinstall with the whole namespace lost",
            &planted.pem,
            with_others,
            &|| [WORKLOAD_CA, &bundle("gatehouse")].into_iter().for_each(forget),
            &supplied.pem,
        ),
    ];
    let blocks = |pem: &str| {
        let mut blocks: Vec<_> = pem.split_inclusive("END CERTIFICATE-----\n").map(String::from).collect();
        blocks.sort();
        blocks
    };
    for (case, roots, config, prepare, expected) in cases {
        operator.stop();
        plant(roots);
        prepare();
        site.upgrade(&format!("config: {{caInjection: {{enabled: true}}, {config}}}"));
        operator = site.replica(&[]);
        operator.await_lead();
        // Once the old signer is lost, the order of the roots depends on whether the switch has happened.
        let is_expected = |roots: &str| blocks(roots) == blocks(expected);
        until(case, || {
            let wide = site.await_object(&trust_bundle())["spec"]["trustBundle"].take();
            [&site.bundle("shop"), &site.bundle("gatehouse"), text(&wide)].into_iter().all(is_expected)
        });
        until("the injected roots", || {
            let hooks = site.get(&format!("{}/theirs", ca_injection::VALIDATING)).unwrap();
            let injected = &hooks["webhooks"][0]["clientConfig"]["caBundle"];
            injected.is_string() && blocks(&unbase64(injected)) == blocks(&expected.replace(&other.pem, ""))
        });
        let served = site.ca().get("/roots").unwrap();
        assert!(is_expected(&items(&served["crts"]).iter().map(text).collect::<String>()), "{case}");
        assert!(!site.get(WORKLOAD_CA).unwrap().to_string().contains("unused-"), "{case}");
        if case == "a change of issuer" {
            assert_announced(&site, &operator, &supplied.pem);
        } else if case == "an additional root" {
            assert_announced(&site, &operator, &other.pem);
        }
    }
    let events = site.get(&at("gatehouse", "events")).unwrap().to_string();
    assert!(!events.contains(&openssl::fingerprint(&planted.pem)) && !events.contains("CASetAside"));
}

#[test]
fn cannot_stop_an_install_from_a_namespace_that_is_not_enabled() {
    let site = Site::install("");
    site.namespace("outside", &json!({}));
    site.make_admin("outside", "team");
    let planted = json!({"metadata": {"name": "gatehouse-ca-bundle"}, "data": {"ca.crt": "any"}});
    site.impersonating("team").create(&at("outside", "configmaps"), &planted).unwrap();
    let _operator = site.replica(&[]);
    assert_eq!(site.bundle("shop"), unbase64(&stored(&site, "root.crt")));
}

/// Takes the rotation past its next wait, and returns how long that was to last.
#[track_caller]
fn skip_wait(site: &Site, field: &str) -> Duration {
    until(field, || stored(site, field).is_string());
    let end: Timestamp = unbase64(&stored(site, field)).parse().unwrap();
    site.end_wait(field);
    end.duration_since(Timestamp::now()).unsigned_abs()
}

/// The cluster's admin sends the namespace's objects of one kind to the team's webhooks, which never answer. The API
/// server gives up on a handshake after 10 s, so it takes two to outlast the operator's deadline.
fn hang_on(site: &Site, namespace: &str, plural: &str) -> TcpListener {
    const MUTATING: &str = "/apis/admissionregistration.k8s.io/v1/mutatingwebhookconfigurations";
    let silent = TcpListener::bind((site.plane.address.as_str(), 0)).unwrap();
    let hooks = |seconds: u8| {
        [("a.example.com", "Ignore"), ("b.example.com", "Fail")].map(|(name, policy)| json!({
            "name": name, "admissionReviewVersions": ["v1"], "sideEffects": "None", "failurePolicy": policy,
            "rules": [{"apiGroups": [""], "apiVersions": ["v1"], "operations": ["*"], "resources": [plural]}],
            "clientConfig": {"url": format!("https://{}", silent.local_addr().unwrap())}, "timeoutSeconds": seconds,
            "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": namespace}},
        }))
    };
    site.create(MUTATING, &json!({"metadata": {"name": "silent"}, "webhooks": hooks(1)})).unwrap();
    await_refusal(&["b.example.com"], || {
        site.dry_run(&at(namespace, plural), &json!({"metadata": {"name": "any"}}))
    });
    site.patch(&format!("{MUTATING}/silent"), &json!({"webhooks": hooks(30)})).unwrap();
    silent
}

#[test]
fn cannot_delay_a_rotation_except_by_a_certificate_that_it_was_issued() {
    const OVERLAP: Duration = Duration::from_mins(65);
    let (site, operator) = Site::start("config: {maxCertLifetime: 1h}");
    let team = team(&site, &NAMESPACES);
    let neighbor = annotated(service("web", "web-tls"), &[("autocert.step.sm/duration", "1h")]);
    site.create(&at("shop", "services"), &neighbor).unwrap();
    let neighbors = entry(&site, "web-tls", "tls.crt");
    site.delete(&at("shop", "services/web")).unwrap();
    site.await_gone(&at("shop", "secrets/web-tls"));
    let name = ["-addext", "subjectAltName=DNS:web.a-team.svc"];
    let own_root = openssl::certificate("/CN=Planted", None, &[P256, CA]);
    let home_made =
        openssl::certificate("/CN=web.a-team.svc", Some(&own_root), &[P256, &name]).pem + &own_root.pem;
    for (name, chain) in [("empty", ""), ("home-made", &home_made), ("copied", &neighbors)] {
        team.create(&at("a-team", "secrets"), &forged_secret(name, chain, 2099)).unwrap();
    }

    // Four ways to keep the new root out of a bundle.
    team.patch(&bundle("a-team"), &json!({"immutable": true})).unwrap();
    team.patch(&bundle("b-team"), &json!({"data": {"ca.crt": null}, "binaryData": {"ca.crt": "AA=="}}))
        .unwrap();
    let quota = json!({"metadata": {"name": "none"}, "spec": {"hard": {"configmaps": "0"}}});
    site.create(&at("c-team", "resourcequotas"), &quota).unwrap();
    await_refusal(&["exceeded quota"], || {
        team.dry_run(&at("c-team", "configmaps"), &json!({"metadata": {"name": "any"}}))
    });
    team.delete(&bundle("c-team")).unwrap();
    let _silent = hang_on(&site, "d-team", "configmaps");

    assert_has(site.gatehouse(&["ca", "rotate"]).unwrap(), &["for as long as `maxCertLifetime`"]);
    until("the metric", || operator.metric(r#"gatehouse_trust_bundles{state="stale"}"#) == 4);
    site.await_event(
        "gatehouse",
        "TrustBundleFailed",
        &["`a-team`, so its pods may miss", "immutable", "exceeded quota"],
    );
    let unanswered = "`d-team`, so its pods may miss a new root: no answer";
    site.await_event("gatehouse", "TrustBundleFailed", &[unanswered]);
    let status = || site.gatehouse(&["status"]).unwrap_or_else(|report| report);
    eventually("status", || has(status(), &["out of date in a-team, b-team, c-team, d-team;"]));
    for field in ["switch-at", "retire-at"] {
        assert!(skip_wait(&site, field) <= OVERLAP, "{field}");
    }

    let asking = annotated(service("db", "db-tls"), &[("autocert.step.sm/duration", "100h")]);
    team.create(&at("d-team", "services"), &in_namespace(asking, "d-team")).unwrap();
    site.await_object(&at("d-team", "secrets/db-tls"));
    assert_has(site.gatehouse(&["ca", "rotate"]).unwrap(), &["the Service's Secret d-team/db-tls"]);
    let holdups = || operator.metric(r#"gatehouse_rotation_holdups{cause="secret"}"#);
    for field in ["switch-at", "retire-at"] {
        until(field, || stored(&site, field).is_string() && holdups() == 1);
        assert_has(status(), &["it waits until", "Secret d-team/db-tls"]);
        assert!((99..=101).contains(&(skip_wait(&site, field).as_secs() / 3600)), "{field}");
    }
    until("the metric to go", || holdups() == 0);
    assert!(!status().contains("it waits until"));
}

#[test]
fn cannot_make_status_blame_the_installation() {
    let (site, _operator) = Site::start("");
    let team = team(&site, &NAMESPACES[..1]);
    let result = |check: &str| {
        let report = site.gatehouse(&["status", "-o", "json"]).unwrap_or_else(|report| report);
        let report: Value = report.parse().unwrap();
        let found = items(&report["checks"]).iter().find(|it| it["name"] == check).unwrap();
        format!("{}: {}", text(&found["result"]), text(&found["detail"]))
    };
    let healthy = eventually("the authority", || {
        Some(result("authority")).filter(|it| it.starts_with("ok")).ok_or("down")
    });

    let planted = openssl::certificate("/CN=Planted", None, &[P256, CA]).pem;
    // With the root in both entries, the bundle's own roots are the right ones.
    let data = json!({"ca.crt": site.bundle("shop") + &planted, "additional.crt": planted, "authority-url": "https://127.0.0.1:1"});
    team.patch(&bundle("a-team"), &json!({"immutable": true, "data": data})).unwrap();
    team.create(&at("a-team", "secrets"), &forged_secret("expired", "", 2000)).unwrap();
    assert_eq!(result("authority"), healthy);
    assert_has(result("namespaces"), &["warning: ", "out of date in a-team"]);
    assert_has(result("Services' Secrets"), &["warning: ", "secret/expired in a-team"]);

    // The upgrade page's command finds such a root too.
    let page = include_str!("../../docs/tasks/upgrade.md").split_once("### Checking the roots").unwrap().1;
    let script = page.split("```").nth(1).unwrap().strip_prefix("sh").unwrap();
    let listed = run(site.aimed(tool("bash")).args(["-euo", "pipefail", "-c", script])).unwrap();
    let listed = listed.replace(':', "").to_lowercase();
    for (count, root) in [(1, &planted), (3, &site.bundle("shop"))] {
        assert_has(&listed, &[&format!("{count} sha256 fingerprint={}", openssl::fingerprint(root))]);
    }
}

#[test]
fn cannot_draw_the_operator_into_a_fight_over_a_bundle() {
    let (site, operator) = Site::start("");
    let team = team(&site, &NAMESPACES[..1]);
    let revert = || team.patch(&bundle("a-team"), &json!({"data": {"ca.crt": "reverted"}})).map(drop);
    let writes = || operator.log().matches(r#""published the trust bundle","namespace":"a-team""#).count();
    let started = std::time::Instant::now();
    without_failure(revert, || {
        site.await_event(
            "gatehouse",
            "TrustBundleFailed",
            &["`a-team`", "limits its repairs to 20 a minute"],
        );
        site.await_renewals(2);
        let allowed = 20 * (1 + usize::try_from(started.elapsed().as_secs() / 60).unwrap());
        assert!((20..=allowed).contains(&writes()), "{} writes", writes());

        site.gatehouse(&["ca", "rotate"]).unwrap();
        until("the rotation to go on", || stored(&site, "switch-at").is_string());
    });
}

#[test]
fn cannot_make_another_namespace_wait_behind_its_services() {
    const BACKLOG: usize = 200;
    let (site, operator) = Site::start("");
    let team = team(&site, &NAMESPACES[..1]);
    // Stopped, so that the backlog is all there when the neighbor's Service is listed after it.
    operator.stop();
    for name in (0..BACKLOG).map(|index| format!("slow-{index}")) {
        let slow = annotated(service(&name, &name), &[("gatehouse.dev/key-type", "rsa-4096")]);
        team.create(&at("a-team", "services"), &in_namespace(slow, "a-team")).unwrap();
    }
    site.create(&at("shop", "services"), &service("web", "web-tls")).unwrap();
    let operator = site.launch(&[]);
    operator.await_log(&[r#""service":"shop/web""#]);
    let log = operator.log();
    let ahead = log.split(r#""service":"shop/web""#).next().unwrap().matches(r#""service":"a-team/"#).count();
    assert!(ahead < BACKLOG / 4, "{ahead} of the team's certificates came first");
}

#[test]
fn cannot_pile_up_writes_of_its_pods_records() {
    const SHARE: u64 = 32;
    let (site, operator) = Site::start("");
    team(&site, &NAMESPACES[..1]).create(&at("a-team", "pods"), &pod("web", "localhost")).unwrap();
    let (ca, token) = (site.ca(), site.token("a-team", "default", &[AUDIENCE], Some("web")));
    let (http, body) =
        (authority::client(&ca.roots, None), json!({"csr": openssl::request("/", &[P256]).pem}));
    let enroll = || send(http.post(format!("{}/enroll", ca.url)).bearer_auth(&token).json(&body));
    let issued =
        || operator.metric(r#"gatehouse_issuances_total{credential="service_account",outcome="issued"}"#);
    let _silent = hang_on(&site, "a-team", "pods");

    // The second batch comes once the first is signed, so only the writes of the first can be in its way.
    let refusal = eventually("a refusal", || {
        std::thread::scope(|scope| {
            let (batch, before) = (|| (0..SHARE).map(|_| scope.spawn(enroll)).collect::<Vec<_>>(), issued());
            batch();
            until("the first batch to be signed", || issued() == before + SHARE);
            batch().into_iter().find_map(|request| request.join().unwrap().err()).ok_or("all were let in")
        })
    });
    assert_refused::<()>(Err(refusal), 429, &["32 enrollments", "for this namespace"]);
}

#[test]
fn cannot_hold_a_rotation_past_its_deadline_or_end_a_stage_for_its_neighbor() {
    let (site, _operator) = Site::start("");
    let team = team(&site, &["a-team"]);
    let (neighbor, old_root) = (LocalPod::create(&site, &pod("web", "web.shop.svc")), site.bundle("shop"));
    neighbor.bootstrap().unwrap();
    for (name, end) in [("lasting", "9999-12-30T00:00:00Z"), ("broken", "never")] {
        let uid =
            team.create(&at("a-team", "pods"), &pod(name, "localhost")).unwrap()["metadata"]["uid"].take();
        let record = json!({"podUid": uid, "serial": "1", "names": "", "root": openssl::fingerprint(&old_root), "notBefore": end, "notAfter": end, "overdueAt": end});
        let claim = json!({"podUid": neighbor.object["metadata"]["uid"], "bundle": "0"});
        let forged = json!({"gatehouse.dev/certificate": record.to_string(), "gatehouse.dev/confirmed": claim.to_string(), "gatehouse.dev/renew": end});
        team.patch(&at("a-team", &format!("pods/{name}")), &json!({"metadata": {"annotations": forged}}))
            .unwrap();
    }
    site.gatehouse(&["ca", "rotate", "--within=1h"]).unwrap();
    site.await_status(&["waiting for a-team/lasting, shop/web: its agent has not confirmed"]);
    site.gatehouse(&["ca", "rotate", "--within=40s"]).unwrap();
    until("the old root to go", || !site.bundle("shop").contains(&old_root));
    assert!(neighbor.live()["metadata"]["annotations"]["gatehouse.dev/renew"].is_string());
}
