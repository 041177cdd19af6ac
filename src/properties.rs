//! Seeded property tests of the readers of untrusted bytes, and the helpers that other modules'
//! property tests share.

use jiff::Timestamp;
use proptest::{
    collection::vec,
    prelude::*,
    sample::Index,
    test_runner::{Config as Settings, RngSeed},
};
use secrecy::ExposeSecret;
use x509_parser::prelude::{FromDer, X509CertificationRequest};

use crate::{
    apiserver_config::{Folders, Plugins},
    config::Config,
    pki::{Csr, KeyType, PkiError, PrivateKey},
    token::{TokenClaims, TokenError, TokenKeys},
};

/// The same cases on every run, so that a failure is never a matter of luck.
pub fn seeded() -> Settings {
    Settings { rng_seed: RngSeed::Fixed(1), failure_persistence: None, cases: 512, ..Settings::default() }
}

/// A valid input with a few bytes changed, added or cut off, which gets further than noise would.
pub fn damaged(valid: Vec<u8>) -> impl Strategy<Value = Vec<u8>> {
    vec((0..8, any::<Index>(), prop_oneof![any::<u8>(), b' '..b'~']), 1..4).prop_map(move |edits| {
        let mut bytes = valid.clone();
        for (kind, at, byte) in edits {
            match (kind, at.index(bytes.len())) {
                (0, at) => bytes.truncate(at + 1),
                (1..4, at) => bytes.insert(at, byte),
                (_, at) => bytes[at] = byte,
            }
        }
        bytes
    })
}

fn key() -> PrivateKey {
    PrivateKey::generate(KeyType::EcP256).unwrap()
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn a_damaged_config_is_refused_or_consistent(bytes in damaged(include_bytes!("../examples/autocert-config.yaml").to_vec())) {
        if let Ok(lifetimes) = Config::parse(&bytes).map(|config| config.lifetimes()) {
            prop_assert!(lifetimes.min <= lifetimes.default && lifetimes.default <= lifetimes.max);
        }
    }

    #[test]
    fn a_damaged_plugin_list_names_no_file_outside_its_folder(bytes in damaged(include_bytes!("../examples/apiserver-config.yaml").to_vec())) {
        if let Ok(generated) = Plugins::parse(&bytes).and_then(|plugins| plugins.generate(&Folders::mounted())) {
            prop_assert!(generated.configs.keys().chain(generated.kubeconfigs.keys()).all(|name| !name.contains('/')));
        }
    }

    #[test]
    fn a_damaged_csr_is_refused_unless_its_signed_part_is_intact(
        (intact, der) in Just(pem::parse(Csr::nameless(&key()).unwrap().to_pem()).unwrap().into_contents())
            .prop_flat_map(|intact| (Just(intact.clone()), damaged(intact))),
    ) {
        let signed_part = |der| X509CertificationRequest::from_der(der).unwrap().1.certification_request_info.raw;
        match Csr::from_pem(pem::encode(&pem::Pem::new("CERTIFICATE REQUEST", der.clone())).as_bytes()) {
            Ok(csr) => {
                prop_assert_eq!(signed_part(&der), signed_part(&intact));
                let requested = csr.requested().unwrap();
                prop_assert!(requested.attributes.is_empty() && requested.sans.is_empty() && !requested.ca);
            }
            Err(error) => {
                prop_assert_ne!(der, intact);
                prop_assert!(matches!(error, PkiError::Request(_) | PkiError::Weak(_)), "{}", error);
            }
        }
    }

    #[test]
    fn a_damaged_token_is_refused_as_forged(
        (valid, bytes) in Just(()).prop_flat_map(|()| {
            let token = TokenKeys(vec![vec![7; 32]]).mint(&TokenClaims { exp: i64::MAX, ..TokenClaims::default() }).unwrap();
            let token = token.expose_secret().to_owned();
            (Just(token.clone()), damaged(token.into()))
        }),
    ) {
        let token = String::from_utf8_lossy(&bytes);
        let refusal = TokenKeys(vec![vec![7; 32]]).verify(&token, Timestamp::UNIX_EPOCH).err();
        prop_assert_eq!(refusal, (token != valid).then_some(TokenError::Forged));
    }
}
