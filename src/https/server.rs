//! Runs a listener, with the limits that all of them share.
//!
//! ```text
//! accept ─ first byte ─ take a slot ─ TLS ─ requests
//! ```
//!
//! A socket costs next to nothing until it has a slot. While sockets wait for one, connections whose
//! client is idle or stalled are closed, and busy ones are closed after their next answer.

use std::{
    io,
    net::{SocketAddr, TcpListener},
    rc::Rc,
    sync::{
        Arc,
        atomic::{AtomicU8, Ordering},
    },
    time::Duration,
};

use actix_http::{ConnectionType, HttpService, RequestHead};
use actix_server::Server;
use actix_service::{
    IntoServiceFactory, Service, ServiceFactory, ServiceFactoryExt, fn_factory, fn_service, map_config,
};
use actix_web::{App, HttpRequest, dev::AppConfig, web::ServiceConfig};
use futures::TryFutureExt;
use tokio::{
    net::TcpStream,
    time::{sleep, timeout},
};
use tokio_rustls::{TlsAcceptor, server::TlsStream};
use tokio_util::either::Either;

use super::{
    body,
    budget::Budget,
    connection::{ALLOWANCE, Connection, GRACE, Metered},
    tls::ServerTls,
};
use crate::{memory, pki::Cert};

/// Sockets beyond this number wait in the kernel's backlog.
const MAX_SOCKETS: usize = 16384;
const HANDSHAKE_DEADLINE: Duration = Duration::from_secs(5);
/// This is longer than Go's 90 s, so that the API server is the one to close an idle connection. A review that it
/// sends just as we close one fails, and is not retried.
const IDLE_DEADLINE: Duration = Duration::from_mins(2);

type Stream = Metered<Either<Box<TlsStream<TcpStream>>, TcpStream>>;

/// The lifecycle phase of the process, which probes and listeners read.
#[derive(Clone, Debug, Default)]
pub struct Lifecycle(Arc<AtomicU8>);

#[derive(Clone, Copy, Debug)]
pub enum Phase {
    Ready = 1,
    Draining = 2,
}

impl Lifecycle {
    pub fn enter(&self, phase: Phase) {
        self.0.store(phase as u8, Ordering::Relaxed);
    }

    pub fn is(&self, phase: Phase) -> bool {
        self.0.load(Ordering::Relaxed) == phase as u8
    }
}

pub struct Listener {
    pub socket: TcpListener,
    pub tls: Option<Arc<ServerTls>>,
    /// How many connections are served at once. Each can take about 80 KiB.
    pub slots: usize,
    pub lifecycle: Lifecycle,
}

impl Listener {
    /// Serves `routes` on a thread of their own, so that one busy listener can't starve another.
    pub fn serve(self, routes: impl Fn(&mut ServiceConfig) + Clone + Send + 'static) -> io::Result<Server> {
        let Self { socket, tls, slots, lifecycle } = self;
        let acceptor = tls.map(|tls| tls.config()).transpose().map_err(io::Error::other)?;
        let acceptor = acceptor.map(|config| TlsAcceptor::from(Arc::new(config)));
        let (slots, server) = (Arc::new(Budget::new(slots)), Server::build());
        let shutdown = server.graceful_shutdown_signal();

        let connections = move || {
            let (shutdown, acceptor, slots) = (shutdown.clone(), acceptor.clone(), slots.clone());
            let (lifecycle, waited_for) = (lifecycle.clone(), slots.clone());
            let app = App::new().configure(routes.clone()).wrap_fn(move |request, service| {
                let (connection, size) =
                    (Connection::of(request.request()).cloned(), wire_size(request.head()));
                if let Some(connection) = &connection {
                    connection.set_evictable_from(None);
                }
                let (lifecycle, slots) = (lifecycle.clone(), waited_for.clone());
                service.call(request).map_ok(move |mut response| {
                    let is_reusable = connection.is_some_and(|connection| connection.finish_request(size));
                    // Draining moves busy connections to another replica before this one closes them mid-request.
                    if !is_reusable || slots.is_contended() || lifecycle.is(Phase::Draining) {
                        response.response_mut().head_mut().set_connection_type(ConnectionType::Close);
                    }
                    response
                })
            });
            let http = HttpService::build()
                .keep_alive(IDLE_DEADLINE)
                // This covers the wait for the first request, and in a burst the API server opens spare connections.
                .client_request_timeout(IDLE_DEADLINE)
                .client_disconnect_timeout(Duration::from_secs(1))
                .h1_write_buffer_size(ALLOWANCE / 2)
                .graceful_shutdown_signal(move || {
                    let shutdown = shutdown.clone();
                    async move { shutdown.notified().await }
                })
                .on_connect_ext(|stream: &Stream, data| drop(data.insert(stream.connection.clone())))
                .h1(map_config(app.into_factory().map_err(|error| error.error_response()), |()| {
                    AppConfig::default()
                }));
            fn_factory(move || {
                tokio::task::spawn_local(memory::release_regularly());
                let (acceptor, slots) = (acceptor.clone(), slots.clone());
                http.new_service(()).map_ok(move |http| {
                    let shared = Rc::new((http, acceptor, slots));
                    fn_service(move |socket| {
                        let shared = shared.clone();
                        async move { admit(socket, &shared.0, shared.1.as_ref(), &shared.2).await.ok_or(()) }
                    })
                })
            })
        };
        let server =
            server.workers(1).disable_signals().shutdown_timeout(10).max_concurrent_connections(MAX_SOCKETS);
        Ok(server.listen("gatehouse", socket, connections)?.run())
    }
}

