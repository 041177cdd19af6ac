//! Which CertificateSigningRequests are ours, and whether one deserves a certificate.
//! The annotations only say where the result goes; what authorizes it is who asked for what.

use std::{collections::BTreeMap, time::Duration};

use k8s_openapi::api::certificates::v1::{CertificateSigningRequest, CertificateSigningRequestSpec};
use kube::core::ObjectMeta;

use super::{
    ClosedNamespace, Rules,
    names::{ForbiddenName, NameContext},
    value_of,
};
use crate::{
    config::LifetimeOutOfRange,
    pki::{
        Attribute, CertificateSpec, Csr, InvalidName, MAX_ATTRIBUTES, MAX_COMMON_NAME, MAX_SANS, Name,
        NotAnSvid, PkiError, Subject, Usage,
    },
    text::quote,
    wellknown::{SIGNER, is_dns_label, is_object_name},
};

const SECRET_NAME: &str = "quarks.cloudfoundry.org/cert-secret-name";
const NAMESPACE: &str = "quarks.cloudfoundry.org/quarks-secret-namespace";
const MONITORED_ID: &str = "quarks.cloudfoundry.org/monitored-id";
const OWNER_NAME: &str = "quarks.cloudfoundry.org/quarks-secret-name";
pub const ANNOTATIONS: [&str; 4] = [SECRET_NAME, NAMESPACE, MONITORED_ID, OWNER_NAME];
/// Marks a Secret that a certificate may be delivered to.
pub const KIND_LABEL: (&str, &str) = ("quarks.cloudfoundry.org/secret-kind", "generated");
/// The size limit of `spec.request`. A longer request is cut off at this size as it is read.
pub const MAX_REQUEST: usize = 96 << 10;
const USAGES: [&str; 4] = ["server auth", "client auth", "digital signature", "key encipherment"];

/// Where the certificate goes. Every name in it is safe to put into a URL.
#[derive(Debug)]
pub struct Destination {
    pub namespace: String,
    pub secret: String,
    pub key_secret: String,
    pub owner: Option<String>,
}

/// A request that passed every check of its contents.
#[derive(Debug)]
pub struct ValidatedRequest {
    pub csr: Csr,
    pub spec: CertificateSpec,
    /// Why each O or OU that the certificate won't have was left out.
    pub dropped: Vec<String>,
}

