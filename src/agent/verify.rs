//! Checks that the app serves the certificate that is in its files.

use std::{
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
    time::Duration,
};

use jiff::Timestamp;
use rustls::pki_types::ServerName;
use tokio::{net::TcpStream, time::timeout};

use super::credentials::Credentials;
use crate::{
    https::{client, client::HttpsError, step::FailureKind},
    pki::Cert,
};

const CONNECT_DEADLINE: Duration = Duration::from_secs(2);

#[derive(Debug, thiserror::Error)]
pub enum VerifyError {
    #[error("port {0} is closed, so the app's certificate can't be checked")]
    Closed(u16),
    #[error("port {port} speaks no TLS, so the app's certificate can't be checked: {source}")]
    NotTls { port: u16, source: HttpsError },
    #[error(
        "port {port} serves the certificate with serial {}, which expires at {}, and not the one in the pod's files; make the app reload them",
        .served.serial(), .served.not_after
    )]
    Other { port: u16, served: Box<Cert> },
}

/// Follows the app from one certificate to the next.
#[derive(Default)]
pub struct Verifier {
    /// The serial number of the last of our certificates that the app was seen to serve.
    pub served: Option<String>,
    behind_since: Option<Timestamp>,
}

impl VerifyError {
    pub fn kind(&self) -> FailureKind {
        match self {
            Self::Closed(_) => FailureKind::PortClosed,
            Self::NotTls { .. } => FailureKind::PortNotTls,
            Self::Other { .. } => FailureKind::NotServed,
        }
    }
}

impl Verifier {
    /// Connects unless the app has been seen with this certificate. A problem is returned only once the app has had time
    /// to start or to reload. That time does not start over with a renewal, so an app that never reloads stays reported.
    pub async fn check(
        &mut self,
        port: u16,
        pod_ips: &[IpAddr],
        current: &Credentials,
    ) -> Result<(), VerifyError> {
        let serial = Some(current.leaf.serial());
        if self.served == serial {
            return Ok(());
        }
        let Err(problem) = compare(port, pod_ips, current).await else {
            *self = Self { served: serial, behind_since: None };
            return Ok(());
        };
        let now = Timestamp::now();
        if now < *self.behind_since.get_or_insert(now) + patience(&current.leaf) {
            Ok(())
        } else {
            Err(problem)
        }
    }
}

/// A twentieth of the lifetime, between ten seconds and a minute.
fn patience(leaf: &Cert) -> Duration {
    let twentieth = leaf.not_after.duration_since(leaf.at_age(0.95)).unsigned_abs();
    twentieth.clamp(Duration::from_secs(10), Duration::from_mins(1))
}

async fn compare(port: u16, pod_ips: &[IpAddr], current: &Credentials) -> Result<(), VerifyError> {
    let (stream, address) = connect(port, pod_ips).await.ok_or(VerifyError::Closed(port))?;
    // A server with several certificates chooses by the name that it is asked for.
    let names =
        current.leaf.subject().sans.into_iter().flat_map(|name| ServerName::try_from(name.to_string()));
    let name = names.min_by_key(|name| !matches!(name, ServerName::DnsName(_))).unwrap_or(address.into());
    let served = async {
        Ok(Cert::from_der(client::served_certificate(stream, name, (&current.chain, &current.key)).await?)?)
    };
    let served = served.await.map_err(|source| VerifyError::NotTls { port, source })?;
    if served == current.leaf { Ok(()) } else { Err(VerifyError::Other { port, served: served.into() }) }
}

/// An app may listen on loopback alone, or on the pod's address alone.
async fn connect(port: u16, pod_ips: &[IpAddr]) -> Option<(TcpStream, IpAddr)> {
    for &address in [Ipv4Addr::LOCALHOST.into(), Ipv6Addr::LOCALHOST.into()].iter().chain(pod_ips) {
        if let Ok(Ok(stream)) =
            timeout(CONNECT_DEADLINE, TcpStream::connect(SocketAddr::new(address, port))).await
        {
            return Some((stream, address));
        }
    }
    None
}
