//! What the webhook tells the agent, through its environment.

use std::{net::IpAddr, path::PathBuf, time::Duration};

use secrecy::SecretString;

use crate::{
    config::{
        BaseUrl, InvalidValue,
        delivery::{self, LoopbackUrl, Signal},
        duration,
    },
    files::Layout,
    pki::KeyType,
    wellknown::{CERTS_DIR, ENROLLMENT_DIR, env},
};

#[derive(Debug, clap::Args)]
pub struct Settings {
    /// The CA's URL, for enrolling with the one-time token and for renewing with the current certificate
    #[arg(long, env = env::CA_URL)]
    pub(super) ca_url: BaseUrl,
    /// The operator's URL, for enrolling with the ServiceAccount token [default: --ca-url]
    #[arg(long, env = env::AUTHORITY_URL)]
    pub(super) authority_url: Option<BaseUrl>,
    /// The SHA-256 fingerprint of the root certificate, used when the pod has no trust bundle
    #[arg(long, env = env::FINGERPRINT)]
    pub(super) fingerprint: Option<String>,
    /// The one-time token
    #[arg(long, env = env::TOKEN, hide_env_values = true)]
    pub(super) token: Option<SecretString>,
    /// The name of the pod that the one-time token was made for
    #[arg(long, env = env::POD_NAME)]
    pub(super) pod_name: Option<String>,
    /// The certificate lifetime to request with the one-time token
    #[arg(long, env = env::DURATION)]
    pub(super) duration: Option<String>,
    /// The certificate lifetime to request when --duration is empty
    #[arg(long, env = env::NOT_AFTER)]
    pub(super) not_after: Option<String>,
    /// The pod's IP addresses, which the certificate must include if its SANs ask for them
    #[arg(long, env = env::POD_IPS, value_delimiter = ',')]
    pub(super) pod_ips: Vec<IpAddr>,
    /// How long to keep trying to get the first certificate
    #[arg(long, env = env::PATIENCE, default_value = "30s", value_parser = duration::parse)]
    pub(super) patience: Duration,

    /// The directory to write the certificate, key and roots to
    #[arg(long, env = env::DIR, default_value = CERTS_DIR)]
    pub(super) dir: PathBuf,
    /// The directory that holds the ServiceAccount token and the trust bundle
    #[arg(long = "enrolment-dir", env = "GATEHOUSE_ENROLMENT_DIR", default_value = ENROLLMENT_DIR)]
    pub(super) enrollment_dir: PathBuf,
    /// The files' permissions, in octal [default: 0644]
    #[arg(long, env = env::MODE, default_value = "", hide_default_value = true, value_parser = mode)]
    pub(super) mode: u32,
    /// The type of private key to generate
    #[arg(long, env = env::KEY_TYPE, value_enum, default_value_t)]
    pub(super) key_type: KeyType,
    /// Write only the root certificates, without requesting a certificate
    #[arg(long, env = env::TRUST_ONLY)]
    pub(super) trust_only: bool,
    #[command(flatten)]
    pub(super) layout: Layout,

    /// The name of a process to signal when the files change
    #[arg(long, env = env::RELOAD_PROCESS)]
    pub(super) reload_process: Option<String>,
    /// The signal to send to --reload-process
    #[arg(long, env = env::RELOAD_SIGNAL, value_enum, default_value_t)]
    pub(super) reload_signal: Signal,
    /// A URL to POST to when the files change
    #[arg(long, env = env::RELOAD_URL)]
    pub(super) reload_url: Option<LoopbackUrl>,
    /// A port in this pod on which to check that the app serves the current certificate
    #[arg(long, env = env::VERIFY_PORT)]
    pub(super) verify_port: Option<u16>,
}

/// As under autocert, the variable is set but empty when the pod has no preference.
fn mode(text: &str) -> Result<u32, InvalidValue> {
    if text.is_empty() { Ok(0o644) } else { delivery::parse_mode(text) }
}
