//! The addresses that no workload may have in a certificate.

use std::net::IpAddr;

use futures::{Stream, stream};
use k8s_openapi::api::{core::v1::Service, discovery::v1::EndpointSlice};
use kube::{Api, Client};

use super::{
    ClusterError,
    api::{fields, watch},
};
use crate::wellknown::Installation;

const API_SERVER: &str = "kubernetes";

#[derive(Clone, PartialEq, Eq)]
pub struct ClusterAddresses {
    /// This is empty if the operator has no Service.
    pub own: Vec<IpAddr>,
    /// Its Service address, and the addresses behind it.
    pub api_server: Vec<IpAddr>,
}

pub async fn addresses(client: &Client, own: &Installation) -> Result<ClusterAddresses, ClusterError> {
    let slice = Api::<EndpointSlice>::namespaced(client.clone(), "default").get_opt(API_SERVER).await?;
    let endpoints =
        slice.into_iter().flat_map(|slice| slice.endpoints).flat_map(|endpoint| endpoint.addresses);
    let mut api_server = cluster_ips(client, "default", API_SERVER).await?;
    api_server.extend(endpoints.filter_map(|address| address.parse::<IpAddr>().ok()));
    Ok(ClusterAddresses { own: cluster_ips(client, &own.namespace, &own.name).await?, api_server })
}

/// Yields whenever the addresses may have changed.
pub fn changes(client: &Client, own: &Installation) -> impl Stream<Item = ()> {
    let service = |namespace, name| {
        watch::changes(fields::SERVICE_ADDRESSES.within::<Service>(client, namespace), name)
    };
    let slice = watch::changes(Api::<EndpointSlice>::namespaced(client.clone(), "default"), API_SERVER);
    stream::select(stream::select(service(&own.namespace, &own.name), service("default", API_SERVER)), slice)
}

async fn cluster_ips(client: &Client, namespace: &str, name: &str) -> Result<Vec<IpAddr>, ClusterError> {
    let service = fields::SERVICE_ADDRESSES.within::<Service>(client, namespace).get_opt(name).await?;
    let addresses = service.and_then(|service| service.spec?.cluster_ips).unwrap_or_default();
    Ok(addresses.iter().filter_map(|address| address.parse().ok()).collect())
}
