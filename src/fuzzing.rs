//! What the targets in `fuzz/` run. Each function takes any bytes, and panics if a property does not hold.

#![allow(clippy::missing_panics_doc, reason = "a panic is how a target reports a finding")]

use std::{collections::BTreeMap, sync::LazyLock};

use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD};
use jiff::Timestamp;
use serde_json::{Value, json};

use crate::{
    ca::{
        Ca,
        rotation::{RotationProgress, RotationStep, Schedule},
    },
    config::Config,
    inject::{AgentImage, AuthorityUrls, BootstrapInputs, Injector},
    pki::{Csr, Name},
    policy::{Rules, names::NameContext},
    token::ProvisionerKey,
    webhook,
    workload::{
        self,
        pod::{Pod, Workload},
    },
};

static STRICT: LazyLock<(Injector, Rules)> = LazyLock::new(|| {
    let config = Config::parse(b"namePolicy: strict").unwrap();
    (Injector::new(&config, &image()).unwrap(), Rules::new(&config, Vec::new()))
});

fn image() -> AgentImage {
    AgentImage { name: "gatehouse".into(), pull_policy: None }
}

/// The patch of a pod that is admitted.
fn admit(pod: &Pod) -> Option<json_patch::Patch> {
    let (injector, rules) = &*STRICT;
    let decision = workload::pod::decide(pod, "shop", rules, &[], &injector.profile(Ok(()), false));
    let decision = decision.inspect_err(|denial| assert!(denial.message.len() < 64 << 10)).ok()??;
    assert!(decision.warnings().iter().all(|warning| warning.len() < 4 << 10));
    let authority = &AuthorityUrls { by_name: "https://ca".parse().unwrap(), by_address: None };
    let patch = injector
        .patch(&decision, &BootstrapInputs { authority, step_ca: None, fingerprint: "ab", token: None })
        .inspect_err(|denial| assert_eq!(denial.code, 422))
        .ok()??;
    Some(serde_json::from_slice(&patch).unwrap())
}

pub fn review(data: &[u8]) {
    let Ok(request) = webhook::review::parse(data) else { return };
    if let Ok(old) = request.old_metadata(&["a"]) {
        assert!(old.labels.iter().flatten().all(|(key, _)| key == "a"));
    }
    let template = request.object::<Workload>().ok().and_then(Workload::into_template);
    for pod in request.object().into_iter().chain(template.map(|template| template.pod)) {
        admit(&pod);
    }
}

/// Each line is the value of one annotation. A patch applies, and leaves nothing for a second pass.
pub fn annotations(data: &[u8]) {
    let text = String::from_utf8_lossy(data);
    let annotations: Value = workload::annotations::ALL.into_iter().zip(text.lines()).collect();
    let spec = json!({"shareProcessNamespace": true, "containers": [{"name": "app"}]});
    let mut pod = json!({"metadata": {"name": "web", "annotations": annotations}, "spec": spec});
    let read = |pod: &Value| serde_json::from_value::<Pod>(pod.clone()).unwrap();
    if let Some(patch) = admit(&read(&pod)) {
        json_patch::patch(&mut pod, &patch).unwrap();
        assert_eq!(admit(&read(&pod)), None);
    }
}

/// A name has one spelling, and under `strict` a DNS name is the namespace's own.
pub fn name(data: &[u8]) {
    let Ok(name) = String::from_utf8_lossy(data).trim_end().parse::<Name>() else { return };
    assert_eq!(name.to_string().parse(), Ok(name.clone()));
    if let Ok(Name::Dns(dns)) =
        STRICT.1.names.check(name, &NameContext { namespace: "shop", ..NameContext::default() })
    {
        let dns = format!(".{}", dns.strip_suffix(".cluster.local").unwrap_or(&dns));
        assert!(
            [".shop.svc", ".shop.pod"].iter().any(|own| dns.ends_with(own)) || dns == ".localhost",
            "{dns}"
        );
    }
}

pub fn csr(data: &[u8]) {
    if let Ok(csr) = Csr::from_pem(pem::encode(&pem::Pem::new("CERTIFICATE REQUEST", data)).as_bytes()) {
        assert_eq!(Csr::from_pem(csr.to_pem().as_bytes()).unwrap().to_pem(), csr.to_pem());
        csr.requested().ok();
    }
    Csr::from_pem(data).ok();
}

/// The first line is the header before its encoding. Nothing opens without the password.
pub fn jwe(data: &[u8]) {
    let text = String::from_utf8_lossy(data);
    let (header, rest) = text.split_once('\n').unwrap_or_default();
    // Many iterations are slow on purpose.
    if serde_json::from_str::<Value>(header).is_ok_and(|header| header["p2c"].as_u64() > Some(1000)) {
        return;
    }
    let jwe = format!("{}.{rest}", BASE64_URL_SAFE_NO_PAD.encode(header));
    assert!(ProvisionerKey::decrypt("kid", &jwe, b"password").is_err());
}

/// Each four bytes are an edit to a valid Secret. What still opens is stored and opened again unchanged.
pub fn stored_ca(data: &[u8]) {
    static VALID: LazyLock<BTreeMap<String, String>> = LazyLock::new(|| {
        let (schedule, now) = (Schedule::workload(&Config::default()), Timestamp::constant(1_800_000_000, 0));
        let steady = schedule.create(now).unwrap();
        let take = |step, ca: &Ca| schedule.take(step, ca, now).unwrap().unwrap();
        take(RotationStep::Switch, &take(RotationStep::Begin, &steady)).encode()
    });
    let mut secret: Vec<_> =
        VALID.iter().map(|(key, text)| (key.as_str(), text.clone().into_bytes())).collect();
    for &[entry, high, low, byte] in data.as_chunks().0 {
        let (_, bytes) = &mut secret[usize::from(entry) % VALID.len()];
        let at = usize::from(u16::from_be_bytes([high, low])) % (bytes.len() + 1);
        match bytes.get_mut(at) {
            Some(_) if entry > 240 => bytes.truncate(at),
            Some(old) => *old = byte,
            None => bytes.push(byte),
        }
    }
    if let Ok(ca) =
        Ca::decode(|key| secret.iter().find(|(name, _)| *name == key).map(|(_, bytes)| &bytes[..]))
    {
        let stored = ca.encode();
        assert_eq!(Ca::decode(|key| stored.get(key).map(String::as_bytes)).as_ref(), Ok(&ca));
        let progress = RotationProgress { is_published: true, ..RotationProgress::default() };
        Schedule::workload(&Config::default()).due(&ca, progress, Timestamp::constant(1_900_000_000, 0));
    }
}

pub fn config(data: &[u8]) {
    if let Ok(config) = Config::parse(data) {
        let lifetimes = config.lifetimes();
        assert!(lifetimes.min <= lifetimes.default && lifetimes.default <= lifetimes.max);
        Injector::new(&config, &image()).ok();
        Schedule::workload(&config);
    }
}
