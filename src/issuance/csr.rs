//! A CertificateSigningRequest as the requester. For an owned one, the operator writes a Secret on its
//! author's behalf, so the author must have the rights to do that.

use futures::future::try_join_all;
use k8s_openapi::api::{
    authorization::v1::{ResourceAttributes, SubjectAccessReview, SubjectAccessReviewSpec},
    certificates::v1::{CertificateSigningRequest, CertificateSigningRequestSpec},
    core::v1::Secret,
};
use kube::{Api, Client, api::PostParams};

use super::{Approved, AuditRecord, ErrorKind, Issuance, IssuanceError, Requester};
use crate::{
    cluster::{api::fields, namespaces},
    issuer::{Issuer, SubjectKey},
    pki::{CertificateSpec, Csr},
    policy::{
        ClosedNamespace,
        csr::{self, Destination, ValidatedRequest, Violation, Violations},
        csr_delivery,
    },
};

pub struct OwnedCsr<'a>(pub &'a CertificateSigningRequest);

/// What the checks of a CSR have found.
pub struct Checked {
    pub spec: CertificateSpec,
    /// Why each O or OU that the certificate won't have was left out.
    pub dropped: Vec<String>,
    /// The Secret to deliver to, if it exists.
    pub target: Option<Secret>,
}

#[derive(Debug, thiserror::Error)]
#[error("an authorizer could not answer: {0}")]
struct AuthorizerFailed(String);

impl Requester for OwnedCsr<'_> {
    type Output = Checked;

    fn credential(&self) -> &'static str {
        "csr"
    }

    /// A denial gathers every reason.
    async fn authorize(
        &mut self,
        issuance: &Issuance,
        _: &Issuer,
        record: &mut AuditRecord,
    ) -> Result<Approved<Self::Output>, IssuanceError> {
        let (client, spec) = (&issuance.client, &self.0.spec);
        note_requester(self.0, record);
        let destination = Destination::of(&self.0.metadata).map_err(IssuanceError::forbidden)?;
        let namespace = &destination.namespace;
        record.secret = Some(destination.path(&destination.secret));
        let rights =
            destination.rights().map(|(verb, name)| missing_right(client, spec, verb, namespace, name));
        let mut violations = Violations(try_join_all(rights).await?.into_iter().flatten().collect());
        let mut target = None;
        // Only someone with those rights gets to learn whether the Secret exists.
        if violations.0.is_empty() {
            target =
                fields::CSR_SECRET.within::<Secret>(client, namespace).get_opt(&destination.secret).await?;
            violations.check(csr_delivery::check_target(&destination, target.as_ref()));
        }
        if !namespaces::is_enabled(client, namespace).await? {
            violations.0.push(ClosedNamespace::NotEnabled(namespace.clone()).into());
        }
        match csr::validate(spec, Some(namespace), &issuance.rules()) {
            Ok(request) if violations.0.is_empty() => Ok(approve(request, target)),
            validated => {
                violations.0.extend(validated.err().unwrap_or_default().0);
                Err(IssuanceError::forbidden(violations))
            }
        }
    }
}

/// A plain CSR that has been approved. The API server has checked the approver's right to do that.
pub struct ApprovedCsr<'a>(pub &'a CertificateSigningRequest);

impl Requester for ApprovedCsr<'_> {
    type Output = Checked;

    fn credential(&self) -> &'static str {
        "csr"
    }

    async fn authorize(
        &mut self,
        issuance: &Issuance,
        _: &Issuer,
        record: &mut AuditRecord,
    ) -> Result<Approved<Checked>, IssuanceError> {
        note_requester(self.0, record);
        Ok(approve(
            csr::validate(&self.0.spec, None, &issuance.rules()).map_err(IssuanceError::forbidden)?,
            None,
        ))
    }
}

fn approve(
    ValidatedRequest { csr, spec, dropped }: ValidatedRequest,
    target: Option<Secret>,
) -> Approved<Checked> {
    Approved {
        key: SubjectKey::Requested(csr),
        spec: spec.clone(),
        output: Checked { spec, dropped, target },
    }
}

fn note_requester(
    CertificateSigningRequest { metadata, spec, .. }: &CertificateSigningRequest,
    record: &mut AuditRecord,
) {
    record.csr.clone_from(&metadata.name);
    record.uid.clone_from(&metadata.uid);
    record.user.clone_from(&spec.username);
    let account = spec
        .username
        .as_deref()
        .and_then(|user| user.strip_prefix("system:serviceaccount:")?.split_once(':'));
    record.service_account = account.map(|(_, name)| name.into());
    let requested = Csr::from_pem(&spec.request.0).and_then(|csr| csr.requested()).ok();
    record.names = requested.map(|requested| requested.subject().to_string());
}

pub async fn author_may_write(client: &Client, csr: &CertificateSigningRequest) -> bool {
    let Ok(target) = Destination::of(&csr.metadata) else { return false };
    matches!(missing_right(client, &csr.spec, "create", &target.namespace, &target.secret).await, Ok(None))
}

async fn missing_right(
    client: &Client,
    author: &CertificateSigningRequestSpec,
    verb: &'static str,
    namespace: &str,
    name: &str,
) -> Result<Option<Violation>, IssuanceError> {
    let spec = SubjectAccessReviewSpec {
        user: author.username.clone(),
        uid: author.uid.clone(),
        groups: author.groups.clone(),
        extra: author.extra.clone(),
        resource_attributes: Some(ResourceAttributes {
            verb: Some(verb.into()),
            version: Some("v1".into()),
            resource: Some("secrets".into()),
            namespace: Some(namespace.into()),
            name: Some(name.into()),
            ..ResourceAttributes::default()
        }),
        non_resource_attributes: None,
    };
    let review = SubjectAccessReview { spec, ..SubjectAccessReview::default() };
    let status =
        Api::all(client.clone()).create(&PostParams::default(), &review).await?.status.unwrap_or_default();
    match status.evaluation_error {
        _ if status.allowed => Ok(None),
        Some(error) if status.denied != Some(true) => {
            Err(IssuanceError::new(ErrorKind::Unavailable, AuthorizerFailed(error)))
        }
        _ => Ok(Some(Violation::MissingRight {
            user: author.username.clone().unwrap_or_default(),
            verb,
            secret: format!("{namespace}/{name}"),
        })),
    }
}
