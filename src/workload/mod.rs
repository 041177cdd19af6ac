//! What a team asks for in its annotations, whether it may have that, and what it is told of the outcome.

pub mod annotations;
pub mod consumer;
mod file_options;
pub mod metadata;
pub mod pod;
pub mod record;
pub mod secret;
pub mod state;
