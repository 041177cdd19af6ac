//! Runs the commands of a page of the manual.

use std::process::Command;

use pulldown_cmark::{CodeBlockKind, Event, Parser, Tag, TagEnd};

use super::{kube::Kube, process::tool};

/// The language and the text of each code block from a heading on.
pub fn blocks(page: &str, heading: &str) -> Vec<(String, String)> {
    let (_, rest) = page.split_once(&format!("# {heading}\n")).unwrap();
    let (mut blocks, mut open) = (Vec::new(), None);
    for event in Parser::new(rest) {
        match (event, &mut open) {
            (Event::Start(Tag::CodeBlock(CodeBlockKind::Fenced(language))), _) => {
                open = Some((language.to_string(), String::new()));
            }
            (Event::Text(text), Some((_, block))) => block.push_str(&text),
            (Event::End(TagEnd::CodeBlock), _) => blocks.extend(open.take()),
            _ => {}
        }
    }
    blocks
}

/// The first shell block after a heading.
pub fn commands(page: &str, heading: &str) -> String {
    blocks(page, heading).into_iter().find(|(language, _)| language == "sh").unwrap().1
}

/// Prints standard error with standard output, as a terminal does.
pub fn shell(kube: &Kube, commands: &str) -> Command {
    let script = format!("exec 2>&1\nPATH=$(dirname \"$0\"):$PATH\n{commands}");
    let mut shell = kube.aimed(tool("bash"));
    shell.args(["-eo", "pipefail", "-c", &script, env!("CARGO_BIN_EXE_gatehouse")]);
    shell
}
