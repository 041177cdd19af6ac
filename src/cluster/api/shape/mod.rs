//! Cuts the API server's answers down to the fields that we use, as the bytes arrive.
//!
//! An object that a team writes can be megabytes of JSON, and many times that once it is decoded. Read through a
//! [`Shape`], it never takes more memory than the shape allows. [`super::fields`] has the shape of each kind.

mod scanner;

use http::header::CONTENT_TYPE;
use http_body_util::BodyExt;
use kube::{Api, Client, Resource, core::NamespaceResourceScope};

use self::scanner::Scanner;
use crate::pki::sha256_hex;

/// A length that is enough for any name, UID, time or quantity.
pub const SHORT: usize = 256;
/// Matches the members of a map that no other name does.
pub const ANY: &str = "*";
const MAX_MESSAGE: usize = 4 << 10;

/// What to keep of a JSON value. The items of a list have the shape of the list.
#[derive(Clone, Default)]
pub struct Shape {
    text: TextRule,
    /// How many items of a list are kept, or members that match [`ANY`].
    count: usize,
    members: Vec<(&'static str, Self)>,
}

/// What becomes of a string.
#[derive(Clone, Copy)]
enum TextRule {
    /// The string is cut after the character that reaches this many bytes of JSON.
    Cut(usize),
    /// The string is replaced by its [`digest`].
    Digest,
}

impl Default for TextRule {
    fn default() -> Self {
        Self::Cut(SHORT)
    }
}

/// What [`Shape::digests`] makes of PEM text. Go and serde escape its characters alike.
pub fn digest(pem: &str) -> String {
    sha256_hex(pem.replace('\n', "\\n").as_bytes())
}

impl Shape {
    /// Keeps these members of the map at `path`, such as `metadata.labels`. For base64, the limit must be a multiple
    /// of 4, so that what is left can be decoded.
    pub fn keep(self, path: &'static str, names: &[&'static str], limit: usize) -> Self {
        self.with_text(path, names, TextRule::Cut(limit))
    }

    /// Keeps only the digests of these members, which suits values that may be long and are only compared.
    pub fn digests(self, path: &'static str, names: &[&'static str]) -> Self {
        self.with_text(path, names, TextRule::Digest)
    }

    /// Keeps up to `count` items of the list at `path`.
    pub fn count(mut self, path: &'static str, count: usize) -> Self {
        self.at(path).count = count;
        self
    }

    /// Extends an object's shape to cover any answer about it: the object itself, a page of a list, a watch event, or
    /// a Status.
    pub fn in_any_answer(self) -> Self {
        let object = self.keep("", &["apiVersion", "kind", "status", "code", "reason"], SHORT);
        let object = object.keep("", &["message"], MAX_MESSAGE);
        let mut answer =
            object.clone().keep("", &["type"], SHORT).keep("metadata", &["continue"], MAX_MESSAGE);
        *answer.at("items") = Self { count: usize::MAX, ..object.clone() };
        *answer.at("object") = object;
        answer
    }

    /// A client whose answers have this shape. An object from it is incomplete, so write it back only with
    /// [`super::patch`].
    pub fn client(&'static self, client: &Client) -> Client {
        let inner = client.clone();
        let send = move |request| {
            let inner = inner.clone();
            async move {
                let response = inner.send(request).await?;
                let kind = response.headers().get(CONTENT_TYPE).map(http::HeaderValue::as_bytes);
                // An error from a proxy may be plain text.
                let is_json = kind.is_some_and(|kind| kind.starts_with(b"application/json"));
                let mut scanner = Scanner::new(self);
                Ok::<_, kube::Error>(response.map(|body| {
                    body.map_frame(move |frame| {
                        frame.map_data(|bytes| if is_json { scanner.feed(&bytes).into() } else { bytes })
                    })
                }))
            }
        };
        Client::new(tower::service_fn(send), client.default_namespace())
    }

    pub fn all<K: Resource<DynamicType = ()>>(&'static self, client: &Client) -> Api<K> {
        Api::all(self.client(client))
    }

    pub fn within<K>(&'static self, client: &Client, namespace: &str) -> Api<K>
    where
        K: Resource<DynamicType = (), Scope = NamespaceResourceScope>,
    {
        Api::namespaced(self.client(client), namespace)
    }

    fn with_text(mut self, path: &'static str, names: &[&'static str], text: TextRule) -> Self {
        for name in names {
            self.at(path).member(name).text = text;
        }
        self
    }

    fn at(&mut self, path: &'static str) -> &mut Self {
        path.split_terminator('.').fold(self, Self::member)
    }

    fn member(&mut self, name: &'static str) -> &mut Self {
        let index = self.members.iter().position(|(known, _)| *known == name).unwrap_or_else(|| {
            self.members.push((name, Self::default()));
            self.members.len() - 1
        });
        &mut self.members[index].1
    }

    fn find(&self, name: &[u8]) -> Option<&Self> {
        self.members.iter().find(|(known, _)| known.as_bytes() == name).map(|(_, shape)| shape)
    }
}

#[cfg(test)]
mod tests;
