//! A certificate that is known to parse.

use std::{fmt, time::Duration};

use aws_lc_rs::signature::{RSA_PKCS1_2048_8192_SHA1_FOR_LEGACY_USE_ONLY, UnparsedPublicKey};
use jiff::Timestamp;
use rcgen::PublicKeyData;
use rustls::pki_types::CertificateDer;
use webpki::ALL_VERIFICATION_ALGS;
use x509_parser::{certificate::X509Certificate, time::ASN1Time, x509::SubjectPublicKeyInfo};

use super::{Error, Name, PublicKey, Subject, pem_blocks, pem_encode, sha256_hex};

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
    pub fn from_der(der: CertificateDer<'static>) -> Result<Self, Error> {
        let x509 = parse(&der)?;
        // "Never expires" is written as the last second of 9999, just past what a Timestamp holds.
        let time = |time: ASN1Time| Timestamp::from_second(time.timestamp()).unwrap_or(Timestamp::MAX);
        let (not_before, not_after) = (time(x509.validity.not_before), time(x509.validity.not_after));
        Ok(Self { der, not_before, not_after })
    }

    /// Reads every certificate in a PEM file. There is at least one.
    pub fn all_from_pem(pem: &[u8]) -> Result<Vec<Self>, Error> {
        pem_blocks(pem, "CERTIFICATE")?
            .into_iter()
            .map(|block| Self::from_der(block.into_contents().into()))
            .collect()
    }

    /// Reads the first certificate in a PEM file.
    pub fn from_pem(pem: &[u8]) -> Result<Self, Error> {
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

    pub fn is_signed_by(&self, issuer: &Self) -> bool {
        self.x509().ok().zip(issuer.x509().ok()).is_some_and(|(child, issuer)| {
            child.issuer().as_raw() == issuer.subject().as_raw()
                && is_signature(
                    &child.signature_value.data,
                    child.tbs_certificate.as_ref(),
                    issuer.public_key(),
                )
        })
    }

    pub fn public_key(&self) -> Result<PublicKey, Error> {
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

    pub(super) fn x509(&self) -> Result<X509Certificate<'_>, Error> {
        parse(&self.der)
    }
}

fn parse(der: &[u8]) -> Result<X509Certificate<'_>, Error> {
    x509_parser::parse_x509_certificate(der).map(|(_, x509)| x509).map_err(|_| Error::NotACertificate)
}

/// Accepts any algorithm that a TLS peer does, and also SHA-1 with RSA, which many old roots are self-signed with.
pub(super) fn is_signature(signature: &[u8], message: &[u8], signer: &SubjectPublicKeyInfo<'_>) -> bool {
    let key = &signer.subject_public_key.data;
    ALL_VERIFICATION_ALGS.iter().any(|algorithm| algorithm.verify_signature(key, message, signature).is_ok())
        || UnparsedPublicKey::new(&RSA_PKCS1_2048_8192_SHA1_FOR_LEGACY_USE_ONLY, key)
            .verify(message, signature)
            .is_ok()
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
