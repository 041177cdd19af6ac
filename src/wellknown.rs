//! Names that users, manifests and more than one part of Gatehouse agree on.

/// A namespace opts in with this label and value.
pub const ENABLED_LABEL: (&str, &str) = ("autocert.step.sm", "enabled");
/// Selects the namespaces that carry [`ENABLED_LABEL`].
pub const ENABLED_SELECTOR: &str = "autocert.step.sm=enabled";

/// A token Secret has this label, with the value `true`.
pub const TOKEN_LABEL: &str = "autocert.step.sm/token";
/// The key of a token Secret that holds the token.
pub const TOKEN_KEY: &str = "token";
/// The expiry of a token Secret. It is an annotation because the collector reads only metadata.
pub const TOKEN_EXPIRY_ANNOTATION: &str = "gatehouse.dev/expires-at";
/// This label ties a pod to its token, because a pod has no UID at admission.
pub const TOKEN_ID_LABEL: &str = "gatehouse.dev/token-id";

/// The trust bundle in each enabled namespace, and in the operator's own.
pub const BUNDLE_CONFIG_MAP: &str = "gatehouse-ca-bundle";
pub const BUNDLE_KEY: &str = "ca.crt";
/// The additional roots, which are trusted but are not the issuer's. [`BUNDLE_KEY`] ends with the same text.
pub const ADDITIONAL_ROOTS_KEY: &str = "additional.crt";
/// The key of the bundle that tells running agents where the authority is now.
pub const AUTHORITY_URL_KEY: &str = "authority-url";
/// The key with the authority's URL for pods that don't use cluster DNS.
pub const AUTHORITY_IP_URL_KEY: &str = "authority-ip-url";
/// The key with step-ca's URL. Its value is empty unless pods may renew at a step-ca.
pub const STEP_CA_URL_KEY: &str = "step-ca-url";
/// The bundle has this key while a new root is being published. It asks agents to report once their app has the roots.
pub const CONFIRM_KEY: &str = "confirm";
pub const PEM_KEYS: [&str; 2] = [BUNDLE_KEY, ADDITIONAL_ROOTS_KEY];
pub const SHORT_KEYS: [&str; 4] = [AUTHORITY_URL_KEY, AUTHORITY_IP_URL_KEY, STEP_CA_URL_KEY, CONFIRM_KEY];
/// The file in the agent's enrollment volume where the kubelet keeps the pod's current annotations.
pub const ANNOTATIONS_FILE: &str = "annotations";
/// A pod that has a record of its certificate has this label, with the value `true`.
pub const RECORDED_LABEL: &str = "gatehouse.dev/has-certificate";

/// A Secret that was made for a Service has this label. Its value says whether a Service still asks for the Secret.
pub const SERVICE_SECRET_LABEL: &str = "gatehouse.dev/service-secret";
pub const RENEWED: &str = "renewed";
pub const RELEASED: &str = "released";
/// With this label and the value `true`, a Secret's owner lets Gatehouse fill it.
pub const ISSUE_LABEL: &str = "gatehouse.dev/issue";

/// The audience of the projected token, which makes it useless against the API server.
pub const AUDIENCE: &str = "gatehouse.dev/authority";
/// This header names the pod that presents a one-time token, so that the authority need not list pods to find it.
pub const POD_HEADER: &str = "gatehouse-pod";

pub const SIGNER: &str = "gatehouse.dev/workload";
/// The ClusterTrustBundle with the roots of [`SIGNER`], if the cluster serves that kind.
pub const CLUSTER_TRUST_BUNDLE: &str = "gatehouse.dev:workload:roots";
pub const FIELD_MANAGER: &str = "gatehouse";

/// Where containers find their certificate, unless they ask for another path.
pub const CERTS_DIR: &str = "/var/run/autocert.step.sm";
/// The name of the certificate volume, unless the config sets another, or the pod already has a volume of that name.
pub const CERTS_VOLUME: &str = "gatehouse-certs";
/// Where the agent, and only the agent, finds its ServiceAccount token and the trust bundle.
pub const ENROLLMENT_DIR: &str = "/var/run/gatehouse.dev";
/// The API server mounts the pod's API token here, in each container that has nothing there.
pub const SERVICE_ACCOUNT_DIR: &str = "/var/run/secrets/kubernetes.io/serviceaccount";

