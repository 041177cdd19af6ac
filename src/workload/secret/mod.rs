//! A Service's Secret: whose it is, when it needs a new certificate, and what it should hold.
//!
//! Everything needed to decide is on the Secret itself, so a restart causes no write.

pub mod service;

use jiff::Timestamp;
use k8s_openapi::{ByteString, api::core::v1::Secret, apimachinery::pkg::apis::meta::v1::OwnerReference};
use kube::{ResourceExt, core::ObjectMeta};
use serde::{Deserialize, Serialize};
use serde_json::json;
pub use service::{SecretCertificate, Service};

use self::service::NAMES;
use super::{
    annotations::{CERTIFICATE, LAST_FAILURE},
    record::{CertificateRecord, Failure, Issued},
    state::Trusted,
};
use crate::{
    ca::Ca,
    files::{self, Layout},
    pki::{self, Cert, Name, PrivateKey, Usage, sha256_hex},
    policy::{field, value_of},
    wellknown::{RELEASED, RENEWED, SERVICE_SECRET_LABEL},
};

/// The name of the Service. An owner reference would not outlast a restore from a backup.
pub const SERVICE: &str = "gatehouse.dev/service";
/// The namespace and name under which Gatehouse wrote the Secret, which tell it from a copy.
pub const WRITTEN_AS: &str = "gatehouse.dev/written-as";
pub const CHECKSUMS: &str = "gatehouse.dev/checksums";
const TYPE: &str = "kubernetes.io/tls";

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

#[derive(Debug, PartialEq, Eq)]
pub enum Owner<'a> {
    /// Gatehouse did not make it.
    Foreign,
    Nobody,
    Service(&'a str),
}

pub fn owner(secret: &ObjectMeta) -> Owner<'_> {
    match (
        value_of(secret.labels.as_ref(), SERVICE_SECRET_LABEL),
        value_of(secret.annotations.as_ref(), SERVICE),
    ) {
        (Some(RENEWED), Some(service)) => Owner::Service(service),
        (Some(_), _) => Owner::Nobody,
        (None, _) => Owner::Foreign,
    }
}

/// Whether a replicator has made it from one of ours, with the labels and perhaps the annotations.
pub fn is_copy(secret: &ObjectMeta) -> bool {
    let written_as = value_of(secret.annotations.as_ref(), WRITTEN_AS);
    let place = secret.namespace.as_deref().zip(secret.name.as_deref());
    owner(secret) == Owner::Nobody || written_as.is_some_and(|it| it.split_once('/') != place)
}

/// When the Secret's certificate expires, if that is after `after` and `ca` issued it to the Secret's namespace.
/// The record would be easier to read, but the namespace's admin can write any time there.
pub fn issued_until(secret: &Secret, ca: &Ca, after: Timestamp) -> Option<Timestamp> {
    let chain = Cert::all_from_pem(field(secret, NAMES.cert)?).ok()?;
    let leaf = chain.first().filter(|leaf| leaf.not_after > after)?;
    let domain = format!(".{}.svc", secret.metadata.namespace.as_ref()?);
    let is_theirs =
        leaf.subject().sans.iter().any(|name| matches!(name, Name::Dns(name) if name.ends_with(&domain)));
    (is_theirs && ca.has_issued(&chain)).then_some(leaf.not_after)
}

impl Checksums {
    fn of(secret: &ObjectMeta) -> Self {
        let text = value_of(secret.annotations.as_ref(), CHECKSUMS);
        text.and_then(|text| serde_json::from_str(text).ok()).unwrap_or_default()
    }
}

impl Contents {
    /// `None` if any of our entries is not as we wrote it.
    pub fn of(secret: &Secret) -> Option<Self> {
        let Checksums { request, signer, data, .. } = Checksums::of(&secret.metadata);
        let key = PrivateKey::from_pem(field(secret, NAMES.key)?).ok()?;
        let chain = Cert::all_from_pem(field(secret, NAMES.cert)?).ok()?;
        (data == data_checksum(secret) && chain.first()?.certifies(&key)).then_some(Self {
            key,
            chain,
            request,
            signer,
        })
    }

