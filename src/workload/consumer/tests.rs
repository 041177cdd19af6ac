use serde_json::{Value, json};

use super::{
    Standing::{Behind, Followed, Unconcerned},
    eviction::Evictions,
    *,
};
use crate::workload::annotations::{CERTIFICATE, CONFIRMED, LAST_FAILURE, STATUS, TRUST_ONLY};

const SINCE: Timestamp = Timestamp::constant(1_800_000_000, 0);
const MINUTE: Duration = Duration::from_mins(1);

fn record(root: &str) -> String {
    let (start, end) = (SINCE - BACKDATE, SINCE + 60 * MINUTE);
    let issued = json!({"podUid": "uid", "serial": "1", "names": "", "root": root, "issuer": root, "bundle": root,
        "notBefore": start, "notAfter": end, "overdueAt": end, "writtenAt": SINCE});
    issued.to_string()
}

/// A pod of that kind, which started before the stage and has a certificate from the old root.
fn pod(kind: &str, change: &Value) -> Value {
    let agent = |policy| json!([{"restartPolicy": policy, "volumeMounts": [{"mountPath": "/var/run/gatehouse.dev"}]}]);
    let agents = match kind {
        "renewer" | "first release" => agent("Always"),
        "bootstrapper" => agent(""),
        _ => json!([{"restartPolicy": "Always"}]),
    };
    let annotations = json!({"downwardAPI": {"items": [{"path": "annotations"}]}});
    let bundle = json!({"configMap": {"name": "gatehouse-ca-bundle"}});
    let sources = match kind {
        "renewer" | "bootstrapper" => json!([annotations, bundle]),
        "kubelet" => json!([{"podCertificate": {"signerName": "gatehouse.dev/workload"}}, bundle]),
        "trust-only" | "first release" | "autocert" => json!([bundle]),
        "secret" => json!([{"secret": {"name": "other"}}, {"secret": {"name": "ours"}}]),
        _ => json!([]),
    };
    let annotations = match kind {
        "secret" | "plain" => json!({}),
        "trust-only" => json!({STATUS: "injected", TRUST_ONLY: "true"}),
        _ => {
            json!({STATUS: "injected", CERTIFICATE: record("old"), CONFIRMED: "{}"})
        }
    };
    let mut pod = json!({
        "metadata": {"namespace": "shop", "name": kind, "uid": "uid", "creationTimestamp": SINCE - MINUTE, "annotations": annotations},
        "spec": {"initContainers": agents, "volumes": [{"projected": {"sources": sources}}]},
        "status": {"startTime": SINCE - MINUTE},
    });
    json_patch::merge(&mut pod, change);
    pod
}

/// `secret` is the root that our Secret is under.
fn consumer(pod: Value, secret: &str) -> Option<PodConsumer> {
    let ours = ObjectMeta {
        annotations: Some([(CERTIFICATE.into(), record(secret))].into()),
        ..ObjectMeta::default()
    };
    PodConsumer::new(&serde_json::from_value(pod).unwrap(), |name| {
        SecretConsumer::new(&ours).filter(|_| name == "ours").map(Rc::new)
    })
}

fn annotated(key: &str, value: impl Into<Value>) -> Value {
    json!({"metadata": {"annotations": {key: value.into()}}})
}

fn standing(aim: &Aim, kind: &str, change: &Value, secret: &str, after: Duration) -> Standing {
    consumer(pod(kind, change), secret).unwrap().standing(
        &Goal { aim: aim.clone(), since: SINCE },
        "new",
        SINCE + after,
    )
}

fn restarted() -> Value {
    json!({"status": {"startTime": SINCE + SETTLE}})
}

#[test]
fn each_kind_of_pod_has_its_own_evidence_for_a_new_root() {
    let confirmed = |uid, bundle| annotated(CONFIRMED, json!({"podUid": uid, "bundle": bundle}).to_string());
    for (kind, change, secret, minutes, expected) in [
        ("renewer", json!({}), "", 60, Behind(Lag::Unconfirmed)),
        ("renewer", confirmed("uid", "new"), "", 0, Followed),
        ("renewer", confirmed("uid", "old"), "", 0, Behind(Lag::Unconfirmed)),
        ("renewer", confirmed("a copy", "new"), "", 0, Behind(Lag::Unconfirmed)),
        ("renewer", restarted(), "", 1, Followed),
        ("renewer", annotated(CONFIRMED, ()), "", 1, Behind(Lag::Syncing)),
        ("renewer", annotated(CONFIRMED, ()), "", 2, Followed),
        ("kubelet", json!({}), "", 1, Behind(Lag::Syncing)),
        ("kubelet", json!({}), "", 2, Followed),
        ("trust-only", json!({}), "", 1, Behind(Lag::Syncing)),
        ("first release", json!({}), "", 2, Followed),
        ("bootstrapper", json!({}), "", 60, Behind(Lag::NoRenewer)),
        ("bootstrapper", restarted(), "", 1, Followed),
        ("autocert", json!({}), "", 0, Unconcerned),
        ("secret", restarted(), "old", 1, Behind(Lag::AwaitsSecret)),
        ("secret", json!({}), "new", 60, Behind(Lag::MountsSecret)),
        ("secret", restarted(), "new", 1, Followed),
        ("secret", json!({"status": {"startTime": null}}), "old", 1, Unconcerned),
    ] {
        assert_eq!(
            standing(&Aim::TrustNewRoot, kind, &change, secret, minutes * MINUTE),
            expected,
            "{kind} {change}"
        );
    }
    assert!(consumer(pod("plain", &json!({})), "old").is_none());
}

