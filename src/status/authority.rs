//! Proves that the authority answers with a certificate that pods trust, by a real TLS handshake.

use k8s_openapi::api::core::v1::Pod;
use kube::{Api, client::UpgradeConnectionError};

use super::{Finding, Outcome, replicas::Replicas};
use crate::{
    cluster::{bundle::Bundle, installed::Installed},
    config::BaseUrl,
    https::{
        client::{self, Client},
        step::StepClient,
    },
    pki::{Cert, Name},
    wellknown::AUTHORITY_URL_KEY,
};

/// Uses the URL and the roots in the operator's own trust bundle, or else the CA's `roots`. A team's bundle could send
/// this check anywhere.
pub async fn check(installed: &Installed, replicas: &Replicas, roots: Option<&[Cert]>) -> Finding {
    let bundle =
        Bundle::read(&installed.client, &installed.installation.namespace).await?.unwrap_or_default();
    let published = Some(bundle.own_roots()).filter(|roots| !roots.is_empty());
    let Some(roots) = published.as_deref().or(roots) else {
        return Outcome::Warning.with("not tried: there is no trust bundle to check it against");
    };
    let own = &installed.installation;
    let service = Name::Dns(own.host());
    let url = bundle.0.get(AUTHORITY_URL_KEY).map(String::as_str).or(replicas.setting("authority-url"));
    if let Some(url) = url.and_then(|url| url.parse::<BaseUrl>().ok()).filter(|url| url.host != service) {
        return at_url(url, roots).await;
    }

    // A tunnel works from anywhere, also where the API server itself may not reach this port.
    let port = replicas.setting("authority-port").and_then(|port| port.parse().ok()).unwrap_or(9000);
    let (pods, mut count) = (Api::<Pod>::namespaced(installed.client.clone(), &own.namespace), 0);
    for (pod, _) in replicas.ready() {
        let stream = match pods.portforward(&pod, &[port]).await {
            Err(kube::Error::UpgradeConnection(UpgradeConnectionError::ProtocolSwitch(status)))
                if status == 403 =>
            {
                return Outcome::Skipped
                    .with("this check needs permission to port-forward to the operator's pods");
            }
            tunnel => tunnel?.take_stream(port),
        };
        let Some(stream) = stream else { continue };
        if let Err(error) = client::handshake(stream, roots, &service).await {
            return Outcome::Failed.with(format!("pods can't get certificates from {pod}: {error}"));
        }
        count += 1;
    }
    match count {
        0 => Outcome::Warning.with("not tried: no replica is ready"),
        _ => Outcome::Ok.with(format!("reached and trusted on each ready replica ({count})")),
    }
}

async fn at_url(url: BaseUrl, roots: &[Cert]) -> Finding {
    let call = async { StepClient { url: url.clone(), client: Client::new(roots, None)? }.roots().await };
    match call.await {
        Ok(_) => Outcome::Ok.with(format!("reached and trusted at {url}")),
        Err(error) => {
            Outcome::Failed.with(format!("{url} can't be reached from here, or is not trusted: {error}"))
        }
    }
}
