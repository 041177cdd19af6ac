//! Follows which certificate APIs the cluster serves. An upgrade changes that under a running operator.

use std::{convert::Infallible, time::Duration};

use kube::{Client, api::ApiResource};
use tokio::sync::watch;
use tracing::{info, warn};

use crate::{cluster::certificate_apis::CertificateApis, config::Enrollment};

const INTERVAL: Duration = Duration::from_secs(15);

pub type LiveApis = watch::Receiver<CertificateApis>;

pub async fn follow(
    client: Client,
    enrollment: Enrollment,
    current: watch::Sender<CertificateApis>,
) -> Infallible {
    loop {
        tokio::time::sleep(INTERVAL).await;
        match CertificateApis::discover(&client, enrollment).await {
            Ok(found) if found == *current.borrow() => {}
            Ok(found) => {
                info!(
                    pod_certificate_requests = found.request_versions.join(","),
                    "the served certificate APIs have changed"
                );
                current.send_replace(found);
            }
            Err(error) => warn!("can't find out which certificate APIs are served: {error}"),
        }
    }
}

/// Runs `job` for as long as a kind is served, and starts it again when the kind's version changes.
pub async fn while_served(
    mut apis: LiveApis,
    pick: impl Fn(&CertificateApis) -> &Option<ApiResource>,
    job: impl AsyncFn(ApiResource) -> Infallible,
) -> Infallible {
    loop {
        let kind = pick(&apis.borrow()).clone();
        let running = async {
            match kind.clone() {
                Some(kind) => job(kind).await,
                None => std::future::pending().await,
            }
        };
        tokio::select! {
            never = running => match never {},
            Ok(_) = apis.wait_for(|apis| *pick(apis) != kind) => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use kube::core::GroupVersionKind;
    use tokio::sync::mpsc;

    use super::*;

    #[tokio::test]
    async fn a_job_starts_again_with_each_new_version() {
        let at = |version| {
            let kind = GroupVersionKind::gvk("certificates.k8s.io", version, "PodCertificateRequest");
            CertificateApis { requests: Some(ApiResource::from_gvk(&kind)), ..CertificateApis::default() }
        };
        let ((current, apis), (started, mut starts)) =
            (watch::channel(CertificateApis::default()), mpsc::unbounded_channel());
        let job = async |kind: ApiResource| {
            started.send(kind.version).unwrap();
            std::future::pending().await
        };
        let upgrades = async {
            for version in ["v1alpha1", "v1beta1", "v1"] {
                current.send_replace(at(version));
                assert_eq!(starts.recv().await.unwrap(), version);
            }
        };
        tokio::select! {
            never = while_served(apis, |apis| &apis.requests, job) => match never {},
            () = upgrades => {}
        }
    }
}
