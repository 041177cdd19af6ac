//! Keeps the trust bundle in every enabled namespace. A bundle stays when its namespace opts out,
//! since pods may still mount it.
//!
//! A watch keeps a checksum of each bundle, so a change of the roots costs one call for each namespace, and a
//! restart costs none.

use std::{
    collections::{BTreeMap, HashMap},
    convert::Infallible,
    mem,
    sync::Arc,
    time::Instant,
};

use futures::{StreamExt, stream};
use k8s_openapi::api::core::v1::{ConfigMap, Namespace};
use kube::{
    Api, Client, ResourceExt,
    api::{Patch, PatchParams},
};
use kube_runtime::{
    Controller,
    controller::{self, Action},
    reflector::{self, ObjectRef},
    watcher::{self, Event, watcher},
};
use parking_lot::Mutex;
use serde_json::json;
use tokio::sync::watch;
use tokio_stream::wrappers::WatchStream;
use tracing::info;

use super::{backoff::ObjectBackoff, cached, drive, logged};
use crate::{
    cluster::{
        self, Result,
        events::Events,
        namespaces,
        slim::{self, Slim},
    },
    config::BaseUrl,
    inject::AuthorityUrls,
    issuer::LiveIssuer,
    pki::{Cert, sha256_hex},
    wellknown::{
        ADDITIONAL_ROOTS_KEY, AUTHORITY_IP_URL_KEY, AUTHORITY_URL_KEY, BUNDLE_CONFIG_MAP, BUNDLE_KEY,
        ENABLED_SELECTOR, FIELD_MANAGER, STEP_CA_URL_KEY,
    },
};

type Enabled = Slim<Namespace>;

/// The entries that Gatehouse writes. It leaves any others alone.
const KEYS: [&str; 5] =
    [BUNDLE_KEY, ADDITIONAL_ROOTS_KEY, AUTHORITY_URL_KEY, AUTHORITY_IP_URL_KEY, STEP_CA_URL_KEY];

pub struct Publisher {
    pub client: Client,
    pub issuer: LiveIssuer,
    pub authority: watch::Receiver<AuthorityUrls>,
    pub events: Events,
    pub backoff: ObjectBackoff,
    pub published: Mutex<Published>,
}

/// The checksum of each bundle in the cluster, by namespace.
#[derive(Default)]
pub struct Published {
    /// `None` until the first list is complete.
    checksums: Option<HashMap<String, String>>,
    /// The list that is under way.
    listed: HashMap<String, String>,
}

pub async fn run(publisher: Publisher) -> Infallible {
    let publisher = Arc::new(publisher);
    let Publisher { client, issuer, authority, .. } = &*publisher;
    let enabled = watcher::Config::default().page_size(4 * slim::PAGE_SIZE).labels(ENABLED_SELECTOR);
    let enabled = watcher(Api::<Enabled>::all(client.clone()), enabled);
    let (store, writer) = reflector::store::<Enabled>();

    let bundles =
        watcher::Config::default().page_size(slim::PAGE_SIZE).fields(&namespaces::bundle_selector());
    let bundles = logged("trust bundles", watcher(Api::<ConfigMap>::all(client.clone()), bundles));
    let (owner, all) = (publisher.clone(), store.clone());
    let affected = bundles.flat_map(move |event| {
        owner.published.lock().apply(&event);
        stream::iter(match event {
            Event::Apply(bundle) | Event::Delete(bundle) => Vec::from_iter(bundle.namespace()),
            // A list has no event for a bundle that was deleted while the watch was down.
            Event::InitDone => all.state().iter().map(|namespace| namespace.name_any()).collect(),
            Event::Init | Event::InitApply(_) => Vec::new(),
        })
    });

    let results = Controller::for_stream(cached(enabled, writer), store)
        .reconcile_on(affected.map(|name| ObjectRef::new(&name)))
        .reconcile_all_on(WatchStream::from_changes(issuer.clone()).map(drop))
        .reconcile_all_on(WatchStream::from_changes(authority.clone()).map(drop))
        // Twice what the Services' Secrets get, because a rotation waits for the bundles and not for the Secrets.
        .with_config(controller::Config::default().concurrency(16))
        .trigger_backoff(cluster::watch_backoff())
        .run(
            reconcile,
            |namespace, _, publisher: Arc<Publisher>| {
                Action::requeue(publisher.backoff.failed(&namespace.name_any(), Instant::now()))
            },
            publisher.clone(),
        );
    drive("enabled namespaces", results).await
}

async fn reconcile(namespace: Arc<Enabled>, publisher: Arc<Publisher>) -> Result<Action> {
    let name = namespace.name_any();
    if namespace.metadata.deletion_timestamp.is_none()
        && let Err(error) = publish(&name, &publisher).await
    {
        let note = format!(
            "can't publish the trust bundle in namespace `{name}`, which holds up any root rotation: {error}"
        );
        publisher.events.warning("TrustBundleFailed", &note).await;
        return Err(error);
    }
    publisher.backoff.succeeded(&name);
    Ok(Action::await_change())
}

