//! Every certificate goes to a live pod, and says only what the pod may say.

use serde_json::{Value, json};

use crate::support::{
    assert_has,
    authority::{AUDIENCE, chain, client},
    eventually,
    kube::{NAME, NAMESPACES, annotated, assert_refused, at, await_refusal, pod, with},
    openssl::{self, CA, P256},
    site::Site,
    text, unbase64,
};

#[test]
fn speaks_step_cas_api() {
    let (site, operator) = Site::start("");
    let ca = site.ca();
    let fingerprint = openssl::fingerprint(&ca.roots);
    for prefix in ["", "/1.0"] {
        assert_eq!(ca.get(&format!("{prefix}/health")).unwrap(), json!({"status": "ok"}));
        assert_eq!(
            ca.get(&format!("{prefix}/root/{}-{}", &fingerprint[..8], fingerprint[8..].to_uppercase()))
                .unwrap()["ca"],
            ca.roots
        );
        assert_eq!(
            client(&ca.roots, None).get(format!("{}{prefix}/roots", ca.url)).send().unwrap().status(),
            201
        );
    }
    assert_refused(ca.get("/root/abcd"), 404, &["no root"]);

    let sans = [
        ("autocert.step.sm/sans", "web.shop.svc, 127.0.0.1"),
        ("gatehouse.dev/spiffe", "true"),
        ("autocert.step.sm/duration", "1h"),
    ];
    let token = site
        .token_of(&site.create(&at("shop", "pods"), &annotated(pod("web", "Web.shop.svc"), &sans)).unwrap());
    let greedy = openssl::request(
        "/O=system:masters/CN=admin",
        &[P256, CA, &["-addext", "subjectAltName=DNS:kubernetes"]],
    );
    let signed = ca
        .post(
            "/1.0/sign",
            None,
            &json!({"csr": greedy.pem, "ott": token, "notBefore": "", "notAfter": "10m"}),
        )
        .unwrap();
    let first = openssl::Pair { pem: chain(&signed), key: greedy.key };
    assert_eq!(format!("{}{}", text(&signed["crt"]), text(&signed["ca"])), first.pem);
    openssl::verify(&first.pem, &ca.roots).unwrap();
    let shown = openssl::show(&first.pem).replace(" = ", "=");
    assert_has(
        &shown,
        &[
            "Subject: CN=Web.shop.svc\n",
            "CA:FALSE",
            "TLS Web Server Authentication, TLS Web Client Authentication",
        ],
    );
    assert_eq!(
        openssl::sans(&first.pem),
        "DNS:web.shop.svc, IP Address:127.0.0.1, URI:spiffe://cluster.local/ns/shop/sa/default"
    );
    assert_eq!(openssl::lifetime(&first.pem), 600);

    let renewed = chain(&ca.renew(&first).unwrap());
    assert!(renewed != first.pem && openssl::is_key_of(&first.key, &renewed));
    assert_eq!(openssl::lifetime(&renewed), 3600);
    let (next, renewed) = (
        openssl::request("/", &[&["-newkey", "rsa:2048"]]),
        openssl::Pair { pem: renewed, key: first.key.clone() },
    );
    assert!(openssl::is_key_of(
        &next.key,
        &chain(&ca.post("/rekey", Some(&renewed), &json!({"csr": next.pem})).unwrap())
    ));
    assert_refused(ca.post("/renew", None, &json!(null)), 400, &["over mTLS"]);
    let stranger = ca
        .renew(&openssl::certificate("/CN=web", None, &[P256, &["-addext", "subjectAltName=DNS:web"]]))
        .unwrap_err();
    assert_eq!(stranger.code, 0, "the handshake must fail: {stranger:?}");

    let log = operator.log();
    assert_has(
        &log,
        &[
            r#""pod":"shop/web""#,
            "CN=Web.shop.svc,web.shop.svc,127.0.0.1",
            shown.trim().rsplit('=').next().unwrap(),
        ],
    );
    let stored = site.get(crate::support::kube::WORKLOAD_CA).unwrap()["data"]["intermediate.key"].clone();
    for secret in [
        token.rsplit('.').next().unwrap(),
        "PRIVATE KEY",
        unbase64(&stored).lines().nth(2).unwrap(),
        &text(&stored)[60..120],
    ] {
        assert!(!log.contains(secret), "the log holds a secret");
    }
}

