//! A real Vault, with a private server CA, a PKI engine and Kubernetes auth.

use reqwest::{
    Method,
    blocking::{Client, RequestBuilder},
};
use serde_json::{Value, json};

use super::{
    Scratch,
    authority::client,
    eventually, items,
    kube::{Answer, send},
    openssl::{self, CA, P256, Pair},
    plane::Plane,
    process::{Daemon, tool},
    text,
};

pub struct Vault {
    pub url: String,
    /// What signed the listener's certificate, and the clients' too.
    pub server_ca: Pair,
    http: Client,
    /// Its root token and its unseal key.
    secrets: Value,
    _process: Daemon,
    dir: Scratch,
}

impl Vault {
    /// A new Vault with nothing mounted. `is_strict` gives it a self-signed certificate, and has it ask for the client's.
    pub fn empty(host: &str, is_strict: bool) -> Self {
        let dir = Scratch::new();
        let name = ["-addext", &format!("subjectAltName=IP:{host}")];
        let ca = openssl::certificate("/CN=Vault server CA", None, &[P256, CA, &name]);
        let leaf = openssl::certificate("/CN=vault", Some(&ca), &[P256, &name]);
        let server = if is_strict { &ca } else { &leaf };
        let listener = |port: u16, server: &Pair, asks: bool| {
            let [cert, key] = [("crt", &server.pem), ("key", &server.key)]
                .map(|(kind, pem)| dir.write(&format!("{port}.{kind}"), pem));
            json!({"tcp": {"address": format!("{host}:{port}"), "tls_cert_file": cert, "tls_key_file": key,
                "tls_client_ca_file": dir.write("ca.crt", &ca.pem), "tls_require_and_verify_client_cert": asks}})
        };
        // The second is the test's own way in.
        let listeners = [listener(8200, server, is_strict), listener(8202, &leaf, false)];
        let config = json!({"storage": {"inmem": {}}, "listener": listeners, "disable_mlock": true, "disable_clustering": true});
        let process = Daemon::start(
            tool("vault")
                .args(["server", "-config", &dir.write("config.json", config.to_string())])
                .env("NO_PROXY", "*"),
        );
        let mut vault = Self {
            url: format!("https://{host}:8200"),
            http: client(&ca.pem, None),
            server_ca: ca,
            secrets: json!({"root_token": ""}),
            _process: process,
            dir,
        };
        vault.secrets = eventually("Vault", || {
            vault.try_write("sys/init", &json!({"secret_shares": 1, "secret_threshold": 1}))
        });
        vault.unseal();
        vault
    }

    pub fn start(plane: &Plane) -> Self {
        Self::empty(&plane.address, false).set_up(plane)
    }

    pub fn set_up(self, plane: &Plane) -> Self {
        self.write("sys/mounts/pki", &json!({"type": "pki", "config": {"max_lease_ttl": "87600h"}}));
        self.new_root();
        self.allow("pki/root/sign-intermediate");
        self.write("sys/auth/kubernetes", &json!({"type": "kubernetes"}));
        let kube = &plane.kube;
        kube.kubectl(&[
            "create",
            "clusterrolebinding",
            "vault",
            "--clusterrole=system:auth-delegator",
            "--serviceaccount=default:default",
        ])
        .unwrap();
        self.review_with(plane, &kube.token("default", "default", &[], None));
        self.bind("gatehouse");
        self
    }

    pub fn review_with(&self, plane: &Plane, token: &str) {
        let cluster = json!({"kubernetes_host": plane.kube.server, "kubernetes_ca_cert": plane.dir.read("ca.crt"), "token_reviewer_jwt": token, "disable_local_ca_jwt": true});
        self.write("auth/kubernetes/config", &cluster);
    }

    /// For Vault's own client.
    pub fn environment(&self) -> [(&str, String); 3] {
        let token = text(&self.secrets["root_token"]).into();
        [("VAULT_ADDR", self.url.clone()), ("VAULT_CACERT", self.dir.path("ca.crt")), ("VAULT_TOKEN", token)]
    }

    /// How many certificates the engine at `path` holds.
    pub fn count(&self, path: &str) -> usize {
        let list = self.request(Method::GET, &format!("{path}/certs?list=true"));
        send(list).map_or(0, |answer| items(&answer["data"]["keys"]).len())
    }

    /// For `config.ca`.
    pub fn config(&self) -> Value {
        json!({"vault": {"address": self.url, "role": "gatehouse", "caBundle": self.server_ca.pem, "tokenPath": "/var/run/gatehouse/vault/token"}})
    }

    pub fn unseal(&self) {
        self.write("sys/unseal", &json!({"key": self.secrets["keys"][0]}));
    }

    /// Makes it the default issuer, and returns it.
    pub fn new_root(&self) -> String {
        let request = json!({"common_name": format!("Vault Root {}", fastrand::u32(..)), "key_type": "ec", "ttl": "8760h"});
        let root = self.write("pki/root/rotate/internal", &request)["data"].take();
        self.write("pki/config/issuers", &json!({"default": root["issuer_id"]}));
        format!("{}\n", text(&root["certificate"]))
    }

    /// Lets the role write to that path alone.
    pub fn allow(&self, path: &str) {
        self.write(
            "sys/policies/acl/gatehouse",
            &json!({"policy": json!({"path": {path: {"capabilities": ["update"]}}}).to_string()}),
        );
    }

    /// Lets that ServiceAccount alone log in as the role.
    pub fn bind(&self, account: &str) {
        let role = json!({"bound_service_account_names": account, "bound_service_account_namespaces": "gatehouse", "audience": "vault", "token_policies": "gatehouse"});
        self.write("auth/kubernetes/role/gatehouse", &role);
    }

    #[track_caller]
    pub fn write(&self, path: &str, body: &Value) -> Value {
        self.try_write(path, body).unwrap()
    }

    fn try_write(&self, path: &str, body: &Value) -> Answer {
        send(self.request(Method::PUT, path).json(body))
    }

    fn request(&self, method: Method, path: &str) -> RequestBuilder {
        let url = format!("{}/v1/{path}", self.url.replace(":8200", ":8202"));
        self.http.request(method, url).header("x-vault-token", text(&self.secrets["root_token"]))
    }
}
