//! The admin's own CA, from the entries of a `kubernetes.io/tls` Secret.

use super::{Ca, CaSigner, Material, SignerSource};
use crate::pki::{CertFile, Flaw, PkiError, PrivateKey};

/// `ca` is what signs now. While an entry is damaged, no root that this Secret has given it is withdrawn.
pub fn read<'a>(name: &str, entry: impl Fn(&str) -> &'a [u8], ca: Option<&Ca>) -> Result<Material, PkiError> {
    let key = PrivateKey::from_pem(entry("tls.key")).map_err(|error| error.within("tls.key"))?;
    let mut material = Material::new(SignerSource::Supplied(name.into()), key, Vec::new());
    // Some tools keep the key and the chain in one file.
    material.certs.extend(CertFile::read(entry("tls.key")).unwrap_or_default().certs);
    let is_filled = |name: &&str| !entry(name).trim_ascii().is_empty();
    for name in ["tls.crt", "ca.crt"].into_iter().filter(is_filled) {
        let file = CertFile::read(entry(name)).map_err(|error| error.within(name))?;
        for cert in file.distrusted {
            let is_kept = ca.is_some_and(|ca| ca.roots().contains(&cert));
            let fate = if is_kept { "stays because pods trust it already" } else { "is left out" };
            material.warnings.push(format!("a certificate in {name} {fate}: {}", Flaw::Distrusted.of(&cert)));
            material.listed.extend(is_kept.then_some(cert));
        }
        if file.is_damaged {
            material.warnings.push(format!(
                "{name} is cut off or damaged, so no root is withdrawn until you store the whole file"
            ));
            let before =
                ca.map(Ca::newest).and_then(CaSigner::held).filter(|it| it.source == material.source);
            material.listed.extend(before.iter().flat_map(|it| it.roots.clone()));
        }
        if name == "ca.crt" { &mut material.listed } else { &mut material.certs }.extend(file.certs);
    }
    if !is_filled(&"ca.crt") {
        material.listed.extend(material.certs.iter().filter(|cert| cert.is_self_signed()).cloned());
    }
    Ok(material)
}
