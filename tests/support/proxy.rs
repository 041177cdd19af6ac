//! A TCP relay. It stands in for a Service, and it is where a test breaks or slows the network.

use std::{
    io::{Read, Write},
    net::{Shutdown, TcpListener, TcpStream},
    sync::{Arc, Mutex},
    thread,
    time::Duration,
};

#[derive(Default)]
struct State {
    targets: Vec<String>,
    connections: Vec<Arc<TcpStream>>,
    delay: Duration,
    is_cut: bool,
    is_closed: bool,
}

pub struct Proxy {
    pub address: String,
    state: Arc<Mutex<State>>,
}

impl Proxy {
    /// Listens on a free port of `host`.
    pub fn start(host: &str) -> Self {
        let listener = TcpListener::bind((host, 0)).unwrap();
        let proxy = Self { address: listener.local_addr().unwrap().to_string(), state: Arc::default() };
        let shared = proxy.state.clone();
        thread::spawn(move || {
            for client in listener.incoming().flatten().map(Arc::new) {
                let mut state = shared.lock().unwrap();
                if state.is_closed {
                    return;
                }
                let server = state
                    .targets
                    .iter()
                    .rev()
                    .filter(|_| !state.is_cut)
                    .find_map(|target| TcpStream::connect(target).ok());
                let Some(server) = server.map(Arc::new) else { continue };
                // A connection that only this list still holds has ended.
                state.connections.retain(|connection| Arc::strong_count(connection) > 1);
                state.connections.push(client.clone());
                for (from, to) in [(client.clone(), server.clone()), (server, client)] {
                    let shared = shared.clone();
                    thread::spawn(move || relay(&from, &to, &shared));
                }
            }
        });
        proxy
    }

    pub fn url(&self) -> String {
        format!("https://{}", self.address)
    }

    /// A connection goes to the newest target that is listening.
    pub fn add_target(&self, address: &str) {
        self.state.lock().unwrap().targets.push(address.into());
    }

    pub fn set_delay(&self, delay: Duration) {
        self.state.lock().unwrap().delay = delay;
    }

    pub fn set_cut(&self, is_cut: bool) {
        self.state.lock().unwrap().is_cut = is_cut;
        self.drop_connections();
    }

    pub fn drop_connections(&self) {
        for connection in self.state.lock().unwrap().connections.drain(..) {
            connection.shutdown(Shutdown::Both).ok();
        }
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        self.state.lock().unwrap().is_closed = true;
        self.drop_connections();
        // Wakes the listening thread, so that it ends.
        TcpStream::connect(&self.address).ok();
    }
}

fn relay(mut from: &TcpStream, mut to: &TcpStream, state: &Mutex<State>) {
    to.set_nodelay(true).ok();
    let mut buffer = vec![0; 64 << 10];
    while let Ok(length @ 1..) = from.read(&mut buffer) {
        let delay = state.lock().unwrap().delay;
        thread::sleep(delay);
        if to.write_all(&buffer[..length]).is_err() {
            break;
        }
    }
    to.shutdown(Shutdown::Both).ok();
}
