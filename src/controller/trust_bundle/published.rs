//! What the watch has seen of the cluster's trust bundles.

use std::{
    collections::{BTreeMap, HashMap},
    mem,
};

use kube_runtime::watcher::Event;
use serde_json::json;

use crate::{cluster::bundle::Bundle, pki::sha256_hex};

/// The checksum of each bundle in the cluster, by namespace.
#[derive(Default)]
pub struct Published {
    /// `None` until the first list has ended.
    checksums: Option<HashMap<String, String>>,
    /// The list that is under way.
    listed: HashMap<String, String>,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Changed {
    Nothing,
    Namespace(String),
    Any,
}

impl Published {
    pub(super) fn apply(&mut self, event: Event<Bundle>) -> Changed {
        let (bundle, exists) = match event {
            Event::Init => {
                self.listed.clear();
                return Changed::Nothing;
            }
            Event::InitApply(Bundle { metadata, data }) => {
                self.listed.insert(metadata.namespace.unwrap_or_default(), checksum(&data));
                return Changed::Nothing;
            }
            // A list has no event for a bundle that was deleted while the watch was down.
            Event::InitDone => {
                self.checksums = Some(mem::take(&mut self.listed));
                return Changed::Any;
            }
            Event::Apply(bundle) => (bundle, true),
            Event::Delete(bundle) => (bundle, false),
        };
        let (checksums, namespace) =
            (self.checksums.get_or_insert_default(), bundle.metadata.namespace.unwrap_or_default());
        if exists {
            checksums.insert(namespace.clone(), checksum(&bundle.data));
        } else {
            checksums.remove(&namespace);
        }
        Changed::Namespace(namespace)
    }

    /// Pods can't start without their bundle, so if the first list fails, the bundles that it has not reached are
    /// written unseen.
    pub(super) fn stop_waiting(&mut self) -> Changed {
        if self.checksums.is_some() {
            return Changed::Nothing;
        }
        self.checksums = Some(self.listed.clone());
        Changed::Any
    }

    pub(super) fn needs_write(&self, namespace: &str, wanted: &BTreeMap<String, String>) -> bool {
        self.checksums.as_ref().is_some_and(|all| all.get(namespace) != Some(&checksum(wanted)))
    }
}

fn checksum(entries: &BTreeMap<String, String>) -> String {
    sha256_hex(json!(entries).to_string().as_bytes())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn bundle(namespace: &str, roots: &str) -> Bundle {
        serde_json::from_value(json!({"metadata": {"namespace": namespace}, "data": {"ca.crt": roots}}))
            .unwrap()
    }

    fn stale(published: &Published) -> Vec<&'static str> {
        ["a", "b"]
            .into_iter()
            .filter(|name| published.needs_write(name, &bundle(name, "right").data))
            .collect()
    }

    #[test]
    fn writes_only_a_bundle_that_is_known_to_be_missing_or_different() {
        let changed = |name: &str| Changed::Namespace(name.into());
        let steps = [
            (Event::Init, Changed::Nothing, vec![]),
            (Event::InitApply(bundle("a", "right")), Changed::Nothing, vec![]),
            (Event::InitDone, Changed::Any, vec!["b"]),
            (Event::Apply(bundle("a", "edited")), changed("a"), vec!["a", "b"]),
            (Event::Apply(bundle("a", "right")), changed("a"), vec!["b"]),
            (Event::Apply(bundle("b", "right")), changed("b"), vec![]),
            (Event::Delete(bundle("b", "right")), changed("b"), vec!["b"]),
            // This list breaks off, and `a` is deleted before the next one.
            (Event::Init, Changed::Nothing, vec!["b"]),
            (Event::InitApply(bundle("a", "right")), Changed::Nothing, vec!["b"]),
            (Event::Init, Changed::Nothing, vec!["b"]),
            (Event::InitApply(bundle("b", "right")), Changed::Nothing, vec!["b"]),
            (Event::InitDone, Changed::Any, vec!["a"]),
        ];
        let mut published = Published::default();
        for (step, (event, changed, expected)) in steps.into_iter().enumerate() {
            assert_eq!((published.apply(event), stale(&published)), (changed, expected), "step {step}");
        }
    }

    #[test]
    fn only_the_failure_of_the_first_list_causes_writes() {
        let mut published = Published::default();
        published.apply(Event::InitApply(bundle("a", "right")));
        assert_eq!((published.stop_waiting(), stale(&published)), (Changed::Any, vec!["b"]));
        assert_eq!(published.stop_waiting(), Changed::Nothing);
    }
}
