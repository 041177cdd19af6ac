//! The enrollment volume, which the kubelet keeps current: the token, the trust bundle and the pod's annotations.

use std::{fs, io, net::IpAddr, path::Path};

use secrecy::SecretString;

use super::{Settings, credentials::Expected};
use crate::{
    config::BaseUrl,
    pki::{Cert, Name, sha256_hex},
    wellknown::{
        ADDITIONAL_ROOTS_KEY, ANNOTATIONS_FILE, AUTHORITY_IP_URL_KEY, AUTHORITY_URL_KEY, BUNDLE_KEY,
        CONFIRM_KEY, STEP_CA_URL_KEY, TOKEN_KEY,
    },
    workload::{annotations, pod::POD_IPS, record::Issued},
};

/// Where to ask for a certificate.
pub struct Endpoints {
    /// The operator's URL from the trust bundle, followed by the URL that it had when the pod was created.
    pub authorities: Vec<BaseUrl>,
    /// If set, the one-time token and the current certificate go to step-ca instead of the operator.
    pub step_ca: Option<BaseUrl>,
}

impl Settings {
    pub(super) fn bundle(&self) -> Vec<Cert> {
        self.projected_certs(BUNDLE_KEY)
    }

    pub(super) fn asks_to_confirm(&self) -> bool {
        self.projected(CONFIRM_KEY).is_ok()
    }

    pub(super) fn additional_roots(&self) -> Vec<Cert> {
        self.projected_certs(ADDITIONAL_ROOTS_KEY)
    }

    pub(super) fn service_account_token(&self) -> io::Result<SecretString> {
        self.projected(TOKEN_KEY).map(|token| token.trim().into())
    }

    pub(super) fn expected(&self) -> Expected {
        Expected::read(&self.enrollment_dir, &self.pod_ips)
    }

    pub(super) fn record_lacks(&self, leaf: &Cert) -> bool {
        self.projected(ANNOTATIONS_FILE)
            .is_ok_and(|file| !value(&file, annotations::CERTIFICATE).contains(&leaf.serial()))
    }

    /// The serial number on the pod's record, if that certificate is later than `leaf`.
    pub(super) fn recorded_after(&self, leaf: &Cert) -> Option<String> {
        let file = self.projected(ANNOTATIONS_FILE).ok()?;
        let record: String = serde_json::from_str(value(&file, annotations::CERTIFICATE)).ok()?;
        let Issued { serial, not_before, .. } = serde_json::from_str(&record).ok()?;
        (not_before > Some(leaf.not_before)).then_some(serial)
    }

    pub(super) fn endpoints(&self) -> Endpoints {
        let at_creation = self.authority_url.as_ref().unwrap_or(&self.ca_url);
        let key =
            if matches!(at_creation.host, Name::Ip(_)) { AUTHORITY_IP_URL_KEY } else { AUTHORITY_URL_KEY };
        let published =
            self.projected(key).ok().and_then(|url| url.parse().ok()).filter(|url| url != at_creation);
        // Once the issuer has changed, the old step-ca may still answer, but nobody trusts it.
        let is_still_the_issuer =
            || self.projected(STEP_CA_URL_KEY).ok().is_none_or(|url| url == self.ca_url.as_str());
        Endpoints {
            authorities: published.into_iter().chain([at_creation.clone()]).collect(),
            step_ca: (self.ca_url != *at_creation && is_still_the_issuer()).then(|| self.ca_url.clone()),
        }
    }

    fn projected_certs(&self, name: &str) -> Vec<Cert> {
        self.projected(name).ok().and_then(|pem| Cert::all_from_pem(pem.as_bytes()).ok()).unwrap_or_default()
    }

    fn projected(&self, name: &str) -> io::Result<String> {
        fs::read_to_string(self.enrollment_dir.join(name))
    }
}

/// The kubelet writes one `key="value"` on each line. The value is returned with its quotes.
fn value<'a>(file: &'a str, key: &str) -> &'a str {
    file.lines().find_map(|line| line.strip_prefix(key)?.strip_prefix('=')).unwrap_or_default()
}

impl Expected {
    pub fn read(enrollment_dir: &Path, pod_ips: &[IpAddr]) -> Self {
        let Ok(file) = fs::read_to_string(enrollment_dir.join(ANNOTATIONS_FILE)) else {
            return Self { request: None, addresses: pod_ips.to_vec() };
        };
        let value = |key| value(&file, key);
        Self {
            request: Some(sha256_hex(annotations::REQUEST.map(value).join("\n").as_bytes())),
            addresses: if value(annotations::SANS).contains(POD_IPS) { pod_ips.to_vec() } else { Vec::new() },
        }
    }
}