#[test]
fn a_token_works_once_across_replicas_and_only_for_its_pod() {
    let (site, first) = Site::start("");
    let second = site.replica(&[]);
    let (ca, pods) = (site.ca(), at("shop", "pods"));
    let token = site.token_of(&site.create(&pods, &pod("web", "web.shop.svc")).unwrap());
    let replicas = [&first, &second, &first, &second].map(|replica| ca.at(&replica.authority));
    let answers = std::thread::scope(|scope| {
        replicas
            .each_ref()
            .map(|ca| scope.spawn(|| ca.sign(&token).map(drop)))
            .map(|racer| racer.join().unwrap())
    });
    assert_eq!(answers.iter().flatten().count(), 1, "{answers:?}");
    answers
        .into_iter()
        .filter(Result::is_err)
        .for_each(|answer| assert_refused(answer, 401, &["has been used"]));

    // Admission runs before the API server notices that the name is taken.
    assert_refused(site.create(&pods, &pod("web", "rejected.shop.svc")), 409, &["already exists"]);
    let orphan = unbase64(&site.list(&at("shop", "secrets"))[0]["data"]["token"]);
    assert_refused(ca.sign(&orphan).map(drop), 401, &["does not exist"]);
    let claim = client(&ca.roots, None).post(format!("{}/sign", ca.url)).header("gatehouse-pod", "web");
    let csr = openssl::request("/", &[P256]).pem;
    assert_refused(
        crate::support::kube::send(claim.json(&json!({"csr": csr, "ott": orphan}))),
        401,
        &["does not exist"],
    );
}

#[test]
fn a_first_certificate_takes_three_calls_and_a_renewal_two() {
    let (site, _operator) = Site::start("config: {enrollment: serviceAccount}");
    site.create(&at("shop", "pods"), &pod("web", "web.shop.svc")).unwrap();
    let (ca, account) = (site.ca(), site.token("shop", "default", &[AUDIENCE], Some("web")));
    let calls = || {
        let [reviews, pods, namespaces] =
            ["tokenreviews", "pods", "namespaces"].map(|it| format!("resource=\"{it}\""));
        [
            site.requests(&[&reviews]),
            site.requests(&[&pods, "scope=\"resource\""]),
            site.requests(&[&namespaces, "GET"]),
        ]
    };
    let since =
        |before: [u64; 3]| calls().into_iter().zip(before).map(|(now, then)| now - then).collect::<Vec<_>>();
    // The watch of namespaces may still be starting, and a call is counted only after its answer.
    eventually("the calls", || {
        let before = calls();
        let identity = ca.enroll(&account).unwrap();
        let (first, before) = (since(before), calls());
        ca.renew(&identity).unwrap();
        let counted = [first, since(before)];
        if counted == [[1, 2, 0], [0, 2, 0]] { Ok(()) } else { Err(format!("{counted:?}")) }
    });
}

#[test]
fn every_credential_stops_working_with_its_pod() {
    let (site, _operator) = Site::start("");
    let (ca, path) = (site.ca(), at("shop", "pods/web"));
    let token = site.token_of(&site.create(&at("shop", "pods"), &pod("web", "web.shop.svc")).unwrap());
    let account = site.token("shop", "default", &[AUDIENCE], Some("web"));
    let identity = ca.enroll(&account).unwrap();
    let all_refused = |code, reason: &str| {
        assert_refused(ca.sign(&token).map(drop), code, &[reason]);
        assert_refused(ca.enroll(&account).map(drop), code, &[reason]);
        assert_refused(ca.renew(&identity), code, &[reason]);
    };
    assert_refused(ca.enroll(&site.token("shop", "default", &[], Some("web"))).map(drop), 401, &["audience"]);
    assert_refused(
        ca.enroll(&site.token("shop", "default", &[AUDIENCE], None)).map(drop),
        401,
        &["not bound to a pod"],
    );
    assert_refused(ca.enroll(&format!("{account}x")).map(drop), 401, &["does not accept"]);

    let rename = |name: &str| site.patch(&path, &json!({"metadata": {"annotations": {NAME: name}}})).unwrap();
    rename("db.billing.svc");
    all_refused(403, "belongs to namespace `billing`");
    rename("web.shop.svc");

    let enable = |value| {
        site.patch(
            &format!("{NAMESPACES}/shop"),
            &json!({"metadata": {"labels": {"autocert.step.sm": value}}}),
        )
        .unwrap()
    };
    enable("disabled");
    // Asking for a lifetime that is never allowed shows when the watch has caught up, and gets no certificate.
    let lifetime = |value: Value| {
        site.patch(&path, &json!({"metadata": {"annotations": {"autocert.step.sm/duration": value}}}))
            .unwrap()
    };
    lifetime("999h".into());
    await_refusal(&["is not enabled"], || ca.enroll(&account).map(|_| Value::Null));
    lifetime(Value::Null);
    all_refused(403, "is not enabled");
    enable("enabled");
    ca.renew(&identity).unwrap();

    site.patch(&format!("{path}/status"), &json!({"status": {"phase": "Succeeded"}})).unwrap();
    all_refused(401, "has finished");

    // A successor of the same name, and the TokenReview is still cached.
    site.delete(&path).unwrap();
    site.create(&at("shop", "pods"), &pod("web", "web.shop.svc")).unwrap();
    all_refused(401, "does not");
}

