//! The certificate that a Service or a Secret asks for, and whether it may have that.

use kube::core::ObjectMeta;

use super::{NAMES, SecretOwner, Service, owner};
use crate::{
    config::{InvalidValue, delivery::word},
    files::Layout,
    pki::{
        Attribute, CertificateSpec, KeyType, MAX_ATTRIBUTES, MAX_COMMON_NAME, MAX_SANS, Name, Subject, Usage,
        sha256_hex,
    },
    policy::{
        Denial, Rules,
        names::{ForbiddenName, NameContext},
    },
    text::message,
    wellknown::ISSUE_LABEL,
    workload::{
        annotations::{
            DURATION, FORMATS, INJECT_CA, KEY_TYPE, NAME, PKCS12_ALIAS, PKCS12_PASSWORD, SANS, SECRET,
            SUBJECT, USAGES,
        },
        file_options::{self, FileOptions},
        metadata::{self, AnnotationReader, Metadata},
        pod::{MAX_SAN_BYTES, lifetime},
    },
};

/// The annotations that mean something on a Secret.
pub const USED: [&str; 10] =
    [NAME, SANS, USAGES, SUBJECT, DURATION, KEY_TYPE, FORMATS, PKCS12_PASSWORD, PKCS12_ALIAS, INJECT_CA];

/// The object whose annotations say what a Secret is to hold.
pub struct Asker {
    pub metadata: Metadata,
    kind: AskerKind,
}

#[derive(Clone, Copy)]
enum AskerKind {
    Service { is_headless: bool },
    Secret,
}

#[derive(Clone, Debug)]
pub struct SecretCertificate {
    pub spec: CertificateSpec,
    pub key_type: KeyType,
}

#[derive(Debug, thiserror::Error)]
enum BadName {
    #[error("here the only placeholder is {{namespace}}")]
    Placeholder,
    #[error(transparent)]
    Forbidden(#[from] ForbiddenName),
}

impl From<Service> for Asker {
    fn from(service: Service) -> Self {
        Self { kind: AskerKind::Service { is_headless: service.is_headless() }, metadata: service.metadata }
    }
}

impl Asker {
    pub fn of_secret(secret: &ObjectMeta) -> Self {
        let ObjectMeta { name, uid, annotations, .. } = secret.clone();
        Self { metadata: Metadata { name, uid, annotations, ..Metadata::default() }, kind: AskerKind::Secret }
    }

    /// Its name, if it is a Service.
    pub fn service(&self) -> Option<&str> {
        // A generated name is not there yet at admission.
        matches!(self.kind, AskerKind::Service { .. })
            .then(|| self.metadata.name.as_deref().unwrap_or("generated"))
    }

    pub fn uid(&self) -> &str {
        self.metadata.uid.as_deref().unwrap_or_default()
    }

    pub fn layout(&self) -> Result<Layout, Denial> {
        let mut reader = AnnotationReader::new(&self.metadata);
        let layout = FileOptions::read(&mut reader).layout(NAMES);
        reader.finish().map(|()| layout)
    }

    pub fn certificate(&self, namespace: &str, rules: &Rules) -> Result<SecretCertificate, Denial> {
        let mut reader = AnnotationReader::new(&self.metadata);
        let subject = self.subject(&mut reader, namespace, rules);
        let lifetime =
            lifetime(&mut reader, &rules.secret_lifetimes).unwrap_or(rules.secret_lifetimes.default);
        // With no pod in it, the certificate is no credential at the authority.
        let mut spec = CertificateSpec::new(subject, lifetime);
        if matches!(self.kind, AskerKind::Secret) {
            spec.usage = reader.parse(USAGES, usage).unwrap_or(Usage::Both);
            spec.attributes = self.attributes(&mut reader, namespace, rules);
        }
        let key_type = file_options::key_type(&mut reader).unwrap_or_default();
        reader.finish().map(|()| SecretCertificate { spec, key_type })
    }

