//! Many pods that renew in the same instant, as after an outage. Each caller follows `Retry-After`, as the agent does.

use std::time::{Duration, Instant};

use futures::future::join_all;
use reqwest::{Client, Identity};
use serde_json::{Value, json};

use crate::{
    admission::TOKEN_SECRET,
    issuance::pods_with_tokens,
    load,
    support::{
        authority::{self, chain},
        cluster::Cluster,
        kube::send,
        openssl::{self, P256},
    },
    table::Table,
};

const PODS: u16 = 2000;
/// Stands for a request that got no answer.
const UNANSWERED: u16 = 0;

pub fn measure(table: &mut Table) {
    let cluster = Cluster::alone(TOKEN_SECRET);
    let space = cluster.space("renewals");
    let (ca, request) = (cluster.authority(&space), openssl::request("/", &[P256]));
    let http = authority::client(&ca.roots, None);
    let enroll = |(name, token): (String, String)| {
        let sign = http.post(format!("{}/sign", ca.url)).header("gatehouse-pod", name);
        let issued = send(sign.json(&json!({"csr": request.pem, "ott": token}))).unwrap();
        let identity = Identity::from_pem(format!("{}{}", request.key, chain(&issued)).as_bytes()).unwrap();
        load::client(&ca.roots)
            .identity(identity)
            .pool_max_idle_per_host(0)
            .timeout(Duration::from_secs(10))
            .build()
            .unwrap()
    };
    let clients: Vec<_> = pods_with_tokens(&cluster, &space, PODS.into()).into_iter().map(enroll).collect();

    let (url, body) = (format!("{}/rekey", ca.url), json!({"csr": request.pem}));
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let started = Instant::now();
    let statuses =
        runtime.block_on(join_all(clients.iter().map(|client| renew(client, &url, &body)))).concat();
    let count =
        |status| f64::from(u32::try_from(statuses.iter().filter(|it| **it == status).count()).unwrap());
    let (busy, unavailable, unanswered) = (count(429), count(503), count(UNANSWERED));
    table.seconds("2,000 renewals at once, until all are done", started.elapsed(), 15.0, "");
    let detail = format!("{busy} answers of 429 and {unanswered} lost connections");
    let per_renewal = 1.0 + (busy + unavailable + unanswered) / f64::from(PODS);
    table.at_most("2,000 renewals at once: requests for each", per_renewal, 2.0, "", &detail);
    table.at_most("2,000 renewals at once: answers of 503", unavailable, 0.0, "", "");
}

/// Returns the status of each attempt that failed.
async fn renew(client: &Client, url: &str, body: &Value) -> Vec<u16> {
    let mut failures = Vec::new();
    loop {
        let answer = client.post(url).json(body).send().await.ok();
        let status = answer.as_ref().map_or(UNANSWERED, |answer| answer.status().as_u16());
        // After a lost answer the certificate is superseded, and the agent would use its ServiceAccount token.
        if status == 201 || status == 401 && failures.contains(&UNANSWERED) {
            return failures;
        }
        failures.push(status);
        assert!([429, 503, UNANSWERED].contains(&status) && failures.len() < 20, "{failures:?}");
        let asked =
            answer.and_then(|answer| answer.headers().get("retry-after")?.to_str().ok()?.parse().ok());
        let jitter = Duration::from_millis(fastrand::u64(..1000));
        tokio::time::sleep(Duration::from_secs(asked.unwrap_or(0)) + jitter).await;
    }
}
