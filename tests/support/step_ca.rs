//! A real step-ca.

use std::process::Command;

use super::{
    Scratch,
    authority::Authority,
    eventually,
    process::{Daemon, run, tool},
    project,
};

pub struct StepCa {
    pub api: Authority,
    pub dir: Scratch,
}

impl StepCa {
    pub fn init(host: &str, port: u16) -> Self {
        let dir = Scratch::new();
        run(Command::new(project("hack/step-ca-init")).args([&dir.path(""), host, &port.to_string()]))
            .unwrap();
        Self { api: Authority { url: format!("https://{host}:{port}"), roots: dir.read("root.crt") }, dir }
    }

    pub fn start(&self) -> Daemon {
        let process = Daemon::start(tool("step-ca").arg(self.dir.path("ca.json")));
        // step-ca refuses a token whose time, in whole seconds, is before its own start.
        eventually("step-ca", || self.api.get("/health"));
        let started = jiff::Timestamp::now().as_second();
        super::until("the next second", || jiff::Timestamp::now().as_second() > started);
        process
    }

    /// The chart's values for it. The password goes in the Secret `step-ca-password`.
    pub fn values(&self, mut config: serde_json::Value) -> String {
        config["caUrl"] = self.api.url.as_str().into();
        let step_ca = serde_json::json!({"root": self.api.roots, "passwordSecret": {"name": "step-ca-password"}, "provisioner": {"name": "autocert"}});
        serde_json::json!({"config": config, "stepCA": step_ca}).to_string()
    }

    pub fn store_password(&self, kube: &super::kube::Kube) {
        let secret = serde_json::json!({"metadata": {"name": "step-ca-password"}, "stringData": {"password": self.dir.read("password")}});
        kube.create(&super::kube::at("gatehouse", "secrets"), &secret).unwrap();
    }
}
