//! What would reject our certificate in a Secret that is taken over.

use jiff::Timestamp;
use k8s_openapi::api::core::v1::Secret;
use kube::ResourceExt;

use super::{
    NAMES,
    takeover::{self, certificates, id},
};
use crate::{
    files::KEY_STORE,
    pki::{Cert, Name},
    policy::{annotation, field},
    workload::annotations::{CERTIFICATE, FORMATS, INJECT_CA, PKCS12_PASSWORD, SANS},
};

/// cert-manager's entries for formats that we don't write.
pub const OTHER_FORMATS: [&str; 3] = ["keystore.jks", "tls-combined.pem", "key.der"];

/// Something that may verify the certificate.
#[derive(Debug)]
pub enum Dependent {
    /// A `caBundle` field, with the name that the API server checks.
    CaBundle { object: String, host: Name, has_our_root: bool },
    /// A Secret whose `ca.crt` has `root`, and whose own old certificate may be in use `until` then.
    Secret { name: String, root: String, has_our_root: bool, until: Option<Timestamp> },
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum Waiting {
    #[error("the `caBundle` of {0} lacks Gatehouse's root; give it the annotation {INJECT_CA}=true")]
    CaBundle(String),
    #[error("clients may call `{0}`, which the new certificate would lack; add it to {SANS}")]
    Name(Name),
    #[error("Secret `{0}` trusts the old CA and lacks Gatehouse's root; move it too")]
    Secret(String),
    #[error("a `caBundle` depends on it ({INJECT_CA}), and `caInjection.enabled` is off")]
    NoInjection,
    #[error(
        "the app may read `{0}`, which would not be renewed; have it use {FORMATS} instead, and remove that entry"
    )]
    Format(&'static str),
    #[error(
        "the app may read `{KEY_STORE}`, whose password is unknown; set {FORMATS}=pkcs12 and {PKCS12_PASSWORD}"
    )]
    KeyStore,
}

/// A takeover, as its dependents see it.
pub struct PlannedTakeover<'a> {
    pub secret: &'a Secret,
    /// It is absent if the Secret only trusts the old CA.
    pub old: Option<&'a Cert>,
    pub former_roots: &'a [Cert],
    pub new_names: &'a [Name],
}

pub struct TakeoverVerdict {
    pub waiting: Option<Waiting>,
    /// When the last certificate under the old CA expires, of those in the namespace.
    pub until: Option<Timestamp>,
}

impl Dependent {
    /// A CA's own Secret verifies nobody, and one that has always been ours has no part in a takeover.
    pub fn of_secret(secret: &Secret, our_root: &Cert) -> Vec<Self> {
        let leaf = certificates(secret, NAMES.cert).into_iter().next();
        let until = match annotation(&secret.metadata, CERTIFICATE) {
            Some(_) => takeover::until(&secret.metadata),
            None => leaf.as_ref().map(|leaf| leaf.not_after),
        };
        let roots = certificates(secret, NAMES.roots);
        let has_our_root = roots.contains(our_root);
        if leaf.is_some_and(|leaf| leaf.is_ca()) || has_our_root && until.is_none() {
            return Vec::new();
        }
        roots
            .iter()
            .map(|root| Self::Secret { name: secret.name_any(), root: id(root), has_our_root, until })
            .collect()
    }
}

impl PlannedTakeover<'_> {
    pub fn judge<'a>(
        &self,
        dependents: impl Iterator<Item = &'a Dependent>,
        has_ca_injection: bool,
    ) -> TakeoverVerdict {
        let old_names = self.old.map(|old| old.subject().sans).unwrap_or_default();
        let former: Vec<_> = self.former_roots.iter().map(id).collect();
        let lacks = |name: &Name| !self.new_names.iter().any(|it| it.covers(name));
        let mut is_webhooks =
            annotation(&self.secret.metadata, INJECT_CA).is_some_and(|it| it.eq_ignore_ascii_case("true"));
        let mut waiting = (is_webhooks && !has_ca_injection).then_some(Waiting::NoInjection);
        let mut until = self.old.map(|old| old.not_after);
        for dependent in dependents {
            waiting = waiting.or(match dependent {
                Dependent::CaBundle { object, host, has_our_root }
                    if old_names.iter().any(|it| it.covers(host)) =>
                {
                    is_webhooks = true;
                    let lost = lacks(host).then(|| Waiting::Name(host.clone()));
                    lost.or_else(|| (!has_our_root).then(|| Waiting::CaBundle(object.clone())))
                }
                Dependent::Secret { name, root, has_our_root, until: theirs }
                    if former.contains(root) && self.secret.metadata.name.as_ref() != Some(name) =>
                {
                    until = until.max(*theirs);
                    (!has_our_root).then(|| Waiting::Secret(name.clone()))
                }
                _ => None,
            });
        }
        // The API server calls one name. Any other server may be called by each that it has.
        let lost = old_names.into_iter().find(|name| !is_webhooks && lacks(name)).map(Waiting::Name);
        TakeoverVerdict { waiting: waiting.or(lost), until }
    }
}

/// An entry with the old key that would go stale, or get another password.
pub fn foreign_store(secret: &Secret) -> Option<Waiting> {
    let is_asked_for =
        [FORMATS, PKCS12_PASSWORD].iter().all(|key| annotation(&secret.metadata, key).is_some());
    let has = |entry: &&str| field(secret, entry).is_some();
    let store = (has(&KEY_STORE) && !is_asked_for).then_some(Waiting::KeyStore);
    OTHER_FORMATS.into_iter().find(has).map(Waiting::Format).or(store)
}
