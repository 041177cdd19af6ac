//! Shortens users' text for use in our messages.

use std::fmt::{self, Display};

/// Returns at most `limit` characters of `text`, on one line.
pub fn cut(text: &str, limit: usize) -> impl Display {
    fmt::from_fn(move |f| {
        let mut chars = text.chars().map(|c| if c.is_control() { ' ' } else { c });
        chars.by_ref().take(limit).try_for_each(|c| write!(f, "{c}"))?;
        chars.next().map_or(Ok(()), |_| f.write_str("…"))
    })
}

/// Shortens a value that a message quotes.
pub fn quote(text: &str) -> impl Display {
    cut(text, 120)
}

/// Shortens a whole message, for cases where its parts can't be shortened one by one.
pub fn message(text: &impl ToString) -> String {
    cut(&text.to_string(), 4000).to_string()
}

/// Lists the first few items, so that a long list of faults still makes a readable message.
pub fn summarize(items: &[impl ToString], separator: &str) -> String {
    const SHOWN: usize = 10;
    let more = items.len().checked_sub(SHOWN).filter(|&more| more > 0).map(|more| format!("and {more} more"));
    items.iter().take(SHOWN).map(ToString::to_string).chain(more).collect::<Vec<_>>().join(separator)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn cuts_by_characters_and_keeps_to_one_line() {
        let shown = ["", "äöü", "äöüß", "a\nb"].map(|text| cut(text, 3).to_string());
        assert_eq!(shown, ["", "äöü", "äöü…", "a b"]);
    }
}
