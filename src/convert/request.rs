//! What a Certificate asks for, as the annotations of a Secret.

use std::collections::BTreeMap;

use serde_json::Value;

use super::model::{CertManagerSpec, Certificate, PrivateKeySpec};
use crate::{
    config::{delivery::word, duration},
    files::DEFAULT_PASSWORD,
    pki::{Attribute, KeyType, Name},
    policy::{
        Rules,
        names::{ForbiddenAttribute, ForbiddenName, NameContext},
    },
    workload::annotations::{DURATION, FORMATS, KEY_TYPE, NAME, PKCS12_PASSWORD, SANS, SUBJECT, USAGES},
};

#[derive(Default)]
pub struct SecretAnnotations {
    pub values: BTreeMap<&'static str, String>,
    /// What the Secret won't have, each with the reason if there is one to give.
    pub dropped: Vec<String>,
    /// The entries of `allowedNames` that would keep some of that.
    pub grants: Vec<String>,
}

impl SecretAnnotations {
    /// Unless it `may_be_client`, the certificate is for a server alone.
    pub fn of(certificate: &Certificate, may_be_client: bool, rules: &Rules) -> Self {
        let (mut it, spec) = (Self::default(), &certificate.spec);
        it.add_names(spec, &certificate.id.namespace, rules);
        it.add_subject(spec, &certificate.id.namespace, rules);
        it.add_lifetime(spec, rules);
        it.add_key(&spec.private_key);
        it.add_stores(spec);

        let [is_server, is_client, is_any] =
            ["server auth", "client auth", "any"].map(|it| certificate.has_usage(it));
        if is_server && !is_client && !is_any {
            it.set(USAGES, "server");
        } else if !may_be_client {
            it.set(USAGES, "server");
            it.dropped.push("its use as a client's certificate".into());
        } else if is_client && !is_server && !is_any {
            it.set(USAGES, "client");
        }
        let known = ["server auth", "client auth", "any", "signing", "digital signature", "key encipherment"];
        let others = spec.usages.iter().filter(|usage| !known.contains(&usage.as_str()));
        it.dropped.extend(others.map(|usage| format!("the usage `{usage}`")));
        it.dropped.extend(spec.rest.iter().filter(|(_, value)| !is_empty(value)).map(
            |(key, _)| match &**key {
                "renewBefore" | "renewBeforePercentage" => {
                    format!("`{key}`, as renewal comes with a third of the lifetime left")
                }
                _ => format!("`{key}`"),
            },
        ));
        it
    }

    pub fn has_names(&self) -> bool {
        [NAME, SANS].iter().any(|key| self.values.contains_key(key))
    }

    fn add_names(&mut self, spec: &CertManagerSpec, namespace: &str, rules: &Rules) {
        let context = NameContext { namespace, ..NameContext::default() };
        let mut keep = |text: &&String| {
            let checked =
                text.parse::<Name>().map_err(Into::into).and_then(|name| rules.names.check(name, &context));
            match &checked {
                Ok(_) if text.contains([',', '{', '}']) => self.dropped.push(format!("the name `{text}`")),
                Ok(_) => return true,
                Err(ForbiddenName::NotOwned { .. }) => self.needs_grant(text),
                Err(why) => self.dropped.push(format!("a name, as {why}")),
            }
            false
        };
        let all = [&spec.dns_names, &spec.ip_addresses, &spec.uris, &spec.email_addresses];
        let sans: Vec<_> = all.into_iter().flatten().filter(&mut keep).map(String::as_str).collect();
        let common_name = Some(&spec.common_name).filter(|name| !name.is_empty()).filter(keep);
        self.set(NAME, common_name.map_or("", String::as_str));
        self.set(SANS, &sans.join(","));
    }

