//! A Secret that is kept renewed: when it needs a new certificate, and what it should hold.
//!
//! Everything needed to decide is on the Secret itself, so a restart causes no write.

pub mod dependents;
mod owner;
pub mod request;
pub mod service;
pub mod takeover;

use jiff::Timestamp;
use k8s_openapi::{ByteString, api::core::v1::Secret};
use kube::{ResourceExt, core::ObjectMeta};
pub use owner::{
    CSR, SERVICE, SecretOwner, TYPES, WRITTEN_AS, asks_for_itself, claim, has_consent, is_copy, owner,
    release,
};
pub use request::{Asker, SecretCertificate};
use serde::{Deserialize, Serialize};
use serde_json::json;
pub use service::Service;

use super::{
    annotations::{CERTIFICATE, LAST_FAILURE},
    file_options::FileNames,
    record::{CertificateRecord, Failure, Issued},
    state::Trusted,
};
use crate::{
    ca::Ca,
    files::{self, FilesError, Layout},
    pki::{self, Cert, Name, PrivateKey, Usage, sha256_hex},
    policy::{field, value_of},
};

pub const NAMES: FileNames<'_> = FileNames { cert: "tls.crt", key: "tls.key", roots: "ca.crt" };
pub const CHECKSUMS: &str = "gatehouse.dev/checksums";
/// Takes the place of the request's checksum to make the certificate due.
const RENEW: &str = "renew";

/// What the Secret's contents were made from, and are.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
struct Checksums {
    request: String,
    /// The fingerprint of the root that was signing.
    signer: String,
    /// The checksum of the layout and all of the roots.
    files: String,
    data: String,
    /// The entries of other formats that we wrote. It is absent if we made the Secret, and all such entries are ours.
    #[serde(skip_serializing_if = "Option::is_none")]
    formats: Option<Vec<String>>,
}

#[derive(Clone)]
pub struct Contents {
    pub key: PrivateKey,
    pub chain: Vec<Cert>,
    /// The checksum of the certificate that was asked for.
    pub request: String,
    pub signer: String,
}

#[derive(Clone, Copy)]
pub struct TrustedRoots<'a> {
    pub own: &'a [Cert],
    pub published: &'a [Cert],
}

/// When the Secret's certificate expires, if that is after `after` and `ca` issued it to the Secret's namespace.
/// The record would be easier to read, but the namespace's admin can write any time there.
pub fn issued_until(secret: &Secret, ca: &Ca, after: Timestamp) -> Option<Timestamp> {
    let chain = Cert::all_from_pem(field(secret, NAMES.cert)?).ok()?;
    let leaf = chain.first().filter(|leaf| leaf.not_after > after)?;
    let namespace = secret.metadata.namespace.as_ref()?;
    let is_under =
        |name: &str| name.split_once(".svc").map_or(name, |it| it.0).ends_with(&format!(".{namespace}"));
    let is_theirs = leaf.subject().sans.iter().any(|name| matches!(name, Name::Dns(name) if is_under(name)));
    (is_theirs && ca.has_issued(&chain)).then_some(leaf.not_after)
}

impl Checksums {
    fn of(secret: &ObjectMeta) -> Self {
        let text = value_of(secret.annotations.as_ref(), CHECKSUMS);
        let unwritten = || Self { formats: Some(Vec::new()), ..Self::default() };
        text.and_then(|text| serde_json::from_str(text).ok()).unwrap_or_else(unwritten)
    }

    fn is_ours(&self, entry: &str) -> bool {
        files::OF_FORMATS.contains(&entry)
            && self.formats.as_ref().is_none_or(|ours| ours.iter().any(|it| it == entry))
    }

    fn of_data(&self, secret: &Secret) -> String {
        let formats = files::OF_FORMATS.map(|name| field(secret, name).filter(|_| self.is_ours(name)));
        let entries =
            [NAMES.cert, NAMES.key, NAMES.roots].map(|name| field(secret, name)).into_iter().chain(formats);
        sha256_hex(entries.map(|bytes| sha256_hex(bytes.unwrap_or_default())).collect::<String>().as_bytes())
    }
}

impl Contents {
    /// Returns `None` if any of our entries is not as we wrote it.
    pub fn of(secret: &Secret) -> Option<Self> {
        let checksums = Checksums::of(&secret.metadata);
        let key = PrivateKey::from_pem(field(secret, NAMES.key)?).ok()?;
        let chain = Cert::all_from_pem(field(secret, NAMES.cert)?).ok()?;
        let is_intact = checksums.data == checksums.of_data(secret) && chain.first()?.certifies(&key);
        is_intact.then_some(Self { key, chain, request: checksums.request, signer: checksums.signer })
    }

