//! Approves, signs and delivers the CertificateSigningRequests that we own, and signs plain ones
//! that someone else has approved.
//!
//! ```text
//! pending ─ authorize, sign ─▶ Approved, issued ─ deliver ─▶ Secret written; CSR deleted, or marked Delivered
//!              └▶ Denied, or Failed                  └▶ Failed
//! ```
//!
//! One pass takes a CSR as far as it can go, on one authorization. Each write carries the version before
//! it, so an edit in between fails the pass, and the next one authorizes anew.

mod deliver;
mod pass;

use std::{convert::Infallible, future::ready, rc::Rc, time::Instant};

use futures::StreamExt;
use k8s_openapi::api::certificates::v1::CertificateSigningRequest;
use kube::Client;
use tracing::warn;

use self::pass::{CsrPass, StepError};
use super::queue::{self, Requeue};
use crate::{
    cluster::{
        api::{
            fields,
            index::{Index, Key},
            watch,
        },
        events::Events,
    },
    issuance::Issuance,
    policy,
    recent::Recent,
};

const CONCURRENCY: usize = 8;
/// Even through its shape, a CSR can be large.
const PAGE_SIZE: u32 = 25;
/// The size is measured as JSON. A larger CSR is read again when its turn comes.
const MAX_CACHED: usize = 12 << 10;

pub struct CsrReconciler {
    pub client: Client,
    pub issuance: Issuance,
    pub monitored_id: String,
    pub other_signers: Vec<String>,
    pub events: Events,
    /// Resource versions that our own writes have replaced. The watch still brings them, and they need no pass.
    pub superseded: Recent<60>,
}

/// A CSR of ours.
struct WatchedCsr {
    /// CSRs have no namespace, so their authors take turns. The ServiceAccounts of a namespace count as one.
    author: String,
    csr: Option<Box<CertificateSigningRequest>>,
}

pub async fn run(reconciler: CsrReconciler) -> Infallible {
    // Ownership is in annotations, which no selector can match.
    let events = watch::objects(fields::CSR.all(&reconciler.client), watch::all().page_size(PAGE_SIZE));
    let ours = Index::default();
    let changes = ours.follow(events, |csr| reconciler.is_ours(&csr).then(|| WatchedCsr::of(csr).into()));
    let changes = changes.filter_map(|change| {
        let [_, entry]: [Option<Rc<WatchedCsr>>; 2] = change.entries;
        ready(entry.map(|entry| Key::new(&entry.author, &change.key.name)))
    });
    let reconcile = async |Key { name, .. }: &Key| {
        let Some(entry) = ours.get(&Key::new("", name)) else { return Requeue::OnChange };
        reconciler.reconcile(name, &entry).await.unwrap_or_else(|error| {
            warn!(csr = &**name, "will try the CSR again: {error}");
            Requeue::Retry
        })
    };
    queue::run(changes, CONCURRENCY, reconcile).await
}

impl WatchedCsr {
    fn of(csr: CertificateSigningRequest) -> Self {
        let user = csr.spec.username.as_deref().unwrap_or_default();
        let team = user.rsplit_once(':').filter(|_| user.starts_with("system:serviceaccount:"));
        let is_small = serde_json::to_vec(&csr).is_ok_and(|json| json.len() <= MAX_CACHED);
        Self { author: team.map_or(user, |(team, _)| team).into(), csr: is_small.then(|| csr.into()) }
    }
}

impl CsrReconciler {
    fn is_ours(&self, csr: &CertificateSigningRequest) -> bool {
        csr.metadata.deletion_timestamp.is_none()
            && (policy::csr::is_owned(&csr.metadata, &self.monitored_id) || policy::csr::is_plain(csr))
    }

    async fn reconcile(&self, name: &str, entry: &WatchedCsr) -> Result<Requeue, StepError> {
        let csr = match entry.csr.clone() {
            Some(csr) => Some(*csr),
            None => fields::CSR.all(&self.client).get_opt(name).await?,
        };
        let Some(csr) = csr.filter(|csr| {
            self.is_ours(csr) && !self.superseded.contains(&csr.metadata.resource_version, Instant::now())
        }) else {
            return Ok(Requeue::OnChange);
        };
        Ok(CsrPass::new(self, csr).run().await?.map_or(Requeue::OnChange, Requeue::After))
    }
}
