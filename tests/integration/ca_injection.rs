//! Our roots in the `caBundle` fields of other people's objects.

use std::net::{TcpListener, TcpStream};

use serde_json::{Value, json};

use crate::{
    issuer_changes::{Peers, supply_new_root},
    service_secrets::{entry, service},
    support::{
        assert_has, base64,
        https::answer_once,
        items,
        kube::{Kube, annotated, assert_refused, at, await_refusal, with},
        openssl::{self, CA, P256, Pair},
        site::{OPERATOR_USER, Site},
        text,
        traffic::without_failure,
        unbase64, until,
    },
};

pub const VALIDATING: &str = "/apis/admissionregistration.k8s.io/v1/validatingwebhookconfigurations";
const INJECT: (&str, &str) = ("gatehouse.dev/inject-ca", "true");

pub fn configuration(url: &str) -> Value {
    let hook = |name| {
        let rules = json!([{"apiGroups": [""], "apiVersions": ["v1"], "operations": ["CREATE"], "resources": ["podtemplates"]}]);
        json!({"name": name, "admissionReviewVersions": ["v1"], "sideEffects": "None", "clientConfig": {"url": url}, "rules": rules})
    };
    annotated(
        json!({"metadata": {"name": "theirs"}, "webhooks": [hook("a.example.com"), hook("b.example.com")]}),
        &[INJECT],
    )
}

#[test]
fn a_restored_object_does_not_bring_back_a_retired_root() {
    let site = Site::install("config: {ca: {secretName: own}, caInjection: {enabled: true}}");
    supply_new_root(&site);
    let _operator = site.replica(&[]);
    let (peers, old_root) = (Peers::start(&site), site.bundle("shop"));
    supply_new_root(&site);
    peers.see_through(&old_root, || {});

    let mut restored = configuration("https://127.0.0.1:1");
    restored["webhooks"][0]["clientConfig"]["caBundle"] = base64(&old_root).into();
    site.create(VALIDATING, &restored).unwrap();
    until("our root alone", || {
        let found = site.get(&format!("{VALIDATING}/theirs")).unwrap();
        unbase64(&found["webhooks"][0]["clientConfig"]["caBundle"]) == site.bundle("shop")
    });
}

