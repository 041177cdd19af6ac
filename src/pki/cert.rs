//! A certificate that is known to parse.

use std::{fmt, time::Duration};

use jiff::Timestamp;
use rcgen::PublicKeyData;
use rustls::pki_types::CertificateDer;
use x509_parser::{
    certificate::X509Certificate,
    extensions::ParsedExtension,
    time::ASN1Time,
    x509::{X509Name, X509Version},
};

use super::{
    Attribute, Name, PkiError, PublicKey, Subject, pem_blocks, pem_encode, sha256_hex,
    signature::{self, is_signature},
};

/// Certificates start this long before they are issued, for peers whose clocks run behind.
pub const BACKDATE: Duration = Duration::from_mins(1);

/// The extension that names a leaf's pod. It sits under the arc that is free for OIDs made from a
/// GUID; the shorter `2.25.<uuid>` has an arc too large for Go, which then rejects the certificate.
const POD_OID: &[u64] = &[1, 2, 840, 113_556, 1, 8000, 2554, 27410, 50233, 9141, 18862, 41077, 1];

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Cert {
    der: CertificateDer<'static>,
    pub not_before: Timestamp,
    pub not_after: Timestamp,
}

/// The pod that a certificate was issued to.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PodRef {
    pub namespace: String,
    pub name: String,
    pub uid: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Usage {
    Server,
    Client,
    Both,
}

impl Usage {
    pub fn of(server: bool, client: bool) -> Option<Self> {
        match (server, client) {
            (true, true) => Some(Self::Both),
            (true, false) => Some(Self::Server),
            (false, true) => Some(Self::Client),
            (false, false) => None,
        }
    }
}

impl Cert {
    /// Drops what follows the certificate, such as OpenSSL's trust settings.
    pub fn from_der(der: CertificateDer<'static>) -> Result<Self, PkiError> {
        let (rest, x509) =
            x509_parser::parse_x509_certificate(&der).map_err(|_| PkiError::NotACertificate)?;
        // "Never expires" is written as the last second of 9999, just past what a Timestamp holds.
        let time = |time: ASN1Time| Timestamp::from_second(time.timestamp()).unwrap_or(Timestamp::MAX);
        let (not_before, not_after) = (time(x509.validity.not_before), time(x509.validity.not_after));
        let der = if rest.is_empty() { der } else { der[..der.len() - rest.len()].to_vec().into() };
        Ok(Self { der, not_before, not_after })
    }

    /// Reads every certificate in a PEM file. There is at least one.
    pub fn all_from_pem(pem: &[u8]) -> Result<Vec<Self>, PkiError> {
        pem_blocks(pem, "CERTIFICATE")?
            .into_iter()
            .map(|block| Self::from_der(block.into_contents().into()))
            .collect()
    }

    /// Reads the first certificate in a PEM file.
    pub fn from_pem(pem: &[u8]) -> Result<Self, PkiError> {
        Ok(Self::all_from_pem(pem)?.swap_remove(0))
    }

    /// Mozilla's root certificates, as of this build.
    pub fn public_roots() -> Vec<Self> {
        webpki_root_certs::TLS_SERVER_ROOT_CERTS.iter().cloned().flat_map(Self::from_der).collect()
    }

    pub fn to_pem(&self) -> String {
        pem_encode("CERTIFICATE", &self.der)
    }

    pub fn bundle(certs: &[Self]) -> String {
        certs.iter().map(Self::to_pem).collect()
    }

