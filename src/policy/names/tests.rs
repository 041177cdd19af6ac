use proptest::prelude::*;

use super::*;

fn check(config: &str, namespace: &str, name: &str) -> Result<(), ForbiddenName> {
    let mut reserved = service_names("gatehouse", "gatehouse", "cluster.local").to_vec();
    reserved.extend(["10.96.0.1", "127.0.0.1"].map(|ip| ip.parse().unwrap()));
    let policy = Policy::new(&Config::parse(config.as_bytes()).unwrap(), reserved);
    let context =
        NameContext { namespace, service_account: Some("web"), addresses: &[[10, 244, 0, 7].into()] };
    policy.check(name.parse()?, &context).map(drop)
}

const OPEN: &str = "namePolicy: open";
const NAMESPACE: &str = "restrictCertificatesToNamespace: true";
const STRICT: &str = "namePolicy: strict";

#[test]
fn service_names_belong_to_their_namespace() {
    for name in ["test.default.svc", "test.default.svc.cluster.local"] {
        for name in [name.to_owned(), format!(".{name}"), format!("{name}.")] {
            assert_eq!(check(OPEN, "other", &name), Ok(()));
            for (config, setting) in [(NAMESPACE, "restrictCertificatesToNamespace"), (STRICT, "strict")] {
                assert_eq!(check(config, "default", &name), Ok(()));
                let denial = check(config, "other", &name).unwrap_err().to_string();
                for part in [name.trim_matches('.'), "`other`", "`default`", setting] {
                    assert!(denial.contains(part), "{denial}");
                }
            }
        }
    }
}

#[test]
fn other_names_are_free_unless_strict() {
    for suffix in [
        "",
        ".default",
        ".default.com",
        ".default.svc.com",
        ".default.svc.cluster",
        ".default.svc.cluster.com",
        ".default.svc.cluster.local.com",
    ] {
        let name = format!("test{suffix}");
        for namespace in ["default", "other"] {
            assert_eq!(check(OPEN, namespace, &name), Ok(()));
            assert_eq!(check(NAMESPACE, namespace, &name), Ok(()));
            assert!(
                check(STRICT, namespace, &name)
                    .unwrap_err()
                    .to_string()
                    .contains("is not a name of namespace")
            );
        }
    }
}

#[test]
fn no_policy_gives_out_the_api_server_or_the_operator() {
    for config in [OPEN, NAMESPACE, STRICT, "allowedNames: {'*': ['*.svc', 10.0.0.0/8]}"] {
        for name in [
            "kubernetes",
            "Kubernetes.Default.svc.",
            "*.default.svc",
            "::ffff:10.96.0.1",
            "gatehouse.gatehouse.svc.cluster.local",
        ] {
            assert!(
                check(config, "default", name).unwrap_err().to_string().contains("reserved"),
                "{config}: {name}"
            );
        }
    }
}

#[test]
fn foreign_names_are_seen_in_every_kind_of_san() {
    for name in [
        "*.billing.svc",
        "10-0-0-1.billing.pod",
        "https://db.billing.svc/x",
        "ops@db.billing.svc",
        "spiffe://cluster.local/ns/billing/sa/db",
    ] {
        assert!(
            check(NAMESPACE, "shop", name)
                .unwrap_err()
                .to_string()
                .contains("belongs to namespace `billing`"),
            "{name}"
        );
    }
    assert!(
        check(NAMESPACE, "shop", "*.svc.cluster.local")
            .unwrap_err()
            .to_string()
            .contains("covers every namespace")
    );
}

#[test]
fn strict_allows_what_is_the_pods_own() {
    for name in [
        "*.shop.svc",
        "10-244-0-7.shop.pod.cluster.local",
        "localhost",
        "::1",
        "127.0.0.1",
        "10.244.0.7",
        "spiffe://cluster.local/ns/shop/sa/web",
    ] {
        assert_eq!(check(STRICT, "shop", name), Ok(()));
    }
    for name in ["10.244.0.8", "spiffe://cluster.local/ns/shop/sa/admin", "ops@example.com"] {
        assert!(check(STRICT, "shop", name).unwrap_err().to_string().contains("allowedNames"), "{name}");
    }
}

#[test]
fn grants_hold_for_their_namespace_only() {
    let config = "{namePolicy: strict, allowedNames: {shop: ['*.example.com', 192.0.2.0/24, 'https://id.example/shop/*'], '*': [shared]}}";
    for name in ["a.b.example.com", "*.example.com", "192.0.2.9", "https://id.example/shop/db"] {
        assert_eq!(check(config, "shop", name), Ok(()));
        assert!(check(config, "billing", name).unwrap_err().to_string().contains("strict"), "{name}");
    }
    assert_eq!(check(config, "billing", "shared"), Ok(()));
    for name in ["example.com", "badexample.com", "https://id.example/shop/%2E./admin"] {
        assert!(check(config, "shop", name).unwrap_err().to_string().contains("strict"), "{name}");
    }
}

