//! Every check on an owned CSR, with the facts that they need from the cluster.

use futures::future::try_join_all;
use k8s_openapi::api::{
    authorization::v1::{ResourceAttributes, SubjectAccessReview, SubjectAccessReviewSpec},
    certificates::v1::{CertificateSigningRequest, CertificateSigningRequestSpec},
    core::v1::Secret,
};
use kube::{Api, api::PostParams};

use super::{Halt, Reconciler};
use crate::{
    cluster::{Error, Result, namespaces},
    policy::{
        self,
        csr::{self, Route, Sound},
        csr_delivery,
    },
};

impl Reconciler {
    /// Gathers every reason against the CSR.
    pub(super) async fn vet(&self, request: &CertificateSigningRequest) -> Result<Sound, Halt> {
        let route = Route::of(&request.metadata).map_err(Halt::unfit)?;
        let (spec, namespace) = (&request.spec, &route.namespace);
        let rights = route.rights().map(|(verb, name)| self.lacks_right(spec, verb, namespace, name));
        let mut reasons: Vec<_> = try_join_all(rights).await?.into_iter().flatten().collect();
        // Only someone with those rights gets to learn whether the Secret exists.
        if reasons.is_empty() {
            let target =
                Api::<Secret>::namespaced(self.client.clone(), namespace).get_opt(&route.secret).await?;
            reasons.extend(csr_delivery::check_target(&route, target.as_ref()).err());
        }
        if !namespaces::is_enabled(&self.client, namespace).await? {
            reasons.push(policy::not_enabled(namespace));
        }
        match csr::examine(spec, namespace, &self.rules) {
            Ok(sound) if reasons.is_empty() => Ok(sound),
            examined => Err(Halt::Unfit([reasons, examined.err().unwrap_or_default()].concat())),
        }
    }

    async fn lacks_right(
        &self,
        requester: &CertificateSigningRequestSpec,
        verb: &str,
        namespace: &str,
        name: &str,
    ) -> Result<Option<String>> {
        let spec = SubjectAccessReviewSpec {
            user: requester.username.clone(),
            uid: requester.uid.clone(),
            groups: requester.groups.clone(),
            extra: requester.extra.clone(),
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
        let status = Api::all(self.client.clone())
            .create(&PostParams::default(), &review)
            .await?
            .status
            .unwrap_or_default();
        match status.evaluation_error {
            _ if status.allowed => Ok(None),
            Some(error) if status.denied != Some(true) => {
                Err(Error::Unavailable(format!("an authorizer could not answer: {error}")))
            }
            _ => Ok(Some(format!(
                "{} may not {verb} Secret {namespace}/{name}",
                requester.username.as_deref().unwrap_or_default()
            ))),
        }
    }
}
