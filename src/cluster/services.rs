//! The addresses that no workload may have in a certificate.

use std::net::IpAddr;

use k8s_openapi::api::{core::v1::Service, discovery::v1::EndpointSlice};
use kube::{Api, Client};

use super::Result;

/// Empty for a Service that does not exist.
pub async fn cluster_ips(client: &Client, namespace: &str, name: &str) -> Result<Vec<IpAddr>> {
    let service = Api::<Service>::namespaced(client.clone(), namespace).get_opt(name).await?;
    let addresses = service.and_then(|service| service.spec?.cluster_ips).unwrap_or_default();
    Ok(addresses.iter().filter_map(|address| address.parse().ok()).collect())
}

/// The API server's Service address, and the addresses behind it.
pub async fn api_server_ips(client: &Client) -> Result<Vec<IpAddr>> {
    let slice = Api::<EndpointSlice>::namespaced(client.clone(), "default").get_opt("kubernetes").await?;
    let endpoints =
        slice.into_iter().flat_map(|slice| slice.endpoints).flat_map(|endpoint| endpoint.addresses);
    let mut addresses = cluster_ips(client, "default", "kubernetes").await?;
    addresses.extend(endpoints.filter_map(|address| address.parse::<IpAddr>().ok()));
    Ok(addresses)
}
