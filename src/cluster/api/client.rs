//! Clients of the API server that keep to a deadline, and slow down when it asks them to.

use std::{sync::Arc, time::Duration};

use http::{Request, Response, StatusCode};
use hyper_timeout::TimeoutConnector;
use hyper_util::{
    client::legacy::{self, connect::HttpConnector},
    rt::{TokioExecutor, TokioTimer},
};
use kube::{
    Client,
    client::{Body, ConfigExt},
};
use tokio::time::{Instant, sleep_until, timeout_at};
use tower::{BoxError, ServiceBuilder};

use super::error::ClusterError;
use crate::https::retry_after;

/// The API server's own limit. It reads a page whole before it answers, and a team can make that take long. A list
/// that gave up sooner would start over, and never reach the namespaces after that team's.
const PAGE_DEADLINE: Duration = Duration::from_mins(1);
/// When the kernel gives up on a request that has not arrived. A leader that is cut off stops five seconds before another
/// takes over, and its last writes must not arrive once the network is back.
#[cfg(target_os = "linux")]
const UNDELIVERED: Duration = Duration::from_secs(4);

#[derive(Debug, thiserror::Error)]
enum DeadlineError {
    #[error("request timed out")]
    Timeout,
    #[error("it is overloaded, and has asked for a pause (HTTP 429)")]
    Throttled,
}

struct Paced {
    inner: Client,
    deadline: Duration,
    page_deadline: Duration,
}

pub async fn infer_config() -> Result<kube::Config, ClusterError> {
    kube::Config::infer().await.map_err(|error| ClusterError::NoCluster(Box::new(error)))
}

/// A client with its own connections, on which no call waits longer than `deadline` for an answer.
pub fn connect(config: &kube::Config, deadline: Duration) -> Result<Client, ClusterError> {
    paced(config, deadline, deadline)
}

/// The same for work that lists the whole cluster, except that a page of a list may take longer.
pub fn connect_for_lists(config: &kube::Config, deadline: Duration) -> Result<Client, ClusterError> {
    paced(config, deadline, PAGE_DEADLINE)
}

fn paced(config: &kube::Config, deadline: Duration, page_deadline: Duration) -> Result<Client, ClusterError> {
    let paced = Arc::new(Paced { inner: transport(config, deadline)?, deadline, page_deadline });
    Ok(Client::new(tower::service_fn(move |request| paced.clone().send(request)), &config.default_namespace))
}

/// kube's own client can't set socket options. It also repeats a POST after a 503, when that may have been carried out.
fn transport(config: &kube::Config, deadline: Duration) -> kube::Result<Client> {
    if let Some(url) = &config.proxy_url {
        return Err(kube::Error::ProxyProtocolUnsupported { proxy_url: Box::new(url.clone()) });
    }
    let mut tcp = HttpConnector::new();
    tcp.enforce_http(false);
    tcp.set_nodelay(true);
    #[cfg(target_os = "linux")]
    tcp.set_tcp_user_timeout(Some(UNDELIVERED));
    let mut connector = TimeoutConnector::new(config.rustls_https_connector_with_connector(tcp)?);
    connector.set_connect_timeout(Some(deadline));
    // This catches a body that stalls. A quiet watch lasts up to 290 s, so this can't be less.
    connector.set_read_timeout(Some(Duration::from_secs(310)));
    connector.set_reset_reader_on_write(true);
    let service = ServiceBuilder::new()
        .layer(config.base_uri_layer())
        .option_layer(config.auth_layer()?)
        .layer(config.extra_headers_layer()?)
        .map_err(BoxError::from)
        .service(
            legacy::Client::builder(TokioExecutor::new()).pool_timer(TokioTimer::new()).build(connector),
        );
    Ok(Client::new(service, &config.default_namespace))
}

impl Paced {
    async fn send(self: Arc<Self>, request: Request<Body>) -> Result<Response<Body>, BoxError> {
        let is_page =
            request.uri().query().unwrap_or_default().split('&').any(|pair| pair.starts_with("limit="));
        let deadline = Instant::now() + if is_page { self.page_deadline } else { self.deadline };

        let (head, body) = request.into_parts();
        let body = body.collect_bytes().await?;
        loop {
            let answer = self.inner.send(Request::from_parts(head.clone(), body.clone().into()));
            let response = timeout_at(deadline, answer).await.map_err(|_| DeadlineError::Timeout)??;
            // A request that got a 429 was not carried out, so any kind can be sent again.
            // For an eviction, it means that a disruption budget forbids it, which the caller has to hear.
            if response.status() != StatusCode::TOO_MANY_REQUESTS || head.uri.path().ends_with("/eviction") {
                return Ok(response);
            }
            // Only this call waits. The API server may have room for others, which are in another flow or of another verb.
            let again = Instant::now() + retry_after(response.headers()).unwrap_or(Duration::from_secs(1));
            if again >= deadline {
                return Err(DeadlineError::Throttled.into());
            }
            sleep_until(again).await;
        }
    }
}

#[cfg(test)]
mod tests {
    use kube::{api::ListParams, core};

    use super::*;

    #[tokio::test]
    async fn only_a_page_of_a_list_gets_the_longer_deadline() {
        let silent = tower::service_fn(|_| std::future::pending::<Result<Response<Body>, BoxError>>());
        let paced = Arc::new(Paced {
            inner: Client::new(silent, "shop"),
            deadline: Duration::from_millis(1),
            page_deadline: PAGE_DEADLINE,
        });
        let list = |params| {
            paced.clone().send(core::Request::new("/api/v1/services").list(&params).unwrap().map(Body::from))
        };
        tokio::select! {
            biased;
            _ = list(ListParams::default().limit(100)) => panic!("the page was given up first"),
            other = list(ListParams::default().labels("limit=1")) => {
                assert_eq!(other.unwrap_err().to_string(), "request timed out");
            }
        }
    }

    #[tokio::test]
    async fn a_429_pauses_only_the_call_that_got_it() {
        let server = tower::service_fn(async |request: Request<Body>| {
            let status = if request.uri() == "/busy" { 429 } else { 200 };
            Response::builder().status(status).header("retry-after", 60).body(Body::empty())
        });
        let deadline = Duration::from_secs(30);
        let paced = Arc::new(Paced { inner: Client::new(server, "shop"), deadline, page_deadline: deadline });
        let get = |path| paced.clone().send(Request::get(path).body(Body::empty()).unwrap());
        assert!(get("/busy").await.unwrap_err().to_string().contains("HTTP 429"));
        assert_eq!(get("/other").await.unwrap().status(), 200);
    }
}
