//! Splits a YAML stream without parsing it, so that a document can be passed on exactly as it was written.

/// The text of one document, from its `---` if it has one.
pub struct DocumentText<'a> {
    pub text: &'a str,
    /// The number of its first line in the stream.
    pub line: usize,
}

/// The texts add up to `stream`. YAML allows no value to have a line that starts with `---` and a space or its end.
pub fn split(stream: &str) -> Vec<DocumentText<'_>> {
    let (mut starts, mut offset) = (vec![(0, 1)], 0);
    for (number, line) in (1..).zip(stream.split_inclusive('\n')) {
        let is_marker =
            line.strip_prefix("---").is_some_and(|rest| rest.chars().next().is_none_or(char::is_whitespace));
        starts.extend((is_marker && offset > 0).then_some((offset, number)));
        offset += line.len();
    }
    let ends = starts.iter().skip(1).map(|(start, _)| *start).chain([stream.len()]);
    starts
        .iter()
        .zip(ends)
        .map(|(&(start, line), end)| DocumentText { text: &stream[start..end], line })
        .collect()
}

impl DocumentText<'_> {
    /// The comments before its first key, such as Helm's `# Source:`.
    pub fn heading(&self) -> String {
        let lines = self.text.lines().map(str::trim).filter(|line| !["", "---"].contains(line));
        lines.take_while(|line| line.starts_with('#')).flat_map(|line| [line, "\n"]).collect()
    }
}
