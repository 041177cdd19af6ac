//! The Secrets that hold CAs.

use jiff::Timestamp;
use k8s_openapi::{ByteString, api::core::v1::Secret};
use kube::{
    Api, Client,
    api::{Patch, PatchParams, PostParams},
    core::ObjectMeta,
};
use serde_json::{Value, json};

use crate::{
    ca::{
        Ca, HeldKey, KeySource, UNUSED_PREFIX,
        notes::{Note, Notes},
    },
    cluster::{self, Retry, Retryable},
    pki::{self, Cert, Name, PrivateKey},
    policy::field,
    wellknown::Installation,
};

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Api(#[from] cluster::Error),
    #[error(transparent)]
    Pki(#[from] pki::Error),
    #[error("{secret} is damaged: {source}. Gatehouse won't overwrite it; restore it from a backup")]
    Damaged { secret: String, source: pki::Error },
    #[error(
        "{secret} is not a usable CA: {source}. It needs the chain in tls.crt, its key in tls.key and the root in ca.crt"
    )]
    Unusable { secret: String, source: pki::Error },
    #[error("waiting for {secret}, which `ca.secretName` names, to be created")]
    NotSupplied { secret: String },
    #[error(
        "the workload CA is lost: {secret} is gone, but trust bundles exist (for example in namespace `{namespace}`). \
         Restore the Secret from a backup, or run `gatehouse ca init` to start a new root, which is also right if no CA has ever run here. \
         If the bundles belong to another Gatehouse installation, use that one, as a cluster can have only one"
    )]
    Lost { secret: String, namespace: String },
}

impl From<kube::Error> for Error {
    fn from(error: kube::Error) -> Self {
        Self::Api(error.into())
    }
}

impl Retryable for Error {
    fn retry(&self) -> Retry {
        match self {
            Self::Api(error) => error.retry(),
            Self::NotSupplied { .. } | Self::Lost { .. } => Retry::Later,
            Self::Pki(_) | Self::Damaged { .. } | Self::Unusable { .. } => Retry::Never,
        }
    }
}

#[derive(Clone)]
pub struct CaStore {
    pub api: Api<Secret>,
    pub name: String,
    place: String,
}

impl CaStore {
    pub fn workload(client: &Client, installation: &Installation) -> Self {
        Self::new(client, &installation.namespace, installation.workload_ca_secret())
    }

    pub fn serving(client: &Client, installation: &Installation) -> Self {
        Self::new(client, &installation.namespace, installation.serving_ca_secret())
    }

    pub fn new(client: &Client, namespace: &str, name: String) -> Self {
        Self {
            api: Api::namespaced(client.clone(), namespace),
            place: format!("Secret {namespace}/{name}"),
            name,
        }
    }

    pub async fn get(&self) -> Result<Option<Secret>> {
        Ok(self.api.get_opt(&self.name).await?)
    }

    pub async fn load(&self) -> Result<Option<Ca>> {
        self.get().await?.map(|secret| self.decode(&secret)).transpose()
    }

    /// If several replicas race to create it, all but one get a conflict.
    pub async fn create(&self, ca: &Ca) -> Result<()> {
        let labels = Some([("app.kubernetes.io/name".into(), "gatehouse".into())].into());
        let metadata = ObjectMeta { name: Some(self.name.clone()), labels, ..ObjectMeta::default() };
        self.api.create(&PostParams::default(), &encode(metadata, ca)).await?;
        Ok(())
    }

    /// Applies `change` to the stored CA, and returns the result if there was one. A Secret that is
    /// damaged, or that changes meanwhile, is not written.
    pub async fn update(&self, change: impl FnOnce(&Ca) -> Result<Option<Ca>>) -> Result<Option<Ca>> {
        self.update_with_notes(|ca, _| change(ca)).await
    }

    /// The notes are written with the change, or not at all.
    pub async fn update_with_notes(
        &self,
        change: impl FnOnce(&Ca, &mut Notes) -> Result<Option<Ca>>,
    ) -> Result<Option<Ca>> {
        let mut secret = self.api.get(&self.name).await?;
        let mut notes = Notes::of(&secret.metadata);
        let Some(changed) = change(&self.decode(&secret)?, &mut notes)? else { return Ok(None) };
        notes.put_in(&mut secret.metadata);
        self.replace_keeping(secret, &changed, |key| key.starts_with(UNUSED_PREFIX).then_some(key)).await?;
        Ok(Some(changed))
    }

