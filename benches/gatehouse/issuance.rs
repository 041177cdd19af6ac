//! CPU time for each certificate, on a new connection, beside a real step-ca.

use std::time::Duration;

use reqwest::{Client, Identity, RequestBuilder};
use serde_json::json;

use crate::{
    admission::typical_pod,
    load,
    process::Process,
    support::{
        authority::Authority,
        cluster::{Cluster, NODE_ADDRESS},
        openssl::{self, P256},
        site::token_secret,
        space::{Space, gated},
        step_ca::StepCa,
        text, unbase64,
    },
    table::Table,
};

const ROUNDS: usize = 3;
const COUNT: usize = 1000;
/// The pods that take turns to renew. Requests of one pod at the same time would conflict over its record.
const RENEWING: usize = 100;

/// A CA, with enough credentials for all rounds.
struct Contender {
    url: String,
    process: Process,
    anonymous: Client,
    tokens: Vec<(String, String)>,
    holders: Vec<Client>,
}

pub fn measure(table: &mut Table) {
    // For autocert's bootstrapper, the operator mints step-ca's tokens, and then takes no part.
    let (cluster, step_ca) = (Cluster::empty(), StepCa::init(NODE_ADDRESS, 9443));
    let daemon = step_ca.start();
    cluster.kubectl(&["create", "namespace", "gatehouse"]).ok();
    step_ca.store_password(&cluster);
    let unprivileged = json!({"allowPrivilegeEscalation": false, "capabilities": {"drop": ["ALL"]}});
    let bootstrapper = json!({"image": "localhost/autocert-bootstrapper", "securityContext": unprivileged});
    cluster.upgrade(&step_ca.values(json!({"bootstrapper": bootstrapper, "tokenLifetime": "1h"})));
    let theirs = Contender::new(&cluster, &cluster.space("step-ca"), &step_ca.api, Process(daemon.pid()));
    drop(cluster);
    crate::await_empty_cluster();

    let cluster = Cluster::alone("{replicaCount: 1, config: {tokenLifetime: 1h}}");
    let space = cluster.space("built-in");
    let ours = Contender::new(&cluster, &space, &cluster.authority(&space), Process::operator(&cluster));
    let signs: Vec<_> = (0..ROUNDS).map(|round| (ours.sign(round), theirs.sign(round))).collect();
    let renewals: Vec<_> = (0..ROUNDS).map(|_| (ours.renew(), theirs.renew())).collect();
    table.rounds("CPU per `/sign`, against step-ca", &signs, 0.35);
    table.rounds("CPU per `/renew`, against step-ca", &renewals, 0.35);
}

/// Creates pods that never run, and returns the name and the one-time token of each.
pub fn pods_with_tokens(cluster: &Cluster, space: &Space<'_>, count: usize) -> Vec<(String, String)> {
    let pod = gated(typical_pod(&space.name, 2));
    load::create(cluster, &space.at("pods"), count, |_| pod.clone());
    let with_token = |pod: &serde_json::Value| {
        (
            text(&pod["metadata"]["name"]).to_owned(),
            unbase64(&cluster.get(&token_secret(pod)).unwrap()["data"]["token"]),
        )
    };
    cluster.list(&space.at("pods")).iter().map(with_token).collect()
}

impl Contender {
    fn new(cluster: &Cluster, space: &Space<'_>, ca: &Authority, process: Process) -> Self {
        let mut tokens = pods_with_tokens(cluster, space, ROUNDS * COUNT + RENEWING);
        let fresh = || load::client(&ca.roots).pool_max_idle_per_host(0);
        let enroll = |(_, token): (String, String)| {
            let held = ca.sign(&token).unwrap();
            let identity = Identity::from_pem(format!("{}{}", held.key, held.pem).as_bytes()).unwrap();
            fresh().identity(identity).build().unwrap()
        };
        let holders = tokens.drain(..RENEWING).map(enroll).collect();
        Self { url: ca.url.clone(), process, anonymous: fresh().build().unwrap(), tokens, holders }
    }

    fn sign(&self, round: usize) -> Duration {
        let csr = openssl::request("/", &[P256]).pem;
        self.cost(|index| {
            let (name, token) = &self.tokens[round * COUNT + index];
            // The agent names its pod in this header, and step-ca ignores it.
            let request = self.anonymous.post(format!("{}/sign", self.url)).header("gatehouse-pod", name);
            request.json(&json!({"csr": csr, "ott": token}))
        })
    }

    fn renew(&self) -> Duration {
        self.cost(|index| self.holders[index % RENEWING].post(format!("{}/renew", self.url)))
    }

    fn cost(&self, request: impl Fn(usize) -> RequestBuilder) -> Duration {
        self.process.cpu_per(COUNT, || load::send(COUNT, request, (201, "certChain")))
    }
}
