//! Bad and hostile traffic gets a quick answer, and the operator's account reaches no further than it must.

use std::{
    io::{BufRead, BufReader, Read, Write},
    net::TcpStream,
    sync::atomic::{AtomicBool, Ordering},
    time::{Duration, Instant},
};

use reqwest::blocking::Client;
use serde_json::{Value, json};

use crate::local_pod::LocalPod;
use crate::support::{
    Scratch,
    authority::{AUDIENCE, client},
    eventually,
    flood::{self, Target},
    has,
    kube::{Answer, SERVING_CA, assert_refused, at, await_refusal, pod, send, with},
    openssl::{self, P256},
    process::Daemon,
    site::{OPERATOR_USER, Site},
    unbase64, until,
};

/// Calls the webhooks as the API server would.
pub struct Caller {
    pub http: Client,
    pub url: String,
}

impl Caller {
    pub fn new(site: &Site, identity: Option<&openssl::Pair>) -> Self {
        Self {
            http: client(&unbase64(&site.get(SERVING_CA).unwrap()["data"]["root.crt"]), identity),
            url: site.webhooks.url(),
        }
    }

    pub fn post(&self, path: &str, media_type: &str, body: impl Into<reqwest::blocking::Body>) -> Answer {
        send(self.http.post(format!("{}{path}", self.url)).header("content-type", media_type).body(body))
    }

    /// Returns the review's response. `request` overrides the creation of a pod in `shop`.
    pub fn review(&self, path: &str, request: &Value) -> Answer {
        let base = json!({"uid": "1", "kind": {"group": "", "kind": "Pod"}, "namespace": "shop", "operation": "CREATE", "object": pod("web", "web.shop.svc")});
        let body = json!({"request": with(base, request)}).to_string();
        self.post(path, "application/json; charset=utf-8", body).map(|review| review["response"].clone())
    }
}

