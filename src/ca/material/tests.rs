use std::sync::LazyLock;

use proptest::{collection::vec, prelude::*, sample::Index};
use rcgen::{
    BasicConstraints, CertificateParams, CustomExtension, DnType, GeneralSubtree, IsCa, Issuer, KeyIdMethod,
    KeyUsagePurpose, NameConstraints, SanType,
};
use time::OffsetDateTime;

use super::*;
use crate::{
    pki::{KeyType, Usage, verify_chain},
    properties::seeded,
};

const NOW: Timestamp = Timestamp::constant(1_800_000_000, 0);
const YEARS: (i64, i64) = (-1, 3650);

/// A name and a key, for which there can be several certificates.
#[derive(Clone)]
struct Entity(CertificateParams, PrivateKey);

impl Entity {
    fn new(name: &str) -> Self {
        let mut params = CertificateParams::default();
        params.distinguished_name.push(DnType::CommonName, name);
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        params.key_usages = vec![KeyUsagePurpose::KeyCertSign];
        params.use_authority_key_identifier_extension = true;
        Self(params, PrivateKey::generate(KeyType::EcP256).unwrap())
    }

    /// It is valid between these days, counted from `NOW`.
    fn by(&self, parent: &Self, (from, to): (i64, i64)) -> Cert {
        let day = |day: i64| OffsetDateTime::from_unix_timestamp(NOW.as_second() + day * 86_400).unwrap();
        let mut params = self.0.clone();
        (params.not_before, params.not_after) = (day(from), day(to));
        let signed = params.signed_by(&self.1, &Issuer::from_params(&parent.0, &parent.1)).unwrap();
        Cert::from_der(signed.into()).unwrap()
    }

    fn root(&self, days: (i64, i64)) -> Cert {
        self.by(self, days)
    }

    fn assemble(&self, certs: &[&Cert], listed: &[&Cert], roots_in_use: &[&Cert]) -> Result<HeldKey, String> {
        let owned = |certs: &[&Cert]| certs.iter().copied().cloned().collect();
        let material = Material {
            listed: owned(listed),
            ..Material::new(SignerSource::Imported, self.1.clone(), owned(certs))
        };
        let in_use = InUse { roots: owned(roots_in_use), intermediates: Vec::new() };
        material
            .assemble(&in_use, &"gatehouse.gatehouse.svc".parse().unwrap(), NOW)
            .map_err(|why| why.to_string())
    }
}

#[track_caller]
fn assert_holds(held: Result<HeldKey, String>, chain: &[&Cert], roots: &[&Cert], warning: &str) {
    let held = held.unwrap();
    assert!(held.chain.iter().eq(chain.iter().copied()) && held.roots.iter().eq(roots.iter().copied()));
    let warnings = held.warnings.concat();
    assert!(warnings.contains(warning) && warnings.is_empty() == warning.is_empty(), "{warnings}");
}

#[track_caller]
fn assert_refused(held: Result<HeldKey, String>, cause: &str) {
    let why = held.err().unwrap();
    assert!(why.contains(cause), "{why}");
}

#[test]
fn of_two_copies_of_a_root_the_one_that_lasts_counts_once_it_is_valid() {
    let [root, issuing] = ["Root", "Issuing"].map(Entity::new);
    let cert = issuing.by(&root, (-1, 365));
    let [expired, short, long, future] = [(-9, -1), (-9, 400), YEARS, (2, 4000)].map(|days| root.root(days));
    assert_holds(issuing.assemble(&[&cert], &[&expired, &short, &long], &[&short]), &[&cert], &[&long], "");
    assert_holds(issuing.assemble(&[&cert], &[&future, &short], &[]), &[&cert], &[&short, &future], "");
    assert_refused(issuing.assemble(&[&cert], &[&future], &[&future]), "`Root` is not valid until");
    assert_refused(issuing.assemble(&[&cert], &[&expired], &[&expired]), "`Root` expired at");
}

#[test]
fn a_cross_signed_root_is_sent_only_while_it_serves_the_clients_of_a_listed_root() {
    let [old, new, issuing] = ["Old", "New", "Issuing"].map(Entity::new);
    let (old_root, new_root, cert) = (old.root((-9, 999)), new.root(YEARS), issuing.by(&new, (-1, 2000)));
    let [cross, ending, expired] = [(-9, 500), (-9, 30), (-9, -1)].map(|days| new.by(&old, days));
    let both = [&old_root, &new_root];
    assert_holds(issuing.assemble(&[&cert, &cross], &both, &[]), &[&cert, &cross], &both, "");
    assert_holds(issuing.assemble(&[&cert, &ending], &both, &[]), &[&cert], &[&new_root, &old_root], "");
    assert_holds(
        issuing.assemble(&[&cert, &cross, &old_root], &[&new_root], &[]),
        &[&cert],
        &[&new_root],
        "",
    );
    assert_holds(issuing.assemble(&[&cert], &[&expired, &new_root], &[]), &[&cert], &[&new_root], "");
}