    /// Replaces a stored CA that nobody trusts any more. Its entries are kept under a prefix, so that no key
    /// is destroyed.
    pub async fn set_aside(&self, mut secret: Secret, ca: &Ca) -> Result<()> {
        let mut notes = Notes::of(&secret.metadata);
        for note in [Note::InDoubt, Note::SetAside, Note::WaitsFor] {
            notes.set(note, None);
        }
        notes.put_in(&mut secret.metadata);
        let is_first = secret.data.iter().flatten().all(|(key, _)| !key.starts_with(UNUSED_PREFIX));
        let prefix = if is_first {
            UNUSED_PREFIX.into()
        } else {
            format!("{UNUSED_PREFIX}{}-", Timestamp::now().as_second())
        };
        let rename =
            |key: String| Some(if key.starts_with(UNUSED_PREFIX) { key } else { format!("{prefix}{key}") });
        self.replace_keeping(secret, ca, rename).await
    }

    async fn replace_keeping(
        &self,
        old: Secret,
        ca: &Ca,
        keep_as: impl Fn(String) -> Option<String>,
    ) -> Result<()> {
        let mut secret = encode(old.metadata, ca);
        let kept = old.data.into_iter().flatten().filter_map(|(key, bytes)| Some((keep_as(key)?, bytes)));
        secret.data.get_or_insert_default().extend(kept);
        self.api.replace(&self.name, &PostParams::default(), &secret).await?;
        Ok(())
    }

    /// Fails if the Secret is no longer the version in `metadata`.
    pub async fn overwrite(&self, metadata: ObjectMeta, ca: &Ca) -> Result<()> {
        self.api.replace(&self.name, &PostParams::default(), &encode(metadata, ca)).await?;
        Ok(())
    }

    pub fn decode(&self, secret: &Secret) -> Result<Ca> {
        Ca::decode(|key| field(secret, key))
            .map_err(|source| Error::Damaged { secret: self.to_string(), source })
    }

    /// Reads a user's own CA from a `kubernetes.io/tls` Secret. `authority` is the name by which pods reach the operator.
    pub fn decode_supplied(&self, secret: &Secret, authority: &Name) -> Result<HeldKey> {
        let read = || -> Result<_, pki::Error> {
            let bytes = |key| field(secret, key).unwrap_or_default();
            let chain = Cert::all_from_pem(bytes("tls.crt")).map_err(|error| error.within("tls.crt"))?;
            let key = PrivateKey::from_pem(bytes("tls.key")).map_err(|error| error.within("tls.key"))?;
            let roots = match bytes("ca.crt") {
                [] => chain.iter().filter(|cert| cert.is_signed_by(cert)).cloned().collect(),
                pem => Cert::all_from_pem(pem).map_err(|error| error.within("ca.crt"))?,
            };
            HeldKey::checked(
                KeySource::Supplied(self.name.clone()),
                key,
                chain,
                roots,
                authority,
                Timestamp::now(),
            )
        };
        read().map_err(|source| Error::Unusable { secret: self.to_string(), source })
    }
}

impl CaStore {
    /// What [`Note::InDoubt`] means, and the command that answers it.
    pub fn explain_doubt(&self, fingerprint: &str) -> String {
        format!(
            "the operator can't tell whether pods still trust the CA in {self}, so that CA signs until the configured \
             issuer takes over in the usual way. If pods trust only the configured issuer, run \
             `kubectl -n {} annotate --overwrite secret {} {}={fingerprint}`",
            self.api.namespace().unwrap_or_default(),
            self.name,
            Note::SetAside.key(),
        )
    }

    /// Reads the Secret's notes, and none of its keys.
    pub async fn notes(&self) -> Result<Notes> {
        Ok(Notes::of(&self.api.get_metadata(&self.name).await?.metadata))
    }

    /// Sets or removes notes, without reading any key.
    pub async fn write_notes(&self, notes: &[(Note, Option<&str>)]) -> Result<()> {
        let annotations: Value = notes.iter().map(|(note, text)| (note.key(), *text)).collect();
        let patch = Patch::Merge(json!({"metadata": {"annotations": annotations}}));
        self.api.patch_metadata(&self.name, &PatchParams::default(), &patch).await?;
        Ok(())
    }

    /// Like [`Self::write_notes`], for the operator, which may update the Secret but not patch it.
    pub async fn replace_notes(&self, notes: &[(Note, Option<&str>)]) -> Result<()> {
        let before = self.api.get(&self.name).await?;
        let mut secret = before.clone();
        let mut all = Notes::of(&before.metadata);
        for (note, text) in notes {
            all.set(*note, *text);
        }
        all.put_in(&mut secret.metadata);
        if secret != before {
            self.api.replace(&self.name, &PostParams::default(), &secret).await?;
        }
        Ok(())
    }
}

impl std::fmt::Display for CaStore {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.place)
    }
}

fn encode(metadata: ObjectMeta, ca: &Ca) -> Secret {
    let data = ca.encode().into_iter().map(|(key, text)| (key, ByteString(text.into()))).collect();
    Secret { metadata, data: Some(data), ..Secret::default() }
}
