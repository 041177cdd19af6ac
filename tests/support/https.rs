//! The least of an HTTPS server.

use std::{
    io::{BufRead, BufReader, Read, Write},
    net::TcpStream,
};

use rustls::{
    ServerConfig, ServerConnection, StreamOwned,
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
};

use super::openssl::Pair;

/// Serves one HTTPS request. `respond` gets its path and its body, and returns the whole response.
pub fn answer_once(
    socket: TcpStream,
    identity: &Pair,
    respond: impl FnOnce(&str, &[u8]) -> String,
) -> std::io::Result<()> {
    let chain = CertificateDer::pem_slice_iter(identity.pem.as_bytes()).flatten().collect();
    let config = ServerConfig::builder_with_provider(rustls::crypto::aws_lc_rs::default_provider().into())
        .with_safe_default_protocol_versions()
        .unwrap()
        .with_no_client_auth()
        .with_single_cert(chain, PrivateKeyDer::from_pem_slice(identity.key.as_bytes()).unwrap())
        .unwrap();
    let mut stream = BufReader::new(StreamOwned::new(ServerConnection::new(config.into()).unwrap(), socket));
    let head: Vec<_> =
        stream.by_ref().lines().map_while(Result::ok).take_while(|line| !line.is_empty()).collect();
    let length =
        head.iter().find_map(|line| line.to_lowercase().strip_prefix("content-length: ")?.parse().ok());
    let mut body = vec![0; length.unwrap_or(0)];
    stream.read_exact(&mut body)?;
    let path =
        head.first().and_then(|line| line.split(' ').nth(1)).ok_or(std::io::ErrorKind::UnexpectedEof)?;
    stream.get_mut().write_all(respond(path, &body).as_bytes())
}
