//! Under any flood, real admissions and renewals go on, and the operator's memory stays small.

use std::{
    io::{Read, Write},
    net::TcpStream,
    sync::atomic::{AtomicBool, Ordering},
    time::{Duration, Instant},
};

use serde_json::{Value, json};

use crate::{
    limits::Caller,
    local_pod::LocalPod,
    support::{
        assert_has,
        authority::AUDIENCE,
        eventually,
        flood::{Target, post},
        kube::{NAME, SERVING_CA, annotated, assert_refused, at, pod, with},
        openssl::{self, P256},
        operator::Operator,
        site::Site,
        traffic::without_failure,
        unbase64, until,
    },
};

struct Bench {
    site: Site,
    operator: Operator,
    webhooks: Target,
    authority: Target,
    idle_memory: u64,
    /// The MiB that may stay in use after the flood.
    residue: u64,
}

impl Bench {
    fn start() -> Self {
        let site = Site::install("");
        let operator = site.replica(&["--log-level=info"]);
        let webhooks =
            Target::new(&operator.webhooks, &unbase64(&site.get(SERVING_CA).unwrap()["data"]["root.crt"]));
        let authority = Target::new(&operator.authority, &site.ca().roots);
        Self { idle_memory: operator.memory("VmRSS"), residue: 15, site, operator, webhooks, authority }
    }

