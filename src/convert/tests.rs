use proptest::prelude::*;
use serde_json::json;

use super::*;
use crate::config::Config;

fn issuer(name: &str, spec: &Value) -> Value {
    json!({"apiVersion": "cert-manager.io/v1", "kind": "Issuer", "metadata": {"name": name, "namespace": "shop"}, "spec": spec})
}

fn self_signed() -> Value {
    issuer("self", &json!({"selfSigned": {}}))
}

fn certificate(name: &str, issuer: &str, more: &Value) -> Value {
    let mut spec = json!({"secretName": format!("{name}-tls"), "issuerRef": {"name": issuer}, "dnsNames": [format!("{name}.shop.svc")]});
    json_patch::merge(&mut spec, more);
    json!({"apiVersion": "cert-manager.io/v1", "kind": "Certificate", "metadata": {"name": name, "namespace": "shop"}, "spec": spec})
}

/// A CA and the Issuer that signs with it, both called `name`.
fn ca(name: &str, above: &str) -> Vec<Value> {
    let signer = issuer(name, &json!({"ca": {"secretName": format!("{name}-tls")}}));
    vec![certificate(name, above, &json!({"isCA": true})), signer]
}

/// A private root with the leaf `web`, and these objects.
fn family(more: &[Value]) -> Vec<Value> {
    [&[self_signed(), certificate("web", "root", &json!({}))], &ca("root", "self")[..], more].concat()
}

fn hook(from: &str) -> Value {
    let config = json!({"service": {"namespace": "shop", "name": "web"}, "caBundle": "Cg=="});
    let metadata = json!({"name": "hook", "annotations": {"cert-manager.io/inject-ca-from": from}});
    json!({"kind": "ValidatingWebhookConfiguration", "metadata": metadata, "webhooks": [{"clientConfig": config}]})
}

fn convert_text(text: &[u8], config: &str, include: &[&str]) -> Result<Converted, ConvertError> {
    let rules =
        Rules::new(&Config::parse(format!("namePolicy: strict\n{config}").as_bytes()).unwrap(), Vec::new());
    let include: Vec<_> = include.iter().map(ToString::to_string).collect();
    convert(text, &ConvertOptions { rules: &rules, namespace: None, include: &include })
}

fn run(objects: &[Value], config: &str, include: &[&str]) -> (Vec<Value>, String) {
    let converted = convert_text(yaml::to_stream(objects).unwrap().as_bytes(), config, include).unwrap();
    (yaml::documents(converted.manifests.as_bytes()).unwrap(), converted.notes.join("\n"))
}

#[track_caller]
fn assert_has(notes: &str, parts: &[&str]) {
    assert!(parts.iter().all(|part| notes.contains(part)), "{parts:?} are not all in: {notes}");
}

#[test]
fn a_private_root_goes_and_its_webhook_asks_for_ours() {
    for from in ["shop/web", "shop/root"] {
        let (objects, notes) = run(&family(&[hook(from)]), "", &[]);
        let annotations = json!({
            "autocert.step.sm/sans": "web.shop.svc", "gatehouse.dev/key-type": "rsa-2048",
            "gatehouse.dev/usages": "server", "gatehouse.dev/inject-ca": "true",
        });
        let metadata = json!({"name": "web-tls", "namespace": "shop", "labels": {"gatehouse.dev/issue": "true"}, "annotations": annotations});
        assert_eq!(objects[0], json!({"apiVersion": "v1", "kind": "Secret", "metadata": metadata}));
        assert_eq!(objects[1]["metadata"]["annotations"], json!({"gatehouse.dev/inject-ca": "true"}));
        assert_eq!((objects.len(), objects[1]["webhooks"][0]["clientConfig"].get("caBundle")), (2, None));
        assert_has(&notes, &["kubectl label namespace shop autocert.step.sm=enabled", "caInjection.enabled"]);
        assert_has(&notes, &["removed: Certificate shop/root", "removed: Issuer shop/self"]);
    }
}