#[test]
fn an_intermediate_among_the_roots_stays_in_the_chain_under_the_real_roots_constraints() {
    let [mut root, issuing] = ["Root", "Issuing"].map(Entity::new);
    let (top, cert) = (root.root(YEARS), issuing.by(&root, YEARS));
    assert_holds(issuing.assemble(&[], &[&cert, &top], &[&cert, &top]), &[&cert], &[&top], "");

    let permitted_subtrees = vec![GeneralSubtree::DnsName("example.com".into())];
    root.0.name_constraints = Some(NameConstraints { permitted_subtrees, excluded_subtrees: Vec::new() });
    assert_refused(issuing.assemble(&[&cert], &[&cert, &root.root(YEARS)], &[]), "permit only `example.com`");
}

#[test]
fn the_names_of_an_intermediate_are_held_to_the_constraints_too() {
    let [mut root, mut issuing] = ["Root", "Issuing"].map(Entity::new);
    let permitted_subtrees = vec![GeneralSubtree::DnsName("svc".into())];
    root.0.name_constraints = Some(NameConstraints { permitted_subtrees, excluded_subtrees: Vec::new() });
    issuing.0.subject_alt_names = vec![SanType::DnsName("ca.example.com".try_into().unwrap())];
    let held = issuing.assemble(&[&issuing.by(&root, YEARS)], &[&root.root(YEARS)], &[]);
    assert_refused(held, "has a name outside the constraints of one above it");
}

#[test]
fn a_leaf_cannot_hide_a_name_from_the_constraints_in_a_list_that_is_cut_off() {
    let [root, mut team, mut leaf] = ["Root", "Team", "Leaf"].map(Entity::new);
    let permitted_subtrees = vec![GeneralSubtree::DnsName("team.example".into())];
    team.0.name_constraints = Some(NameConstraints { permitted_subtrees, excluded_subtrees: Vec::new() });
    (leaf.0.is_ca, leaf.0.key_usages) = (IsCa::ExplicitNoCa, Vec::new());
    let names = [b"\x30\x1b\x82\x17", &b"gatehouse.gatehouse.svc"[..], b"\x82\x7f"].concat();
    leaf.0.custom_extensions = vec![CustomExtension::from_oid_content(&[2, 5, 29, 17], names)];
    let chain = [leaf.by(&team, YEARS), team.by(&root, YEARS)];
    let refusal = verify_chain(&chain, &[root.root(YEARS)], Usage::Server, NOW).unwrap_err();
    assert_eq!(refusal, webpki::Error::NameConstraintViolation);
}

#[test]
fn another_intermediate_in_the_companys_file_does_not_become_a_root() {
    let [root, issuing, other, stranger] = ["Root", "Issuing", "Other", "Stranger"].map(Entity::new);
    let (top, cert, sibling) = (root.root(YEARS), issuing.by(&root, YEARS), other.by(&root, YEARS));
    let file = [&cert, &sibling, &top];
    assert_holds(issuing.assemble(&[], &file, &[]), &[&cert], &[&top], "");
    assert_holds(
        issuing.assemble(&[], &file, &[&sibling]),
        &[&cert],
        &[&top, &sibling],
        "`Other` is not a root",
    );
    let file = [&cert, &other.by(&stranger, YEARS), &top];
    assert_holds(issuing.assemble(&[], &file, &[]), &[&cert], &[&top], "is left out");
}

#[test]
fn a_copy_of_the_root_with_another_key_identifier_does_not_count() {
    let [mut root, issuing] = ["Root", "Issuing"].map(Entity::new);
    let (short, cert) = (root.root((-9, 400)), issuing.by(&root, YEARS));
    root.0.key_identifier_method = KeyIdMethod::PreSpecified(vec![1]);
    let long = root.root(YEARS);
    assert_holds(
        issuing.assemble(&[&cert], &[&long, &short], &[]),
        &[&cert],
        &[&short, &long],
        "can't be used",
    );
    assert_refused(issuing.assemble(&[&cert], &[&long], &[]), "OpenSSL does not chain it");
}

#[test]
fn of_two_roots_that_both_serve_the_one_in_use_stays() {
    let [old, new, issuing] = ["Old", "New", "Issuing"].map(Entity::new);
    let (old_root, new_root, cert) = (old.root((-9, 999)), new.root(YEARS), issuing.by(&old, YEARS));
    let all = [&cert, &issuing.by(&new, YEARS), &old_root, &new_root];
    assert_holds(issuing.assemble(&all, &[], &[&old_root]), &[&cert], &[&old_root], "");
}

