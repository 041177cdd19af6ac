//! What a leaf is to have, and where an issuer has given less.

use std::time::Duration;

use super::{Attribute, BACKDATE, Cert, PodRef, Subject, Usage};

/// Everything that goes into a leaf besides its key. Whoever builds one has checked it against the policy.
#[derive(Clone, Debug)]
pub struct CertificateSpec {
    pub subject: Subject,
    pub attributes: Vec<Attribute>,
    pub lifetime: Duration,
    pub usage: Usage,
    pub pod: Option<PodRef>,
}

impl CertificateSpec {
    /// Returns a spec that allows both server and client use, and names no pod.
    pub fn new(subject: Subject, lifetime: Duration) -> Self {
        Self { subject, attributes: Vec::new(), lifetime, usage: Usage::Both, pod: None }
    }

    pub fn names(&self) -> String {
        self.subject.with(&self.attributes)
    }

    /// How `leaf` differs from what was asked for, as the reason and the note of an Event.
    pub fn shortfalls(&self, leaf: &Cert) -> Vec<(&'static str, String)> {
        let mut found = Vec::new();
        if leaf.not_after.duration_since(leaf.not_before).unsigned_abs() + BACKDATE < self.lifetime {
            let (asked, end) =
                (jiff::SignedDuration::try_from(self.lifetime).unwrap_or_default(), leaf.not_after);
            let note = format!(
                "the certificate ends at {end} and does not last {asked:#}, since its issuer ends then"
            );
            found.push(("LifetimeShortened", note));
        }
        if leaf.usage() != Some(self.usage) {
            let note = "step-ca has issued other usages than were asked for; have the provisioner's template read `.Insecure.User.extKeyUsage`";
            found.push(("UsagesIgnored", note.into()));
        }
        let issued = leaf.attributes();
        if !self.attributes.iter().all(|it| issued.contains(it)) {
            let note = "step-ca has left out the O or the OU; have the provisioner's template read `.Token.o` and `.Token.ou`";
            found.push(("SubjectDropped", note.into()));
        }
        found
    }
}