#[test]
fn whatever_would_widen_trust_is_left_as_it_is_with_the_reason() {
    let client = |issuer| certificate("user", issuer, &json!({"usages": ["client auth"]}));
    let mounts = json!({"kind": "Pod", "spec": {"volumes": [{"secret": {"secretName": "root-tls"}}]}});
    let ingress = json!({"kind": "Ingress", "metadata": {"annotations": {"cert-manager.io/issuer": "root"}}});
    let peer = json!({"kind": "Pod", "spec": {"args": ["--client-ca=/tls/ca.crt"], "secretName": "web-tls"}});
    let second = issuer("second", &json!({"selfSigned": {}}));
    let web = |issuer| certificate("web", issuer, &json!({}));
    for (objects, reason) in [
        (family(&[client("root"), hook("shop/web")]), "also vouches for clients (shop/user)"),
        (
            family(&[certificate("user", "root", &json!({"dnsNames": null, "commonName": "me"}))]),
            "for clients",
        ),
        (family(&[certificate("peer", "root", &json!({}))]), "for clients"),
        (family(&[peer]), "for clients (shop/web)"),
        (vec![self_signed(), second, web("self"), client("second")], "widen that pin"),
        (family(&ca("middle", "root")), "shop/middle must be a CA"),
        (family(&[mounts]), "through `root-tls`"),
        (family(&[ingress]), "through `root`"),
        ([ca("root", "self"), vec![self_signed()]].concat(), "shop/root must be a CA"),
        ([ca("a", "b"), ca("b", "a"), vec![web("a")]].concat(), "must be a CA"),
        (vec![self_signed(), web("self"), client("self")], "widen that pin"),
        (vec![issuer("public", &json!({"acme": {}})), web("public")], "its issuer `public`"),
        (vec![web("elsewhere")], "its issuer `elsewhere`"),
        (vec![hook("shop/absent")], "`shop/absent` is no Certificate's"),
        (
            vec![self_signed(), certificate("web", "self", &json!({"dnsNames": ["web"]}))],
            "lose all of its names",
        ),
    ] {
        let (after, notes) = run(&objects, "", &[]);
        assert_eq!(after, objects, "{notes}");
        assert_has(&notes, &[reason]);
    }
}

#[test]
fn a_webhooks_own_certificate_converts_whatever_its_usages_or_its_issuer() {
    let both = certificate("web", "self", &json!({"usages": ["server auth", "client auth"]}));
    let mut from_values = certificate("web", "company", &json!({}));
    from_values["metadata"]["annotations"] = json!({"helm.sh/hook": "post-install"});
    for objects in [vec![both, self_signed(), hook("shop/web")], vec![from_values, hook("shop/web")]] {
        let (after, notes) = run(&objects, "", &[]);
        let annotations = &after[0]["metadata"]["annotations"];
        assert_eq!((after.len(), annotations.get("helm.sh/hook")), (2, None));
        assert_eq!(annotations["gatehouse.dev/usages"], "server");
        assert_has(&notes, &["dropped its use as a client's", "delete --ignore-not-found certificate web"]);
    }
}

#[test]
fn the_user_can_name_a_leaf_or_its_ca() {
    let objects = family(&[certificate("user", "root", &json!({"usages": ["client auth"]}))]);
    let kinds =
        |include| run(&objects, "", include).0.iter().map(|it| it["kind"].clone()).collect::<Vec<_>>();
    assert_eq!(kinds(&["web"]), ["Issuer", "Secret", "Certificate", "Issuer", "Certificate"]);
    assert_eq!(kinds(&["shop/root"]), ["Secret", "Secret"]);
    assert_eq!(kinds(&["web", "user"]), ["Secret", "Secret"]);
    assert_eq!(
        run(&objects, "", &["root"]).0[1]["metadata"]["annotations"]["gatehouse.dev/usages"],
        "client"
    );

    let lone = yaml::to_stream(&ca("root", "self")).unwrap();
    for (name, cause) in [("root", "issues no CA"), ("typo", "no Certificate `typo`")] {
        assert_has(&convert_text(lone.as_bytes(), "", &[name]).err().unwrap().to_string(), &[cause]);
    }
}

#[test]
fn an_issuer_that_others_may_use_stays() {
    let mut shared = self_signed();
    shared["kind"] = "ClusterIssuer".into();
    let web = certificate("web", "self", &json!({"issuerRef": {"kind": "ClusterIssuer"}}));
    let (after, notes) = run(&[shared.clone(), web], "", &[]);
    assert_eq!((&after[0], &after[1]["kind"]), (&shared, &json!("Secret")));
    assert_has(&notes, &["left: issuer self"]);

    let ingress = json!({"kind": "Ingress", "metadata": {"annotations": {"cert-manager.io/issuer": "root"}}});
    let kinds: Vec<_> =
        run(&family(&[ingress]), "", &["root"]).0.iter().map(|it| it["kind"].clone()).collect();
    assert_eq!(kinds, ["Issuer", "Secret", "Certificate", "Issuer", "Ingress"]);
}

