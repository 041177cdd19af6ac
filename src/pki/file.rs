//! A file of CA certificates as people have them: PEM, DER or PKCS#7, with other text in between, and perhaps cut off.

use yasna::{BERReader, Tag, models::ObjectIdentifier};

use super::{BadCa, Cert, Flaw, PkiError};

const BEGIN: &str = "-----BEGIN ";
const END: &str = "-----END ";
/// These are `serverAuth`, `clientAuth` and `anyExtendedKeyUsage`.
const TLS_PURPOSES: [&[u64]; 3] =
    [&[1, 3, 6, 1, 5, 5, 7, 3, 1], &[1, 3, 6, 1, 5, 5, 7, 3, 2], &[2, 5, 29, 37, 0]];

#[derive(Debug, Default)]
pub struct CertFile {
    pub certs: Vec<Cert>,
    /// Certificates whose OpenSSL trust settings rule out TLS. They are not among `certs`.
    pub distrusted: Vec<Cert>,
    /// Whether some part can't be read, so that a certificate may be missing.
    pub is_damaged: bool,
}

impl CertFile {
    /// There is at least one certificate. Some CAs label PKCS#7 as `CERTIFICATE`, so the contents decide.
    pub fn read(bytes: &[u8]) -> Result<Self, PkiError> {
        let (text, ..) = encoding_rs::UTF_8.decode(bytes);
        let (mut file, mut parts) = (Self::default(), text.split(BEGIN));
        if text.contains(BEGIN) {
            let last_line = text.trim_end().lines().last().unwrap_or_default();
            file.is_damaged = parts.next().is_some_and(|head| head.contains(END))
                || last_line.starts_with("----") && BEGIN.starts_with(last_line);
            for part in parts {
                match pem::parse(format!("{BEGIN}{part}")) {
                    Ok(block)
                        if ["CERTIFICATE", "PKCS7", "CMS"].iter().any(|it| block.tag().ends_with(it)) =>
                    {
                        file.add(block.into_contents());
                    }
                    Ok(_) => {}
                    Err(_) => file.is_damaged = true,
                }
                file.is_damaged |= part.matches(END).count() > 1;
            }
        } else {
            file.add(bytes.to_vec());
            file.is_damaged = false;
        }
        match (file.certs.len() + file.distrusted.len(), file.is_damaged) {
            (0, true) => Err(PkiError::MalformedPem),
            (0, false) => Err(PkiError::NoCertificates),
            _ => Ok(file),
        }
    }

    /// Returns every certificate or an error, for callers that have no use for some of them.
    pub fn whole(self) -> Result<Vec<Cert>, PkiError> {
        match (self.is_damaged, self.distrusted.first()) {
            (true, _) => Err(PkiError::MalformedPem),
            (_, Some(cert)) if self.certs.is_empty() => Err(BadCa::Flawed(Flaw::Distrusted.of(cert)).into()),
            _ => Ok(self.certs),
        }
    }

    fn add(&mut self, der: Vec<u8>) {
        for der in yasna::parse_ber(&der, pkcs7).unwrap_or_else(|_| vec![der]) {
            match Cert::from_der(der.clone().into()) {
                Ok(cert) if rules_out_tls(&der[cert.der().len()..]) => self.distrusted.push(cert),
                Ok(cert) => self.certs.push(cert),
                Err(_) => self.is_damaged = true,
            }
        }
    }
}

/// Reads the settings that follow the certificate in a `TRUSTED CERTIFICATE` block.
#[expect(clippy::redundant_closure_for_method_calls, reason = "the method is not general over lifetimes")]
fn rules_out_tls(settings: &[u8]) -> bool {
    let purposes = |list: BERReader<'_, '_>| list.collect_sequence_of(|oid| oid.read_oid());
    let has_tls =
        |list: Vec<ObjectIdentifier>| list.iter().any(|oid| TLS_PURPOSES.contains(&&oid.components()[..]));
    let verdict = yasna::parse_der(settings, |settings| {
        settings.read_sequence(|fields| {
            let trusted = fields.read_optional(purposes)?;
            let rejected = fields.read_optional(|it| it.read_tagged_implicit(Tag::context(0), purposes))?;
            while fields.read_optional(|rest| rest.read_der())?.is_some() {}
            Ok(!trusted.is_none_or(has_tls) || rejected.is_some_and(has_tls))
        })
    });
    verdict.unwrap_or(false)
}

/// The `certificates` of a SignedData (RFC 5652).
#[expect(clippy::redundant_closure_for_method_calls, reason = "the method is not general over lifetimes")]
fn pkcs7(reader: BERReader<'_, '_>) -> yasna::ASN1Result<Vec<Vec<u8>>> {
    let signed_data = |reader: BERReader<'_, '_>| {
        reader.read_sequence(|fields| {
            (0..3).try_for_each(|_| fields.next().read_der().map(drop))?;
            let certs = fields
                .next()
                .read_tagged_implicit(Tag::context(0), |set| set.collect_set_of(|cert| cert.read_der()))?;
            while fields.read_optional(|rest| rest.read_der())?.is_some() {}
            Ok(certs)
        })
    };
    reader.read_sequence(|content| {
        content.next().read_oid()?;
        content.next().read_tagged(Tag::context(0), signed_data)
    })
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use jiff::Timestamp;

    use super::*;
    use crate::pki::CaKeyPair;

    #[test]
    fn a_bundle_that_is_cut_anywhere_gives_its_whole_certificates_and_says_so() {
        let now = Timestamp::constant(1_800_000_000, 0);
        let [a, b] =
            ["a", "b"].map(|it| CaKeyPair::new_ca(it, None, Duration::from_hours(1), now).unwrap().cert);
        let (first, second) = (a.to_pem(), b.to_pem());
        for length in 4..second.len() - 1 {
            let (head, tail) = second.split_at(length);
            let mut texts = vec![format!("{first}{head}"), format!("{head}\n{first}")];
            texts.retain(|text| length >= BEGIN.len() || text.starts_with(&first));
            texts.extend(tail.contains(END).then(|| format!("{first}{tail}")));
            for text in texts {
                let file = CertFile::read(text.as_bytes()).unwrap();
                assert!(file.is_damaged && file.certs == [a.clone()], "{text}");
            }
        }
        let saved = format!("\u{feff}# ------ a\n{first}\nsubject=b\n{second}---\n").replace('\n', "\r\n");
        let file = CertFile::read(saved.as_bytes()).unwrap();
        assert_eq!((file.is_damaged, file.certs), (false, vec![a, b]));
    }
}
