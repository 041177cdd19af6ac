//! What a Service asks for with `gatehouse.dev/secret`, and whether it may have that.

use std::time::Duration;

use serde::Deserialize;

use crate::{
    config::{InvalidValue, delivery::word},
    files::Layout,
    pki::{KeyType, MAX_SANS, Name, Subject, sha256_hex},
    policy::{
        Denial, Rules,
        names::{ForbiddenName, NameContext},
    },
    text::message,
    wellknown::is_object_name,
    workload::{
        annotations::{self, DURATION, FORMATS, KEY_TYPE, PKCS12_ALIAS, PKCS12_PASSWORD, SANS, SECRET},
        file_options::{self, FileNames, FileOptions},
        metadata::{self, Metadata, Reader},
        pod::lifetime,
    },
};

/// The annotations that mean something on a Service.
pub const USED: [&str; 7] = [SECRET, SANS, DURATION, KEY_TYPE, FORMATS, PKCS12_PASSWORD, PKCS12_ALIAS];
pub const NAMES: FileNames<'_> = FileNames { cert: "tls.crt", key: "tls.key", roots: "ca.crt" };

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct Service {
    pub metadata: Metadata,
    spec: Spec,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
struct Spec {
    #[serde(rename = "clusterIP")]
    cluster_ip: Option<String>,
}

#[derive(Clone, Debug)]
pub struct SecretCertificate {
    pub subject: Subject,
    pub lifetime: Duration,
    pub key_type: KeyType,
}

#[derive(Debug, thiserror::Error)]
enum BadName {
    #[error("on a Service, the only placeholder is {{namespace}}")]
    Placeholder,
    #[error(transparent)]
    Forbidden(#[from] ForbiddenName),
}

impl SecretCertificate {
    pub fn checksum(&self) -> String {
        let Self { subject, lifetime, key_type } = self;
        sha256_hex(format!("{subject} {} {}", lifetime.as_secs(), word(key_type)).as_bytes())
    }
}

impl Service {
    /// `None` if it asks for no Secret.
    pub fn secret_name(&self) -> Result<Option<&str>, Denial> {
        let mut reader = Reader::new(&self.metadata);
        let name = reader.parse(SECRET, |name| {
            is_object_name(name)
                .then_some(name)
                .ok_or(InvalidValue("write a Secret's name, such as `web-tls`"))
        });
        reader.finish().map(|()| name)
    }

    pub fn layout(&self) -> Result<Layout, Denial> {
        let mut reader = Reader::new(&self.metadata);
        let layout = FileOptions::read(&mut reader).layout(NAMES);
        reader.finish().map(|()| layout)
    }

    pub fn certificate(&self, namespace: &str, rules: &Rules) -> Result<SecretCertificate, Denial> {
        let mut reader = Reader::new(&self.metadata);
        let context = NameContext { namespace, ..NameContext::default() };
        let permitted = |text: &str| {
            Ok::<_, BadName>(rules.names.check(text.parse::<Name>().map_err(ForbiddenName::from)?, &context)?)
        };

        // A generated name is not there yet at admission.
        let own = format!("{}.{namespace}.svc", self.metadata.name.as_deref().unwrap_or("generated"));
        let wildcard = (self.spec.cluster_ip.as_deref() == Some("None")).then(|| format!("*.{own}"));
        let mut sans = Vec::new();
        for text in [&own].into_iter().chain(&wildcard).flat_map(|name| rules.names.with_cluster_domain(name))
        {
            match permitted(&text) {
                Ok(name) => sans.push(name),
                // The user did not ask for this name, so it is simply left out if the CA's constraints exclude it.
                Err(BadName::Forbidden(ForbiddenName::Constraints(_))) if text != own => {}
                Err(why) => reader.reject(SECRET, why),
            }
        }
        for item in reader.list(SANS).take(MAX_SANS + 1) {
            let text = item.replace("{namespace}", namespace);
            match if text.contains(['{', '}']) { Err(BadName::Placeholder) } else { permitted(&text) } {
                Ok(name) if sans.contains(&name) => {}
                Ok(name) => sans.push(name),
                Err(why) => reader.reject(SANS, why),
            }
        }
        if sans.len() > MAX_SANS || reader.list(SANS).nth(MAX_SANS).is_some() {
            reader.reject(SANS, format!("a certificate holds at most {MAX_SANS} SANs; use a wildcard"));
        }

        let certificate = SecretCertificate {
            subject: Subject { common_name: own, sans },
            lifetime: lifetime(&mut reader, &rules.secret_lifetimes)
                .unwrap_or(rules.secret_lifetimes.default),
            key_type: file_options::key_type(&mut reader).unwrap_or_default(),
        };
        reader.finish().map(|()| certificate)
    }

    /// Everything that can be said from the Service alone.
    pub fn warnings(&self, namespace: &str, rules: &Rules) -> Vec<String> {
        let has = |key: &&str| self.metadata.annotation(key).is_some();
        let mut warnings: Vec<_> = metadata::misspelled(&self.metadata).collect();
        if has(&SECRET) {
            let refusals =
                [self.secret_name().err(), self.layout().err(), self.certificate(namespace, rules).err()];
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