async fn publish(namespace: &str, publisher: &Publisher) -> Result<()> {
    let api = Api::<ConfigMap>::namespaced(publisher.client.clone(), namespace);
    let AuthorityUrls { by_name, by_address } = publisher.authority.borrow().clone();
    let issuer = publisher.issuer.borrow().clone();
    if issuer.roots.own().is_empty() {
        return Ok(());
    }
    let wanted = BTreeMap::from([
        (BUNDLE_KEY.into(), Cert::bundle(issuer.roots.published())),
        (ADDITIONAL_ROOTS_KEY.into(), Cert::bundle(issuer.roots.additional())),
        (AUTHORITY_URL_KEY.into(), by_name.to_string()),
        (AUTHORITY_IP_URL_KEY.into(), by_address.unwrap_or(by_name).to_string()),
        (STEP_CA_URL_KEY.into(), issuer.signer.step_ca_url().map(BaseUrl::to_string).unwrap_or_default()),
    ]);
    if publisher.published.lock().needs_write(namespace, &wanted) {
        let bundle = json!({
            "apiVersion": "v1",
            "kind": "ConfigMap",
            "metadata": {"name": BUNDLE_CONFIG_MAP, "labels": {"app.kubernetes.io/name": "gatehouse"}},
            "data": wanted,
        });
        api.patch(BUNDLE_CONFIG_MAP, &PatchParams::apply(FIELD_MANAGER).force(), &Patch::Apply(bundle))
            .await?;
        info!(namespace, "published the trust bundle");
    }
    Ok(())
}

impl Published {
    fn apply(&mut self, event: &Event<ConfigMap>) {
        let namespace = |bundle: &ConfigMap| bundle.namespace().unwrap_or_default();
        match (event, &mut self.checksums) {
            (Event::Init, _) => self.listed.clear(),
            (Event::InitDone, checksums) => *checksums = Some(mem::take(&mut self.listed)),
            (Event::InitApply(bundle), _) => {
                self.listed.insert(namespace(bundle), checksum(bundle.data.as_ref()));
            }
            (Event::Apply(bundle), Some(checksums)) => {
                checksums.insert(namespace(bundle), checksum(bundle.data.as_ref()));
            }
            (Event::Delete(bundle), Some(checksums)) => drop(checksums.remove(&namespace(bundle))),
            (Event::Apply(_) | Event::Delete(_), None) => {}
        }
    }

    /// False until the first list is complete. Every namespace is reconciled again at that point.
    fn needs_write(&self, namespace: &str, wanted: &BTreeMap<String, String>) -> bool {
        self.checksums.as_ref().is_some_and(|all| all.get(namespace) != Some(&checksum(Some(wanted))))
    }
}

fn checksum(entries: Option<&BTreeMap<String, String>>) -> String {
    sha256_hex(json!(KEYS.map(|key| entries?.get(key))).to_string().as_bytes())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn writes_only_a_bundle_that_is_known_to_be_missing_or_different() {
        let wanted = BTreeMap::from(KEYS.map(|key| (key.to_owned(), String::new())));
        let bundle = |namespace: &str, key: &str, value: &str| {
            let mut bundle = ConfigMap { data: Some(wanted.clone()), ..ConfigMap::default() };
            bundle.data.get_or_insert_default().insert(key.into(), value.into());
            bundle.metadata.namespace = Some(namespace.into());
            bundle
        };
        let right = |namespace| bundle(namespace, "theirs", "kept");
        let mut published = Published::default();
        let mut stale_after = |events: &[Event<ConfigMap>]| {
            for event in events {
                published.apply(event);
            }
            ["a", "b"].map(|namespace| published.needs_write(namespace, &wanted))
        };
        assert_eq!(stale_after(&[Event::Init, Event::InitApply(right("a"))]), [false, false]);
        assert_eq!(stale_after(&[Event::InitDone]), [false, true]);
        for key in KEYS {
            assert_eq!(stale_after(&[Event::Apply(bundle("a", key, "edited"))]), [true, true]);
        }
        assert_eq!(stale_after(&[Event::Apply(right("a")), Event::Apply(right("b"))]), [false, false]);
        assert_eq!(stale_after(&[Event::Delete(right("b"))]), [false, true]);

        // The first of these lists breaks off, and `a` is deleted before the second.
        let lists = [Event::Init, Event::InitApply(right("a")), Event::Init, Event::InitApply(right("b"))];
        assert_eq!(stale_after(&lists), [false, true]);
        assert_eq!(stale_after(&[Event::InitDone]), [true, false]);
    }
}
