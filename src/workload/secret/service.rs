//! A Service that asks for a Secret with `gatehouse.dev/secret`.

use serde::Deserialize;

use super::Asker;
use crate::{
    config::InvalidValue,
    policy::{Denial, Rules},
    text::{message, quote},
    wellknown::{ISSUE_LABEL, is_object_name},
    workload::{
        annotations::{self, DURATION, FORMATS, KEY_TYPE, PKCS12_ALIAS, PKCS12_PASSWORD, SANS, SECRET},
        metadata::{self, AnnotationReader, Metadata},
    },
};

/// The annotations that mean something on a Service.
pub const USED: [&str; 7] = [SECRET, SANS, DURATION, KEY_TYPE, FORMATS, PKCS12_PASSWORD, PKCS12_ALIAS];

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct Service {
    pub metadata: Metadata,
    spec: ServiceSpec,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
struct ServiceSpec {
    #[serde(rename = "clusterIP")]
    cluster_ip: Option<String>,
}

impl Service {
    /// Returns `None` if it asks for no Secret.
    pub fn secret_name(&self) -> Result<Option<String>, Denial> {
        let mut reader = AnnotationReader::new(&self.metadata);
        let name = reader.parse(SECRET, |name| {
            is_object_name(name)
                .then(|| name.into())
                .ok_or(InvalidValue("write a Secret's name, such as `web-tls`"))
        });
        reader.finish().map(|()| name)
    }

    pub(super) fn is_headless(&self) -> bool {
        self.spec.cluster_ip.as_deref() == Some("None")
    }

    /// Everything that can be said from the Service alone.
    pub fn warnings(self, namespace: &str, rules: &Rules) -> Vec<String> {
        let (bad_name, asker) = (self.secret_name().err(), Asker::from(self));
        let has = |key: &&str| asker.metadata.annotation(key).is_some();
        let mut warnings: Vec<_> = metadata::misspelled(&asker.metadata).collect();
        if has(&SECRET) {
            let refusals = [bad_name, asker.layout().err(), asker.certificate(namespace, rules).err()];
            warnings.extend(
                refusals
                    .into_iter()
                    .flatten()
                    .map(|why| format!("Gatehouse will refuse the Secret: {}", message(&why))),
            );
        } else if let Some(key) = USED.into_iter().find(has) {
            warnings.push(format!("annotation {key} has no effect without {SECRET}; add it to get a Secret"));
        }
        let ignored = annotations::ALL.into_iter().filter(|key| has(key) && !USED.contains(key));
        warnings.extend(ignored.map(|key| format!("annotation {key} has no effect on a Service; use {SECRET} to ask for a certificate, and {SANS} to add names")));
        warnings.truncate(metadata::MAX_WARNINGS);
        warnings
    }
}

/// Says where our annotations belong, for an Ingress that has one.
pub fn ingress_warning(ingress: &Metadata) -> Option<String> {
    let key = quote(ingress.annotations.as_ref()?.keys().next()?);
    Some(format!(
        "annotation {key} has no effect on an Ingress; give its Secret the label {ISSUE_LABEL}=true and the hosts in {SANS}"
    ))
}
