//! What is read of each kind of object that a team can write. Nothing else of such an object reaches memory, except
//! that the CLI reads whole pods, a page at a time.

use std::sync::LazyLock;

use super::shape::{ANY, SHORT, Shape};
use crate::{
    files,
    policy::{csr, csr_delivery, webhooks::INSTALLATION_ANNOTATION},
    wellknown::{
        ENABLED_LABEL, ISSUE_LABEL, PEM_KEYS, SERVICE_SECRET_LABEL, SHORT_KEYS, SIGNER,
        TOKEN_EXPIRY_ANNOTATION, TOKEN_ID_LABEL,
    },
    workload::{
        annotations, pod, record,
        secret::{self, NAMES, dependents, request, service, takeover},
    },
};

const LABELS: &str = "metadata.labels";
const ANNOTATIONS: &str = "metadata.annotations";
/// This leaves room for an annotation that holds a name, and spaces around it.
const NAME: usize = 1 << 10;
/// The API server's own limit is lower. Only for objects that are read one at a time.
const WHOLE: usize = 8 << 20;
/// This fits a chain or a CSR in base64, with the most SANs that a certificate may have.
const PEM: usize = csr::MAX_REQUEST / 3 * 4;
/// This fits the base64 of a public key, or of a CSR with no names. RSA-8192 takes under 3 KiB.
const PUBLIC_KEY: usize = 4 << 10;
/// Real objects have a few conditions, owners or limits.
const FEW: usize = 16;

