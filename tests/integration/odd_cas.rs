//! A CA or a root is accepted if OpenSSL, Go and Java all accept it. Otherwise the message names the true cause.

use serde_json::json;

use crate::{
    ca::tls_secret,
    local_pod::LocalPod,
    pod_certificates,
    service_secrets::{entry, service},
    support::{
        Scratch, assert_has, eventually, has,
        judges::{folder, judge},
        kube::{WORKLOAD_CA, annotated, at, pod},
        kubelet::trust_bundle,
        openssl::{self, CA, P256, Pair},
        site::Site,
        text, unbase64, until,
    },
};

const RSA: &[&str] = &["-newkey", "rsa:2048"];
const OWN: &str = "config: {enrollment: serviceAccount, ca: {secretName: own}}";
/// Certificate policies with a link to a CPS, in DER, since `-addext` can't spell that.
const POLICY_WITH_LINK: &str =
    "certificatePolicies=critical,DER:3019301706022a033011300f06082b060105050702011603612e62";

/// What is odd about the root, what is odd about the intermediate, and what Gatehouse says.
type CaCase = (&'static [&'static str], &'static [&'static str], &'static str);

const ACCEPTED: [CaCase; 7] = [
    (&["-sha1"], &[], ""),
    (&["-sigopt", "rsa_padding_mode:pss", "-sigopt", "rsa_pss_saltlen:max"], &[], ""),
    (&["-addext", POLICY_WITH_LINK], &[], ""),
    (&[], &["-sigopt", "rsa_padding_mode:pss", "-sigopt", "rsa_pss_saltlen:digest"], ""),
    (&[], &["-addext", "certificatePolicies=critical,1.2.3.4"], "peers that use rustls reject it"),
    (&[], &["-addext", "inhibitAnyPolicy=critical,0"], "peers that use rustls reject it"),
    (&[], &["-addext", "authorityKeyIdentifier=none"], "lacks an authority key identifier"),
];

const REFUSED: [CaCase; 10] = [
    (&[], &["-sha1"], "is signed with SHA-1"),
    (&[], &["-sigopt", "rsa_padding_mode:pss", "-sigopt", "rsa_pss_saltlen:max"], "is signed with RSA-PSS"),
    (&[], &["-addext", "extendedKeyUsage=anyExtendedKeyUsage"], "has `anyExtendedKeyUsage`"),
    (&["-addext", "extendedKeyUsage=anyExtendedKeyUsage"], &[], "has `anyExtendedKeyUsage`"),
    (&[], &["-addext", POLICY_WITH_LINK], "with a notice or a CPS link"),
    (&[], &["-addext", "policyConstraints=requireExplicitPolicy:0"], "has `requireExplicitPolicy`"),
    (&["-addext", "1.2.3.4=critical,ASN1:NULL"], &[], "has the critical extension 1.2.3.4"),
    (&[], &["-set_serial", "-5"], "has a negative serial number"),
    (&["-set_serial", "-5"], &[], "has a negative serial number"),
    (
        &[],
        &["-addext", "nameConstraints=critical,permitted;otherName:1.3.6.1.4.1.311.20.2.3;UTF8:@a"],
        "such as a UPN",
    ),
];

fn hierarchy(index: usize, (of_root, of_issuing, _): &CaCase) -> (Pair, Pair) {
    let root = openssl::certificate(&format!("/CN=Root {index}"), None, &[RSA, CA, of_root]);
    (openssl::certificate(&format!("/CN=Issuing {index}"), Some(&root), &[P256, CA, of_issuing]), root)
}

fn supply(site: &Site, issuing: &Pair, roots: &str) {
    site.apply(&tls_secret("own", &issuing.pem, &issuing.key, roots), &[]).unwrap();
}

fn files_of_a_pod(site: &Site, name: &str) -> Scratch {
    let pod = LocalPod::create(site, &pod(name, "web.shop.svc"));
    pod.sync_volume();
    let renewer = pod.renewer();
    // The agent has to verify the authority again, and the authority the agent.
    let first = pod.await_certificate("");
    pod.annotate("autocert.step.sm/duration", "2h");
    pod.sync_volume();
    pod.await_certificate(&first);
    drop(renewer);
    folder(&pod.certs.read("site.crt"), &pod.certs.read("site.key"), &pod.certs.read("root.crt"))
}

