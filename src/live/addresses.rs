//! The names by which the operator is reached, and those that no pod may have. They follow the
//! cluster, where API servers come and go and a Service can be created again.

use std::{convert::Infallible, pin::pin, sync::Arc};

use futures::StreamExt;
use kube::Client;
use tokio::sync::watch::Sender;
use tracing::{info, warn};

use crate::{
    cluster::{
        api::backoff::Backoff,
        services::{self, ClusterAddresses},
    },
    config::{BaseUrl, Config},
    inject::AuthorityUrls,
    issuer::{Issuer, LiveIssuer},
    pki::{Name, Subject},
    policy::{Rules, names::service_names},
    wellknown::Installation,
};

/// The names that don't depend on the cluster.
pub struct FixedNames {
    pub installation: Installation,
    pub config: Config,
    /// What the API server calls the webhooks.
    pub webhook: Name,
    pub authority: BaseUrl,
    /// The authority's port on the Service, unless pods reach it some other way.
    pub service_port: Option<u16>,
    pub api_server: Option<Name>,
}

#[derive(Clone)]
pub struct Addresses {
    /// Every name of the operator, for its listeners' certificates.
    pub subject: Sender<Subject>,
    pub authority: Sender<AuthorityUrls>,
    pub rules: Sender<Arc<Rules>>,
}

impl FixedNames {
    pub fn with(&self, found: &ClusterAddresses, issuer: &Issuer) -> Addresses {
        let (subject, authority, rules) = self.derive(found, issuer);
        Addresses {
            subject: Sender::new(subject),
            authority: Sender::new(authority),
            rules: Sender::new(rules.into()),
        }
    }

    pub async fn follow(
        self,
        client: Client,
        mut issuer: LiveIssuer,
        live: Addresses,
        mut found: ClusterAddresses,
    ) -> Infallible {
        let mut changes = pin!(services::changes(&client, &self.installation).ready_chunks(16));
        loop {
            let before = found.clone();
            tokio::select! {
                Ok(()) = issuer.changed() => {}
                Some(_) = changes.next() => {
                    found = self.read(&client).await;
                    if found == before {
                        continue;
                    }
                    info!(own = ?found.own, api_server = ?found.api_server, "the reserved addresses have changed");
                }
                else => return std::future::pending().await,
            }
            let (subject, authority, rules) = self.derive(&found, &issuer.borrow());
            live.rules.send_replace(rules.into());
            if found.own != before.own {
                live.subject.send_replace(subject);
                live.authority.send_replace(authority);
            }
        }
    }

    async fn read(&self, client: &Client) -> ClusterAddresses {
        let mut backoff = Backoff::default();
        loop {
            match services::addresses(client, &self.installation).await {
                Ok(found) => return found,
                Err(error) => warn!("can't read the reserved addresses: {error}"),
            }
            backoff.wait().await;
        }
    }

    /// The rules also depend on who signs: on its name constraints, and on the lifetimes that it allows Secrets.
    fn derive(&self, found: &ClusterAddresses, issuer: &Issuer) -> (Subject, AuthorityUrls, Rules) {
        let Self { installation, config, .. } = self;
        let by_address =
            found.own.first().zip(self.service_port).map(|(ip, port)| BaseUrl::new(Name::Ip(*ip), port));
        let names = service_names(&installation.name, &installation.namespace, &config.cluster_domain());
        let given = [self.webhook.clone(), self.authority.host.clone()];
        let mut sans = Vec::new();
        for san in names.into_iter().chain(found.own.iter().copied().map(Name::Ip)).chain(given) {
            if !sans.contains(&san) {
                sans.push(san);
            }
        }

        let mut reserved = sans.clone();
        reserved.extend(found.api_server.iter().copied().map(Name::Ip).chain(self.api_server.clone()));
        reserved.extend(config.issuer().remote_url().map(|url| url.host.clone()));
        let mut rules = Rules::new(config, reserved);
        rules.names.constraints = issuer.constraints();
        rules.secret_lifetimes = config.secret_lifetimes(issuer.needs_csr());
        let subject = Subject { common_name: installation.host(), sans };
        (subject, AuthorityUrls { by_name: self.authority.clone(), by_address }, rules)
    }
}
