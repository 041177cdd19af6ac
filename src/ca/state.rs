//! The state of a CA, whatever its source: who signs, who will, and which roots are still trusted.
//! Every replica signs by this state alone, so replicas with different configs agree during a rollout.

use std::{fmt, path::PathBuf, time::Duration};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::{
    config::IssuerConfig,
    pki::{BadCa, CaKeyPair, Cert, Flaw, PkiError, PrivateKey, SigningCa, Usage, path::InUse, verify_chain},
};

/// The kubelet takes up to a minute and a half to bring a changed ConfigMap to a pod.
pub const PROPAGATION: Duration = Duration::from_mins(2);

#[derive(Clone, PartialEq)]
pub struct Ca {
    pub signer: CaSigner,
    pub next: Option<NextSigner>,
    pub retiring: Option<Retiring>,
    /// Issuing certificates that have signed here before. Their leaves are still credentials.
    pub former_issuers: Vec<Cert>,
    /// The previous signer's token key, so that one-time tokens stay valid across a change of signer.
    pub former_token_key: Option<Vec<u8>>,
    /// The key of the intermediate that `gatehouse ca request` asks for.
    pub request_key: Option<PrivateKey>,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum CaSigner {
    /// It gets its intermediate when it starts to sign.
    BuiltIn {
        root: CaKeyPair,
        intermediate: Option<CaKeyPair>,
    },
    Key(HeldKey),
    StepCa(StepCaAccess),
    /// Nobody can sign. These roots are what pods trust, and there are none before the first certificate.
    Absent {
        roots: Vec<Cert>,
    },
}

/// A key of ours that someone else has certified.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct HeldKey {
    pub source: SignerSource,
    pub key: PrivateKey,
    /// The issuing certificate first.
    pub chain: Vec<Cert>,
    /// The root of `chain` first.
    pub roots: Vec<Cert>,
    /// What some clients will mind about it, and what was left out of the admin's files.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub warnings: Vec<String>,
}

/// Where signers come from.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum SignerSource {
    BuiltIn,
    /// The name of the user's Secret.
    Supplied(String),
    /// The URL of the PKI engine.
    Vault(String),
    Imported,
    /// The server's URL.
    StepCa(String),
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct StepCaAccess {
    pub url: String,
    pub roots: Vec<Cert>,
    pub provisioner_name: Option<String>,
    pub provisioner_kid: Option<String>,
    pub password: String,
    /// The file that the password came from, which messages name.
    pub password_path: PathBuf,
}

/// A signer that is trusted, but signs nothing yet.
#[derive(Clone, PartialEq)]
pub struct NextSigner {
    pub signer: CaSigner,
    /// When it takes over. This is set once everyone has been given its roots.
    pub switch_at: Option<Timestamp>,
}

/// Signs nothing more, and stays trusted until its last leaf has expired.
#[derive(Clone, PartialEq)]
pub struct Retiring {
    pub roots: Vec<Cert>,
    /// The old root's key, in a rotation from one built-in root to another.
    pub root_key: Option<PrivateKey>,
    pub retire_at: Timestamp,
}

impl Ca {
    pub fn new(signer: CaSigner) -> Self {
        Self {
            signer,
            next: None,
            retiring: None,
            former_issuers: Vec::new(),
            former_token_key: None,
            request_key: None,
        }
    }

    /// The roots to trust, the signing one first.
    pub fn roots(&self) -> Vec<Cert> {
        let mut roots = Vec::new();
        let next = self.next.iter().flat_map(|next| next.signer.roots());
        for root in
            self.signer.roots().iter().chain(next).chain(self.retiring.iter().flat_map(|old| &old.roots))
        {
            if !roots.contains(root) {
                roots.push(root.clone());
            }
        }
        roots
    }

    /// The root that signs, and the one that is about to.
    pub fn signing_roots(&self) -> Vec<Cert> {
        [&self.signer, self.newest()].iter().filter_map(|signer| signer.roots().first().cloned()).collect()
    }

    pub fn in_use(&self) -> InUse {
        let chains =
            [&self.signer, self.newest()].into_iter().filter_map(CaSigner::held).flat_map(|it| &it.chain);
        InUse { roots: self.roots(), intermediates: chains.cloned().collect() }
    }

    /// The signer that will be in use once any pending change of root is over.
    pub fn newest(&self) -> &CaSigner {
        self.next.as_ref().map_or(&self.signer, |next| &next.signer)
    }

    pub fn is_changing(&self) -> bool {
        self.next.is_some() || self.retiring.is_some()
    }

    /// When the current stage ends, if it is only waiting for that time.
    pub fn end_of_wait(&self) -> Option<Timestamp> {
        self.next
            .as_ref()
            .map_or_else(|| self.retiring.as_ref().map(|old| old.retire_at), |next| next.switch_at)
    }

    /// Roots whose key is ours alone, so that whatever is under them was issued here.
    pub fn built_in_roots(&self) -> Vec<Cert> {
        let signers =
            [&self.signer, self.newest()].into_iter().filter(|it| matches!(it, CaSigner::BuiltIn { .. }));
        let retiring = self.retiring.iter().filter(|old| old.root_key.is_some()).flat_map(|old| &old.roots);
        signers.flat_map(CaSigner::roots).chain(retiring).cloned().collect()
    }

    /// The certificates that sign or have signed our leaves, under roots that others may share.
    pub fn issuers(&self) -> Vec<Cert> {
        let signers = [&self.signer, self.newest()].into_iter().filter(|it| matches!(it, CaSigner::Key(_)));
        signers.filter_map(CaSigner::issuing_cert).chain(&self.former_issuers).cloned().collect()
    }

