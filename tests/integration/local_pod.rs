//! The kubelet's part for an admitted pod in `shop`: it runs the injected containers as processes.

use std::process::Command;

use serde_json::Value;

use crate::support::{
    Scratch,
    authority::AUDIENCE,
    eventually, items,
    kube::at,
    openssl::Pair,
    process::{Daemon, gatehouse, run},
    site::{Site, token_secret},
    text, unbase64,
};

pub struct LocalPod<'a> {
    site: &'a Site,
    pub object: Value,
    pub certs: Scratch,
    pub enrollment: Scratch,
}

impl<'a> LocalPod<'a> {
    #[track_caller]
    pub fn create(site: &'a Site, pod: &Value) -> Self {
        let object = site.create(&at("shop", "pods"), pod).unwrap();
        let enrollment = Scratch::new();
        enrollment.write(
            "token",
            site.token("shop", "default", &[AUDIENCE], Some(text(&object["metadata"]["name"]))),
        );
        Self { site, object, certs: Scratch::new(), enrollment }
    }

    /// Brings the trust bundle and the pod's annotations up to date in the agent's volume.
    pub fn sync_volume(&self) {
        let bundle = self.site.await_object(&at("shop", "configmaps/gatehouse-ca-bundle"));
        let pod = self.live();
        let annotations = pod["metadata"]["annotations"].as_object().unwrap().iter();
        let annotations: Vec<_> = annotations.map(|(key, value)| format!("{key}={value}")).collect();
        let files = bundle["data"]
            .as_object()
            .unwrap()
            .iter()
            .map(|(name, value)| (name.as_str(), text(value).to_owned()));
        for (name, contents) in files.chain([("annotations", annotations.join("\n"))]) {
            std::fs::rename(self.enrollment.write("incoming", contents), self.enrollment.path(name)).unwrap();
        }
    }

    /// What a thief would copy.
    pub fn credentials(&self) -> Pair {
        Pair { key: self.certs.read("site.key"), pem: self.certs.read("site.crt") }
    }

    pub fn live(&self) -> Value {
        self.site.get(&self.path()).unwrap()
    }

    pub fn annotate(&self, key: &str, value: &str) {
        self.site
            .patch(&self.path(), &serde_json::json!({"metadata": {"annotations": {key: value}}}))
            .unwrap();
    }

    pub fn path(&self) -> String {
        at("shop", &format!("pods/{}", text(&self.object["metadata"]["name"])))
    }

    pub fn bootstrap(&self) -> Result<String, String> {
        run(&mut self.command("bootstrap"))
    }

    pub fn renewer(&self) -> Daemon {
        Daemon::start(&mut self.command("renew"))
    }

    /// Waits for a certificate other than `old`, and returns it.
    #[track_caller]
    pub fn await_certificate(&self, old: &str) -> String {
        eventually("a new certificate", || {
            std::fs::read_to_string(self.certs.path("site.crt"))
                .ok()
                .filter(|chain| chain != old)
                .ok_or("none")
        })
    }

    pub fn command(&self, action: &str) -> Command {
        let container = items(&self.object["spec"]["initContainers"])
            .iter()
            .find(|container| container["args"][1] == action)
            .unwrap();
        let mut command = gatehouse();
        command
            .args(["agent", action])
            .env("GATEHOUSE_DIR", self.certs.path(""))
            .env("GATEHOUSE_ENROLMENT_DIR", self.enrollment.path(""));
        for variable in items(&container["env"]) {
            let value = match text(&variable["name"]) {
                "STEP_TOKEN" => self
                    .site
                    .get(&token_secret(&self.object))
                    .ok()
                    .map(|secret| unbase64(&secret["data"]["token"])),
                "POD_NAME" => Some(text(&self.object["metadata"]["name"]).to_owned()),
                "GATEHOUSE_POD_IPS" => self.live()["status"]["podIP"].as_str().map(String::from),
                _ => Some(variable["value"].as_str().unwrap_or_default().replace("$$", "$")),
            };
            command.envs(value.map(|value| (text(&variable["name"]), value)));
        }
        command
    }
}