#[test]
fn a_chain_with_no_root_is_refused_unless_pods_trust_its_top_already() {
    let [root, policy, issuing] = ["Root", "Policy", "Issuing"].map(Entity::new);
    let (top, cert) = (policy.by(&root, YEARS), issuing.by(&policy, YEARS));
    let missing = "the certificate that signed `Policy` is missing; add `Root`";
    assert_refused(issuing.assemble(&[&cert], &[&top], &[]), missing);
    assert_holds(issuing.assemble(&[&cert], &[&top], &[&top]), &[&cert], &[&top], missing);
    let namesake = Entity::new("Root").root(YEARS);
    assert_refused(
        issuing.assemble(&[&cert, &top], &[&namesake], &[]),
        "by another key than that of the `Root`",
    );
    assert_refused(root.assemble(&[&cert], &[&top], &[]), "the key does not belong");
}

#[test]
fn a_public_bundle_adds_no_root_and_takes_none_away() {
    let [root, issuing] = ["Root", "Issuing"].map(Entity::new);
    let (top, cert, public) = (root.root(YEARS), issuing.by(&root, YEARS), Cert::public_roots());
    let bundle: Vec<_> = public.iter().chain([&top]).collect();
    assert_holds(issuing.assemble(&[&cert], &bundle, &[]), &[&cert], &[&top], "none of which is published");
    let kept = [&top, &public[0]];
    assert_holds(issuing.assemble(&[&cert], &bundle, &kept), &[&cert], &kept, "go on trusting 1 of them");
    assert_holds(issuing.assemble(&[&cert], &kept, &[]), &[&cert], &kept, "has the public roots");
    assert_eq!(public.iter().filter_map(Cert::defect).collect::<Vec<_>>(), []);
}

#[test]
fn cas_that_all_sign_each_other_get_an_answer() {
    let cas: Vec<_> = (0..8).map(|index| Entity::new(&format!("CA {index}"))).collect();
    let certs: Vec<_> = cas.iter().flat_map(|ca| cas.iter().map(|parent| ca.by(parent, YEARS))).collect();
    let root = &certs[0];
    assert_holds(cas[0].assemble(&Vec::from_iter(&certs), &[], &[]), &[root], &[root], "");
}

/// Each of the first four signs the next. The last two are unrelated, but have the names of others.
static ENTITIES: LazyLock<[Entity; 6]> = LazyLock::new(|| ["A", "B", "C", "D", "A", "C"].map(Entity::new));

/// Generates certificates in which any of these entities signs any other, for any time.
fn certificates(among: std::ops::Range<usize>) -> impl Strategy<Value = Vec<Cert>> {
    let days = prop::sample::select(vec![(-9, -1), (2, 900), (-9, 30), (-9, 400), YEARS]);
    vec((among.clone(), among, days), 0..6).prop_map(|all| {
        all.into_iter().map(|(subject, signer, days)| ENTITIES[subject].by(&ENTITIES[signer], days)).collect()
    })
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 96, ..seeded() })]

    #[test]
    fn neither_order_nor_repetition_nor_unrelated_certificates_change_the_result(
        depth in 0..4_usize,
        is_whole: bool,
        copies in certificates(0..4),
        padding in certificates(4..6),
        picks in vec(any::<Index>(), 0..4),
        seed: u64,
    ) {
        let backbone = (0..=depth).map(|level| ENTITIES[level].by(&ENTITIES[level.saturating_sub(1)], (-9, 200)));
        let certs: Vec<_> = backbone.skip((!is_whole).into()).chain(copies).chain([ENTITIES[3].by(&ENTITIES[2], (-9, -1))]).collect();
        let listed: Vec<_> = picks.iter().map(|pick| pick.get(&certs)).collect();
        let tidy = ENTITIES[depth].assemble(&Vec::from_iter(&certs), &listed, &[]);

        let mut random = fastrand::Rng::with_seed(seed);
        let mut untidy = |certs: Vec<&'_ Cert>| {
            let mut all: Vec<_> = certs.into_iter().flat_map(|cert| vec![cert.clone(); random.usize(1..3)]).collect();
            random.shuffle(&mut all);
            all
        };
        let (others, relisted) = (untidy(certs.iter().chain(&padding).collect()), untidy(listed));
        let shuffled = ENTITIES[depth].assemble(&Vec::from_iter(&others), &Vec::from_iter(&relisted), &[]);
        prop_assert!(shuffled.as_ref().ok() == tidy.as_ref().ok());
        let unpadded: Vec<_> = others.iter().filter(|cert| certs.contains(cert)).collect();
        prop_assert_eq!(ENTITIES[depth].assemble(&unpadded, &Vec::from_iter(&relisted), &[]).err(), tidy.clone().err());
        if is_whole {
            let held = tidy.unwrap();
            let path = held.chain.iter().chain(held.roots.first());
            prop_assert!(held.roots[0].is_self_signed());
            prop_assert!(path.clone().all(|cert| cert.not_before <= NOW));
            prop_assert!(path.map(|cert| cert.not_after).min().unwrap().as_second() >= NOW.as_second() + 180 * 86_400);
        }
    }
}