    fn subject(&self, reader: &mut AnnotationReader<'_>, namespace: &str, rules: &Rules) -> Subject {
        let context = NameContext { namespace, ..NameContext::default() };
        let permitted = |text: &str| {
            let text = text.replace("{namespace}", namespace);
            if text.contains(['{', '}']) {
                return Err(BadName::Placeholder);
            }
            let name = rules.names.check(text.parse().map_err(ForbiddenName::from)?, &context)?;
            Ok((text, name))
        };

        let mut subject = Subject::default();
        if let Some(service) = self.service() {
            let own = format!("{service}.{namespace}.svc");
            let wildcard =
                matches!(self.kind, AskerKind::Service { is_headless: true }).then(|| format!("*.{own}"));
            for text in
                [&own].into_iter().chain(&wildcard).flat_map(|name| rules.names.with_cluster_domain(name))
            {
                match permitted(&text) {
                    Ok((_, name)) => subject.sans.push(name),
                    // The user did not ask for this name, so it is simply left out if the CA's constraints exclude it.
                    Err(BadName::Forbidden(ForbiddenName::Constraints(_))) if text != own => {}
                    Err(why) => reader.reject(SECRET, why),
                }
            }
            subject.common_name = own;
        } else if let Some((text, name)) = reader.parse(NAME, permitted) {
            let is_needed = reader.list(SANS).next().is_none() || text.len() > MAX_COMMON_NAME;
            subject = Subject { common_name: text, sans: Vec::from_iter(is_needed.then_some(name)) };
        }
        for item in reader.list(SANS).take(MAX_SANS + 1) {
            match permitted(item) {
                Ok((_, name)) if subject.sans.contains(&name) => {}
                Ok((_, name)) => subject.sans.push(name),
                Err(why) => reader.reject(SANS, why),
            }
        }

        let size: usize = subject.sans.iter().map(Name::size).sum();
        if subject.sans.len() > MAX_SANS || reader.list(SANS).nth(MAX_SANS).is_some() || size > MAX_SAN_BYTES
        {
            let limit = format!(
                "a certificate holds at most {MAX_SANS} SANs, and {} KiB of them",
                MAX_SAN_BYTES >> 10
            );
            reader.reject(SANS, limit + "; use a wildcard");
        }
        if subject.common_name.is_empty() {
            if !reader.has(NAME) && reader.list(SANS).next().is_none() {
                reader.reject(NAME, format!("the Secret names no certificate; add {SANS}, or a common name"));
            }
            subject.common_name = subject.sans.first().map(Name::to_string).unwrap_or_default();
        }
        subject
    }

    fn attributes(
        &self,
        reader: &mut AnnotationReader<'_>,
        namespace: &str,
        rules: &Rules,
    ) -> Vec<Attribute> {
        let text = self.metadata.annotation(SUBJECT).unwrap_or_default().replace("{namespace}", namespace);
        let mut attributes = Vec::new();
        for (index, attribute) in Attribute::list(&text).take(MAX_ATTRIBUTES + 1).enumerate() {
            match attribute
                .map_err(Into::into)
                .and_then(|it| rules.names.check_attribute(it, Some(namespace)))
            {
                _ if index == MAX_ATTRIBUTES => {
                    reader.reject(SUBJECT, format!("list at most {MAX_ATTRIBUTES}"));
                }
                Ok(attribute) => attributes.push(attribute),
                Err(why) => reader.reject(SUBJECT, why),
            }
        }
        attributes
    }
}

impl SecretCertificate {
    pub fn checksum(&self) -> String {
        let Self { spec, key_type } = self;
        // For both usages this is the text that earlier releases hashed, or an upgrade would replace every key.
        let usage = match spec.usage {
            Usage::Server => " server",
            Usage::Client => " client",
            Usage::Both => "",
        };
        sha256_hex(
            format!("{} {} {}{usage}", spec.names(), spec.lifetime.as_secs(), word(key_type)).as_bytes(),
        )
    }
}

/// Everything that can be said from a Secret's manifest alone.
pub fn warnings(secret: &ObjectMeta, namespace: &str, rules: &Rules) -> Vec<String> {
    let asker = Asker::of_secret(secret);
    let refusals = [asker.layout().err(), asker.certificate(namespace, rules).err()].into_iter().flatten();
    let problems = match owner(secret) {
        SecretOwner::Itself => {
            refusals.map(|why| format!("Gatehouse will refuse the Secret: {}", message(&why))).collect()
        }
        _ => Vec::from_iter(
            [NAME, SANS]
                .into_iter()
                .find(|key| asker.metadata.annotation(key).is_some())
                .map(|key| format!("annotation {key} has no effect without the label {ISSUE_LABEL}=true")),
        ),
    };
    metadata::misspelled(&asker.metadata).chain(problems).collect()
}

fn usage(text: &str) -> Result<Usage, InvalidValue> {
    let words: Vec<_> = text.split(',').map(|word| word.trim().to_ascii_lowercase()).collect();
    let has = |wanted: &str| words.iter().any(|word| word == wanted);
    Usage::of(has("server"), has("client"))
        .filter(|_| words.iter().all(|word| ["server", "client", ""].contains(&word.as_str())))
        .ok_or(InvalidValue("write `server`, `client`, or both with a comma between them"))
}
