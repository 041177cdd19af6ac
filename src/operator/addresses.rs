//! The names by which the operator is reached, and those that no pod may have. They follow the
//! cluster, where API servers come and go and a Service can be created again.

use std::{convert::Infallible, pin::pin, rc::Rc, sync::Arc};

use anyhow::Result;
use futures::StreamExt;
use tokio::sync::watch;
use tracing::{info, warn};

use super::{Context, Tasks, retry_until_ok};
use crate::{
    cluster::{
        api::{backoff::Backoff, watch::logged},
        services::{self, ClusterAddresses},
    },
    config::{BaseUrl, Config},
    inject::AuthorityUrls,
    issuer::{Issuer, LiveIssuer},
    pki::{Name, Subject},
    policy::{Rules, names::service_names},
};

#[derive(Clone)]
pub struct Addresses {
    /// What the API server calls the webhooks.
    pub webhook_name: Name,
    /// Every name of the operator, for its listeners' certificates.
    pub subject: watch::Sender<Subject>,
    pub authority: watch::Sender<AuthorityUrls>,
    pub rules: watch::Sender<Arc<Rules>>,
}

impl Addresses {
    pub async fn follow(context: &Rc<Context>, tasks: &mut Tasks) -> Result<Self> {
        let current = retry_until_ok(context, async || {
            services::addresses(&context.client, &context.installation).await
        })
        .await?;
        let (subject, authority, rules) = derive(context, &current);
        let addresses = Self {
            webhook_name: webhook_name(context),
            subject: watch::Sender::new(subject),
            authority: watch::Sender::new(authority),
            rules: watch::Sender::new(Arc::new(rules)),
        };
        tasks.spawn("addresses", addresses.clone().keep_current(context.clone(), current));
        Ok(addresses)
    }

    /// Keeps the rules in step with whoever signs: its name constraints, and the lifetimes that it allows Secrets.
    pub fn follow_signer(&self, config: &Config, mut issuer: LiveIssuer, tasks: &mut Tasks) {
        let (rules, config) = (self.rules.clone(), config.clone());
        let adopt = move |issuer: &Issuer| {
            rules.send_modify(|rules| {
                let rules = Arc::make_mut(rules);
                rules.names.constraints = issuer.signer.constraints();
                rules.secret_lifetimes = config.secret_lifetimes(issuer.signer.needs_csr());
            });
        };
        adopt(&issuer.borrow_and_update());
        tasks.spawn("signer-rules", async move {
            while issuer.changed().await.is_ok() {
                adopt(&issuer.borrow_and_update());
            }
            std::future::pending().await
        });
    }

    async fn keep_current(self, context: Rc<Context>, mut current: ClusterAddresses) -> Infallible {
        let Context { client, installation, .. } = &*context;
        let mut changes =
            pin!(logged("the reserved addresses", services::changes(client, installation)).ready_chunks(16));
        while changes.next().await.is_some() {
            let mut backoff = Backoff::default();
            let found = loop {
                match services::addresses(client, installation).await {
                    Ok(found) => break found,
                    Err(error) => warn!("can't read the reserved addresses: {error}"),
                }
                backoff.wait().await;
            };
            if found != current {
                info!(own = ?found.own, api_server = ?found.api_server, "the reserved addresses have changed");
                let (subject, authority, mut rules) = derive(&context, &found);
                rules.names.constraints = self.rules.borrow().names.constraints.clone();
                rules.secret_lifetimes = self.rules.borrow().secret_lifetimes;
                self.rules.send_replace(Arc::new(rules));
                if found.own != current.own {
                    self.subject.send_replace(subject);
                    self.authority.send_replace(authority);
                }
                current = found;
            }
        }
        std::future::pending().await
    }
}

fn webhook_name(context: &Context) -> Name {
    context
        .flags
        .webhook_url
        .as_ref()
        .map_or_else(|| Name::Dns(context.installation.host()), |url| url.host.clone())
}

fn derive(context: &Context, found: &ClusterAddresses) -> (Subject, AuthorityUrls, Rules) {
    let Context { flags, config, installation, cluster, .. } = context;
    let in_cluster = |host: Name| BaseUrl::new(host, flags.authority_port);
    let authority = match &flags.authority_url {
        Some(url) => AuthorityUrls { by_name: url.clone(), by_address: None },
        None => AuthorityUrls {
            by_name: in_cluster(Name::Dns(installation.host())),
            by_address: found.own.first().map(|ip| in_cluster(Name::Ip(*ip))),
        },
    };
    let names = service_names(&installation.name, &installation.namespace, &config.cluster_domain());
    let given = [webhook_name(context), authority.by_name.host.clone()];
    let mut sans = Vec::new();
    for san in names.into_iter().chain(found.own.iter().copied().map(Name::Ip)).chain(given) {
        if !sans.contains(&san) {
            sans.push(san);
        }
    }

    let mut reserved = sans.clone();
    reserved.extend(found.api_server.iter().copied().map(Name::Ip));
    reserved.extend(cluster.cluster_url.host().and_then(|host| host.trim_matches(['[', ']']).parse().ok()));
    reserved.extend(config.issuer().remote_url().map(|url| url.host.clone()));
    let subject = Subject { common_name: installation.host(), sans };
    (subject, authority, Rules::new(config, reserved))
}