/// One reason to deny a CSR.
#[derive(Debug, thiserror::Error)]
pub enum Violation {
    #[error("the annotation {key} is `{value:.80}`, which is not a valid name")]
    Annotation { key: &'static str, value: String },
    #[error("the CSR's name can't be part of a Secret's name; use lower-case letters, digits, `-` and `.`")]
    ObjectName,
    #[error(
        "the annotation {SECRET_NAME} names the key Secret, which is deleted after delivery; choose another name"
    )]
    TargetIsKeySecret,
    #[error("{user} may not {verb} Secret {secret}")]
    MissingRight { user: String, verb: &'static str, secret: String },
    #[error(transparent)]
    Namespace(#[from] ClosedNamespace),
    #[error(transparent)]
    Delivery(#[from] Undeliverable),
    #[error(transparent)]
    Lifetime(#[from] LifetimeOutOfRange),
    #[error(transparent)]
    Request(#[from] PkiError),
    #[error(transparent)]
    Name(#[from] ForbiddenName),
    #[error("the usage `{0}` is not allowed; choose from {list}", list = USAGES.join(", "))]
    Usage(String),
    #[error("the usages need `server auth`, `client auth` or both")]
    NoUsage,
    #[error(transparent)]
    Svid(#[from] NotAnSvid),
    #[error("it asks for a CA certificate")]
    Ca,
    #[error("the subject holds `{0}`, and Kubernetes reserves `system:` names")]
    SystemName(String),
    #[error("it has more than the limit of {MAX_SANS} SANs")]
    TooManyNames,
    #[error("the request is larger than the limit of {} KiB", MAX_REQUEST >> 10)]
    TooLarge,
    #[error("it has neither a common name nor a SAN")]
    NoName,
}

/// Why a certificate can't go to its destination.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum Undeliverable {
    #[error(
        "Secret {0} exists and is not a generated one (it lacks the label {key}={value}); choose another name",
        key = KIND_LABEL.0, value = KIND_LABEL.1
    )]
    NotGenerated(String),
    #[error("Secret {0} is not of type Opaque; choose another name")]
    NotOpaque(String),
    #[error("the issued certificate: {0}")]
    Certificate(#[source] PkiError),
    #[error("Secret {0} has no key `private_key`")]
    NoKey(String),
    #[error("Secret {secret}: {source}")]
    UnreadableKey { secret: String, source: PkiError },
    #[error("the key in Secret {0} does not match the certificate")]
    WrongKey(String),
    #[error("Secret {0} has `is_ca: true`, but Gatehouse issues no CA certificates")]
    IsCa(String),
    #[error(
        "Secret {secret} holds a key that does not match the certificate; put the new key in `{key_secret}` before you \
         create the CSR"
    )]
    StaleKey { secret: String, key_secret: String },
}

/// Every reason to deny a CSR.
#[derive(Debug, Default, thiserror::Error)]
#[error("{}", .0.iter().map(ToString::to_string).collect::<Vec<_>>().join("; "))]
pub struct Violations(pub Vec<Violation>);

impl Violations {
    /// Records the error, if there is one, and otherwise returns the value.
    pub fn check<T>(&mut self, result: Result<T, impl Into<Violation>>) -> Option<T> {
        result.map_err(|violation| self.0.push(violation.into())).ok()
    }
}

pub fn is_owned(csr: &ObjectMeta, monitored_id: &str) -> bool {
    csr.annotations.as_ref().is_some_and(|annotations| {
        [SECRET_NAME, NAMESPACE].iter().all(|key| annotations.contains_key(*key))
            && annotations.get(MONITORED_ID).is_some_and(|id| id == monitored_id)
    })
}

/// Whether `csr` is for our signer, but no installation owns it. A person or another controller must approve it.
pub fn is_plain(csr: &CertificateSigningRequest) -> bool {
    let has_all = |annotations: &BTreeMap<String, String>| {
        [SECRET_NAME, NAMESPACE, MONITORED_ID].iter().all(|key| annotations.contains_key(*key))
    };
    csr.spec.signer_name == SIGNER && !csr.metadata.annotations.as_ref().is_some_and(has_all)
}

impl Destination {
    /// The `namespace/name` of a Secret in the destination's namespace.
    pub fn path(&self, secret: &str) -> String {
        format!("{}/{secret}", self.namespace)
    }

    pub fn of(csr: &ObjectMeta) -> Result<Self, Violation> {
        let read = |key: &'static str, valid: fn(&str) -> bool| {
            let value = value_of(csr.annotations.as_ref(), key).unwrap_or_default();
            valid(value)
                .then(|| value.to_owned())
                .ok_or_else(|| Violation::Annotation { key, value: value.into() })
        };
        let key_secret = format!("{}-csr-private-key", csr.name.as_deref().unwrap_or_default());
        if !is_object_name(&key_secret) {
            return Err(Violation::ObjectName);
        }
        let destination = Self {
            namespace: read(NAMESPACE, is_dns_label)?,
            secret: read(SECRET_NAME, is_object_name)?,
            owner: value_of(csr.annotations.as_ref(), OWNER_NAME)
                .map(|_| read(OWNER_NAME, is_object_name))
                .transpose()?,
            key_secret,
        };
        if destination.secret == destination.key_secret {
            return Err(Violation::TargetIsKeySecret);
        }
        Ok(destination)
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

/// Checks key, usages, lifetime and names, and gathers every violation. With no `namespace`, the
/// approver has vouched for the names.
pub fn validate(
    spec: &CertificateSigningRequestSpec,
    namespace: Option<&str>,
    rules: &Rules,
) -> Result<ValidatedRequest, Violations> {
    let mut violations = Violations::default();
    let asked = spec.expiration_seconds.map(|seconds| Duration::from_secs(seconds.try_into().unwrap_or(0)));
    let lifetime = violations.check(rules.lifetimes.check(asked.unwrap_or(rules.lifetimes.default)));
    let usage = violations.check(usage(spec.usages.as_deref().unwrap_or_default()));
    let csr = match &spec.request.0 {
        pem if pem.len() >= MAX_REQUEST => violations.check(Err(Violation::TooLarge)),
        pem => violations.check(Csr::from_pem(pem)),
    };

    let context = namespace.map(|namespace| {
        let prefix = format!("system:serviceaccount:{namespace}:");
        let service_account = spec.username.as_deref().and_then(|user| user.strip_prefix(&prefix));
        NameContext { namespace, service_account, addresses: &[] }
    });
    let check_name = |name| match &context {
        Some(context) => rules.names.check(name, context),
        None => rules.names.check_issuable(name),
    };
    let subject = csr.as_ref().and_then(|csr| subject(csr, check_name, &mut violations));
    match (csr, subject, lifetime, usage) {
        (Some(csr), Some(subject), Some(lifetime), Some(usage)) if violations.0.is_empty() => {
            let (attributes, dropped) = attributes(&csr, namespace, rules);
            Ok(ValidatedRequest {
                csr,
                spec: CertificateSpec { subject, attributes, lifetime, usage, pod: None },
                dropped,
            })
        }
        _ => Err(violations),
    }
}

/// One that is not allowed is no reason for a denial, since many tools put an O into every request.
fn attributes(csr: &Csr, namespace: Option<&str>, rules: &Rules) -> (Vec<Attribute>, Vec<String>) {
    let (mut kept, mut dropped) = (Vec::new(), Vec::new());
    for attribute in csr.requested().unwrap_or_default().attributes {
        match attribute.map_err(Into::into).and_then(|it| rules.names.check_attribute(it, namespace)) {
            Ok(it) if kept.len() < MAX_ATTRIBUTES => kept.push(it),
            Ok(it) => dropped.push(format!("`{it}` is past the limit of {MAX_ATTRIBUTES}")),
            Err(why) => dropped.push(why.to_string()),
        }
    }
    (kept, dropped)
}

fn usage(usages: &[String]) -> Result<Usage, Violation> {
    if let Some(usage) = usages.iter().find(|usage| !USAGES.contains(&usage.as_str())) {
        return Err(Violation::Usage(quote(usage).to_string()));
    }
    let has = |wanted| usages.iter().any(|usage| usage == wanted);
    Usage::of(has("server auth"), has("client auth")).ok_or(Violation::NoUsage)
}

fn subject(
    csr: &Csr,
    check_name: impl Fn(Name) -> Result<Name, ForbiddenName>,
    violations: &mut Violations,
) -> Option<Subject> {
    let requested = violations.check(csr.requested())?;
    violations.0.extend(requested.ca.then_some(Violation::Ca));
    let reserved =
        requested.values.iter().find(|value| value.trim().to_ascii_lowercase().starts_with("system:"));
    violations.0.extend(reserved.map(|value| Violation::SystemName(quote(value).to_string())));
    match (requested.sans.len(), requested.common_names.len()) {
        (0, 0) => return violations.check(Err(Violation::NoName)),
        (sans, common) if sans.max(common) > MAX_SANS || sans + common > MAX_SANS + 1 => {
            return violations.check(Err(Violation::TooManyNames));
        }
        _ => {}
    }

    let mut forbidden = Vec::new();
    let mut permitted = |name: Result<Name, InvalidName>| {
        let checked = name.map_err(Into::into).and_then(&check_name);
        // The common name is usually a SAN as well.
        checked
            .map_err(|why| {
                if !forbidden.contains(&why) {
                    forbidden.push(why);
                }
            })
            .ok()
    };
    let common: Vec<_> = requested.common_names.iter().filter_map(|name| permitted(name.parse())).collect();
    let sans: Vec<_> = requested.sans.into_iter().filter_map(permitted).collect();
    violations.0.extend(forbidden.into_iter().map(Violation::Name));
    let common_name =
        requested.common_names.into_iter().next().or_else(|| sans.first().map(Name::to_string))?;
    let mut subject = Subject { sans: if sans.is_empty() { common.clone() } else { sans }, common_name };
    if let Some(name) = common
        .first()
        .filter(|name| subject.common_name.len() > MAX_COMMON_NAME && !subject.sans.contains(name))
    {
        subject.sans.push(name.clone());
    }
    violations.check(subject.check_svid());
    Some(subject)
}

#[cfg(test)]
mod tests;
