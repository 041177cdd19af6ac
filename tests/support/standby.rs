//! Stands in for a node of a Vault cluster that does not forward requests. A real standby forwards whenever it can.

use std::{
    net::TcpListener,
    sync::{Arc, Mutex},
};

use super::{https::answer_once, openssl::Pair};

pub struct Standby {
    pub url: String,
    target: Arc<Mutex<String>>,
}

impl Standby {
    /// It answers with each of `statuses` in turn, and names `target` as the active node.
    pub fn start(host: &str, identity: &Pair, statuses: &'static [u16]) -> Self {
        let listener = TcpListener::bind((host, 0)).unwrap();
        let standby =
            Self { url: format!("https://{}", listener.local_addr().unwrap()), target: Arc::default() };
        let (identity, target) = (identity.clone(), standby.target.clone());
        std::thread::spawn(move || {
            for (socket, status) in listener.incoming().flatten().zip(statuses.iter().cycle()) {
                let target = target.lock().unwrap().clone();
                answer_once(socket, &identity, |path, _| {
                    format!("HTTP/1.1 {status} -\r\nLocation: {target}{path}\r\nConnection: close\r\nContent-Length: 0\r\n\r\n")
                })
                .ok();
            }
        });
        standby
    }

    pub fn point_to(&self, target: &str) {
        target.clone_into(&mut self.target.lock().unwrap());
    }
}
