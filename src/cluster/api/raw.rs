//! Requests whose answer is decoded into one of our narrow types, which kube's `Api` can't do.

use futures::TryStreamExt;
use http::Request;
use http_body_util::BodyExt;
use kube::{Client, core};
use serde::de::DeserializeOwned;
use tokio::sync::Semaphore;

use crate::cluster::{Error, Result};

/// Limits the large responses that are in memory at once. An object can be megabytes of JSON, and its owner can make us
/// read it often.
static LARGE_ANSWERS: Semaphore = Semaphore::const_new(2);
/// An ordinary object is smaller, and never waits behind a large one.
const LARGE: usize = 128 << 10;

pub async fn send<T: DeserializeOwned>(client: &Client, request: Request<Vec<u8>>) -> Result<T> {
    let (head, body) = client.send(request.map(Into::into)).await?.into_parts();
    let (mut pieces, mut bytes, mut permit) = (body.into_data_stream(), Vec::new(), None);
    while let Some(piece) = pieces.try_next().await? {
        if bytes.len() + piece.len() > LARGE && permit.is_none() {
            permit = Some(LARGE_ANSWERS.acquire().await);
        }
        bytes.extend_from_slice(&piece);
    }
    if head.status.is_success() {
        return Ok(serde_json::from_slice(&bytes)?);
    }
    let plain = || core::Status::failure(&head.status.to_string(), "").with_code(head.status.as_u16());
    Err(Error::Refused(Box::new(serde_json::from_slice(&bytes).unwrap_or_else(|_| plain()))))
}
