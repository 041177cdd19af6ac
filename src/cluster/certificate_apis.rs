//! The two kinds in `certificates.k8s.io` that only some clusters serve, and at differing versions.

use std::collections::BTreeSet;

use kube::{
    Api, Client,
    api::{ApiResource, DynamicObject},
};
use serde::Deserialize;

use super::{ClusterError, lookup::discover};
use crate::{
    config::Enrollment,
    pki::Cert,
    policy::pod_certificate::{self, NoKubeletSupport},
    wellknown::CLUSTER_TRUST_BUNDLE,
};

const GROUP: &str = "certificates.k8s.io";

/// The kinds that the cluster serves.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct CertificateApis {
    /// Requests are read at the oldest version that is served. That shows every request whole, while `v1` hides a bare
    /// public key.
    pub requests: Option<ApiResource>,
    /// Each version at which those are served, the newest first.
    pub request_versions: Vec<String>,
    pub trust_bundles: Option<ApiResource>,
    /// Whether some kubelet speaks another version, as during an upgrade. Only `enrollment: auto` checks this.
    pub has_other_kubelets: bool,
}

impl CertificateApis {
    pub async fn discover(client: &Client, enrollment: Enrollment) -> Result<Self, ClusterError> {
        let mut requests = discover(client, GROUP, "podcertificaterequests", usize::MAX).await?;
        let request_versions: Vec<_> = requests.iter().map(|(kind, _)| kind.version.clone()).collect();
        let has_other_kubelets = match request_versions.first() {
            Some(newest) if enrollment == Enrollment::Auto => {
                let speaks_it =
                    |kubelet: &String| pod_certificate::version_of_kubelet(kubelet) == Some(newest);
                !kubelet_versions(client).await?.iter().all(speaks_it)
            }
            _ => false,
        };
        let trust_bundles =
            discover(client, GROUP, "clustertrustbundles", 1).await?.pop().map(|(kind, _)| kind);
        Ok(Self {
            requests: requests.pop().map(|(kind, _)| kind),
            request_versions,
            trust_bundles,
            has_other_kubelets,
        })
    }

    pub fn kubelet_support(&self, issuer_needs_csr: bool) -> Result<(), NoKubeletSupport> {
        pod_certificate::support(self.request_version(), issuer_needs_csr)?;
        if self.has_other_kubelets { Err(NoKubeletSupport::OtherKubelets) } else { Ok(()) }
    }

    /// The newest that is served.
    pub fn request_version(&self) -> Option<&str> {
        self.request_versions.first().map(String::as_str)
    }

    /// Whether our ClusterTrustBundle has every CA certificate among `roots`. True if the cluster does not
    /// serve that kind.
    pub async fn has_trust_bundle(&self, client: &Client, roots: &[Cert]) -> Result<bool, ClusterError> {
        let Some(kind) = &self.trust_bundles else { return Ok(true) };
        let bundle =
            Api::<DynamicObject>::all_with(client.clone(), kind).get_opt(CLUSTER_TRUST_BUNDLE).await?;
        let found = bundle
            .as_ref()
            .and_then(|bundle| bundle.data["spec"]["trustBundle"].as_str())
            .unwrap_or_default();
        Ok(trust_anchors(roots).all(|root| found.contains(&root.to_pem())))
    }
}

/// The API server refuses a whole ClusterTrustBundle for one certificate that it can't read, or that is not a CA.
pub fn trust_anchors(roots: &[Cert]) -> impl Iterator<Item = &Cert> {
    roots.iter().filter(|root| root.is_ca() && root.defect().is_none())
}

/// Reads the versions from the table that kubectl prints, which is a hundredth of the size of the Node objects.
async fn kubelet_versions(client: &Client) -> Result<BTreeSet<String>, ClusterError> {
    #[derive(Deserialize)]
    struct Table {
        rows: Option<Vec<TableRow>>,
    }
    #[derive(Deserialize)]
    struct TableRow {
        cells: Vec<String>,
    }
    const VERSION_COLUMN: usize = 4;

    let request = http::Request::get("/api/v1/nodes?resourceVersion=0&includeObject=None")
        .header(http::header::ACCEPT, "application/json;as=Table;g=meta.k8s.io;v=v1");
    let table: Table = client.request(request.body(Vec::new()).map_err(kube::Error::HttpError)?).await?;
    let versions =
        table.rows.into_iter().flatten().filter_map(|row| row.cells.into_iter().nth(VERSION_COLUMN));
    // A node that has not reported yet has no version.
    Ok(versions.filter(|version| !version.is_empty()).collect())
}
