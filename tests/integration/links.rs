//! Every link in the manual leads to a file, and to a heading in it.

use std::{
    collections::BTreeSet,
    fs,
    path::{Path, PathBuf},
};

use pulldown_cmark::{Event, Options, Parser, Tag, TagEnd};

use crate::support::{Scratch, project};

fn pages(folder: &Path) -> Vec<PathBuf> {
    let paths = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    paths.flat_map(|path| if path.is_dir() { pages(&path) } else { vec![path] }).collect()
}

fn links(page: &Path) -> Vec<String> {
    let text = fs::read_to_string(page).unwrap();
    let target = |event| match event {
        Event::Start(Tag::Link { dest_url, .. } | Tag::Image { dest_url, .. }) => Some(dest_url.to_string()),
        _ => None,
    };
    Parser::new_ext(&text, Options::ENABLE_TABLES)
        .filter_map(target)
        .filter(|url| !url.contains("://"))
        .collect()
}

/// As GitHub makes them from the headings.
fn anchors(page: &Path) -> BTreeSet<String> {
    let (text, mut heading, mut anchors) =
        (fs::read_to_string(page).unwrap(), String::new(), BTreeSet::new());
    for event in Parser::new(&text) {
        match event {
            Event::Start(Tag::Heading { .. }) => heading.clear(),
            Event::Text(words) | Event::Code(words) => heading.push_str(&words),
            Event::End(TagEnd::Heading(_)) => {
                let kept =
                    heading.to_lowercase().replace(|c: char| !c.is_alphanumeric() && !" -_".contains(c), "");
                anchors.insert(kept.replace(' ', "-"));
            }
            _ => {}
        }
    }
    anchors
}

fn broken_links(page: &Path) -> Vec<String> {
    let is_broken = |link: &String| {
        let (file, anchor) = link.split_once('#').unwrap_or((link, ""));
        let target = if file.is_empty() { page.to_owned() } else { page.with_file_name(file) };
        !target.exists() || !(anchor.is_empty() || anchors(&target).contains(anchor))
    };
    links(page).into_iter().filter(is_broken).collect()
}

#[test]
fn every_link_and_anchor_leads_somewhere() {
    let mut all = pages(project("docs").as_ref());
    all.extend(["README.md", "CHANGELOG.md", "CONTRIBUTING.md"].map(|name| project(name).into()));
    let broken: Vec<_> =
        all.iter().map(|page| (page, broken_links(page))).filter(|(_, links)| !links.is_empty()).collect();
    assert!(broken.is_empty(), "{broken:#?}");
}

#[test]
fn the_readme_leads_to_every_page() {
    let listed: Vec<PathBuf> =
        links(project("README.md").as_ref()).iter().map(|link| project(link).into()).collect();
    let missing: Vec<_> =
        pages(project("docs").as_ref()).into_iter().filter(|page| !listed.contains(page)).collect();
    assert!(missing.is_empty(), "{missing:#?}");
}

#[test]
fn a_missing_file_or_heading_is_noticed() {
    let dir = Scratch::new();
    let page =
        dir.write("page.md", "# The `ca` key's use\n[a](#the-ca-keys-use) [b](page.md#gone) [c](gone.md)");
    assert_eq!(broken_links(page.as_ref()), ["page.md#gone", "gone.md"]);
}