    /// When the certificate must be renewed. `None` if the CA expires so soon that a new one would last no longer.
    pub fn due(&self, request: &str, own_roots: &[Cert], ca_ends: Option<Timestamp>) -> Option<Timestamp> {
        let is_current = || {
            // step-ca may have signed under any of its roots.
            own_roots.first().is_some_and(|root| root.fingerprint() == self.signer)
                && root_of(&self.chain, own_roots) != Err(webpki::Error::UnknownIssuer)
        };
        match self.chain.first() {
            Some(leaf) if self.request == request && is_current() => {
                ca_ends.is_none_or(|end| end > leaf.not_after).then(|| leaf.renewal_due())
            }
            _ => Some(Timestamp::MIN),
        }
    }

    /// Whether it was cut short by its issuer's end, and the CA now lasts longer.
    pub fn can_last_longer(&self, ca_ends: Option<Timestamp>) -> bool {
        matches!(&self.chain[..], [leaf, ca, ..] if leaf.not_after == ca.not_after && ca_ends > Some(ca.not_after))
    }
}

/// Makes the certificate due. It stays in the Secret until another has been issued.
pub fn expire(secret: &mut Secret) {
    let checksums = Checksums { request: RENEW.into(), ..Checksums::of(&secret.metadata) };
    secret.annotations_mut().insert(CHECKSUMS.into(), json!(checksums).to_string());
}

/// Leaves the data alone where it is right already.
pub fn fill(
    secret: &mut Secret,
    contents: &Contents,
    layout: &Layout,
    trust: TrustedRoots<'_>,
    now: Timestamp,
) -> Result<(), FilesError> {
    let Contents { key, chain, request, signer } = contents;
    let roots = takeover::join(trust.published, &takeover::former_roots(secret, now));
    takeover::tidy(secret, now);
    let before = Checksums::of(&secret.metadata);
    let files = sha256_hex((layout.checksum() + &Cert::bundle(&roots)).as_bytes());
    let has_them = field(secret, NAMES.cert) == Some(Cert::bundle(chain).as_bytes());
    if !has_them || before.files != files || before.data != before.of_data(secret) {
        let data = secret.data.get_or_insert_default();
        data.retain(|name, _| !before.is_ours(name));
        let rendered = layout.key_files(key, chain)?.into_iter().chain(layout.trust_files(&roots)?);
        data.extend(rendered.map(|(name, bytes)| (name.into(), ByteString(bytes))));
    }
    let names = layout.key_file_names().chain(layout.trust_file_names());
    let formats = names.filter(|name| files::OF_FORMATS.contains(name)).map(String::from);
    let formats = has_consent(&secret.metadata).then(|| formats.collect());
    let mut checksums =
        Checksums { request: request.clone(), signer: signer.clone(), files, formats, ..before };
    checksums.data = checksums.of_data(secret);
    secret.annotations_mut().insert(CHECKSUMS.into(), json!(checksums).to_string());
    if let Some((leaf, above)) = chain.split_first() {
        let root = root_of(chain, trust.own).map_or_else(|_| signer.clone(), Cert::fingerprint);
        let bundle = Some(Trusted::new(trust.published).checksum());
        let mut issued = Issued { bundle, ..Issued::new("", leaf, above, &root) };
        let last = CertificateRecord::read(secret.metadata.annotations.as_ref()).issued;
        let last = last.filter(|it| (&it.issuer, &it.bundle) == (&issued.issuer, &issued.bundle));
        issued.written_at = last.and_then(|it| it.written_at).or(Some(now));
        secret.annotations_mut().insert(CERTIFICATE.into(), json!(issued).to_string());
    }
    Ok(())
}

/// Records why the Secret did not get the certificate that it asks for. `None` clears the record.
pub fn note_failure(secret: &mut Secret, failure: Option<(&str, String)>, now: Timestamp) {
    let record = CertificateRecord::read(secret.metadata.annotations.as_ref());
    match failure {
        None => drop(secret.annotations_mut().remove(LAST_FAILURE)),
        Some((_, message)) if record.current_failure().is_some_and(|last| last.message == message) => {}
        Some((reason, message)) => {
            let (time, serial) = (now.round(jiff::Unit::Second).unwrap_or(now), record.serial().cloned());
            let failure = Failure { pod_uid: String::new(), time, reason: reason.into(), message, serial };
            secret.annotations_mut().insert(LAST_FAILURE.into(), json!(failure).to_string());
        }
    }
}

/// Records which CSR the certificate came from. For another signer than ours there are no `own_roots`.
pub fn note_delivery(secret: &mut Secret, csr: &str, certificate: &[u8], own_roots: &[Cert]) {
    let chain = Cert::all_from_pem(certificate).unwrap_or_default();
    let Some((leaf, above)) = chain.split_first() else { return };
    let root = root_of(&chain, own_roots).map(Cert::fingerprint).unwrap_or_default();
    let record = json!(Issued::new("", leaf, above, &root)).to_string();
    secret.annotations_mut().extend([(CSR.into(), csr.into()), (CERTIFICATE.into(), record)]);
}

fn root_of<'a>(chain: &[Cert], roots: &'a [Cert]) -> Result<&'a Cert, webpki::Error> {
    let leaf = chain.first().ok_or(webpki::Error::BadDer)?;
    pki::verify_chain(chain, roots, leaf.usage().unwrap_or(Usage::Server), leaf.renewal_due())
}
