mod pki;
mod token;
mod wellknown;
