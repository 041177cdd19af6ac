//! TLS files that the user supplies, loaded at start and again when they change.

use std::{
    convert::Infallible,
    path::{Path, PathBuf},
    time::Duration,
};

use tokio::sync::watch;
use tracing::{info, warn};

use crate::{
    https::tls::{self, ServerTls},
    pki::{Cert, Name, PkiError, PrivateKey},
    telemetry::metrics,
};

/// Polling sees every way of replacing a file, the kubelet's swap of symlinks included.
const POLL: Duration = Duration::from_secs(1);

#[derive(Debug, thiserror::Error)]
pub enum SuppliedTlsError {
    #[error("{}: {source}", .path.display())]
    Read { path: PathBuf, source: std::io::Error },
    #[error(transparent)]
    Pem(#[from] PkiError),
    #[error("{} is not valid for `{name}` under {}: {source}", .cert.display(), .ca.display())]
    Invalid { cert: PathBuf, name: Name, ca: PathBuf, source: Box<rustls::Error> },
    #[error("{} is not the key of {}", .key.display(), .cert.display())]
    WrongKey { key: PathBuf, cert: PathBuf, source: rustls::Error },
    #[error("{}: {source}", .path.display())]
    ClientCa { path: PathBuf, source: rustls::Error },
}

pub struct ServingFiles {
    pub ca: PathBuf,
    pub cert: PathBuf,
    pub key: PathBuf,
    /// What the API server will expect in the certificate.
    pub name: Name,
}

impl ServingFiles {
    pub fn load(&self, tls: &ServerTls, roots: &watch::Sender<Vec<Cert>>) -> Result<(), SuppliedTlsError> {
        let (ca, chain) = (read_certs(&self.ca)?, read_certs(&self.cert)?);
        let key =
            PrivateKey::from_pem(&read(&self.key)?).map_err(|error| error.within(self.key.display()))?;
        tls::verify_server(&chain, &ca, &self.name).map_err(|source| SuppliedTlsError::Invalid {
            cert: self.cert.clone(),
            name: self.name.clone(),
            ca: self.ca.clone(),
            source: Box::new(source),
        })?;
        tls.present(&chain, &key).map_err(|source| SuppliedTlsError::WrongKey {
            key: self.key.clone(),
            cert: self.cert.clone(),
            source,
        })?;
        metrics::expiry("serving_leaf", chain.first().map(|leaf| leaf.not_after));
        roots.send_replace(ca);
        Ok(())
    }

    pub async fn reload(&self, tls: &ServerTls, roots: &watch::Sender<Vec<Cert>>) -> Infallible {
        on_change(&[&self.ca, &self.cert, &self.key], || self.load(tls, roots)).await
    }
}

pub fn load_client_ca(path: &Path, tls: &ServerTls) -> Result<(), SuppliedTlsError> {
    tls.trust_clients_of(&read_certs(path)?, &[])
        .map_err(|source| SuppliedTlsError::ClientCa { path: path.into(), source })
}

pub async fn reload_client_ca(path: &Path, tls: &ServerTls) -> Infallible {
    on_change(&[path], || load_client_ca(path, tls)).await
}

pub fn read_certs(path: &Path) -> Result<Vec<Cert>, SuppliedTlsError> {
    Ok(Cert::all_from_pem(&read(path)?).map_err(|error| error.within(path.display()))?)
}

/// Tries until it works, since a set of files can be caught half replaced, or not be valid yet.
async fn on_change(paths: &[&Path], load: impl Fn() -> Result<(), SuppliedTlsError>) -> Infallible {
    let (mut loaded, mut refused) = (None, None);
    loop {
        let contents = Some(paths.iter().map(|path| read(path).ok()).collect::<Vec<_>>());
        if contents != loaded {
            match load() {
                Ok(()) => {
                    info!(?paths, "loaded TLS files");
                    loaded = contents;
                }
                Err(error) if contents != refused => {
                    warn!("{error}; the previous files stay in use");
                    refused = contents;
                }
                Err(_) => {}
            }
        }
        tokio::time::sleep(POLL).await;
    }
}

fn read(path: &Path) -> Result<Vec<u8>, SuppliedTlsError> {
    std::fs::read(path).map_err(|source| SuppliedTlsError::Read { path: path.into(), source })
}
