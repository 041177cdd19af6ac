//! Signing: leaves for workloads and listeners, and the CAs above them.

use std::time::Duration;

use jiff::Timestamp;
use rcgen::{
    BasicConstraints, CertificateParams, DistinguishedName, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer,
    KeyUsagePurpose, SerialNumber,
};
use serde::{Deserialize, Serialize};
use time::OffsetDateTime;

use super::{
    Attribute, BadCa, Cert, CertificateSpec, KeyType, MAX_COMMON_NAME, Name, NameConstraints, PkiError,
    PodRef, PrivateKey, PublicKey, Subject, Usage, cert::BACKDATE, leaf_signer::LeafSigner, verify_chain,
};

/// A key with a chain that leads to the first of `roots`.
#[derive(Debug)]
pub struct SigningCa {
    leaf_signer: LeafSigner,
    constraints: NameConstraints,
    /// The issuing certificate, followed by the CAs above it.
    chain: Vec<Cert>,
    /// The root of `chain`, followed by any other trusted roots.
    roots: Vec<Cert>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct CaKeyPair {
    pub cert: Cert,
    pub key: PrivateKey,
}

impl SigningCa {
    /// Checks only that the parts belong together, so that whatever a release has stored still opens.
    pub fn new(key: PrivateKey, chain: Vec<Cert>, mut roots: Vec<Cert>) -> Result<Self, PkiError> {
        let (Some(issuing), Some(top)) = (chain.first(), chain.last()) else {
            return Err(BadCa::Empty.into());
        };
        if !issuing.certifies(&key) {
            return Err(BadCa::WrongKey.into());
        }
        if !chain.iter().zip(chain.iter().skip(1)).all(|(child, parent)| child.is_signed_by(parent)) {
            return Err(BadCa::Order.into());
        }
        let anchor = roots.iter().position(|root| root == top || top.is_signed_by(root));
        roots.swap(0, anchor.ok_or(BadCa::NoRoot)?);
        let above = roots.first().filter(|root| *root != top);
        let constraints = NameConstraints::of(chain.iter().chain(above));
        Ok(Self { leaf_signer: LeafSigner::new(issuing, key)?, constraints, chain, roots })
    }

    /// Signs a trial certificate for `authority`, the name by which pods reach us, and verifies it as both
    /// ends of a connection will.
    pub fn self_test(&self, authority: &Name, now: Timestamp) -> Result<(), PkiError> {
        self.constraints.check(authority).map_err(|why| BadCa::ExcludesAuthority(why.into()))?;
        let subject = Subject { common_name: authority.to_string(), sans: vec![authority.clone()] };
        let spec = CertificateSpec::new(subject, BACKDATE);
        let chain = self.sign(&PrivateKey::generate(KeyType::EcP256)?.public()?, &spec, now)?;
        verify_chain(&chain, &self.roots, Usage::Both, now).map_err(|why| BadCa::Trial(why.into()))?;
        Ok(())
    }

    pub fn constraints(&self) -> &NameConstraints {
        &self.constraints
    }

    /// The earliest expiry among the certificates on the path to the root.
    pub fn not_after(&self) -> Timestamp {
        self.chain.iter().chain(self.roots.first()).map(|cert| cert.not_after).min().unwrap_or(Timestamp::MIN)
    }

    /// Returns the leaf followed by its intermediates. The leaf never outlives them.
    pub fn sign(
        &self,
        key: &PublicKey,
        spec: &CertificateSpec,
        now: Timestamp,
    ) -> Result<Vec<Cert>, PkiError> {
        use ExtendedKeyUsagePurpose::{ClientAuth, ServerAuth};

        if self.not_after() <= now {
            return Err(BadCa::Expired(self.not_after()).into());
        }
        let mut params = params(&spec.subject.common_name, now, spec.lifetime, self.not_after())?;
        params.is_ca = IsCa::ExplicitNoCa;
        params.subject_alt_names = spec.subject.sans.iter().map(Name::to_san).collect::<Result<_, _>>()?;
        params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
        params.key_usages.extend(key.is_rsa().then_some(KeyUsagePurpose::KeyEncipherment));
        params.extended_key_usages = match spec.usage {
            Usage::Server => vec![ServerAuth],
            Usage::Client => vec![ClientAuth],
            Usage::Both => vec![ServerAuth, ClientAuth],
        };
        params.custom_extensions.extend(spec.pod.as_ref().map(PodRef::to_extension));

        let subject = spec.attributes.first().map(|first| {
            let has_common_name = params.distinguished_name.get(&DnType::CommonName).is_some();
            // With an empty subject, rcgen would mark the SANs as critical.
            params.distinguished_name.push(DnType::OrganizationName, first.value());
            Attribute::subject(&spec.attributes, has_common_name.then_some(&spec.subject.common_name))
        });
        let leaf = self.leaf_signer.sign(&params, subject, key)?;
        let intermediates = self.chain.iter().filter(|cert| !self.roots.contains(cert)).cloned();
        Ok([leaf].into_iter().chain(intermediates).collect())
    }
}

impl CaKeyPair {
    /// Makes a root, or with a `parent` an intermediate that can sign only leaves.
    pub fn new_ca(
        title: &str,
        parent: Option<&Self>,
        lifetime: Duration,
        now: Timestamp,
    ) -> Result<Self, PkiError> {
        Self::certify(PrivateKey::generate(KeyType::EcP256)?, title, parent, lifetime, now)
    }

