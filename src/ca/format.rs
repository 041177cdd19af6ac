//! How a [`Ca`] is stored in a Secret. The layouts are a promise to every later release, and
//! `docs/reference/stored-ca.md` lists them.
//!
//! Format 1 holds a built-in CA and its own rotation, and is written whenever that is all there is, so
//! that an older release can read it. Format 2 holds everything else.

use std::collections::BTreeMap;

use jiff::Timestamp;
use serde_json::json;

use super::{Ca, CaSigner, NextSigner, Retiring};
use crate::pki::{BadLayout, CaKeyPair, Cert, PkiError, PrivateKey};

type Entries = BTreeMap<String, String>;

impl Ca {
    pub fn encode(&self) -> Entries {
        let mut data = self.encode_built_in().unwrap_or_else(|| self.encode_any());
        data.extend(
            self.next.as_ref().and_then(|next| next.switch_at).map(|at| ("switch-at".into(), at.to_string())),
        );
        data.extend(self.retiring.as_ref().map(|old| ("retire-at".into(), old.retire_at.to_string())));
        // Older releases ignore this entry, so it needs no new format.
        data.extend(self.request_key.as_ref().map(|key| ("request.key".into(), key.to_pem())));
        data
    }

    fn encode_built_in(&self) -> Option<Entries> {
        let CaSigner::BuiltIn { root, intermediate: Some(intermediate) } = &self.signer else { return None };
        if !self.former_issuers.is_empty() || self.former_token_key.is_some() {
            return None;
        }
        let other = match (&self.next, &self.retiring) {
            (None, None) => None,
            (Some(NextSigner { signer: CaSigner::BuiltIn { root, .. }, .. }), None) => {
                Some(("next-root", &root.cert, &root.key))
            }
            (None, Some(Retiring { roots, root_key: Some(key), .. })) => {
                Some(("previous-root", roots.first()?, key))
            }
            _ => return None,
        };
        let mut data = Entries::from([("format".into(), "1".into())]);
        let always =
            [("root", &root.cert, &root.key), ("intermediate", &intermediate.cert, &intermediate.key)];
        for (name, cert, key) in always.into_iter().chain(other) {
            data.extend([(format!("{name}.crt"), cert.to_pem()), (format!("{name}.key"), key.to_pem())]);
        }
        Some(data)
    }

    fn encode_any(&self) -> Entries {
        let retiring = self.retiring.as_ref();
        let entries = [
            ("format", Some("2".into())),
            ("signer.json", Some(json!(self.signer).to_string())),
            ("next-signer.json", self.next.as_ref().map(|next| json!(next.signer).to_string())),
            ("previous-root.crt", retiring.map(|old| Cert::bundle(&old.roots))),
            ("previous-root.key", retiring.and_then(|old| old.root_key.as_ref()).map(PrivateKey::to_pem)),
            ("former-issuers.crt", Some(Cert::bundle(&self.former_issuers)).filter(|pem| !pem.is_empty())),
            ("former-token-key", self.former_token_key.as_ref().map(hex::encode)),
        ];
        entries.into_iter().filter_map(|(name, text)| Some((name.into(), text?))).collect()
    }

    pub fn decode<'a>(get: impl Fn(&str) -> Option<&'a [u8]>) -> Result<Self, PkiError> {
        let reader = EntryReader(&get);
        let ca = match reader.text("format")?.as_str() {
            "1" => reader.built_in()?,
            "2" => reader.any()?,
            other => return Err(BadLayout::Format(other.into()).into()),
        };
        ca.signer.local()?;
        Ok(Self { request_key: reader.optional("request.key", |name| reader.key(name))?, ..ca })
    }
}

struct EntryReader<'a, 'b>(&'b dyn Fn(&str) -> Option<&'a [u8]>);

