//! Which CertificateSigningRequests are ours, and whether one deserves a certificate.
//! The annotations only say where the result goes; what authorises it is who asked for what.

use std::time::Duration;

use k8s_openapi::api::certificates::v1::CertificateSigningRequestSpec;
use kube::core::ObjectMeta;

use super::{Rules, names::Claimant, value_of};
use crate::{
    pki::{Csr, MAX_SANS, Name, Purpose, Subject},
    wellknown::{is_dns_label, is_object_name},
};

const SECRET_NAME: &str = "quarks.cloudfoundry.org/cert-secret-name";
const NAMESPACE: &str = "quarks.cloudfoundry.org/quarks-secret-namespace";
const MONITORED_ID: &str = "quarks.cloudfoundry.org/monitored-id";
const OWNER_NAME: &str = "quarks.cloudfoundry.org/quarks-secret-name";

/// Where the certificate goes. Every name in it is safe to put into a URL.
#[derive(Debug)]
pub struct Route {
    pub namespace: String,
    pub secret: String,
    pub key_secret: String,
    pub owner: Option<String>,
}

/// A request that passed every check of its contents.
#[derive(Debug)]
pub struct Sound {
    pub csr: Csr,
    pub subject: Subject,
    pub lifetime: Duration,
    pub purpose: Purpose,
}

pub fn is_owned(csr: &ObjectMeta, monitored_id: &str) -> bool {
    csr.annotations.as_ref().is_some_and(|annotations| {
        [SECRET_NAME, NAMESPACE].iter().all(|key| annotations.contains_key(*key))
            && annotations.get(MONITORED_ID).is_some_and(|id| id == monitored_id)
    })
}

impl Route {
    pub fn of(csr: &ObjectMeta) -> Result<Self, String> {
        let read = |key: &str, valid: fn(&str) -> bool| {
            let value = value_of(csr.annotations.as_ref(), key).unwrap_or_default();
            valid(value)
                .then(|| value.to_owned())
                .ok_or_else(|| format!("the annotation {key} is `{value:.80}`, which is not a valid name"))
        };
        let key_secret = format!("{}-csr-private-key", csr.name.as_deref().unwrap_or_default());
        if !is_object_name(&key_secret) {
            return Err("the CSR's name can't be part of a Secret's name; use lower-case letters, digits, `-` and `.`".into());
        }
        let route = Self {
            namespace: read(NAMESPACE, is_dns_label)?,
            secret: read(SECRET_NAME, is_object_name)?,
            owner: value_of(csr.annotations.as_ref(), OWNER_NAME)
                .map(|_| read(OWNER_NAME, is_object_name))
                .transpose()?,
            key_secret,
        };
        if route.secret == route.key_secret {
            return Err(format!(
                "the annotation {SECRET_NAME} names the key Secret, which is deleted after delivery"
            ));
        }
        Ok(route)
    }

    /// What the requester must be allowed to do, since the operator does it on their behalf.
    pub fn rights(&self) -> [(&'static str, &str); 4] {
        [
            ("create", &self.secret),
            ("update", &self.secret),
            ("get", &self.key_secret),
            ("delete", &self.key_secret),
        ]
    }
}

/// Checks key, usages, lifetime and names, and gathers every reason against.
pub fn examine(
    spec: &CertificateSigningRequestSpec,
    namespace: &str,
    rules: &Rules,
) -> Result<Sound, Vec<String>> {
    let mut reasons = Vec::new();
    let asked = spec.expiration_seconds.map(|seconds| Duration::from_secs(seconds.try_into().unwrap_or(0)));
    let lifetime =
        rules.lifetimes.check(asked.unwrap_or(rules.lifetimes.default)).map_err(|why| reasons.push(why));
    let purpose = purpose(spec.usages.as_deref().unwrap_or_default()).map_err(|why| reasons.push(why));
    let csr = Csr::from_pem(&spec.request.0).map_err(|error| reasons.push(error.to_string()));

    let service_account = spec
        .username
        .as_deref()
        .and_then(|user| user.strip_prefix(&format!("system:serviceaccount:{namespace}:")));
    let claimant = Claimant { namespace, service_account, addresses: &[] };
    let subject = csr.as_ref().ok().and_then(|csr| subject(csr, &claimant, rules, &mut reasons));
    match (csr, subject, lifetime, purpose) {
        (Ok(csr), Some(subject), Ok(lifetime), Ok(purpose)) if reasons.is_empty() => {
            Ok(Sound { csr, subject, lifetime, purpose })
        }
        _ => Err(reasons),
    }
}

fn purpose(usages: &[String]) -> Result<Purpose, String> {
    const ALLOWED: [&str; 4] = ["server auth", "client auth", "digital signature", "key encipherment"];
    if let Some(usage) = usages.iter().find(|usage| !ALLOWED.contains(&usage.as_str())) {
        return Err(format!("the usage `{usage}` is not allowed; choose from {}", ALLOWED.join(", ")));
    }
    match ["server auth", "client auth"].map(|wanted| usages.iter().any(|usage| usage == wanted)) {
        [true, true] => Ok(Purpose::Both),
        [true, false] => Ok(Purpose::Server),
        [false, true] => Ok(Purpose::Client),
        [false, false] => Err("the usages need `server auth`, `client auth` or both".into()),
    }
}

fn subject(csr: &Csr, claimant: &Claimant<'_>, rules: &Rules, reasons: &mut Vec<String>) -> Option<Subject> {
    let wishes = csr.wishes().map_err(|error| reasons.push(error.to_string())).ok()?;
    if wishes.ca {
        reasons.push("it asks for a CA certificate".into());
    }
    if let Some(value) =
        wishes.attributes.iter().find(|value| value.trim().to_ascii_lowercase().starts_with("system:"))
    {
        reasons.push(format!("the subject holds `{value}`, and Kubernetes reserves `system:` names"));
    }
    if wishes.sans.len() + wishes.common_names.len() > MAX_SANS + 1 || wishes.sans.len() > MAX_SANS {
        reasons.push(format!("it has more than the limit of {MAX_SANS} SANs"));
        return None;
    }
    let mut permitted = |name: Result<Name, crate::pki::Error>| {
        let checked = name
            .map_err(|error| error.to_string())
            .and_then(|name| rules.names.check(&name, claimant).map(|()| name));
        checked.map_err(|why| reasons.push(why)).ok()
    };
    let common: Vec<_> = wishes.common_names.iter().filter_map(|name| permitted(name.parse())).collect();
    let sans: Vec<_> = wishes.sans.iter().cloned().filter_map(permitted).collect();
    reasons.dedup();
    if wishes.common_names.is_empty() && wishes.sans.is_empty() {
        reasons.push("it has neither a common name nor a SAN".into());
    }
    let common_name = wishes.common_names.into_iter().next().or_else(|| sans.first().map(Name::to_string))?;
    Some(Subject { common_name, sans: if sans.is_empty() { common } else { sans } })
}
