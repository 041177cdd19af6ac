//! How the API server is called, whatever the kind of object.

pub mod backoff;
pub mod client;
pub mod error;
pub mod fields;
pub mod index;
pub mod pager;
pub mod patch;
pub mod shape;
pub mod watch;

use std::fmt::Debug;

use kube::Resource;
use serde::de::DeserializeOwned;

/// A kind of object that can be watched.
pub trait Watchable: Resource<DynamicType = ()> + Clone + Debug + DeserializeOwned + Send + 'static {}

impl<K: Resource<DynamicType = ()> + Clone + Debug + DeserializeOwned + Send + 'static> Watchable for K {}
