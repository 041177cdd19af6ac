//! Every decision about a CA. There is no async code, clock, file or client here.

mod format;
pub mod notes;
pub mod rotation;
mod state;

pub use format::UNUSED_PREFIX;
pub use state::{Ca, CaSigner, HeldKey, KeySource, Next, Retiring, StepCaAccess};
