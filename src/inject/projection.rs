//! The volume that the kubelet fills by itself with the roots, a key that it generates, and our certificate.

use serde_json::{Value, json};

use crate::{
    config::delivery::Format,
    files,
    wellknown::{BUNDLE_CONFIG_MAP, BUNDLE_KEY, SIGNER},
    workload::pod::{PodOptions, Projection},
};

/// Builds the volume as JSON, since the types of the oldest Kubernetes that we build for have no `podCertificate`.
pub fn volume(name: &str, request: Option<Projection>, options: &PodOptions<'_>) -> Value {
    // Projecting the ClusterTrustBundle would take two more feature gates.
    let roots =
        json!({"name": BUNDLE_CONFIG_MAP, "items": [{"key": BUNDLE_KEY, "path": options.names.roots}]});
    let certificate = request.map(|request| json!({"podCertificate": certificate(request, options)}));
    let sources: Vec<_> = certificate.into_iter().chain([json!({"configMap": roots})]).collect();
    json!({"name": name, "projected": {"sources": sources}})
}

fn certificate(request: Projection, options: &PodOptions<'_>) -> Value {
    let mut source = json!({
        "signerName": SIGNER,
        "keyType": request.key_type,
        "maxExpirationSeconds": request.max_expiration_seconds,
        "certificateChainPath": options.names.cert,
        "keyPath": options.names.key,
    });
    if options.files.formats.contains(&Format::CombinedPem) {
        source["credentialBundlePath"] = files::COMBINED.into();
    }
    source
}
