//! Puts Gatehouse's requests in place of cert-manager's, and notes what the user has to know.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::{Map, Value, json};

use super::{
    ConvertError, ConvertOptions, MAX_CERTIFICATES,
    model::{self, CertManagerIssuer, Certificate, Id},
    request::SecretAnnotations,
    trust::{Hierarchy, Mentions, ReasonToLeave},
};
use crate::{
    config::yaml,
    policy::ca_injection::{CannotInject, InjectionTarget},
    wellknown::{ENABLED_SELECTOR, ISSUE_LABEL},
    workload::annotations::{CERT_MANAGER_INJECT_CA, INJECT_CA},
};

/// Parts of the keys that don't go from a Certificate to its Secret. As a hook, that would be deleted at each upgrade.
const NOT_COPIED: [&str; 4] =
    ["cert-manager.io/", "kubectl.kubernetes.io/", "helm.sh/hook", "argocd.argoproj.io/hook"];

pub struct Editor<'a> {
    options: &'a ConvertOptions<'a>,
    hierarchy: Hierarchy<'a>,
    /// The namespace of objects that have none.
    namespace: &'a str,
    /// An entry is `None` for one that is removed.
    objects: Vec<Option<Value>>,
    /// The place of the Secret that stands for each converted leaf.
    secrets: BTreeMap<Id, usize>,
    grants: BTreeMap<String, BTreeSet<String>>,
    notes: Vec<String>,
}

