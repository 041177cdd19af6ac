//! Follows a CA's Secret, asks the sources, and takes the steps that [`crate::ca`] decides on.

pub mod additional_roots;
pub mod follow;
pub mod in_use;
pub mod leader;
pub mod listener_cert;
pub mod open;
pub mod sources;
