//! The keys of the annotations that Gatehouse reads and writes.

pub const PREFIXES: [&str; 2] = ["autocert.step.sm/", "gatehouse.dev/"];

pub const NAME: &str = "autocert.step.sm/name";
pub const SANS: &str = "autocert.step.sm/sans";
pub const DURATION: &str = "autocert.step.sm/duration";
pub const INIT_FIRST: &str = "autocert.step.sm/init-first";
pub const BOOTSTRAPPER_ONLY: &str = "autocert.step.sm/bootstrapper-only";
pub const OWNER: &str = "autocert.step.sm/owner";
pub const MODE: &str = "autocert.step.sm/mode";
pub const STATUS: &str = "autocert.step.sm/status";
pub const SPIFFE: &str = "gatehouse.dev/spiffe";
pub const KEY_TYPE: &str = "gatehouse.dev/key-type";
pub const FORMATS: &str = "gatehouse.dev/formats";
pub const PKCS12_PASSWORD: &str = "gatehouse.dev/pkcs12-password";
pub const PKCS12_ALIAS: &str = "gatehouse.dev/pkcs12-alias";
pub const CERT_FILE: &str = "gatehouse.dev/cert-file";
pub const KEY_FILE: &str = "gatehouse.dev/key-file";
pub const ROOTS_FILE: &str = "gatehouse.dev/roots-file";
pub const TRUST_ONLY: &str = "gatehouse.dev/trust-only";
pub const MOUNT_PATH: &str = "gatehouse.dev/mount-path";
pub const CONTAINERS: &str = "gatehouse.dev/containers";
pub const RELOAD_PROCESS: &str = "gatehouse.dev/reload-process";
pub const RELOAD_SIGNAL: &str = "gatehouse.dev/reload-signal";
pub const RELOAD_URL: &str = "gatehouse.dev/reload-url";
pub const VERIFY_PORT: &str = "gatehouse.dev/verify-port";
pub const AGENT_RESOURCES: &str = "gatehouse.dev/agent-resources";
pub const ENROLLMENT: &str = "gatehouse.dev/enrollment";
pub const VOLUME: &str = "gatehouse.dev/volume";
pub const RENEW: &str = "gatehouse.dev/renew";
pub const CERTIFICATE: &str = "gatehouse.dev/certificate";
pub const LAST_FAILURE: &str = "gatehouse.dev/last-failure";
pub const CONFIRMED: &str = "gatehouse.dev/confirmed";
/// This annotation goes on a Service.
pub const SECRET: &str = "gatehouse.dev/secret";
/// These two go on a Secret.
pub const USAGES: &str = "gatehouse.dev/usages";
pub const SUBJECT: &str = "gatehouse.dev/subject";
/// This annotation goes on a webhook configuration, a CRD or an APIService, or on a Secret that one depends on.
pub const INJECT_CA: &str = "gatehouse.dev/inject-ca";
/// Where cert-manager is asked for the same, by Certificate and by Secret.
pub const CERT_MANAGER_INJECT_CA: [&str; 2] =
    ["cert-manager.io/inject-ca-from", "cert-manager.io/inject-ca-from-secret"];

/// A change to one of these calls for a new certificate.
pub const REQUEST: [&str; 5] = [NAME, SANS, DURATION, SPIFFE, RENEW];

/// These annotations say how to deliver the certificate, and not what is in it.
pub const DELIVERY: [&str; 14] = [
    CERT_FILE,
    KEY_FILE,
    ROOTS_FILE,
    OWNER,
    MODE,
    KEY_TYPE,
    FORMATS,
    MOUNT_PATH,
    CONTAINERS,
    RELOAD_PROCESS,
    RELOAD_URL,
    VERIFY_PORT,
    AGENT_RESOURCES,
    ENROLLMENT,
];

pub const ALL: [&str; 34] = [
    NAME,
    SANS,
    DURATION,
    INIT_FIRST,
    BOOTSTRAPPER_ONLY,
    OWNER,
    MODE,
    STATUS,
    SPIFFE,
    KEY_TYPE,
    FORMATS,
    PKCS12_PASSWORD,
    PKCS12_ALIAS,
    CERT_FILE,
    KEY_FILE,
    ROOTS_FILE,
    TRUST_ONLY,
    MOUNT_PATH,
    CONTAINERS,
    RELOAD_PROCESS,
    RELOAD_SIGNAL,
    RELOAD_URL,
    VERIFY_PORT,
    AGENT_RESOURCES,
    ENROLLMENT,
    VOLUME,
    RENEW,
    CERTIFICATE,
    LAST_FAILURE,
    CONFIRMED,
    SECRET,
    USAGES,
    SUBJECT,
    INJECT_CA,
];

#[cfg(test)]
mod tests {
    #[test]
    fn the_reference_lists_exactly_these_annotations() {
        let page = include_str!("../../docs/reference/annotations.md");
        let keys = page.lines().filter_map(|row| row.strip_prefix("| `")?.split('`').next());
        let mut documented: Vec<_> = keys
            .filter(|key| key.starts_with("autocert.step.sm/") || key.starts_with("gatehouse.dev/"))
            .collect();
        let mut known = super::ALL;
        documented.sort_unstable();
        known.sort_unstable();
        assert_eq!(documented, known);
    }
}
