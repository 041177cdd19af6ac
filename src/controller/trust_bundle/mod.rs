//! Keeps the trust bundle in every enabled namespace. A bundle stays when its namespace opts out,
//! since pods may still mount it.
//!
//! A watch keeps a checksum of each bundle, so a change of the roots costs one call for each namespace, and a
//! restart costs none.

mod published;

use std::{collections::BTreeMap, convert::Infallible, sync::Arc, time::Instant};

use futures::{Stream, StreamExt, stream};
use k8s_openapi::api::core::v1::Namespace;
use kube::{
    Api, Client, ResourceExt,
    api::{Patch, PatchParams},
};
use kube_runtime::{
    Controller, WatchStreamExt,
    controller::{self, Action},
    reflector::{self, ObjectRef, Store},
    watcher::{self, watcher},
};
use parking_lot::Mutex;
use published::Changed;
pub use published::Published;
use serde_json::json;
use tokio::sync::watch;
use tokio_stream::wrappers::WatchStream;
use tracing::info;

use super::{backoff::ObjectBackoff, cached, drive, log_watch_error};
use crate::{
    cluster::{
        self, Result,
        bundle::{self, Bundle},
        events::Events,
        slim::{self, Slim},
    },
    config::BaseUrl,
    inject::AuthorityUrls,
    issuer::LiveIssuer,
    pki::Cert,
    wellknown::{
        ADDITIONAL_ROOTS_KEY, AUTHORITY_IP_URL_KEY, AUTHORITY_URL_KEY, BUNDLE_CONFIG_MAP, BUNDLE_KEY,
        ENABLED_SELECTOR, FIELD_MANAGER, STEP_CA_URL_KEY,
    },
};

type Enabled = Slim<Namespace>;

pub struct Publisher {
    pub client: Client,
    pub issuer: LiveIssuer,
    pub authority: watch::Receiver<AuthorityUrls>,
    pub events: Events,
    pub backoff: ObjectBackoff,
    pub published: Mutex<Published>,
}

pub async fn run(publisher: Publisher) -> Infallible {
    let publisher = Arc::new(publisher);
    let Publisher { client, issuer, authority, .. } = &*publisher;
    let enabled = watcher::Config::default().page_size(slim::LARGE_PAGE_SIZE).labels(ENABLED_SELECTOR);
    let enabled = watcher(Api::<Enabled>::all(client.clone()), enabled);
    let (store, writer) = reflector::store();
    let results = Controller::for_stream(cached(enabled, writer), store.clone())
        .reconcile_on(follow_bundles(publisher.clone(), store))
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

/// Keeps the checksums up to date, and yields the namespaces whose bundles may have changed.
fn follow_bundles(
    publisher: Arc<Publisher>,
    enabled: Store<Enabled>,
) -> impl Stream<Item = ObjectRef<Enabled>> {
    let config = watcher::Config::default().page_size(slim::PAGE_SIZE).fields(&bundle::selector());
    let events =
        watcher(Api::<Bundle>::all(publisher.client.clone()), config).backoff(cluster::watch_backoff());
    events.flat_map(move |event| {
        let changed = match event {
            Ok(event) => publisher.published.lock().apply(event),
            Err(error) => {
                log_watch_error("trust bundles", error);
                publisher.published.lock().stop_waiting()
            }
        };
        stream::iter(match changed {
            Changed::Nothing => Vec::new(),
            Changed::Namespace(name) => vec![ObjectRef::new(&name)],
            Changed::Any => {
                enabled.state().iter().map(|namespace| ObjectRef::from_obj(&**namespace)).collect()
            }
        })
    })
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
    let api = Api::<Bundle>::namespaced(publisher.client.clone(), namespace);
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