    pub fn certify(
        key: PrivateKey,
        title: &str,
        parent: Option<&Self>,
        lifetime: Duration,
        now: Timestamp,
    ) -> Result<Self, PkiError> {
        // Overlapping CAs get different subjects, as some clients pick an issuer by name alone.
        let name = format!("{title} {}", hex::encode(random::<4>()?));
        let mut params =
            params(&name, now, lifetime, parent.map_or(Timestamp::MAX, |parent| parent.cert.not_after))?;
        params.is_ca = IsCa::Ca(BasicConstraints::Constrained(u8::from(parent.is_none())));
        params.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
        let cert = match parent {
            Some(parent) => {
                params.signed_by(&key, &Issuer::from_ca_cert_der(parent.cert.der(), parent.key.clone())?)
            }
            None => params.self_signed(&key),
        }?;
        Ok(Self { cert: Cert::from_der(cert.into())?, key })
    }
}

fn params(
    common_name: &str,
    now: Timestamp,
    lifetime: Duration,
    limit: Timestamp,
) -> Result<CertificateParams, PkiError> {
    let time = |time: Option<Timestamp>| {
        time.and_then(|time| OffsetDateTime::from_unix_timestamp(time.as_second()).ok())
            .ok_or(PkiError::ValidityOutOfRange)
    };
    let mut serial = random::<16>()?;
    // This makes the serial number positive, and always of the same length.
    serial[0] = serial[0] & 0x7f | 0x40;

    let mut params = CertificateParams::default();
    params.distinguished_name = DistinguishedName::new();
    if (1..=MAX_COMMON_NAME).contains(&common_name.chars().count()) {
        params.distinguished_name.push(DnType::CommonName, common_name);
    }
    params.serial_number = Some(SerialNumber::from_slice(&serial));
    params.not_before = time(now.checked_sub(BACKDATE).ok())?;
    params.not_after = time(now.checked_add(lifetime).ok().map(|end| end.min(limit)))?;
    params.use_authority_key_identifier_extension = true;
    Ok(params)
}

fn random<const N: usize>() -> Result<[u8; N], PkiError> {
    let mut bytes = [0; N];
    aws_lc_rs::rand::fill(&mut bytes).map_err(|_| PkiError::NoRandomness)?;
    Ok(bytes)
}

#[cfg(test)]
mod tests {
    use super::*;

    const NOW: Timestamp = Timestamp::constant(1_800_000_000, 0);
    const HOUR: Duration = Duration::from_hours(1);

    fn sign(
        signer: &SigningCa,
        lifetime: Duration,
        pod: Option<&PodRef>,
        now: Timestamp,
    ) -> Result<Vec<Cert>, PkiError> {
        let key = PrivateKey::generate(KeyType::EcP256)?.public()?;
        let subject = Subject { common_name: "db".into(), sans: vec!["db".parse()?] };
        signer.sign(
            &key,
            &CertificateSpec { pod: pod.cloned(), ..CertificateSpec::new(subject, lifetime) },
            now,
        )
    }

    fn two_levels() -> (CaKeyPair, CaKeyPair) {
        let root = CaKeyPair::new_ca("root", None, 2 * HOUR, NOW).unwrap();
        let intermediate = CaKeyPair::new_ca("intermediate", Some(&root), 9 * HOUR, NOW).unwrap();
        (root, intermediate)
    }

    #[test]
    fn no_leaf_outlives_its_chain() {
        let (root, intermediate) = two_levels();
        let signer = SigningCa::new(intermediate.key, vec![intermediate.cert], vec![root.cert]).unwrap();
        assert_eq!(sign(&signer, HOUR, None, NOW).unwrap()[0].not_after, NOW + HOUR);
        assert_eq!(sign(&signer, 5 * HOUR, None, NOW).unwrap()[0].not_after, NOW + 2 * HOUR);
        assert!(sign(&signer, HOUR, None, NOW + 2 * HOUR).unwrap_err().to_string().contains("expired"));
    }

    #[test]
    fn a_leaf_names_its_pod_and_is_due_at_two_thirds() {
        let (root, _) = two_levels();
        let signer = SigningCa::new(root.key, vec![root.cert.clone()], vec![root.cert]).unwrap();
        let pod = PodRef { namespace: "shop".into(), name: "db-0".into(), uid: "1234".into() };
        let chain = sign(&signer, HOUR, Some(&pod), NOW).unwrap();
        assert_eq!(chain.len(), 1, "the root is not part of the chain");
        assert_eq!(chain[0].pod(), Some(pod));
        assert_eq!(chain[0].renewal_due().round(jiff::Unit::Second).unwrap(), NOW + Duration::from_mins(40));
    }

    #[test]
    fn refuses_a_ca_whose_parts_do_not_fit() {
        let ((root, intermediate), (other_root, other)) = (two_levels(), two_levels());
        let refusal = |key: &CaKeyPair, chain: &[&CaKeyPair], root: &CaKeyPair| {
            let chain = chain.iter().map(|ca| ca.cert.clone()).collect();
            SigningCa::new(key.key.clone(), chain, vec![root.cert.clone()]).unwrap_err().to_string()
        };
        assert!(refusal(&other, &[&intermediate], &root).contains("key does not belong"));
        assert!(refusal(&intermediate, &[&intermediate], &other_root).contains("does not lead to"));
        assert!(refusal(&intermediate, &[&intermediate, &other], &root).contains("followed by"));
    }
}
