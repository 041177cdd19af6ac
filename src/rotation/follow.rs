//! Turns each state of the CA into an issuer, and stays connected to step-ca while that signs.

use std::{convert::Infallible, sync::Arc, time::Duration};

use tokio::sync::watch;

use crate::{
    ca::{Ca, CaSigner},
    cluster::events::Events,
    issuer::{Issuer, step_ca::StepCa},
    pki,
};

const CHECK_INTERVAL: Duration = Duration::from_secs(30);
const RETRY_INTERVAL: Duration = Duration::from_secs(3);

/// The issuer to start with. It has its roots at once, but with step-ca it can sign only after [`follow`] has
/// found the provisioner's key.
pub fn first(ca: &Ca) -> Result<watch::Sender<Arc<Issuer>>, pki::Error> {
    let step_ca =
        if let CaSigner::StepCa(access) = &ca.signer { StepCa::new(access, None).ok() } else { None };
    Ok(watch::Sender::new(Issuer::new(ca, step_ca)?.into()))
}

pub async fn follow(
    mut states: watch::Receiver<Ca>,
    live: watch::Sender<Arc<Issuer>>,
    events: Events,
) -> Infallible {
    let (mut step_ca, mut last_outcome) = (None, None);
    loop {
        let (ca, is_new_state) = {
            let state = states.borrow_and_update();
            (state.clone(), state.has_changed())
        };
        let outcome = connect(&ca, &mut step_ca).await;
        // A new failure also publishes a new issuer, which tells its callers why it can't sign.
        let is_new_outcome =
            outcome == Some(Ok(true)) || matches!(outcome, Some(Err(_))) && outcome != last_outcome;
        if is_new_state || is_new_outcome {
            match Issuer::new(&ca, step_ca.clone()) {
                Ok(issuer) => drop(live.send_replace(issuer.into())),
                Err(error) => {
                    events.warning("CAUnusable", &format!("{error}. The last valid CA stays in use")).await;
                }
            }
        }

        let pause = match &outcome {
            None => Duration::MAX,
            Some(Ok(is_new_key)) => {
                if *is_new_key || matches!(last_outcome, Some(Err(_))) {
                    events
                        .normal("StepCAConnected", &format!("found the provisioner's key of {}", ca.signer))
                        .await;
                }
                CHECK_INTERVAL
            }
            Some(Err(why)) => {
                events.warning("StepCAUnavailable", why).await;
                RETRY_INTERVAL
            }
        };
        last_outcome = outcome;
        match tokio::time::timeout(pause, states.changed()).await {
            Ok(Ok(())) => states.mark_changed(),
            Ok(Err(_)) => return std::future::pending().await,
            Err(_) => {}
        }
    }
}

/// `None` unless step-ca is the signer. Otherwise, whether the provisioner's key has changed, or the error message.
async fn connect(ca: &Ca, step_ca: &mut Option<StepCa>) -> Option<Result<bool, String>> {
    let (before, CaSigner::StepCa(access)) = (step_ca.take(), &ca.signer) else { return None };
    Some(match StepCa::new(access, before) {
        Ok(client) => step_ca.insert(client).connect(access).await.map_err(|error| error.to_string()),
        Err(error) => Err(error.to_string()),
    })
}
