//! A root is replaced in minutes, while pods of every mode and a webhook keep making new connections.

use serde_json::{Value, json};

use crate::support::{
    assert_has,
    cluster::Cluster,
    eventually,
    kube::{ENROLLMENT, annotated, pod, with},
    mtls, openssl,
    space::{CERTS, Space, running, with_container},
    traffic::without_failure,
    unbase64, until,
};

const WEBHOOKS: &str = "/apis/admissionregistration.k8s.io/v1/validatingwebhookconfigurations";

/// Copies one generation of the files to `$d`. The kubelet may remove it meanwhile.
const SNAPSHOT: &str = "d=$(mktemp -d); until (cd $FILES && cp * $d) 2>/dev/null; do sleep 0.1; done; cd $d";
const MTLS: &str = "-cert site.crt -cert_chain site.crt -key site.key -CAfile root.crt -verify_return_error";
/// Allows one review.
const REVIEW: &str = r#"mkfifo answer; $LISTEN -quiet -cert tls.crt -cert_chain tls.crt -key tls.key <answer | {
    while read -r name value && [ -n "$value" ]; do [ "$name" != Content-Length: ] || length=${value%?}; done
    uid=$(dd bs=1 count=${length:-0} | grep -o '"uid":"[^"]*"' | head -1)
    body='{"apiVersion":"admission.k8s.io/v1","kind":"AdmissionReview","response":{'$uid',"allowed":true}}'
    printf 'HTTP/1.1 200 OK\r\nContent-Type: application/json\r\nConnection: close\r\nContent-Length: %s\r\n\r\n%s' ${#body} "$body"
    cat >/dev/null
} >answer"#;

/// A Service, and pods that start `server` for each connection with the files that are then in `$FILES`.
fn deploy(cluster: &Cluster, space: &Space<'_>, template: Value, replicas: u8, setup: &str, server: &str) {
    let (name, labels) = (template["metadata"]["name"].clone(), json!({"app": template["metadata"]["name"]}));
    let handler = format!(
        "#!/bin/sh\n{SNAPSHOT}\nport=$((10000 + $$ % 20000)); LISTEN=\"openssl s_server -accept 127.0.0.1:$port -naccept 1\"\n\
         ({server}) </dev/null >/dev/null 2>&1 &\nuntil nc 127.0.0.1 $port 2>/dev/null; do sleep 0.02; done; rm -r $d"
    );
    let script = format!(
        "{setup}; export FILES\ncat >/tmp/serve <<'END'\n{handler}\nEND\nchmod +x /tmp/serve; nc -ll -p 8443 -e /tmp/serve & nc -ll -p 8000 -e true & wait"
    );
    let probe = json!({"readinessProbe": {"tcpSocket": {"port": 8000}, "periodSeconds": 1}});
    // The shell ignores SIGTERM, so an evicted pod serves until the Service has dropped it.
    let change = json!({"apiVersion": null, "kind": null, "metadata": {"name": null, "labels": labels}, "spec": {"terminationGracePeriodSeconds": 8}});
    let template = with(with_container(running(template, &script.replace("$$", "$$$$")), &probe), &change);
    let spec = json!({"replicas": replicas, "selector": {"matchLabels": labels}, "template": template});
    cluster
        .create(
            &format!("/apis/apps/v1/namespaces/{}/deployments", space.name),
            &json!({"metadata": {"name": name}, "spec": spec}),
        )
        .unwrap();
    let annotations =
        if name == "webhook" { json!({"gatehouse.dev/secret": "webhook-tls"}) } else { json!({}) };
    let spec = json!({"selector": labels, "ports": [{"port": 8443}]});
    cluster
        .create(
            &space.at("services"),
            &json!({"metadata": {"name": name, "annotations": annotations}, "spec": spec}),
        )
        .unwrap();
}

fn client(pod: Value, servers: &[&str], request: &str, options: &str, answer: &str) -> Value {
    let script = format!(
        "FILES={CERTS}/..data; while true; do for server in {}; do {SNAPSHOT}
            out=$(printf '{request}' | timeout 20 openssl s_client -quiet -connect $server.drill.svc:8443 -verify_hostname $server.drill.svc {options} 2>&1) || true
            if echo \"$out\" | grep -q '{answer}'; then echo ok; else echo \"FAILED at $server: $out\"; fi
            cd /; rm -r $d; sleep 0.3
        done; done",
        servers.join(" ")
    );
    running(pod, &script)
}

