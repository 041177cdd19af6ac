//! Writes YAML that a YAML 1.1 reader, such as `kubectl`, reads back unchanged. serde_yaml can't be told
//! to quote a string, so this drives the same emitter directly.

use libyaml_safer::{Emitter, Encoding, Event, MappingStyle, ScalarStyle, SequenceStyle};
use serde::Serialize;
use serde_json::Value;

use super::YamlError;

/// Writes one document, with its keys in alphabetical order.
pub fn to_string(value: &impl Serialize) -> Result<String, YamlError> {
    let mut events = vec![Event::stream_start(Encoding::Utf8), Event::document_start(None, &[], true)];
    add_events(&serde_json::to_value(value)?, &mut events);
    // The end of the stream would add a `...` after some block scalars.
    events.push(Event::document_end(true));

    let mut text = Vec::new();
    let mut emitter = Emitter::new();
    emitter.set_output_string(&mut text);
    emitter.set_unicode(true);
    emitter.set_width(-1);
    events.into_iter().try_for_each(|event| emitter.emit(event))?;
    drop(emitter);
    String::from_utf8(text).map_err(|_| YamlError::Encoding)
}

pub fn to_stream<'a, T: Serialize + 'a>(
    values: impl IntoIterator<Item = &'a T>,
) -> Result<String, YamlError> {
    Ok(values.into_iter().map(to_string).collect::<Result<Vec<_>, _>>()?.join("---\n"))
}

fn add_events(value: &Value, events: &mut Vec<Event>) {
    let scalar = |text: &str, style| Event::scalar(None, None, text, true, true, style);
    match value {
        Value::Array(items) => {
            events.push(Event::sequence_start(None, None, true, SequenceStyle::Any));
            for item in items {
                add_events(item, events);
            }
            events.push(Event::sequence_end());
        }
        Value::Object(entries) => {
            events.push(Event::mapping_start(None, None, true, MappingStyle::Any));
            for (key, value) in entries {
                events.push(scalar(key, style(key)));
                add_events(value, events);
            }
            events.push(Event::mapping_end());
        }
        Value::String(text) => events.push(scalar(text, style(text))),
        other => events.push(scalar(&other.to_string(), ScalarStyle::Plain)),
    }
}

fn style(text: &str) -> ScalarStyle {
    if is_other_type_in_yaml_1_1(text) {
        ScalarStyle::DoubleQuoted
    } else if text.contains('\n') {
        ScalarStyle::Literal
    } else if serde_yaml::to_string(text).is_ok_and(|written| written.starts_with('\'')) {
        ScalarStyle::SingleQuoted
    } else {
        ScalarStyle::Any
    }
}

/// Whether YAML 1.1 could read the unquoted `text` as a boolean, a number or a merge key.
fn is_other_type_in_yaml_1_1(text: &str) -> bool {
    let numeric = |c: char| c.is_ascii_hexdigit() || "+-_.xXoO".contains(c);
    ["y", "n", "yes", "no", "on", "off", "<<"].iter().any(|word| text.eq_ignore_ascii_case(word))
        || (text.trim_start_matches(['+', '-', '.']).starts_with(|c: char| c.is_ascii_digit())
            && text.chars().all(numeric))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::json;

    use super::*;

    #[test]
    fn quotes_what_kubectl_would_take_for_another_type() {
        let written = to_string(&json!({"on": ["yes", "1_000", "0644", "plain"]})).unwrap();
        assert_eq!(written, "\"on\":\n- \"yes\"\n- \"1_000\"\n- \"0644\"\n- plain\n");
    }

    proptest! {
        #![proptest_config(crate::properties::seeded())]

        #[test]
        fn any_text_reads_back_as_itself(text in r"(\x01quote\x01|true|null|~|[0-9.e]|[ -~\n\t]|\PC){0,8}") {
            let value = json!({"key": text, format!("{text}."): [1.5, null]});
            let written = to_string(&value).unwrap();
            prop_assert_eq!(super::super::documents(written.as_bytes()).unwrap(), [value]);
        }
    }
}
