//! Keys, certificates and the CAs that sign them. Time is always passed in.

mod attribute;
mod cert;
mod constraints;
mod csr;
mod defect;
mod error;
mod file;
mod flaw;
mod key;
mod leaf_signer;
mod name;
pub mod path;
mod signature;
mod signer;
mod spec;
mod verify;

pub use attribute::{Attribute, InvalidAttribute, MAX_ATTRIBUTES};
pub use cert::{BACKDATE, Cert, PodRef, Usage};
pub use constraints::NameConstraints;
pub use csr::Csr;
pub use defect::Defect;
pub use error::{BadCa, BadLayout, OutsideConstraints, PkiError};
pub use file::CertFile;
pub use flaw::{Flaw, FlawedCert};
pub use key::{KeyType, PrivateKey, PublicKey};
pub use name::{InvalidName, MAX_COMMON_NAME, MAX_SANS, Name, NotAnSvid, Subject};
use serde::{Deserialize, Deserializer, Serialize, Serializer, de::Error as _};
pub use signer::{CaKeyPair, SigningCa};
pub use spec::CertificateSpec;
pub use verify::{MAX_INTERMEDIATES, verify_chain};

/// The contents of each PEM block whose label ends in `label`, whatever editor saved the file.
fn pem_blocks(bytes: &[u8], label: &'static str) -> Result<Vec<pem::Pem>, PkiError> {
    let (text, ..) = encoding_rs::UTF_8.decode(bytes);
    let mut blocks = pem::parse_many(&*text).map_err(|_| PkiError::MalformedPem)?;
    blocks.retain(|block| block.tag().ends_with(label));
    if blocks.is_empty() {
        return Err(PkiError::NoPemBlock(label));
    }
    Ok(blocks)
}

fn pem_encode(label: &str, der: &[u8]) -> String {
    let config = pem::EncodeConfig::new().set_line_ending(pem::LineEnding::LF);
    pem::encode_config(&pem::Pem::new(label, der), config)
}

pub fn sha256_hex(bytes: &[u8]) -> String {
    hex::encode(aws_lc_rs::digest::digest(&aws_lc_rs::digest::SHA256, bytes))
}

macro_rules! serde_as_pem {
    ($type:ty) => {
        impl Serialize for $type {
            fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
                to.serialize_str(&self.to_pem())
            }
        }

        impl<'de> Deserialize<'de> for $type {
            fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
                Self::from_pem(String::deserialize(from)?.as_bytes()).map_err(D::Error::custom)
            }
        }
    };
}
serde_as_pem!(Cert);
serde_as_pem!(PrivateKey);
