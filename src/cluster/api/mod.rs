//! How the API server is called, whatever the kind of object.

pub mod backoff;
pub mod client;
pub mod fields;
pub mod index;
pub mod patch;
pub mod raw;
pub mod shape;
pub mod watch;
