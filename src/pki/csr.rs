//! Certificate signing requests. One proves that its sender holds a key; nothing else in it
//! reaches a certificate unless a caller reads it out and checks it.

use rcgen::PublicKeyData;
use x509_parser::{
    certification_request::X509CertificationRequest,
    extensions::ParsedExtension,
    oid_registry::{OID_PKCS1_SHA1WITHRSA, OID_SHA1_WITH_RSA},
    prelude::FromDer,
};

use super::{
    Attribute, InvalidAttribute, InvalidName, Name, PkiError, PrivateKey, PublicKey, Subject,
    error::{BadRequest, Weakness},
    pem_blocks, pem_encode, sha256_hex,
    signature::is_signature,
};

/// A request whose key is strong and whose signature holds.
#[derive(Debug)]
pub struct Csr {
    der: Vec<u8>,
    pub key: PublicKey,
}

/// What a request asks for besides its key.
#[derive(Debug, Default)]
pub struct RequestedExtensions {
    pub common_names: Vec<String>,
    /// The values of all subject attributes, common names included.
    pub values: Vec<String>,
    pub attributes: Vec<Result<Attribute, InvalidAttribute>>,
    pub sans: Vec<Result<Name, InvalidName>>,
    pub ca: bool,
}

impl RequestedExtensions {
    /// The names as they are asked for, unchecked.
    pub fn subject(self) -> Subject {
        let common_name = self.common_names.into_iter().next().unwrap_or_default();
        Subject { common_name, sans: self.sans.into_iter().flatten().collect() }
    }
}

impl Csr {
    /// A request with no names: the authority takes those from the pod.
    pub fn nameless(key: &PrivateKey) -> Result<Self, PkiError> {
        let mut params = rcgen::CertificateParams::default();
        params.distinguished_name = rcgen::DistinguishedName::new();
        Ok(Self { der: params.serialize_request(key)?.der().to_vec(), key: key.public()? })
    }

    /// A request for an intermediate that can sign only leaves.
    pub fn for_intermediate(key: &PrivateKey) -> Result<Self, PkiError> {
        let mut params = rcgen::CertificateParams::default();
        params.distinguished_name = rcgen::DistinguishedName::new();
        params.distinguished_name.push(rcgen::DnType::CommonName, Self::intermediate_name(key));
        params.is_ca = rcgen::IsCa::Ca(rcgen::BasicConstraints::Constrained(0));
        params.key_usages = vec![rcgen::KeyUsagePurpose::KeyCertSign, rcgen::KeyUsagePurpose::CrlSign];
        Ok(Self { der: params.serialize_request(key)?.der().to_vec(), key: key.public()? })
    }

    /// Overlapping CAs get different subjects, as some clients pick an issuer by name alone.
    pub fn intermediate_name(key: &PrivateKey) -> String {
        format!("Gatehouse Intermediate {:.8}", sha256_hex(key.der_bytes()))
    }

    pub fn from_pem(pem: &[u8]) -> Result<Self, PkiError> {
        Self::from_der(pem_blocks(pem, "CERTIFICATE REQUEST")?.swap_remove(0).into_contents())
    }

    pub fn from_der(der: Vec<u8>) -> Result<Self, PkiError> {
        let request = parse(&der)?;
        let key = PublicKey::from_x509(&request.certification_request_info.subject_pki)?;
        if [OID_PKCS1_SHA1WITHRSA, OID_SHA1_WITH_RSA].contains(&request.signature_algorithm.algorithm) {
            return Err(Weakness::Sha1.into());
        }
        let info = &request.certification_request_info;
        if !is_signature(&request.signature_value.data, info.raw, &info.subject_pki) {
            return Err(BadRequest::Signature.into());
        }
        Ok(Self { der, key })
    }

    pub fn is_for(&self, key: &PrivateKey) -> bool {
        self.key.der_bytes() == key.der_bytes()
    }

    pub fn to_pem(&self) -> String {
        pem_encode("CERTIFICATE REQUEST", &self.der)
    }

    pub fn requested(&self) -> Result<RequestedExtensions, PkiError> {
        let request = parse(&self.der)?;
        let subject = &request.certification_request_info.subject;
        let text = |attribute: &x509_parser::x509::AttributeTypeAndValue<'_>| {
            attribute.as_str().map(String::from).map_err(|_| BadRequest::SubjectEncoding)
        };
        let mut requested = RequestedExtensions {
            common_names: subject.iter_common_name().map(text).collect::<Result<_, _>>()?,
            values: subject.iter_attributes().map(text).collect::<Result<_, _>>()?,
            attributes: Attribute::all_of(subject),
            ..RequestedExtensions::default()
        };
        // Another signer may honor a second extension request that we would not have read.
        if request.certification_request_info.attributes_map().is_err() {
            return Err(BadRequest::RepeatedAttribute.into());
        }
        for extension in request.requested_extensions().into_iter().flatten() {
            match extension {
                ParsedExtension::SubjectAlternativeName(sans) => {
                    requested.sans.extend(sans.general_names.iter().map(Name::from_x509));
                }
                ParsedExtension::BasicConstraints(constraints) => requested.ca |= constraints.ca,
                ParsedExtension::KeyUsage(usage) => requested.ca |= usage.key_cert_sign() || usage.crl_sign(),
                ParsedExtension::ParseError { .. } => return Err(BadRequest::MalformedExtension.into()),
                _ => {}
            }
        }
        Ok(requested)
    }
}

fn parse(der: &[u8]) -> Result<X509CertificationRequest<'_>, PkiError> {
    X509CertificationRequest::from_der(der)
        .map(|(_, request)| request)
        .map_err(|_| BadRequest::NotPkcs10.into())
}
