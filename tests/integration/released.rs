//! Everything that a release accepted is still accepted. The lists come from each release's own
//! binary, manual and chart, so none can be forgotten here.

use std::{collections::BTreeSet, fs::read_to_string, process::Command};

use serde_json::{Value, json};

use crate::{
    csr,
    limits::Caller,
    local_pod::LocalPod,
    reconcilers::{PAST, token},
    service_secrets::service,
    support::{
        FIRST_RELEASE, RELEASES, Scratch, assert_has, base64, eventually, has,
        kube::{MUTATING, annotated, at, pod, with},
        openssl::{self, CA, P256},
        process::{feed, gatehouse, run, tool},
        project, released,
        site::Site,
        text,
    },
};

const SECRET: &str = "gatehouse.dev/secret";
const INJECT_CA: &str = "gatehouse.dev/inject-ca";

/// A reference page of a release's manual.
fn manual(release: &str, page: &str) -> String {
    let path = match (release, page) {
        (FIRST_RELEASE, "metrics") => "operations.md".into(),
        (FIRST_RELEASE, _) => format!("{page}.md"),
        _ => format!("reference/{page}.md"),
    };
    read_to_string(released(release, &format!("source/docs/{path}"))).unwrap()
}

/// The code in the first cell of each table row on that page.
fn documented(release: &str, page: &str) -> Vec<String> {
    let page = manual(release, page);
    page.lines().filter_map(|row| row.strip_prefix("| `")?.split('`').next()).map(String::from).collect()
}

/// What any release documents on a page. `counts` has the number for each, in case a page is misread.
#[track_caller]
fn ever_documented(page: &str, is_wanted: fn(&String) -> bool, counts: [usize; 2]) -> BTreeSet<String> {
    let names =
        RELEASES.map(|release| documented(release, page).into_iter().filter(is_wanted).collect::<Vec<_>>());
    assert_eq!(names.each_ref().map(Vec::len), counts, "{names:?}");
    names.into_iter().flatten().collect()
}

/// Every subcommand, flag and variable, each behind the subcommands that lead to it.
fn command_line(binary: &dyn Fn() -> Command, path: &[&str]) -> BTreeSet<String> {
    let help = run(binary().args(path).arg("--help").env("COLUMNS", "1000")).unwrap();
    let options = help.lines().map(str::trim).filter(|line| line.starts_with('-') && !line.starts_with("- "));
    let flags = options.flat_map(|line| {
        line.split([' ', ',']).filter(|word| !word.is_empty()).take_while(|word| word.starts_with('-'))
    });
    let variables = help.split("[env: ").skip(1).filter_map(|rest| rest.split(['=', ']']).next());
    let mut all: BTreeSet<_> =
        flags.chain(variables).map(|name| format!("{} {name}", path.join(" "))).collect();

    let listing =
        help.lines().skip_while(|line| *line != "Commands:").skip(1).take_while(|line| !line.is_empty());
    for name in listing.filter_map(|line| line.strip_prefix("  ")?.split(' ').next()) {
        if !matches!(name, "" | "help") {
            all.extend(command_line(binary, &[path, &[name]].concat()));
        }
    }
    all
}

#[test]
fn every_subcommand_flag_and_variable() {
    let of_release = |release| command_line(&|| Command::new(released(release, "gatehouse")), &[]);
    let before: BTreeSet<_> = RELEASES.into_iter().flat_map(of_release).collect();
    for known in [
        "operator --tls-ca",
        "agent renew STEP_TOKEN",
        "ca rotate -n",
        "inject --filename",
        "list --expiring",
    ] {
        assert!(before.contains(known), "`{known}` was not read from the help: {before:?}");
    }
    assert_eq!(before.difference(&command_line(&gatehouse, &[])).collect::<Vec<_>>(), [] as [&String; 0]);
}

