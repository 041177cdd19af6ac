//! Replacing somebody else's certificate in a Secret while it is in use.
//!
//! ```text
//! our roots join      every dependent     the kubelets     our key and       the old certificate
//! the old CA in   ─▶  has our root    ─▶  have synced  ─▶  certificate   ─▶  expires, and its CA
//! `ca.crt`                                                 are written       leaves `ca.crt`
//! ```

use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::{ByteString, api::core::v1::Secret};
use kube::{ResourceExt, core::ObjectMeta};
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::{Checksums, NAMES, RENEW, TrustedRoots, dependents::TakeoverVerdict, has_consent};
use crate::{
    files::{FilesError, Layout},
    pki::{Cert, Name},
    policy::{annotation, field},
    workload::{annotations::CERTIFICATE, record::CertificateRecord},
};

pub const PROGRESS: &str = "gatehouse.dev/takeover";
/// When no certificate of the old CA can be in use any more. It stays on the Secret, for the `caBundle` fields to follow.
pub const UNTIL: &str = "gatehouse.dev/former-ca-until";
/// The time that a kubelet may take to update a mounted Secret.
const SYNC: Duration = Duration::from_mins(2);
/// A bundle of all public roots has fewer than this.
const MAX_ROOTS: usize = 200;

#[derive(Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct TakeoverProgress {
    /// The serial number of the old certificate.
    serial: String,
    /// The [`id`] of each certificate that was in `ca.crt` before ours.
    roots: Vec<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    switch_at: Option<Timestamp>,
}

impl TakeoverProgress {
    fn of(secret: &ObjectMeta) -> Self {
        annotation(secret, PROGRESS).and_then(|text| serde_json::from_str(text).ok()).unwrap_or_default()
    }

    fn write(&self, secret: &mut Secret) {
        secret.annotations_mut().insert(PROGRESS.into(), json!(self).to_string());
    }

    fn roots_in(&self, secret: &Secret) -> Vec<Cert> {
        certificates(secret, NAMES.roots).into_iter().filter(|root| self.roots.contains(&id(root))).collect()
    }
}

/// The certificate in the Secret, if it is somebody else's and may be in use.
pub fn old_certificate(secret: &Secret, now: Timestamp) -> Option<Cert> {
    let leaf = certificates(secret, NAMES.cert).into_iter().next()?;
    let is_ours =
        CertificateRecord::read(secret.metadata.annotations.as_ref()).serial() == Some(&leaf.serial());
    let has_key = field(secret, NAMES.key).is_some_and(|key| !key.is_empty());
    (has_consent(&secret.metadata) && has_key && !is_ours && last_chance(&leaf) > now).then_some(leaf)
}

/// Whatever a takeover waits for, it ends while the new certificate can still reach the pods in time.
pub fn last_chance(old: &Cert) -> Timestamp {
    old.not_after.saturating_sub(SYNC).unwrap_or(old.not_after)
}

/// The CA in a Secret that we have not begun with, such as a client's that holds no certificate.
pub fn unclaimed_roots(secret: &Secret, own: &[Cert]) -> Vec<Cert> {
    let is_new = [CERTIFICATE, PROGRESS].iter().all(|key| annotation(&secret.metadata, key).is_none());
    let roots =
        if is_new && has_consent(&secret.metadata) { certificates(secret, NAMES.roots) } else { Vec::new() };
    roots.into_iter().filter(|root| !own.contains(root)).take(MAX_ROOTS).collect()
}

/// Lets `roots` stay in `ca.crt` when it is filled.
pub fn keep_roots(secret: &mut Secret, roots: &[Cert], until: Timestamp) {
    TakeoverProgress { roots: roots.iter().map(id).collect(), ..TakeoverProgress::default() }.write(secret);
    secret.annotations_mut().insert(UNTIL.into(), until.to_string());
}