#[test]
fn what_all_three_accept_issues_with_a_warning_if_others_mind() {
    let (site, mut all) = (Site::install(OWN), Vec::new());
    let mut operator = None;
    for (index, case @ (.., warning)) in ACCEPTED.iter().enumerate() {
        let (issuing, root) = hierarchy(index, case);
        supply(&site, &issuing, &root.pem);
        if operator.is_some() {
            site.end_wait("switch-at");
            site.end_wait("retire-at");
        }
        operator.get_or_insert_with(|| site.replica(&[]));
        until("the new root", || site.bundle("shop") == root.pem);
        all.push(files_of_a_pod(&site, &format!("web-{index}")));
        let status = site.status();
        assert_has(&status, &[warning, "ok       authority"]);
        assert_eq!(status.contains("CA files"), !warning.is_empty(), "{status}");
    }
    site.await_event("gatehouse", "CAFlawed", &["`Issuing 6` lacks", "Python"]);
    for ((.., warning), [others @ .., python]) in ACCEPTED.iter().zip(judge(&Vec::from_iter(&all))) {
        assert_eq!(others, ["ok"; 3], "{warning}");
        assert_eq!(python != "ok", warning.contains("lacks"), "{python}");
    }
}

#[test]
fn what_one_of_them_rejects_is_refused_for_that_cause() {
    let site = Site::install(OWN);
    let good = openssl::certificate("/CN=Good", None, &[P256, CA]);
    supply(&site, &good, &good.pem);
    let (operator, mut all) = (site.replica(&[]), Vec::new());
    for (index, case @ (of_root, _, cause)) in REFUSED.iter().enumerate() {
        let (issuing, root) = hierarchy(index, case);
        supply(&site, &issuing, &root.pem);
        operator.await_log(&[&format!("`{} {index}` ", if of_root.is_empty() { "Issuing" } else { "Root" })]);
        site.await_event("gatehouse", "CAUnusable", &[&format!(" {index}` "), cause]);
        let names = [
            "-addext",
            "subjectAltName=DNS:web.shop.svc",
            "-addext",
            "extendedKeyUsage=serverAuth,clientAuth",
        ];
        let leaf = openssl::certificate("/CN=web", Some(&issuing), &[P256, &names]);
        all.push(folder(&(leaf.pem + &issuing.pem), &leaf.key, &root.pem));
    }
    assert_eq!(site.bundle("shop"), good.pem);
    for ((.., cause), [others @ .., _]) in REFUSED.iter().zip(judge(&Vec::from_iter(&all))) {
        assert_ne!(others, ["ok"; 3], "nobody rejects a CA that {cause}");
    }
}

#[test]
fn a_flaw_that_an_earlier_release_let_through_is_a_warning_and_a_cut_file_withdraws_no_root() {
    let site = Site::install(OWN);
    let [root, partner] =
        ["/CN=Root", "/CN=Partner"].map(|name| openssl::certificate(name, None, &[P256, CA]));
    let policy = openssl::certificate("/CN=Policy", Some(&root), &[P256, CA]);
    let [first, renewed] = [(); 2].map(|()| openssl::certificate("/CN=Issuing", Some(&policy), &[P256, CA]));
    let missing = "the certificate that signed `Policy` is missing";
    supply(&site, &first, &policy.pem);
    site.launch(&[]).assert_fails_with(&["is not a usable CA", missing]);

    let held =
        json!({"source": {"supplied": "own"}, "key": first.key, "chain": [first.pem], "roots": [policy.pem]});
    let stored = json!({"format": "2", "signer.json": json!({"key": held}).to_string()});
    site.create(
        &at("gatehouse", "secrets"),
        &json!({"metadata": {"name": "gatehouse-ca"}, "stringData": stored}),
    )
    .unwrap();
    let _operator = site.replica(&[]);
    site.await_status(&["warning  CA files", missing]);
    supply(&site, &renewed, &policy.pem);
    let signer = || unbase64(&site.get(WORKLOAD_CA).unwrap()["data"]["signer.json"]);
    until("the renewal", || signer().contains(&json!(renewed.pem).to_string()));

    let whole = [&*policy.pem, &root.pem, &partner.pem].concat();
    supply(&site, &renewed, &whole);
    site.end_wait("switch-at");
    site.end_wait("retire-at");
    until("the real root", || site.bundle("shop") == root.pem.clone() + &partner.pem);
    assert!(!site.status().contains("CA files"));
    supply(&site, &renewed, &whole[..whole.len() - 100]);
    site.await_status(&["ca.crt is cut off", "no rotation is under way"]);
    assert_eq!(site.bundle("shop"), root.pem + &partner.pem);
}

