//! Kubernetes reads YAML 1.1 and serde_yaml reads 1.2. They differ in which unquoted words are booleans and numbers.

use libyaml_safer::{EventData, Parser, ScalarStyle};

/// Writes each such word as both read it. Returns `None` if there is none.
pub fn respell(text: &str) -> Option<String> {
    let mut parser = Parser::new();
    parser.set_input(text.as_bytes());
    let (mut respelled, mut copied) = (String::new(), 0);
    for event in parser.map_while(Result::ok) {
        if let EventData::Scalar { value, tag: None, style: ScalarStyle::Plain, .. } = &event.data
            && let Some(meant) = meaning(value)
        {
            let end = usize::try_from(event.end_mark.index).ok()?;
            respelled.extend([text.get(copied..end)?.strip_suffix(value)?, &meant]);
            copied = end;
        }
    }
    (copied > 0).then(|| respelled + &text[copied..])
}

fn meaning(word: &str) -> Option<String> {
    match word {
        "y" | "Y" | "yes" | "Yes" | "YES" | "on" | "On" | "ON" => Some("true".into()),
        "n" | "N" | "no" | "No" | "NO" | "off" | "Off" | "OFF" => Some("false".into()),
        _ if !word.starts_with(|c: char| c.is_ascii_digit()) => None,
        _ => {
            let number =
                u64::from_str_radix(&word.replace('_', ""), if word.starts_with('0') { 8 } else { 10 });
            number.ok().map(|number| number.to_string()).filter(|number| number != word)
        }
    }
}
