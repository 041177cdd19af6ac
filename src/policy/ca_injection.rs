//! The `caBundle` fields of a webhook configuration, a CRD or an APIService, and what each should hold.

use std::collections::BTreeMap;

use jiff::Timestamp;
use k8s_openapi::ByteString;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::{
    ca::Stored,
    pki::{Cert, Name},
    wellknown::FIELD_MANAGER,
};

/// This line parts our roots from the CA that the field had before. A reader of PEM skips it.
const FORMER: &str = "# Gatehouse keeps the former CA while its certificate may be in use:\n";

/// The few fields that injection reads from any of those kinds. The rest is skipped: a CRD's schema can be megabytes.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct InjectionTarget {
    metadata: TargetMetadata,
    webhooks: Vec<TargetWebhook>,
    spec: TargetSpec,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct TargetMetadata {
    name: String,
    resource_version: String,
    managed_fields: Vec<Writer>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
struct Writer {
    manager: String,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct TargetWebhook {
    client_config: Option<Field>,
}

/// A `caBundle`, and the server that it is for.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Field {
    ca_bundle: Option<ByteString>,
    service: Option<ServiceName>,
    url: Option<String>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
struct ServiceName {
    namespace: String,
    name: String,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
struct TargetSpec {
    conversion: Conversion,
    #[serde(flatten)]
    field: Field,
    #[serde(rename = "insecureSkipTLSVerify")]
    insecure: bool,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
struct Conversion {
    webhook: TargetWebhook,
}

/// The CAs that an object's fields had before ours, by server.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct FormerCas(pub BTreeMap<Server, Vec<Cert>>);

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Server {
    /// The name that the API server checks.
    pub host: String,
    /// The namespace of its Service, if it is not called by URL.
    pub namespace: Option<String>,
}

/// What an earlier look at an object has found.
#[derive(Clone, Default)]
pub struct InjectionMemory {
    /// Whether we keep its fields, so that whatever else appears there is drift.
    pub is_ours: bool,
    pub former: FormerCas,
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum CannotInject {
    #[error(
        "it has no webhook and no Service, so there is no `caBundle` to keep up to date; remove the annotation"
    )]
    NoField,
    #[error("it has `insecureSkipTLSVerify`, which can't be combined with a `caBundle`; remove that field")]
    Insecure,
    #[error(
        "it is one of Gatehouse's own webhook configurations, which trust a separate serving CA; remove the annotation"
    )]
    Ours,
}

impl InjectionTarget {
    pub fn name(&self) -> &str {
        &self.metadata.name
    }

    /// Each field, after the JSON pointer to its parent.
    pub fn fields(&self) -> Result<Vec<(String, &Field)>, CannotInject> {
        let hooks =
            self.webhooks.iter().enumerate().map(|(index, hook)| (format!("/webhooks/{index}"), hook));
        let hooks = hooks.chain([("/spec/conversion/webhook".into(), &self.spec.conversion.webhook)]);
        let fields: Vec<_> = hooks
            .filter_map(|(path, hook)| Some((path + "/clientConfig", hook.client_config.as_ref()?)))
            .chain(self.spec.field.service.is_some().then(|| ("/spec".into(), &self.spec.field)))
            .collect();
        match fields[..] {
            _ if self.spec.insecure => Err(CannotInject::Insecure),
            [] => Err(CannotInject::NoField),
            _ => Ok(fields),
        }
    }

    /// The CAs to keep beside ours.
    pub fn former_cas(&self, stored: &Stored, memory: &InjectionMemory, now: Timestamp) -> FormerCas {
        let own = stored.ca.roots();
        let is_ours =
            memory.is_ours || self.metadata.managed_fields.iter().any(|it| it.manager == FIELD_MANAGER);
        let mut former = FormerCas::default();
        for (_, field) in self.fields().unwrap_or_default() {
            let (server, found) = (field.server(), field.roots());
            let kept = match field.text().split_once(FORMER) {
                Some((_, marked)) => Cert::all_from_pem(marked.as_bytes()).unwrap_or_default(),
                None if !is_ours && !found.is_empty() => found,
                // Somebody has removed the former CA on purpose.
                None if found.iter().any(|root| own.contains(root)) => Vec::new(),
                // A manifest has emptied the field, as one with a placeholder does.
                None => memory.former.0.get(&server).cloned().unwrap_or_default(),
            };
            // A root that we have retired must not come back with an old manifest.
            let is_foreign = |it: &&Cert| !own.contains(it) && !stored.has_retired(it);
            let all = former.0.entry(server).or_default();
            *all = Cert::sorted(kept.iter().filter(is_foreign).filter(|it| it.not_after > now).chain(&*all));
        }
        former.0.retain(|_, kept| !kept.is_empty());
        former
    }

    /// A JSON patch, or `None` if every field is current. The patch fails if the object changed after it was read.
    pub fn patch(&self, own: &[Cert], former: &FormerCas) -> Result<Option<Value>, CannotInject> {
        let own = Cert::bundle(own);
        let change = |(path, field): (String, &Field)| {
            let kept = former.0.get(&field.server()).map(|kept| format!("{FORMER}{}", Cert::bundle(kept)));
            let wanted = ByteString(format!("{own}{}", kept.unwrap_or_default()).into());
            (field.ca_bundle.as_ref() != Some(&wanted))
                .then(|| json!({"op": "add", "path": path + "/caBundle", "value": wanted}))
        };
        let mut patch: Vec<_> = self.fields()?.into_iter().filter_map(change).collect();
        Ok((!patch.is_empty()).then(|| {
            patch.push(json!({"op": "replace", "path": "/metadata/resourceVersion", "value": self.metadata.resource_version}));
            patch.into()
        }))
    }

    /// Whether every field has exactly these roots, apart from a former CA.
    pub fn has(&self, own: &[Cert]) -> bool {
        let own = Cert::bundle(own);
        self.fields()
            .unwrap_or_default()
            .iter()
            .all(|(_, field)| field.text().split(FORMER).next() == Some(&own))
    }
}

impl Field {
    pub fn server(&self) -> Server {
        let of_url = || Some(Name::host_of(&self.url.as_ref()?.parse().ok()?)?.to_string());
        let of_service = self.service.as_ref().map(|it| format!("{}.{}.svc", it.name, it.namespace));
        Server {
            host: of_service.or_else(of_url).unwrap_or_default(),
            namespace: self.service.as_ref().map(|it| it.namespace.clone()),
        }
    }

    pub fn roots(&self) -> Vec<Cert> {
        Cert::all_from_pem(self.text().as_bytes()).unwrap_or_default()
    }

    fn text(&self) -> &str {
        self.ca_bundle.as_ref().and_then(|bundle| str::from_utf8(&bundle.0).ok()).unwrap_or_default()
    }
}