#[test]
fn bad_reviews_get_a_4xx_or_a_denial_with_the_cause() {
    let (site, operator) = Site::start("");
    let caller = Caller::new(&site, None);
    for path in [
        "/mutate",
        "/validate/workloads",
        "/validate/namespaces",
        "/webhooks/admission/validate-internal-domain",
    ] {
        assert_refused(caller.post(path, "application/json", ""), 400, &["empty"]);
        assert_refused(caller.post(path, "application/json", "{"), 400, &["not an AdmissionReview"]);
        assert_refused(
            caller.post(path, "application/json", "[".repeat(100_000)),
            400,
            &["not an AdmissionReview"],
        );
        assert_refused(caller.post(path, "application/json", "{}"), 400, &["no `request`"]);
        assert_refused(caller.post(path, "text/plain", "{}"), 415, &["application/json"]);
        assert_refused(caller.review(path, &json!({"namespace": "../x"})), 400, &["not a namespace name"]);
    }
    assert!(operator.metric(r#"gatehouse_admissions_total{hook="pods",outcome="rejected"}"#) > 0);
    assert_refused(caller.post("/other", "application/json", "{}"), 404, &[]);
    let undecodable = caller.review("/mutate", &json!({"object": {"spec": {"containers": 3}}})).unwrap();
    assert_eq!(
        (&undecodable["uid"], &undecodable["allowed"], &undecodable["status"]["code"]),
        (&json!("1"), &json!(false), &json!(500))
    );
    crate::support::assert_has(operator.log(), &[r#""uid":"1""#, "does not decode"]);

    let padded = |size: usize| json!({"dryRun": true, "padding": "x".repeat(size)});
    let dry = caller.review("/mutate", &padded(6 << 20)).unwrap();
    assert_eq!(
        caller.review("/mutate", &json!({})).unwrap()["patch"],
        dry["patch"],
        "a dry run shows the same patch"
    );
    // Only the header is sent: the refusal must not wait for the body.
    let head = format!(
        "POST /mutate HTTP/1.1\r\nHost: x\r\nContent-Type: application/json\r\nContent-Length: {}\r\n\r\n",
        (7 << 20) + 1
    );
    let asked = crate::support::process::feed(
        crate::support::process::tool("openssl").args(["s_client", "-quiet", "-connect", &operator.webhooks]),
        head,
    );
    crate::support::assert_has(
        asked.map_or_else(|both| both, |(answer, _)| answer),
        &["413", "limit of 7168 KiB"],
    );
}

/// In a burst, the API server opens more connections than it turns out to need, and keeps them for later.
#[test]
fn a_spare_connection_stays_open_for_its_first_review() {
    let (site, operator) = Site::start("");
    let roots = unbase64(&site.get(SERVING_CA).unwrap()["data"]["root.crt"]);
    let mut spare = Target::new(&operator.webhooks, &roots).send(b"").unwrap();
    // A socket that never starts its handshake is closed at the end of the short deadlines.
    for _ in 0..2 {
        assert_eq!(TcpStream::connect(&operator.webhooks).unwrap().read(&mut [0]).unwrap(), 0);
    }

    let request = json!({"uid": "1", "kind": {"group": "", "kind": "Pod"}, "namespace": "shop", "operation": "CREATE", "object": pod("web", "web.shop.svc")});
    let review = json!({"request": request}).to_string();
    spare.write_all(&flood::post("/mutate", "", review.len(), &review)).unwrap();
    assert_eq!(BufReader::new(spare).lines().next().unwrap().unwrap(), "HTTP/1.1 200 OK");
}

#[test]
fn idle_connections_and_a_flood_of_bad_tokens_do_not_starve_admission() {
    let (site, operator) = Site::start("");
    let ca = site.ca().at(&operator.authority);
    let silent: Vec<_> = (0..400).map(|_| TcpStream::connect(&operator.webhooks).unwrap()).collect();
    silent.iter().step_by(2).for_each(|mut connection| connection.write_all(&[0x16, 0x03]).unwrap());

    site.create(&at("shop", "pods"), &pod("victim", "web.shop.svc")).unwrap();
    let forged = format!("{}x", site.token("shop", "default", &[AUDIENCE], Some("victim")));
    let (body, done) = (json!({"csr": openssl::request("/", &[P256]).pem}), AtomicBool::new(false));
    let refused =
        || operator.metric(r#"gatehouse_issuances_total{credential="service_account",outcome="refused"}"#);
    let admitted = std::thread::scope(|scope| {
        for _ in 0..16 {
            scope.spawn(|| {
                let http = client(&ca.roots, None);
                for _ in (0..2000).take_while(|_| !done.load(Ordering::Relaxed)) {
                    send(http.post(format!("{}/enroll", ca.url)).bearer_auth(&forged).json(&body))
                        .unwrap_err();
                }
            });
        }
        until("the flood", || refused() > 100);
        site.webhooks.drop_connections();
        site.await_hooks();
        let admitted: Vec<_> = (0..20)
            .map(|index| site.create(&at("shop", "pods"), &pod(&format!("web-{index}"), "web.shop.svc")))
            .collect();
        done.store(true, Ordering::Relaxed);
        admitted
    });
    for pod in admitted {
        site.token_of(&pod.unwrap());
    }
}

#[test]
fn enrollments_past_the_limit_are_told_when_to_retry_and_the_agent_tries_no_other_credential() {
    let (site, operator) = Site::start("");
    let (ca, waiting) =
        (site.ca().at(&operator.authority), LocalPod::create(&site, &pod("web", "web.shop.svc")));
    let (token, body) =
        (waiting.enrollment.read("token"), json!({"csr": openssl::request("/", &[P256]).pem}));
    let http = client(&ca.roots, None);
    let ask = |token: &str| http.post(format!("{}/enroll", ca.url)).bearer_auth(token).json(&body).send();
    let [second, third] = ["second", "third"].map(|namespace| {
        site.enabled_namespace(namespace);
        site.create(&at(namespace, "pods"), &pod("web", "localhost")).unwrap();
        site.token(namespace, "default", &[AUDIENCE], Some("web"))
    });
    let refusal = |token| {
        let answer =
            ask(token).ok().filter(|it| it.status() == 429 && it.headers().contains_key("retry-after"));
        answer.and_then(|answer| answer.text().ok()).unwrap_or_default()
    };
    // Holds the requests that are let in inside the authority.
    operator.link.set_delay(Duration::from_secs(4));
    let (started, is_over) = (Instant::now(), AtomicBool::new(false));
    let keep_asking = |token| {
        while !is_over.load(Ordering::Relaxed) && started.elapsed() < Duration::from_mins(3) {
            ask(token).ok();
        }
    };
    let log = std::thread::scope(|scope| {
        (0..72).for_each(|_| drop(scope.spawn(|| keep_asking(&second))));
        eventually("the namespace's limit", || {
            has(refusal(&second), &["32 enrollments", "for this namespace"])
        });
        assert_eq!(refusal(&token), "", "one namespace has taken every place");

        (0..40).for_each(|_| drop(scope.spawn(|| keep_asking(&third))));
        eventually("a refusal that says when to retry", || has(refusal(&token), &["64 enrollments"]));
        // An agent that is let in by chance shows nothing, so another one tries.
        let log = eventually("an agent that is turned away", || {
            let certs = Scratch::new();
            let mut agent = Daemon::start(waiting.command("bootstrap").env("GATEHOUSE_DIR", certs.path("")));
            until("its first attempt", || agent.log().contains("certificate") || !agent.is_running());
            let log = agent.log();
            has(&log, &["64 enrollments"]).map(|()| log)
        });
        is_over.store(true, Ordering::Relaxed);
        log
    });
    let refusal = log.lines().find(|line| line.contains("64 enrollments")).unwrap();
    assert_eq!(refusal.matches("64 enrollments").count(), 1, "it tried another credential: {log}");
}

#[test]
fn the_operators_account_can_write_only_its_own_kinds_of_secret() {
    let site = Site::install("");
    let (operator, secrets) = (site.impersonating(OPERATOR_USER), at("shop", "secrets"));
    let theirs = site.create(&secrets, &json!({"metadata": {"name": "theirs"}})).unwrap();
    let policy = ["ValidatingAdmissionPolicy"];
    await_refusal(&policy, || operator.dry_run(&secrets, &json!({"metadata": {"name": "new"}})));

    let token = crate::reconcilers::token("token", None);
    let account = json!({"type": "kubernetes.io/service-account-token", "metadata": {"annotations": {"kubernetes.io/service-account.name": "default"}}});
    let relabeled =
        with(theirs, &json!({"metadata": {"labels": {"quarks.cloudfoundry.org/secret-kind": "generated"}}}));
    for answer in [
        operator.create(&secrets, &with(token.clone(), &account)),
        operator.replace(&at("shop", "secrets/theirs"), &relabeled),
        operator.delete(&at("shop", "secrets/theirs")),
    ] {
        crate::support::assert_has(answer.unwrap_err().message, &policy);
    }
    assert_refused(
        operator.create(&at("shop", "configmaps"), &json!({"metadata": {"name": "new"}})),
        403,
        &["forbidden"],
    );
    operator.create(&secrets, &token).unwrap();
}

#[test]
fn the_operators_account_can_change_only_the_record_on_a_pod() {
    let site = Site::install("");
    let labeled = json!({"metadata": {"labels": {"app": "web"}}});
    site.create(&at("shop", "pods"), &with(pod("web", "web.shop.svc"), &labeled)).unwrap();
    let operator = site.impersonating(OPERATOR_USER);
    let write = |change: &Value| operator.patch(&at("shop", "pods/web/status?dryRun=All"), change);
    for change in [
        json!({"metadata": {"annotations": {"autocert.step.sm/name": "other.shop.svc"}}}),
        json!({"metadata": {"annotations": {"autocert.step.sm/name": null}}}),
        json!({"metadata": {"labels": {"role": "admin"}}}),
        json!({"metadata": {"labels": null}}),
        json!({"metadata": {"finalizers": ["example.com/stay"]}}),
        json!({"status": {"podIP": "10.0.0.1", "podIPs": [{"ip": "10.0.0.1"}]}}),
    ] {
        await_refusal(&["nothing on a pod but the record"], || write(&change));
    }
    for key in ["certificate", "confirmed", "renew"] {
        write(&json!({"metadata": {"annotations": {format!("gatehouse.dev/{key}"): "{}"}}})).unwrap();
    }
    assert_refused(operator.patch(&at("shop", "pods/web"), &labeled), 403, &["cannot patch resource"]);
}

#[test]
fn the_operators_account_can_mark_only_its_own_replicas_and_only_as_not_ready() {
    let site = Site::install("");
    let operator = site.impersonating(OPERATOR_USER);
    let ready = |status| json!({"status": {"conditions": [{"type": "Ready", "status": status}]}});
    let write = |namespace, name, change: &Value| {
        operator.patch(&at(namespace, &format!("pods/{name}/status?dryRun=All")), change)
    };
    site.create(&at("shop", "serviceaccounts"), &json!({"metadata": {"name": "gatehouse"}})).unwrap();
    site.create(&at("gatehouse", "serviceaccounts"), &json!({"metadata": {"name": "other"}})).unwrap();
    for (namespace, account) in [("shop", "gatehouse"), ("gatehouse", "other"), ("gatehouse", "gatehouse")] {
        let pod = with(pod(account, ""), &json!({"spec": {"serviceAccountName": account}}));
        site.create(&at(namespace, "pods"), &pod).unwrap();
    }
    for (namespace, name, change) in [
        ("shop", "gatehouse", ready("False")),
        ("gatehouse", "other", ready("False")),
        ("gatehouse", "gatehouse", ready("True")),
        ("gatehouse", "gatehouse", with(ready("False"), &json!({"status": {"podIP": "10.0.0.1"}}))),
    ] {
        await_refusal(&["nothing on a pod but the record"], || write(namespace, name, &change));
    }
    write("gatehouse", "gatehouse", &ready("False")).unwrap();
}

#[test]
fn a_message_quotes_only_the_start_of_a_long_value() {
    let (site, _operator) = Site::start("");
    let (caller, long) = (Caller::new(&site, None), "x".repeat(50_000));
    let annotated = |key: &str| json!({"object": {"metadata": {"annotations": {key: long}}}});
    for (request, cause) in [
        (annotated("autocert.step.sm/name"), "is not a valid name"),
        (annotated("autocert.step.sm/sans"), "is not a valid name"),
        (annotated("gatehouse.dev/containers"), "no such container"),
        (
            json!({"object": {"metadata": {"annotations": {format!("gatehouse.dev/{long}"): "1"}}}}),
            "not one that Gatehouse knows",
        ),
        (json!({"object": {"spec": {"hostNetwork": long}}}), "does not decode"),
        (json!({"object": {"spec": {"containers": vec![json!({}); 129]}}}), "limit of 128 items"),
    ] {
        let answer = caller.review("/mutate", &request).unwrap();
        let said = format!("{}{}", answer["status"]["message"], answer["warnings"]);
        assert!(said.contains(cause) && said.len() < 800, "{said:.1000}");
    }
}
