//! The manifests in `examples/recipes`, with the real programs. The node can pull no image, so each pod gets
//! Debian's build of its program from this machine.

use serde::Deserialize;
use serde_json::{Value, json};

use crate::support::{
    assert_has,
    cluster::Cluster,
    eventually, has, items,
    kube::{NAMESPACES, with},
    openssl,
    process::{run, tool},
    project,
    space::{CERTS, Space, app},
    text, until,
};

fn folders(pattern: &str) -> Vec<String> {
    run(tool("sh").args(["-c", &format!("ls -d {pattern} 2>/dev/null || true")]))
        .unwrap()
        .lines()
        .map(String::from)
        .collect()
}

/// Applies the recipe, with a pod of that name in place of its Deployment, and returns that pod's manifest.
fn start(cluster: &Cluster, space: &Space<'_>, name: &str) -> Value {
    let mut pod = Value::Null;
    let manifest = std::fs::read_to_string(project(&format!("examples/recipes/{name}.yaml"))).unwrap();
    for document in serde_yaml::Deserializer::from_str(&manifest) {
        let object = Value::deserialize(document).unwrap();
        if object["kind"] == "Deployment" {
            assert_eq!(cluster.apply(&object.to_string(), &["--dry-run=server"]).unwrap(), "");
            pod =
                with_programs(with(object["spec"]["template"].clone(), &json!({"metadata": {"name": name}})));
            space.run(&pod);
        } else {
            cluster.apply(&object.to_string(), &[]).unwrap();
        }
    }
    pod
}

fn with_programs(mut pod: Value) -> Value {
    let unpacked = project(".tools/recipes");
    let jdk = run(tool("sh").args(["-c", "realpath $(command -v javac)"]))
        .unwrap()
        .trim()
        .trim_end_matches("/bin/javac")
        .to_owned();
    let search = |rest: &str| folders(&format!("{unpacked}/usr/{rest} /usr/{rest}")).join(":");
    let container = &mut pod["spec"]["containers"][0];
    container["image"] = "localhost/busybox:test".into();
    container["env"] = json!([
        {"name": "PATH", "value": format!("/bin:{}:{}:{jdk}/bin", search("sbin"), search("lib/postgresql/*/bin"))},
        {"name": "LD_LIBRARY_PATH", "value": format!("/lib:{}", search("lib/*-linux-gnu"))},
        {"name": "CLASSPATH", "value": search("share/java/postgresql.jar")},
    ]);

    let mut borrowed = folders(&format!("/usr /etc/java-* {}", project(".tools")));
    borrowed.extend((!borrowed.iter().any(|folder| jdk.starts_with(folder))).then_some(jdk));
    let passwd = json!({"name": "passwd", "mountPath": "/etc/passwd", "subPath": "passwd"});
    let (mut mounts, mut volumes) =
        (vec![passwd], vec![json!({"name": "passwd", "configMap": {"name": "passwd"}})]);
    for (index, path) in borrowed.iter().enumerate() {
        mounts.push(json!({"name": format!("host-{index}"), "mountPath": path, "readOnly": true}));
        volumes.push(json!({"name": format!("host-{index}"), "hostPath": {"path": path}}));
    }
    container["volumeMounts"] = [items(&container["volumeMounts"]), &mounts].concat().into();
    pod["spec"]["volumes"] = [items(&pod["spec"]["volumes"]), &volumes].concat().into();
    pod["spec"]["terminationGracePeriodSeconds"] = 1.into();
    pod
}

#[test]
fn nginx_haproxy_postgresql_and_a_java_client_work_through_a_renewal() {
    let cluster = Cluster::shared(crate::tokenless::VALUES);
    let space = cluster.space("shop");
    let unrestricted = json!({"metadata": {"labels": {"pod-security.kubernetes.io/enforce": null}}});
    cluster.patch(&format!("{NAMESPACES}/shop"), &unrestricted).unwrap();
    let passwd =
        json!({"metadata": {"name": "passwd"}, "data": {"passwd": "postgres:x:999:999::/tmp:/bin/sh\n"}});
    cluster.create(&space.at("configmaps"), &passwd).unwrap();
    let source = format!("--from-file={}", project("examples/recipes/Client.java"));
    cluster.kubectl(&["-n", "shop", "create", "configmap", "java-client", &source]).unwrap();
    space.run(&app("visitor", "visitor.shop.svc"));
    let [nginx, ..] =
        ["nginx", "haproxy", "postgresql", "java-client"].map(|name| start(&cluster, &space, name));
    let never_reloads = json!({"gatehouse.dev/reload-process": null, "autocert.step.sm/duration": "5m"});
    space.run(&with(
        nginx,
        &json!({"metadata": {"name": "stale", "labels": null, "annotations": never_reloads}}),
    ));
    let await_served = |pod| {
        eventually("the agent's check", || {
            has(cluster.gatehouse(&["status", pod])?, &["port 8443 serves this certificate"])
        });
    };
    await_served("shop/stale");
    cluster.gatehouse(&["renew", "shop/stale"]).unwrap();

    for (name, port, options, answer) in [
        ("nginx", 8443, "-ign_eof", "hello, CN=visitor.shop.svc"),
        ("haproxy", 8443, "-ign_eof", "hello, /CN=visitor.shop.svc"),
        ("postgresql", 5432, "-starttls postgres", "Verification: OK"),
    ] {
        let call = format!(
            "cd {CERTS}; printf 'GET / HTTP/1.0\\r\\n\\r\\n' | timeout 5 openssl s_client -connect {name}.shop.svc:{port} {options} \
             -cert site.crt -cert_chain site.crt -key site.key -CAfile root.crt -verify_hostname {name}.shop.svc -verify_return_error || true"
        );
        let served = || {
            space
                .exec("visitor", &call)
                .and_then(|output| has(&output, &[answer]).map(|()| openssl::fingerprint(&output)))
        };
        let first = eventually(name, served);
        cluster.gatehouse(&["renew", &format!("shop/{name}")]).unwrap();
        until("the new certificate", || served().is_ok_and(|now| now != first));
    }

    await_served("shop/nginx");
    cluster.await_event("shop", "CertificateNotServed", &["port 8443 serves the certificate with serial"]);
    assert!(
        cluster
            .events("shop", "CertificateNotServed")
            .iter()
            .all(|event| event["involvedObject"]["name"] == "stale")
    );
    eventually("the state", || has(cluster.gatehouse(&["list", "-n", "shop"])?, &["NotServed"]));
    space.exec("stale", "kill -HUP $(cat /tmp/nginx.pid)").unwrap();
    await_served("shop/stale");

    let last_login = || {
        let last = space.logs("java-client", "app").lines().last().unwrap_or_default().to_owned();
        has(&last, &["logged in as app with serial"]).map(|()| last)
    };
    let first = eventually("a login", last_login);
    cluster.gatehouse(&["renew", "shop/java-client"]).unwrap();
    until("a login with the new certificate", || last_login().is_ok_and(|now| now != first));
    let log = space.logs("java-client", "app");
    assert!(
        log.lines().skip_while(|line| line.starts_with("failed")).all(|line| line.starts_with("logged in")),
        "{log}"
    );
    for pod in cluster.list(&space.at("pods")) {
        assert_has(&space.await_started(text(&pod["metadata"]["name"]))["status"]["phase"], &["Running"]);
    }
}
