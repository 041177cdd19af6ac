//! What is remembered of watched objects: a small entry for each one that matters.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
    sync::Arc,
};

use futures::{Stream, StreamExt, stream};
use kube::{Resource, core::ObjectMeta};
use kube_runtime::watcher::Event;
use parking_lot::Mutex;

/// The namespace is empty for an object that has none.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Key {
    pub namespace: Arc<str>,
    pub name: Arc<str>,
}

pub struct Index<V>(Mutex<IndexState<V>>);

struct IndexState<V> {
    entries: BTreeMap<Key, V>,
    /// The keys that the list under way has not had yet.
    unlisted: BTreeSet<Key>,
    is_complete: bool,
}

/// An object that has changed, and its entry before and after. At least one of the two exists.
#[derive(Debug, PartialEq)]
pub struct IndexChange<V> {
    pub key: Key,
    pub entries: [Option<V>; 2],
}

impl<V> Default for Index<V> {
    fn default() -> Self {
        Self(IndexState { entries: [].into(), unlisted: [].into(), is_complete: false }.into())
    }
}

impl<V: Clone> Index<V> {
    /// Keeps the index up to date for as long as the result is read. `summarize` gives an object's entry, if any.
    pub fn follow<K: Resource>(
        &self,
        events: impl Stream<Item = Event<K>>,
        summarize: impl Fn(K) -> Option<V>,
    ) -> impl Stream<Item = IndexChange<V>> {
        events.flat_map(move |event| stream::iter(self.apply(event, &summarize)))
    }

    pub fn apply<K: Resource>(
        &self,
        event: Event<K>,
        summarize: impl Fn(K) -> Option<V>,
    ) -> Vec<IndexChange<V>> {
        match event {
            Event::Init => {
                let known = self.keys().into_iter().collect();
                self.0.lock().unlisted = known;
                Vec::new()
            }
            Event::InitApply(object) | Event::Apply(object) => {
                Vec::from_iter(self.set(Key::of(object.meta()), summarize(object)))
            }
            Event::Delete(object) => Vec::from_iter(self.set(Key::of(object.meta()), None)),
            // A list has no event for an object that was deleted while the watch was down.
            Event::InitDone => {
                self.0.lock().is_complete = true;
                let unlisted = std::mem::take(&mut self.0.lock().unlisted);
                unlisted.into_iter().filter_map(|key| self.set(key, None)).collect()
            }
        }
    }

    pub fn clear(&self) {
        self.0.lock().entries.clear();
    }

    /// Whether a list has ended.
    pub fn is_complete(&self) -> bool {
        self.0.lock().is_complete
    }

    pub fn get(&self, key: &Key) -> Option<V> {
        self.0.lock().entries.get(key).cloned()
    }

    pub fn keys(&self) -> Vec<Key> {
        self.0.lock().entries.keys().cloned().collect()
    }

    pub fn for_each(&self, mut visit: impl FnMut(&Key, &V)) {
        self.0.lock().entries.iter().for_each(|(key, entry)| visit(key, entry));
    }

    pub fn in_namespace(&self, namespace: &str) -> Vec<(Key, V)> {
        let state = self.0.lock();
        let all = state
            .entries
            .range(Key::new(namespace, "")..)
            .take_while(|(key, _)| *key.namespace == *namespace);
        all.map(|(key, entry)| (key.clone(), entry.clone())).collect()
    }

    pub fn keys_in(&self, namespace: &str, is_wanted: impl Fn(&V) -> bool) -> Vec<Key> {
        self.in_namespace(namespace)
            .into_iter()
            .filter(|(_, entry)| is_wanted(entry))
            .map(|(key, _)| key)
            .collect()
    }

    fn set(&self, key: Key, after: Option<V>) -> Option<IndexChange<V>> {
        let IndexState { entries, unlisted, .. } = &mut *self.0.lock();
        unlisted.remove(&key);
        let before = match after.clone() {
            Some(entry) => entries.insert(key.clone(), entry),
            None => entries.remove(&key),
        };
        (before.is_some() || after.is_some()).then_some(IndexChange { key, entries: [before, after] })
    }
}

impl Key {
    pub fn new(namespace: &str, name: &str) -> Self {
        Self { namespace: namespace.into(), name: name.into() }
    }

    pub fn of(object: &ObjectMeta) -> Self {
        Self::new(object.namespace.as_deref().unwrap_or_default(), object.name.as_deref().unwrap_or_default())
    }
}

impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.namespace, self.name)
    }
}

#[cfg(test)]
mod tests {
    use k8s_openapi::api::core::v1::ConfigMap;
    use serde_json::json;

    use super::*;

    #[test]
    fn reports_each_change_and_what_went_while_the_watch_was_down() {
        let object = |name: &str, value: Option<&str>| -> ConfigMap {
            serde_json::from_value(json!({"metadata": {"namespace": "shop", "name": name, "uid": value}}))
                .unwrap()
        };
        let change = |name, entries: [Option<&str>; 2]| {
            vec![IndexChange { key: Key::new("shop", name), entries: entries.map(|it| it.map(String::from)) }]
        };
        let index = Index::default();
        for (step, (event, expected, is_complete)) in [
            (Event::Init, vec![], false),
            (Event::InitApply(object("a", Some("1"))), change("a", [None, Some("1")]), false),
            (Event::InitApply(object("unwanted", None)), vec![], false),
            (Event::InitDone, vec![], true),
            (Event::Apply(object("a", Some("2"))), change("a", [Some("1"), Some("2")]), true),
            (Event::Apply(object("b", Some("3"))), change("b", [None, Some("3")]), true),
            (Event::Delete(object("b", Some("3"))), change("b", [Some("3"), None]), true),
            // This list breaks off, and `a` is deleted before the next one.
            (Event::Init, vec![], true),
            (Event::InitApply(object("a", Some("2"))), change("a", [Some("2"), Some("2")]), true),
            (Event::Init, vec![], true),
            (Event::InitApply(object("b", Some("4"))), change("b", [None, Some("4")]), true),
            (Event::InitDone, change("a", [Some("2"), None]), true),
        ]
        .into_iter()
        .enumerate()
        {
            let changes = index.apply(event, |object| object.metadata.uid);
            assert_eq!((changes, index.is_complete()), (expected, is_complete), "step {step}");
        }
        assert_eq!(index.keys_in("shop", |_| true), [Key::new("shop", "b")]);
        assert_eq!(index.keys_in("sho", |_| true), []);
    }
}