#[test]
fn one_bad_root_spoils_nothing() {
    let (site, _operator) = pod_certificates::start("config: {trust: {configMap: others}}");
    let own = site.bundle("shop");
    let root = |name: &str, odd: &[&str]| {
        openssl::certificate(name, None, &[CA, if odd.contains(&"-newkey") { &[] } else { P256 }, odd]).pem
    };
    let with_settings = |pem: &str, settings: &[&str]| {
        openssl::filter(&[&["x509", "-setalias", "it"], settings].concat(), pem)
    };
    let [plain, first, second] = ["/CN=Plain", "/CN=First", "/CN=Second"].map(|name| root(name, &[]));
    let bad = [
        (root("/CN=Negative", &["-set_serial", "-42"]), "`Negative` has a negative serial number"),
        (root("/", &[]), "has an empty subject"),
        (
            root("/CN=Curve", &["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:brainpoolP256r1"]),
            "`Curve` has a key on a curve",
        ),
        (
            with_settings(&root("/CN=Mail", &[]), &["-addtrust", "emailProtection"]),
            "`Mail` has trust settings",
        ),
        (
            with_settings(&root("/CN=Rejected", &[]), &["-addreject", "serverAuth"]),
            "`Rejected` has trust settings",
        ),
    ];
    let mixed: String = bad
        .iter()
        .map(|(pem, _)| pem.as_str())
        .chain([&*with_settings(&plain, &["-addtrust", "serverAuth"])])
        .collect();
    let both = first.clone() + &second;
    let map = json!({"metadata": {"name": "others"}, "data": {"a": mixed, "b": both}});
    site.create(&at("gatehouse", "configmaps"), &map).unwrap();

    let wanted = [&*own, &plain, &both].concat();
    let anchors = || text(&site.await_object(&trust_bundle())["spec"]["trustBundle"]).to_owned();
    until("the good roots", || site.bundle("shop") == wanted && anchors() == wanted);
    assert_has(site.gatehouse(&["status"]).unwrap_err(), &bad.each_ref().map(|(_, why)| *why));
    site.await_event("gatehouse", "AdditionalRootsUnusable", &["entry `a`", "is left out", bad[0].1]);

    // Go can't read a URI constraint that is an address, and only the API server says so.
    let unforeseen = root("/CN=Unforeseen", &["-addext", "nameConstraints=permitted;URI:10.0.0.1"]);
    let (others, third) = (at("gatehouse", "configmaps/others"), root("/CN=Third", &[]));
    site.patch(&others, &json!({"data": {"a": plain, "c": unforeseen + &third}})).unwrap();
    until("the root after it", || anchors() == wanted.clone() + &third);
    site.await_event("gatehouse", "TrustBundleFailed", &["`Unforeseen` is left out"]);
    site.await_status(&["warning  additional roots", "the ClusterTrustBundle lacks some"]);

    site.patch(&others, &json!({"data": {"c": null}})).unwrap();
    until("the withdrawal", || site.bundle("shop") == wanted);
    site.patch(&others, &json!({"data": {"b": both[..both.len() - 100], "c": third}})).unwrap();
    until("no withdrawal", || site.bundle("shop") == wanted.clone() + &third);
    eventually("status", || {
        has(site.status(), &["FAILED   additional roots", "entry `b` of ConfigMap `others` is cut off"])
    });
}

#[test]
fn a_bad_root_that_pods_trust_already_stays_except_where_it_would_spoil_the_rest() {
    let (site, operator) = Site::start("");
    let (own, nameless) = (site.bundle("shop"), openssl::certificate("/", None, &[P256, CA]).pem);
    let as_published = json!({"data": {"ca.crt": own.clone() + &nameless, "additional.crt": nameless}});
    site.bundle("gatehouse");
    operator.stop();
    site.patch(&at("gatehouse", "configmaps/gatehouse-ca-bundle"), &as_published).unwrap();
    site.upgrade(&json!({"config": {"trust": {"additionalRoots": [nameless]}}}).to_string());
    let _operator = site.replica(&[]);
    site.await_status(&["warning  additional roots", "stays published", "has an empty subject"]);
    site.create(
        &at("shop", "services"),
        &annotated(service("web", "web-tls"), &[("gatehouse.dev/formats", "pkcs12")]),
    )
    .unwrap();
    assert_eq!(entry(&site, "web-tls", "ca.crt"), own + &nameless);
    let files = Scratch::of_secret(&site.get(&at("shop", "secrets/web-tls")).unwrap());
    assert_eq!(judge(&[&files])[0][2], "ok");
}

#[test]
fn a_version_1_root_signs_and_the_retired_root_does_not_stay_in_the_cluster_trust_bundle() {
    let (site, first) = (Site::install(OWN), openssl::certificate("/CN=First", None, &[P256, CA]));
    site.plane.command("serve-pod-certificates");
    supply(&site, &first, &first.pem);
    let _operator = site.replica(&[]);
    site.await_object(&trust_bundle());
    let (dir, request) = (Scratch::new(), openssl::request("/CN=Ancient", &[P256]));
    let pem = openssl::filter(
        &["x509", "-req", "-signkey", &dir.write("key", &request.key), "-days", "30"],
        &request.pem,
    );
    let root = Pair { pem, ..request };
    supply(&site, &openssl::certificate("/CN=Issuing", Some(&root), &[P256, CA]), &root.pem);
    site.end_wait("switch-at");
    site.end_wait("retire-at");
    site.await_gone(&trust_bundle());
    site.await_status(&["warning  CA files", "`Ancient` is a version 1 certificate"]);
    assert_eq!(judge(&[&files_of_a_pod(&site, "web")])[0][..3], ["ok"; 3]);
}
