//! Which key and which files are asked for. A pod and a Service say that in the same annotations.

use std::collections::BTreeSet;

use super::{annotations, metadata::AnnotationReader};
use crate::{
    config::{
        InvalidValue,
        delivery::{self, Format},
    },
    files::{self, Layout},
    pki::KeyType,
};

#[derive(Debug)]
pub struct FileOptions<'a> {
    pub formats: BTreeSet<Format>,
    pub pkcs12_password: Option<&'a str>,
    pub pkcs12_alias: Option<&'a str>,
}

#[derive(Clone, Copy, Debug)]
pub struct FileNames<'a> {
    pub cert: &'a str,
    pub key: &'a str,
    pub roots: &'a str,
}

pub fn key_type(reader: &mut AnnotationReader<'_>) -> Option<KeyType> {
    reader.parse(annotations::KEY_TYPE, delivery::choose)
}

impl<'a> FileOptions<'a> {
    pub fn read(reader: &mut AnnotationReader<'a>) -> Self {
        let formats = reader.list(annotations::FORMATS).map(delivery::choose).collect::<Result<_, _>>();
        Self {
            formats: reader.parse(annotations::FORMATS, |_| formats).unwrap_or_default(),
            pkcs12_password: reader.parse(annotations::PKCS12_PASSWORD, password),
            pkcs12_alias: reader.parse(annotations::PKCS12_ALIAS, plain_name),
        }
    }

    pub fn layout(&self, names: FileNames<'_>) -> Layout {
        Layout {
            cert_file: names.cert.into(),
            key_file: names.key.into(),
            roots_file: names.roots.into(),
            formats: self.formats.iter().copied().collect(),
            pkcs12_password: self.pkcs12_password.unwrap_or(files::DEFAULT_PASSWORD).into(),
            pkcs12_alias: self.pkcs12_alias.unwrap_or(files::DEFAULT_ALIAS).into(),
        }
    }
}

impl<'a> FileNames<'a> {
    pub fn read(reader: &mut AnnotationReader<'a>) -> Self {
        let keys = [annotations::CERT_FILE, annotations::KEY_FILE, annotations::ROOTS_FILE];
        let [cert, key, roots] = keys.map(|key| reader.parse(key, plain_name));
        let names = [cert.unwrap_or(files::CERT), key.unwrap_or(files::KEY), roots.unwrap_or(files::ROOTS)];
        for (key, name) in keys.into_iter().zip(names) {
            let uses = names.iter().chain(&files::OF_FORMATS).filter(|other| **other == name).count();
            if uses > 1 && reader.has(key) {
                reader.reject(key, "another of Gatehouse's files has that name; give each file its own");
            }
        }
        let [cert, key, roots] = names;
        Self { cert, key, roots }
    }
}

/// Names that start with a dot are for the volume's own use.
fn plain_name(text: &str) -> Result<&str, InvalidValue> {
    let is_plain = text.bytes().all(|c| c.is_ascii_alphanumeric() || b"-_.".contains(&c));
    if is_plain && text.len() <= 100 && !text.starts_with('.') {
        Ok(text)
    } else {
        Err(InvalidValue(
            "use up to 100 letters, digits, `-`, `_` and `.`, with no folder and no leading dot",
        ))
    }
}

fn password(text: &str) -> Result<&str, InvalidValue> {
    // Java refuses to open a key store whose password is anything else.
    let printable = text.bytes().all(|c| c.is_ascii_graphic() || c == b' ');
    if printable && text.len() <= 256 {
        Ok(text)
    } else {
        Err(InvalidValue("use up to 256 printable ASCII characters"))
    }
}
