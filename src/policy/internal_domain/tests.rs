use super::*;

const DOMAIN: &str = "dns.gardener.cloud/domain";
const PROVIDER: &str = "dns.gardener.cloud/provider";

fn secret(domain: &str, provider: &str) -> ObjectMeta {
    ObjectMeta {
        labels: Some([("gardener.cloud/role".into(), "internal-domain".into())].into()),
        annotations: Some([(DOMAIN.into(), domain.into()), (PROVIDER.into(), provider.into())].into()),
        ..ObjectMeta::default()
    }
}

#[test]
fn guards_only_the_garden_and_seed_namespaces() {
    for (namespace, expected) in [
        ("garden", Some(Scope::Garden)),
        ("seed-aws-eu", Some(Scope::Seed("aws-eu"))),
        ("seed-", None),
        ("garden-dev", None),
        ("my-seed-aws", None),
    ] {
        assert_eq!(scope(&InternalDomain::default(), namespace), expected, "{namespace}");
    }
}

#[test]
fn the_label_and_the_domain_decide_what_a_request_changes() {
    let complete = secret("a.example", "aws");
    let unlabeled = ObjectMeta { labels: None, ..complete.clone() };
    let labels = Some([("gardener.cloud/role".into(), "default-domain".into())].into());
    let other_role = ObjectMeta { labels, ..complete.clone() };
    for (old, new, expected) in [
        (None, Some(&unlabeled), DomainChange::Harmless),
        (None, Some(&other_role), DomainChange::Harmless),
        (Some(&unlabeled), None, DomainChange::Harmless),
        (None, Some(&complete), DomainChange::Claim { incomplete: None }),
        (Some(&unlabeled), Some(&complete), DomainChange::Claim { incomplete: None }),
        (Some(&complete), Some(&secret("a.example", "gcp")), DomainChange::Harmless),
        (Some(&secret("", "")), Some(&complete), DomainChange::Harmless),
        (Some(&complete), Some(&secret("b.example", "aws")), DomainChange::Withdraw("change the domain of")),
        (Some(&secret("b.example", "")), Some(&complete), DomainChange::Withdraw("change the domain of")),
        (Some(&complete), Some(&unlabeled), DomainChange::Withdraw("remove the label from")),
        (Some(&complete), Some(&other_role), DomainChange::Withdraw("remove the label from")),
        (Some(&complete), None, DomainChange::Withdraw("delete")),
    ] {
        assert_eq!(classify(&InternalDomain::default(), old, new), Ok(expected), "{old:?} to {new:?}");
    }
}

#[test]
fn an_incomplete_secret_is_invalid_and_told_what_is_missing() {
    let (config, complete) = (InternalDomain::default(), secret("a.example", "aws"));
    for (new, missing) in [
        (secret("", "aws"), [true, false]),
        (secret("a.example", " "), [false, true]),
        (ObjectMeta { annotations: None, ..complete.clone() }, [true, true]),
    ] {
        let denial = classify(&config, Some(&complete), Some(&new)).unwrap_err();
        assert_eq!((denial.code, [DOMAIN, PROVIDER].map(|key| denial.message.contains(key))), (422, missing));
        // A create holds the denial back, since being a duplicate comes first.
        assert_eq!(classify(&config, None, Some(&new)), Ok(DomainChange::Claim { incomplete: Some(denial) }));
    }
}

#[test]
fn a_denial_names_what_is_in_the_way() {
    let config = InternalDomain::default();
    for (denial, reason) in [
        (duplicate("garden", "first"), "`garden` already has the internal-domain Secret `first`"),
        (
            in_use(&config, "delete", &Scope::Garden, "dev/a"),
            "shoots.core.gardener.cloud exist, such as `dev/a`",
        ),
        (in_use(&config, "delete", &Scope::Seed("aws"), "dev/a"), "exist on seed `aws`, such as `dev/a`"),
        (in_use(&config, "change the domain of", &Scope::Garden, "dev/a"), "can't change the domain of the"),
    ] {
        assert_eq!(denial.code, 403);
        assert!(denial.message.contains(reason), "{denial}");
    }
}
