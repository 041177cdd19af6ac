//! Gives freed memory back to the system.

use std::{convert::Infallible, time::Duration};

/// Releases freed memory. The allocator does that by itself only while a thread allocates, and only for that thread.
pub fn release() {
    mimalloc::collect(true);
}

/// After a flood a listener's thread may fall idle, so each thread that can take much memory runs this.
pub async fn release_regularly() -> Infallible {
    loop {
        tokio::time::sleep(Duration::from_secs(5)).await;
        release();
    }
}
