//! Has Vault or OpenBao sign an intermediate for a key that is made here, and asks what has become of it.

use std::{io, path::PathBuf};

use http::{Method, Request, StatusCode};
use jiff::Timestamp;
use serde_json::{Value, json};

use crate::{
    ca::{HeldKey, Source},
    config::{VaultConfig, duration},
    https::client::{self, Client},
    pki::{self, Cert, Csr, KeyType, Name, PrivateKey, chain},
    text::cut,
};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("can't read the token for Vault, {}: {source}", .path.display())]
    Token { path: PathBuf, source: io::Error },
    #[error("Vault's certificate is not trusted; put its CA in `ca.vault.caBundle`: {0}")]
    Untrusted(#[source] client::Error),
    #[error("Vault is not available: {0}")]
    Unavailable(#[source] client::Error),
    #[error("Vault is sealed, or can't answer at present: {0}")]
    Sealed(Refusal),
    #[error(
        "Vault refused the login as role `{role}`, which must be bound to the operator's ServiceAccount and the audience `{audience}`: {refusal}"
    )]
    Login { role: String, audience: String, refusal: Refusal },
    #[error(
        "Vault refused to sign; role `{role}` needs `update` on {path}, in a PKI engine that has an issuer: {refusal}"
    )]
    Sign { role: String, path: String, refusal: Refusal },
    #[error("Vault refused to show {path}, so a revocation or a new root would go unnoticed: {refusal}")]
    Read { path: String, refusal: Refusal },
    #[error("Vault's PKI engine has no default issuer, so the intermediate can't be renewed")]
    NoIssuer,
    #[error("the intermediate from Vault is not usable: {0}")]
    Unusable(#[from] pki::Error),
}

#[derive(Debug, thiserror::Error)]
#[error("{} (HTTP {})", cut(.errors, 400), .status.as_u16())]
pub struct Refusal {
    status: StatusCode,
    errors: String,
}

impl From<client::Error> for Error {
    fn from(error: client::Error) -> Self {
        if matches!(error, client::Error::UntrustedServer(_)) {
            Self::Untrusted(error)
        } else {
            Self::Unavailable(error)
        }
    }
}

pub struct Vault<'a> {
    config: &'a VaultConfig,
    client: Client,
}

impl<'a> Vault<'a> {
    pub fn new(config: &'a VaultConfig) -> Result<Self, Error> {
        let roots = Cert::all_from_pem(config.ca_bundle.as_bytes()).unwrap_or_else(|_| Cert::public_roots());
        Ok(Self { config, client: Client::new(&roots, None)? })
    }

    /// A certificate that Vault has no record of is not revoked.
    pub async fn is_revoked(&self, cert: &Cert) -> Result<bool, Error> {
        let digits: Vec<_> = cert.serial().to_ascii_lowercase().chars().collect();
        let serial = digits.chunks(2).map(String::from_iter).collect::<Vec<_>>().join("-");
        match self.read_cert(&serial).await {
            Err(Error::Read { refusal, .. }) if refusal.status == StatusCode::NOT_FOUND => Ok(false),
            data => Ok(data?["revocation_time"].as_i64().is_some_and(|time| time > 0)),
        }
    }

    /// The certificate that would sign a new intermediate.
    pub async fn default_issuer(&self) -> Result<Cert, Error> {
        let data = self.read_cert("ca").await?;
        Cert::from_pem(data["certificate"].as_str().unwrap_or_default().as_bytes())
            .map_err(|_| Error::NoIssuer)
    }

    /// `authority` is the name by which pods reach the operator.
    pub async fn new_intermediate(&self, authority: &Name) -> Result<HeldKey, Error> {
        let config = self.config;
        let key = PrivateKey::generate(KeyType::EcP256)?;
        let request = json!({
            "csr": Csr::for_intermediate(&key)?.to_pem(),
            "common_name": Csr::intermediate_name(&key),
            "exclude_cn_from_sans": true,
            "max_path_length": 0,
            "ttl": duration::display(config.lifetime).to_string(),
        });

        let token = self.log_in().await?;
        let path = format!("{}/root/sign-intermediate", config.pki_path());
        let signed = self.post(&path, Some(&token), &request).await;
        // Best effort: the token expires anyway, and the role's policy may not allow revoking it.
        self.post("auth/token/revoke-self", Some(&token), &json!({})).await.ok();
        let data =
            signed?.map_err(|refusal| Error::Sign { role: config.role.clone(), path, refusal })?["data"]
                .take();

        // Whether `ca_chain` repeats the other two depends on the version.
        let above = data["ca_chain"].as_array().into_iter().flatten().take(chain::MAX_CERTS);
        let pems: Vec<_> = [&data["certificate"], &data["issuing_ca"]]
            .into_iter()
            .chain(above)
            .filter_map(Value::as_str)
            .collect();
        let (chain, root) = chain::order(&key, &Cert::all_from_pem(pems.join("\n").as_bytes())?)?;
        Ok(HeldKey::checked(
            Source::Vault(config.place()),
            key,
            chain,
            vec![root],
            authority,
            Timestamp::now(),
        )?)
    }

    async fn log_in(&self) -> Result<String, Error> {
        let VaultConfig { role, audience, token_path, .. } = self.config;
        let jwt = std::fs::read_to_string(token_path)
            .map_err(|source| Error::Token { path: token_path.clone(), source })?;
        let path = format!("auth/{}/login", self.config.auth_path());
        match self.post(&path, None, &json!({"role": role, "jwt": jwt.trim()})).await? {
            Ok(answer) => Ok(answer["auth"]["client_token"].as_str().unwrap_or_default().into()),
            Err(refusal) => Err(Error::Login { role: role.clone(), audience: audience.clone(), refusal }),
        }
    }

    /// These paths need no token.
    async fn read_cert(&self, name: &str) -> Result<Value, Error> {
        let path = format!("{}/cert/{name}", self.config.pki_path());
        let answer = self.call(Method::GET, &path, None, Vec::new()).await?;
        Ok(answer.map_err(|refusal| Error::Read { path, refusal })?["data"].take())
    }

    async fn post(
        &self,
        path: &str,
        token: Option<&str>,
        body: &Value,
    ) -> Result<Result<Value, Refusal>, Error> {
        self.call(Method::POST, path, token, body.to_string().into()).await
    }

    /// The outer error means that Vault is unreachable or sealed, and the inner one that it refused this request.
    async fn call(
        &self,
        method: Method,
        path: &str,
        token: Option<&str>,
        body: Vec<u8>,
    ) -> Result<Result<Value, Refusal>, Error> {
        let namespace = Some(self.config.namespace.as_str()).filter(|name| !name.is_empty());
        let mut request = Request::builder()
            .method(method)
            .uri(format!("{}/v1/{path}", self.config.address))
            .header("x-vault-request", "true");
        for (name, value) in [("x-vault-token", token), ("x-vault-namespace", namespace)] {
            request = value.into_iter().fold(request, |request, value| request.header(name, value));
        }
        let response = self.client.send(request.body(body)).await?;
        let status = response.status();
        let answer: Value = serde_json::from_slice(response.body()).unwrap_or_default();
        if status.is_success() {
            return Ok(Ok(answer));
        }
        let errors: Vec<_> = answer["errors"]
            .as_array()
            .into_iter()
            .flatten()
            .filter_map(Value::as_str)
            .map(str::trim)
            .collect();
        let refusal = Refusal { status, errors: errors.join("; ") };
        if status == StatusCode::SERVICE_UNAVAILABLE { Err(Error::Sealed(refusal)) } else { Ok(Err(refusal)) }
    }
}
