//! A supplied CA issues whatever its keys and names are, or is refused for the true reason.

use crate::{
    ca::tls_secret,
    local_pod::LocalPod,
    support::{
        eventually,
        kube::{annotated, at, await_refusal, pod},
        openssl::{self, CA, P256, Pair},
        site::Site,
        until,
    },
};

const P384: &[&str] = &["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-384"];
const P521: &[&str] = &["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-521"];

fn store(site: &Site, ca: &Pair, root: &Pair) {
    site.apply(&tls_secret("own", &ca.pem, &ca.key, &root.pem), &[]).unwrap();
}

#[test]
fn any_subject_and_any_curve_issue() {
    let site = Site::install("config: {ca: {secretName: own}}");
    let root = openssl::certificate("/CN=Root", None, &[P256, CA]);
    store(&site, &root, &root);
    let _operator = site.replica(&[]);
    for (index, (subject, options)) in [
        ("/DC=com/DC=example/CN=Directory", [P256, &[]]),
        ("/C=DE/O=Müller/OU=a+OU=b/emailAddress=pki@example.com", [P256, &["-utf8"]]),
        ("/CN=P-521", [P521, &["-sha512"]]),
        ("/CN=P-521", [P521, &["-sha256"]]),
        ("/CN=P-384", [P384, &["-sha512"]]),
        ("/CN=Ed25519", [&["-newkey", "ed25519"], &[]]),
    ]
    .into_iter()
    .enumerate()
    {
        let options = [options[0], options[1], CA];
        let root = openssl::certificate(&format!("{subject}/L=Root"), None, &options);
        let ca = openssl::certificate(subject, Some(&root), &options);
        store(&site, &ca, &root);
        site.end_wait("switch-at");
        site.end_wait("retire-at");
        until("the new root", || site.bundle("shop") == root.pem);
        let pod = LocalPod::create(&site, &pod(&format!("web-{index}"), "web.shop.svc"));
        pod.bootstrap().unwrap();
        let chain = pod.certs.read("site.crt");
        openssl::verify(&chain, &root.pem).unwrap();
        let name = |field, pem| {
            openssl::filter(&["x509", "-noout", field, "-nameopt", "dump_all,dump_der,sep_comma_plus"], pem)
        };
        assert_eq!(
            name("-issuer", &chain).strip_prefix("issuer"),
            name("-subject", &ca.pem).strip_prefix("subject")
        );
    }
}

#[test]
fn name_constraints_are_respected_and_an_unfit_ca_is_not_adopted() {
    let site = Site::install("config: {namePolicy: open, ca: {secretName: own}}");
    let root = openssl::certificate("/CN=Root", None, &[P256, CA]);
    let with_extension =
        |extension| openssl::certificate("/CN=Issuing", Some(&root), &[P256, CA, &["-addext", extension]]);
    let good = with_extension(
        "nameConstraints=critical,permitted;DNS:svc,permitted;DNS:cluster.local,permitted;URI:cluster.local",
    );
    store(&site, &good, &root);
    let operator = site.replica(&[]);
    let assert_issues = |name| {
        let pod = LocalPod::create(
            &site,
            &annotated(pod(name, "web.shop.svc"), &[("gatehouse.dev/spiffe", "true")]),
        );
        pod.bootstrap().unwrap();
        assert!(pod.certs.read("site.crt").ends_with(&good.pem));
        openssl::verify(&pod.certs.read("site.crt"), &root.pem).unwrap();
    };
    assert_issues("first");
    let outside = annotated(pod("outside", "web.shop.svc"), &[("autocert.step.sm/sans", "example.com")]);
    let admit = || site.dry_run(&at("shop", "pods"), &outside);
    await_refusal(&["`example.com` is outside the CA's name constraints", "`svc`, `cluster.local`"], admit);

    for (extension, cause) in [
        ("extendedKeyUsage=serverAuth", "lacks `serverAuth` or `clientAuth`"),
        ("nameConstraints=critical,excluded;IP:127.0.0.0/255.0.0.0", "no pod could reach the operator"),
        ("1.2.3.4=critical,ASN1:NULL", "has the critical extension 1.2.3.4"),
    ] {
        store(&site, &with_extension(extension), &root);
        operator.await_log(&[cause, "The last valid CA stays in use"]);
    }
    assert_issues("second");

    store(&site, &root, &root);
    eventually("the constraints to go", admit);
}