/// Puts our roots after the old CA, and returns that CA. Some apps read only the first certificate of `ca.crt`.
pub fn prepare(
    secret: &mut Secret,
    old: &Cert,
    layout: &Layout,
    trust: TrustedRoots<'_>,
) -> Result<Vec<Cert>, FilesError> {
    let (mut progress, found) = (TakeoverProgress::of(&secret.metadata), certificates(secret, NAMES.roots));
    let mut former = progress.roots_in(secret);
    if progress.serial != old.serial() || former.len() < progress.roots.len() {
        former = if found.is_empty() {
            certificates(secret, NAMES.cert).pop().into_iter().collect()
        } else {
            found.clone()
        };
        former.retain(|root| !trust.own.contains(root));
        former.truncate(MAX_ROOTS);
        progress = TakeoverProgress {
            serial: old.serial(),
            roots: former.iter().map(id).collect(),
            switch_at: None,
        };
    }
    let roots = join(&former, trust.published);
    if roots != found {
        let rendered = layout.trust_files(&roots)?.into_iter();
        secret
            .data
            .get_or_insert_default()
            .extend(rendered.map(|(name, bytes)| (name.into(), ByteString(bytes))));
        progress.switch_at = None;
    }
    progress.write(secret);
    secret.annotations_mut().remove(CERTIFICATE);
    Ok(former)
}

/// Returns when the key may be replaced. That is `None` until nothing else is waited for.
pub fn schedule(secret: &mut Secret, verdict: &TakeoverVerdict, now: Timestamp) -> Option<Timestamp> {
    secret.annotations_mut().extend(verdict.until.map(|until| (UNTIL.into(), until.to_string())));
    let mut progress = TakeoverProgress::of(&secret.metadata);
    let soonest = (now + SYNC).round(jiff::Unit::Second).unwrap_or(now);
    progress.switch_at = verdict.waiting.is_none().then(|| progress.switch_at.unwrap_or(soonest));
    progress.write(secret);
    progress.switch_at
}

/// Whether the owner has asked not to wait, with `gatehouse renew`.
pub fn is_forced(secret: &ObjectMeta) -> bool {
    Checksums::of(secret).request == RENEW
}

/// Whether our key is yet to be written.
pub fn is_under_way(secret: &ObjectMeta) -> bool {
    annotation(secret, PROGRESS).is_some() && annotation(secret, CERTIFICATE).is_none()
}

pub fn until(secret: &ObjectMeta) -> Option<Timestamp> {
    annotation(secret, UNTIL)?.parse().ok()
}

/// Whether the Secret now has our certificate for `host`, and if so, until when the old one may still be served.
pub fn served_until(secret: &ObjectMeta, host: &Name) -> Option<Timestamp> {
    let names = CertificateRecord::read(secret.annotations.as_ref()).issued?.names;
    until(secret).filter(|_| names.split(',').flat_map(str::parse).any(|name: Name| name.covers(host)))
}

/// The old CA, for as long as it stays in `ca.crt`.
pub(super) fn former_roots(secret: &Secret, now: Timestamp) -> Vec<Cert> {
    let is_needed = until(&secret.metadata).is_some_and(|until| until > now);
    if is_needed { TakeoverProgress::of(&secret.metadata).roots_in(secret) } else { Vec::new() }
}

pub(super) fn tidy(secret: &mut Secret, now: Timestamp) {
    if until(&secret.metadata).is_none_or(|until| until <= now) {
        secret.annotations_mut().remove(PROGRESS);
    }
}

/// An additional root may be the old CA too.
pub(super) fn join(first: &[Cert], second: &[Cert]) -> Vec<Cert> {
    first.iter().chain(second.iter().filter(|root| !first.contains(root))).cloned().collect()
}

pub(super) fn id(root: &Cert) -> String {
    format!("{:.16}", root.fingerprint())
}

pub(super) fn certificates(secret: &Secret, entry: &str) -> Vec<Cert> {
    field(secret, entry).and_then(|pem| Cert::all_from_pem(pem).ok()).unwrap_or_default()
}
