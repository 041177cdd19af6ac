//! The cluster of `hack/node` or of `E2E_KUBECONFIG`, and the one installation on it. Tests that want
//! the same values share an installation, and a test that disturbs it has it alone.

use std::{
    ops::Deref,
    sync::{LazyLock, PoisonError, RwLock, RwLockReadGuard, RwLockWriteGuard},
};

use serde_json::Value;

use super::{
    RELEASES, Scratch,
    authority::{Authority, SERVICE_NAME},
    eventually, items,
    kube::{Kube, LEASE, MUTATING, NAMESPACES, SERVING_CA, WORKLOAD_CA, at},
    process::{gatehouse, run, tool},
    project, released,
    space::Space,
    text, until,
};

pub const NODE_ADDRESS: &str = "10.244.0.1";
pub const IMAGE: &str = "--set=image.repository=localhost/gatehouse,image.tag=dev";

/// The values of an installation that is fit to be shared.
static INSTALLED: RwLock<Option<String>> = RwLock::new(None);

/// What users install is an archive, away from the checkout.
pub static CHART: LazyLock<String> = LazyLock::new(|| {
    // The tests of another node may be running too.
    let folder = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap().keep().display().to_string();
    run(tool("helm").args(["package", &project("charts/gatehouse"), "--destination", &folder])).unwrap();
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

    /// The same, with the chart and the image of a release.
    pub fn install_release(&self, release: &str, values: &str) {
        let image = format!("--set=image.repository=localhost/gatehouse,image.tag={release}");
        install_chart(self, &released(release, "source/charts/gatehouse"), &image, values);
    }

    pub fn await_rollout(&self) {
        await_rollout(self);
    }

    pub fn space(&self, name: &str) -> Space<'_> {
        Space::new(self, name)
    }

    pub fn replicas(&self) -> Vec<Value> {
        self.list(&at("gatehouse", "pods?labelSelector=app.kubernetes.io/name=gatehouse"))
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

    /// The URL of a port of the operator's Service. Away from the node it leads through a pod in `space`.
    pub fn service_url(&self, space: &Space<'_>, port: u16) -> String {
        if is_on_node() {
            format!("https://{}:{port}", self.service_address())
        } else {
            format!("https://{SERVICE_NAME}:{}", space.tunnel(&self.service_address(), port))
        }
    }

    /// A client of the authority's Service, with the trust of that namespace.
    pub fn authority(&self, space: &Space<'_>) -> Authority {
        Authority { url: self.service_url(space, 9000), roots: self.bundle(&space.name) }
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

/// Whether this process shares the network and the container runtime of `hack/node`.
fn is_on_node() -> bool {
    std::env::var_os("E2E_KUBECONFIG").is_none()
}

fn connect() -> Kube {
    // These tests uninstall and wipe, so they never take a cluster from the usual KUBECONFIG.
    let kubeconfig = std::env::var("E2E_KUBECONFIG").or_else(|_| std::env::var("GATEHOUSE_TEST_NODE"));
    Kube::new(
        &kubeconfig.expect("run this through `hack/with-node`, or set E2E_KUBECONFIG to a throwaway cluster"),
    )
}

fn install(kube: &Kube, values: &str) {
    install_chart(kube, &CHART, IMAGE, values);
}

fn install_chart(kube: &Kube, chart: &str, image: &str, values: &str) {
    let dir = Scratch::new();
    let flags = ["--install", "--create-namespace", "--reset-values", image];
    let release = ["upgrade", "gatehouse", chart, "-f", &dir.write("values.yaml", values)];
    kube.helm(&[&release[..], &flags].concat()).unwrap();
    await_rollout(kube);
}

fn await_rollout(kube: &Kube) {
    kube.kubectl(&["-n", "gatehouse", "rollout", "status", "deployment/gatehouse", "--timeout=2m"]).unwrap();
    until("the old replicas to go", || {
        kube.list(&at("gatehouse", "pods")).iter().all(|pod| pod["metadata"]["deletionTimestamp"].is_null())
    });
    // A newer command expects what an older operator does not publish.
    let deployment = kube.get(super::site::DEPLOYMENT).unwrap().to_string();
    let release = RELEASES.into_iter().find(|release| deployment.contains(&format!("gatehouse:{release}")));
    let command = || release.map_or_else(gatehouse, |release| tool(&released(release, "gatehouse")));
    eventually("a healthy installation", || run(kube.aimed(command()).arg("status")));
}

fn wipe(kube: &Kube) {
    kube.helm(&["uninstall", "gatehouse", "--ignore-not-found"]).unwrap();
    kube.await_gone(MUTATING);
    kube.delete(&at("gatehouse", "pods/gatehouse-test")).ok();
    // A replica that is still there would restore the CA.
    until("the replicas to go", || {
        let pods = kube.list(&at("gatehouse", "pods"));
        let statuses = pods.iter().flat_map(|pod| items(&pod["status"]["containerStatuses"]));
        // This only saves the wait for a graceful shutdown.
        for status in statuses.filter(|_| is_on_node()) {
            status["containerID"].as_str().map(|id| signal_container(id, "KILL"));
        }
        pods.is_empty()
    });
    for path in [WORKLOAD_CA, SERVING_CA, LEASE] {
        kube.delete(path).ok();
    }
    // The plain manifest labels the namespace `restricted`, which would keep out a replica on the host's network.
    let unlabeled = serde_json::json!({"metadata": {"labels": {"pod-security.kubernetes.io/enforce": null}}});
    kube.patch(&format!("{NAMESPACES}/gatehouse"), &unlabeled).ok();
    kube.kubectl(&["delete", "configmaps", "-A", "--field-selector=metadata.name=gatehouse-ca-bundle"])
        .unwrap();
}
