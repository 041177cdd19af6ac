//! The name policy. Pods and CSRs pass through the same check, once for each name.

use std::{collections::BTreeMap, net::IpAddr};

use crate::{
    config::{Config, Grant, NamePolicy},
    pki::{InvalidName, Name, NameConstraints, OutsideConstraints},
    text::quote,
};

#[derive(Clone, Debug)]
pub struct Policy {
    /// The name constraints of the CA that is in use.
    pub constraints: NameConstraints,
    level: NamePolicy,
    /// The cluster domain with a leading dot, such as `.cluster.local`.
    domain_suffix: String,
    /// The start of every pod's SPIFFE ID, such as `spiffe://cluster.local/ns/`.
    spiffe_prefix: String,
    grants: BTreeMap<String, Vec<Grant>>,
    reserved: Vec<Name>,
}

/// The facts that decide which names belong to a requester.
#[derive(Clone, Copy, Debug, Default)]
pub struct NameContext<'a> {
    pub namespace: &'a str,
    pub service_account: Option<&'a str>,
    /// The addresses that belong to the requester alone.
    pub addresses: &'a [IpAddr],
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum ForbiddenName {
    #[error(transparent)]
    Invalid(#[from] InvalidName),
    #[error(transparent)]
    Constraints(#[from] OutsideConstraints),
    #[error("`{0}` is reserved for the API server or the CA; choose another name")]
    Reserved(Name),
    #[error(
        "`{name}` covers `{reserved}`, which is reserved for the API server or the CA; choose another name"
    )]
    CoversReserved { name: Name, reserved: Name },
    #[error("`{}` {}, and the request is for `{namespace}` ({}). {}", quote(&.name.to_string()), describe_owner(.owner), setting(*.policy), advice(.namespace))]
    OtherNamespace { name: Name, owner: String, namespace: String, policy: NamePolicy },
    #[error("`{}` is not a name of namespace `{namespace}` (`namePolicy: strict`). {}", quote(&.name.to_string()), advice(.namespace))]
    NotOwned { name: Name, namespace: String },
}

fn describe_owner(owner: &str) -> String {
    if owner == "*" { "covers every namespace".into() } else { format!("belongs to namespace `{owner}`") }
}

fn setting(policy: NamePolicy) -> &'static str {
    match policy {
        NamePolicy::Strict => "`namePolicy: strict`",
        _ => "`namePolicy: namespace`, or `restrictCertificatesToNamespace`",
    }
}

fn advice(namespace: &str) -> String {
    format!("Use a name under `{namespace}.svc`, or grant it in `allowedNames`")
}

impl Policy {
    pub(super) fn new(config: &Config, mut reserved: Vec<Name>) -> Self {
        let domain = config.cluster_domain();
        reserved.extend(service_names("kubernetes", "default", &domain));
        // An operator on a laptop is reached on loopback, but so is every pod from inside.
        reserved.retain(|name| !name.is_loopback());
        Self {
            constraints: NameConstraints::default(),
            level: config.name_policy(),
            domain_suffix: format!(".{domain}"),
            spiffe_prefix: format!("spiffe://{}/ns/", config.trust_domain()),
            grants: config.allowed_names.clone(),
            reserved,
        }
    }

    pub fn spiffe_id(&self, namespace: &str, service_account: &str) -> String {
        format!("{}{namespace}/sa/{service_account}", self.spiffe_prefix)
    }

    /// Returns `name`, and `name` with the cluster domain appended.
    pub fn with_cluster_domain(&self, name: &str) -> [String; 2] {
        [name.into(), format!("{name}{}", self.domain_suffix)]
    }

    /// Returns `name` unless it is forbidden to every requester.
    pub fn check_issuable(&self, name: Name) -> Result<Name, ForbiddenName> {
        match self.reserved.iter().find(|reserved| name.covers(reserved)) {
            Some(reserved) if *reserved == name => Err(ForbiddenName::Reserved(name)),
            Some(reserved) => Err(ForbiddenName::CoversReserved { name, reserved: reserved.clone() }),
            None => Ok(self.constraints.check(&name).map(|()| name)?),
        }
    }

    /// Returns `name` if this requester may have it.
    pub fn check(&self, name: Name, context: &NameContext<'_>) -> Result<Name, ForbiddenName> {
        let (name, namespace) = (self.check_issuable(name)?, context.namespace);
        if self.level == NamePolicy::Open || self.is_granted(&name, namespace) {
            return Ok(name);
        }
        if let Some(owner) = self.owner(&name).filter(|owner| owner != namespace) {
            return Err(ForbiddenName::OtherNamespace {
                name,
                owner,
                namespace: namespace.into(),
                policy: self.level,
            });
        }
        if self.level == NamePolicy::Strict && !self.is_own(&name, context) {
            return Err(ForbiddenName::NotOwned { name, namespace: namespace.into() });
        }
        Ok(name)
    }

    /// Whether `namespace` may have any address that is not its pod's own.
    pub fn allows_some_address(&self, namespace: &str) -> bool {
        let is_address = |grant: &Grant| matches!(grant, Grant::Network(_) | Grant::Exact(Name::Ip(_)));
        self.level != NamePolicy::Strict || self.grants_of(namespace).any(is_address)
    }

    fn is_granted(&self, name: &Name, namespace: &str) -> bool {
        self.grants_of(namespace).any(|grant| grant.allows(name))
    }

    fn grants_of(&self, namespace: &str) -> impl Iterator<Item = &Grant> {
        [namespace, "*"].into_iter().filter_map(|key| self.grants.get(key)).flatten()
    }

    fn is_own(&self, name: &Name, context: &NameContext<'_>) -> bool {
        name.is_loopback()
            || match name {
                Name::Dns(_) => self.owner(name).is_some_and(|owner| owner == context.namespace),
                Name::Ip(ip) => context.addresses.contains(ip),
                Name::Uri(uri) => context
                    .service_account
                    .is_some_and(|account| *uri == self.spiffe_id(context.namespace, account)),
                Name::Email(_) => false,
            }
    }

    /// The namespace that a name points into, which is `*` for a wildcard over all of them.
    fn owner(&self, name: &Name) -> Option<String> {
        match name {
            Name::Dns(dns) => {
                let mut labels = dns.strip_suffix(&self.domain_suffix).unwrap_or(dns).rsplit('.');
                labels.next().filter(|zone| matches!(*zone, "svc" | "pod"))?;
                labels.next().map(String::from)
            }
            Name::Uri(uri) if uri.starts_with(&self.spiffe_prefix) => {
                uri.strip_prefix(&self.spiffe_prefix)?.split('/').next().map(String::from)
            }
            _ => self.owner(&name.host()?),
        }
    }
}

/// Every name by which cluster DNS finds a Service.
pub fn service_names(service: &str, namespace: &str, cluster_domain: &str) -> [Name; 4] {
    let short = format!("{service}.{namespace}");
    [format!("{short}.svc"), format!("{short}.svc.{cluster_domain}"), short, service.to_owned()]
        .map(Name::Dns)
}

#[cfg(test)]
mod tests {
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
                for (config, setting) in [(NAMESPACE, "restrictCertificatesToNamespace"), (STRICT, "strict")]
                {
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
}
