//! Reads a request's body within limits of size, time and memory.

use std::time::Duration;

use actix_web::{
    HttpRequest,
    http::{StatusCode, header::CONTENT_LENGTH},
    web::{Bytes, Payload},
};
use tokio::sync::Semaphore;

const DEADLINE: Duration = Duration::from_secs(5);
/// Nearly every body is smaller, and never waits.
const LARGE: usize = 64 << 10;
/// Bounds the memory that bodies in transit can take.
static LARGE_BODIES: Semaphore = Semaphore::const_new(8);

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("the body is larger than the limit of {} KiB", .0 >> 10)]
    TooLarge(usize),
    #[error("the body did not arrive within 5 s")]
    TooSlow,
    #[error("the body was cut short")]
    Broken,
}

impl Error {
    pub fn status(&self) -> StatusCode {
        match self {
            Self::TooLarge(_) => StatusCode::PAYLOAD_TOO_LARGE,
            Self::TooSlow => StatusCode::REQUEST_TIMEOUT,
            Self::Broken => StatusCode::BAD_REQUEST,
        }
    }
}

pub async fn read(request: &HttpRequest, payload: Payload, limit: usize) -> Result<Bytes, Error> {
    let declared =
        request.headers().get(CONTENT_LENGTH).and_then(|length| length.to_str().ok()?.parse::<usize>().ok());
    if declared.is_some_and(|length| length > limit) {
        return Err(Error::TooLarge(limit));
    }
    let receive = async {
        let _permit =
            if declared.unwrap_or(limit) > LARGE { LARGE_BODIES.acquire().await.ok() } else { None };
        payload.to_bytes_limited(limit).await.map_err(|_| Error::TooLarge(limit))?.map_err(|_| Error::Broken)
    };
    tokio::time::timeout(DEADLINE, receive).await.map_err(|_| Error::TooSlow)?
}
