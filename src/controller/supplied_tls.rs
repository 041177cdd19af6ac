//! TLS files that the user supplies, loaded at start and again when they change.

use std::{
    convert::Infallible,
    path::{Path, PathBuf},
    time::Duration,
};

use tokio::sync::watch;
use tracing::{info, warn};

use crate::{
    cluster::{Error, Result},
    https::tls::{self, ServerTls},
    pki::{Cert, Name, PrivateKey},
    telemetry::metrics,
};

/// Polling sees every way of replacing a file, the kubelet's swap of symlinks included.
const POLL: Duration = Duration::from_secs(1);

pub struct ServingFiles {
    pub ca: PathBuf,
    pub cert: PathBuf,
    pub key: PathBuf,
    /// What the API server will expect in the certificate.
    pub name: Name,
}

impl ServingFiles {
    pub fn load(&self, tls: &ServerTls, roots: &watch::Sender<Vec<Cert>>) -> Result<()> {
        let (ca, chain) = (read_certs(&self.ca)?, read_certs(&self.cert)?);
        let key =
            PrivateKey::from_pem(&read(&self.key)?).map_err(|error| error.within(self.key.display()))?;
        let cert = self.cert.display();
        tls::verify_server(&chain, &ca, &self.name).map_err(|error| {
            Error::Unusable(format!(
                "{cert} is not valid for `{}` under {}: {error}",
                self.name,
                self.ca.display()
            ))
        })?;
        tls.present(&chain, &key)
            .map_err(|_| Error::Unusable(format!("{} is not the key of {cert}", self.key.display())))?;
        chain.iter().take(1).for_each(|leaf| metrics::expiry("serving_leaf", leaf.not_after));
        roots.send_replace(ca);
        Ok(())
    }

    pub async fn reload(&self, tls: &ServerTls, roots: &watch::Sender<Vec<Cert>>) -> Infallible {
        on_change(&[&self.ca, &self.cert, &self.key], || self.load(tls, roots)).await
    }
}

pub fn load_client_ca(path: &Path, tls: &ServerTls) -> Result<()> {
    tls.trust_clients_of(&read_certs(path)?)
        .map_err(|error| Error::Unusable(format!("{}: {error}", path.display())))
}

pub async fn reload_client_ca(path: &Path, tls: &ServerTls) -> Infallible {
    on_change(&[path], || load_client_ca(path, tls)).await
}

pub fn read_certs(path: &Path) -> Result<Vec<Cert>> {
    Ok(Cert::all_from_pem(&read(path)?).map_err(|error| error.within(path.display()))?)
}

/// Tries until it works, since a set of files can be caught half replaced, or not be valid yet.
async fn on_change(paths: &[&Path], load: impl Fn() -> Result<()>) -> Infallible {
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

fn read(path: &Path) -> Result<Vec<u8>> {
    std::fs::read(path).map_err(|error| Error::Unusable(format!("{}: {error}", path.display())))
}
