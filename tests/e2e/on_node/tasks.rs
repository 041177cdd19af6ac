//! The commands of the task pages, as they are printed.

use std::{collections::BTreeMap, fs, os::unix::fs::symlink};

use serde_json::json;

use crate::support::{
    Scratch, assert_has,
    cluster::{Cluster, ctr},
    eventually, has,
    kube::{MUTATING, at},
    manual::{blocks, shell},
    openssl::{self, CA, P256},
    process::run,
    project,
    space::app,
    until,
};

/// A part of each block that is not run here, and why.
const ELSEWHERE: [(&str, &str); 9] = [
    ("docker build", "the node has no registry"),
    ("cargo install", "the tier `install` runs it"),
    ("manifests/install.yaml", "`chart.rs` applies that file"),
    ("step-ca-root", "the example names a step-ca that is not in this cluster"),
    ("vault secrets enable", "`vault.rs` runs it"),
    ("openssl req -x509", "`conformance.rs` runs it"),
    ("intermediate.ext", "`conformance.rs` runs it"),
    ("gatehouse.dev/set-aside", "it needs a CA that the first release has left behind"),
    ("kubectl replace", "`manual.rs` runs it"),
];

/// Follows the pages in a folder that looks like the repository's root.
struct Reader<'a> {
    cluster: &'a Cluster,
    dir: Scratch,
    /// The blocks of each page that are still to be run.
    pages: BTreeMap<String, Vec<String>>,
}

impl<'a> Reader<'a> {
    fn new(cluster: &'a Cluster) -> Self {
        let dir = Scratch::new();
        for folder in ["charts", "examples"] {
            symlink(project(folder), dir.path(folder)).unwrap();
        }
        let mut unused = BTreeMap::from(ELSEWHERE);
        let read = |entry: std::io::Result<fs::DirEntry>| {
            let path = entry.unwrap().path();
            let all = blocks(&format!("# Page\n{}", fs::read_to_string(&path).unwrap()), "Page");
            let mut commands: Vec<_> = all.into_iter().filter(|it| it.0 == "sh").map(|it| it.1).collect();
            unused.retain(|part, _| !commands.iter().any(|block| block.contains(part)));
            commands.retain(|block| !ELSEWHERE.iter().any(|(part, _)| block.contains(part)));
            (path.file_stem().unwrap().to_string_lossy().into_owned(), commands)
        };
        let pages = fs::read_dir(project("docs/tasks")).unwrap().map(read).collect();
        assert!(unused.is_empty(), "{unused:?}");
        Self { cluster, dir, pages }
    }

    /// Runs the page's next block, and returns its output.
    fn next(&mut self, page: &str) -> String {
        let block = self.pages.get_mut(page).unwrap().remove(0);
        let mut shell = shell(self.cluster, &block);
        let output = run(shell.env("HELM_DATA_HOME", self.dir.path("helm")).current_dir(self.dir.path("")));
        output.unwrap_or_else(|error| panic!("{page}:\n{block}\n{error}"))
    }

    fn finish(&mut self, page: &str) -> String {
        (0..self.pages[page].len()).map(|_| self.next(page)).collect()
    }
}

