//! A blocking client for a real API server, and the command-line tools pointed at it.

use std::{fmt::Debug, process::Command, time::Duration};

use reqwest::{
    Certificate, Identity, Method,
    blocking::{Client, RequestBuilder},
};
use serde_json::{Value, json};

use super::{
    assert_has, eventually, items,
    process::{feed, gatehouse, run, tool},
    text, unbase64, until,
};

pub const NAME: &str = "autocert.step.sm/name";
pub const ENROLLMENT: &str = "gatehouse.dev/enrollment";
pub const NAMESPACES: &str = "/api/v1/namespaces";
pub const MUTATING: &str =
    "/apis/admissionregistration.k8s.io/v1/mutatingwebhookconfigurations/gatehouse-mutating";
pub const VALIDATING: &str =
    "/apis/admissionregistration.k8s.io/v1/validatingwebhookconfigurations/gatehouse-validating";
pub const PROTECTION: &str =
    "/apis/admissionregistration.k8s.io/v1/validatingwebhookconfigurations/gatehouse-namespace-protection";
pub const WORKLOAD_CA: &str = "/api/v1/namespaces/gatehouse/secrets/gatehouse-ca";
pub const SERVING_CA: &str = "/api/v1/namespaces/gatehouse/secrets/gatehouse-webhook-tls";
pub const LEASE: &str = "/apis/coordination.k8s.io/v1/namespaces/gatehouse/leases/gatehouse";

/// An answer that is not a success. The code is 0 when there was no answer at all.
#[derive(Debug, PartialEq)]
pub struct Refusal {
    pub code: u16,
    pub message: String,
}

pub type Answer = Result<Value, Refusal>;

#[derive(Clone)]
pub struct Kube {
    pub server: String,
    kubeconfig: String,
    token: Option<String>,
    user: Option<String>,
    http: Client,
}

/// The path of core objects in a namespace, as in `at("shop", "pods/web")`.
pub fn at(namespace: &str, rest: &str) -> String {
    format!("{NAMESPACES}/{namespace}/{rest}")
}

/// A pod that asks for a certificate, and that Pod Security `restricted` accepts.
pub fn pod(name: &str, common_name: &str) -> Value {
    json!({
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"name": name, "annotations": {NAME: common_name}},
        "spec": {
            "terminationGracePeriodSeconds": 1,
            "securityContext": {"runAsNonRoot": true, "seccompProfile": {"type": "RuntimeDefault"}},
            "containers": [{
                "name": "app",
                "image": "localhost/busybox:test",
                "securityContext": {"runAsUser": 1000, "allowPrivilegeEscalation": false, "capabilities": {"drop": ["ALL"]}},
            }],
        },
    })
}

/// `object` with a JSON merge patch applied.
pub fn with(mut object: Value, patch: &Value) -> Value {
    json_patch::merge(&mut object, patch);
    object
}

pub fn annotated(pod: Value, annotations: &[(&str, &str)]) -> Value {
    with(pod, &json!({"metadata": {"annotations": annotations.iter().copied().collect::<Value>()}}))
}

pub fn send(request: RequestBuilder) -> Answer {
    let no_answer = |error| Refusal { code: 0, message: format!("{error:?}") };
    let response = request.send().map_err(no_answer)?;
    let (status, body) = (response.status(), response.text().map_err(no_answer)?);
    let value = serde_json::from_str(&body).unwrap_or_else(|_| Value::from(body.as_str()));
    if status.is_success() {
        return Ok(value);
    }
    Err(Refusal { code: status.as_u16(), message: value["message"].as_str().unwrap_or(&body).to_owned() })
}

#[track_caller]
pub fn assert_refused<T: Debug>(answer: Result<T, Refusal>, code: u16, reason: &[&str]) {
    let refusal = answer.unwrap_err();
    assert_eq!(refusal.code, code, "{}", refusal.message);
    assert_has(refusal.message, reason);
}

/// For a refusal that takes a moment to come into force. The attempt must be safe to repeat.
#[track_caller]
pub fn await_refusal(reason: &[&str], mut attempt: impl FnMut() -> Answer) {
    eventually("a refusal", || {
        attempt().map_or_else(|refusal| super::has(refusal.message, reason), |_| Err("allowed".into()))
    });
}

impl Kube {
    pub fn new(kubeconfig: &str) -> Self {
        let view = run(tool("kubectl").args([
            "--kubeconfig",
            kubeconfig,
            "config",
            "view",
            "--flatten",
            "--minify",
            "-ojson",
        ]));
        let config: Value = serde_json::from_str(&view.unwrap()).unwrap();
        let (cluster, user) = (&config["clusters"][0]["cluster"], &config["users"][0]["user"]);
        let roots = Certificate::from_pem_bundle(unbase64(&cluster["certificate-authority-data"]).as_bytes())
            .unwrap();
        let mut http = Client::builder().no_proxy().tls_certs_only(roots).timeout(Duration::from_mins(1));
        if user["client-key-data"].is_string() {
            let pem = unbase64(&user["client-key-data"]) + &unbase64(&user["client-certificate-data"]);
            http = http.identity(Identity::from_pem(pem.as_bytes()).unwrap());
        }
        let token = user["token"].as_str().map(String::from);
        Self {
            server: text(&cluster["server"]).into(),
            kubeconfig: kubeconfig.into(),
            token,
            user: None,
            http: http.build().unwrap(),
        }
    }