impl EntryReader<'_, '_> {
    fn built_in(&self) -> Result<Ca, PkiError> {
        let has =
            |name: &str| ["crt", "key"].iter().any(|suffix| self.0(&format!("{name}.{suffix}")).is_some());
        let (mut next, mut retiring) = (None, None);
        match (has("next-root"), has("previous-root")) {
            (false, false) => {}
            (true, false) => {
                next = Some(
                    self.next(CaSigner::BuiltIn { root: self.key_pair("next-root")?, intermediate: None })?,
                );
            }
            (false, true) => {
                let CaKeyPair { cert, key } = self.key_pair("previous-root")?;
                retiring = Some(Retiring {
                    roots: vec![cert],
                    root_key: Some(key),
                    retire_at: self.time("retire-at")?,
                });
            }
            (true, true) => return Err(BadLayout::TwoStages.into()),
        }
        let (root, intermediate) = (self.key_pair("root")?, self.key_pair("intermediate")?);
        if !intermediate.cert.is_signed_by(&root.cert) {
            return Err(BadLayout::ForeignIntermediate.into());
        }
        Ok(Ca { next, retiring, ..Ca::new(CaSigner::BuiltIn { root, intermediate: Some(intermediate) }) })
    }

    fn any(&self) -> Result<Ca, PkiError> {
        // serde's message could quote a key.
        let signer = |name| {
            Ok::<_, PkiError>(serde_json::from_str(&self.text(name)?).map_err(|_| BadLayout::Entry(name))?)
        };
        let retiring = |name| {
            let root_key = self.optional("previous-root.key", |name| self.key(name))?;
            Ok(Retiring { roots: self.certs(name)?, root_key, retire_at: self.time("retire-at")? })
        };
        let token_key = |name| Ok(hex::decode(self.text(name)?).map_err(|_| BadLayout::Entry(name))?);
        Ok(Ca {
            signer: signer("signer.json")?,
            next: self.optional("next-signer.json", |name| self.next(signer(name)?))?,
            retiring: self.optional("previous-root.crt", retiring)?,
            former_issuers: self.optional("former-issuers.crt", |name| self.certs(name))?.unwrap_or_default(),
            former_token_key: self.optional("former-token-key", token_key)?,
            request_key: None,
        })
    }

    fn next(&self, signer: CaSigner) -> Result<NextSigner, PkiError> {
        Ok(NextSigner { signer, switch_at: self.optional("switch-at", |name| self.time(name))? })
    }

    fn key_pair(&self, name: &'static str) -> Result<CaKeyPair, PkiError> {
        let (cert, key) =
            (self.certs(&format!("{name}.crt"))?.swap_remove(0), self.key(&format!("{name}.key"))?);
        if cert.certifies(&key) { Ok(CaKeyPair { cert, key }) } else { Err(BadLayout::WrongKey(name).into()) }
    }

