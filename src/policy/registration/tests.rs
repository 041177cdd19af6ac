use super::*;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use serde_json::json;

const PAUSED: (&str, &str) = (PAUSE_ANNOTATION, "True");
const OLD: (&str, &str) = (ROLLOUT_ANNOTATION, "old");
const NEW: (&str, &str) = (ROLLOUT_ANNOTATION, "new");

/// A configuration with one hook, which has a selector expression on each of `keys`.
fn configuration(keys: &[&str], annotations: &[(&str, &str)]) -> Configuration {
    let expressions: Vec<_> = keys.iter().map(|key| json!({"key": key, "operator": "Exists"})).collect();
    let annotations: std::collections::BTreeMap<_, _> = annotations.iter().copied().collect();
    serde_json::from_value(json!({
        "apiVersion": "admissionregistration.k8s.io/v1",
        "kind": "ValidatingWebhookConfiguration",
        "metadata": {"labels": {"app": "gatehouse"}, "annotations": annotations},
        "webhooks": [{
            "name": "hook",
            "admissionReviewVersions": ["v1"],
            "clientConfig": {},
            "sideEffects": "None",
            "namespaceSelector": {"matchExpressions": expressions},
        }],
    }))
    .unwrap()
}

fn repair(desired: Configuration, live: &Configuration) -> Option<RegistrationAction> {
    decide(ConfigurationId::Validating, Some(desired), Some(live), true, &["kept".to_owned()])
}

#[test]
fn an_outdated_replica_is_in_charge_until_another_registers() {
    let (old, new) = (configuration(&[], &[OLD]), configuration(&[], &[NEW]));
    for (is_current, live, expected) in [
        (None, Some(&new), true),
        (Some(true), Some(&new), true),
        (Some(true), None, true),
        (Some(false), Some(&old), true),
        (Some(false), Some(&new), false),
        (Some(false), None, false),
    ] {
        let rollout = is_current.map(|is_current| Rollout { replica_set: "old".into(), is_current });
        assert_eq!(is_in_charge(rollout.as_ref(), live), expected, "{rollout:?}: {live:?}");
    }
}

#[test]
fn only_the_replica_in_charge_changes_what_exists() {
    let (ours, edited) = (configuration(&["ours"], &[]), configuration(&["edited"], &[]));
    for (desired, live, expected) in [
        (None, &ours, Some(RegistrationAction::Delete)),
        (Some(&ours), &ours, None),
        (Some(&ours), &edited, Some(RegistrationAction::Replace(ours.clone()))),
    ] {
        for id in ConfigurationId::ALL {
            assert_eq!(decide(id, desired.cloned(), Some(live), true, &[]), expected);
            assert_eq!(decide(id, desired.cloned(), Some(live), false, &[]), None);
        }
    }
}

#[test]
fn any_replica_creates_what_is_missing_except_the_optional_configuration() {
    let ours = configuration(&["ours"], &[]);
    for (id, in_charge, creates) in [
        (ConfigurationId::Mutating, true, true),
        (ConfigurationId::Mutating, false, true),
        (ConfigurationId::Validating, false, true),
        (ConfigurationId::NamespaceProtection, true, true),
        (ConfigurationId::NamespaceProtection, false, false),
    ] {
        let expected = creates.then(|| RegistrationAction::Create(ours.clone()));
        assert_eq!(decide(id, Some(ours.clone()), None, in_charge, &[]), expected, "{id:?}");
        assert_eq!(decide(id, None, None, in_charge, &[]), None, "{id:?}");
    }
}

#[test]
fn a_paused_configuration_gets_only_the_rollout_stamp() {
    let live = configuration(&["edited"], &[PAUSED, OLD]);
    for (desired, expected) in [
        (None, None),
        (Some(configuration(&["ours"], &[])), None),
        (Some(configuration(&["ours"], &[OLD])), None),
        (Some(configuration(&["ours"], &[NEW])), Some(configuration(&["edited"], &[PAUSED, NEW]))),
    ] {
        let action = decide(ConfigurationId::Mutating, desired, Some(&live), true, &[]);
        assert_eq!(action, expected.map(RegistrationAction::Replace));
    }
    assert!(!is_paused(&configuration(&[], &[(PAUSE_ANNOTATION, "false")])));
}

#[test]
fn repair_keeps_expressions_on_the_listed_keys_only() {
    for (desired, live, expected) in [
        (vec!["ours"], vec!["ours", "kept"], None),
        (vec!["kept"], vec!["kept"], None),
        (vec!["ours"], vec!["kept"], Some(["ours", "kept"])),
        (vec!["ours"], vec!["ours", "other", "kept"], Some(["ours", "kept"])),
    ] {
        let expected = expected.map(|keys| RegistrationAction::Replace(configuration(&keys, &[])));
        assert_eq!(repair(configuration(&desired, &[]), &configuration(&live, &[])), expected, "{live:?}");
    }
}

#[test]
fn repair_keeps_the_metadata_of_others_but_not_a_stale_owner() {
    let owners = |name: &str| vec![OwnerReference { name: name.into(), ..OwnerReference::default() }];
    for (owner, expected_owner) in [(Some("ours"), "ours"), (None, "stale")] {
        let mut desired = configuration(&[], &[NEW]);
        desired.metadata.owner_references = owner.map(owners);
        let mut live = configuration(&[], &[OLD, ("note", "theirs")]);
        live.metadata.labels = Some([("team".into(), "theirs".into())].into());
        live.metadata.owner_references = Some(owners("stale"));
        live.metadata.resource_version = Some("7".into());

        let mut expected = configuration(&[], &[NEW, ("note", "theirs")]);
        expected.metadata.labels.get_or_insert_default().insert("team".into(), "theirs".into());
        expected.metadata.owner_references = Some(owners(expected_owner));
        expected.metadata.resource_version = Some("7".into());
        assert_eq!(repair(desired, &live), Some(RegistrationAction::Replace(expected)));
    }
}
