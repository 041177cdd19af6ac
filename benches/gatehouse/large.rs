//! A cluster of 5,000 enabled namespaces, 30,000 annotated pods and 2,000 Services, through a root rotation.

use std::{
    io::{BufRead, BufReader},
    process::Stdio,
    time::{Duration, Instant},
};

use serde_json::json;

use crate::{
    admission::SERVICE_ACCOUNT,
    agents::{Agents, fingerprints},
    load::{self, wait},
    process::Process,
    secrets::service,
    support::{
        assert_has, base64,
        cluster::Cluster,
        kube::{Kube, NAMESPACES, WORKLOAD_CA, at, pod},
        openssl,
        process::gatehouse,
        space::gated,
        text,
    },
    table::{Table, show},
};

const NAMESPACE_COUNT: usize = 5000;
const PODS: usize = 30_000;
const SERVICES: usize = 2000;
const ROTATE: [&str; 2] = ["ca", "rotate"];
const QUIET: Duration = Duration::from_secs(5);
const IDLE: Duration = Duration::from_mins(1);

pub fn measure(table: &mut Table) {
    let cluster = Cluster::alone(SERVICE_ACCOUNT);
    let calls = Calls::count(&cluster);
    fill(&cluster);
    calls.await_quiet();
    let peak = || Process::operator(&cluster).mebibytes("VmHWM");
    let filling = peak();

    // A new leader has to list everything.
    cluster.scale(0);
    let (before, started) = (calls.of("writes"), Instant::now());
    cluster.scale(1);
    calls.await_quiet();
    let (starting, took) = (peak(), started.elapsed().saturating_sub(QUIET));
    let writes = calls.of("writes") - before;
    table.aside(
        "Large cluster: a restart, until the operator is idle",
        &format!("{}, with {writes} writes", show(took)),
    );

    let before = [calls.of("writes"), calls.all()];
    std::thread::sleep(IDLE);
    table.at_most(
        "Large cluster, idle: writes other than the Lease",
        calls.of("writes") - before[0],
        0.0,
        "",
        "",
    );
    table.at_most(
        "Large cluster, idle: API calls a second",
        (calls.all() - before[1]) / IDLE.as_secs_f64(),
        5.0,
        "",
        "",
    );

    let Publication { confirmed, idle } = publish(&cluster, &calls);
    let detail = format!("after {}, the Services' Secrets have it too", show(idle));
    table.seconds("Large cluster: a new root is published and confirmed", confirmed, 34.0, &detail);
    cluster.gatehouse(&["ca", "rotate", "--cancel"]).unwrap();
    calls.await_quiet();

    let (before, old_root) = ([calls.of("writes"), calls.all()], cluster.bundle("team-0"));
    let Replacement { command, switched, retired, refusals } = replace_root(&cluster);
    calls.await_quiet();
    assert!(!cluster.bundle("team-0").contains(&old_root));
    let late = cluster.events("gatehouse", "RotationDeadline").len();
    let detail = format!(
        "the command takes {}, the new root signs after {}, and {late} stages ended at their deadline",
        show(command),
        show(switched)
    );
    table.seconds("Large cluster: `ca rotate --within 30m` removes the old root", retired, 1800.0, &detail);
    let (writes, all) = (calls.of("writes") - before[0], calls.all() - before[1]);
    table.aside(
        "Large cluster: the operator's API calls for that",
        &format!(
            "{all}, of which {writes} are writes or reviews; the authority turned away {refusals} requests"
        ),
    );
    let rotating = peak();
    let detail = format!(
        "{filling:.1} while the cluster fills, {starting:.1} at a restart, {rotating:.1} with the rotations"
    );
    table.at_most("Large cluster: operator RSS at its peak", filling.max(rotating), 64.0, " MiB", &detail);
}

/// How long after the start of a rotation each of these happened.
struct Publication {
    /// The operator had seen the new root in every trust bundle.
    confirmed: Duration,
    idle: Duration,
}

struct Replacement {
    command: Duration,
    switched: Duration,
    retired: Duration,
    refusals: usize,
}

fn has(kube: &Kube, field: &str) -> bool {
    kube.get(WORKLOAD_CA).unwrap()["data"][field].is_string()
}

fn publish(kube: &Kube, calls: &Calls<'_>) -> Publication {
    let started = Instant::now();
    only_start(kube);
    wait("the new root to be everywhere", || has(kube, "switch-at"));
    let confirmed = started.elapsed();
    calls.await_quiet();
    let idle = started.elapsed().saturating_sub(QUIET);
    let secrets = kube.list("/api/v1/secrets?labelSelector=gatehouse.dev/service-secret");
    let roots = kube.bundle("team-0");
    assert_eq!(roots.matches("BEGIN").count(), 2);
    let roots = base64(&roots);
    assert_eq!(secrets.iter().filter(|secret| secret["data"]["ca.crt"] == roots).count(), SERVICES);

    Publication { confirmed, idle }
}

