//! Has Vault or OpenBao sign an intermediate for a key that is made here, and asks what has become of it.

mod call;
mod error;

pub use error::VaultError;
use http::StatusCode;
use jiff::Timestamp;
use kube::Client as KubeClient;
use serde_json::{Value, json};

use super::store::CaStore;
use crate::{
    ca::{Material, SignerSource},
    config::{VaultConfig, duration},
    https::client::Client,
    pki::{BACKDATE, Cert, Csr, KeyType, PrivateKey},
    policy::field,
};

pub struct Vault<'a> {
    config: &'a VaultConfig,
    client: Client,
}

/// The issuer that would sign a new intermediate.
#[derive(Clone, PartialEq)]
pub struct VaultIssuer {
    pub cert: Cert,
    chain: Value,
}

impl<'a> Vault<'a> {
    /// `namespace` is the operator's. The client certificate is read each time, so that it can be renewed.
    pub async fn new(
        config: &'a VaultConfig,
        kube: &KubeClient,
        namespace: &str,
    ) -> Result<Self, VaultError> {
        let roots = Cert::all_from_pem(config.ca_bundle.as_bytes()).unwrap_or_else(|_| Cert::public_roots());
        let identity = match config.client_cert_secret() {
            Some(name) => {
                let store = CaStore::new(kube, namespace, name.into());
                let failed = |why: Box<dyn std::error::Error>| VaultError::Identity {
                    secret: store.to_string(),
                    why: why.to_string(),
                };
                Some(read_identity(&store).await.map_err(failed)?)
            }
            None => None,
        };
        let identity = identity.as_ref().map(|(chain, key)| (&chain[..], key));
        Ok(Self { config, client: Client::pinning(&roots, identity)? })
    }

    /// A certificate that Vault has no record of is not revoked.
    pub async fn is_revoked(&self, cert: &Cert) -> Result<bool, VaultError> {
        let digits: Vec<_> = cert.serial().to_ascii_lowercase().chars().collect();
        let serial = digits.chunks(2).map(String::from_iter).collect::<Vec<_>>().join("-");
        match self.read(&format!("cert/{serial}")).await {
            Err(VaultError::Read { refusal, .. }) if refusal.status == StatusCode::NOT_FOUND => Ok(false),
            data => Ok(data?["revocation_time"].as_i64().is_some_and(|time| time > 0)),
        }
    }

    pub async fn issuer(&self) -> Result<VaultIssuer, VaultError> {
        let (data, chain) = if let Some(name) = self.config.issuer() {
            let data = self.read(&format!("issuer/{name}/json")).await?;
            (data.clone(), data["ca_chain"].clone())
        } else {
            // The chain only shows that something has changed, so a proxy that hides it does no harm.
            (self.read("cert/ca").await?, self.read("cert/ca_chain").await.unwrap_or_default())
        };
        let pem = data["certificate"].as_str().unwrap_or_default();
        Ok(VaultIssuer { cert: Cert::from_pem(pem.as_bytes()).map_err(|_| VaultError::NoIssuer)?, chain })
    }

    pub async fn new_intermediate(&self, issuer: Option<&VaultIssuer>) -> Result<Material, VaultError> {
        let config = self.config;
        // Vault refuses a start before its issuer's. Its own default fits an issuer that it has just made.
        let is_old_enough = issuer.is_some_and(|it| it.cert.not_before < Timestamp::now() - 2 * BACKDATE);
        let key = PrivateKey::generate(KeyType::EcP256)?;
        let request = json!({
            "csr": Csr::for_intermediate(&key)?.to_pem(),
            "common_name": Csr::intermediate_name(&key),
            "exclude_cn_from_sans": true,
            "max_path_length": 0,
            "not_before_duration": is_old_enough.then_some(BACKDATE.as_secs()),
            "ttl": duration::display(config.lifetime).to_string(),
        });

        let token = self.log_in().await?;
        let issuer = config.issuer().map_or("root".into(), |name| format!("issuer/{name}"));
        let path = format!("{}/{issuer}/sign-intermediate", config.pki_path());
        let signed = self.call(&path, Some(&token), Some(&request)).await;
        // A failure is ignored: the token expires anyway, and the role's policy may not allow revoking it.
        self.call("auth/token/revoke-self", Some(&token), Some(&json!({}))).await.ok();
        let signed = signed
            .map_err(|error| if error.is_in_doubt() { VaultError::Lost(error.into()) } else { error })?;
        let data = signed.map_err(|refusal| VaultError::of_signing(config, path, refusal))?["data"].take();

        // Whether `ca_chain` repeats the other two depends on the version.
        let pems = [&data["certificate"], &data["issuing_ca"]]
            .into_iter()
            .chain(data["ca_chain"].as_array().into_iter().flatten());
        let mut certs =
            Cert::all_from_pem(pems.filter_map(Value::as_str).collect::<Vec<_>>().join("\n").as_bytes())?;
        // Of an issuer that several roots have signed, the admin has chosen one copy.
        if let Some(chosen) = certs.get(1).cloned() {
            certs.retain(|cert| *cert == chosen || !cert.is_twin_of(&chosen) || cert.is_self_signed());
        }
        Ok(Material::new(SignerSource::Vault(config.place()), key, certs))
    }

    async fn log_in(&self) -> Result<String, VaultError> {
        let VaultConfig { role, token_path, .. } = self.config;
        let jwt = std::fs::read_to_string(token_path)
            .map_err(|source| VaultError::Token { path: token_path.clone(), source })?;
        let path = format!("auth/{}/login", self.config.auth_path());
        match self.call(&path, None, Some(&json!({"role": role, "jwt": jwt.trim()}))).await? {
            Ok(answer) => Ok(answer["auth"]["client_token"].as_str().unwrap_or_default().into()),
            Err(refusal) => Err(VaultError::of_login(self.config, path, refusal)),
        }
    }

    /// These paths need no token.
    async fn read(&self, path: &str) -> Result<Value, VaultError> {
        let path = format!("{}/{path}", self.config.pki_path());
        let answer = self.call(&path, None, None).await?;
        Ok(answer.map_err(|refusal| VaultError::Read { path, refusal })?["data"].take())
    }
}

async fn read_identity(store: &CaStore) -> Result<(Vec<Cert>, PrivateKey), Box<dyn std::error::Error>> {
    let secret = store.get().await?.ok_or("it does not exist")?;
    let entry = |name| field(&secret, name).unwrap_or_default();
    let chain = Cert::all_from_pem(entry("tls.crt")).map_err(|error| error.within("tls.crt"))?;
    let key = PrivateKey::from_pem(entry("tls.key")).map_err(|error| error.within("tls.key"))?;
    if !chain.first().is_some_and(|leaf| leaf.certifies(&key)) {
        return Err("tls.key does not belong to the first certificate in tls.crt".into());
    }
    Ok((chain, key))
}