#[test]
fn keeps_each_kinds_ca_bundle_and_can_change_nothing_else() {
    let other = openssl::certificate("/CN=Other", None, &[P256, CA]).pem;
    let (site, _operator) = Site::start(
        &json!({"config": {"caInjection": {"enabled": true}, "trust": {"additionalRoots": [other]}}})
            .to_string(),
    );
    let own = site.bundle("shop").replace(&other, "");
    assert_eq!((openssl::count(&site.bundle("shop")), openssl::count(&own)), (2, 1));
    let version = json!({"name": "v1", "served": true, "storage": true, "schema": {"openAPIV3Schema": {"type": "object"}}});
    let definition = json!({"metadata": {"name": "things.example.com"}, "spec": {
        "group": "example.com", "scope": "Namespaced", "names": {"kind": "Thing", "plural": "things"}, "versions": [version],
        "conversion": {"strategy": "Webhook", "webhook": {"conversionReviewVersions": ["v1"], "clientConfig": {"url": "https://127.0.0.1:1"}}},
    }});
    let api_service = json!({"metadata": {"name": "v1.example.org"}, "spec": {
        "group": "example.org", "version": "v1", "groupPriorityMinimum": 1, "versionPriority": 1, "service": {"namespace": "shop", "name": "api"},
    }});
    let account = site.impersonating(OPERATOR_USER);
    let hooks = || {
        (
            configuration("https://127.0.0.1:1"),
            "/webhooks/1/clientConfig/caBundle",
            [
                ("/webhooks/1/clientConfig/url", json!("https://127.0.0.1:2")),
                ("/webhooks/0/rules/0/resources/0", json!("secrets")),
            ],
        )
    };
    for (collection, (object, field, forbidden)) in [
        (VALIDATING, hooks()),
        ("/apis/admissionregistration.k8s.io/v1/mutatingwebhookconfigurations", hooks()),
        (
            "/apis/apiextensions.k8s.io/v1/customresourcedefinitions",
            (
                definition,
                "/spec/conversion/webhook/clientConfig/caBundle",
                [
                    ("/spec/conversion/webhook/clientConfig/url", json!("https://127.0.0.1:2")),
                    ("/spec/versions/0/served", json!(false)),
                ],
            ),
        ),
        (
            "/apis/apiregistration.k8s.io/v1/apiservices",
            (
                api_service,
                "/spec/caBundle",
                [("/spec/service/name", json!("thief")), ("/spec/versionPriority", json!(2))],
            ),
        ),
    ] {
        let created = site.create(collection, &annotated(object, &[INJECT])).unwrap();
        let path = format!("{collection}/{}", text(&created["metadata"]["name"]));
        let is_current =
            || site.get(&path).unwrap().pointer(field).is_some_and(|bundle| unbase64(bundle) == own);
        until(&path, is_current);
        let set = |kube: &Kube, query: &str, pointer: &str, value: &Value| {
            kube.patch(
                &format!("{path}{query}"),
                &json!([{"op": "replace", "path": pointer, "value": value}]),
            )
        };
        set(&site, "", field, &base64(&other).into()).unwrap();
        until("its repair", is_current);

        for (pointer, value) in
            forbidden.into_iter().chain([("/metadata/annotations", json!({INJECT.0: "true", "a": "b"}))])
        {
            assert_eq!(site.get(&path).unwrap().pointer(pointer), created.pointer(pointer));
            await_refusal(&["nothing but caBundle fields"], || set(&account, "?dryRun=All", pointer, &value));
        }
        set(&site, "", "/metadata/annotations", &json!({})).unwrap();
        await_refusal(&["only objects with the annotation"], || {
            set(&account, "?dryRun=All", field, &base64(&other).into())
        });
    }

    site.create(
        VALIDATING,
        &with(configuration(""), &json!({"metadata": {"name": "empty"}, "webhooks": []})),
    )
    .unwrap();
    site.await_event("default", "CAInjectionRefused", &["no `caBundle` to keep"]);
}

#[test]
fn fills_a_thousand_hooks_and_the_policy_still_guards_every_field_of_the_last() {
    let (site, _operator) = Site::start("config: {caInjection: {enabled: true}}");
    let mut large = configuration("https://127.0.0.1:1");
    let hook =
        |index| with(large["webhooks"][0].clone(), &json!({"name": format!("kind{index}.example.com")}));
    large["webhooks"] = (0..1000).map(hook).collect();
    site.create(VALIDATING, &large).unwrap();
    let (path, roots) = (format!("{VALIDATING}/theirs"), base64(&site.bundle("shop")));
    until("every caBundle", || {
        items(&site.get(&path).unwrap()["webhooks"])
            .iter()
            .all(|hook| hook["clientConfig"]["caBundle"] == roots)
    });
    let change = json!([{"op": "replace", "path": "/webhooks/999/failurePolicy", "value": "Ignore"}]);
    assert_refused(
        site.impersonating(OPERATOR_USER).patch(&path, &change),
        403,
        &["nothing but caBundle fields"],
    );

    // The policy names each field, so one that a later Kubernetes adds has to be added there.
    let policy =
        site.kubectl(&["get", "validatingadmissionpolicy", "gatehouse-ca-bundles", "-ojson"]).unwrap();
    let api = site.get("/openapi/v3/apis/admissionregistration.k8s.io/v1").unwrap();
    for kind in ["MutatingWebhook", "ValidatingWebhook", "WebhookClientConfig"] {
        let schema = &api["components"]["schemas"][format!("io.k8s.api.admissionregistration.v1.{kind}")];
        for field in schema["properties"].as_object().unwrap().keys().filter(|field| *field != "caBundle") {
            assert!(policy.contains(&format!(".?{field}")), "the policy does not compare {field}");
        }
    }
}

