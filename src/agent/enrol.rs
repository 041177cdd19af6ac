//! One attempt at a certificate: a new key, and each credential in turn until one works.

use jiff::Timestamp;
use secrecy::ExposeSecret;

use super::{Error, Settings, files::Held};
use crate::{
    config::BaseUrl,
    https::{
        client::{self, Client},
        step::{Ca, SignRequest},
    },
    pki::{Cert, Csr, PrivateKey},
    wellknown::POD_HEADER,
};

#[derive(Clone, Copy)]
enum Credential<'a> {
    Certificate(&'a Held),
    Token(&'a str),
    ServiceAccount,
}

pub async fn enrol(settings: &Settings, held: Option<&Held>) -> Result<Held, Error> {
    let key = PrivateKey::generate(settings.key_type).map_err(Error::passing)?;
    let csr = Csr::nameless(&key).map_err(Error::passing)?.to_pem();
    let credentials = [
        held.filter(|held| held.leaf.not_after > Timestamp::now()).map(Credential::Certificate),
        settings
            .token
            .as_ref()
            .map(|token| token.expose_secret().trim())
            .filter(|token| !token.is_empty())
            .map(Credential::Token),
        Some(Credential::ServiceAccount),
    ];

    let (mut failures, mut is_final) = (Vec::new(), false);
    for credential in credentials.into_iter().flatten() {
        let (what, url) = match credential {
            Credential::Certificate(_) => ("the current certificate", &settings.ca_url),
            Credential::Token(_) => ("the one-time token", &settings.ca_url),
            Credential::ServiceAccount => {
                ("the ServiceAccount token", settings.authority_url.as_ref().unwrap_or(&settings.ca_url))
            }
        };
        match present(settings, url, held, credential, csr.clone()).await {
            Ok((chain, roots)) => {
                return Held::new(key, chain, roots).filter(|fresh| fresh.suits(settings)).ok_or_else(|| {
                    Error::passing("the certificate is not for our key, or lacks the pod's new address")
                });
            }
            Err(error) => {
                is_final = matches!(error, client::Error::Refused { status: 403, .. });
                failures.push(format!("{what} at {url}: {error}"));
            }
        }
    }
    Err(Error { message: failures.join("; "), is_final })
}

pub async fn roots(settings: &Settings, held: &Held) -> Result<Vec<Cert>, Error> {
    let fetch = async { connect(settings, &settings.ca_url, Some(held), None).await?.roots().await };
    fetch.await.map_err(Error::passing)
}

/// Returns the chain and the roots.
async fn present(
    settings: &Settings,
    url: &BaseUrl,
    held: Option<&Held>,
    credential: Credential<'_>,
    csr: String,
) -> Result<(Vec<Cert>, Vec<Cert>), client::Error> {
    let identity = if let Credential::Certificate(held) = credential { Some(held) } else { None };
    let ca = connect(settings, url, held, identity).await?;
    // The roots come first, so that a failure here doesn't waste a token that works only once.
    let roots = ca.roots().await?;
    let mut request = SignRequest { csr, ..SignRequest::default() };
    let chain = match credential {
        Credential::Certificate(_) => ca.sign("/rekey", None, &request).await,
        Credential::Token(token) => {
            request.ott = Some(token.to_owned());
            request.not_after = [&settings.duration, &settings.not_after]
                .into_iter()
                .flatten()
                .find(|text| !text.is_empty())
                .cloned();
            ca.sign("/sign", settings.pod_name.as_deref().map(|name| (POD_HEADER, name)), &request).await
        }
        Credential::ServiceAccount => {
            let token = settings
                .service_account_token()
                .map_err(|error| client::Error::Unreachable(format!("can't read it: {error}")))?;
            ca.sign(
                "/enroll",
                Some(("authorization", &format!("Bearer {}", token.expose_secret()))),
                &request,
            )
            .await
        }
    };
    Ok((chain?, roots))
}

/// The fingerprint is frozen in the pod's spec and its root may have retired, so it is a last resort.
async fn connect(
    settings: &Settings,
    url: &BaseUrl,
    held: Option<&Held>,
    identity: Option<&Held>,
) -> Result<Ca, client::Error> {
    let mut trusted = settings.bundle();
    trusted.extend(held.iter().flat_map(|held| held.roots.clone()));
    if let (true, Some(fingerprint)) = (trusted.is_empty(), &settings.fingerprint) {
        trusted.push(Ca::root_by_fingerprint(url, fingerprint).await?);
    }
    Ok(Ca {
        url: url.clone(),
        client: Client::new(&trusted, identity.map(|held| (held.chain.as_slice(), &held.key)))?,
    })
}
