//! The operator's CPU time for each injection.

use serde_json::{Value, json};

use crate::{
    load,
    process::Process,
    support::{
        RELEASES,
        cluster::Cluster,
        kube::{pod, with},
    },
    table::Table,
};

pub const TOKEN_SECRET: &str = "replicaCount: 1";
pub const SERVICE_ACCOUNT: &str = "{replicaCount: 1, config: {enrollment: serviceAccount}}";

const LAST_RELEASE: &str = RELEASES[RELEASES.len() - 1];

/// A Deployment's pod as a webhook sees it. With two containers, it has 4 KB.
pub fn typical_pod(namespace: &str, containers: usize) -> Value {
    let mut pod = pod("", &format!("web.{namespace}.svc"));
    let probe = json!({"httpGet": {"path": "/healthz", "port": 8080, "scheme": "HTTP"}, "timeoutSeconds": 1, "periodSeconds": 10, "successThreshold": 1, "failureThreshold": 3});
    let variable = |index| json!({"name": format!("SETTING_{index}"), "value": "a value of some length"});
    let container = |index| {
        with(
            pod["spec"]["containers"][0].clone(),
            &json!({
                "name": format!("app-{index}"),
                "args": ["serve", "--port=8080"],
                "env": (0..14).map(variable).collect::<Value>(),
                "ports": [{"containerPort": 8080 + index, "protocol": "TCP"}],
                "resources": {"requests": {"cpu": "100m", "memory": "128Mi"}, "limits": {"memory": "256Mi"}},
                "volumeMounts": [{"name": "config", "mountPath": "/etc/app", "readOnly": true}, {"name": "scratch", "mountPath": "/tmp"}],
                "livenessProbe": probe, "readinessProbe": probe,
                "terminationMessagePath": "/dev/termination-log", "terminationMessagePolicy": "File", "imagePullPolicy": "IfNotPresent",
            }),
        )
    };
    pod["spec"]["containers"] = (0..containers).map(container).collect();
    let toleration =
        |key| json!({"key": key, "operator": "Exists", "effect": "NoExecute", "tolerationSeconds": 300});
    with(
        pod,
        &json!({
            "metadata": {"name": null, "generateName": "web-6d4cf56db6-", "namespace": namespace, "labels": {"app.kubernetes.io/name": "web", "pod-template-hash": "6d4cf56db6"}},
            "spec": {
                "volumes": [{"name": "config", "configMap": {"name": "web", "defaultMode": 420}}, {"name": "scratch", "emptyDir": {}}],
                "tolerations": [toleration("node.kubernetes.io/not-ready"), toleration("node.kubernetes.io/unreachable")],
                "restartPolicy": "Always", "dnsPolicy": "ClusterFirst", "serviceAccountName": "default", "schedulerName": "default-scheduler",
            },
        }),
    )
}

pub fn measure(table: &mut Table) {
    // These reviews create no pods, so the collector would take their tokens while they are being counted.
    let with_token = "{replicaCount: 1, config: {tokenCollector: {enabled: false}}}";
    for (mode, values, count) in
        [("serviceAccount", SERVICE_ACCOUNT, 30_000), ("tokenSecret", with_token, 3000)]
    {
        let cost = |release: Option<&str>, round: usize| {
            let cluster = Cluster::empty();
            release
                .map_or_else(|| cluster.upgrade(values), |release| cluster.install_release(release, values));
            let space =
                cluster.space(&format!("{}-{}-{round}", mode.to_lowercase(), release.unwrap_or("now")));
            let pod = typical_pod(&space.name, 2);
            assert!(
                (4000..4400).contains(&pod.to_string().len()),
                "the pod has {} bytes",
                pod.to_string().len()
            );
            let cost = Process::operator(&cluster).cpu_per(count, || load::inject(&cluster, &pod, count));
            // Deleting the tokens one by one would disturb the next round.
            cluster.delete(&space.at("secrets")).unwrap();
            cost
        };
        let rounds = [0, 1, 2].map(|round| (cost(None, round), cost(Some(LAST_RELEASE), round)));
        table.rounds(&format!("CPU to inject a 4 KB pod, `{mode}`, against the last release"), &rounds, 0.7);
    }

    let cluster = Cluster::alone(SERVICE_ACCOUNT);
    let space = cluster.space("admission");
    let cost = |containers: u32| {
        let (pod, count) = (typical_pod(&space.name, containers as usize), 100_000 / containers as usize);
        (containers, Process::operator(&cluster).cpu_per(count, || load::inject(&cluster, &pod, count)))
    };
    table.growth("the CPU to inject a pod, by its containers", [10, 30, 100].map(cost));
}
