//! A PKCS#12 trust store (RFC 7292). p12-keystore always adds a second safe for keys, and go-pkcs12 refuses a trust
//! store that has one.

use aws_lc_rs::hmac;
use pkcs12::kdf::{Pkcs12KeyType, derive_key_utf8};
use yasna::{DERWriter, Tag, construct_der, models::ObjectIdentifier};

use crate::pki::{Cert, Defect};

const DATA: &[u64] = &[1, 2, 840, 113_549, 1, 7, 1];
const CERT_BAG: &[u64] = &[1, 2, 840, 113_549, 1, 12, 10, 1, 3];
const X509_CERTIFICATE: &[u64] = &[1, 2, 840, 113_549, 1, 9, 22, 1];
const FRIENDLY_NAME: &[u64] = &[1, 2, 840, 113_549, 1, 9, 20];
/// Java takes only a certificate with this attribute for a trusted one.
const TRUSTED_KEY_USAGE: &[u64] = &[2, 16, 840, 1, 113_894, 746_875, 1, 1];
const ANY_USAGE: &[u64] = &[2, 5, 29, 37, 0];
const SHA256: &[u64] = &[2, 16, 840, 1, 101, 3, 4, 2, 1];
/// This is Java's default.
const ITERATIONS: i32 = 10_000;

/// Roots are public, so the password only authenticates them. Returns `None` if the format can't hold the password.
pub fn encode(roots: &[Cert], password: &str) -> Option<Vec<u8>> {
    // Such a root is published only if pods trusted it before, and Java would refuse the whole store for it.
    let spoils =
        |defect| matches!(defect, Defect::EmptyName | Defect::TwoAlgorithms | Defect::RepeatedExtension);
    let roots = roots.iter().filter(|root| !root.defect().is_some_and(spoils));
    let bags = construct_der(|der| der.write_sequence(|bags| roots.for_each(|root| bag(bags.next(), root))));
    let safes = construct_der(|der| der.write_sequence(|safes| wrapped(safes.next(), DATA, &bags)));

    let salt = fastrand::u128(..).to_be_bytes();
    let key = derive_key_utf8::<sha2::Sha256>(password, &salt, Pkcs12KeyType::Mac, ITERATIONS, 32).ok()?;
    let mac = hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, &key), &safes);
    Some(construct_der(|der| {
        der.write_sequence(|store| {
            store.next().write_u8(3);
            wrapped(store.next(), DATA, &safes);
            store.next().write_sequence(|mac_data| {
                mac_data.next().write_sequence(|digest| {
                    digest.next().write_sequence(|algorithm| {
                        oid(algorithm.next(), SHA256);
                        algorithm.next().write_null();
                    });
                    digest.next().write_bytes(mac.as_ref());
                });
                mac_data.next().write_bytes(&salt);
                mac_data.next().write_i32(ITERATIONS);
            });
        });
    }))
}

fn bag(der: DERWriter<'_>, root: &Cert) {
    let alias = format!("root-{:.8}", root.fingerprint());
    der.write_sequence(|bag| {
        oid(bag.next(), CERT_BAG);
        bag.next().write_tagged(Tag::context(0), |value| wrapped(value, X509_CERTIFICATE, root.der()));
        bag.next().write_set_of(|attributes| {
            typed(attributes.next(), FRIENDLY_NAME, |set| {
                set.write_set_of(|it| it.next().write_bmp_string(&alias));
            });
            typed(attributes.next(), TRUSTED_KEY_USAGE, |set| {
                set.write_set_of(|it| oid(it.next(), ANY_USAGE));
            });
        });
    });
}

fn wrapped(der: DERWriter<'_>, kind: &[u64], bytes: &[u8]) {
    typed(der, kind, |value| value.write_tagged(Tag::context(0), |it| it.write_bytes(bytes)));
}

fn typed(der: DERWriter<'_>, kind: &[u64], value: impl FnOnce(DERWriter<'_>)) {
    der.write_sequence(|fields| {
        oid(fields.next(), kind);
        value(fields.next());
    });
}

fn oid(der: DERWriter<'_>, arcs: &[u64]) {
    der.write_oid(&ObjectIdentifier::from_slice(arcs));
}
