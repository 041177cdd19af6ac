//! Other people's TLS stacks. Each makes an mTLS handshake with a key, its chain for `web.shop.svc` and the roots.

use std::process::Command;

use super::{
    Scratch, eventually, openssl,
    process::{Daemon, feed, run, tool},
    project,
};

/// What OpenSSL, Go, Java and Python's strict mode say, which is `ok` or what is wrong.
pub type Verdicts = [String; 4];

/// The judges read `keystore.p12` and `truststore.p12` too, if they are added.
pub fn folder(chain: &str, key: &str, roots: &str) -> Scratch {
    let folder = Scratch::new();
    for (name, contents) in [("tls.crt", chain), ("tls.key", key), ("ca.crt", roots)] {
        folder.write(name, contents);
    }
    folder
}

pub fn judge(folders: &[&Scratch]) -> Vec<Verdicts> {
    let ask = |command: &mut Command| {
        let answer = run(command.args(folders.iter().map(|folder| folder.path("")))).unwrap();
        assert_eq!(answer.lines().count(), folders.len(), "{answer}");
        answer.lines().map(String::from).collect::<Vec<_>>()
    };
    let go = ask(&mut tool("go-judge"));
    let java = ask(tool("java").args(["-XX:TieredStopAtLevel=1", &project("hack/judges/Judge.java")]));
    let python = ask(tool("python3").arg(project("hack/judges/judge.py")));
    let verdicts = |(index, folder): (usize, &&Scratch)| {
        [with_openssl(folder), go[index].clone(), java[index].clone(), python[index].clone()]
    };
    folders.iter().enumerate().map(verdicts).collect()
}

fn with_openssl(folder: &Scratch) -> String {
    let (socket, pem) = (folder.path("socket"), folder.read("tls.crt"));
    let end = |args: &[&str]| {
        let mut command = tool("openssl");
        command.current_dir(folder.path("")).args(args).args(["-unix", &socket, "-verify_return_error"]);
        command.args([
            "-cert",
            "tls.crt",
            "-key",
            "tls.key",
            "-CAfile",
            "ca.crt",
            "-no-CApath",
            "-no-CAstore",
        ]);
        command.args(["-cert_chain", "tls.crt"].iter().filter(|_| openssl::count(&pem) > 1));
        command
    };
    let mut server = Daemon::start(&mut end(&["s_server", "-rev", "-Verify", "9"]));
    let has_started = eventually("s_server", || match server.is_running() {
        true if !server.log().contains("ACCEPT") => Err(server.log()),
        is_running => Ok(is_running),
    });
    if !has_started {
        return server.log();
    }
    match feed(
        &mut end(&["s_client", "-brief", "-ign_eof", "-verify_hostname", "web.shop.svc"]),
        "hello\nCLOSE\n",
    ) {
        Ok((answer, _)) if answer.contains("olleh") => "ok".into(),
        failed => format!("{failed:?}"),
    }
}
