//! The token collector, the trust bundles, and the Lease that they run under.

use serde_json::{Value, json};

use crate::support::{
    kube::{LEASE, NAMESPACES, WORKLOAD_CA, at, pod},
    site::{Site, token_secret},
    text, unbase64, until,
};

pub fn token(name: &str, expires: Option<&str>) -> Value {
    let annotations = expires.map(|at| json!({"gatehouse.dev/expires-at": at}));
    json!({"metadata": {"name": name, "labels": {"autocert.step.sm/token": "true"}, "annotations": annotations}})
}

pub const PAST: Option<&str> = Some("2000-01-01T00:00:00Z");

#[test]
fn collects_expired_tokens_and_no_other_secret() {
    let site = Site::install("config: {tokenLifetime: 4s}");
    let secrets = at("shop", "secrets");
    let mut unlabeled = token("unlabeled", PAST);
    unlabeled["metadata"]["labels"]["autocert.step.sm/token"] = "false".into();
    for secret in [
        token("before-the-start", PAST),
        token("orphan", None),
        token("garbled", Some("soon")),
        token("fresh", Some("9000-01-01T00:00:00Z")),
        unlabeled,
    ] {
        site.create(&secrets, &secret).unwrap();
    }
    let operator = site.replica(&[]);
    let unused = token_secret(&site.create(&at("shop", "pods"), &pod("web", "web.shop.svc")).unwrap());
    let expires: jiff::Timestamp =
        text(&site.get(&unused).unwrap()["metadata"]["annotations"]["gatehouse.dev/expires-at"])
            .parse()
            .unwrap();
    site.await_gone(&unused);
    assert!(jiff::Timestamp::now() >= expires);
    until("the others", || operator.metric("gatehouse_tokens_collected_total") == 4);
    assert_eq!(
        site.list(&secrets).iter().map(|secret| text(&secret["metadata"]["name"])).collect::<Vec<_>>(),
        ["fresh", "unlabeled"]
    );
}

#[test]
fn spares_a_secret_that_has_taken_a_tokens_name() {
    let (site, operator) = Site::start("");
    let (secrets, path) = (at("shop", "secrets"), at("shop", "secrets/reused"));
    let rules = site.revoke("delete", "secrets");
    site.create(&secrets, &token("reused", PAST)).unwrap();
    operator.await_log(&["can't delete an expired token Secret"]);

    // The operator hears of the swap only after its next try.
    operator.signal(rustix::process::Signal::STOP);
    site.delete(&path).unwrap();
    let successor = site.create(&secrets, &json!({"metadata": {"name": "reused"}})).unwrap();
    site.set_rules(&rules);
    operator.signal(rustix::process::Signal::CONT);
    site.create(&secrets, &token("later", PAST)).unwrap();
    site.await_gone(&at("shop", "secrets/later"));
    assert_eq!(site.get(&path).unwrap(), successor);
}

#[test]
fn keeps_the_bundle_in_enabled_namespaces_only() {
    let (site, _operator) = Site::start("");
    let (root, bundle) = (unbase64(&site.get(WORKLOAD_CA).unwrap()["data"]["root.crt"]), |namespace| {
        at(namespace, "configmaps/gatehouse-ca-bundle")
    });
    site.namespace("later", &json!({}));
    assert_eq!(site.bundle("shop"), root);
    site.patch(&bundle("shop"), &json!({"data": {"ca.crt": "edited"}})).unwrap();
    until("the repair", || site.bundle("shop") == root);
    site.delete(&bundle("shop")).unwrap();
    assert_eq!(site.bundle("shop"), root);

    assert_eq!(site.get(&bundle("later")).unwrap_err().code, 404);
    site.patch(
        &format!("{NAMESPACES}/later"),
        &json!({"metadata": {"labels": {"autocert.step.sm": "enabled"}}}),
    )
    .unwrap();
    assert_eq!(site.bundle("later"), root);
}

#[test]
fn a_restart_makes_no_call_for_a_bundle_and_a_new_root_makes_one() {
    const TEAMS: u64 = 60;
    let (site, operator) = Site::start("");
    for index in 0..TEAMS {
        site.enabled_namespace(&format!("team-{index}"));
    }
    let await_roots = |count: usize| {
        until("every bundle to have the roots", || {
            let bundles = site.list("/api/v1/configmaps?fieldSelector=metadata.name=gatehouse-ca-bundle");
            let has_them =
                |bundle: &&Value| text(&bundle["data"]["ca.crt"]).matches("BEGIN").count() == count;
            // `shop` and the operator's namespace have one too.
            bundles.iter().filter(has_them).count() as u64 == TEAMS + 2
        });
    };
    await_roots(1);
    operator.stop();

    // The counts include a few reads by the CLI and the control plane.
    let count = |verb| site.requests(&[r#"resource="configmaps""#, verb]);
    let calls = || count(r#"verb="GET""#) + count(r#"verb="APPLY""#);
    let stopped = calls();
    site.delete(&at("shop", "configmaps/gatehouse-ca-bundle")).unwrap();
    let _operator = site.replica(&[]);
    await_roots(1);
    site.await_renewals(2);
    let restarted = calls();
    assert!(restarted - stopped < TEAMS / 2, "the restart made {} calls", restarted - stopped);

    site.gatehouse(&["ca", "rotate"]).unwrap();
    await_roots(2);
    site.await_renewals(2);
    let made = calls() - restarted;
    assert!((TEAMS..TEAMS * 3 / 2).contains(&made), "the new root took {made} calls");
}

#[test]
fn publishes_bundles_that_it_may_not_list() {
    let (site, operator) = Site::start("");
    operator.stop();
    site.revoke("list", "configmaps");
    let operator = site.replica(&[]);
    operator.await_log(&["can't watch /api/v1/configmaps", "forbidden"]);
    site.enabled_namespace("later");
    assert_eq!(site.bundle("later"), unbase64(&site.get(WORKLOAD_CA).unwrap()["data"]["root.crt"]));
}

#[test]
fn one_replica_leads_through_a_partition_a_kill_and_a_shutdown() {
    let (site, first) = Site::start("");
    first.await_lead();
    let second = site.replica(&[]);
    let works = |name: &str| {
        site.create(&at("shop", "secrets"), &token(name, PAST)).unwrap();
        site.await_gone(&at("shop", &format!("secrets/{name}")));
    };

    first.link.set_cut(true);
    until("the second to lead", || {
        let taken_over = second.leads();
        assert!(!(taken_over && first.leads()), "two leaders");
        taken_over
    });
    first.link.set_cut(false);
    works("after-partition");
    assert_eq!(first.metric("gatehouse_tokens_collected_total"), 0);

    drop(second);
    works("after-kill");
    assert!(first.leads());
    first.stop();
    assert_eq!(site.get(LEASE).unwrap()["spec"]["holderIdentity"], Value::Null);
}
