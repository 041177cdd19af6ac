//! Reads a request's body within limits of size and time, and of the memory that all bodies take together.

use std::{ops::Deref, time::Duration};

use actix_web::{
    HttpRequest,
    http::{
        StatusCode,
        header::{CONTENT_LENGTH, HeaderMap, TRANSFER_ENCODING},
    },
    web::Payload,
};
use futures::StreamExt;
use memmap2::MmapMut;
use tokio::{
    sync::SemaphorePermit,
    time::{Instant, sleep_until, timeout, timeout_at},
};

use super::{
    budget::Budget,
    connection::{ALLOWANCE, Connection, GRACE},
};

const DEADLINE: Duration = Duration::from_secs(5);
/// An upload that is slower than this loses its share of the memory if someone else is waiting for it.
const MIN_BYTES_PER_MILLISECOND: usize = 2000;
/// A body of up to this size fits in the connection's own allowance, and never waits for memory.
const FREE: usize = ALLOWANCE / 2;

/// The memory for a listener's bodies. Each size class has its own, so that no body waits behind much larger ones.
pub struct Bodies {
    classes: Vec<(SizeClass, Budget)>,
}

#[derive(Clone, Copy)]
pub struct SizeClass {
    pub largest: usize,
    pub memory: usize,
    /// How long a body may wait for memory before its connection can be evicted to free a slot.
    pub patience: Duration,
}

impl SizeClass {
    pub const fn new(largest: usize, memory: usize) -> Self {
        Self { largest, memory, patience: GRACE }
    }
}

/// A request body, which holds its share of the memory until it is dropped.
pub struct Body<'a> {
    buffer: Buffer,
    length: usize,
    _share: Option<SemaphorePermit<'a>>,
}

enum Buffer {
    Heap(Vec<u8>),
    /// The buffer for a large body. The allocator would keep large blocks, but a mapping goes back to the system.
    Mapped(MmapMut),
}

#[derive(Debug, thiserror::Error)]
pub enum BodyError {
    #[error("the body is larger than the limit of {} KiB", .0 >> 10)]
    TooLarge(usize),
    #[error("the body did not arrive within 5 s, or stalled while other requests were waiting")]
    TooSlow,
    #[error("the body was cut short")]
    Broken,
    #[error("too many large requests are under way; try again")]
    Busy,
}

impl BodyError {
    pub fn status(&self) -> StatusCode {
        match self {
            Self::TooLarge(_) => StatusCode::PAYLOAD_TOO_LARGE,
            Self::TooSlow => StatusCode::REQUEST_TIMEOUT,
            Self::Broken => StatusCode::BAD_REQUEST,
            Self::Busy => StatusCode::TOO_MANY_REQUESTS,
        }
    }
}

impl Bodies {
    /// `classes` must be in order of size, smallest first.
    pub fn new(classes: &[SizeClass]) -> Self {
        Self { classes: classes.iter().map(|class| (*class, Budget::new(class.memory))).collect() }
    }

    /// Reads the body. The wait for memory ends at `deadline`.
    pub async fn read(
        &self,
        request: &HttpRequest,
        mut payload: Payload,
        deadline: Instant,
    ) -> Result<Body<'_>, BodyError> {
        let connection = Connection::of(request).ok_or(BodyError::Broken)?;
        let limit = self.classes.last().map_or(0, |(class, _)| class.largest);
        let chunked = request.headers().contains_key(TRANSFER_ENCODING).then_some(limit);
        let size = chunked.or(declared_length(request.headers())).unwrap_or(0);
        let (class, budget) =
            self.classes.iter().find(|(class, _)| size <= class.largest).ok_or(BodyError::TooLarge(limit))?;

        connection.set_evictable_from(Some(Instant::now() + class.patience));
        let share = match size {
            ..=FREE => None,
            _ => Some(timeout_at(deadline, budget.take(size)).await.ok().flatten().ok_or(BodyError::Busy)?),
        };
        let buffer = if size > 64 << 10 {
            Buffer::Mapped(MmapMut::map_anon(size).map_err(|_| BodyError::Busy)?)
        } else {
            Buffer::Heap(vec![0; size])
        };
        let mut body = Body { buffer, length: 0, _share: share };
        // The framing of a chunked body takes some room too.
        connection.allow(size + chunked.map_or(0, |limit| limit / 8));

        let started = Instant::now();
        let receive = async {
            loop {
                let stalled_at =
                    started + GRACE + Duration::from_millis((body.length / MIN_BYTES_PER_MILLISECOND) as u64);
                connection.set_evictable_from(Some(stalled_at));
                let chunk = tokio::select! {
                    biased;
                    chunk = payload.next() => chunk,
                    () = async { sleep_until(stalled_at).await; budget.contended().await; connection.drained().await }, if size > FREE => return Err(BodyError::TooSlow),
                };
                let Some(chunk) = chunk else { return Ok(()) };
                body.append(&chunk.map_err(|_| BodyError::Broken)?).ok_or(BodyError::TooLarge(limit))?;
            }
        };
        timeout(DEADLINE, receive).await.map_err(|_| BodyError::TooSlow)??;
        connection.set_evictable_from(None);
        Ok(body)
    }
}

impl Body<'_> {
    fn append(&mut self, chunk: &[u8]) -> Option<()> {
        let buffer = match &mut self.buffer {
            Buffer::Heap(bytes) => &mut bytes[..],
            Buffer::Mapped(bytes) => &mut bytes[..],
        };
        buffer.get_mut(self.length..self.length + chunk.len())?.copy_from_slice(chunk);
        self.length += chunk.len();
        Some(())
    }
}

impl Deref for Body<'_> {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        match &self.buffer {
            Buffer::Heap(bytes) => &bytes[..self.length],
            Buffer::Mapped(bytes) => &bytes[..self.length],
        }
    }
}

pub(super) fn declared_length(headers: &HeaderMap) -> Option<usize> {
    headers.get(CONTENT_LENGTH)?.to_str().ok()?.parse().ok()
}