    fn add_subject(&mut self, spec: &CertManagerSpec, namespace: &str, rules: &Rules) {
        let mut kept = Vec::new();
        for (key, values) in spec.subject.iter().filter(|(_, values)| !is_empty(values)).rev() {
            let new = match &**key {
                "organizations" => Attribute::organization,
                "organizationalUnits" => Attribute::unit,
                _ => {
                    self.dropped.push(format!("`subject.{key}`"));
                    continue;
                }
            };
            for value in values.as_array().into_iter().flatten().filter_map(Value::as_str) {
                match new(value)
                    .map_err(Into::into)
                    .and_then(|it| rules.names.check_attribute(it, Some(namespace)))
                {
                    Ok(attribute) => kept.push(attribute.to_string()),
                    Err(ForbiddenAttribute::NotGranted(attribute)) => {
                        self.needs_grant(&attribute.to_string());
                    }
                    Err(why) => self.dropped.push(format!("a part of the subject, as {why}")),
                }
            }
        }
        self.set(SUBJECT, &kept.join(","));
    }

    fn add_lifetime(&mut self, spec: &CertManagerSpec, rules: &Rules) {
        let Some(text) = &spec.duration else { return };
        let allowed = &rules.secret_lifetimes;
        match duration::parse(text) {
            Ok(asked) => {
                let nearest = duration::display(asked.max(allowed.min).min(allowed.max)).to_string();
                self.dropped.extend(
                    allowed.check(asked).err().map(|why| format!("the duration for {nearest}, as {why}")),
                );
                self.set(DURATION, &nearest);
            }
            Err(why) => self.dropped.push(format!("the duration `{text}`: {why}")),
        }
    }

    fn add_key(&mut self, key: &PrivateKeySpec) {
        let (key_type, is_exact) = match (&*key.algorithm.to_ascii_uppercase(), key.size) {
            ("ECDSA", 0 | 256) => (KeyType::EcP256, true),
            ("ECDSA", size) => (KeyType::EcP384, size == 384),
            ("ED25519", _) => (KeyType::Ed25519, true),
            (_, size @ 0..=2048) => (KeyType::Rsa2048, size % 2048 == 0),
            (_, size @ 2049..=3072) => (KeyType::Rsa3072, size == 3072),
            (_, size) => (KeyType::Rsa4096, size == 4096),
        };
        self.set(KEY_TYPE, &word(&key_type));
        let differences = [
            (!is_exact).then(|| format!("the key size {} for `{}`", key.size, word(&key_type))),
            (key.encoding == "PKCS1").then(|| "`encoding: PKCS1`, as keys are PKCS#8".into()),
            (key.rotation_policy == "Never")
                .then(|| "`rotationPolicy: Never`, as each certificate has a new key".into()),
        ];
        self.dropped.extend(differences.into_iter().flatten());
    }

    fn add_stores(&mut self, spec: &CertManagerSpec) {
        for (format, store) in spec.keystores.iter().filter(|(_, store)| store.create) {
            if format != "pkcs12" {
                self.dropped.push(format!(
                    "the {} stores, for which Java can read PKCS#12",
                    format.to_ascii_uppercase()
                ));
                continue;
            }
            self.set(FORMATS, "pkcs12");
            match &store.password {
                Some(password) => self.set(PKCS12_PASSWORD, password),
                None => self.dropped.push(format!(
                    "the PKCS#12 stores' `passwordSecretRef`, so their password is `{DEFAULT_PASSWORD}` unless you set {PKCS12_PASSWORD}"
                )),
            }
        }
    }

    fn needs_grant(&mut self, what: &str) {
        if !self.grants.iter().any(|it| it == what) {
            self.dropped.push(format!("`{what}`, which needs a grant"));
            self.grants.push(what.into());
        }
    }

    fn set(&mut self, key: &'static str, value: &str) {
        self.values.extend((!value.is_empty()).then(|| (key, value.into())));
    }
}

fn is_empty(value: &Value) -> bool {
    match value {
        Value::Array(items) => items.is_empty(),
        Value::Object(entries) => entries.is_empty(),
        other => other == "",
    }
}