/// Declares a shape by what it keeps beside the object's identity.
macro_rules! shapes {
    ($($(#[$doc:meta])* $name:ident = $add:expr;)*) => {
        $($(#[$doc])* pub static $name: LazyLock<Shape> = LazyLock::new(|| of_object($add));)*
    };
}

shapes! {
    IDENTITY = |shape| shape;

    NAMESPACE = |shape| shape.keep(LABELS, &[ENABLED_LABEL.0], SHORT);

    /// What a pod's certificate depends on.
    POD = |shape| {
        use annotations::{DURATION, NAME as COMMON_NAME, SANS, SPIFFE, TRUST_ONLY, VOLUME};
        let shape = record(shape).keep(LABELS, &[TOKEN_ID_LABEL], SHORT).keep(ANNOTATIONS, &[SANS], PEM);
        let shape = shape.keep(ANNOTATIONS, &[COMMON_NAME, DURATION, SPIFFE, TRUST_ONLY, VOLUME], 4 * NAME);
        let shape = shape.keep("spec", &["serviceAccountName", "nodeName", "hostname", "hostNetwork"], SHORT);
        let shape = shape.keep("status", &["phase"], SHORT).keep("status.podIPs", &["ip"], SHORT);
        let shape = shape.count("status.podIPs", FEW).count("spec.volumes", pod::object::MAX_VOLUMES);
        let shape = shape.count("spec.volumes.projected.sources", 4 * FEW);
        shape.keep("spec.volumes.projected.sources.podCertificate", &["signerName"], SIGNER.len() + 1)
    };

    /// How a pod gets our roots and certificates, how far it has followed a change, and whether it can be evicted.
    CONSUMER = |shape| {
        use annotations::{RELOAD_URL, RENEW, STATUS, TRUST_ONLY, VERIFY_PORT};
        let shape = record(shape).keep(ANNOTATIONS, &[RELOAD_URL, RENEW, STATUS, TRUST_ONLY, VERIFY_PORT], 64);
        let shape = shape.keep("metadata.ownerReferences", &["kind", "uid", "controller"], 64).count("metadata.ownerReferences", FEW);
        let shape = shape.keep("status", &["startTime"], 64).keep("status.conditions", &["type", "status"], 32);
        let shape = shape.count("status.conditions", 2 * FEW).count("spec.volumes", 8 * FEW);
        let shape = shape.keep("spec.volumes.secret", &["secretName"], SHORT).keep("spec.volumes.configMap", &["name"], 32);
        shape
            .keep("spec.initContainers", &["restartPolicy"], 16)
            .keep("spec.initContainers.volumeMounts", &["mountPath"], 32)
            .count("spec.initContainers", 4 * FEW)
            .count("spec.initContainers.volumeMounts", FEW)
            .count("spec.volumes.projected.sources", FEW / 2)
            .keep("spec.volumes.projected.sources.secret", &["name"], SHORT)
            .keep("spec.volumes.projected.sources.configMap", &["name"], 32)
            .keep("spec.volumes.projected.sources.podCertificate", &["signerName"], 32)
            .keep("spec.volumes.projected.sources.clusterTrustBundle", &["name", "signerName"], 32)
            .keep("spec.volumes.projected.sources.downwardAPI.items", &["path"], 32)
            .count("spec.volumes.projected.sources.downwardAPI.items", 1)
    };

    /// A trust bundle, for comparing it with what it should be.
    BUNDLE_DIGESTS = |shape| shape.digests("data", &PEM_KEYS).keep("data", &SHORT_KEYS, 2 * NAME);

    BUNDLE = |shape| shape.keep("data", &PEM_KEYS, WHOLE).keep("data", &SHORT_KEYS, 2 * NAME);

    /// Whether a Service asks for a Secret.
    SERVICE_SUMMARY = |shape| shape.keep(ANNOTATIONS, &[annotations::SECRET], NAME);

    SERVICE = |shape| shape.keep(ANNOTATIONS, &service::USED, WHOLE).keep("spec", &["clusterIP"], SHORT);

    SERVICE_ADDRESSES = |shape| shape.count("spec.clusterIPs", FEW);

    /// Whose a Secret is.
    SECRET_OWNER = owner;

    /// The record on a pod or a Secret.
    RECORD = |shape| record(owner(shape)).keep(ANNOTATIONS, &[takeover::PROGRESS, takeover::UNTIL], 64);

    SECRET_CHAIN = |shape| shape.keep("data", &[NAMES.cert], PEM);

    /// What a Secret that may be anybody's serves and trusts.
    SECRET_CERTIFICATES = |shape| {
        // A bundle of all public roots fits.
        let shape = shape.keep("data", &[NAMES.cert], PEM).keep("data", &[NAMES.roots], 384 * NAME);
        shape.keep(ANNOTATIONS, &[annotations::CERTIFICATE, takeover::UNTIL], 64)
    };

    /// A Secret that is kept renewed.
    TLS_SECRET = |shape| {
        let shape = writable_secret(record(owner(shape))).keep(ANNOTATIONS, &request::USED, WHOLE);
        let shape = shape.keep(ANNOTATIONS, &[secret::CHECKSUMS, takeover::UNTIL], NAME);
        let shape = shape.keep(ANNOTATIONS, &[takeover::PROGRESS], 8 * NAME).keep("data", &dependents::OTHER_FORMATS, 4);
        let shape = shape.keep("", &["immutable"], SHORT).keep("data", &[NAMES.cert, NAMES.key], PEM);
        shape.keep("data", &[NAMES.roots], WHOLE).keep("data", &files::OF_FORMATS, WHOLE)
    };

    TOKEN_SECRET = |shape| {
        shape.keep(LABELS, &[TOKEN_ID_LABEL], SHORT).keep(ANNOTATIONS, &[TOKEN_EXPIRY_ANNOTATION], SHORT)
    };

    /// The Secret that a CSR's certificate is delivered to, or that holds its key.
    CSR_SECRET = |shape| {
        let shape = writable_secret(shape).keep(LABELS, &[csr::KIND_LABEL.0], SHORT);
        shape.keep(ANNOTATIONS, &[csr_delivery::KEY_ORIGIN], SHORT).keep("data", &csr_delivery::ENTRIES, WHOLE)
    };

    CSR = |shape| {
        let shape = conditions(shape, 16 << 10).keep(ANNOTATIONS, &csr::ANNOTATIONS, NAME);
        let shape = shape.keep("spec", &["request"], PEM).keep("status", &["certificate"], 2 * PEM);
        let shape = shape.keep("spec", &["signerName", "expirationSeconds"], NAME).count("spec.usages", 2 * FEW);
        // The API server fills these in from the author's credentials, and an access review needs all of them.
        let shape = shape.keep("spec", &["username", "uid", "groups"], WHOLE).keep("spec.extra", &[ANY], WHOLE);
        shape.count("spec.groups", usize::MAX).count("spec.extra", usize::MAX).count("spec.extra.*", usize::MAX)
    };

    POD_CERTIFICATE_REQUEST = |shape| {
        let names = ["podName", "podUID", "serviceAccountName", "nodeName", "maxExpirationSeconds"];
        let shape = conditions(shape, SHORT).keep("spec", &names, SHORT);
        let shape = shape.keep("spec", &["pkixPublicKey", "stubPKCS10Request"], PUBLIC_KEY);
        // One key is enough to deny the request.
        shape.keep("spec.unverifiedUserAnnotations", &[ANY], 0).count("spec.unverifiedUserAnnotations", 1)
    };

    LIMIT_RANGE = |shape| {
        let amounts = ["spec.limits.min", "spec.limits.max", "spec.limits.default", "spec.limits.maxLimitRequestRatio"];
        let shape = shape.keep("spec.limits", &["type"], SHORT).count("spec.limits", FEW);
        amounts.into_iter().fold(shape, |shape, path| shape.keep(path, &["cpu", "memory", "ephemeral-storage"], 32))
    };

    EVENT = |shape| shape.keep("", &["eventTime", "lastTimestamp", "reason"], SHORT).keep("", &["message"], 16 << 10);

    /// Whether a webhook configuration, a CRD or an APIService asks for our roots.
    CA_INJECTION = |shape| {
        let shape = shape.keep(ANNOTATIONS, &[annotations::INJECT_CA, INSTALLATION_ANNOTATION], NAME);
        shape.keep(ANNOTATIONS, &annotations::CERT_MANAGER_INJECT_CA, SHORT)
    };

    /// The `caBundle` fields of such an object, whom each is for, and who has written to the object.
    CA_BUNDLES = |shape| {
        let places = ["webhooks.clientConfig", "spec.conversion.webhook.clientConfig", "spec"];
        let shape = places.into_iter().fold(shape, |shape, path| shape.keep(path, &["caBundle", "url"], WHOLE));
        let services = ["webhooks.clientConfig.service", "spec.conversion.webhook.clientConfig.service", "spec.service"];
        let shape = services.into_iter().fold(shape, |shape, path| shape.keep(path, &["namespace", "name"], SHORT));
        let shape = shape.keep("metadata.managedFields", &["manager"], SHORT).count("metadata.managedFields", 4 * FEW);
        shape.count("webhooks", usize::MAX).keep("spec", &["insecureSkipTLSVerify"], SHORT)
    };
}

fn of_object(add: fn(Shape) -> Shape) -> Shape {
    let identity = ["namespace", "name", "uid", "resourceVersion", "creationTimestamp", "deletionTimestamp"];
    add(Shape::default().keep("metadata", &identity, SHORT)).in_any_answer()
}

fn owner(shape: Shape) -> Shape {
    let shape = shape.keep(LABELS, &[SERVICE_SECRET_LABEL, ISSUE_LABEL, csr::KIND_LABEL.0], SHORT);
    let shape =
        shape.keep(ANNOTATIONS, &[secret::SERVICE, secret::CSR, annotations::NAME, annotations::SANS], SHORT);
    shape.keep(ANNOTATIONS, &[secret::WRITTEN_AS], NAME)
}

/// The limits allow for the escapes of JSON inside JSON.
fn record(shape: Shape) -> Shape {
    let shape = shape.keep(ANNOTATIONS, &[annotations::CERTIFICATE], record::MAX_ISSUED + NAME);
    let shape = shape.keep(ANNOTATIONS, &[annotations::CONFIRMED], record::MAX_CONFIRMED + NAME);
    shape.keep(ANNOTATIONS, &[annotations::LAST_FAILURE], record::MAX_FAILURE + NAME)
}

fn writable_secret(shape: Shape) -> Shape {
    let owner = ["apiVersion", "kind", "name", "uid", "controller", "blockOwnerDeletion"];
    let shape =
        shape.keep("metadata.ownerReferences", &owner, NAME).count("metadata.ownerReferences", 4 * FEW);
    shape.keep("", &["type"], SHORT)
}

fn conditions(shape: Shape, max_message: usize) -> Shape {
    let short = ["type", "status", "reason", "lastUpdateTime", "lastTransitionTime"];
    let shape = shape.keep("status.conditions", &short, SHORT).count("status.conditions", FEW);
    shape.keep("status.conditions", &["message"], max_message)
}
