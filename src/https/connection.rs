//! What one connection may cost: how much is read from it, and how long it may keep others waiting.
//!
//! actix would buffer a few hundred KiB for each connection before a handler has seen any of it. So a
//! connection gets a small allowance, and more only once [`super::body`] has budgeted for it.

use std::{
    cell::Cell,
    io,
    pin::Pin,
    rc::Rc,
    task::{Context, Poll, Waker, ready},
    time::Duration,
};

use actix_web::HttpRequest;
use jiff::Timestamp;
use tokio::{
    io::{AsyncRead, AsyncWrite, ReadBuf},
    time::{Instant, sleep, sleep_until},
};

use super::budget::Budget;
use crate::pki::Cert;

/// This leaves room for the headers and body of nearly every request.
pub const ALLOWANCE: usize = 16 << 10;
/// How long a client may stall while others wait. A normal one needs only a few round trips.
pub const GRACE: Duration = Duration::from_millis(500);
/// The grace period between requests. Closing a connection just as the API server reuses it
/// fails that admission, so one that is in regular use is left alone.
const IDLE_GRACE: Duration = Duration::from_secs(3);

pub struct Connection {
    client_certificate: Option<Cert>,
    /// The bytes that have been read for the current request.
    bytes_read: Cell<usize>,
    allowance: Cell<usize>,
    reader: Cell<Option<Waker>>,
    /// Whether the socket had data when it was last read.
    is_sending: Cell<bool>,
    /// When the connection may be closed to free its slot. `None` while the client is waiting for us.
    evictable_from: Cell<Option<Instant>>,
}

impl Connection {
    pub fn of(request: &HttpRequest) -> Option<&Rc<Self>> {
        request.conn_data()
    }

    pub fn new(client_certificate: Option<Cert>) -> Self {
        Self {
            client_certificate,
            bytes_read: Cell::new(0),
            allowance: Cell::new(ALLOWANCE),
            reader: Cell::new(None),
            is_sending: Cell::new(false),
            evictable_from: Cell::new(Some(Instant::now() + GRACE)),
        }
    }

    /// The certificate that the handshake verified. A connection can outlive it, so expiry is checked again.
    pub fn client_certificate(&self) -> Option<&Cert> {
        self.client_certificate.as_ref().filter(|cert| cert.not_after >= Timestamp::now())
    }

    /// Lets the request have `bytes` more than the usual allowance.
    pub fn allow(&self, bytes: usize) {
        self.allowance.set(ALLOWANCE + bytes);
        if let Some(reader) = self.reader.take() {
            reader.wake();
        }
    }

    /// Returns once we have read all that the client has sent. Until then, a delay is not the client's fault.
    pub async fn drained(&self) {
        while self.is_sending.get() {
            sleep(GRACE / 10).await;
        }
    }

    /// From `time` on, the connection is closed if another one needs its slot.
    pub fn set_evictable_from(&self, time: Option<Instant>) {
        self.evictable_from.set(time);
    }

    /// Returns whether the connection can take another request. It can't if more was read than this
    /// one's `size`, as the surplus would pile up in a buffer that no budget covers.
    pub fn finish_request(&self, size: usize) -> bool {
        let is_reusable = self.bytes_read.get() <= size;
        if is_reusable {
            self.bytes_read.set(0);
            self.allow(0);
        }
        self.evictable_from.set(Some(Instant::now() + IDLE_GRACE));
        is_reusable
    }

    /// Returns when the connection should make way for one that is waiting for `slots`.
    pub async fn evicted(&self, slots: &Budget) {
        loop {
            slots.contended().await;
            match self.evictable_from.get() {
                Some(time) if time <= Instant::now() => return,
                // The next request may bring that time forward.
                Some(time) => sleep_until(time.min(Instant::now() + GRACE)).await,
                None => sleep(GRACE).await,
            }
        }
    }
}

/// A stream that is read only as far as its connection's allowance.
pub struct Metered<S> {
    stream: S,
    pub connection: Rc<Connection>,
    /// The bytes that have been read since the last pause.
    burst: usize,
}

impl<S> Metered<S> {
    pub fn new(stream: S, connection: Rc<Connection>) -> Self {
        Self { stream, connection, burst: 0 }
    }
}

impl<S: AsyncRead + Unpin> AsyncRead for Metered<S> {
    fn poll_read(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let Self { stream, connection, burst } = self.get_mut();
        let left = connection.allowance.get().saturating_sub(connection.bytes_read.get());
        if left == 0 {
            connection.reader.set(Some(context.waker().clone()));
            return Poll::Pending;
        }
        // The pause makes actix hand on what it has, so that its buffer never grows.
        if *burst >= ALLOWANCE {
            *burst = 0;
            context.waker().wake_by_ref();
            return Poll::Pending;
        }
        let mut part = ReadBuf::new(buffer.initialize_unfilled_to(left.min(buffer.remaining())));
        let polled = Pin::new(stream).poll_read(context, &mut part);
        connection.is_sending.set(polled.is_ready());
        ready!(polled)?;
        let count = part.filled().len();
        buffer.advance(count);
        connection.bytes_read.update(|read| read + count);
        *burst += count;
        Poll::Ready(Ok(()))
    }
}

impl<S: AsyncWrite + Unpin> AsyncWrite for Metered<S> {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.burst = 0;
        Pin::new(&mut self.stream).poll_write(context, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(context)
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;

    use super::*;

    #[test]
    fn reads_no_more_than_its_allowance_and_is_not_reused_after_a_surplus() {
        let connection = Rc::new(Connection::new(None));
        let sent = vec![0; 3 * ALLOWANCE];
        let mut stream = Metered::new(&sent[..], connection.clone());
        let mut drain = || {
            let mut bytes = vec![0; sent.len()];
            let mut buffer = ReadBuf::new(&mut bytes);
            for _ in 0..100 {
                std::future::poll_fn(|cx| Pin::new(&mut stream).poll_read(cx, &mut buffer)).now_or_never();
            }
            buffer.filled().len()
        };
        assert_eq!(drain(), ALLOWANCE);
        connection.allow(100);
        assert_eq!(drain(), 100);
        assert!(connection.finish_request(ALLOWANCE + 100));
        assert_eq!(drain(), ALLOWANCE);
        assert!(!connection.finish_request(ALLOWANCE - 1));
    }
}
