//! Writes that hold only for the version that was read. They send a patch, since replacing an object would lose what
//! its shape left out.

use std::fmt::Debug;

use kube::{
    Api, Resource, ResourceExt,
    api::{DeleteParams, Patch, PatchParams, PostParams, Preconditions},
    core::ObjectMeta,
};
use serde::{Serialize, de::DeserializeOwned};
use serde_json::{Map, Value, json};

use super::error::{ClusterError, found};
use crate::wellknown::FIELD_MANAGER;

/// Creates the object if there was none. Fails with a conflict if it is no longer as in `before`.
pub async fn write<K>(api: &Api<K>, before: Option<&K>, after: &K) -> Result<K, ClusterError>
where
    K: Resource + Clone + Debug + Serialize + DeserializeOwned,
{
    Ok(if let Some(before) = before {
        api.patch(&after.name_any(), &params(), &between(before, after)).await?
    } else {
        api.create(&PostParams { field_manager: Some(FIELD_MANAGER.into()), dry_run: false }, after).await?
    })
}

/// Deletes the object only as it was seen, and not a successor or an edited version.
/// Returns whether it was still there.
pub async fn delete_unchanged<K: Clone + DeserializeOwned + Debug>(
    api: &Api<K>,
    seen: &ObjectMeta,
) -> Result<bool, ClusterError> {
    let preconditions =
        Preconditions { uid: seen.uid.clone(), resource_version: seen.resource_version.clone() };
    let params = DeleteParams::default().preconditions(preconditions);
    Ok(found(api.delete(seen.name.as_deref().unwrap_or_default(), &params).await)?.is_some())
}

pub fn params() -> PatchParams {
    PatchParams { field_manager: Some(FIELD_MANAGER.into()), ..PatchParams::default() }
}

/// A patch that holds only for the version `before`.
pub fn between<K: Resource + Serialize>(before: &K, after: &K) -> Patch<Value> {
    let mut patch = difference(&json!(before), &json!(after));
    patch["metadata"]["resourceVersion"] = before.resource_version().into();
    Patch::Merge(patch)
}

/// A map is never removed as a whole, since it may have members that we have not seen.
fn difference(before: &Value, after: &Value) -> Value {
    let (Value::Object(old), Value::Object(_) | Value::Null) = (before, after) else { return after.clone() };
    let names = old.keys().chain(after.as_object().into_iter().flat_map(Map::keys));
    let changed = names.filter(|name| before[name] != after[name]);
    changed.map(|name| (name.clone(), difference(&before[name], &after[name]))).collect::<Map<_, _>>().into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn changes_only_what_differs_and_spares_what_was_not_read() {
        let mut stored =
            json!({"data": {"a": 1, "b": 2, "theirs": 3}, "labels": {"ours": 4, "theirs": 5}, "list": [1]});
        let before = json!({"data": {"a": 1, "b": 2}, "labels": {"ours": 4}, "list": [1]});
        let patch = difference(&before, &json!({"data": {"a": 1, "c": 6}, "list": [1, 2]}));
        assert_eq!(patch, json!({"data": {"b": null, "c": 6}, "labels": {"ours": null}, "list": [1, 2]}));
        json_patch::merge(&mut stored, &patch);
        assert_eq!(
            stored,
            json!({"data": {"a": 1, "c": 6, "theirs": 3}, "labels": {"theirs": 5}, "list": [1, 2]})
        );
    }
}