    fn optional<T>(
        &self,
        name: &'static str,
        read: impl FnOnce(&'static str) -> Result<T, PkiError>,
    ) -> Result<Option<T>, PkiError> {
        self.0(name).map(|_| read(name)).transpose()
    }

    fn certs(&self, name: &str) -> Result<Vec<Cert>, PkiError> {
        Cert::all_from_pem(self.bytes(name)?).map_err(|error| error.within(name))
    }

    fn key(&self, name: &str) -> Result<PrivateKey, PkiError> {
        PrivateKey::from_pem(self.bytes(name)?).map_err(|error| error.within(name))
    }

    fn time(&self, name: &'static str) -> Result<Timestamp, PkiError> {
        Ok(self.text(name)?.parse().map_err(|_| BadLayout::Time(name))?)
    }

    fn text(&self, name: &str) -> Result<String, PkiError> {
        Ok(String::from_utf8_lossy(self.bytes(name)?.trim_ascii()).into())
    }

    fn bytes(&self, name: &str) -> Result<&[u8], BadLayout> {
        self.0(name).ok_or_else(|| BadLayout::Missing(name.into()))
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    const NOW: Timestamp = Timestamp::constant(1_800_000_000, 0);

    fn key_pair(parent: Option<&CaKeyPair>) -> CaKeyPair {
        CaKeyPair::new_ca("test", parent, Duration::from_hours(1), NOW).unwrap()
    }

    fn steady() -> Ca {
        let root = key_pair(None);
        Ca::new(CaSigner::BuiltIn { intermediate: Some(key_pair(Some(&root))), root })
    }

    fn decode(data: &Entries) -> Result<Ca, PkiError> {
        Ca::decode(|key| data.get(key).map(String::as_bytes))
    }

    #[test]
    fn each_stage_of_a_built_in_ca_has_the_keys_of_format_1() {
        let next = |switch_at| {
            Some(NextSigner {
                signer: CaSigner::BuiltIn { root: key_pair(None), intermediate: None },
                switch_at,
            })
        };
        let old = key_pair(None);
        let retiring = Some(Retiring { roots: vec![old.cert], root_key: Some(old.key), retire_at: NOW });
        for (ca, extra) in [
            (steady(), ""),
            (Ca { next: next(None), ..steady() }, "next-root.crt next-root.key"),
            (Ca { next: next(Some(NOW)), ..steady() }, "next-root.crt next-root.key switch-at"),
            (Ca { retiring, ..steady() }, "previous-root.crt previous-root.key retire-at"),
        ] {
            let data = ca.encode();
            let always = ["format", "intermediate.crt", "intermediate.key", "root.crt", "root.key"];
            let others: Vec<_> =
                data.keys().map(String::as_str).filter(|key| !always.contains(key)).collect();
            assert_eq!((data["format"].as_str(), others.join(" ").as_str()), ("1", extra));
            assert_eq!(decode(&data), Ok(ca));
        }
    }

    #[test]
    fn format_2_reads_as_it_is_documented() {
        let (root, other) = (key_pair(None), key_pair(None));
        let issuing = key_pair(Some(&root));
        let held = json!({"source": {"vault": "https://vault/v1/pki"}, "key": issuing.key, "chain": [issuing.cert], "roots": [root.cert]});
        let access = json!({"url": "https://step", "roots": [other.cert], "provisionerName": "it", "provisionerKid": null, "password": "secret", "passwordPath": "/p"});
        let data = Entries::from(
            [
                ("format", "2".into()),
                ("signer.json", json!({"key": held}).to_string()),
                ("next-signer.json", json!({"stepCa": access}).to_string()),
                ("switch-at", NOW.to_string()),
                ("previous-root.crt", root.cert.to_pem() + &other.cert.to_pem()),
                ("retire-at", NOW.to_string()),
                ("former-issuers.crt", issuing.cert.to_pem()),
                ("former-token-key", "00ff".into()),
                ("request.key", other.key.to_pem()),
            ]
            .map(|(key, text): (&str, String)| (key.into(), text)),
        );
        let ca = decode(&data).unwrap();
        assert_eq!(ca.signer.to_string(), "an intermediate from Vault at https://vault/v1/pki");
        assert_eq!((ca.roots(), ca.encode()), (vec![root.cert, other.cert], data));
    }

    #[test]
    fn damage_is_named() {
        let (valid, other) = (steady().encode(), steady().encode());
        for (key, value, expected) in [
            ("format", "3", "it has format `3`"),
            ("format", "2", "`signer.json` is missing"),
            ("root.crt", "junk", "root.crt: no PEM block"),
            ("root.key", &other["root.key"], "root.key does not belong to root.crt"),
            ("next-root.crt", &other["root.crt"], "`next-root.key` is missing"),
        ] {
            let mut damaged = valid.clone();
            damaged.insert(key.into(), value.into());
            let error = decode(&damaged).unwrap_err().to_string();
            assert!(error.contains(expected), "{key}: {error}");
        }
    }
}
