//! Reads and writes YAML with the meaning that `kubectl` gives it. No other module uses serde_yaml.

use std::borrow::Cow;

use serde::{Deserialize, de::DeserializeOwned};
use serde_json::Value;

mod emit;
mod older;
mod split;

pub use emit::{to_stream, to_string};
pub use split::{DocumentText, split};

#[derive(Debug, thiserror::Error)]
pub enum YamlError {
    #[error("the text is not UTF-8; save it as UTF-8")]
    Encoding,
    #[error("not valid YAML: {0}")]
    Syntax(#[from] serde_yaml::Error),
    #[error("not valid YAML: {0}")]
    NotJson(#[source] serde_json::Error),
    #[error("expected keys with values, such as `key: value`")]
    NotAMap,
    #[error("`{0}`: it is set in two documents of the file; keep one")]
    RepeatedKey(String),
    #[error("unknown key `{}`", .0.join("`, `"))]
    UnknownKeys(Vec<String>),
    #[error("`{path}`: {source}")]
    Field { path: String, source: serde_json::Error },
    #[error(transparent)]
    Json(#[from] serde_json::Error),
    #[error("can't write YAML: {0}")]
    Emit(#[from] libyaml_safer::Error),
}

pub fn decode(bytes: &[u8]) -> Result<Cow<'_, str>, YamlError> {
    let (text, _, damaged) = encoding_rs::UTF_8.decode(bytes);
    if damaged { Err(YamlError::Encoding) } else { Ok(text) }
}

/// Replaces each `List` with its items, as kubectl does.
pub fn objects(documents: Vec<Value>) -> impl Iterator<Item = Value> {
    documents.into_iter().flat_map(|document| match document["items"].as_array() {
        Some(items) if document["kind"].as_str().is_some_and(|kind| kind.ends_with("List")) => items.clone(),
        _ => vec![document],
    })
}

/// Reads every document that is not empty.
pub fn documents(bytes: &[u8]) -> Result<Vec<Value>, YamlError> {
    let text = decode(bytes)?;
    // Most JSON is YAML too, but not an escaped emoji, nor one object after another.
    if let Ok(mut values) =
        serde_json::Deserializer::from_str(&text).into_iter().collect::<Result<Vec<Value>, _>>()
    {
        values.iter_mut().for_each(read_octal_modes);
        return Ok(values.into_iter().filter(|value| !value.is_null()).collect());
    }
    let mut documents = Vec::new();
    // Return at the first error, because the iterator never ends after one.
    for document in serde_yaml::Deserializer::from_str(&text) {
        let mut yaml = serde_yaml::Value::deserialize(document)?;
        // One pass leaves the merge keys that it brings in from an anchor that has its own.
        while has_merge_key(&yaml) {
            yaml.apply_merge()?;
        }
        let mut json = serde_json::to_value(yaml).map_err(YamlError::NotJson)?;
        read_octal_modes(&mut json);
        documents.extend((!json.is_null()).then_some(json));
    }
    Ok(documents)
}

/// Reads documents that are passed on to Kubernetes, for which an unquoted `yes` is a boolean and `0644` a number.
pub fn manifests(text: &str) -> Result<Vec<Value>, YamlError> {
    let as_written = documents(text.as_bytes())?;
    older::respell(text).map_or(Ok(as_written), |text| documents(text.as_bytes()))
}

/// Reads a settings file. Its documents are merged, and a key with no value counts as absent.
pub fn settings<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, YamlError> {
    let mut merged = serde_json::Map::new();
    for document in documents(bytes)? {
        let Value::Object(entries) = document else {
            return Err(YamlError::NotAMap);
        };
        for (key, value) in entries {
            if merged.insert(key.clone(), value).is_some() {
                return Err(YamlError::RepeatedKey(key));
            }
        }
    }
    merged.retain(|_, value| value != "");
    let mut merged = Value::Object(merged);
    drop_nulls(&mut merged);

    // This also sees typos inside Kubernetes' own types, which would skip them in silence.
    let mut unknown = Vec::new();
    let mut note = |path: serde_ignored::Path<'_>| unknown.push(path.to_string().replace(".?", ""));
    let settings = serde_path_to_error::deserialize(serde_ignored::Deserializer::new(&merged, &mut note));
    if !unknown.is_empty() {
        return Err(YamlError::UnknownKeys(unknown));
    }
    settings.map_err(located)
}

/// Reads a part of a manifest. Here too, a key with no value counts as absent. An error names the field.
pub fn typed<T: DeserializeOwned>(value: &Value) -> Result<T, YamlError> {
    let mut value = value.clone();
    drop_nulls(&mut value);
    serde_path_to_error::deserialize(value).map_err(located)
}

fn has_merge_key(yaml: &serde_yaml::Value) -> bool {
    match yaml {
        serde_yaml::Value::Mapping(entries) => {
            entries.contains_key("<<") || entries.values().any(has_merge_key)
        }
        serde_yaml::Value::Sequence(items) => items.iter().any(has_merge_key),
        _ => false,
    }
}

/// YAML 1.2 reads `0644` as text. In a volume's mode it is the number that `kubectl` would send.
fn read_octal_modes(value: &mut Value) {
    match value {
        Value::Object(entries) => {
            let is_item = entries.contains_key("path");
            for (key, value) in entries {
                let octal = value
                    .as_str()
                    .and_then(|text| text.strip_prefix('0'))
                    .map(|text| u32::from_str_radix(text, 8));
                match (key.as_str(), octal) {
                    ("annotations" | "labels" | "data" | "stringData", _) => {}
                    (key, Some(Ok(mode))) if key == "defaultMode" || (key == "mode" && is_item) => {
                        *value = mode.into();
                    }
                    _ => read_octal_modes(value),
                }
            }
        }
        Value::Array(items) => items.iter_mut().for_each(read_octal_modes),
        _ => {}
    }
}

fn drop_nulls(value: &mut Value) {
    match value {
        Value::Object(entries) => {
            entries.retain(|_, value| !value.is_null());
            entries.values_mut().for_each(drop_nulls);
        }
        Value::Array(items) => items.iter_mut().for_each(drop_nulls),
        _ => {}
    }
}

fn located(error: serde_path_to_error::Error<serde_json::Error>) -> YamlError {
    match error.path().iter().next() {
        Some(_) => YamlError::Field { path: error.path().to_string(), source: error.into_inner() },
        None => YamlError::Json(error.into_inner()),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn files_as_people_save_them_read_like_clean_ones() {
        let clean = "a: {x: 1, y2: 2}\nb: {defaultMode: 420}\n";
        let utf16: Vec<u8> = format!("\u{feff}{clean}").encode_utf16().flat_map(u16::to_le_bytes).collect();
        for variant in [
            "\u{feff}a: {x: 1, y2: 2}\r\nb:\r\n  defaultMode: 0644\r\n".as_bytes(),
            b"---\n# nothing\n---\na: {x: 1, y2: 2}\n---\nb: {defaultMode: 0o644}\nc:\n",
            b"a: {<<: {<<: {x: 1}}, y2: 2}\nb: {defaultMode: 420}",
            b"{\n\t\"a\": {\"x\": 1, \"y2\": 2},\n\t\"b\": {\"defaultMode\": 420}\n}",
            br#"{"a": {"x": 1, "y2": 2}, "c": ""} {"b": {"defaultMode": 420}}"#,
            &utf16,
        ] {
            assert_eq!(settings::<Value>(variant).unwrap(), settings::<Value>(clean.as_bytes()).unwrap());
        }
    }

    #[test]
    fn reads_an_emoji_as_json_escapes_it() {
        assert_eq!(documents(br#"{"a": "\ud83d\ude00"}"#).unwrap(), [json!({"a": "\u{1f600}"})]);
    }

    #[test]
    fn a_mode_in_an_annotation_stays_text() {
        let read =
            documents(b"annotations: {mode: '0600', path: x}\nitems: [{path: x, mode: 0600}]").unwrap();
        assert_eq!(
            read,
            [json!({"annotations": {"mode": "0600", "path": "x"}, "items": [{"path": "x", "mode": 384}]})]
        );
    }

    #[test]
    fn ambiguous_files_get_the_cause() {
        for (text, cause) in [
            (&b"a: 1\n---\na: 2"[..], "two documents"),
            (b"a: 1\na: 2", "duplicate entry"),
            (b"a: [1\n---\nb: 2", "line 2"),
            (b"- a", "expected keys"),
            (b"a: caf\xe9", "UTF-8"),
        ] {
            let error = settings::<Value>(text).unwrap_err().to_string();
            assert!(error.contains(cause), "{error}");
        }
    }
}
