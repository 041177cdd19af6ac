//! Signs with the CA's subject as the issuer, byte for byte. rcgen would parse that name and write it
//! again, and lose what it can't hold, such as the second `DC` of an Active Directory name, or a subject's second `OU`.

use rcgen::{CertificateParams, Issuer, KeyIdMethod, PublicKeyData, SignatureAlgorithm, SigningKey};
use x509_parser::extensions::ParsedExtension;

use super::{Cert, PkiError, PrivateKey};

/// The issuer's index in a TBSCertificate, where it follows the version, the serial number and the algorithm.
const ISSUER_FIELD: usize = 3;
/// The validity lies between the two.
const SUBJECT_FIELD: usize = ISSUER_FIELD + 2;

#[derive(Debug)]
pub(super) struct LeafSigner {
    subject: Vec<u8>,
    drafter: Issuer<'static, Unsigned>,
}

/// A key whose signature is empty, so that rcgen can encode the certificate without the cost of signing it twice.
struct Unsigned(PrivateKey);

impl LeafSigner {
    pub fn new(ca: &Cert, key: PrivateKey) -> Result<Self, PkiError> {
        let x509 = ca.x509()?;
        let mut params = CertificateParams::default();
        for extension in x509.extensions() {
            if let ParsedExtension::SubjectKeyIdentifier(id) = extension.parsed_extension() {
                params.key_identifier_method = KeyIdMethod::PreSpecified(id.0.to_vec());
            }
        }
        Ok(Self { subject: x509.subject().as_raw().to_vec(), drafter: Issuer::new(params, Unsigned(key)) })
    }

    /// A `subject` replaces the one in `params`.
    pub fn sign(
        &self,
        params: &CertificateParams,
        subject: Option<Vec<u8>>,
        key: &impl PublicKeyData,
    ) -> Result<Cert, PkiError> {
        let draft = fields(params.signed_by(key, &self.drafter)?.der())?;
        let [body, algorithm, _] = &draft[..] else { return Err(PkiError::NotACertificate) };
        let mut body = fields(body)?;
        body.get_mut(ISSUER_FIELD).ok_or(PkiError::NotACertificate)?.clone_from(&self.subject);
        if let Some(subject) = subject {
            *body.get_mut(SUBJECT_FIELD).ok_or(PkiError::NotACertificate)? = subject;
        }
        let body = sequence(&body);
        let signature = self.drafter.key().0.sign(&body)?;
        let signature = yasna::construct_der(|der| der.write_bitvec_bytes(&signature, 8 * signature.len()));
        Cert::from_der(sequence(&[body, algorithm.clone(), signature]).into())
    }
}

#[expect(clippy::redundant_closure_for_method_calls, reason = "the method is not general over lifetimes")]
fn fields(sequence: &[u8]) -> Result<Vec<Vec<u8>>, PkiError> {
    yasna::parse_der(sequence, |der| der.collect_sequence_of(|field| field.read_der()))
        .map_err(|_| PkiError::NotACertificate)
}

fn sequence(fields: &[Vec<u8>]) -> Vec<u8> {
    yasna::construct_der(|der| {
        der.write_sequence(|der| fields.iter().for_each(|field| der.next().write_der(field)));
    })
}

impl PublicKeyData for Unsigned {
    fn der_bytes(&self) -> &[u8] {
        self.0.der_bytes()
    }

    fn algorithm(&self) -> &'static SignatureAlgorithm {
        self.0.algorithm()
    }
}

impl SigningKey for Unsigned {
    fn sign(&self, _: &[u8]) -> Result<Vec<u8>, rcgen::Error> {
        Ok(Vec::new())
    }
}
