//! Where a replica listens, the names that it is reached by, and what answers there.

use std::{
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener},
    sync::Arc,
    time::Duration,
};

use anyhow::{Context as _, Result};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use super::{
    Background, Context, Flags, persist,
    trust::{Serving, Workload},
};
use crate::{
    authority::{self, Authority},
    cluster::services,
    config::{BaseUrl, Config},
    https::server::{Lifecycle, serve},
    inject::{self, AgentImage, Injector},
    pki::{Name, Subject},
    policy::{Rules, names::service_names},
    webhook::{self, Webhooks},
    wellknown::Installation,
};

/// For one call on behalf of a review or an enrolment, each of which has under 10 s in all.
const CALL_DEADLINE: Duration = Duration::from_secs(5);

pub struct Sockets {
    pub webhooks: TcpListener,
    pub authority: TcpListener,
    pub probes: TcpListener,
}

pub struct Addresses {
    /// What the API server calls the webhooks.
    pub webhook_name: Name,
    /// Every name of the operator, for its listeners' certificates.
    pub subject: Subject,
    authority: inject::Authority,
    /// Names of the API server and of step-ca.
    others: Vec<Name>,
}

pub struct Services {
    pub rules: Arc<Rules>,
    injector: Injector,
    authority_url: BaseUrl,
}

impl Sockets {
    pub fn bind(flags: &Flags, config: &Config) -> Result<Self> {
        // Some runtimes start at 1,024 files, which is fewer than our limit on connections.
        let maximum = getrlimit(Resource::Nofile).maximum;
        setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum }).ok();

        let bind = |flag: &str, port: u16| {
            let any = [IpAddr::from(Ipv6Addr::UNSPECIFIED), Ipv4Addr::UNSPECIFIED.into()];
            let hosts = flags.bind_address.as_ref().map_or(&any[..], std::slice::from_ref);
            let addresses: Vec<_> = hosts.iter().map(|host| SocketAddr::new(*host, port)).collect();
            let listener = TcpListener::bind(&*addresses)
                .with_context(|| format!("--{flag}: can't listen on port {port}"))?;
            // The standard library's backlog of 128 is too short for a node that starts all its pods.
            rustix::net::listen(&listener, 2048)?;
            anyhow::Ok(listener)
        };
        Ok(Self {
            webhooks: bind("webhooks-port", flags.webhooks_port.or(config.port()).unwrap_or(10250))?,
            authority: bind("authority-port", flags.authority_port)?,
            probes: bind("metrics-port", flags.metrics_port)?,
        })
    }
}

impl Addresses {
    pub async fn discover(context: &Context) -> Result<Self> {
        let Context { flags, config, client, installation: Installation { namespace, name }, .. } = context;
        let look_up = async || {
            Ok((
                services::cluster_ips(client, namespace, name).await?,
                services::api_server_ips(client).await?,
            ))
        };
        let (own_ips, api_server_ips) = persist(context, look_up).await?;

        let names = service_names(name, namespace, &config.cluster_domain());
        let in_cluster = |host: Name| BaseUrl::new(host, flags.authority_port);
        let authority = match &flags.authority_url {
            Some(url) => inject::Authority { by_name: url.clone(), by_address: None },
            None => inject::Authority {
                by_name: in_cluster(names[0].clone()),
                by_address: own_ips.first().map(|ip| in_cluster(Name::Ip(*ip))),
            },
        };
        let webhook_name = flags.webhook_url.as_ref().map_or(&names[0], |url| &url.host).clone();
        let common_name = names[0].to_string();
        let mut sans = Vec::new();
        for san in names
            .into_iter()
            .chain(own_ips.into_iter().map(Name::Ip))
            .chain([webhook_name.clone(), authority.by_name.host.clone()])
        {
            if !sans.contains(&san) {
                sans.push(san);
            }
        }

        let mut others: Vec<_> = api_server_ips.into_iter().map(Name::Ip).collect();
        others.extend(
            context.cluster.cluster_url.host().and_then(|host| host.trim_matches(['[', ']']).parse().ok()),
        );
        others.extend(config.ca_url.iter().map(|url| url.host.clone()));
        Ok(Self { webhook_name, subject: Subject { common_name, sans }, authority, others })
    }
}

impl Services {
    pub fn new(Context { flags, config, .. }: &Context, addresses: &Addresses) -> Result<Self> {
        let rules = Arc::new(Rules::new(config, [&addresses.subject.sans[..], &addresses.others].concat()));
        let image =
            AgentImage { name: flags.agent_image.clone(), pull_policy: flags.agent_pull_policy.clone() };
        let injector = Injector::new(config, rules.clone(), &image, addresses.authority.clone())?;
        Ok(Self { rules, injector, authority_url: addresses.authority.by_name.clone() })
    }

    pub fn listen(
        self,
        context: &Context,
        workload: &Workload,
        serving: &Serving,
        [webhooks_socket, authority_socket]: [TcpListener; 2],
        lifecycle: &Lifecycle,
        background: &mut Background,
    ) -> Result<()> {
        let config = &context.config;
        let webhooks = Webhooks {
            client: context.connect(CALL_DEADLINE)?,
            injector: self.injector,
            issuer: workload.issuer.clone(),
            authority_url: self.authority_url,
            token_lifetime: config.token_lifetime(),
            own_namespace: context.installation.namespace.clone(),
            internal_domain: config.internal_domain.clone(),
            protected_kinds: config.namespace_protection.kinds.clone(),
            needs_client_certificate: context.flags.client_ca.is_some(),
        };
        background.serve(serve(
            webhooks_socket,
            Some(&serving.tls),
            lifecycle.clone(),
            webhook::routes(webhooks),
        )?);
        let authority = Authority::new(context.connect(CALL_DEADLINE)?, workload.issuer.clone(), self.rules);
        background.serve(serve(
            authority_socket,
            Some(&workload.tls),
            lifecycle.clone(),
            authority::routes(authority),
        )?);
        Ok(())
    }
}
