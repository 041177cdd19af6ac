//! Keeps the trust bundle in every enabled namespace and in the operator's own, and announces each root that is new
//! in it. A bundle stays when its namespace opts out, since pods may still mount it.
//!
//! A watch keeps a checksum of each bundle, so a change of the roots costs one call for each namespace, and a
//! restart costs none.

use std::{
    cell::RefCell,
    collections::HashMap,
    convert::Infallible,
    pin::pin,
    rc::Rc,
    time::{Duration, Instant},
};

use futures::{StreamExt, stream};
use k8s_openapi::api::core::v1::ConfigMap;
use kube::{
    Client,
    api::{Patch, PatchParams},
};
use serde_json::json;
use tokio::sync::watch::Receiver;
use tokio_stream::wrappers::WatchStream;
use tracing::info;

use super::{
    queue::{self, Requeue},
    write_limit::{TooManyWrites, WriteLimit},
};
use crate::{
    ca::holdup::Holdup,
    cluster::{
        ClusterError,
        api::{
            fields,
            index::{Index, Key},
            watch,
        },
        bundle::{self, Bundle},
        events::Events,
        namespaces,
    },
    config::BaseUrl,
    inject::AuthorityUrls,
    issuer::LiveIssuer,
    pki::Cert,
    telemetry::metrics::Counts,
    wellknown::{
        ADDITIONAL_ROOTS_KEY, AUTHORITY_IP_URL_KEY, AUTHORITY_URL_KEY, BUNDLE_CONFIG_MAP, BUNDLE_KEY,
        CONFIRM_KEY, FIELD_MANAGER, STEP_CA_URL_KEY,
    },
};

/// This is twice what the Services' Secrets get, because a rotation waits for the bundles and not for the Secrets.
const CONCURRENCY: usize = 16;
const COUNT_INTERVAL: Duration = Duration::from_secs(2);

pub struct Publisher {
    client: Client,
    own_namespace: String,
    issuer: LiveIssuer,
    authority: Receiver<AuthorityUrls>,
    events: Events,
    writes: WriteLimit,
    enabled: Index<()>,
    checksums: Index<Rc<str>>,
    /// The checksum of the last bundle that each namespace has had its chance to take.
    offered: RefCell<HashMap<Key, Rc<str>>>,
    /// `None` until the operator's own bundle has been read.
    announced: RefCell<Option<Vec<Cert>>>,
}

