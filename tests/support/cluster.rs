//! The cluster of `hack/node`, and the one installation on it. Tests that want the same values
//! share an installation, and a test that disturbs it has it alone.

use std::{
    ops::Deref,
    sync::{LazyLock, PoisonError, RwLock, RwLockReadGuard, RwLockWriteGuard},
};

use serde_json::Value;

use super::{
    Scratch,
    authority::Authority,
    eventually, items,
    kube::{Kube, LEASE, MUTATING, SERVING_CA, WORKLOAD_CA, at},
    process::{run, tool},
    project,
    space::Space,
    text, until,
};

pub const NODE_ADDRESS: &str = "10.244.0.1";
pub const IMAGE: &str = "--set=image.repository=localhost/gatehouse,image.tag=dev";

/// The values of an installation that is fit to be shared.
static INSTALLED: RwLock<Option<String>> = RwLock::new(None);

/// What users install is an archive, away from the checkout.
pub static CHART: LazyLock<String> = LazyLock::new(|| {
    let folder = env!("CARGO_TARGET_TMPDIR");
    run(tool("helm").args(["package", &project("charts/gatehouse"), "--destination", folder])).unwrap();
    format!("{folder}/gatehouse-{}.tgz", env!("CARGO_PKG_VERSION"))
});

pub struct Cluster {
    kube: Kube,
    _turn: Turn,
}

enum Turn {
    Shared(RwLockReadGuard<'static, Option<String>>),
    Alone(RwLockWriteGuard<'static, Option<String>>),
}

impl Cluster {
    pub fn shared(values: &str) -> Self {
        loop {
            let installed = INSTALLED.read().unwrap_or_else(PoisonError::into_inner);
            if installed.as_deref() == Some(values) {
                return Self { kube: connect(), _turn: Turn::Shared(installed) };
            }
            drop(installed);
            let mut installed = INSTALLED.write().unwrap_or_else(PoisonError::into_inner);
            if installed.take().as_deref() != Some(values) {
                let kube = connect();
                wipe(&kube);
                install(&kube, values);
            }
            *installed = Some(values.into());
        }
    }

    pub fn alone(values: &str) -> Self {
        let cluster = Self::empty();
        cluster.upgrade(values);
        cluster
    }

    /// With no trace of an installation.
    pub fn empty() -> Self {
        let mut installed = INSTALLED.write().unwrap_or_else(PoisonError::into_inner);
        *installed = None;
        let kube = connect();
        wipe(&kube);
        Self { kube, _turn: Turn::Alone(installed) }
    }

    /// Returns once only the new replicas are left.
    pub fn upgrade(&self, values: &str) {
        install(self, values);
    }

    pub fn await_rollout(&self) {
        await_rollout(self);
    }

    pub fn space(&self, name: &str) -> Space<'_> {
        Space::new(self, name)
    }

    pub fn replicas(&self) -> Vec<Value> {
        self.list(&at("gatehouse", "pods"))
    }

    /// The Lease's holder: its pod's name, `_`, and a mark of the process.
    pub fn leader(&self) -> String {
        eventually("a leader", || {
            let holder = self.get(LEASE).ok().map(|lease| lease["spec"]["holderIdentity"].clone());
            holder.as_ref().and_then(Value::as_str).map(String::from).ok_or("none")
        })
    }

    pub fn leading_pod(&self) -> Value {
        self.get(&at("gatehouse", &format!("pods/{}", self.leader().split('_').next().unwrap()))).unwrap()
    }

    /// Returns once the replicas are gone, or ready.
    pub fn scale(&self, replicas: u8) {
        self.patch(super::site::DEPLOYMENT, &serde_json::json!({"spec": {"replicas": replicas}})).unwrap();
        if replicas == 0 {
            until("the replicas to go", || self.replicas().is_empty());
        } else {
            self.await_rollout();
        }
    }

    /// The sum of every series of that name, over all replicas.
    pub fn metric(&self, name: &str) -> f64 {
        let page = |pod: &Value| {
            let path = format!("pods/{}:8080/proxy/metrics", text(&pod["metadata"]["name"]));
            text(&self.get(&at("gatehouse", &path)).unwrap()).to_owned()
        };
        let pages: String = self.replicas().iter().map(page).collect();
        let series = pages.lines().filter(|line| line.starts_with(name));
        series.map(|line| line.rsplit(' ').next().unwrap().parse::<f64>().unwrap()).sum()
    }

    pub fn service_address(&self) -> String {
        text(&self.get(&at("gatehouse", "services/gatehouse")).unwrap()["spec"]["clusterIP"]).into()
    }

    /// A client of the authority's Service, with the trust of `namespace`.
    pub fn authority(&self, namespace: &str) -> Authority {
        Authority { url: format!("https://{}:9000", self.service_address()), roots: self.bundle(namespace) }
    }
}

impl Deref for Cluster {
    type Target = Kube;

    fn deref(&self) -> &Kube {
        &self.kube
    }
}

/// Signals the process of a container, behind the kubelet's back.
pub fn signal_container(id: &str, signal: &str) -> Result<String, String> {
    ctr(&["tasks", "kill", "--signal", signal, id.trim_start_matches("containerd://")])
}

pub fn ctr(args: &[&str]) -> Result<String, String> {
    run(tool("ctr").args(["--namespace", "k8s.io"]).args(args))
}

fn connect() -> Kube {
    // These tests uninstall and wipe, so they must never meet a cluster that somebody uses.
    let kubeconfig = std::env::var("GATEHOUSE_TEST_NODE").expect("run this through `hack/with-node`");
    Kube::new(&kubeconfig)
}

fn install(kube: &Kube, values: &str) {
    let dir = Scratch::new();
    let flags = ["--install", "--create-namespace", "--reset-values", IMAGE];
    let release = ["upgrade", "gatehouse", &CHART, "-f", &dir.write("values.yaml", values)];
    kube.helm(&[&release[..], &flags].concat()).unwrap();
    await_rollout(kube);
}

fn await_rollout(kube: &Kube) {
    kube.kubectl(&["-n", "gatehouse", "rollout", "status", "deployment/gatehouse", "--timeout=2m"]).unwrap();
    until("the old replicas to go", || {
        kube.list(&at("gatehouse", "pods")).iter().all(|pod| pod["metadata"]["deletionTimestamp"].is_null())
    });
    eventually("a healthy installation", || kube.gatehouse(&["status"]));
}

fn wipe(kube: &Kube) {
    kube.helm(&["uninstall", "gatehouse", "--ignore-not-found"]).unwrap();
    kube.await_gone(MUTATING);
    // A replica that is still there would restore the CA.
    until("the replicas to go", || {
        let pods = kube.list(&at("gatehouse", "pods"));
        for status in pods.iter().flat_map(|pod| items(&pod["status"]["containerStatuses"])) {
            status["containerID"].as_str().map(|id| signal_container(id, "KILL"));
        }
        pods.is_empty()
    });
    for path in [WORKLOAD_CA, SERVING_CA, LEASE] {
        kube.delete(path).ok();
    }
    kube.kubectl(&["delete", "configmaps", "-A", "--field-selector=metadata.name=gatehouse-ca-bundle"])
        .unwrap();
}
