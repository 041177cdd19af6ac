//! Sends requests from 32 connections at once.

use futures::{StreamExt, stream};
use reqwest::{Certificate, Client, ClientBuilder, RequestBuilder};
use serde_json::{Value, json};
use std::time::{Duration, Instant};

use crate::support::{
    assert_has,
    cluster::Cluster,
    kube::{Kube, SERVING_CA},
    unbase64,
};

const CONNECTIONS: usize = 32;

pub fn client(roots: &str) -> ClientBuilder {
    Client::builder().no_proxy().tls_certs_only(Certificate::from_pem_bundle(roots.as_bytes()).unwrap())
}

/// Every answer must have `status`, and `part` in its body.
pub fn send(count: usize, request: impl Fn(usize) -> RequestBuilder, (status, part): (u16, &str)) {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
    let one = async |index| {
        let response = request(index).send().await.unwrap();
        let (got, body) = (response.status(), response.text().await.unwrap());
        assert_eq!(got, status, "{body}");
        assert_has(body, &[part]);
    };
    runtime.unwrap().block_on(stream::iter(0..count).for_each_concurrent(CONNECTIONS, one));
}

/// Sends reviews of a pod's creation, each with a uid of its own, as the API server would.
pub fn inject(cluster: &Cluster, pod: &Value, count: usize) {
    let roots = unbase64(&cluster.get(SERVING_CA).unwrap()["data"]["root.crt"]);
    let url: reqwest::Url = format!("https://{}/mutate", cluster.service_address()).parse().unwrap();
    let (kind, resource) = (
        json!({"group": "", "version": "v1", "kind": "Pod"}),
        json!({"group": "", "version": "v1", "resource": "pods"}),
    );
    let request = json!({
        "uid": "UID", "kind": kind, "resource": resource, "requestKind": kind, "requestResource": resource,
        "namespace": pod["metadata"]["namespace"], "operation": "CREATE", "object": pod, "oldObject": null, "dryRun": false,
        "userInfo": {"username": "system:serviceaccount:kube-system:replicaset-controller", "groups": ["system:authenticated"]},
    });
    let body = json!({"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "request": request})
        .to_string();
    let (before, after) = body.split_once("UID").unwrap();
    let client = client(&roots).build().unwrap();
    let post = |_| {
        client
            .post(url.clone())
            .header("content-type", "application/json")
            .body(format!("{before}{:032x}{after}", fastrand::u128(..)))
    };
    send(count, post, (200, r#""allowed":true,"patchType":"JSONPatch""#));
}

/// Creates objects through the API server.
pub fn create(kube: &Kube, path: &str, count: usize, object: impl Fn(usize) -> Value + Sync) {
    in_parallel(count, |index| drop(kube.create(path, &object(index)).unwrap()));
}

pub fn in_parallel(count: usize, work: impl Fn(usize) + Sync) {
    std::thread::scope(|scope| {
        for first in 0..CONNECTIONS {
            let work = &work;
            scope.spawn(move || (first..count).step_by(CONNECTIONS).for_each(work));
        }
    });
}

/// For the slow work of a full cluster, which frequent polling would slow further.
pub fn wait(what: &str, mut is_done: impl FnMut() -> bool) {
    let started = Instant::now();
    while !is_done() {
        assert!(started.elapsed() < Duration::from_mins(35), "gave up waiting for {what}");
        std::thread::sleep(Duration::from_millis(500));
    }
}
