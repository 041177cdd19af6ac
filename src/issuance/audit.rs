//! The audit record of one request for a certificate, with the same fields for every kind of requester.

use std::net::IpAddr;

use tracing::{Level, event};

use super::{ErrorKind, IssuanceError};
use crate::{
    pki::{Cert, PodRef},
    telemetry::metrics,
    text::{cut, message},
};

#[derive(Default)]
pub struct AuditRecord {
    pub(super) credential: &'static str,
    /// The requesting pod. Its UID is empty if the credential has none and the pod was not found.
    pub pod: Option<PodRef>,
    /// The Service that the certificate is for, with its namespace.
    pub service: Option<String>,
    /// The Secret that the certificate goes to, with its namespace.
    pub secret: Option<String>,
    pub csr: Option<String>,
    /// The UID of the Service, the Secret or the CSR that asks.
    pub uid: Option<String>,
    pub user: Option<String>,
    pub service_account: Option<String>,
    pub source: Option<IpAddr>,
    pub presented_serial: Option<String>,
    /// The names that were issued, or else the names that were requested, as far as they are known.
    pub names: Option<String>,
    /// The serial number of the certificate that the pod's record showed before this request.
    pub previous_serial: Option<String>,
    /// Whether the caller can cause any number of such refusals, as with a credential that was refused before.
    pub(super) is_repeat: bool,
}

impl AuditRecord {
    /// Whether the caller is unauthenticated, in which case anyone can cause such records.
    pub(super) fn is_anonymous(&self) -> bool {
        self.pod.is_none() && self.uid.is_none() && self.user.is_none()
    }

    /// A record that is `muted` shows only at the level `debug`.
    pub(super) fn finish(&self, result: Result<&[Cert], &IssuanceError>, muted: bool) {
        let outcome = match result {
            Ok(_) => "issued",
            Err(error) if error.kind == ErrorKind::Unavailable => "error",
            Err(_) => "refused",
        };
        metrics::issuance(self.credential, outcome);

        let leaf = result.ok().and_then(<[_]>::first);
        macro_rules! log {
            ($level:expr, $message:literal) => {
                event!(
                    $level,
                    audit = true,
                    outcome,
                    credential = self.credential,
                    pod = self.pod.as_ref().map(ToString::to_string).unwrap_or_default(),
                    pod_uid = self.pod.as_ref().map_or("", |pod| &pod.uid),
                    service = self.service.as_deref().unwrap_or_default(),
                    secret = self.secret.as_deref().unwrap_or_default(),
                    csr = self.csr.as_deref().unwrap_or_default(),
                    uid = self.uid.as_deref().unwrap_or_default(),
                    user = self.user.as_deref().unwrap_or_default(),
                    service_account = self.service_account.as_deref().unwrap_or_default(),
                    source = self.source.map(|address| address.to_canonical().to_string()).unwrap_or_default(),
                    names = %cut(self.names.as_deref().unwrap_or_default(), 32 << 10),
                    serial = leaf.map(Cert::serial).unwrap_or_default(),
                    presented_serial = self.presented_serial.as_deref().unwrap_or_default(),
                    previous_serial = self.previous_serial.as_deref().unwrap_or_default(),
                    not_after = leaf.map(|leaf| leaf.not_after.to_string()).unwrap_or_default(),
                    reason = result.err().map(message).unwrap_or_default(),
                    $message
                )
            };
        }
        match outcome {
            _ if muted => log!(Level::DEBUG, "refused a certificate"),
            "issued" => log!(Level::INFO, "issued a certificate"),
            "refused" => log!(Level::INFO, "refused a certificate"),
            _ => log!(Level::WARN, "could not issue a certificate"),
        }
    }
}
