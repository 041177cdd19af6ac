//! What every replica keeps up to date, whether it leads or not.

pub mod addresses;
pub mod discovery;
pub mod limit_ranges;
pub mod supplied_tls;