    pub fn impersonating(&self, user: &str) -> Self {
        Self { user: Some(user.into()), ..self.clone() }
    }

    pub fn request(&self, method: Method, path: &str) -> RequestBuilder {
        let mut request = self.http.request(method, format!("{}{path}", self.server));
        if let Some(token) = &self.token {
            request = request.bearer_auth(token);
        }
        self.user.iter().fold(request, |request, user| request.header("impersonate-user", user))
    }

    pub fn get(&self, path: &str) -> Answer {
        send(self.request(Method::GET, path))
    }

    pub fn create(&self, path: &str, object: &Value) -> Answer {
        send(self.request(Method::POST, path).json(object))
    }

    pub fn dry_run(&self, path: &str, object: &Value) -> Answer {
        self.create(&format!("{path}?dryRun=All"), object)
    }

    pub fn replace(&self, path: &str, object: &Value) -> Answer {
        send(self.request(Method::PUT, path).json(object))
    }

    /// A list is a JSON patch, and a map a merge patch.
    pub fn patch(&self, path: &str, change: &Value) -> Answer {
        let kind =
            if change.is_array() { "application/json-patch+json" } else { "application/merge-patch+json" };
        send(self.request(Method::PATCH, path).header("content-type", kind).body(change.to_string()))
    }

    pub fn delete(&self, path: &str) -> Answer {
        send(self.request(Method::DELETE, path))
    }

    pub fn dry_delete(&self, path: &str) -> Answer {
        self.delete(&format!("{path}?dryRun=All"))
    }

    #[track_caller]
    pub fn list(&self, path: &str) -> Vec<Value> {
        items(&self.get(path).unwrap()["items"]).to_vec()
    }

    #[track_caller]
    pub fn await_object(&self, path: &str) -> Value {
        eventually(path, || self.get(path))
    }

    #[track_caller]
    pub fn await_gone(&self, path: &str) {
        until(&format!("{path} to go"), || self.get(path).is_err_and(|refusal| refusal.code == 404));
    }

    #[track_caller]
    pub fn await_event(&self, namespace: &str, reason: &str, parts: &[&str]) {
        eventually("an Event", || {
            super::has(
                self.events(namespace, reason)
                    .iter()
                    .map(|event| text(&event["message"]))
                    .collect::<String>(),
                parts,
            )
        });
    }

    /// Returns once pods can be created in it.
    pub fn namespace(&self, name: &str, labels: &Value) {
        self.create(NAMESPACES, &json!({"metadata": {"name": name, "labels": labels}})).unwrap();
        self.await_object(&at(name, "serviceaccounts/default"));
    }

    pub fn enabled_namespace(&self, name: &str) {
        self.namespace(
            name,
            &json!({"autocert.step.sm": "enabled", "pod-security.kubernetes.io/enforce": "restricted"}),
        );
    }

    pub fn bundle(&self, namespace: &str) -> String {
        text(&self.await_object(&at(namespace, "configmaps/gatehouse-ca-bundle"))["data"]["ca.crt"])
            .to_owned()
    }

    /// Cuts short a wait in a change of root, once it has begun. `field` is `switch-at` or `retire-at`.
    #[track_caller]
    pub fn end_wait(&self, field: &str) {
        let change = json!([{"op": "replace", "path": format!("/data/{field}"), "value": super::base64("2020-01-01T00:00:00Z")}]);
        until(field, || self.get(WORKLOAD_CA).unwrap()["data"][field].is_string());
        self.patch(WORKLOAD_CA, &change).unwrap();
        until("the next stage", || self.get(WORKLOAD_CA).unwrap()["data"][field].is_null());
    }

    /// Lets such a wait end in `seconds`, and returns when that is. The operator itself waits at least two minutes.
    #[track_caller]
    pub fn shorten_wait(&self, field: &str, seconds: u64) -> jiff::Timestamp {
        until(field, || self.get(WORKLOAD_CA).unwrap()["data"][field].is_string());
        let end = jiff::Timestamp::now() + std::time::Duration::from_secs(seconds);
        self.patch(WORKLOAD_CA, &json!({"stringData": {field: end}})).unwrap();
        end
    }