#[test]
fn pods_of_every_mode_leave_a_root_in_minutes_with_no_failed_handshake() {
    let cluster = Cluster::alone("config: {caInjection: {enabled: true}}");
    let space = cluster.space("drill");
    let modes = [
        ("token", 1, (ENROLLMENT, "tokenSecret")),
        ("account", 1, (ENROLLMENT, "serviceAccount")),
        ("kubelet", 2, (ENROLLMENT, "podCertificate")),
        ("once", 2, ("autocert.step.sm/bootstrapper-only", "true")),
    ];
    for (name, replicas, mode) in modes {
        let template = annotated(pod(name, &format!("{name}.drill.svc")), &[mode]);
        deploy(
            &cluster,
            &space,
            template,
            replicas,
            &format!("FILES={CERTS}/..data"),
            &format!("$LISTEN -www -Verify 2 {MTLS}"),
        );
    }
    let mounted =
        with_container(pod("webhook", ""), &json!({"volumeMounts": [{"name": "tls", "mountPath": "/tls"}]}));
    let mounted = with(
        mounted,
        &json!({"spec": {"volumes": [{"name": "tls", "secret": {"secretName": "webhook-tls"}}]}}),
    );
    deploy(&cluster, &space, mounted, 2, "FILES=$(mktemp -d); cp /tls/* $FILES", REVIEW);
    cluster.kubectl(&["-n", "drill", "rollout", "status", "deployment", "--timeout=2m"]).unwrap();
    let secret = || unbase64(&cluster.get(&space.at("secrets/webhook-tls")).unwrap()["data"]["tls.crt"]);
    assert_eq!(openssl::lifetime(&secret()), 90 * 86400);

    let rules = json!([{"apiGroups": [""], "apiVersions": ["v1"], "operations": ["CREATE"], "resources": ["podtemplates"]}]);
    let hook = json!({"name": "drill.example.com", "admissionReviewVersions": ["v1"], "sideEffects": "None", "rules": rules,
        "clientConfig": {"service": {"namespace": "drill", "name": "webhook", "port": 8443}}});
    let owner = json!({"apiVersion": "v1", "kind": "Namespace", "name": "drill", "uid": cluster.get(&space.at("")).unwrap()["metadata"]["uid"]});
    let metadata = json!({"name": "drill", "annotations": {"gatehouse.dev/inject-ca": "true"}, "ownerReferences": [owner]});
    cluster.create(WEBHOOKS, &json!({"metadata": metadata, "webhooks": [hook]})).unwrap();
    let template = json!({"metadata": {"name": "probe"}, "template": {"spec": pod("probe", "")["spec"]}});
    let review = || cluster.dry_run(&space.at("podtemplates"), &template).map(drop);
    let reviews = || {
        cluster.counter("apiserver_admission_webhook_request_total", |line| {
            line.contains("drill.example.com") && line.contains(r#"rejected="false""#)
        })
    };
    until("the webhook to answer", || review().is_ok() && reviews() > 0);

    let servers = modes.map(|(name, ..)| name);
    space.run(&client(
        pod("client", "client.drill.svc"),
        &servers,
        r"GET / HTTP/1.0\r\n\r\n",
        MTLS,
        "CN *= *client.drill.svc",
    ));
    let trusting = annotated(pod("trusting", ""), &[("gatehouse.dev/trust-only", "true")]);
    let post = r"POST / HTTP/1.1\r\n\r\n";
    space.run(&client(
        trusting,
        &["webhook"],
        post,
        "-CAfile root.crt -verify_return_error -no_ign_eof -brief",
        "Verification: OK",
    ));

    let old_root = cluster.bundle("drill");
    let paced = || {
        std::thread::sleep(std::time::Duration::from_millis(300));
        review()
    };
    without_failure(paced, || {
        let output = cluster.gatehouse(&["ca", "rotate", "--within=10m", "--restart"]).unwrap();
        let evictions = ["token", "account", "kubelet", "once", "webhook"]
            .map(|name| output.matches(&format!("Evicted drill/{name}-")).count());
        assert_eq!(evictions, [0, 0, 2, 4, 4], "{output}");
        for name in ["client", "trusting"] {
            until("the old root to leave the pod", || {
                // The kubelet would take up to a minute and a half to look by itself.
                space.patch(name, &json!({"metadata": {"annotations": {"example.com/look": fastrand::u64(..).to_string()}}}));
                !space.read(name, "root.crt").contains(&old_root)
            });
            mtls::assert_no_failure(&space, name);
        }
    });
    assert_eq!(cluster.events("gatehouse", "RotationDeadline"), [] as [Value; 0]);
    openssl::verify(&secret(), &cluster.bundle("drill")).unwrap();
    let injected = cluster.get(&format!("{WEBHOOKS}/drill")).unwrap();
    assert_eq!(unbase64(&injected["webhooks"][0]["clientConfig"]["caBundle"]), cluster.bundle("drill"));
    assert_has(
        eventually("a healthy installation", || cluster.gatehouse(&["status"])),
        &["no rotation is under way"],
    );
    cluster.delete(&format!("{WEBHOOKS}/drill")).unwrap();
}
