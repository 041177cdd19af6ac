//! How long one namespace waits for a certificate while another does its worst.

use std::{
    sync::atomic::{AtomicBool, AtomicUsize, Ordering},
    time::{Duration, Instant},
};

use serde_json::{Value, json};

use crate::{
    admission::SERVICE_ACCOUNT,
    load,
    secrets::service,
    support::{
        authority::{self, AUDIENCE},
        cluster::Cluster,
        kube::{annotated, pod, send, with},
        openssl::{self, P256},
        space::{Space, gated},
        until,
    },
    table::Table,
};

const SAMPLES: usize = 15;

pub fn measure(table: &mut Table) {
    let cluster = Cluster::alone(SERVICE_ACCOUNT);
    let (team, neighbor) = (cluster.space("team"), cluster.space("neighbor"));
    let (ca, body) = (cluster.authority(&neighbor), json!({"csr": openssl::request("/", &[P256]).pem}));
    let token = |space: &Space<'_>| {
        space.create(&gated(pod("web", "localhost")));
        cluster.token(&space.name, "default", &[AUDIENCE], Some("web"))
    };
    let (team_token, neighbor_token) = (token(&team), token(&neighbor));
    let (shared, url) = (authority::client(&ca.roots, None), format!("{}/enroll", ca.url));
    let enroll =
        |http: &reqwest::blocking::Client, token| send(http.post(&url).bearer_auth(token).json(&body));

    let serial = AtomicUsize::new(0);
    let unique = || format!("it-{}", serial.fetch_add(1, Ordering::Relaxed));
    let mut report = |what: &str, threads, nuisance: &(dyn Fn(usize) + Sync)| {
        let [secret, enrollment] = during(threads, nuisance, || {
            let for_service = || {
                let name = unique();
                cluster.create(&neighbor.at("services"), &service(&name)).unwrap();
                cluster.await_object(&neighbor.at(&format!("secrets/{name}")));
            };
            [
                slowest(for_service),
                slowest(|| drop(enroll(&authority::client(&ca.roots, None), &neighbor_token).unwrap())),
            ]
        });
        let detail = format!("{secret:.2?} for a Service's Secret, {enrollment:.2?} for a pod");
        table.seconds(
            &format!("Slowest certificate while another team {what}"),
            secret.max(enrollment),
            2.0,
            &detail,
        );
    };

    cluster.create(&team.at("services"), &service("contested")).unwrap();
    cluster.await_object(&team.at("secrets/contested"));
    report("reverts its bundle and its Secret", 2, &|thread| {
        let path = ["configmaps/gatehouse-ca-bundle", "secrets/contested"][thread];
        cluster.patch(&team.at(path), &json!({"data": {"ca.crt": "AA=="}})).unwrap();
    });

    let dense: Value = (0..13_000).map(|index| (format!("gatehouse.dev/{index:x}"), "")).collect();
    load::create(&cluster, &team.at("services"), 2, |index| {
        with(service(&format!("dense-{index}")), &json!({"metadata": {"annotations": dense}}))
    });
    report("keeps editing Services with 13,000 annotations", 2, &|thread| {
        let change = annotated(json!({}), &[("gatehouse.dev/0", &unique())]);
        cluster.patch(&team.at(&format!("services/dense-{thread}")), &change).unwrap();
    });

    report("enrolls on 128 connections", 128, &|_| drop(enroll(&shared, &team_token)));

    load::create(&cluster, &team.at("services"), 1000, |_| {
        annotated(service(&unique()), &[("gatehouse.dev/key-type", "rsa-4096")])
    });
    report("waits for 1,000 RSA-4096 keys", 0, &|_| ());
    assert!(cluster.list(&team.at("secrets")).len() < 1000, "the backlog was gone before the end");
}

/// Runs `work` while that many threads repeat `nuisance`.
fn during<T>(threads: usize, nuisance: &(dyn Fn(usize) + Sync), work: impl FnOnce() -> T) -> T {
    let (is_over, rounds) = (&AtomicBool::new(false), &AtomicUsize::new(0));
    std::thread::scope(|scope| {
        for thread in 0..threads {
            scope.spawn(move || {
                while !is_over.load(Ordering::Relaxed) {
                    nuisance(thread);
                    rounds.fetch_add(1, Ordering::Relaxed);
                }
            });
        }
        let done = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| {
            until("the nuisance to get going", || rounds.load(Ordering::Relaxed) >= 2 * threads);
            work()
        }));
        is_over.store(true, Ordering::Relaxed);
        done.unwrap()
    })
}

fn slowest(attempt: impl Fn()) -> Duration {
    let time = |_| {
        let started = Instant::now();
        attempt();
        started.elapsed()
    };
    (0..SAMPLES).map(time).max().unwrap()
}