/// The paths in `manifests/webhooks`.
pub mod route {
    pub const PODS: &str = "/mutate";
    pub const WORKLOADS: &str = "/validate/workloads";
    pub const INTERNAL_DOMAIN: &str = "/webhooks/admission/validate-internal-domain";
    pub const NAMESPACES: &str = "/validate/namespaces";
}

/// One installation of Gatehouse. Its Deployment, Service and Lease all have its name.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Installation {
    pub namespace: String,
    pub name: String,
}

impl Installation {
    /// The name by which the cluster reaches its Service.
    pub fn host(&self) -> String {
        format!("{}.{}.svc", self.name, self.namespace)
    }

    pub fn workload_ca_secret(&self) -> String {
        format!("{}-ca", self.name)
    }

    pub fn serving_ca_secret(&self) -> String {
        format!("{}-webhook-tls", self.name)
    }
}

impl std::fmt::Display for Installation {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}/{}", self.namespace, self.name)
    }
}

/// The environment variables through which the webhook configures the agent.
pub mod env {
    pub const CA_URL: &str = "STEP_CA_URL";
    pub const COMMON_NAME: &str = "COMMON_NAME";
    pub const FINGERPRINT: &str = "STEP_FINGERPRINT";
    pub const TOKEN: &str = "STEP_TOKEN";
    pub const NOT_AFTER: &str = "STEP_NOT_AFTER";
    pub const DURATION: &str = "DURATION";
    pub const MODE: &str = "MODE";
    pub const POD_NAME: &str = "POD_NAME";

    pub const AUTHORITY_URL: &str = "GATEHOUSE_AUTHORITY_URL";
    /// The annotations that a copy of the pod needs back, as JSON. The agent doesn't read it.
    pub const REQUEST: &str = "GATEHOUSE_REQUEST";
    pub const DIR: &str = "GATEHOUSE_DIR";
    pub const KEY_TYPE: &str = "GATEHOUSE_KEY_TYPE";
    pub const FORMATS: &str = "GATEHOUSE_FORMATS";
    pub const PKCS12_PASSWORD: &str = "GATEHOUSE_PKCS12_PASSWORD";
    pub const PKCS12_ALIAS: &str = "GATEHOUSE_PKCS12_ALIAS";
    pub const CERT_FILE: &str = "GATEHOUSE_CERT_FILE";
    pub const KEY_FILE: &str = "GATEHOUSE_KEY_FILE";
    pub const ROOTS_FILE: &str = "GATEHOUSE_ROOTS_FILE";
    pub const TRUST_ONLY: &str = "GATEHOUSE_TRUST_ONLY";
    pub const PATIENCE: &str = "GATEHOUSE_PATIENCE";
    pub const POD_IPS: &str = "GATEHOUSE_POD_IPS";
    pub const RELOAD_PROCESS: &str = "GATEHOUSE_RELOAD_PROCESS";
    pub const RELOAD_SIGNAL: &str = "GATEHOUSE_RELOAD_SIGNAL";
    pub const RELOAD_URL: &str = "GATEHOUSE_RELOAD_URL";
    pub const VERIFY_PORT: &str = "GATEHOUSE_VERIFY_PORT";
}

/// Whether `text` can name a namespace or a Service.
pub fn is_dns_label(text: &str) -> bool {
    text.len() <= 63 && !text.contains('.') && is_object_name(text)
}

/// Whether `text` can name a Secret or a pod. Names end up in URLs and selectors, so every name
/// from outside passes through here first.
pub fn is_object_name(text: &str) -> bool {
    let allowed = |c: u8| c.is_ascii_lowercase() || c.is_ascii_digit() || c == b'-';
    text.len() <= 253
        && text.split('.').all(|part| {
            !part.is_empty() && !part.starts_with('-') && !part.ends_with('-') && part.bytes().all(allowed)
        })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_that_would_change_a_url_are_not_object_names() {
        for name in ["", "..", "a/b", "a?b", "a b", "a%2fb", "A", "-a", "a.", "a,b=c"] {
            assert!(!is_object_name(name), "{name}");
        }
        assert!(is_object_name("db.shop-1") && !is_dns_label("db.shop-1"));
    }
}
