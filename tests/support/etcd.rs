//! Copies of objects, made in etcd. The API server takes seconds to admit an object with 100,000 fields.

use base64::{Engine, prelude::BASE64_STANDARD};
use serde_json::{Value, json};

use super::{kube::send, plane::Plane, text};

/// Stores the objects, as they were when the API server gave them, once more under each of `names`. Those stand in for
/// `name` wherever it appears, and must be as long. Each copy has UIDs of its own.
pub fn copy(plane: &Plane, objects: &[Value], name: &str, names: impl Iterator<Item = String>) {
    let (http, url) =
        (reqwest::blocking::Client::builder().no_proxy().build().unwrap(), plane.dir.read("etcd"));
    let call =
        |method: &str, body: String| send(http.post(format!("{url}/v3/kv/{method}")).body(body)).unwrap();
    let uids: Vec<_> = objects.iter().map(|object| text(&object["metadata"]["uid"])).collect();
    let originals: Vec<_> = objects
        .iter()
        .map(|object| {
            let (key, revision) = (key(object), &object["metadata"]["resourceVersion"]);
            let found =
                call("range", json!({"key": BASE64_STANDARD.encode(&key), "revision": revision}).to_string());
            let bytes = BASE64_STANDARD.decode(text(&found["kvs"][0]["value"])).unwrap();
            let places: Vec<_> = uids.iter().chain([&name]).flat_map(|part| places(&bytes, part)).collect();
            (key, bytes, places)
        })
        .collect();
    for new in names {
        assert_eq!(new.len(), name.len());
        for (key, bytes, places) in &originals {
            // The new name also replaces the start of each UID.
            let mut bytes = bytes.clone();
            for &at in places {
                bytes[at..][..new.len()].copy_from_slice(new.as_bytes());
            }
            let [key, value] =
                [key.replace(name, &new).into_bytes(), bytes].map(|it| BASE64_STANDARD.encode(it));
            call("put", format!(r#"{{"key":"{key}","value":"{value}"}}"#));
        }
    }
}

fn key(object: &Value) -> String {
    let (kind, metadata) = (text(&object["kind"]).to_lowercase(), &object["metadata"]);
    let folder = if kind == "service" { "services/specs".into() } else { kind + "s" };
    let namespace = metadata["namespace"].as_str().map(|it| format!("{it}/")).unwrap_or_default();
    format!("/registry/{folder}/{namespace}{}", text(&metadata["name"]))
}

fn places(bytes: &[u8], part: &str) -> Vec<usize> {
    let windows = bytes.windows(part.len()).enumerate();
    windows.filter_map(|(at, window)| (window == part.as_bytes()).then_some(at)).collect()
}
