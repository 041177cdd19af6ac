//! Carries out the plan of [`crate::policy::csr_delivery`].

use std::time::{Duration, Instant};

use k8s_openapi::{api::core::v1::Secret, apimachinery::pkg::apis::meta::v1::OwnerReference};
use kube::{
    Api, Resource, ResourceExt,
    api::{ApiResource, DynamicObject, GroupVersionKind},
};

use super::pass::{CsrPass, RECHECK_INTERVAL, StepError, age};
use crate::{
    cluster::{
        self, ClusterError,
        api::{fields, patch},
    },
    issuance::csr::OwnedCsr,
    pki::Cert,
    policy::{
        csr::{Destination, Violation},
        csr_delivery::{self, DeliveryFacts},
    },
    telemetry::metrics,
    wellknown::SIGNER,
    workload::secret,
};

/// The condition of a CSR that stays after its delivery. Its message is where it went.
const DELIVERED: &str = "Delivered";

impl CsrPass<'_> {
    /// Delivers a CSR that got its certificate in an earlier pass, or from another signer.
    pub(super) async fn deliver_issued(
        &mut self,
        mut request: OwnedCsr<'_>,
    ) -> Result<Option<Duration>, StepError> {
        let destination = Destination::of(&self.csr.metadata)?;
        let delivered = self
            .condition(DELIVERED)
            .filter(|delivered| delivered.message == Some(destination.path(&destination.secret)));
        // The key Secret may be created just after its CSR. So check for it once more after a delay, and
        // again whenever the leader changes.
        match delivered.map(|delivered| age(delivered.last_update_time.as_ref())) {
            Some(age) if age < RECHECK_INTERVAL => return Ok(Some(RECHECK_INTERVAL.saturating_sub(age))),
            Some(_)
                if self.secrets(&destination).get_metadata_opt(&destination.key_secret).await?.is_none() =>
            {
                return Ok(None);
            }
            _ => {}
        }
        let approved = self.reconciler.issuance.check(&mut request).await?;
        self.deliver(approved.output.target).await
    }

    /// The CSR must have been authorized as it is now.
    pub(super) async fn deliver(&mut self, target: Option<Secret>) -> Result<Option<Duration>, StepError> {
        let destination = Destination::of(&self.csr.metadata)?;
        let (secrets, path) = (self.secrets(&destination), destination.path(&destination.secret));
        let key_secret = secrets.get_opt(&destination.key_secret).await?;
        let certificate = self.certificate().unwrap_or_default();
        // For another signer, all that we know of its CA is the chain after the leaf.
        let ca = if self.csr.spec.signer_name == SIGNER {
            self.reconciler.issuance.issuer().roots.published().to_vec()
        } else {
            Cert::all_from_pem(certificate).unwrap_or_default().into_iter().skip(1).collect()
        };
        let plan = csr_delivery::plan(&DeliveryFacts {
            destination: &destination,
            csr_uid: &self.csr.uid().unwrap_or_default(),
            certificate,
            ca: &ca,
            key_secret: key_secret.as_ref(),
            target: target.as_ref(),
        });
        let plan = plan.map_err(Violation::from)?;

        let events = self.in_target_namespace().unwrap_or_else(|| self.events.clone());
        if let Some(mut secret) = plan.write {
            if let Some(owner) = self.owner(&destination).await? {
                secret
                    .owner_references_mut()
                    .retain(|other| other.uid != owner.uid && other.controller != Some(true));
                secret.owner_references_mut().push(owner);
            }
            let issuer = self.reconciler.issuance.issuer();
            let own_roots = if self.csr.spec.signer_name == SIGNER { issuer.roots.own() } else { &[] };
            secret::note_delivery(&mut secret, &self.csr.name_any(), certificate, own_roots);
            patch::write(&secrets, target.as_ref(), &secret).await?;
            metrics::csr_decision("delivered");
            events.normal("Delivered", &format!("wrote Secret {path}")).await;
        } else if !plan.clean_up {
            events
                .normal("Delivered", &format!("Secret {path} has this certificate already, or a later one"))
                .await;
        }
        if !plan.clean_up {
            self.set_condition(DELIVERED, "SecretWritten", &path).await?;
            return Ok(None);
        }
        if let Some(key_secret) = key_secret {
            cluster::delete_unchanged(&secrets, &key_secret.metadata).await?;
        }
        cluster::delete_unchanged(&self.api(), &self.csr.metadata).await?;
        self.reconciler.superseded.add(&self.csr.metadata.resource_version, Instant::now());
        Ok(None)
    }

    fn secrets(&self, destination: &Destination) -> Api<Secret> {
        fields::CSR_SECRET.within(&self.reconciler.client, &destination.namespace)
    }

    /// The QuarksSecret, if it is named and exists. A reference to nothing would get the Secret deleted.
    async fn owner(&self, destination: &Destination) -> Result<Option<OwnerReference>, ClusterError> {
        let Some(name) = &destination.owner else { return Ok(None) };
        let kind = ApiResource::from_gvk(&GroupVersionKind::gvk(
            "quarks.cloudfoundry.org",
            "v1alpha1",
            "QuarksSecret",
        ));
        let owner = cluster::found(
            Api::<DynamicObject>::namespaced_with(
                fields::IDENTITY.client(&self.reconciler.client),
                &destination.namespace,
                &kind,
            )
            .get(name)
            .await,
        )?;
        Ok(owner.and_then(|owner| owner.controller_owner_ref(&kind)))
    }
}