    /// Whether this CA issued the leaf. With step-ca, all that can be told is that it is under one of its roots.
    pub fn has_issued(&self, chain: &[Cert]) -> bool {
        let Some(leaf) = chain.first() else { return false };
        let mut roots = self.built_in_roots();
        if matches!(self.signer, CaSigner::StepCa(_) | CaSigner::Absent { .. }) {
            roots.extend_from_slice(self.signer.roots());
        }
        self.issuers().iter().any(|issuer| leaf.is_signed_by(issuer))
            || verify_chain(chain, &roots, Usage::Server, leaf.renewal_due()).is_ok()
    }

    /// The first signs one-time tokens, and all verify them.
    pub fn token_keys(&self) -> Vec<Vec<u8>> {
        let retiring = self.retiring.as_ref().and_then(|old| old.root_key.as_ref()).map(token_key);
        [self.signer.token_key(), self.newest().token_key(), retiring, self.former_token_key.clone()]
            .into_iter()
            .flatten()
            .collect()
    }
}

impl CaSigner {
    pub fn source(&self) -> Option<SignerSource> {
        match self {
            Self::BuiltIn { .. } => Some(SignerSource::BuiltIn),
            Self::Key(held) => Some(held.source.clone()),
            Self::StepCa(access) => Some(SignerSource::StepCa(access.url.clone())),
            Self::Absent { .. } => None,
        }
    }

    pub fn roots(&self) -> &[Cert] {
        match self {
            Self::BuiltIn { root, .. } => std::slice::from_ref(&root.cert),
            Self::Key(HeldKey { roots, .. })
            | Self::StepCa(StepCaAccess { roots, .. })
            | Self::Absent { roots } => roots,
        }
    }

    pub fn held(&self) -> Option<&HeldKey> {
        if let Self::Key(held) = self { Some(held) } else { None }
    }

    pub fn warnings(&self) -> Vec<String> {
        let defect = |root: &Cert| Some(Flaw::from(root.defect()?).of(root).to_string());
        self.held()
            .map_or_else(|| self.roots().iter().filter_map(defect).collect(), |held| held.warnings.clone())
    }

    pub fn issuing_cert(&self) -> Option<&Cert> {
        match self {
            Self::BuiltIn { intermediate, .. } => intermediate.as_ref().map(|it| &it.cert),
            Self::Key(held) => held.chain.first(),
            Self::StepCa(_) | Self::Absent { .. } => None,
        }
    }

    pub fn issuing_key(&self) -> Option<&PrivateKey> {
        match self {
            Self::BuiltIn { intermediate, .. } => intermediate.as_ref().map(|it| &it.key),
            Self::Key(held) => Some(&held.key),
            Self::StepCa(_) | Self::Absent { .. } => None,
        }
    }

    /// The first to expire of the certificates that the operator can't renew without a new root or another CA.
    pub fn limit(&self) -> Option<&Cert> {
        match self {
            Self::BuiltIn { root, .. } => Some(&root.cert),
            Self::Key(held) => held.chain.iter().chain(held.roots.first()).min_by_key(|cert| cert.not_after),
            Self::StepCa(_) | Self::Absent { .. } => None,
        }
    }

    /// Returns `None` if its key is not here.
    pub fn local(&self) -> Result<Option<SigningCa>, PkiError> {
        let (key, chain) = match self {
            Self::BuiltIn { intermediate, .. } => {
                let CaKeyPair { cert, key } = intermediate.clone().ok_or(BadCa::Empty)?;
                (key, vec![cert])
            }
            Self::Key(held) => (held.key.clone(), held.chain.clone()),
            Self::StepCa(_) | Self::Absent { .. } => return Ok(None),
        };
        SigningCa::new(key, chain, self.roots().to_vec()).map(Some)
    }

    pub fn token_key(&self) -> Option<Vec<u8>> {
        match self {
            Self::BuiltIn { root: CaKeyPair { key, .. }, .. } | Self::Key(HeldKey { key, .. }) => {
                Some(token_key(key))
            }
            Self::StepCa(_) | Self::Absent { .. } => None,
        }
    }
}

/// The key is derived, so that replicas agree on it and nothing more needs a backup.
fn token_key(key: &PrivateKey) -> Vec<u8> {
    key.derive("gatehouse one-time tokens").as_ref().to_vec()
}

impl From<&IssuerConfig> for SignerSource {
    fn from(config: &IssuerConfig) -> Self {
        match config {
            IssuerConfig::BuiltIn => Self::BuiltIn,
            IssuerConfig::Supplied { secret_name } => Self::Supplied(secret_name.clone()),
            IssuerConfig::Vault(vault) => Self::Vault(vault.place()),
            IssuerConfig::Imported => Self::Imported,
            IssuerConfig::StepCa(step_ca) => Self::StepCa(step_ca.url.to_string()),
        }
    }
}

impl fmt::Display for CaSigner {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.source() {
            Some(SignerSource::BuiltIn) => f.write_str("the built-in CA"),
            Some(SignerSource::Supplied(name)) => write!(f, "your own CA from Secret `{name}`"),
            Some(SignerSource::Vault(place)) => write!(f, "an intermediate from Vault at {place}"),
            Some(SignerSource::Imported) => f.write_str("an imported intermediate"),
            Some(SignerSource::StepCa(url)) => write!(f, "step-ca at {url}"),
            None => f.write_str("no issuer"),
        }
    }
}

/// It holds keys and a password.
impl fmt::Debug for Ca {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Ca({})", self.signer)
    }
}