impl Editor<'_> {
    /// Returns what becomes of each object, and the notes.
    pub fn run(
        objects: &[&Value],
        options: &ConvertOptions<'_>,
    ) -> Result<(Vec<Option<Value>>, Vec<String>), ConvertError> {
        let namespace = options.namespace.or_else(|| implied_namespace(objects)).unwrap_or("default");
        let (mut certificates, mut issuers, mut mentions) = (Vec::new(), Vec::new(), Mentions::default());
        for (index, object) in objects.iter().enumerate() {
            match model::kind(object) {
                Some("Certificate") => certificates.push(Certificate::read(index, object, namespace)?),
                Some("Issuer" | "ClusterIssuer") => {
                    issuers.push(CertManagerIssuer::read(index, object, namespace));
                }
                _ => mentions.add(object),
            }
        }
        if certificates.len().max(issuers.len()) > MAX_CERTIFICATES {
            return Err(ConvertError::TooMany);
        }
        let mut editor = Editor {
            options,
            hierarchy: Hierarchy { certificates: &certificates, issuers: &issuers, mentions },
            namespace,
            objects: objects.iter().map(|&object| Some(object.clone())).collect(),
            secrets: BTreeMap::new(),
            grants: BTreeMap::new(),
            notes: Vec::new(),
        };
        editor.check_included()?;
        editor.convert_certificates();
        let has_injection = editor.convert_injections();
        editor.sum_up(has_injection);
        Ok((editor.objects, editor.notes))
    }

    fn check_included(&self) -> Result<(), ConvertError> {
        self.options.include.iter().try_for_each(|name| {
            match self.hierarchy.certificates.iter().find(|it| is_named(it, name)) {
                None => Err(ConvertError::NotFound(name.clone())),
                Some(ca) if self.leaves_of(ca).next().is_none() => Err(ConvertError::LoneCa(ca.id.clone())),
                Some(_) => Ok(()),
            }
        })
    }

    fn convert_certificates(&mut self) {
        let Hierarchy { certificates, issuers, .. } = self.hierarchy;
        let (cas, leaves): (Vec<_>, Vec<_>) =
            certificates.iter().zip(self.hierarchy.reasons()).partition(|(it, _)| it.spec.is_ca);
        for (leaf, reason) in leaves {
            match reason {
                Some(reason) if !self.is_included(leaf) => self.leave(leaf, &reason),
                _ => self.convert_leaf(leaf, reason.is_some()),
            }
        }
        for (ca, reason) in cas {
            let mut below =
                certificates.iter().filter(|it| self.hierarchy.lineage(it).any(|above| above.id == ca.id));
            let has_no_use = below.all(|it| {
                if it.spec.is_ca {
                    self.leaves_of(it).next().is_some()
                } else {
                    self.secrets.contains_key(&it.id)
                }
            });
            match reason {
                Some(reason @ (ReasonToLeave::Shared(_) | ReasonToLeave::MustBeCa(_)))
                    if !self.is_included(ca) =>
                {
                    self.leave(ca, &reason);
                }
                _ if issuers
                    .iter()
                    .any(|it| Hierarchy::signs_with(it, ca) && self.hierarchy.is_shared(it)) =>
                {
                    self.notes.push(format!("left: Certificate {}: others may use its Issuer", ca.id));
                }
                _ if has_no_use => self.remove(ca.index, &ca.id),
                _ => self
                    .notes
                    .push(format!("left: Certificate {}: it is the CA of a Certificate that is left", ca.id)),
            }
        }
        for issuer in issuers {
            let is_gone =
                |it: &Certificate| self.objects[it.index].is_none() || self.secrets.contains_key(&it.id);
            let mut users =
                certificates.iter().filter(|it| it.issuer().as_ref() == Some(&issuer.id)).peekable();
            let has_lost_ca = certificates.iter().any(|ca| Hierarchy::signs_with(issuer, ca) && is_gone(ca));
            let is_unused = has_lost_ca || users.peek().is_some() && users.all(is_gone);
            if is_unused && self.hierarchy.is_shared(issuer) {
                self.notes.push(format!("left: issuer {}: others may use it", issuer.id));
            } else if is_unused {
                self.remove(issuer.index, &issuer.id);
            }
        }
    }

    fn remove(&mut self, index: usize, id: &Id) {
        let object = self.objects[index].take().unwrap_or_default();
        self.notes.push(format!("removed: {} {id}", model::kind(&object).unwrap_or_default()));
    }

    fn leave(&mut self, certificate: &Certificate, reason: &ReasonToLeave) {
        let (id, can_move) = (&certificate.id, self.leaves_of(certificate).next().is_some());
        let advice =
            if can_move { format!(". `--include {id}` converts it regardless") } else { String::new() };
        self.notes.push(format!("left: Certificate {id}: {reason}{advice}"));
    }

    fn convert_leaf(&mut self, leaf: &Certificate, may_be_client: bool) {
        let (id, asked) = (&leaf.id, SecretAnnotations::of(leaf, may_be_client, self.options.rules));
        self.grants.entry(id.namespace.clone()).or_default().extend(asked.grants.iter().cloned());
        if !asked.has_names() {
            self.notes.push(format!(
                "left: Certificate {id}: it would lose all of its names: {}",
                asked.dropped.join("; ")
            ));
            return;
        }
        self.notes.push(format!("converted: Certificate {id}, to Secret {}", leaf.spec.secret_name));
        self.notes.extend(asked.dropped.iter().map(|what| format!("  dropped {what}")));

        let metadata = self.objects[leaf.index].take().unwrap_or_default()["metadata"].take();
        let is_its_secret = |it: &Value| {
            it["kind"] == "Secret" && it["apiVersion"] == "v1" && Id::of(it, self.namespace) == leaf.secret()
        };
        let index =
            self.objects.iter().position(|it| it.as_ref().is_some_and(is_its_secret)).unwrap_or(leaf.index);
        // With no type and no data, an apply changes nothing of what we write, or of a Secret that is there already.
        let secret = self.objects[index].get_or_insert_with(|| {
            let mut new =
                json!({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": leaf.spec.secret_name}});
            json_patch::merge(&mut new, &json!({"metadata": {"namespace": metadata["namespace"]}}));
            new
        });
        let template = &leaf.spec.secret_template;
        for (key, additions) in [
            ("labels", [json!(template.labels), json!({ISSUE_LABEL: "true"})]),
            ("annotations", [json!(template.annotations), json!(asked.values)]),
        ] {
            let mut merged: Map<_, _> = metadata[key].as_object().cloned().unwrap_or_default();
            merged.retain(|key, _| !NOT_COPIED.iter().any(|part| key.contains(part)));
            merged.extend(
                [&secret["metadata"][key]]
                    .into_iter()
                    .chain(&additions)
                    .filter_map(Value::as_object)
                    .flat_map(Map::clone),
            );
            secret["metadata"][key] = merged.into();
        }
        if ["data", "stringData"].iter().any(|key| secret[key].get("tls.key").is_some()) {
            self.notes.push(format!("  the manifest of Secret {} has `tls.key`, so each apply causes a new key; remove that and its type", leaf.secret()));
        }
        self.secrets.insert(id.clone(), index);
    }

    /// Returns whether any object now asks for our roots.
    fn convert_injections(&mut self) -> bool {
        let (mut depended_on, mut has_injection) = (BTreeSet::new(), false);
        for index in 0..self.objects.len() {
            let Some(object) = &self.objects[index] else { continue };
            let annotations = &object["metadata"]["annotations"];
            let Some((key, from)) =
                CERT_MANAGER_INJECT_CA.into_iter().find_map(|key| Some((key, annotations[key].as_str()?)))
            else {
                continue;
            };
            let source_of =
                |it: &Certificate| if key == CERT_MANAGER_INJECT_CA[0] { it.id.clone() } else { it.secret() };
            let Some(source) =
                self.hierarchy.certificates.iter().find(|it| source_of(it).to_string() == from.trim())
            else {
                let (kind, name) = (object["kind"].as_str().unwrap_or_default(), Id::of(object, ""));
                self.notes.push(format!(
                    "left: {key} on {kind} {name}: `{from}` is no Certificate's in these manifests"
                ));
                continue;
            };
            let secrets: Vec<_> =
                self.leaves_of(source).map(|leaf| self.secrets.get(&leaf.id).copied()).collect();
            if secrets.contains(&None) && secrets.iter().any(Option::is_some) {
                self.notes.push(format!(
                    "to do: include all under Certificate {}, since a `caBundle` stays with its CA",
                    source.id
                ));
            }
            if let Some(secrets) =
                secrets.into_iter().collect::<Option<Vec<_>>>().filter(|all| !all.is_empty())
                && self.objects[index].as_mut().is_some_and(ask_for_our_roots)
            {
                depended_on.extend(secrets);
                has_injection = true;
            }
        }
        for index in depended_on {
            self.objects[index]
                .iter_mut()
                .for_each(|secret| secret["metadata"]["annotations"][INJECT_CA] = "true".into());
        }
        has_injection
    }

    fn sum_up(&mut self, has_injection: bool) {
        for namespace in self.secrets.keys().map(|id| &id.namespace).collect::<BTreeSet<_>>() {
            self.notes.push(format!("to do: kubectl label namespace {namespace} {ENABLED_SELECTOR}"));
        }
        for Id { namespace, name } in self.secrets.keys() {
            self.notes.push(format!("to do first, unless Helm removes it: kubectl -n {namespace} delete --ignore-not-found certificate {name}"));
        }
        self.notes.extend(
            has_injection.then(|| "to do: set `config.caInjection.enabled=true` in Gatehouse's chart".into()),
        );
        self.notes.extend((!self.secrets.is_empty()).then(|| {
            "to do afterward: gatehouse list -A; a Secret in use keeps its old certificate while something may need a dropped name, a key store or the old CA, and the list says which".into()
        }));
        self.grants.retain(|_, grants| !grants.is_empty());
        if !self.grants.is_empty() {
            let grants = json!(self.grants);
            self.notes.push(format!("to keep what needs a grant, add this to Gatehouse's config, and pass that with --config: allowedNames: {grants}"));
        }
    }

    fn is_included(&self, certificate: &Certificate) -> bool {
        self.hierarchy
            .lineage(certificate)
            .any(|it| self.options.include.iter().any(|name| is_named(it, name)))
    }

    /// A leaf counts as its own leaf.
    fn leaves_of(&self, ca: &Certificate) -> impl Iterator<Item = &Certificate> {
        let is_below = move |leaf: &&Certificate| {
            !leaf.spec.is_ca && self.hierarchy.lineage(leaf).any(|it| it.id == ca.id)
        };
        self.hierarchy.certificates.iter().filter(is_below)
    }
}

fn is_named(certificate: &Certificate, name: &str) -> bool {
    certificate.id.name == name || certificate.id.to_string() == name
}

/// Returns whether the object has a `caBundle` to fill. One that has none only loses cert-manager's annotation.
fn ask_for_our_roots(object: &mut Value) -> bool {
    let target = yaml::typed::<InjectionTarget>(object).ok();
    let fields = target.as_ref().map(InjectionTarget::fields);
    // A placeholder would overwrite our roots at each apply.
    for (path, _) in fields.iter().flatten().flatten().filter(|(_, field)| field.roots().is_empty()) {
        object.pointer_mut(path).and_then(Value::as_object_mut).map(|it| it.remove("caBundle"));
    }
    let has_field = !matches!(fields, Some(Err(CannotInject::NoField | CannotInject::Insecure)));
    if let Some(annotations) = object["metadata"]["annotations"].as_object_mut() {
        annotations.retain(|key, _| !CERT_MANAGER_INJECT_CA.contains(&key.as_str()));
        annotations.extend(has_field.then(|| (INJECT_CA.into(), "true".into())));
    }
    has_field
}

/// Helm leaves the namespace out of many objects, and does not tell a post-renderer which it is.
fn implied_namespace<'a>(objects: &[&'a Value]) -> Option<&'a str> {
    let theirs = || objects.iter().filter(|it| model::kind(it).is_some());
    let unplaced = theirs().filter(|it| it["metadata"]["namespace"].is_null());
    let mut names =
        unplaced.filter_map(|it| it["spec"]["dnsNames"].as_array()).flatten().filter_map(Value::as_str);
    let of_service = names.find_map(|name| name.rsplit('.').skip_while(|label| *label != "svc").nth(1));
    of_service.or_else(|| theirs().find_map(|it| it["metadata"]["namespace"].as_str()))
}
