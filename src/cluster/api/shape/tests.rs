use proptest::{
    collection::{btree_map, vec},
    prelude::*,
};
use serde_json::{Value, json};

use super::*;
use crate::properties::{damaged, seeded};

fn scan(shape: &Shape, input: &[u8], piece: usize) -> Vec<u8> {
    let mut scanner = Scanner::new(shape);
    input.chunks(piece).flat_map(|piece| scanner.feed(piece)).collect()
}

/// Applies the scanner's rules to a value that is in memory.
fn apply(shape: &Shape, value: &Value) -> Value {
    let escaped = |text: &str| json!(text).to_string()[1..].strip_suffix('"').unwrap().to_owned();
    match (value, shape.text) {
        (Value::String(text), TextRule::Digest) => sha256_hex(escaped(text).as_bytes()).into(),
        (Value::String(text), TextRule::Cut(limit)) => {
            let kept = text.char_indices().take_while(|(at, _)| escaped(&text[..*at]).len() < limit);
            kept.map(|(_, character)| character).collect::<String>().into()
        }
        (Value::Array(items), _) => items.iter().take(shape.count).map(|item| apply(shape, item)).collect(),
        (Value::Object(members), _) => {
            let mut others = shape.find(b"*").into_iter().cycle().take(shape.count);
            let keep = |(name, member): (&String, &Value)| {
                Some((name.clone(), apply(shape.find(name.as_bytes()).or_else(|| others.next())?, member)))
            };
            members.iter().filter_map(keep).collect()
        }
        (other, _) => other.clone(),
    }
}

fn sample() -> Shape {
    let shape = Shape::default().keep("", &["a"], 4).keep("a", &["a", ANY], 7).count("a", 2);
    shape.digests("b", &["a"]).keep("b", &["b"], 0).count("b", 3).count("b.b", 1)
}

fn objects() -> impl Strategy<Value = Value> {
    let leaf = prop_oneof![
        Just(Value::Null),
        any::<bool>().prop_map(Value::from),
        any::<i32>().prop_map(Value::from),
        r#"[u"\\\n\x01ä😀{}\[\],: ]{0,8}"#.prop_map(Value::from),
    ];
    let map = |inner| btree_map(r#"[abc"]|ab"#, inner, 0..5).prop_map(Value::from_iter);
    let nested = leaf.prop_recursive(3, 32, 4, move |inner| {
        prop_oneof![vec(inner.clone(), 0..5).prop_map(Value::from), map(inner)]
    });
    map(nested.boxed())
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn keeps_what_the_shape_says_however_the_answer_is_split(events in vec(objects(), 1..4), piece in 1..40_usize) {
        let input = events.iter().map(|event| event.to_string() + "\n").collect::<String>();
        let output = String::from_utf8(scan(&sample(), input.as_bytes(), piece)).unwrap();
        let kept: Vec<Value> = output.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
        prop_assert_eq!(kept, events.iter().map(|event| apply(&sample(), event)).collect::<Vec<_>>());

        // The API server indents its answers for some clients.
        let indented = scan(&sample(), format!("{:#}", events[0]).as_bytes(), piece);
        prop_assert_eq!(serde_json::from_slice::<Value>(&indented).unwrap(), apply(&sample(), &events[0]));
    }

    #[test]
    fn damaged_json_gives_the_same_bytes_however_it_is_split(
        input in damaged(br#"{"a":[{"a":"x\u003c\\","c":1}],"b":{"a":"y","b":[null]}}"#.into()),
    ) {
        prop_assert_eq!(scan(&sample(), &input, 1), scan(&sample(), &input, 1000));
    }
}

#[test]
fn a_digest_stands_for_pem_text() {
    let pem = "-----BEGIN X-----\nab+/=\n-----END X-----\n";
    let output = scan(&sample(), json!({"b": {"a": pem}}).to_string().as_bytes(), 5);
    assert_eq!(serde_json::from_slice::<Value>(&output).unwrap(), json!({"b": {"a": digest(pem)}}));
}

#[test]
fn a_page_an_event_and_a_status_pass_around_their_objects() {
    let shape = Shape::default().keep("metadata", &["name"], SHORT).in_any_answer();
    let (whole, kept) =
        (json!({"metadata": {"name": "a", "labels": {}}, "items": [1]}), json!({"metadata": {"name": "a"}}));
    let status =
        json!({"kind": "Status", "status": "Failure", "code": 410, "reason": "Gone", "message": "old"});
    let page = |item| json!({"metadata": {"continue": "more"}, "items": [item, item]});
    let event = |object| json!({"type": "ADDED", "object": object});
    for (answer, expected) in [
        (page(&whole), page(&kept)),
        (event(&whole), event(&kept)),
        (event(&status), event(&status)),
        (status.clone(), status.clone()),
    ] {
        let output = scan(&shape, answer.to_string().as_bytes(), 9);
        assert_eq!(serde_json::from_slice::<Value>(&output).unwrap(), expected);
    }
}