/// The key and the certificate that are in the Secret now.
pub fn identity(kube: &Kube, secret: &str) -> Pair {
    let data = kube.get(&at("shop", &format!("secrets/{secret}"))).unwrap()["data"].take();
    Pair { key: unbase64(&data["tls.key"]), pem: unbase64(&data["tls.crt"]) }
}

/// Has the API server call the hooks, and counts how many of them answer.
pub fn call(kube: &Kube) -> Result<usize, String> {
    let template = json!({"metadata": {"name": "it"}, "template": {"spec": {"containers": [{"name": "app", "image": "app"}]}}});
    let answer = kube
        .request(reqwest::Method::POST, &at("shop", "podtemplates?dryRun=All"))
        .json(&template)
        .send()
        .unwrap();
    let is_from_a_hook =
        |warning: &&reqwest::header::HeaderValue| warning.to_str().unwrap().contains("seen by the hook");
    let count = answer.headers().get_all("warning").iter().filter(is_from_a_hook).count();
    if answer.status().is_success() { Ok(count) } else { Err(answer.text().unwrap()) }
}

/// Answers one review, so that each call is a new handshake.
pub fn serve(socket: TcpStream, identity: &Pair) -> std::io::Result<()> {
    let warning = format!("seen by the hook at {}", socket.local_addr()?);
    answer_once(socket, identity, |_, body| {
        let review: Value = serde_json::from_slice(body).unwrap();
        let response = json!({"uid": review["request"]["uid"], "allowed": true, "warnings": [warning]});
        let body = with(review, &json!({"request": null, "response": response})).to_string();
        format!(
            "HTTP/1.1 200 OK\r\nContent-Type: application/json\r\nConnection: close\r\nContent-Length: {}\r\n\r\n{body}",
            body.len()
        )
    })
}

#[test]
fn a_webhook_served_from_a_secret_fails_no_call_through_a_root_rotation() {
    let (site, _operator) = Site::start(
        "config: {caInjection: {enabled: true}, maxCertLifetime: 10s, serviceSecrets: {certLifetime: 20s}}",
    );
    let listener = TcpListener::bind((site.plane.address.as_str(), 0)).unwrap();
    site.create(
        &at("shop", "services"),
        &annotated(service("hook", "hook-tls"), &[("autocert.step.sm/sans", &site.plane.address)]),
    )
    .unwrap();
    let old_root = entry(&site, "hook-tls", "ca.crt");
    site.create(VALIDATING, &configuration(&format!("https://{}", listener.local_addr().unwrap()))).unwrap();
    let kube = Kube::clone(&site);
    std::thread::spawn(move || {
        listener.incoming().flatten().for_each(|socket| drop(serve(socket, &identity(&kube, "hook-tls"))));
    });

    let call = || call(&site).and_then(|count| (count == 1).then_some(()).ok_or("not called".into()));
    until("the hook", || call().is_ok());
    let bundle = || {
        unbase64(
            &site.get(&format!("{VALIDATING}/theirs")).unwrap()["webhooks"][0]["clientConfig"]["caBundle"],
        )
    };
    without_failure(call, || {
        let rules = site.revoke("patch", "apiservices");
        let held = json!({"metadata": {"name": "v1.example.org"}, "spec": {"group": "example.org", "version": "v1",
            "groupPriorityMinimum": 1, "versionPriority": 1, "service": {"namespace": "shop", "name": "api"}}});
        site.create("/apis/apiregistration.k8s.io/v1/apiservices", &annotated(held, &[INJECT])).unwrap();
        site.gatehouse(&["ca", "rotate"]).unwrap();
        site.await_event("default", "CAInjectionFailed", &["holds up any root rotation"]);
        site.await_renewals(3);
        assert_has(
            site.gatehouse(&["status"]).unwrap_err(),
            &["is being published", "APIService v1.example.org"],
        );
        site.set_rules(&rules);
        for field in ["switch-at", "retire-at"] {
            site.shorten_wait(field, 20);
        }
        until("the old root to retire", || !bundle().contains(&old_root));
        site.await_renewals(1);
    });
    openssl::verify(&entry(&site, "hook-tls", "tls.crt"), &old_root).unwrap_err();
}