/// Serves one connection. Returns `None`, not an error, if it failed or was dropped, since anyone can cause that.
async fn admit(
    socket: TcpStream,
    http: &impl Service<(Stream, Option<SocketAddr>)>,
    acceptor: Option<&TlsAcceptor>,
    slots: &Budget,
) -> Option<()> {
    timeout(HANDSHAKE_DEADLINE, socket.readable()).await.ok()?.ok()?;
    let _slot = slots.take(1).await?;
    // The future is boxed, so that a socket that is still waiting for a slot does not hold this much memory.
    Box::pin(async {
        socket.set_nodelay(true).ok()?;
        let peer = socket.peer_addr().ok();
        let (stream, certificate) = match acceptor {
            None => (Either::Right(socket), None),
            Some(acceptor) => {
                let handshake = acceptor.accept_with(socket, |tls| tls.set_buffer_limit(Some(ALLOWANCE)));
                let tls = tokio::select! {
                    biased;
                    done = timeout(HANDSHAKE_DEADLINE, handshake) => done.ok()?.ok()?,
                    () = async { sleep(GRACE).await; slots.contended().await } => return None,
                };
                let leaf = tls.get_ref().1.peer_certificates().and_then(<[_]>::first);
                let certificate = leaf.and_then(|der| Cert::from_der(der.clone()).ok());
                (Either::Left(Box::new(tls)), certificate)
            }
        };
        let connection = Rc::new(Connection::new(certificate));
        tokio::select! {
            biased;
            served = http.call((Metered::new(stream, connection.clone()), peer)) => served.ok().map(drop),
            () = connection.evicted(slots) => None,
        }
    })
    .await
}

/// The length of a request as any usual client writes it.
fn wire_size(head: &RequestHead) -> usize {
    let line = head.method.as_str().len() + head.uri.path_and_query().map_or(0, |path| path.as_str().len());
    let headers: usize =
        head.headers.iter().map(|(name, value)| name.as_str().len() + value.len() + ": \r\n".len()).sum();
    (line + "  HTTP/1.1\r\n\r\n".len() + headers)
        .saturating_add(body::declared_length(&head.headers).unwrap_or(0))
}

/// Holds back an answer, so that a caller who asks again at once can't keep the listener's thread busy.
/// The connection gives up its slot to anyone who needs it meanwhile.
pub async fn slow_down(request: &HttpRequest) {
    if let Some(connection) = Connection::of(request) {
        connection.set_evictable_from(Some(tokio::time::Instant::now() + GRACE));
    }
    sleep(Duration::from_secs(2)).await;
}

/// The verified certificate of the caller.
pub fn client_certificate(request: &HttpRequest) -> Option<&Cert> {
    Connection::of(request)?.client_certificate()
}
