//! Runs a listener, with the limits that all of them share.

use std::{
    any::Any,
    io,
    net::TcpListener,
    sync::{
        Arc,
        atomic::{AtomicU8, Ordering},
    },
    time::Duration,
};

use actix_tls::accept::rustls_0_23::TlsStream;
use actix_web::{
    App, HttpRequest, HttpServer,
    dev::{Extensions, Server, Service},
    http::ConnectionType,
    rt::net::TcpStream,
    web::ServiceConfig,
};
use futures::TryFutureExt;
use jiff::Timestamp;

use super::tls::ServerTls;
use crate::pki::Cert;

/// For each listener. Further connections wait in the backlog.
const MAX_CONNECTIONS: usize = 4096;

/// Where the process is in its life, for probes and listeners.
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

/// Serves `routes` on a thread of their own, so that one busy listener can't starve another.
pub fn serve(
    listener: TcpListener,
    tls: Option<&Arc<ServerTls>>,
    lifecycle: Lifecycle,
    routes: impl Fn(&mut ServiceConfig) + Clone + Send + 'static,
) -> io::Result<Server> {
    let app = move || {
        let lifecycle = lifecycle.clone();
        App::new().configure(routes.clone()).wrap_fn(move |request, service| {
            // Moves busy connections to another replica before this one closes them mid-request.
            let draining = lifecycle.is(Phase::Draining);
            service.call(request).map_ok(move |mut response| {
                if draining {
                    response.response_mut().head_mut().set_connection_type(ConnectionType::Close);
                }
                response
            })
        })
    };
    let server = HttpServer::new(app)
        .workers(1)
        .disable_signals()
        .shutdown_timeout(10)
        .tcp_nodelay(true)
        // Longer than Go's 90 s, so that it is the API server that closes an idle connection.
        .keep_alive(Duration::from_mins(2))
        .max_connections(MAX_CONNECTIONS)
        // At the default, 256 connections that never say hello would block all new ones.
        .max_connection_rate(MAX_CONNECTIONS)
        .tls_handshake_timeout(Duration::from_secs(5))
        .on_connect(remember_client);
    let server = match tls {
        Some(tls) => server.listen_rustls_0_23(listener, tls.config().map_err(io::Error::other)?),
        None => server.listen(listener),
    };
    Ok(server?.run())
}

/// The verified certificate of the caller. A connection can outlive it, so expiry is checked again.
pub fn client_certificate(request: &HttpRequest) -> Option<&Cert> {
    request.conn_data::<Cert>().filter(|cert| cert.not_after >= Timestamp::now())
}

fn remember_client(connection: &dyn Any, data: &mut Extensions) {
    let leaf = connection
        .downcast_ref::<TlsStream<TcpStream>>()
        .and_then(|tls| tls.get_ref().1.peer_certificates()?.first());
    if let Some(Ok(cert)) = leaf.map(|der| Cert::from_der(der.clone())) {
        data.insert(cert);
    }
}