    /// When the certificate must be renewed. `None` if the CA expires so soon that a new one would last no longer.
    pub fn due(&self, request: &str, own_roots: &[Cert], ca_ends: Option<Timestamp>) -> Option<Timestamp> {
        let is_current = |leaf: &Cert| {
            // step-ca may have signed under any of its roots.
            let verified = pki::verify_chain(&self.chain, own_roots, Usage::Server, leaf.renewal_due());
            own_roots.first().is_some_and(|root| root.fingerprint() == self.signer)
                && verified != Err(webpki::Error::UnknownIssuer)
        };
        match self.chain.first() {
            Some(leaf) if self.request == request && is_current(leaf) => {
                ca_ends.is_none_or(|end| end > leaf.not_after).then(|| leaf.renewal_due())
            }
            _ => Some(Timestamp::MIN),
        }
    }
}

/// Marks `found`, or a new Secret, as belonging to the Service. What others have added to it stays.
pub fn claim(found: Option<&Secret>, namespace: &str, name: &str, service: &str, uid: &str) -> Secret {
    let mut secret = found.cloned().unwrap_or_default();
    secret.metadata.name = Some(name.into());
    secret.type_ = Some(TYPE.into());
    secret.labels_mut().insert(SERVICE_SECRET_LABEL.into(), RENEWED.into());
    secret.annotations_mut().insert(SERVICE.into(), service.into());
    secret.annotations_mut().insert(WRITTEN_AS.into(), format!("{namespace}/{name}"));
    let owner = OwnerReference {
        api_version: "v1".into(),
        kind: "Service".into(),
        name: service.into(),
        uid: uid.into(),
        controller: Some(true),
        block_owner_deletion: None,
    };
    let owners = secret.owner_references_mut();
    if !owners.contains(&owner) {
        owners.retain(|other| other.controller != Some(true));
        owners.push(owner);
    }
    secret
}

/// Marks the Secret as no longer renewed, so that rotations don't wait for it. It is kept, since pods may
/// still mount it.
pub fn release(secret: &mut Secret) {
    secret.labels_mut().insert(SERVICE_SECRET_LABEL.into(), RELEASED.into());
}

/// Makes the certificate due. It stays in the Secret until another has been issued.
pub fn expire(secret: &mut Secret) {
    let checksums = Checksums { request: "renew".into(), ..Checksums::of(&secret.metadata) };
    secret.annotations_mut().insert(CHECKSUMS.into(), json!(checksums).to_string());
}

/// Leaves the data alone where it is right already.
pub fn fill(
    secret: &mut Secret,
    contents: &Contents,
    layout: &Layout,
    trust: TrustedRoots<'_>,
    now: Timestamp,
) -> Result<(), files::Error> {
    let Contents { key, chain, request, signer } = contents;
    let (before, files) = (
        Checksums::of(&secret.metadata),
        sha256_hex((layout.checksum() + &Cert::bundle(trust.published)).as_bytes()),
    );
    let has_them = field(secret, NAMES.cert) == Some(Cert::bundle(chain).as_bytes());
    if !has_them || before.files != files || before.data != data_checksum(secret) {
        let data = secret.data.get_or_insert_default();
        data.retain(|name, _| !files::OF_FORMATS.contains(&name.as_str()));
        let rendered = layout.key_files(key, chain)?.into_iter().chain(layout.trust_files(trust.published)?);
        data.extend(rendered.map(|(name, bytes)| (name.into(), ByteString(bytes))));
    }
    let data = data_checksum(secret);
    let checksums = Checksums { request: request.clone(), signer: signer.clone(), files, data };
    secret.annotations_mut().insert(CHECKSUMS.into(), json!(checksums).to_string());
    if let Some((leaf, above)) = chain.split_first() {
        let root = pki::verify_chain(chain, trust.own, Usage::Server, leaf.renewal_due())
            .map_or_else(|_| signer.clone(), Cert::fingerprint);
        let bundle = Some(Trusted::new(trust.published).checksum());
        let mut issued = Issued { bundle, ..Issued::new("", leaf, above, &root) };
        let last = CertificateRecord::read(secret.metadata.annotations.as_ref()).issued;
        let last = last.filter(|it| (&it.issuer, &it.bundle) == (&issued.issuer, &issued.bundle));
        issued.written_at = last.and_then(|it| it.written_at).or(Some(now));
        secret.annotations_mut().insert(CERTIFICATE.into(), json!(issued).to_string());
    }
    Ok(())
}

/// Records why the Service did not get the certificate that it asks for. `None` clears the record.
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

fn data_checksum(secret: &Secret) -> String {
    let ours = [NAMES.cert, NAMES.key, NAMES.roots].into_iter().chain(files::OF_FORMATS);
    sha256_hex(
        ours.map(|name| sha256_hex(field(secret, name).unwrap_or_default())).collect::<String>().as_bytes(),
    )
}