#[test]
fn proposes_no_grant_for_another_teams_service() {
    let web = certificate("web", "self", &json!({"commonName": "db.billing.svc"}));
    let (_, notes) = run(&[self_signed(), web], "", &[]);
    assert_has(&notes, &["belongs to namespace `billing`"]);
    assert!(!notes.contains("allowedNames: {"), "{notes}");
}

#[test]
fn a_rewritten_document_means_to_kubectl_what_it_did() {
    let more = "extra: [é, &a yes, *a, 'yes', 0644, '0644', 1_000, 09, Off]\n";
    let text = yaml::to_stream(&family(&[hook("shop/web")])).unwrap() + more;
    let after =
        yaml::documents(convert_text(text.as_bytes(), "", &[]).unwrap().manifests.as_bytes()).unwrap();
    assert_eq!(after[1]["extra"], json!(["é", true, true, "yes", 420, "0644", 1000, "09", false]));
}

#[test]
fn says_what_it_drops_and_the_grants_that_it_names_keep_that() {
    let spec = json!({
        "commonName": "web", "dnsNames": ["web.shop", "web.shop.svc"], "duration": "40000h", "renewBefore": "1h",
        "subject": {"organizations": ["Example, Inc."], "organizationalUnits": ["shop"], "countries": ["US"]},
        "privateKey": {"algorithm": "ECDSA", "size": 521, "rotationPolicy": "Never"},
        "keystores": {"jks": {"create": true}, "pkcs12": {"create": true}},
        "secretTemplate": {"labels": {"from": "template"}},
    });
    let made = json!({"apiVersion": "v1", "kind": "Secret", "type": "Opaque", "metadata": {"name": "web-tls", "namespace": "shop", "labels": {"own": "kept"}}});
    let objects = [made, self_signed(), certificate("web", "self", &spec)];
    let (_, notes) = run(&objects, "", &[]);
    assert_has(
        &notes,
        &["`web.shop`, which needs", "8760h", "renewBefore", "countries", "521", "Never", "JKS", "changeit"],
    );

    let (after, notes) = run(&objects, &notes[notes.find("allowedNames: {").unwrap()..], &[]);
    assert!(!notes.contains("grant"), "{notes}");
    let [secret] = &after[..] else { panic!("{after:?}") };
    assert_eq!(
        secret["metadata"]["labels"],
        json!({"own": "kept", "from": "template", "gatehouse.dev/issue": "true"})
    );
    let expected = json!({
        "autocert.step.sm/name": "web", "autocert.step.sm/sans": "web.shop,web.shop.svc", "autocert.step.sm/duration": "8760h",
        "gatehouse.dev/subject": r"O=Example\, Inc.,OU=shop", "gatehouse.dev/key-type": "ec-p384",
        "gatehouse.dev/formats": "pkcs12", "gatehouse.dev/usages": "server",
    });
    assert_eq!(secret["metadata"]["annotations"], expected);
}

#[test]
fn other_documents_pass_through_byte_for_byte() {
    let (first, last) = (
        "# Mine\r\nkind: A\r\nb:   yes # sic\r\n",
        "--- # odd\nkind: B\nkey: https://cert-manager.io/docs\nkey: |\n  ---\n",
    );
    let middle = yaml::to_stream(&family(&[])).unwrap().replace("  namespace: shop\n", "");
    let converted = convert_text(format!("\u{feff}{first}---\n{middle}{last}").as_bytes(), "", &[]).unwrap();
    let secret = converted.manifests.strip_prefix(first).unwrap().strip_suffix(last).unwrap();
    assert!(secret.contains("kind: Secret") && !secret.contains("namespace"), "{secret}");
    assert_has(&converted.notes.join("\n"), &["label namespace shop"]);

    let broken = convert_text(b"a: b\n---\napiVersion: cert-manager.io/v1\nkind: [", "", &[]);
    assert_has(&broken.err().unwrap().to_string(), &["starts at line 2", "not valid YAML"]);
}

proptest! {
    #![proptest_config(crate::properties::seeded())]

    #[test]
    fn the_order_of_objects_does_not_matter_and_a_second_run_changes_nothing(
        objects in Just(family(&[hook("shop/root"), certificate("pin", "self", &json!({"usages": ["client auth"]}))])).prop_shuffle(),
    ) {
        let (after, _) = run(&objects, "", &[]);
        let mut names: Vec<_> = after.iter().map(|it| it["metadata"]["name"].as_str().unwrap()).collect();
        names.sort_unstable();
        prop_assert_eq!(names, ["hook", "pin", "self", "web-tls"]);
        prop_assert_eq!(&run(&after, "", &[]).0, &after);
    }
}
