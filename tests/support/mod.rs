//! What the integration tests, the end-to-end tests and the benchmark share. All of it treats
//! Gatehouse as a user does: through the binary, the chart and the API server.

#![allow(dead_code, reason = "each of the three programs uses a part")]

pub mod authority;
pub mod cluster;
pub mod etcd;
pub mod flood;
pub mod https;
pub mod judges;
pub mod kube;
pub mod kubelet;
pub mod manual;
pub mod mtls;
pub mod node;
pub mod openssl;
pub mod operator;
pub mod plane;
pub mod process;
pub mod proxy;
pub mod site;
pub mod space;
pub mod standby;
pub mod step_ca;
pub mod traffic;
pub mod vault;

use std::{
    fmt::{Debug, Display},
    time::{Duration, Instant},
};

use base64::{Engine, prelude::BASE64_STANDARD};
use serde_json::Value;

/// Long enough for a loaded machine. Only a failing test waits it out.
const PATIENCE: Duration = Duration::from_mins(2);

/// Polls until `attempt` succeeds, and fails with its last error.
#[track_caller]
pub fn eventually<T, E: Debug>(what: &str, attempt: impl FnMut() -> Result<T, E>) -> T {
    eventually_within(PATIENCE, what, attempt)
}

#[track_caller]
pub fn eventually_within<T, E: Debug>(
    patience: Duration,
    what: &str,
    mut attempt: impl FnMut() -> Result<T, E>,
) -> T {
    let started = Instant::now();
    loop {
        match attempt() {
            Ok(done) => return done,
            Err(error) => assert!(started.elapsed() < patience, "gave up waiting for {what}: {error:?}"),
        }
        std::thread::sleep((started.elapsed() / 10).clamp(Duration::from_millis(20), patience / 400));
    }
}

#[track_caller]
pub fn until(what: &str, mut condition: impl FnMut() -> bool) {
    eventually(what, || condition().then_some(()).ok_or("not yet"));
}

pub fn has(text: impl Display, parts: &[&str]) -> Result<(), String> {
    let text = text.to_string();
    parts
        .iter()
        .find(|part| !text.contains(*part))
        .map_or(Ok(()), |part| Err(format!("`{part}` is not in: {text}")))
}

#[track_caller]
pub fn assert_has(text: impl Display, parts: &[&str]) {
    if let Err(why) = has(text, parts) {
        panic!("{why}");
    }
}

#[track_caller]
pub fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_else(|| panic!("{value} is not a string"))
}

pub fn items(list: &Value) -> &[Value] {
    list.as_array().map_or(&[], Vec::as_slice)
}

pub fn base64(text: &str) -> String {
    BASE64_STANDARD.encode(text)
}

#[track_caller]
pub fn unbase64(value: &Value) -> String {
    String::from_utf8(BASE64_STANDARD.decode(text(value)).unwrap()).unwrap()
}

/// The version of the test clusters, such as `1.34.3`.
pub fn kubernetes() -> String {
    std::env::var("KUBERNETES_VERSION").unwrap_or("1.34.3".into())
}

pub fn is_at_least(version: &str) -> bool {
    *kubernetes() >= *version
}

/// A file of the project.
pub fn project(path: &str) -> String {
    format!("{}/{path}", env!("CARGO_MANIFEST_DIR"))
}

/// The releases that `hack/released` builds.
pub const FIRST_RELEASE: &str = "6d79b97";
pub const LAST_RELEASE: &str = "d3d75ce";
pub const RELEASES: [&str; 2] = [FIRST_RELEASE, LAST_RELEASE];

/// A file of a release.
#[track_caller]
pub fn released(release: &str, path: &str) -> String {
    let path = project(&format!("target/released/{release}/{path}"));
    assert!(std::fs::exists(&path).unwrap(), "{path} is missing; run `make test TIERS=upgrade`");
    path
}

/// A temporary folder.
pub struct Scratch(tempfile::TempDir);

impl Scratch {
    pub fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    /// The Secret's entries, as files.
    pub fn of_secret(secret: &Value) -> Self {
        let files = Self::new();
        for (name, contents) in secret["data"].as_object().unwrap() {
            files.write(name, BASE64_STANDARD.decode(text(contents)).unwrap());
        }
        files
    }

    pub fn path(&self, name: &str) -> String {
        self.0.path().join(name).to_str().unwrap().to_owned()
    }

    /// Returns the path.
    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) -> String {
        std::fs::write(self.path(name), contents).unwrap();
        self.path(name)
    }

    #[track_caller]
    pub fn read(&self, name: &str) -> String {
        std::fs::read_to_string(self.path(name)).unwrap()
    }
}
