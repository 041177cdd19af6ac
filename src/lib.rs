mod apiserver_config;
mod config;
mod inject;
mod policy;
mod pki;
mod token;
mod wellknown;
