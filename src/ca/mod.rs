//! Every decision about a CA. There is no async code, clock, file or client here, and [`crate::rotation`] does the I/O.
//!
//! ```text
//! a replica starts ─▶ recovery ─┐
//!                               ├─▶ Stored, which is written whole ─▶ every replica signs by it
//! the leader's Facts ─▶ decide ─┤
//! `ca rotate` ────────▶ orders ─┘
//! ```

pub mod deadline;
mod decide;
mod format;
pub mod goal;
pub mod holdup;
mod import;
mod material;
pub mod notes;
pub mod orders;
pub mod recovery;
pub mod rotation;
mod state;
mod stored;
pub mod supplied;
mod withdrawn;

pub use decide::{CaChange, CaFacts, Offer, decide, in_care_of, needs_intermediate};
pub use material::Material;
pub use state::{Ca, CaSigner, HeldKey, NextSigner, Retiring, SignerSource, StepCaAccess};
pub use stored::Stored;
