//! Which Certificates can move to the cluster's shared root without anybody trusting more than before.
//!
//! They move or stay as a family: a root with all that is below it, or the leaves of one self-signed Issuer.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::Value;

use super::model::{CertManagerIssuer, Certificate, Id, IssuerSource};
use crate::{
    pki::MAX_INTERMEDIATES,
    workload::{annotations::CERT_MANAGER_INJECT_CA, secret::NAMES},
};

/// Why a Certificate is left to cert-manager.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum ReasonToLeave {
    #[error("{0} must be a CA certificate, and Gatehouse issues none")]
    MustBeCa(Id),
    #[error(
        "its CA also vouches for clients ({0}); under the shared root, a server would accept every pod as one"
    )]
    Clients(Id),
    #[error(
        "a peer may trust exactly this certificate, as {0} is a self-signed one for a client; a chain would widen that pin to every pod"
    )]
    Pinned(Id),
    #[error("other objects use its CA through `{0}`, so that may vouch for clients too")]
    Shared(String),
    #[error(
        "its issuer `{0}` is not a self-signed one or a CA that these manifests make, so its peers may not trust Gatehouse"
    )]
    Outside(String),
}

pub struct Hierarchy<'a> {
    pub certificates: &'a [Certificate],
    pub issuers: &'a [CertManagerIssuer],
    /// What the other objects refer to.
    pub mentions: Mentions,
}

#[derive(Default)]
pub struct Mentions {
    /// Every word that could be a Secret's name.
    words: BTreeSet<String>,
    /// The words of the objects that also mention `ca.crt`.
    beside_roots: BTreeSet<String>,
    issuers: BTreeSet<String>,
    /// The Certificates and Secrets whose CA goes into a `caBundle`.
    injected: BTreeSet<String>,
}