#[test]
fn every_config_key() {
    let root = openssl::certificate("/CN=Other", None, &[P256, CA]).pem;
    let sample = |key: &str| match key {
        "trust.additionalRoots" => json!([root]),
        "ca.vault.caBundle" => json!(root),
        "ca.imported" => json!(true),
        "namePolicy" => json!("strict"),
        "allowedNames" => json!({"shop": ["*.example.com", "192.0.2.0/24", "spiffe://example.org/shop/*"]}),
        "enrollment" => json!("serviceAccount"),
        "bootstrapper" | "renewer" | "certsVolume" => json!({"name": "own"}),
        "imagePullSecrets" => json!([{"name": "pull"}]),
        "caUrl" | "ca.vault.address" => json!("https://ca.example.com"),
        "internalDomain.dependents" => json!({"group": "example.com", "resource": "things"}),
        "namespaceProtection.kinds" => json!([{"resource": "persistentvolumeclaims"}]),
        "csr.signers" | "registration.keepSelectorKeys" => json!(["example.com/name"]),
        "logFormat" => json!("text"),
        "address" => json!(":4443"),
        _ if key.to_lowercase().ends_with("lifetime") => json!("12h"),
        _ if key.ends_with(".enabled") || key.starts_with("restrict") => json!(true),
        _ => json!("example"),
    };
    let dir = Scratch::new();
    for key in ever_documented("configuration", |key| !key.starts_with("--"), [39, 55]) {
        let required = match key.split('.').collect::<Vec<_>>()[..] {
            ["ca", "vault", _] => json!({"ca": {"vault": {"address": "https://vault", "role": "it"}}}),
            ["caInjection", _] => json!({"namePolicy": "strict"}),
            _ => json!({}),
        };
        let config = with(required, &key.rsplit('.').fold(sample(&key), |value, part| json!({part: value})));
        let args = ["inject", "--config", &dir.write("config.json", config.to_string())];
        let (injected, warnings) = feed(gatehouse().args(args), pod("web", "localhost").to_string()).unwrap();
        assert_has(injected, &["initContainers"]);
        assert!(!warnings.contains(&key), "{warnings}");
    }
}

#[test]
fn every_annotation() {
    let sample = |key: &str| match key.rsplit('/').next().unwrap() {
        "name" | "sans" => "{podName}.shop.svc",
        "duration" => "1h",
        "spiffe" | "init-first" => "true",
        "bootstrapper-only" | "trust-only" => "false",
        "enrollment" => "serviceAccount",
        "cert-file" => "tls.crt",
        "key-file" => "tls.key",
        "key-type" => "rsa",
        "formats" => "combined-pem, pkcs12",
        "owner" => "1000:1000",
        "mode" => "0600",
        "mount-path" => "/etc/tls",
        "reload-signal" => "SIGUSR1",
        "agent-resources" => "cpu=100m, memory=64Mi",
        "status" => "injected",
        "reload-url" => "http://127.0.0.1:8080/reload",
        _ => "app",
    };
    // These two are not for pods, and `every_route_and_metric` uses them.
    let is_for_pods = |key: &String| key.contains('/') && ![SECRET, INJECT_CA].contains(&key.as_str());
    ever_documented("annotations", is_for_pods, [19, 28]);
    for release in RELEASES {
        let keys: Vec<_> = documented(release, "annotations").into_iter().filter(is_for_pods).collect();
        let annotations: Vec<_> = keys.iter().map(|key| (key.as_str(), sample(key))).collect();
        let pod =
            with(annotated(pod("web", ""), &annotations), &json!({"spec": {"shareProcessNamespace": true}}));
        let inject =
            |mut binary: Command| feed(binary.args(["inject", "-n", "shop"]), pod.to_string()).unwrap();
        let (before, _) = inject(Command::new(released(release, "gatehouse")));
        let (now, warnings) = inject(gatehouse());
        assert_eq!(warnings, "");
        for line in before.lines().filter(|line| line.contains("name: ") || line.contains("mountPath: ")) {
            assert_has(&now, &[line.trim_start_matches([' ', '-'])]);
        }
    }
}

/// The dotted path of each value that a chart's schema describes.
fn chart_values(chart: &str) -> BTreeSet<String> {
    fn walk(root: &Value, schema: &Value, path: &str) -> BTreeSet<String> {
        let schema = schema["$ref"].as_str().map_or(schema, |target| root.pointer(&target[1..]).unwrap());
        let properties = schema["properties"].as_object().into_iter().flatten();
        let inner = properties.flat_map(|(name, inner)| walk(root, inner, &format!("{path}.{name}")));
        inner.chain([path.to_owned()]).collect()
    }
    let schema =
        serde_json::from_str(&read_to_string(format!("{chart}/values.schema.json")).unwrap()).unwrap();
    walk(&schema, &schema, "")
}

#[test]
fn every_chart_value() {
    RELEASES.into_iter().for_each(assert_takes_the_values_of);
}

fn assert_takes_the_values_of(release: &str) {
    let (old_chart, chart) = (released(release, "source/charts/gatehouse"), project("charts/gatehouse"));
    let before = chart_values(&old_chart);
    assert!(
        before.contains(".stepCA.provisioner.kid") && before.contains(".config.ca.secretName"),
        "{before:?}"
    );
    assert_eq!(before.difference(&chart_values(&chart)).collect::<Vec<_>>(), [] as [&String; 0]);

    let examples = std::fs::read_dir(released(release, "source/examples")).unwrap();
    let examples = examples.map(|file| file.unwrap().path().display().to_string());
    let mut files: Vec<_> = examples.filter(|path| path.contains("/examples/values-")).collect();
    assert!(files.len() >= 3, "{files:?}");
    files.extend(["values.yaml", "ci/everything-values.yaml"].map(|file| format!("{old_chart}/{file}")));
    for values in files {
        let kinds = |chart: &str| {
            let rendered =
                run(tool("helm").args(["template", chart, "--kube-version=1.30.0", "-f", &values])).unwrap();
            rendered
                .lines()
                .filter(|line| line.starts_with("kind: "))
                .map(String::from)
                .collect::<BTreeSet<_>>()
        };
        assert!(kinds(&chart).is_superset(&kinds(&old_chart)), "{values}");
    }

    // With `helm upgrade --reuse-values`, the new templates see none of the new defaults.
    let dir = Scratch::new();
    run(tool("cp").args(["-r", &chart, &dir.path("chart")])).unwrap();
    std::fs::copy(format!("{old_chart}/values.yaml"), dir.path("chart/values.yaml")).unwrap();
    run(tool("helm").args(["template", &dir.path("chart"), "--kube-version=1.30.0"])).unwrap();
}