#[test]
fn refuses_weak_keys_bad_requests_and_old_tokens() {
    let (site, operator) = Site::start("");
    let ca = site.ca();
    let token = site.token_of(&site.create(&at("shop", "pods"), &pod("web", "web.shop.svc")).unwrap());
    let valid = json!({"csr": openssl::request("/", &[P256]).pem, "ott": token});
    let csr = |args: &[&str]| json!({"csr": openssl::request("/CN=web", &[args]).pem});
    for (change, code, reason) in [
        (csr(&["-newkey", "rsa:1024"]), 403, "1024 bits"),
        (csr(&["-newkey", "rsa:2048", "-sha1"]), 403, "SHA-1"),
        (csr(&["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-224"]), 403, "weak"),
        (json!({"csr": "junk"}), 400, "no PEM block"),
        (json!({"csr": 3}), 400, "not a JSON object of strings"),
        (json!({"ott": null}), 400, "no `ott`"),
        (json!({"ott": "a.b.c"}), 401, "malformed"),
        (json!({"ott": "a".repeat(65 << 10)}), 413, "64 KiB"),
        (json!({"notAfter": "soon"}), 400, "`notAfter`"),
        (json!({"notBefore": "1h"}), 403, "`notBefore`"),
    ] {
        assert_refused(ca.post("/sign", None, &with(valid.clone(), &change)), code, &[reason]);
    }

    operator.stop();
    site.upgrade("config: {tokenLifetime: 1s, tokenCollector: {enabled: false}}");
    let _operator = site.replica(&[]);
    let token = site.token_of(&site.create(&at("shop", "pods"), &pod("brief", "web.shop.svc")).unwrap());
    let (ca, valid) = (site.ca(), with(valid, &json!({"ott": token})));
    // Too long a lifetime is refused without using the token up, so this can be repeated.
    crate::support::kube::await_refusal(&["has expired"], || {
        ca.post("/sign", None, &with(valid.clone(), &json!({"notAfter": "25h"})))
    });
}

#[test]
fn a_pod_in_kube_system_gets_nothing_even_with_the_label() {
    let (site, _operator) = Site::start("");
    site.patch(
        "/api/v1/namespaces/kube-system",
        &json!({"metadata": {"labels": {"autocert.step.sm": "enabled"}}}),
    )
    .unwrap();
    site.create(&at("kube-system", "pods"), &pod("web", "localhost")).unwrap();
    let token = site.token("kube-system", "default", &[AUDIENCE], Some("web"));
    assert_refused(site.ca().enroll(&token).map(drop), 403, &["`kube-system` never get a certificate"]);
}

#[test]
fn takes_a_token_that_is_signed_with_es512_and_refuses_a_forged_one() {
    let site = Site::install("");
    let key = openssl::filter(&["ecparam", "-name", "secp521r1", "-genkey", "-noout"], "");
    let key = site.files.write("p521.key", key);
    site.plane.command(&format!(
        "start-apiserver --service-account-key-file={key} --service-account-signing-key-file={key}"
    ));
    let _operator = site.replica(&[]);
    site.create(&at("shop", "pods"), &pod("web", "web.shop.svc")).unwrap();
    let token = site.token("shop", "default", &[AUDIENCE], Some("web"));
    // {"alg":"ES512"
    assert!(token.starts_with("eyJhbGciOiJFUzUxMiI"));
    site.ca().enroll(&token).unwrap();
    let forged = format!("{}.{}", token.rsplit_once('.').unwrap().0, "A".repeat(176));
    assert_refused(site.ca().enroll(&forged).map(drop), 401, &["its signature does not verify"]);
}