#[test]
fn every_task_page_works_as_printed() {
    let cluster = Cluster::empty();
    let image = concat!("registry.example.com/gatehouse:", env!("CARGO_PKG_VERSION"));
    ctr(&["images", "tag", "--force", "localhost/gatehouse:dev", image]).unwrap();
    let mut reader = Reader::new(&cluster);
    assert_has(reader.next("install"), &["Succeeded"]);
    cluster.await_rollout();
    // A rotation goes first, since with no pods it has nobody to wait for.
    let first_root = cluster.bundle("gatehouse");
    assert_has(reader.finish("rotation"), &["A new intermediate is issued"]);
    assert!(!cluster.bundle("gatehouse").contains(&first_root));

    let shop = cluster.space("shop");
    shop.run(&app("web", "web.shop.svc"));
    cluster.kubectl(&["-n", "shop", "create", "service", "clusterip", "web", "--tcp=443"]).unwrap();
    for (page, shown) in [
        ("service-secrets", "condition met"),
        ("certificates", r#""secret":"shop/api-tls""#),
        ("monitoring", "workload CA"),
        ("troubleshooting", "Valid"),
        ("pods", "gatehouse-renewer"),
        ("csr", "/db condition met"),
        ("internal-domain", "denied the request"),
        ("apiserver-config", "kind: Deployment"),
        ("recipes", "deployment.apps/nginx created"),
    ] {
        assert_has(reader.finish(page), &[shown]);
    }
    cluster.kubectl(&["-n", "shop", "delete", "deployment", "nginx"]).unwrap();
    reader.finish("autocert");
    reader.finish("backup");
    assert_has(reader.dir.read("gatehouse-ca.yaml"), &["root.key"]);
    reader.next("availability");
    cluster.await_object(MUTATING);
    reader.finish("availability");

    change_the_installation(&mut reader);
    move_a_chart(&mut reader);
    assert_has(reader.next("install"), &["/gatehouse-mutating"]);

    drop(shop);
    cluster.delete("/apis/admissionregistration.k8s.io/v1/validatingwebhookconfigurations/policy").unwrap();
    cluster.kubectl(&["delete", "csr", "db"]).unwrap();
    cluster.kubectl(&["delete", "namespace", "payments", "garden", "--wait=false"]).unwrap();
    reader.next("install");
    cluster
        .kubectl(&["delete", "validatingwebhookconfiguration", "gatehouse-validating", "--ignore-not-found"])
        .unwrap();
    reader.finish("install");
    reader.pages.retain(|_, blocks| !blocks.is_empty());
    assert!(reader.pages.is_empty(), "{:#?}", reader.pages);
}

fn change_the_installation(reader: &mut Reader<'_>) {
    let cluster = reader.cluster;
    reader.dir.write("my-values.yaml", "replicaCount: 1");
    reader.next("upgrade");
    assert_has(reader.next("upgrade").to_lowercase(), &["sha256 fingerprint"]);
    assert_has(reader.next("upgrade"), &["Rollback was a success"]);
    reader.finish("pod-certificates");
    let config = cluster.kubectl(&["-n", "gatehouse", "get", "configmaps", "-o", "yaml"]).unwrap();
    assert_has(config, &["enrollment: auto"]);

    let other = openssl::certificate("/CN=Other", None, &[P256, CA]);
    reader.dir.write("other-root.crt", &other.pem);
    reader.finish("trust");
    until("the other root", || cluster.bundle("shop").contains(&other.pem));

    let service = json!({"service": {"namespace": "shop", "name": "web"}});
    let hook = json!({"name": "policy.example.com", "admissionReviewVersions": ["v1"], "sideEffects": "None", "clientConfig": service});
    let policy = json!({"metadata": {"name": "policy"}, "webhooks": [hook]});
    cluster.create("/apis/admissionregistration.k8s.io/v1/validatingwebhookconfigurations", &policy).unwrap();
    reader.finish("ca-injection");

    reader.next("namespace-protection");
    cluster.await_rollout();
    assert_has(reader.next("namespace-protection"), &["gatehouse.dev/protected", "ledgers"]);
    reader.finish("namespace-protection");

    let company = openssl::certificate("/CN=Company", None, &[P256, CA]);
    for (name, contents) in [("tls.crt", &company.pem), ("tls.key", &company.key), ("ca.crt", &company.pem)] {
        reader.dir.write(name, contents);
    }
    reader.finish("issuers");
    until("the company's root", || cluster.bundle("shop").contains(&company.pem));
    cluster.await_rollout();
}

fn move_a_chart(reader: &mut Reader<'_>) {
    fs::create_dir_all(reader.dir.path("chart/templates")).unwrap();
    reader.dir.write("chart/Chart.yaml", "{apiVersion: v2, name: shop, version: 1.0.0}");
    let object = |kind, spec| json!({"apiVersion": "cert-manager.io/v1", "kind": kind, "metadata": {"name": "own", "namespace": "shop"}, "spec": spec});
    let spec = json!({"secretName": "own-tls", "dnsNames": ["own.shop.svc"], "issuerRef": {"name": "own"}});
    for (name, object) in [
        ("issuer", object("Issuer", json!({"selfSigned": {}}))),
        ("certificate", object("Certificate", spec)),
    ] {
        reader.dir.write(&format!("chart/templates/{name}.yaml"), serde_yaml::to_string(&object).unwrap());
    }
    reader.finish("cert-manager");
    eventually("the certificate", || {
        has(reader.cluster.get(&at("shop", "secrets/own-tls")).unwrap(), &["tls.key"])
    });
}