#[test]
fn each_kind_of_pod_has_its_own_evidence_for_a_new_certificate() {
    let renewed = annotated(CERTIFICATE, record("new"));
    let and = |more: Value| {
        let mut both = renewed.clone();
        json_patch::merge(&mut both, &more);
        both
    };
    let failure =
        json!({"podUid": "uid", "time": SINCE, "reason": "ReloadFailed", "message": "", "serial": "1"});
    let serving = |serial| {
        let confirmed = json!({"podUid": "uid", "served": serial}).to_string();
        and(json!({"metadata": {"annotations": {VERIFY_PORT: "443", CONFIRMED: confirmed}}}))
    };
    for aim in [Aim::LeaveRoots(vec!["old".into()]), Aim::UseIntermediate("new".into())] {
        for (kind, change, secret, minutes, expected) in [
            ("renewer", json!({}), "", 1, Behind(Lag::NotRenewed)),
            ("renewer", json!({}), "", 60, Unconcerned),
            ("renewer", renewed.clone(), "", 0, Behind(Lag::Settling)),
            ("renewer", renewed.clone(), "", 1, Followed),
            ("renewer", and(annotated(LAST_FAILURE, failure.to_string())), "", 1, Behind(Lag::Failing)),
            ("renewer", and(annotated(RELOAD_URL, "http://localhost")), "", 1, Behind(Lag::Settling)),
            ("renewer", serving("0"), "", 1, Behind(Lag::NotServed)),
            ("renewer", serving("1"), "", 0, Followed),
            ("first release", json!({}), "", 1, Behind(Lag::OldAgent)),
            ("kubelet", restarted(), "", 1, Behind(Lag::KubeletKey)),
            ("kubelet", renewed.clone(), "", 1, Followed),
            ("bootstrapper", json!({}), "", 1, Behind(Lag::NoRenewer)),
            ("autocert", json!({}), "", 1, Behind(Lag::Autocert)),
            ("trust-only", json!({}), "", 1, Unconcerned),
            ("secret", json!({}), "old", 1, Behind(Lag::AwaitsSecret)),
            ("secret", json!({}), "new", 1, Behind(Lag::MountsSecret)),
            ("secret", restarted(), "new", 1, Followed),
        ] {
            assert_eq!(
                standing(&aim, kind, &change, secret, minutes * MINUTE),
                expected,
                "{aim:?} {kind} {change}"
            );
        }
    }
    // A renewal does not give autocert's images the new root.
    let leave = Aim::LeaveRoots(vec!["old".into()]);
    assert_eq!(standing(&leave, "autocert", &renewed, "", MINUTE), Behind(Lag::Autocert));
    // Nor does a late start, since its root is chosen at admission.
    assert_eq!(standing(&leave, "autocert", &restarted(), "", MINUTE), Behind(Lag::Autocert));
    let recreated = json!({"metadata": {"creationTimestamp": SINCE + SETTLE}});
    assert_eq!(standing(&leave, "autocert", &recreated, "", MINUTE), Followed);
}

/// In `states`, `o` is an old pod, `n` a new one, `t` one that terminates and `-` none. Capitals are ready.
fn evict(evictions: &mut Evictions, owner: &str, states: &str) -> String {
    let sibling = |(index, state): (usize, char)| {
        let owner = json!({"kind": owner, "uid": "owner", "controller": owner != "none"});
        let change = json!({"metadata": {"name": index.to_string(), "uid": index.to_string(), "ownerReferences": [owner]}});
        let (is_ready, state) = (state.is_uppercase(), state.to_ascii_lowercase());
        let pod = PodConsumer {
            is_ready,
            is_terminating: state == 't',
            ..consumer(pod("kubelet", &change), "").unwrap()
        };
        (pod, state != 'n')
    };
    let pods: Vec<_> = states.chars().enumerate().filter(|(_, state)| *state != '-').map(sibling).collect();
    let chosen = evictions.next(&pods).evict;
    chosen.iter().inspect(|pod| evictions.note_evicted(pod)).map(|pod| pod.name.as_str()).collect()
}

#[test]
fn evicts_a_quarter_at_a_time_and_only_what_would_come_back() {
    for owner in ["none", "Job"] {
        assert_eq!(evict(&mut Evictions::default(), owner, "OO"), "");
    }
    for (states, expected) in
        [("O", "0"), ("Oo", "1"), ("OT", ""), ("On", ""), ("ON", "0"), ("OOOOOOOO", "01"), ("TnOOOOOOO", "2")]
    {
        assert_eq!(evict(&mut Evictions::default(), "ReplicaSet", states), expected, "{states}");
    }
}

#[test]
fn evicts_no_more_until_the_replacement_is_there_and_ready() {
    let mut evictions = Evictions::default();
    let rounds =
        ["OOO", "-OO", "-OO", "-OOn", "-OON"].map(|states| evict(&mut evictions, "ReplicaSet", states));
    assert_eq!(rounds, ["0", "", "", "", "1"]);
}
