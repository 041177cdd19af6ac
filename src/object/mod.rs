//! Decodes the parts of Kubernetes objects that the decisions need.

pub mod narrow;
pub mod quantity;
