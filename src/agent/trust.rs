//! The agent for a `trust-only` pod that needs something the kubelet can't do, such as PKCS#12 or a reload.

use backon::{ConstantBuilder, Retryable};
use tokio::time::{Instant, sleep};
use tracing::{info, warn};

use super::{AgentError, Caller, POLL_INTERVAL, Settings, confirm::Confirmer, files, reload};
use crate::pki::Cert;

/// Writes the first roots. In a new namespace the bundle can take a minute to appear, so the operator is the fallback.
pub async fn first_roots(settings: &Settings) -> Result<(), AgentError> {
    if files::load_roots(&settings.dir, &settings.layout).is_some() {
        return Ok(());
    }
    let fetch = async || match settings.bundle() {
        roots if roots.is_empty() => Caller { settings, current: None }.roots().await,
        roots => Ok(roots),
    };
    let deadline = Instant::now() + settings.patience;
    let roots = fetch.retry(ConstantBuilder::new().without_max_times()).when(|_| Instant::now() < deadline);
    write(settings, &roots.await?)
}

pub async fn follow(settings: &Settings) -> Result<(), AgentError> {
    first_roots(settings).await?;
    let (mut must_reload, mut confirmer) = (false, Confirmer::default());
    loop {
        let roots = settings.bundle();
        if !roots.is_empty() && files::load_roots(&settings.dir, &settings.layout).as_ref() != Some(&roots) {
            write(settings, &roots)?;
            must_reload = true;
        }
        if must_reload {
            let told = reload::notify(settings, None).await;
            must_reload = told.inspect_err(|error| warn!("can't tell the app to reload: {error}")).is_err();
        }
        if !must_reload {
            confirmer.update(&Caller { settings, current: None }, &roots, None).await;
        }
        sleep(POLL_INTERVAL).await;
    }
}

fn write(settings: &Settings, roots: &[Cert]) -> Result<(), AgentError> {
    settings.write(&settings.layout.trust_files(roots)?)?;
    info!(count = roots.len(), "wrote the roots");
    Ok(())
}
