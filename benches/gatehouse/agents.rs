//! Makes the calls that the agents of pods that never run would make during a rotation.

use std::{
    collections::HashMap,
    io::{BufRead, BufReader},
    sync::{
        Mutex,
        atomic::{AtomicUsize, Ordering},
        mpsc,
    },
    time::Duration,
};

use reqwest::{Method, blocking::Client};
use serde_json::{Value, json};

use crate::{
    load,
    support::{
        authority::{self, AUDIENCE},
        cluster::Cluster,
        kube::{Kube, send},
        openssl::{self, P256},
        text,
    },
};

/// A pod's namespace and name.
type Pod = (String, String);

pub struct Agents<'a> {
    kube: &'a Kube,
    url: String,
    pods: Vec<Pod>,
    tokens: HashMap<Pod, String>,
    refusals: AtomicUsize,
}

fn sha256(text: &str) -> String {
    openssl::filter(&["dgst", "-sha256", "-r"], text)[..64].into()
}

pub fn fingerprints(bundle: &str) -> Vec<String> {
    let fingerprint = |pem| openssl::filter(&["x509", "-noout", "-fingerprint", "-sha256"], pem);
    let printed = bundle.split_inclusive("-----END CERTIFICATE-----\n").map(fingerprint);
    printed.map(|line| line.trim().rsplit('=').next().unwrap().replace(':', "").to_lowercase()).collect()
}

impl<'a> Agents<'a> {
    pub fn new(cluster: &'a Cluster, pods: Vec<Pod>) -> Self {
        let (kube, tokens): (&Kube, _) = (cluster, Mutex::new(HashMap::new()));
        load::in_parallel(pods.len(), |index| {
            let pod @ (namespace, name) = &pods[index];
            let token = kube.token(namespace, "default", &[AUDIENCE], Some(name));
            tokens.lock().unwrap().insert(pod.clone(), token);
        });
        let url = format!("https://{}:9000", cluster.service_address());
        Self { kube, url, pods, tokens: tokens.into_inner().unwrap(), refusals: 0.into() }
    }

    pub fn refusals(&self) -> usize {
        self.refusals.load(Ordering::Relaxed)
    }

    pub fn confirm(&self, roots: &str) {
        let report = json!({"confirmed": {"bundle": sha256(&fingerprints(roots).concat())[..16]}});
        let http = authority::client(roots, None);
        load::in_parallel(self.pods.len(), |index| self.call(&http, "report", &self.pods[index], &report));
    }

    /// Returns once each pod has been asked, and has renewed.
    pub fn renew_when_asked(&self) {
        let (asked, queue) = mpsc::channel();
        let (queue, request) = (Mutex::new(queue), json!({"csr": openssl::request("/", &[P256]).pem}));
        let next = || queue.lock().unwrap().recv();
        let work = |_| {
            let mut http = None;
            while let Ok(pod) = next() {
                let http =
                    http.get_or_insert_with(|| authority::client(&self.kube.bundle("gatehouse"), None));
                self.call(http, "enroll", &pod, &request);
            }
        };
        std::thread::scope(|scope| {
            scope.spawn(|| load::in_parallel(32, work));
            self.watch(asked);
        });
    }

    #[expect(clippy::needless_pass_by_value, reason = "the workers end when it is dropped")]
    fn watch(&self, asked: mpsc::Sender<Pod>) {
        let mut waiting = self.tokens.clone();
        while !waiting.is_empty() {
            let watch =
                self.kube.request(Method::GET, "/api/v1/pods?watch=true").timeout(Duration::from_hours(1));
            let watch =
                watch.header("accept", "application/json;as=PartialObjectMetadata;g=meta.k8s.io;v=v1");
            let lines = BufReader::new(watch.send().unwrap()).lines().map_while(Result::ok);
            for line in lines.filter(|line| line.contains(r#""gatehouse.dev/renew""#)) {
                let metadata = serde_json::from_str::<Value>(&line).unwrap()["object"]["metadata"].take();
                let pod = (text(&metadata["namespace"]).into(), text(&metadata["name"]).into());
                if waiting.remove(&pod).is_some() {
                    asked.send(pod).unwrap();
                }
                if waiting.is_empty() {
                    return;
                }
            }
        }
    }

    fn call(&self, http: &Client, route: &str, pod: &Pod, body: &Value) {
        let request = || http.post(format!("{}/{route}", self.url)).bearer_auth(&self.tokens[pod]).json(body);
        while let Err(refusal) = send(request()) {
            assert!([0, 429, 503].contains(&refusal.code), "{refusal:?}");
            self.refusals.fetch_add(1, Ordering::Relaxed);
            std::thread::sleep(Duration::from_secs(1));
        }
    }
}
