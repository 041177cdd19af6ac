//! The Secrets that hold CAs.

use std::fmt;

use k8s_openapi::{ByteString, api::core::v1::Secret};
use kube::{
    Api, Client, ResourceExt,
    api::{Patch, PatchParams, PostParams},
    core::ObjectMeta,
};
use serde_json::{Value, json};

use crate::{
    ca::{
        Ca, Material, Stored,
        notes::{Note, Notes},
        supplied,
    },
    cluster::{ClusterError, Retry, Retryable},
    issuer::step_ca::StepCaError,
    pki::{BadLayout, Cert, PkiError},
    policy::field,
    wellknown::Installation,
};

#[derive(Debug, thiserror::Error)]
pub enum StoreError {
    #[error(transparent)]
    Api(#[from] ClusterError),
    #[error(transparent)]
    Pki(#[from] PkiError),
    #[error(transparent)]
    StepCa(#[from] Box<StepCaError>),
    #[error("{secret} is damaged: {source}. Gatehouse won't overwrite it; restore it from a backup")]
    Damaged { secret: String, source: PkiError },
    #[error("{secret} is not a usable CA: {source}")]
    Unusable { secret: String, source: PkiError },
    #[error("waiting for {secret}, which `ca.secretName` names, to be created")]
    NotSupplied { secret: String },
    #[error(
        "the workload CA is lost: {secret} is gone, but trust bundles exist (for example in namespace `{namespace}`). \
         Restore the Secret from a backup, or run `gatehouse ca init` to start a new root, which is also right if no CA has ever run here. \
         If the bundles belong to another Gatehouse installation, use that one, as a cluster can have only one"
    )]
    Lost { secret: String, namespace: String },
}

impl From<kube::Error> for StoreError {
    fn from(error: kube::Error) -> Self {
        Self::Api(error.into())
    }
}

impl StoreError {
    /// A format that a later release wrote does not count as damage.
    pub fn is_damage(&self) -> bool {
        matches!(self, Self::Damaged { source, .. } if !matches!(source, PkiError::Layout(BadLayout::Format(_))))
    }
}

impl Retryable for StoreError {
    fn retry(&self) -> Retry {
        match self {
            Self::Api(error) => error.retry(),
            Self::NotSupplied { .. } | Self::Lost { .. } => Retry::Later,
            Self::Pki(_) | Self::StepCa(_) | Self::Damaged { .. } | Self::Unusable { .. } => Retry::Never,
        }
    }
}

#[derive(Clone)]
pub struct CaStore {
    pub api: Api<Secret>,
    pub namespace: String,
    pub name: String,
}

impl CaStore {
    pub fn workload(client: &Client, installation: &Installation) -> Self {
        Self::new(client, &installation.namespace, installation.workload_ca_secret())
    }

    pub fn serving(client: &Client, installation: &Installation) -> Self {
        Self::new(client, &installation.namespace, installation.serving_ca_secret())
    }

    pub fn new(client: &Client, namespace: &str, name: String) -> Self {
        Self { api: Api::namespaced(client.clone(), namespace), namespace: namespace.into(), name }
    }

    pub async fn get(&self) -> Result<Option<Secret>, StoreError> {
        Ok(self.api.get_opt(&self.name).await?)
    }

    pub async fn load(&self) -> Result<Option<Stored>, StoreError> {
        self.get().await?.map(|secret| self.decode(&secret)).transpose()
    }

    /// Creates the Secret, or replaces the version `over`. If another write came first, the error is a conflict.
    pub async fn write(&self, over: Option<Secret>, stored: &Stored) -> Result<(), StoreError> {
        let labels = Some([("app.kubernetes.io/name".into(), "gatehouse".into())].into());
        let new = ObjectMeta { name: Some(self.name.clone()), labels, ..ObjectMeta::default() };
        let metadata = over.as_ref().map_or(new, |old| old.metadata.clone());
        let secret = Secret {
            metadata: ObjectMeta { annotations: Some(stored.notes.0.clone()), ..metadata },
            data: Some(stored.encode().into_iter().map(|(key, bytes)| (key, ByteString(bytes))).collect()),
            ..Secret::default()
        };
        match over {
            Some(_) => self.api.replace(&self.name, &PostParams::default(), &secret).await?,
            None => self.api.create(&PostParams::default(), &secret).await?,
        };
        Ok(())
    }

    /// Applies `change` to what is stored, and returns the result if it differs. A Secret that is damaged, or that
    /// changes meanwhile, is not written.
    pub async fn update(
        &self,
        change: impl FnOnce(&mut Stored) -> Result<(), StoreError>,
    ) -> Result<Option<Stored>, StoreError> {
        let secret = self.api.get(&self.name).await?;
        let before = self.decode(&secret)?;
        let mut after = before.clone();
        change(&mut after)?;
        if after == before {
            return Ok(None);
        }
        self.write(Some(secret), &after).await?;
        Ok(Some(after))
    }

    pub fn decode(&self, secret: &Secret) -> Result<Stored, StoreError> {
        let data = secret.data.iter().flatten().map(|(key, bytes)| (key.clone(), bytes.0.clone())).collect();
        Stored::decode(data, Notes(secret.annotations().clone()))
            .map_err(|source| StoreError::Damaged { secret: self.to_string(), source })
    }

    /// Reads the admin's own CA. `ca` is what signs now.
    pub async fn load_supplied(&self, ca: Option<&Ca>) -> Result<Material, StoreError> {
        let secret =
            &self.get().await?.ok_or_else(|| StoreError::NotSupplied { secret: self.to_string() })?;
        supplied::read(&self.name, |key| field(secret, key).unwrap_or_default(), ca)
            .map_err(|why| self.unusable(why))
    }

    pub fn unusable(&self, source: PkiError) -> StoreError {
        StoreError::Unusable { secret: self.to_string(), source }
    }

    /// What [`Note::InDoubt`] means, and the command that answers it.
    pub fn explain_doubt(&self, ca: &Ca) -> String {
        let fingerprint = ca.roots().first().map(Cert::fingerprint).unwrap_or_default();
        format!(
            "the operator can't tell whether pods still trust the CA in {self}, so that CA signs until the configured \
             issuer takes over in the usual way. If pods trust only the configured issuer, run \
             `kubectl -n {} annotate --overwrite secret {} {}={fingerprint}`",
            self.namespace,
            self.name,
            Note::SetAside.key(),
        )
    }

    /// Reads the Secret's notes, and none of its keys.
    pub async fn notes(&self) -> Result<Notes, StoreError> {
        Ok(Notes(self.api.get_metadata(&self.name).await?.annotations().clone()))
    }

    /// Sets or removes notes, without reading any key.
    pub async fn write_notes(&self, notes: &[(Note, Option<&str>)]) -> Result<(), StoreError> {
        let annotations: Value = notes.iter().map(|(note, text)| (note.key(), *text)).collect();
        let patch = Patch::Merge(json!({"metadata": {"annotations": annotations}}));
        self.api.patch_metadata(&self.name, &PatchParams::default(), &patch).await?;
        Ok(())
    }
}

impl fmt::Display for CaStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Secret {}/{}", self.namespace, self.name)
    }
}