fn replace_root(cluster: &Cluster) -> Replacement {
    let agents = Agents::new(cluster, (0..PODS).map(pod_name).collect());
    let started = Instant::now();
    let (command, switched) = std::thread::scope(|scope| {
        scope.spawn(|| agents.renew_when_asked());
        let command = scope.spawn(|| {
            cluster.gatehouse(&["ca", "rotate", "--within=30m"]).unwrap();
            started.elapsed()
        });
        wait("the new root to be everywhere", || has(cluster, "switch-at"));
        agents.confirm(&cluster.bundle("team-0"));
        wait("the switch", || has(cluster, "retire-at"));
        (command.join().unwrap(), started.elapsed())
    });
    wait("the old root to go", || openssl::count(&cluster.bundle(&pod_name(PODS - 1).0)) == 1);
    Replacement { command, switched, retired: started.elapsed(), refusals: agents.refusals() }
}

fn pod_name(index: usize) -> (String, String) {
    (format!("team-{}", index % NAMESPACE_COUNT), format!("web-6d4cf56db6-{index:05}"))
}

/// Ends the command before it reads the pods, which leaves the same work as in a rotation that starts on schedule.
fn only_start(kube: &Kube) {
    let mut command = kube.aimed(gatehouse()).args(ROTATE).stdout(Stdio::piped()).spawn().unwrap();
    let first_line = BufReader::new(command.stdout.as_mut().unwrap()).lines().next();
    command.kill().unwrap();
    command.wait().unwrap();
    assert_has(first_line.unwrap().unwrap(), &["Rotation started"]);
}

fn fill(cluster: &Cluster) {
    let namespace = |index| pod_name(index).0;
    load::create(
        cluster,
        NAMESPACES,
        NAMESPACE_COUNT,
        |index| json!({"metadata": {"name": namespace(index), "labels": {"autocert.step.sm": "enabled"}}}),
    );
    load::in_parallel(SERVICES, |index| {
        cluster.create(&at(&namespace(index), "services"), &service("web")).unwrap();
    });
    load::in_parallel(NAMESPACE_COUNT, |index| {
        drop(cluster.await_object(&at(&namespace(index), "serviceaccounts/default")));
    });
    let root = fingerprints(&cluster.bundle("team-0")).concat();
    load::in_parallel(PODS, |index| {
        let (namespace, name) = pod_name(index);
        let created = cluster.create(&at(&namespace, "pods"), &gated(pod(&name, "localhost"))).unwrap();
        // These pods never run, so they are given the record that the leader tracks for a running one.
        let record = json!({
            "podUid": text(&created["metadata"]["uid"]), "serial": "1", "names": "CN=localhost", "root": root,
            "overdueAt": "2100-01-01T00:00:00Z", "notAfter": "2100-01-02T00:00:00Z",
        });
        let metadata = json!({"labels": {"gatehouse.dev/has-certificate": "true"}, "annotations": {"gatehouse.dev/certificate": record.to_string()}});
        cluster
            .patch(&at(&namespace, &format!("pods/{name}/status")), &json!({"metadata": metadata}))
            .unwrap();
    });
    #[expect(clippy::cast_precision_loss, reason = "the number is small")]
    wait("the leader to track them all", || cluster.metric("gatehouse_pod_certificates") >= PODS as f64);
}

/// The operator's calls, as the API server counts them for FlowSchemas that match only its account.
struct Calls<'a>(&'a Kube);

impl<'a> Calls<'a> {
    fn count(kube: &'a Kube) -> Self {
        let schemas = [
            ("lease", 100, json!(["*"]), "leases"),
            ("reads", 101, json!(["get", "list", "watch"]), "*"),
            ("writes", 102, json!(["*"]), "*"),
        ];
        for (name, precedence, verbs, resource) in schemas {
            let rule = json!({
                "subjects": [{"kind": "ServiceAccount", "serviceAccount": {"namespace": "gatehouse", "name": "gatehouse"}}],
                "resourceRules": [{"verbs": verbs, "apiGroups": ["*"], "resources": [resource], "namespaces": ["*"], "clusterScope": true}],
                "nonResourceRules": if name == "reads" { json!([{"verbs": ["*"], "nonResourceURLs": ["*"]}]) } else { json!([]) },
            });
            let spec = json!({"priorityLevelConfiguration": {"name": "workload-low"}, "matchingPrecedence": precedence, "rules": [rule]});
            let schema = json!({"metadata": {"name": format!("operator-{name}")}, "spec": spec});
            kube.create("/apis/flowcontrol.apiserver.k8s.io/v1/flowschemas", &schema).unwrap();
        }
        let calls = Self(kube);
        wait("the Lease's renewals to be counted", || calls.of("lease") > 0.0);
        calls
    }

    fn of(&self, kind: &str) -> f64 {
        let label = format!("flow_schema=\"operator-{kind}");
        let count =
            self.0.counter("apiserver_flowcontrol_dispatched_requests_total", |line| line.contains(&label));
        u32::try_from(count).unwrap().into()
    }

    fn all(&self) -> f64 {
        self.of("")
    }

    /// Returns once five seconds have passed with hardly a call.
    fn await_quiet(&self) {
        wait("the operator to fall idle", || {
            let before = self.all();
            std::thread::sleep(QUIET);
            self.all() - before < 50.0
        });
    }
}