#[derive(Debug, thiserror::Error)]
enum TrustBundleError {
    #[error(transparent)]
    Api(#[from] ClusterError),
    #[error(transparent)]
    TooManyWrites(#[from] TooManyWrites),
}

impl Publisher {
    pub fn new(
        client: Client,
        own_namespace: String,
        issuer: LiveIssuer,
        authority: Receiver<AuthorityUrls>,
        events: Events,
    ) -> Self {
        let (writes, enabled, checksums, offered, announced) = Default::default();
        Self {
            client,
            own_namespace,
            issuer,
            authority,
            events,
            writes,
            enabled,
            checksums,
            offered,
            announced,
        }
    }

    pub async fn run(&self) -> Infallible {
        let summarize = |bundle: ConfigMap| Some(bundle::checksum(&bundle).into());
        let bundles = fields::BUNDLE_DIGESTS.all(&self.client);
        let mut bundles = pin!(watch::with_failures(bundles, watch::all().fields(&bundle::selector())));
        // Pods can't start without their bundle, so if this list fails, those that it has not reached are written unseen.
        while !self.checksums.is_complete()
            && let Some(Some(event)) = bundles.next().await
        {
            self.checksums.apply(event, summarize);
        }
        let edits =
            self.checksums.follow(bundles.filter_map(std::future::ready), summarize).map(|change| change.key);

        let enabled = namespaces::watch_enabled(&self.client);
        let enabled =
            self.enabled.follow(enabled, |it| it.metadata.deletion_timestamp.is_none().then_some(()));
        let settings = stream::select(
            WatchStream::new(self.issuer.clone()).map(drop),
            WatchStream::from_changes(self.authority.clone()).map(drop),
        );
        let changes = stream::select(
            stream::select(edits, enabled.map(|change| key(&change.key.name))),
            settings.flat_map(|()| stream::iter(self.bundles())),
        );
        tokio::select! {
            never = queue::run(changes, CONCURRENCY, async |key| self.reconcile(key).await) => never,
            never = self.count() => never,
        }
    }

    /// The bundles that a rotation to these roots still waits for.
    pub fn awaited(&self, roots: &[Cert]) -> Vec<Holdup> {
        if !self.enabled.is_complete() || self.issuer.borrow().roots.own() != roots {
            return vec![Holdup::TrustBundle(self.own_namespace.clone())];
        }
        let (wanted, offered) = (self.wanted().checksum(), self.offered.borrow());
        let awaited =
            self.bundles().into_iter().filter(|key| offered.get(key).is_none_or(|it| **it != wanted));
        awaited.map(|key| Holdup::TrustBundle(key.namespace.to_string())).collect()
    }

    async fn count(&self) -> Infallible {
        let mut counts = Counts::trust_bundles();
        loop {
            tokio::time::sleep(COUNT_INTERVAL).await;
            let (wanted, all) = (self.wanted().checksum(), self.bundles());
            let current =
                all.iter().filter(|key| self.checksums.get(key).as_deref() == Some(&wanted)).count();
            counts.set([("current", current), ("stale", all.len() - current)]);
        }
    }

    async fn reconcile(&self, key: &Key) -> Requeue {
        let (namespace, is_own) = (&*key.namespace, *key.namespace == self.own_namespace);
        if !is_own && self.enabled.get(&Key::new("", namespace)).is_none() {
            self.offered.borrow_mut().remove(key);
            return Requeue::OnChange;
        }
        if self.issuer.borrow().roots.own().is_empty() {
            return Requeue::OnChange;
        }
        let wanted = self.wanted();
        let checksum = wanted.checksum();
        let work = async {
            let is_announced = !is_own || self.announce(&wanted).await?;
            self.write(key, &wanted, &checksum).await?;
            Ok(if is_announced { Requeue::OnChange } else { Requeue::Retry })
        };
        let outcome: Result<_, TrustBundleError> = work.await;
        // A team can make its bundle refuse every write, or hang on one, so a rotation waits only if the fault is not the
        // team's. With a missing right or an API server in trouble, the operator's own bundle can't be written either.
        let holds_up = match &outcome {
            Err(TrustBundleError::Api(_)) if is_own => true,
            Err(TrustBundleError::Api(error)) if !error.is_rejection() => self
                .apply(&self.own_namespace, &wanted, PatchParams::apply(FIELD_MANAGER).dry_run())
                .await
                .is_err(),
            _ => false,
        };
        if !holds_up {
            self.offered.borrow_mut().insert(key.clone(), checksum.into());
        }
        match outcome {
            Ok(next) => next,
            Err(error) => {
                let effect = if holds_up {
                    "which holds up any root rotation"
                } else {
                    "so its pods may miss a new root"
                };
                let note =
                    format!("can't publish the trust bundle in namespace `{namespace}`, {effect}: {error}");
                self.events.warning("TrustBundleFailed", &note).await;
                Requeue::Retry
            }
        }
    }

    async fn write(&self, key: &Key, wanted: &Bundle, checksum: &str) -> Result<(), TrustBundleError> {
        if self.checksums.get(key).as_deref() == Some(checksum) {
            return Ok(());
        }
        // New contents get an allowance of their own, so that a fight does not keep them out.
        self.writes.take(&format!("{} {checksum}", key.namespace), Instant::now())?;
        self.apply(&key.namespace, wanted, PatchParams::apply(FIELD_MANAGER)).await?;
        info!(namespace = &*key.namespace, "published the trust bundle");
        Ok(())
    }

    async fn apply(&self, namespace: &str, wanted: &Bundle, params: PatchParams) -> Result<(), ClusterError> {
        let bundle = json!({
            "apiVersion": "v1",
            "kind": "ConfigMap",
            "metadata": {"name": BUNDLE_CONFIG_MAP, "labels": {"app.kubernetes.io/name": "gatehouse"}},
            "data": wanted.0,
        });
        let api = fields::IDENTITY.within::<ConfigMap>(&self.client, namespace);
        api.patch_metadata(BUNDLE_CONFIG_MAP, &params.force(), &Patch::Apply(bundle)).await?;
        Ok(())
    }

    /// Reports the roots that were not published before, however they came. Returns whether each has its Event.
    async fn announce(&self, wanted: &Bundle) -> Result<bool, ClusterError> {
        let mut announced = match self.announced.take() {
            Some(roots) => roots,
            None => Bundle::read(&self.client, &self.own_namespace).await?.unwrap_or_default().roots(),
        };
        let (roots, additional) = (wanted.roots(), wanted.additional_roots());
        announced.retain(|root| roots.contains(root));
        for root in &roots {
            let role = if additional.contains(root) { "an additional root" } else { "a root of the issuer" };
            if !announced.contains(root)
                && self.events.audit("RootTrusted", root, &format!("is now trusted as {role}")).await
            {
                announced.push(root.clone());
            }
        }
        let is_done = roots.iter().all(|root| announced.contains(root));
        self.announced.replace(Some(announced));
        Ok(is_done)
    }

    fn wanted(&self) -> Bundle {
        let AuthorityUrls { by_name, by_address } = self.authority.borrow().clone();
        let issuer = self.issuer.borrow().clone();
        let entries = [
            (BUNDLE_KEY, Cert::bundle(issuer.roots.published())),
            (ADDITIONAL_ROOTS_KEY, Cert::bundle(issuer.roots.additional())),
            (AUTHORITY_URL_KEY, by_name.to_string()),
            (AUTHORITY_IP_URL_KEY, by_address.unwrap_or(by_name).to_string()),
            (STEP_CA_URL_KEY, issuer.step_ca_url().map(BaseUrl::to_string).unwrap_or_default()),
        ];
        let confirm = issuer.stored.ca.next.as_ref().map(|_| (CONFIRM_KEY, "true".into()));
        Bundle(entries.into_iter().chain(confirm).map(|(key, text)| (key.into(), text)).collect())
    }

    /// Returns every bundle that should exist, the operator's own first.
    fn bundles(&self) -> Vec<Key> {
        let enabled = self.enabled.keys().into_iter().filter(|it| *it.name != self.own_namespace);
        [key(&self.own_namespace)].into_iter().chain(enabled.map(|it| key(&it.name))).collect()
    }
}

fn key(namespace: &str) -> Key {
    Key::new(namespace, BUNDLE_CONFIG_MAP)
}
