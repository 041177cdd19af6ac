//! Two pods that keep making new mTLS connections, with the files that they have at that moment.

use serde_json::Value;

use super::{
    eventually,
    space::{CERTS, Space, running},
    text,
};

/// Both ends read their files anew for each connection. They take turns on two ports, so that the
/// client never meets a listener that is about to close.
///
/// A listener reads its files before it waits, and they could expire if the client is slow to start. So the two first
/// `meet` on a third port.
fn each_connection(meet: &str, command: &str) -> String {
    let files =
        "-cert $g/site.crt -cert_chain $g/site.crt -key $g/site.key -CAfile $g/root.crt -verify_return_error";
    format!(
        "cd {CERTS}; tls() {{ g=$(readlink ..data); openssl \"$@\" {files} 2>&1; }}
        until {meet} -e true 2>/dev/null; do sleep 0.2; done
        while true; do for port in 8443 8444; do {command}; done; done"
    )
}

/// The kubelet removes the old files as soon as there are new ones, so a start can fail. The server must then stay on its
/// port, where the client is waiting for it.
const SERVER: &str = "until tls s_server -accept $port -naccept 1 -rev -quiet -Verify 2; do sleep 0.1; done";
const CLIENT: &str = r#"
    out='Connection refused'
    while echo "$out" | grep -q 'Connection refused'; do
        sleep 0.2
        out=$(printf 'hello\nCLOSE\n' | tls s_client -connect $SERVER:$port -brief -ign_eof -verify_hostname $NAME) || true
    done
    if echo "$out" | grep -q olleh; then echo ok; else echo "FAILED: $out"; fi"#;

/// Starts `server`, whose certificate must be for `server.NAMESPACE.svc`, and returns its address.
pub fn serve(space: &Space<'_>, server: Value) -> String {
    let script = each_connection("nc -l -p 8442", SERVER);
    text(&space.run(&running(server, &script))["status"]["podIP"]).into()
}

/// Starts a client. A server takes only one.
pub fn connect(space: &Space<'_>, client: Value, address: &str) {
    let script = each_connection("nc $SERVER 8442", CLIENT);
    let script = format!("SERVER={address} NAME=server.{}.svc; {script}", space.name);
    space.run(&running(client, &script));
}

/// Waits for ten more connections, and checks that none has failed since the client started.
#[track_caller]
pub fn assert_no_failure(space: &Space<'_>, client: &str) {
    let so_far = space.logs(client, "app").lines().count();
    let log = eventually("more connections", || {
        let log = space.logs(client, "app");
        if log.lines().count() > so_far + 10 { Ok(log) } else { Err(log) }
    });
    assert!(log.lines().all(|line| line == "ok"), "{}", log.replace("ok\n", ""));
}