#[test]
fn every_route_and_metric() {
    let (site, operator) = Site::start("config: {caInjection: {enabled: true}}");
    let (ca, caller) = (site.ca(), Caller::new(&site, None));
    let pages = RELEASES.map(|release| manual(release, "architecture")).concat();
    let rows = pages.lines().filter(|row| row.starts_with("| `gatehouse-"));
    let hooks: BTreeSet<_> = rows.filter_map(|row| row.split('`').nth(3)).collect();
    assert_eq!(hooks.len(), 4);
    for path in hooks {
        assert_eq!(caller.review(path, &json!({"dryRun": true})).unwrap()["allowed"], true, "{path}");
    }
    let calls = ever_documented("architecture", |call| call.contains(" /"), [7, 11]);
    let calls = calls.iter().filter_map(|call| call.split_once(' '));
    for ((method, path), prefix) in calls.flat_map(|call| [(call, ""), (call, "/1.0")]) {
        let path = format!("{prefix}{path}").replace("{sha256}", &openssl::fingerprint(&ca.roots));
        match method {
            "GET" => drop(ca.get(&path).unwrap()),
            _ => assert!(matches!(ca.post(&path, None, &json!({})).unwrap_err().code, 400 | 401), "{path}"),
        }
    }
    caller.http.get(format!("{}/healthz", caller.url)).send().unwrap().error_for_status().unwrap();
    operator.probe("/healthz").unwrap();

    // A series appears only once there is something to count.
    LocalPod::create(&site, &pod("web", "web.shop.svc")).bootstrap().unwrap();
    site.create(&at("shop", "secrets"), &token("expired", PAST)).unwrap();
    csr::submit(&site, "db", &csr::valid_request(), &json!({}));
    site.create(&at("shop", "services"), &annotated(service("web", ""), &[(SECRET, "web-tls")])).unwrap();
    let hook = json!({"name": "it.example.com", "clientConfig": {"service": {"namespace": "shop", "name": "web"}}, "sideEffects": "None", "admissionReviewVersions": ["v1"]});
    let asking = annotated(json!({"metadata": {"name": "own"}, "webhooks": [hook]}), &[(INJECT_CA, "true")]);
    let configurations = MUTATING.rsplit_once('/').unwrap().0;
    site.create(configurations, &asking).unwrap();
    eventually("the caBundle", || {
        has(site.get(&format!("{configurations}/own")).unwrap(), &[&base64(&ca.roots)])
    });
    site.delete(MUTATING).unwrap();
    let series = [
        r#"gatehouse_admissions_total{hook="pods",outcome="patched"} "#,
        r#"gatehouse_admission_duration_seconds_count{hook="pods"} "#,
        r#"gatehouse_issuances_total{credential="token",outcome="issued"} 1"#,
        r#"gatehouse_issuances_total{credential="csr",outcome="issued"} 1"#,
        r#"gatehouse_ca_expiry_timestamp_seconds{certificate="workload_root"} "#,
        r#"gatehouse_ca_expiry_timestamp_seconds{certificate="workload_issuer"} "#,
        r#"gatehouse_ca_expiry_timestamp_seconds{certificate="serving_root"} "#,
        r#"gatehouse_ca_expiry_timestamp_seconds{certificate="serving_leaf"} "#,
        r#"gatehouse_registration_repairs_total{configuration="mutating"} 1"#,
        "gatehouse_tokens_collected_total 1",
        r#"gatehouse_csr_decisions_total{decision="delivered"} 1"#,
        "gatehouse_leader 1",
        r#"gatehouse_pod_certificates{state="valid"} 1"#,
        r#"gatehouse_secret_certificates{state="valid"} 1"#,
    ];
    let metrics = ever_documented("metrics", |name| name.starts_with("gatehouse_"), [8, 10]);
    assert_has(series.concat(), &metrics.iter().map(String::as_str).collect::<Vec<_>>());
    eventually("every series", || has(text(&operator.probe("/metrics").unwrap()), &series));
}