    /// Runs `flood` beside admissions of a 100 KB pod, renewals and enrollments, none of which may fail.
    fn withstand<T>(&self, flood: impl FnOnce() -> T) {
        let Self { site, operator, .. } = self;
        site.delete(&at("shop", "pods/real")).ok();
        let (ca, real) =
            (site.ca().at(&operator.authority), LocalPod::create(site, &pod("real", "real.shop.svc")));
        let token = real.enrollment.read("token");
        let large = annotated(pod("large", "large.shop.svc"), &[("padding", &"x".repeat(100_000))]);
        let admit = || site.dry_run(&at("shop", "pods"), &large).map(drop);
        let renew = || ca.enroll(&token).and_then(|newest| ca.renew(&newest).map(drop));
        let issued =
            || operator.metric(r#"gatehouse_issuances_total{credential="certificate",outcome="issued"}"#);
        without_failure(admit, || {
            without_failure(renew, || {
                let _connections = flood();
                let so_far = issued();
                until("renewals after the flood", || issued() > so_far + 10);
            });
        });
        self.assert_small();
    }

    fn assert_small(&self) {
        // The unoptimized code alone takes 50 MiB. A release has far less, so this keeps it under the stated 128 MiB.
        let peak = self.operator.memory("VmHWM") - self.operator.memory("RssFile");
        assert!(peak < 88, "the peak was {peak} MiB, without the code");
        let now = eventually("the memory to fall back", || {
            let now = self.operator.memory("VmRSS");
            if now < self.idle_memory + self.residue {
                Ok(now)
            } else {
                Err(format!("{now} MiB, from {}", self.idle_memory))
            }
        });
        eprintln!(
            "RSS in MiB: {} idle, {peak} at the peak without the code, {now} afterwards",
            self.idle_memory
        );
    }
}

#[test]
fn dense_objects_on_every_route_cost_little_memory() {
    let bench = Bench::start();
    let many = |count: usize, item: &dyn Fn(usize) -> Value| (0..count).map(item).collect::<Value>();
    let map: Value = (0..200_000).map(|index| (format!("{index:x}"), "")).collect();
    let mounts = many(700, &|_| json!({"name": "", "mountPath": "/"}));
    let volume = "\u{1}".repeat(200_000);
    let changes = [
        json!({"spec": {"containers": [{"name": "app", "env": many(220_000, &|_| json!({"name": "a"}))}]}}),
        json!({"spec": {"containers": many(900_000, &|_| json!({}))}}),
        json!({"spec": {"containers": many(128, &|_| json!({"volumeMounts": mounts}))}}),
        // The volume's name would be repeated in the mount for each container.
        json!({
            "metadata": {"annotations": {NAME: null, "gatehouse.dev/trust-only": "true", "gatehouse.dev/volume": volume}},
            "spec": {"volumes": [{"name": volume}], "containers": many(126, &|index| json!({"name": index.to_string()}))},
        }),
        json!({"metadata": {"labels": map}}),
        json!({"metadata": {"annotations": map}}),
        json!({"metadata": {"managedFields": [{"fieldsV1": many(1_000_000, &|_| json!(0))}]}}),
    ];
    let routes = [
        ("/mutate", "Pod", "CREATE"),
        ("/validate/workloads", "Pod", "CREATE"),
        ("/validate/namespaces", "Namespace", "DELETE"),
        ("/webhooks/admission/validate-internal-domain", "Secret", "UPDATE"),
    ];
    let caller = Caller::new(&bench.site, None);
    for (object, (path, kind, operation)) in
        changes.iter().flat_map(|change| routes.map(|route| (change, route)))
    {
        let object = with(pod("dense", "localhost"), object).to_string();
        let request = format!(
            r#"{{"uid": "1", "kind": {{"kind": "{kind}"}}, "namespace": "garden", "operation": "{operation}", "dryRun": true, "object": {object}, "oldObject": {object}}}"#
        );
        assert_eq!(
            caller.post(path, "application/json", format!(r#"{{"request": {request}}}"#)).unwrap()["response"]
                ["uid"],
            "1"
        );
    }

    let template = json!({
        "metadata": {"labels": {"app": "dense"}, "annotations": {NAME: "db.billing.svc"}},
        "spec": {"containers": [{"name": "app", "image": "app", "env": changes[0]["spec"]["containers"][0]["env"]}]},
    });
    let spec = json!({"selector": {"matchLabels": {"app": "dense"}}, "template": template});
    let review = json!({"kind": {"group": "apps", "kind": "Deployment"}, "object": {"kind": "Deployment", "spec": spec}});
    assert_has(
        &caller.review("/validate/workloads", &review).unwrap()["warnings"],
        &["belongs to namespace `billing`"],
    );
    bench.assert_small();
}

#[test]
fn large_reviews_wait_their_turn_while_the_api_server_pauses() {
    let bench = Bench::start();
    let caller = Caller::new(&bench.site, None);
    let request = json!({"uid": "1", "kind": {"kind": "Pod"}, "namespace": "shop", "operation": "CREATE", "object": pod("web", "localhost")});
    let body = json!({"request": with(request, &json!({"padding": "x".repeat(6 << 20)}))}).to_string();
    bench.operator.link.set_delay(Duration::from_millis(1500));
    // On a slow machine, the last ones run out of time in the queue. They are told so, and succeed when they ask again.
    let admit = || {
        eventually("its turn", || {
            let answer = caller.post("/mutate", "application/json", body.clone());
            answer.map_err(|refusal| assert_refused(Err::<(), _>(refusal), 429, &["too many large requests"]))
        })
    };
    std::thread::scope(|scope| {
        let calls = [(); 25].map(|()| scope.spawn(admit));
        until("the first token", || !bench.site.list(&at("shop", "secrets")).is_empty());
        bench.operator.link.set_delay(Duration::ZERO);
        for call in calls {
            assert_eq!(call.join().unwrap()["response"]["uid"], "1");
        }
    });
    bench.assert_small();
}

#[test]
fn stalled_uploads_crowd_out_nobody() {
    // Thousands of small buffers leave the allocator with 20 to 25 MiB of pages that are not wholly free. It reuses them,
    // which the second flood shows.
    let bench = Bench { residue: 40, ..Bench::start() };
    let flood = || {
        let small = bench.authority.send_on_many(3000, &post("/sign", "", 64 << 10, &"x".repeat(60 << 10)));
        let headers = bench
            .authority
            .send_on_many(1024, format!("GET /health HTTP/1.1\r\nX: {}", "x".repeat(120 << 10)).as_bytes());
        let reviews = [(32, 7 << 20, 6 << 20), (320, 100 << 10, 90 << 10)].map(|(count, length, sent)| {
            bench.webhooks.send_on_many(count, &post("/mutate", "", length, &"x".repeat(sent)))
        });
        (small, headers, reviews)
    };
    bench.withstand(flood);
    bench.withstand(flood);
}

#[test]
fn answers_that_nobody_reads_cost_little_memory() {
    let bench = Bench::start();
    // The agent's container carries a copy of this annotation, so the answer is larger than the review.
    let reviews = [250_000, 24_000].map(|length| {
        let sans = format!("localhost,{}127.0.0.1", "\n".repeat(length));
        let object = annotated(pod("web", "localhost"), &[("autocert.step.sm/sans", &sans)]);
        json!({"uid": "1", "kind": {"kind": "Pod"}, "namespace": "shop", "operation": "CREATE", "dryRun": true, "object": object})
    });
    for review in &reviews {
        let body = json!({"request": review}).to_string();
        let request = post("/mutate", "", body.len(), &body);
        let _connections = [(); 176].map(|()| {
            let mut stream = bench.webhooks.connect_as_over_ethernet();
            stream.write_all(&request).unwrap();
            let mut status = [0; 12];
            stream.read_exact(&mut status).unwrap();
            assert_eq!(&status, b"HTTP/1.1 200");
            stream
        });
    }
    bench.assert_small();
    let caller = Caller::new(&bench.site, None);
    let [too_large, large] = reviews.map(|review| caller.review("/mutate", &review).unwrap());
    assert_has(&too_large["status"]["message"], &["the limit is 80 KiB"]);
    assert!(large["patch"].as_str().unwrap().len() > 80 << 10, "the second flood's answers were small");
}

#[test]
fn idle_connections_crowd_out_nobody() {
    let bench = Bench::start();
    bench.withstand(|| {
        [&bench.authority, &bench.webhooks].map(|target| {
            let silent: Vec<_> = (0..4096).map(|_| TcpStream::connect(&target.address).unwrap()).collect();
            silent.iter().step_by(8).for_each(|mut socket| drop(socket.write_all(&[0x16, 0x03])));
            (
                silent,
                target.send_on_many(2048, b""),
                target.send_on_many(2048, b"GET /health HTTP/1.1\r\nHost: x\r\n\r\n"),
            )
        })
    });
}

#[test]
fn bad_tokens_crowd_out_nobody_and_cost_the_api_server_little() {
    let bench = Bench::start();
    let Bench { site, operator, .. } = &bench;
    site.create(&at("shop", "pods"), &pod("gone", "localhost")).unwrap();
    let dead = site.token("shop", "default", &[AUDIENCE], Some("gone"));
    site.delete(&at("shop", "pods/gone")).unwrap();
    site.ca().enroll(&dead).map(drop).unwrap_err();
    let (signed, _) = dead.rsplit_once('.').unwrap();
    // {"alg":"ES256","kid":"unknown"}
    let unknown_key =
        format!("eyJhbGciOiJFUzI1NiIsImtpZCI6InVua25vd24ifQ.{}", dead.split_once('.').unwrap().1);
    let body = json!({"csr": openssl::request("/", &[P256]).pem}).to_string();
    let requests = [format!("{signed}.{}", "A".repeat(86)), unknown_key, dead]
        .map(|token| post("/enroll", &format!("Authorization: Bearer {token}\r\n"), body.len(), &body));

    let outcomes = |outcome: &str| {
        operator.metric(&format!(
            r#"gatehouse_issuances_total{{credential="service_account",outcome="{outcome}"}}"#
        ))
    };
    let (reviews, started) = (site.requests(&["tokenreviews"]), Instant::now());
    bench.withstand(|| {
        let done = AtomicBool::new(false);
        let hammer = |request: &[u8]| {
            let goes_on = || !done.load(Ordering::Relaxed) && started.elapsed() < Duration::from_mins(2);
            while goes_on() {
                let Some(mut stream) = bench.authority.send(request) else { continue };
                while stream.read(&mut [0; 4096]).is_ok_and(|count| count > 0) && goes_on() {
                    stream.write_all(request).ok();
                }
            }
        };
        std::thread::scope(|scope| {
            requests.iter().cycle().take(270).for_each(|request| drop(scope.spawn(|| hammer(request))));
            until("the flood", || outcomes("refused") > 3000 && outcomes("issued") > 3);
            done.store(true, Ordering::Relaxed);
        });
    });
    let wasted = site.requests(&["tokenreviews"]) - reviews - outcomes("issued");
    // A TokenReview can be followed by up to three more calls.
    assert!(
        4 * wasted <= 25 * (started.elapsed().as_secs() + 1),
        "{wasted} TokenReviews in {:?}",
        started.elapsed()
    );
    assert!(operator.log().lines().count() < 1500, "the flood filled the log");
}