const TEMPLATES: &str = "{namePolicy: strict, allowedNames: {'*': ['*.{namespace}', '{namespace}.example.com', \
    'https://id.{namespace}/*', '10.0.0.{namespace}', '*.c{namespace}', 'OU={namespace}'], shop: [O=admins]}}";

#[test]
fn a_template_grants_each_namespace_its_own() {
    for name in ["web.shop", "db-0.db.shop", "shop.example.com", "https://id.shop/a"] {
        assert_eq!(check(TEMPLATES, "shop", name), Ok(()));
        assert!(check(TEMPLATES, "billing", name).unwrap_err().to_string().contains("strict"), "{name}");
    }
    assert_eq!(check(TEMPLATES, "com", "com.example.com"), Ok(()));
    let error = Config::parse(b"allowedNames: {'*': ['*.{name}']}").unwrap_err().to_string();
    assert!(error.contains("the only placeholder is {namespace}"), "{error}");
}

#[test]
fn no_name_of_a_namespace_makes_a_template_reach_further() {
    for (namespace, name, reason) in [
        ("com", "example.com", "strict"),
        ("com", "https://id.com/a", "strict"),
        ("om", "example.com", "strict"),
        ("io", "registry.k8s.io", "strict"),
        ("internal", "metadata.google.internal", "strict"),
        ("7", "10.0.0.7", "strict"),
        ("svc", "db.billing.svc", "belongs to namespace `billing`"),
        ("local", "db.billing.svc.cluster.local", "belongs to namespace `billing`"),
        ("default", "kubernetes.default", "reserved"),
        ("gatehouse", "*.gatehouse", "reserved"),
    ] {
        let denial = check(TEMPLATES, namespace, name).unwrap_err().to_string();
        assert!(denial.contains(reason), "{namespace}, {name}: {denial}");
    }
}

#[test]
fn a_template_takes_nothing_that_is_granted_to_another_namespace() {
    let config = "{namePolicy: strict, allowedNames: {ingress: ['*.example.com'], \
        shop: [pay.example.com, api.pay.example.com, '*.eu.pay.example.com', OU=pay], \
        '*': ['{namespace}.example.com', '*.{namespace}.example.com', 'OU={namespace}']}}";
    for name in ["pay.example.com", "api.pay.example.com", "*.pay.example.com", "a.eu.pay.example.com"] {
        assert!(check(config, "pay", name).unwrap_err().to_string().contains("strict"), "{name}");
    }
    assert_eq!(check(config, "pay", "web.pay.example.com"), Ok(()));
    assert_eq!(check(config, "billing", "billing.example.com"), Ok(()));
    let policy = Policy::new(&Config::parse(config.as_bytes()).unwrap(), Vec::new());
    let refusal = policy.check_attribute("OU=pay".parse().unwrap(), Some("pay"));
    assert!(matches!(refusal, Err(ForbiddenAttribute::NotGranted(_))));
}

#[test]
fn an_attribute_needs_a_grant_only_under_strict() {
    let allows = |config: &str, namespace, text: &str| {
        let policy = Policy::new(&Config::parse(config.as_bytes()).unwrap(), Vec::new());
        policy.check_attribute(text.parse().unwrap(), namespace).is_ok()
    };
    for text in ["O=admins", "OU=shop"] {
        let verdicts =
            [Some("shop"), Some("billing"), None].map(|namespace| allows(TEMPLATES, namespace, text));
        assert_eq!(verdicts, [true, false, false], "{text}");
        assert!(allows(NAMESPACE, Some("billing"), text));
    }
    assert!(!allows(TEMPLATES, Some("shop"), "OU=admins"));
}

proptest! {
    #![proptest_config(crate::properties::seeded())]

    #[test]
    fn no_spelling_of_a_foreign_name_passes(
        name in r"(https://|x://u@|ops@)?\.{0,2}(?i-u:(\*\.|[a-z]{1,5}\.){0,2}billing\.(svc|pod)(\.cluster\.local)?)\.{0,2}",
    ) {
        for config in [NAMESPACE, STRICT] {
            match check(config, "shop", &name) {
                Err(ForbiddenName::OtherNamespace { owner, .. }) => prop_assert_eq!(owner, "billing"),
                // An email address can't be at a wildcard.
                Err(ForbiddenName::Invalid(_)) => prop_assert!(name.contains('*'), "{}", name),
                other => prop_assert!(false, "{}: {:?}", name, other),
            }
        }
    }
}
