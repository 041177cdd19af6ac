//! The name policy. Pods and CSRs pass through the same check, once for each name.

use std::{collections::BTreeMap, net::IpAddr};

use crate::{
    config::{Config, Grant, NamePolicy},
    pki::{Attribute, InvalidAttribute, InvalidName, Name, NameConstraints, OutsideConstraints},
    text::quote,
};

/// The top-level domains that a grant with `{namespace}` never yields, beside those of countries: the original ones,
/// those for private and special use, and newer ones under which software is commonly served. The public registry
/// can't be the list, since it has hundreds of words that teams are named for, such as `shop`.
const TAKEN_DOMAINS: &str = "aero arpa asia biz cat com coop edu gov info int jobs mil mobi museum name net org post pro tel travel \
    alt corp example home internal invalid lan local localdomain localhost onion test pod svc \
    amazon app aws azure cloud dev goog google link microsoft online page run site tech xyz";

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

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum ForbiddenAttribute {
    #[error(transparent)]
    Invalid(#[from] InvalidAttribute),
    #[error(
        "servers take `{0}` as a user or a group, so under `namePolicy: strict` it needs a grant in `allowedNames`"
    )]
    NotGranted(Attribute),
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
        // A template comes after the owner, so that a namespace's name can't make it reach into another.
        let is_about_it =
            |grant: &Grant| grant.allows(&name) || matches!(grant, Grant::Exact(it) if name.covers(it));
        let is_templated = || {
            self.templates_of(namespace).any(|ours| {
                // A wider grant, such as `*.example.com` for an ingress controller, takes nothing from the teams.
                ours.allows(&name)
                    && !self
                        .grants_of_others(namespace)
                        .any(|theirs| is_about_it(theirs) && ours.includes(theirs))
            })
        };
        if self.level == NamePolicy::Strict && !self.is_own(&name, context) && !is_templated() {
            return Err(ForbiddenName::NotOwned { name, namespace: namespace.into() });
        }
        Ok(name)
    }

    /// Returns `attribute` if `namespace` may have it. With no namespace, only a grant to all of them counts.
    pub fn check_attribute(
        &self,
        attribute: Attribute,
        namespace: Option<&str>,
    ) -> Result<Attribute, ForbiddenAttribute> {
        let needed = Grant::Attribute(attribute.clone());
        let is_templated = |namespace| {
            self.templates_of(namespace).any(|grant| grant == needed)
                && !self.grants_of_others(namespace).any(|grant| *grant == needed)
        };
        let is_granted = self.grants_of(namespace.unwrap_or("*")).any(|grant| *grant == needed)
            || namespace.is_some_and(is_templated);
        if is_granted || self.level != NamePolicy::Strict {
            Ok(attribute)
        } else {
            Err(ForbiddenAttribute::NotGranted(attribute))
        }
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

    fn grants_of_others(&self, namespace: &str) -> impl Iterator<Item = &Grant> {
        self.grants
            .iter()
            .filter(move |(key, _)| ![namespace, "*"].contains(&key.as_str()))
            .flat_map(|(_, it)| it)
    }

    fn templates_of(&self, namespace: &str) -> impl Iterator<Item = Grant> {
        let is_taken = |domain: &str| {
            let is_country = domain.len() == 2 && domain.bytes().all(|c| c.is_ascii_alphabetic());
            let is_ours = self.domain_suffix.rsplit('.').next() == Some(domain);
            is_country
                || is_ours
                || domain.starts_with("xn--")
                || TAKEN_DOMAINS.split(' ').any(|it| it == domain)
        };
        self.grants_of(namespace).filter_map(move |grant| grant.for_namespace(namespace, is_taken))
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
mod tests;
