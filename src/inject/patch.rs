//! A JSON patch that is written straight to its final text. It replaces nothing but what Gatehouse itself has added.

use serde::Serialize;

use crate::{policy::Denial, workload::annotations};

const USUAL_SIZE: usize = 4096;
/// The size is limited because each connection to the webhooks can hold a patch that its client never reads.
pub const MAX_SIZE: usize = 80 << 10;

#[derive(Debug, Default)]
pub struct Patch {
    json: Vec<u8>,
}

#[derive(Serialize)]
struct PatchOperation<'a, T> {
    op: &'static str,
    path: &'a str,
    value: T,
}

impl Patch {
    pub fn add(&mut self, path: &str, value: impl Serialize) -> Result<(), Denial> {
        self.push(&PatchOperation { op: "add", path, value })
    }

    pub fn replace(&mut self, path: &str, value: impl Serialize) -> Result<(), Denial> {
        self.push(&PatchOperation { op: "replace", path, value })
    }

    fn push(&mut self, operation: &PatchOperation<'_, impl Serialize>) -> Result<(), Denial> {
        if self.json.is_empty() {
            self.json.reserve(USUAL_SIZE);
        }
        self.json.push(if self.json.is_empty() { b'[' } else { b',' });
        serde_json::to_writer(&mut self.json, operation)
            .map_err(|error| Denial::undecided(error.to_string()))?;
        // The size is checked at each step, because one long value can be repeated for every container.
        if self.json.len() >= MAX_SIZE {
            return Err(Denial::invalid(format!(
                "Gatehouse would add too much to this pod, as the limit is {} KiB; shorten the pod's Gatehouse \
                 annotations, or name only the containers that need the certificate in {}",
                MAX_SIZE >> 10,
                annotations::CONTAINERS
            )));
        }
        Ok(())
    }

    /// Puts `items` at the start or the end of a list, which is made if it doesn't exist.
    pub fn extend<T: Serialize>(
        &mut self,
        list: &str,
        exists: bool,
        at_start: bool,
        items: &[T],
    ) -> Result<(), Denial> {
        if !exists && !items.is_empty() {
            return self.add(list, items);
        }
        items.iter().enumerate().try_for_each(|(index, item)| {
            self.add(&if at_start { format!("{list}/{index}") } else { format!("{list}/-") }, item)
        })
    }

    /// Sets one entry of a map, which is made if it doesn't exist.
    pub fn insert(&mut self, map: &str, exists: bool, key: &str, value: &str) -> Result<(), Denial> {
        if exists {
            self.add(&format!("{map}/{}", json_patch::jsonptr::Token::new(key).encoded()), value)
        } else {
            self.add(map, serde_json::json!({key: value}))
        }
    }

    /// Returns the patch as JSON, or `None` if there is nothing to change.
    pub fn finish(mut self) -> Option<Vec<u8>> {
        (!self.json.is_empty()).then(|| {
            self.json.push(b']');
            self.json
        })
    }
}
