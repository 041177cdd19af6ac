//! A signed chain as other CAs return it: in any of the usual encodings, and in any order.

use yasna::{BERReader, Tag};

use super::{BadCa, Cert, Error, PrivateKey, pem_blocks};

/// This limit is longer than any real chain, and bounds the search for one.
pub const MAX_CERTS: usize = 32;

/// Reads certificates from PEM, DER or PKCS#7. Some CAs label PKCS#7 as `CERTIFICATE`, so the contents decide.
pub fn read(bytes: &[u8]) -> Result<Vec<Cert>, Error> {
    let blocks = match pem_blocks(bytes, "") {
        Ok(blocks) => blocks.into_iter().map(pem::Pem::into_contents).collect(),
        Err(Error::NoPemBlock(_)) => vec![bytes.to_vec()],
        Err(error) => return Err(error),
    };
    let ders = blocks.into_iter().flat_map(|der| yasna::parse_ber(&der, pkcs7).unwrap_or_else(|_| vec![der]));
    let certs: Vec<_> = ders.flat_map(|der| Cert::from_der(der.into())).collect();
    if certs.is_empty() { Err(Error::NoCertificates) } else { Ok(certs) }
}

/// The `certificates` of a SignedData (RFC 5652).
#[expect(clippy::redundant_closure_for_method_calls, reason = "the method is not general over lifetimes")]
fn pkcs7(reader: BERReader<'_, '_>) -> yasna::ASN1Result<Vec<Vec<u8>>> {
    let signed_data = |reader: BERReader<'_, '_>| {
        reader.read_sequence(|fields| {
            (0..3).try_for_each(|_| fields.next().read_der().map(drop))?;
            let certs = fields
                .next()
                .read_tagged_implicit(Tag::context(0), |set| set.collect_set_of(|cert| cert.read_der()))?;
            while fields.read_optional(|rest| rest.read_der())?.is_some() {}
            Ok(certs)
        })
    };
    reader.read_sequence(|content| {
        content.next().read_oid()?;
        content.next().read_tagged(Tag::context(0), signed_data)
    })
}

/// Returns the chain from the certificate for `key` upward, and its root. If several certificates fit, the first wins.
pub fn order(key: &PrivateKey, pool: &[Cert]) -> Result<(Vec<Cert>, Cert), Error> {
    let mut chain = Vec::new();
    let mut top = pool.iter().find(|cert| cert.certifies(key)).ok_or(BadCa::NotRequested)?;
    while !top.is_signed_by(top) {
        chain.push(top.clone());
        // Prefer a self-signed parent: a root can also come cross-signed by a CA that is not in the pool.
        let parents = pool.iter().filter(|parent| !chain.contains(parent) && top.is_signed_by(parent));
        let parent = parents.min_by_key(|parent| !parent.is_signed_by(parent));
        top = parent.ok_or_else(|| BadCa::Incomplete(top.subject().common_name))?;
    }
    Ok((chain, top.clone()))
}