    /// Each certificate once, in an order that does not depend on the one given.
    pub fn sorted<'a>(certs: impl IntoIterator<Item = &'a Self>) -> Vec<Self> {
        let mut certs: Vec<_> = certs.into_iter().cloned().collect();
        certs.sort_by(|a, b| a.der.as_ref().cmp(&b.der));
        certs.dedup();
        certs
    }

    pub fn der(&self) -> &CertificateDer<'static> {
        &self.der
    }

    pub fn fingerprint(&self) -> String {
        sha256_hex(&self.der)
    }

    /// The serial number as `openssl x509 -serial` prints it.
    pub fn serial(&self) -> String {
        self.x509().map(|x509| hex::encode_upper(x509.serial.to_bytes_be())).unwrap_or_default()
    }

    /// The moment when `fraction` of the lifetime has passed, not counting the backdating.
    pub fn at_age(&self, fraction: f64) -> Timestamp {
        let span = Duration::try_from(self.not_after.duration_since(self.not_before)).unwrap_or_default();
        let lifetime = span.checked_sub(BACKDATE).unwrap_or(span);
        self.not_after.checked_sub(lifetime.mul_f64(1.0 - fraction)).unwrap_or(self.not_before)
    }

    /// Everything is renewed with a third of its lifetime left.
    pub fn renewal_due(&self) -> Timestamp {
        self.at_age(2.0 / 3.0)
    }

    /// The time by which the renewal should have happened. If it hasn't, something is wrong.
    pub fn overdue_at(&self) -> Timestamp {
        self.at_age(0.75)
    }

    pub fn certifies(&self, key: &impl PublicKeyData) -> bool {
        self.x509().is_ok_and(|x509| x509.public_key().subject_public_key.as_ref() == key.der_bytes())
    }

    pub fn is_ca(&self) -> bool {
        self.x509().is_ok_and(|x509| x509.is_ca())
    }

    /// Whether it can be a CA. Version 1 has no way to say so, and clients take it for one if it is a root.
    pub fn may_be_ca(&self) -> bool {
        self.is_ca() || self.is_version_1() && self.is_self_signed()
    }

    pub(super) fn is_version_1(&self) -> bool {
        self.x509().is_ok_and(|x509| x509.version() == X509Version::V1)
    }

    pub fn is_signed_by(&self, issuer: &Self) -> bool {
        self.names_as_issuer(issuer) && self.has_signature_of(issuer)
    }

    pub fn is_self_signed(&self) -> bool {
        self.may_be_signed_by(self)
    }

    /// Where we can't check the signature, the key identifiers decide. No client checks a root's own signature, and any
    /// other is then refused for what it is.
    pub(super) fn may_be_signed_by(&self, issuer: &Self) -> bool {
        let is_unchecked =
            || !self.x509().is_ok_and(|it| signature::can_verify(&it)) || issuer.public_key().is_err();
        self.names_as_issuer(issuer)
            && (self.has_signature_of(issuer) || is_unchecked() && self.identifies(issuer))
    }

    /// Whether its authority key identifier fits `issuer`. OpenSSL takes no other, even one with the same name and key.
    pub fn identifies(&self, issuer: &Self) -> bool {
        self.both(issuer, |child, issuer| {
            let mut pairs =
                child.iter_extensions().flat_map(|a| issuer.iter_extensions().map(move |b| (a, b)));
            pairs.all(|(ours, theirs)| {
                let ParsedExtension::AuthorityKeyIdentifier(named) = ours.parsed_extension() else {
                    return true;
                };
                named.authority_cert_serial.is_none_or(|serial| serial == issuer.raw_serial())
                    && match (&named.key_identifier, theirs.parsed_extension()) {
                        (Some(named), ParsedExtension::SubjectKeyIdentifier(key)) => named.0 == key.0,
                        _ => true,
                    }
            })
        })
    }

    /// Whether both are for the same name and key, as a renewed or cross-signed copy is.
    pub fn is_twin_of(&self, other: &Self) -> bool {
        self.both(other, |a, b| {
            a.subject().as_raw() == b.subject().as_raw() && a.public_key().raw == b.public_key().raw
        })
    }

    pub(super) fn names_as_issuer(&self, issuer: &Self) -> bool {
        self.both(issuer, |child, issuer| child.issuer().as_raw() == issuer.subject().as_raw())
    }

    pub(super) fn has_signature_of(&self, issuer: &Self) -> bool {
        self.both(issuer, |child, issuer| {
            is_signature(&child.signature_value.data, child.tbs_certificate.as_ref(), issuer.public_key())
        })
    }

    fn both(
        &self,
        other: &Self,
        test: impl FnOnce(&X509Certificate<'_>, &X509Certificate<'_>) -> bool,
    ) -> bool {
        self.x509().ok().zip(other.x509().ok()).is_some_and(|(a, b)| test(&a, &b))
    }

    /// What a message calls it.
    pub fn name(&self) -> String {
        let name = self.x509().ok().and_then(|x509| short_name(x509.subject()));
        name.unwrap_or_else(|| format!("SHA-256 {:.16}", self.fingerprint()))
    }

    pub(super) fn issuer_name(&self) -> String {
        self.x509().ok().and_then(|x509| short_name(x509.issuer())).unwrap_or_default()
    }

    pub fn public_key(&self) -> Result<PublicKey, PkiError> {
        PublicKey::from_x509(self.x509()?.public_key())
    }

    /// Returns the common name and the SANs, without SANs of a type that Gatehouse never issues.
    pub fn subject(&self) -> Subject {
        let Ok(x509) = self.x509() else { return Subject::default() };
        let common_name = x509.subject().iter_common_name().find_map(|name| name.as_str().ok());
        let sans = x509.subject_alternative_name().ok().flatten();
        Subject {
            common_name: common_name.unwrap_or_default().into(),
            sans: sans.iter().flat_map(|sans| &sans.value.general_names).flat_map(Name::from_x509).collect(),
        }
    }

    pub fn attributes(&self) -> Vec<Attribute> {
        self.x509().iter().flat_map(|x509| Attribute::all_of(x509.subject())).flatten().collect()
    }

    /// Returns `None` if the certificate has no extended key usage for TLS.
    pub fn usage(&self) -> Option<Usage> {
        let x509 = self.x509().ok()?;
        let usage = x509.extended_key_usage().ok()??.value;
        Usage::of(usage.server_auth, usage.client_auth)
    }

    pub fn has_name(&self, name: &Name) -> bool {
        self.subject().sans.iter().any(|san| san.covers(name))
    }

    pub fn pod(&self) -> Option<PodRef> {
        let x509 = self.x509().ok()?;
        let extension = x509
            .extensions()
            .iter()
            .find(|extension| extension.oid.iter().is_some_and(|arcs| arcs.eq(POD_OID.iter().copied())))?;
        #[expect(
            clippy::redundant_closure_for_method_calls,
            reason = "the method is not general over lifetimes"
        )]
        let text = yasna::parse_der(extension.value, |der| der.read_utf8string()).ok()?;
        let [namespace, name, uid] = text.split('/').map(String::from).collect::<Vec<_>>().try_into().ok()?;
        Some(PodRef { namespace, name, uid })
    }

    pub(super) fn x509(&self) -> Result<X509Certificate<'_>, PkiError> {
        x509_parser::parse_x509_certificate(&self.der)
            .map(|(_, x509)| x509)
            .map_err(|_| PkiError::NotACertificate)
    }
}

fn short_name(name: &X509Name<'_>) -> Option<String> {
    let common_name = name.iter_common_name().find_map(|it| it.as_str().ok());
    Some(common_name.map_or_else(|| name.to_string(), String::from)).filter(|name| !name.is_empty())
}

impl PodRef {
    pub(super) fn to_extension(&self) -> rcgen::CustomExtension {
        let text = format!("{self}/{}", self.uid);
        rcgen::CustomExtension::from_oid_content(
            POD_OID,
            yasna::construct_der(|der| der.write_utf8_string(&text)),
        )
    }
}

impl fmt::Display for PodRef {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.namespace, self.name)
    }
}