    /// A ServiceAccount token, bound to `pod` if one is given.
    pub fn token(&self, namespace: &str, account: &str, audiences: &[&str], pod: Option<&str>) -> String {
        let bound = pod.map(|name| json!({"apiVersion": "v1", "kind": "Pod", "name": name}));
        let request = json!({"spec": {"audiences": audiences, "boundObjectRef": bound}});
        text(&self.create(&at(namespace, &format!("serviceaccounts/{account}/token")), &request).unwrap()["status"]["token"]).into()
    }

    pub fn kubectl(&self, args: &[&str]) -> Result<String, String> {
        run(self.aimed(tool("kubectl")).args(args))
    }

    /// Returns the warnings.
    pub fn apply(&self, manifest: &str, args: &[&str]) -> Result<String, String> {
        feed(self.aimed(tool("kubectl")).args(["apply", "-f", "-"]).args(args), manifest)
            .map(|(_, warnings)| warnings)
    }

    pub fn helm(&self, args: &[&str]) -> Result<String, String> {
        run(self.aimed(tool("helm")).args(["--namespace", "gatehouse"]).args(args))
    }

    pub fn gatehouse(&self, args: &[&str]) -> Result<String, String> {
        run(self.aimed(gatehouse()).args(args))
    }

    /// What `gatehouse status` prints, whether or not a check fails.
    pub fn status(&self) -> String {
        self.gatehouse(&["status"]).unwrap_or_else(|output| output)
    }

    #[track_caller]
    pub fn await_status(&self, parts: &[&str]) {
        eventually("the status", || super::has(self.status(), parts));
    }

    pub fn events(&self, namespace: &str, reason: &str) -> Vec<Value> {
        self.list(&at(namespace, &format!("events?fieldSelector=reason={reason}")))
    }

    pub fn aimed(&self, mut command: Command) -> Command {
        command.env("KUBECONFIG", &self.kubeconfig);
        command
    }

    /// Installs a namespaced kind that takes any fields, and returns once it is served.
    pub fn define(&self, group: &str, kind: &str, versions: &[(&str, bool)]) {
        let plural = format!("{}s", kind.to_lowercase());
        let spec = json!({"type": "object", "properties": {"seedName": {"type": "string"}}});
        let version = |(index, (name, served)): (usize, &(&str, bool))| {
            json!({
                "name": name, "served": served, "storage": index == 0, "selectableFields": [{"jsonPath": ".spec.seedName"}],
                "schema": {"openAPIV3Schema": {"type": "object", "properties": {"spec": spec}}},
            })
        };
        let definition = json!({
            "metadata": {"name": format!("{plural}.{group}")},
            "spec": {"group": group, "scope": "Namespaced", "names": {"kind": kind, "plural": plural}, "versions": versions.iter().enumerate().map(version).collect::<Value>()},
        });
        self.create("/apis/apiextensions.k8s.io/v1/customresourcedefinitions", &definition).unwrap();
        let served = versions.iter().find(|(_, served)| *served).unwrap().0;
        self.await_object(&format!("/apis/{group}"));
        self.await_object(&format!("/apis/{group}/{served}/{plural}"));
    }

    /// How many requests the API server has answered whose labels have all of `parts`, watches aside.
    pub fn requests(&self, parts: &[&str]) -> u64 {
        self.counter("apiserver_request_total", |line| {
            !line.contains("WATCH") && parts.iter().all(|part| line.contains(part))
        })
    }

    /// The sum of the chosen series of one of the API server's counters.
    pub fn counter(&self, name: &str, is_chosen: impl Fn(&str) -> bool) -> u64 {
        let metrics = self.get("/metrics").unwrap();
        let series = text(&metrics).lines().filter(|line| line.starts_with(name) && is_chosen(line));
        series.map(|line| line.rsplit(' ').next().unwrap().parse::<u64>().unwrap()).sum()
    }

    /// Returns once the rights of the ClusterRole `admin` are in force for the user in that namespace.
    pub fn make_admin(&self, namespace: &str, user: &str) {
        self.kubectl(&[
            "-n",
            namespace,
            "create",
            "rolebinding",
            user,
            "--clusterrole=admin",
            "--user",
            user,
        ])
        .unwrap();
        for right in [["list", "pods"], ["create", "secrets"]] {
            eventually("the rights", || {
                self.kubectl(&[&["auth", "can-i", "-n", namespace, "--as", user], &right[..]].concat())
            });
        }
    }

    /// Runs the `gatehouse` command with only that user's rights. Returns standard output and standard error.
    pub fn gatehouse_as(&self, user: &str, args: &[&str]) -> Result<(String, String), String> {
        let mut config: Value =
            serde_json::from_str(&self.kubectl(&["config", "view", "--flatten", "--minify", "-ojson"])?)
                .unwrap();
        config["users"][0]["user"]["as"] = user.into();
        let dir = super::Scratch::new();
        feed(gatehouse().env("KUBECONFIG", dir.write("kubeconfig", config.to_string())).args(args), "")
    }
}
