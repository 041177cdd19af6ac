//! The public keys with which the API server signs ServiceAccount tokens.

use std::{convert::Infallible, time::Duration};

use jiff::Timestamp;
use kube::Client;
use parking_lot::RwLock;
use tokio::sync::Notify;
use tracing::warn;

use super::ClusterError;
use crate::token::service_account::{BadServiceAccountToken, KeySet, ServiceAccountKeys, Signature};

/// The least time between fetches, since anyone can trigger one with a made-up key ID.
const MIN_INTERVAL: Duration = Duration::from_secs(5);

#[derive(Default)]
pub struct SigningKeys {
    keys: RwLock<ServiceAccountKeys>,
    unknown_key_seen: Notify,
}

impl SigningKeys {
    pub fn check(&self, token: &str) -> Result<Signature, BadServiceAccountToken> {
        let checked = self.keys.read().check(token, Timestamp::now());
        if checked == Ok(Signature::UnknownKey) {
            self.unknown_key_seen.notify_one();
        }
        checked
    }

    /// Fetches the keys at start, and again whenever a token names an unknown one. Keeping a revoked key does
    /// no harm, since every token also goes through a TokenReview.
    pub async fn follow(&self, client: &Client) -> Infallible {
        loop {
            match fetch(client).await {
                Ok(set) => *self.keys.write() = set.into(),
                Err(error) => warn!(
                    "can't read the ServiceAccount signing keys, so enrollments with a ServiceAccount token are limited to five at a time: {error}"
                ),
            }
            tokio::time::sleep(MIN_INTERVAL).await;
            self.unknown_key_seen.notified().await;
        }
    }
}

async fn fetch(client: &Client) -> Result<KeySet, ClusterError> {
    let request = http::Request::get("/openid/v1/jwks").body(Vec::new()).map_err(kube::Error::HttpError)?;
    Ok(client.request(request).await?)
}
