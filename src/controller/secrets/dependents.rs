//! Reads what may depend on a Secret that is taken over.

use std::{
    cell::RefCell,
    collections::HashMap,
    rc::Rc,
    time::{Duration, Instant},
};

use futures::{StreamExt, TryStreamExt, stream};
use k8s_openapi::api::core::v1::Secret;
use kube::{Client, ResourceExt, api::ListParams};
use tokio::sync::OnceCell;

use crate::{
    cluster::{
        ClusterError,
        api::{fields, pager::listed},
        ca_bundles,
    },
    pki::Cert,
    workload::secret::dependents::{Dependent, PlannedTakeover, TakeoverVerdict},
};

/// A team can start any number of takeovers, so they share each list for this long.
const REUSE: Duration = Duration::from_secs(15);
/// A team can also write any number of Secrets and roots. Past this many of either, its own are not waited for.
const MAX_PER_NAMESPACE: usize = 2000;

/// A list is kept with the time at which it was read.
type List = Rc<OnceCell<(Instant, Vec<Dependent>)>>;

pub struct Dependents {
    client: Client,
    pub has_ca_injection: bool,
    /// The Secrets of each namespace, and the `caBundle` fields under `None`.
    lists: RefCell<HashMap<Option<String>, List>>,
}

impl Dependents {
    pub fn new(client: Client, has_ca_injection: bool) -> Self {
        Self { client, has_ca_injection, lists: HashMap::new().into() }
    }

    pub async fn judge(
        &self,
        change: &PlannedTakeover<'_>,
        our_root: &Cert,
    ) -> Result<TakeoverVerdict, ClusterError> {
        let mut lists = Vec::new();
        for namespace in self.has_ca_injection.then_some(None).into_iter().chain([change.secret.namespace()])
        {
            let list = self.shared(namespace.clone());
            list.get_or_try_init(async || {
                self.read(namespace.as_deref(), our_root).await.map(|it| (Instant::now(), it))
            })
            .await?;
            lists.push(list);
        }
        Ok(change
            .judge(lists.iter().filter_map(|list| list.get()).flat_map(|(_, it)| it), self.has_ca_injection))
    }

    fn shared(&self, namespace: Option<String>) -> List {
        let mut lists = self.lists.borrow_mut();
        lists.retain(|_, list| {
            list.get().map_or(Rc::strong_count(list) > 1, |(read, _)| read.elapsed() < REUSE)
        });
        lists.entry(namespace).or_default().clone()
    }

    async fn read(&self, namespace: Option<&str>, our_root: &Cert) -> Result<Vec<Dependent>, ClusterError> {
        let Some(namespace) = namespace else { return ca_bundles::dependents(&self.client, our_root).await };
        let api = fields::SECRET_CERTIFICATES.within::<Secret>(&self.client, namespace);
        let secrets = listed(api, ListParams::default().limit(10)).take(MAX_PER_NAMESPACE);
        let found = secrets.map_ok(|secret| stream::iter(Dependent::of_secret(&secret, our_root)).map(Ok));
        found.try_flatten().take(MAX_PER_NAMESPACE).try_collect().await
    }
}
