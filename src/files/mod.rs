//! The files that hold a key, its certificate and the roots, in a pod's volume or in a Secret.

mod trust_store;

use p12_keystore::{Certificate, KeyStore, KeyStoreEntry, PrivateKeyChain};
use secrecy::{ExposeSecret, SecretString};

use crate::{
    config::delivery::Format,
    pki::{Cert, PrivateKey, sha256_hex},
    wellknown::env,
};

pub const CERT: &str = "site.crt";
pub const KEY: &str = "site.key";
pub const ROOTS: &str = "root.crt";
pub const COMBINED: &str = "site.pem";
pub const KEY_STORE: &str = "keystore.p12";
const TRUST_STORE: &str = "truststore.p12";
const PUBLIC_ROOTS: &str = "with-public-roots.crt";
const PUBLIC_TRUST_STORE: &str = "with-public-roots.p12";
/// Every file that some format adds.
pub const OF_FORMATS: [&str; 5] = [COMBINED, KEY_STORE, TRUST_STORE, PUBLIC_ROOTS, PUBLIC_TRUST_STORE];

pub const DEFAULT_PASSWORD: &str = "changeit";
pub const DEFAULT_ALIAS: &str = "site";

#[derive(Clone, Debug, clap::Args)]
pub struct Layout {
    /// The name of the file with the certificate and its chain
    #[arg(long, env = env::CERT_FILE, default_value = CERT)]
    pub cert_file: String,
    /// The name of the file with the key
    #[arg(long, env = env::KEY_FILE, default_value = KEY)]
    pub key_file: String,
    /// The name of the file with the roots
    #[arg(long, env = env::ROOTS_FILE, default_value = ROOTS)]
    pub roots_file: String,
    /// Additional file formats to write
    #[arg(long, env = env::FORMATS, value_delimiter = ',')]
    pub formats: Vec<Format>,
    /// The password of the PKCS#12 stores
    #[arg(long, env = env::PKCS12_PASSWORD, hide_env_values = true, default_value = DEFAULT_PASSWORD)]
    pub pkcs12_password: SecretString,
    /// The alias of the key in the PKCS#12 key store
    #[arg(long, env = env::PKCS12_ALIAS, default_value = DEFAULT_ALIAS)]
    pub pkcs12_alias: String,
}

#[derive(Debug, thiserror::Error)]
pub enum FilesError {
    #[error("can't write PKCS#12: {0}")]
    KeyStore(#[from] p12_keystore::error::Error),
    #[error("can't write PKCS#12: the password has a character that the format can't hold, such as an emoji")]
    TrustStore,
}

pub type Files<'a> = Vec<(&'a str, Vec<u8>)>;

impl Layout {
    /// The names of the files that [`Self::key_files`] returns.
    pub fn key_file_names(&self) -> impl Iterator<Item = &str> {
        let further = [(Format::CombinedPem, COMBINED), (Format::Pkcs12, KEY_STORE)];
        let further = further.into_iter().filter(|(format, _)| self.has(*format)).map(|(_, name)| name);
        [self.cert_file.as_str(), &self.key_file].into_iter().chain(further)
    }

    /// The names of the files that [`Self::trust_files`] returns.
    pub fn trust_file_names(&self) -> impl Iterator<Item = &str> {
        let (pkcs12, public) = (self.has(Format::Pkcs12), self.has(Format::PublicRoots));
        let further = [(pkcs12, TRUST_STORE), (public, PUBLIC_ROOTS), (pkcs12 && public, PUBLIC_TRUST_STORE)];
        let further = further.into_iter().filter(|(is_wanted, _)| *is_wanted).map(|(_, name)| name);
        [self.roots_file.as_str()].into_iter().chain(further)
    }

    pub fn key_files(&self, key: &PrivateKey, chain: &[Cert]) -> Result<Files<'_>, FilesError> {
        let contents = |name| match name {
            COMBINED => Ok((key.to_pem() + &Cert::bundle(chain)).into()),
            KEY_STORE => self.key_store(key, chain),
            _ if name == self.key_file => Ok(key.to_pem().into()),
            _ => Ok(Cert::bundle(chain).into()),
        };
        self.key_file_names().map(|name| Ok((name, contents(name)?))).collect()
    }

    /// The roots file itself never has the public roots, or an mTLS server would accept any public certificate.
    pub fn trust_files(&self, roots: &[Cert]) -> Result<Files<'_>, FilesError> {
        let with_public = || [roots, &Cert::public_roots()].concat();
        let contents = |name| match name {
            TRUST_STORE => self.trust_store(roots),
            PUBLIC_TRUST_STORE => self.trust_store(&with_public()),
            PUBLIC_ROOTS => Ok(Cert::bundle(&with_public()).into()),
            _ => Ok(Cert::bundle(roots).into()),
        };
        self.trust_file_names().map(|name| Ok((name, contents(name)?))).collect()
    }

    /// A hash that changes whenever the same key and roots would give other files. A PKCS#12 store is salted, so its
    /// bytes can't be compared.
    pub fn checksum(&self) -> String {
        let mut parts: Vec<_> =
            self.key_file_names().chain(self.trust_file_names()).map(str::as_bytes).collect();
        parts.extend([self.pkcs12_alias.as_bytes(), self.pkcs12_password.expose_secret().as_bytes()]);
        if self.has(Format::Pkcs12) {
            // Earlier releases wrote a trust store that Go can't open, and theirs are to be written again.
            parts.push(b"one safe");
        }
        if self.has(Format::PublicRoots) {
            parts.extend(webpki_root_certs::TLS_SERVER_ROOT_CERTS.iter().map(|root| &root[..]));
        }
        sha256_hex(&parts.join(&0))
    }

    fn has(&self, format: Format) -> bool {
        self.formats.contains(&format)
    }

    fn key_store(&self, key: &PrivateKey, chain: &[Cert]) -> Result<Vec<u8>, FilesError> {
        let id = chain.first().map(Cert::serial).unwrap_or_default();
        let chain =
            chain.iter().map(|cert| Certificate::from_der(cert.der())).collect::<Result<Vec<_>, _>>()?;
        let entry =
            PrivateKeyChain::new(id, p12_keystore::PrivateKey::from_der(key.der().secret_der())?, chain);
        let mut store = KeyStore::new();
        store.add_entry(&self.pkcs12_alias, KeyStoreEntry::PrivateKeyChain(entry));
        Ok(store.writer(self.pkcs12_password.expose_secret()).write()?)
    }

    fn trust_store(&self, roots: &[Cert]) -> Result<Vec<u8>, FilesError> {
        trust_store::encode(roots, self.pkcs12_password.expose_secret()).ok_or(FilesError::TrustStore)
    }
}
