//! An intermediate from an offline root, and who counts as one of ours under a shared root.

use crate::{
    ca::tls_secret,
    local_pod::LocalPod,
    support::{
        Scratch, assert_has,
        authority::chain,
        eventually, has,
        kube::{WORKLOAD_CA, assert_refused, at, pod},
        openssl::{self, CA, P256, Pair},
        site::Site,
        text, until,
    },
};

const INTERMEDIATE: &str = "basicConstraints = critical,CA:TRUE,pathlen:0\nkeyUsage = critical,keyCertSign";

fn request(site: &Site) -> String {
    site.gatehouse(&["ca", "request"]).unwrap()
}

/// Returns the intermediate.
pub fn import_under(site: &Site, root: &Pair) -> String {
    let signed = openssl::sign_as_ca(&request(site), root, INTERMEDIATE);
    site.gatehouse(&["ca", "import", &Scratch::new().write("chain", root.pem.clone() + &signed)]).unwrap();
    signed
}

#[test]
fn takes_the_chain_as_other_cas_return_it_and_names_what_is_wrong() {
    let site = Site::install("config: {ca: {imported: true}}");
    let _operator = site.replica(&[]);
    eventually("the advice", || {
        has(site.gatehouse(&["status"]).unwrap_err(), &["there is no CA yet", "gatehouse ca request"])
    });
    assert_refused(site.get(&at("shop", "configmaps/gatehouse-ca-bundle")), 404, &["not found"]);
    let csr = request(&site);
    assert_has(
        openssl::filter(&["req", "-verify", "-noout", "-text"], &csr),
        &["CA:TRUE, pathlen:0", "Certificate Sign"],
    );
    assert_eq!(request(&site), csr);

    let (dir, root) = (Scratch::new(), openssl::certificate("/CN=Root", None, &[P256, CA]));
    let policy_ca = openssl::certificate("/CN=Policy", Some(&root), &[&["-newkey", "rsa:2048"], CA]);
    let above = format!("{}{}", root.pem, policy_ca.pem);
    let sign = |extension: &str| openssl::sign_as_ca(&request(&site), &policy_ca, extension);
    for (contents, cause) in [
        (csr, "holds no certificate"),
        (above.clone(), "none of the certificates is for the key of the request"),
        (sign(INTERMEDIATE) + &policy_ca.pem, "the certificate that signed `Policy` is missing"),
        (sign("basicConstraints = CA:FALSE") + &above, "is not a CA"),
        (
            sign(&format!("{INTERMEDIATE}\nextendedKeyUsage = serverAuth")) + &above,
            "lacks `serverAuth` or `clientAuth`",
        ),
    ] {
        assert_has(site.gatehouse(&["ca", "import", &dir.write("chain", contents)]).unwrap_err(), &[cause]);
    }

    let [pod, renewing] = ["web", "renewing"].map(|name| LocalPod::create(&site, &pod(name, "web.shop.svc")));
    let convert = |args: &[&str], input: &str| {
        openssl::filter(&[args, &["-out", &dir.path("converted")]].concat(), input);
        std::fs::read(dir.path("converted")).unwrap()
    };
    let pkcs7 = |form, signed: &str| {
        convert(
            &[
                "crl2pkcs7",
                "-nocrl",
                "-outform",
                form,
                "-certfile",
                &dir.write("all", format!("{above}{signed}")),
            ],
            "",
        )
    };
    let mut earlier: Option<Pair> = None;
    for form in
        ["PEM from Windows", "DER alone", "PKCS#7", "PKCS#7 in DER", "PKCS#7 labeled as a certificate"]
    {
        let signed = sign(INTERMEDIATE);
        let file = match form {
            "PEM from Windows" => {
                format!("\u{feff}{}{signed}{}", root.pem, policy_ca.pem).replace('\n', "\r\n").into()
            }
            "DER alone" => convert(&["x509", "-outform", "DER"], &signed),
            "PKCS#7" => pkcs7("PEM", &signed),
            "PKCS#7 in DER" => pkcs7("DER", &signed),
            _ => String::from_utf8(pkcs7("PEM", &signed)).unwrap().replace(" PKCS7-", " CERTIFICATE-").into(),
        };
        let file = dir.write("chain", file);
        for _ in 0..2 {
            assert_has(site.gatehouse(&["ca", "import", &file]).unwrap(), &["Imported"]);
        }
        let issuing = openssl::filter(&["x509"], &signed);
        let identity = eventually(form, || {
            site.ca()
                .enroll(&pod.enrollment.read("token"))
                .ok()
                .filter(|it| it.pem.ends_with(&format!("{issuing}{}", policy_ca.pem)))
                .ok_or("not yet")
        });
        openssl::verify(&identity.pem, &root.pem).unwrap();
        assert_eq!(site.bundle("shop"), root.pem);
        // A leaf of the intermediate before is still a credential.
        let held =
            earlier.take().unwrap_or_else(|| site.ca().enroll(&renewing.enrollment.read("token")).unwrap());
        earlier = Some(Pair { pem: chain(&site.ca().renew(&held).unwrap()), ..held });
    }
    let notes = site.get(WORKLOAD_CA).unwrap()["metadata"].to_string();
    assert!(!notes.contains("PRIVATE KEY") && !notes.contains("gatehouse.dev/problem\":\""), "{notes}");
}

#[test]
fn a_sibling_issuer_under_the_same_root_cannot_pose_as_a_pod() {
    let root = openssl::certificate("/CN=Root", None, &[P256, CA]);
    let [ours, sibling] =
        ["/CN=Ours", "/CN=Sibling"].map(|name| openssl::certificate(name, Some(&root), &[P256, CA]));
    let site = Site::install("config: {ca: {secretName: own}}");
    let supply = |ca: &Pair| site.apply(&tls_secret("own", &ca.pem, &ca.key, &root.pem), &[]).unwrap();
    supply(&ours);
    let _operator = site.replica(&[]);
    let pod = LocalPod::create(&site, &pod("web", "web.shop.svc"));
    let uid = text(&pod.object["metadata"]["uid"]);
    let claim =
        format!("1.2.840.113556.1.8000.2554.27410.50233.9141.18862.41077.1=ASN1:UTF8String:shop/web/{uid}");
    let forge = |ca: &Pair| {
        let leaf = openssl::certificate(
            "/CN=web",
            Some(ca),
            &[P256, &["-addext", &claim, "-addext", "extendedKeyUsage=clientAuth"]],
        );
        Pair { pem: leaf.pem + &ca.pem, ..leaf }
    };
    // The same certificate from our own key passes, so it is the issuer that makes the difference.
    site.ca().renew(&forge(&ours)).unwrap();
    assert_refused(site.ca().renew(&forge(&sibling)), 0, &["UnknownCA"]);

    supply(&root);
    until("the root to sign", || site.ca().renew(&forge(&root)).is_ok());
    assert_refused(site.ca().renew(&forge(&sibling)), 0, &["UnknownCA"]);
}
