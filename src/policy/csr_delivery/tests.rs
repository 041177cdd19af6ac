use super::*;
use crate::pki::PkiError;

use std::time::Duration;

use jiff::Timestamp;

use crate::pki::{CaKeyPair, CertificateSpec, Csr, KeyType, SigningCa, Subject};

const NOW: Timestamp = Timestamp::constant(1_800_000_000, 0);
const HOUR: Duration = Duration::from_hours(1);
const UID: &str = "1234";

struct SignedCsr {
    key: String,
    certificate: String,
    ca: Vec<Cert>,
}

fn issue(now: Timestamp) -> SignedCsr {
    let root = CaKeyPair::new_ca("root", None, HOUR, now).unwrap();
    let ca = vec![root.cert];
    let signer = SigningCa::new(root.key, ca.clone(), ca.clone()).unwrap();
    let key = PrivateKey::generate(KeyType::EcP256).unwrap();
    let subject = Subject { common_name: "db".into(), sans: vec!["db".parse().unwrap()] };
    let spec = CertificateSpec::new(subject, HOUR);
    let chain = signer.sign(&Csr::nameless(&key).unwrap().key, &spec, now).unwrap();
    SignedCsr { key: key.to_pem(), certificate: Cert::bundle(&chain), ca }
}

fn deliver(
    issued: &SignedCsr,
    key_secret: Option<&Secret>,
    target: Option<&Secret>,
) -> Result<DeliveryPlan, Undeliverable> {
    let destination =
        Destination { namespace: "shop".into(), secret: "tls".into(), key_secret: "key".into(), owner: None };
    let certificate = issued.certificate.as_bytes();
    plan(&DeliveryFacts {
        destination: &destination,
        csr_uid: UID,
        certificate,
        ca: &issued.ca,
        key_secret,
        target,
    })
}

/// A generated Secret with the target's name.
fn secret(data: &[(&str, &str)]) -> Secret {
    let data = data.iter().map(|&(key, value)| (key.to_owned(), ByteString(value.into()))).collect();
    let mut secret = Secret { data: Some(data), ..Secret::default() };
    secret.metadata.name = Some("tls".into());
    secret.metadata.labels = Some([(KIND_LABEL.0.into(), KIND_LABEL.1.into())].into());
    secret
}

#[test]
fn moves_the_key_and_finishes_after_a_restart_at_any_step() {
    let issued = issue(NOW);
    let source = secret(&[("private_key", &issued.key)]);
    let first = deliver(&issued, Some(&source), None).unwrap();
    assert!(first.clean_up);
    let written = first.write.unwrap();
    let ca = Cert::bundle(&issued.ca);
    let expected = secret(&[
        ("ca", &ca),
        ("certificate", &issued.certificate),
        ("private_key", &issued.key),
        ("is_ca", "false"),
    ]);
    assert_eq!(written.data, expected.data);
    assert_eq!(written.metadata.name, expected.metadata.name);
    assert_eq!(written.metadata.labels, expected.metadata.labels);
    for key_secret in [Some(&source), None] {
        let resumed = deliver(&issued, key_secret, Some(&written)).unwrap();
        assert_eq!((resumed.write, resumed.clean_up), (None, true));
    }
}

#[test]
fn replaces_a_generated_secret_and_keeps_what_others_added() {
    let (old, new) = (issue(NOW - HOUR), issue(NOW));
    let mut target =
        secret(&[("certificate", &old.certificate), ("private_key", &old.key), ("note", "kept")]);
    target.type_ = Some("Opaque".into());
    target.metadata.resource_version = Some("7".into());
    let source = secret(&[("private_key", &new.key)]);
    let written = deliver(&new, Some(&source), Some(&target)).unwrap().write.unwrap();
    assert_eq!(written.metadata.resource_version.as_deref(), Some("7"));
    for (key, value) in
        [("note", "kept"), ("certificate", new.certificate.as_str()), ("private_key", new.key.as_str())]
    {
        assert_eq!(field(&written, key), Some(value.as_bytes()), "{key}");
    }
}

#[test]
fn without_a_key_secret_the_csr_stays_and_never_undoes_a_later_one() {
    let (older, issued, newer) = (issue(NOW - HOUR), issue(NOW), issue(NOW + HOUR));
    let ca = Cert::bundle(&issued.ca);
    let keyless = secret(&[("ca", &ca), ("certificate", &issued.certificate)]);
    let with_key = secret(&[("ca", &ca), ("certificate", &issued.certificate), ("private_key", &issued.key)]);
    for (case, target, expected) in [
        ("no target", None, Some(&keyless)),
        ("older", Some(secret(&[("certificate", &older.certificate)])), Some(&keyless)),
        ("unreadable", Some(secret(&[("certificate", "junk")])), Some(&keyless)),
        ("matching key", Some(secret(&[("private_key", &issued.key)])), Some(&with_key)),
        ("delivered", Some(keyless.clone()), None),
        ("newer", Some(secret(&[("certificate", &newer.certificate), ("private_key", &newer.key)])), None),
    ] {
        let planned = deliver(&issued, None, target.as_ref()).unwrap();
        assert_eq!(
            planned.write.map(|written| written.data),
            expected.map(|wanted| wanted.data.clone()),
            "{case}"
        );
        assert!(!planned.clean_up, "{case}");
    }
}

#[test]
fn refuses_an_unusable_key_secret() {
    let (issued, other) = (issue(NOW), issue(NOW));
    let path = || "shop/key".to_owned();
    let unreadable =
        Undeliverable::UnreadableKey { secret: path(), source: PkiError::NoPemBlock("PRIVATE KEY") };
    for (source, expected) in [
        (secret(&[]), Undeliverable::NoKey(path())),
        (secret(&[("private_key", "junk")]), unreadable),
        (secret(&[("private_key", &other.key)]), Undeliverable::WrongKey(path())),
        (secret(&[("private_key", &issued.key), ("is_ca", "True\n")]), Undeliverable::IsCa(path())),
    ] {
        assert_eq!(deliver(&issued, Some(&source), None).unwrap_err(), expected);
    }
}

#[test]
fn refuses_a_target_that_is_foreign_or_holds_another_key() {
    let (issued, other) = (issue(NOW), issue(NOW));
    let path = || "shop/tls".to_owned();
    let stale = || Undeliverable::StaleKey { secret: path(), key_secret: "key".into() };
    for (target, expected) in [
        (Secret::default(), Undeliverable::NotGenerated(path())),
        (Secret { type_: Some("kubernetes.io/tls".into()), ..secret(&[]) }, Undeliverable::NotOpaque(path())),
        (secret(&[("private_key", &other.key)]), stale()),
        (secret(&[("private_key", "junk")]), stale()),
    ] {
        assert_eq!(deliver(&issued, None, Some(&target)).unwrap_err(), expected);
    }
}

#[test]
fn refuses_an_unreadable_certificate() {
    let issued = SignedCsr { certificate: "junk".into(), ..issue(NOW) };
    let expected = Undeliverable::Certificate(PkiError::NoPemBlock("CERTIFICATE"));
    assert_eq!(deliver(&issued, None, None).unwrap_err(), expected);
}