impl Hierarchy<'_> {
    /// Why each certificate stays, in their order.
    pub fn reasons(&self) -> Vec<Option<ReasonToLeave>> {
        let mut families = BTreeMap::<_, Vec<_>>::new();
        for certificate in self.certificates {
            families.entry(self.family(certificate)).or_default().push(certificate);
        }
        let reasons: BTreeMap<_, _> =
            families.iter().map(|(key, members)| (key, self.reason(members))).collect();
        let reason = |it: &Certificate| match reasons.get(&self.family(it)).cloned().flatten() {
            // The API server is the peer, and will trust us. Some charts leave the choice of the issuer to their user.
            Some(ReasonToLeave::Outside(_))
                if self.issuer_of(it).is_none() && !it.spec.is_ca && self.is_injected(it) =>
            {
                None
            }
            // Two peers that pin each other may each have an Issuer of their own.
            None if self.is_self_signed(it) && !it.spec.is_ca && !self.is_injected(it) => {
                let is_pin = |why: &&ReasonToLeave| matches!(why, ReasonToLeave::Pinned(by) if by.namespace == it.id.namespace);
                reasons.values().flatten().find(is_pin).cloned()
            }
            reason => reason,
        };
        self.certificates.iter().map(reason).collect()
    }

    /// The certificate itself, and then each CA above it.
    pub fn lineage<'a>(&'a self, certificate: &'a Certificate) -> impl Iterator<Item = &'a Certificate> {
        // Manifests can describe a circle.
        std::iter::successors(Some(certificate), |it| self.parent(it)).take(MAX_INTERMEDIATES + 2)
    }

    pub fn issuer_of(&self, certificate: &Certificate) -> Option<&CertManagerIssuer> {
        let id = certificate.issuer()?;
        self.issuers.iter().find(|issuer| issuer.id == id)
    }

    /// Whether something else than the Certificates may need the issuer. Any namespace may use a ClusterIssuer.
    pub fn is_shared(&self, issuer: &CertManagerIssuer) -> bool {
        self.mentions.issuers.contains(&issuer.id.name) || issuer.id.namespace.is_empty()
    }

    pub fn signs_with(issuer: &CertManagerIssuer, ca: &Certificate) -> bool {
        matches!(&issuer.source, IssuerSource::Ca(secret) if *secret == ca.spec.secret_name)
            && ["", &ca.id.namespace].contains(&&*issuer.id.namespace)
    }

    fn is_self_signed(&self, certificate: &Certificate) -> bool {
        self.issuer_of(certificate).is_some_and(|it| matches!(it.source, IssuerSource::SelfSigned))
    }

    fn is_injected(&self, leaf: &Certificate) -> bool {
        [leaf.id.clone(), leaf.secret()].iter().any(|id| self.mentions.injected.contains(&id.to_string()))
    }

    fn parent(&self, certificate: &Certificate) -> Option<&Certificate> {
        let issuer = self.issuer_of(certificate)?;
        self.certificates.iter().find(|ca| Self::signs_with(issuer, ca))
    }

    fn family(&self, certificate: &Certificate) -> (bool, Id) {
        let top = self.lineage(certificate).last().unwrap_or(certificate);
        (top.spec.is_ca, top.issuer().filter(|_| !top.spec.is_ca).unwrap_or_else(|| top.id.clone()))
    }

    fn reason(&self, family: &[&Certificate]) -> Option<ReasonToLeave> {
        let (cas, leaves): (Vec<&Certificate>, Vec<_>) = family.iter().partition(|it| it.spec.is_ca);
        let top = self.lineage(family.first()?).last()?;
        // A root that only signs the leaves is what our root replaces. Any other CA is there for its own sake.
        if let Some(ca) = cas.iter().rfind(|ca| ca.id != top.id || leaves.is_empty()) {
            return Some(ReasonToLeave::MustBeCa(ca.id.clone()));
        }
        let is_self_signed = self.is_self_signed(top);
        // A `caBundle` shows that a leaf is a server's. One under a CA that lists no usage may be a peer's, if it has
        // siblings or if its pods read the CA.
        let is_unclear = |leaf: &Certificate| {
            let has_peers = leaves.len() > 1 || self.mentions.beside_roots.contains(&leaf.spec.secret_name);
            has_peers && !cas.is_empty() && !leaf.has_usage("server auth") && !self.is_injected(leaf)
        };
        match (leaves.iter().find(|leaf| leaf.is_for_clients() || is_unclear(leaf)), &leaves[..]) {
            // Such a leaf vouches for nobody but itself, whatever usages it lists.
            (_, [lone]) if is_self_signed && cas.is_empty() && self.is_injected(lone) => {}
            (Some(client), _) if is_self_signed && cas.is_empty() => {
                return Some(ReasonToLeave::Pinned(client.id.clone()));
            }
            (Some(client), _) => return Some(ReasonToLeave::Clients(client.id.clone())),
            (None, _) if !is_self_signed => return Some(ReasonToLeave::Outside(top.issuer_name().into())),
            (None, _) => {}
        }
        let root = cas.first()?;
        let issuer = self.issuers.iter().find(|it| Self::signs_with(it, root) && self.is_shared(it));
        let secret = self.mentions.words.get(&root.spec.secret_name);
        issuer.map(|it| &it.id.name).or(secret).cloned().map(ReasonToLeave::Shared)
    }
}

impl Mentions {
    /// Notes what an object that is not cert-manager's refers to.
    pub fn add(&mut self, object: &Value) {
        let others = std::mem::take(&mut self.words);
        // A Secret's own manifest is no use of it, and an object's name may be the same by chance.
        for (key, value) in object.as_object().into_iter().flatten().filter(|_| object["kind"] != "Secret") {
            self.walk(key, value, key != "metadata");
        }
        let own = std::mem::replace(&mut self.words, others);
        if own.contains(NAMES.roots) {
            self.beside_roots.extend(own.iter().cloned());
        }
        self.words.extend(own);
    }

    fn walk(&mut self, key: &str, value: &Value, takes_words: bool) {
        match value {
            Value::Object(entries) => {
                self.issuers.extend(value["name"].as_str().filter(|_| key == "issuerRef").map(String::from));
                entries.iter().for_each(|(key, value)| self.walk(key, value, takes_words));
            }
            Value::Array(items) => items.iter().for_each(|item| self.walk(key, item, takes_words)),
            Value::String(text) if CERT_MANAGER_INJECT_CA.contains(&key) => {
                self.injected.insert(text.trim().into());
            }
            Value::String(text) if key.contains("cert-manager.io/") && key.contains("issuer") => {
                self.issuers.insert(text.clone());
            }
            Value::String(text) if takes_words => {
                let words = text.split(|c: char| !c.is_ascii_alphanumeric() && !"-.".contains(c));
                self.words.extend(words.map(String::from));
            }
            _ => {}
        }
    }
}
