//! An enabled namespace on the node, under Pod Security `restricted`, and the real pods in it.

use std::sync::Mutex;

use serde_json::{Value, json};

use super::{
    eventually, items,
    kube::{Kube, NAMESPACES, at, with},
    openssl,
    process::{Daemon, tool},
    text, until,
};

pub const CERTS: &str = "/var/run/autocert.step.sm";

pub struct Space<'a> {
    kube: &'a Kube,
    pub name: String,
    tunnels: Mutex<Vec<Daemon>>,
}

/// A pod for `Space::run`: its app fails unless the certificate is there when it starts.
pub fn app(name: &str, common_name: &str) -> Value {
    running(super::kube::pod(name, common_name), &format!("cp {CERTS}/site.crt /tmp/first; {IDLE}"))
}

/// Keeps a script alive, and lets its traps run.
pub const IDLE: &str = "trap exit TERM; while true; do sleep 1000 & wait $! || true; done";

pub fn running(pod: Value, script: &str) -> Value {
    with_container(pod, &json!({"command": ["sh", "-ec", script]}))
}

pub fn with_container(mut pod: Value, patch: &Value) -> Value {
    json_patch::merge(&mut pod["spec"]["containers"][0], patch);
    pod
}

/// A pod that is admitted, but not scheduled until `Space::release`.
pub fn gated(pod: Value) -> Value {
    with(pod, &json!({"spec": {"schedulingGates": [{"name": "example.com/held"}]}}))
}

pub fn is_ready(pod: &Value) -> bool {
    items(&pod["status"]["conditions"]).iter().any(|it| it["type"] == "Ready" && it["status"] == "True")
}

impl<'a> Space<'a> {
    pub fn new(kube: &'a Kube, name: &str) -> Self {
        let namespace = || kube.get(&format!("{NAMESPACES}/{name}"));
        until("an earlier run's namespace to go", || {
            !namespace().is_ok_and(|it| it["status"]["phase"] == "Terminating")
        });
        kube.enabled_namespace(name);
        Self { kube, name: name.into(), tunnels: Mutex::default() }
    }

    /// Returns a local port that leads to an address in the cluster. Forwarding to the Service itself
    /// would pick one replica for good, so a pod relays each connection.
    pub fn tunnel(&self, address: &str, port: u16) -> u16 {
        let name = format!("tunnel-{port}");
        let relay =
            running(super::kube::pod(&name, ""), &format!("exec nc -ll -p 8000 -e nc {address} {port}"));
        let listens = json!({"readinessProbe": {"tcpSocket": {"port": 8000}, "periodSeconds": 1}});
        self.run(&with_container(relay, &listens));
        let args = ["-n", &self.name, "port-forward", "--address=127.0.0.1", &name, ":8000"];
        let forward = Daemon::start(self.kube.aimed(tool("kubectl")).args(args));
        let local = eventually("the forwarded port", || {
            let log = forward.log();
            let port =
                log.split_once("127.0.0.1:").and_then(|(_, rest)| rest.split_once(' ')?.0.parse().ok());
            port.ok_or(log)
        });
        self.tunnels.lock().unwrap().push(forward);
        local
    }

    pub fn at(&self, rest: &str) -> String {
        at(&self.name, rest)
    }

    /// Returns its name.
    #[track_caller]
    pub fn create(&self, pod: &Value) -> String {
        text(&self.kube.create(&self.at("pods"), pod).unwrap()["metadata"]["name"]).into()
    }

    #[track_caller]
    pub fn get(&self, name: &str) -> Value {
        self.kube.await_object(&self.at(&format!("pods/{name}")))
    }

    #[track_caller]
    pub fn patch(&self, name: &str, patch: &Value) {
        self.kube.patch(&self.at(&format!("pods/{name}")), patch).unwrap();
    }

    pub fn release(&self, name: &str) {
        self.patch(name, &json!({"spec": {"schedulingGates": null}}));
    }

    #[track_caller]
    pub fn run(&self, pod: &Value) -> Value {
        self.await_started(&self.create(pod))
    }

    #[track_caller]
    pub fn await_ready(&self, name: &str) -> Value {
        eventually(name, || Some(self.get(name)).filter(is_ready).ok_or("it is not ready"))
    }

    /// Ready, with no container that needed a second try.
    #[track_caller]
    pub fn await_started(&self, name: &str) -> Value {
        let pod = self.await_ready(name);
        let statuses = ["initContainerStatuses", "containerStatuses"].map(|list| items(&pod["status"][list]));
        assert!(statuses.concat().iter().all(|status| status["restartCount"] == 0), "{:#}", pod["status"]);
        pod
    }

    pub fn exec(&self, name: &str, script: &str) -> Result<String, String> {
        self.kube.kubectl(&["-n", &self.name, "exec", name, "-c", "app", "--", "sh", "-ec", script])
    }

    /// `file` is relative to the certificate folder.
    #[track_caller]
    pub fn read(&self, name: &str, file: &str) -> String {
        self.try_read(name, file).unwrap()
    }

    pub fn try_read(&self, name: &str, file: &str) -> Result<String, String> {
        self.exec(name, &format!("cd {CERTS}; cat {file}"))
    }

    /// The chain that the app found when it started, checked against the namespace's trust bundle.
    #[track_caller]
    pub fn first_chain(&self, name: &str) -> String {
        let chain = eventually("the app's copy", || self.exec(name, "test -s /tmp/first; cat /tmp/first"));
        openssl::verify(&chain, &self.kube.bundle(&self.name)).unwrap();
        chain
    }

    #[track_caller]
    pub fn logs(&self, name: &str, container: &str) -> String {
        text(&self.kube.get(&self.at(&format!("pods/{name}/log?container={container}"))).unwrap()).into()
    }

    pub fn describe(&self) -> String {
        self.kube.kubectl(&["-n", &self.name, "describe", "pods"]).unwrap_or_else(|error| error)
    }
}

impl Drop for Space<'_> {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("--- the pods of {}\n{:.12000}", self.name, self.describe());
        }
        self.kube.delete(&format!("{NAMESPACES}/{}", self.name)).ok();
    }
}
