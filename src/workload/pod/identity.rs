//! Which certificate a pod asks for, and whether it may have it. Annotations can be edited after
//! admission, so the authority runs this again on the live pod each time that it signs.

use std::{net::IpAddr, time::Duration};

use super::Pod;
use crate::{
    config::{LifetimeOutOfRange, Lifetimes, duration},
    pki::{MAX_COMMON_NAME, MAX_SANS, Name, Subject},
    policy::{
        Denial, Rules,
        names::{ForbiddenName, NameContext},
    },
    workload::{annotations, metadata::AnnotationReader},
};

/// The length limit of the longest type of name, which is a URI.
const MAX_TEMPLATE: usize = 2048;
/// This fits [`MAX_SANS`] DNS names. Each connection to the authority can hold a certificate that is never read.
pub const MAX_SAN_BYTES: usize = 32 << 10;
pub const POD_IPS: &str = "{podIPs}";

/// The certificate that a pod asks for. The default value stands for a pod that gets none.
#[derive(Debug, Default)]
pub struct Identity {
    pub subject: Subject,
    /// The lifetime in the annotation, if there is one.
    pub duration: Option<Duration>,
    /// Whether the names have placeholders, whose values are only final once the pod exists.
    pub is_per_pod: bool,
    pub wants_addresses: bool,
}

#[derive(Debug, thiserror::Error)]
enum BadValue {
    #[error(
        "the placeholders are {{podName}}, {{hostname}}, {{namespace}} and {{serviceAccount}}, and {{podIPs}} as a \
         whole item of `sans`"
    )]
    Placeholder,
    #[error(
        "a list is not a valid name; give one name here, and list all of the names in {}",
        annotations::SANS
    )]
    List,
    #[error(transparent)]
    Name(#[from] ForbiddenName),
    #[error(transparent)]
    Duration(#[from] duration::Invalid),
    #[error(transparent)]
    Lifetime(#[from] LifetimeOutOfRange),
}

impl Identity {
    /// Reads the identity of a pod that the API server has stored. Returns `None` if the pod asks for no certificate.
    pub fn of(pod: &Pod, namespace: &str, rules: &Rules) -> Result<Option<Self>, Denial> {
        let mut reader = AnnotationReader::new(&pod.metadata);
        let identity = Self::read(&mut reader, pod, namespace, &pod.addresses(), rules);
        reader.finish().map(|()| identity)
    }

    /// The identity of a pod that asks the kubelet for a certificate, but gives no names.
    pub fn spiffe_only(pod: &Pod, namespace: &str, rules: &Rules) -> Result<Self, ForbiddenName> {
        let id = rules.names.spiffe_id(namespace, pod.service_account()).parse()?;
        let subject = Subject { common_name: String::new(), sans: vec![rules.names.check_issuable(id)?] };
        Ok(Self { subject, ..Self::default() })
    }

    pub(super) fn read(
        reader: &mut AnnotationReader<'_>,
        pod: &Pod,
        namespace: &str,
        addresses: &[IpAddr],
        rules: &Rules,
    ) -> Option<Self> {
        let template = pod.annotation(annotations::NAME)?;
        let context = NameContext {
            namespace,
            service_account: Some(pod.service_account()),
            // With `hostNetwork` the addresses are the node's, which all such pods on that node share.
            addresses: if pod.is_on_host_network() { &[] } else { addresses },
        };
        let permitted = |text: &str| {
            let name = text.parse::<Name>().map_err(ForbiddenName::from)?;
            Ok::<_, BadValue>(rules.names.check(name, &context)?)
        };

        let common = reader.parse(annotations::NAME, |text| {
            let text = expand(text, pod, namespace)?;
            match permitted(&text) {
                Err(BadValue::Name(ForbiddenName::Invalid(_))) if text.contains([',', ' ', '\n']) => {
                    Err(BadValue::List)
                }
                checked => checked.map(|name| (text, name)),
            }
        });
        let listed: Vec<_> = reader.list(annotations::SANS).take(MAX_SANS + 1).collect();
        let mut sans: Vec<_> =
            common.iter().filter(|_| listed.is_empty()).map(|(_, name)| name.clone()).collect();
        let mut wanted: Vec<_> =
            listed.iter().filter(|&&item| item != POD_IPS).map(|item| expand(item, pod, namespace)).collect();
        let wants_addresses = listed.contains(&POD_IPS);
        if wants_addresses && pod.is_on_host_network() && !rules.names.allows_some_address(namespace) {
            reader.reject(
                annotations::SANS,
                "with `hostNetwork`, `{podIPs}` stands for the node's addresses; grant its network in `allowedNames`",
            );
        }
        wanted.extend(addresses.iter().filter(|_| wants_addresses).map(|ip| Ok(ip.to_string())));
        if reader.flag(annotations::SPIFFE) {
            wanted.push(Ok(rules.names.spiffe_id(namespace, pod.service_account())));
        }
        // Leave room for a dual-stack pod's addresses, so that what is admitted can also be signed.
        let pending = if wants_addresses && addresses.is_empty() { 2 } else { 0 };
        if wanted.len() + pending > MAX_SANS || listed.len() > MAX_SANS {
            reader.reject(
                annotations::SANS,
                format!("a certificate holds at most {MAX_SANS} SANs; use a wildcard"),
            );
            wanted.clear();
        }
        for text in wanted {
            match text.and_then(|text| permitted(&text)) {
                Ok(name) if sans.contains(&name) => {}
                Ok(name) => sans.push(name),
                Err(why) => reader.reject(annotations::SANS, why),
            }
        }

        if let Some((_, name)) =
            common.as_ref().filter(|(text, name)| text.len() > MAX_COMMON_NAME && !sans.contains(name))
        {
            sans.push(name.clone());
            if sans.len() + pending > MAX_SANS {
                reader.reject(
                    annotations::SANS,
                    format!("a certificate holds at most {MAX_SANS} SANs, and a common name over {MAX_COMMON_NAME} characters counts as one of them; remove a SAN"),
                );
            }
        }

        if sans.iter().map(Name::size).sum::<usize>() > MAX_SAN_BYTES {
            reader.reject(
                annotations::SANS,
                format!("a certificate holds at most {} KiB of SANs; shorten the URIs", MAX_SAN_BYTES >> 10),
            );
        }

        let duration = lifetime(reader, &rules.lifetimes);
        let is_per_pod = listed.iter().chain([&template]).any(|item| item.contains('{'));
        Some(Self {
            subject: Subject { common_name: common?.0, sans },
            duration,
            is_per_pod,
            wants_addresses,
        })
    }
}

pub fn lifetime(reader: &mut AnnotationReader<'_>, allowed: &Lifetimes) -> Option<Duration> {
    reader.parse(annotations::DURATION, |text| Ok::<_, BadValue>(allowed.check(duration::parse(text)?)?))
}

fn expand(template: &str, pod: &Pod, namespace: &str) -> Result<String, BadValue> {
    // A template that is too long already is left unexpanded, and is refused later as an invalid name.
    if !template.contains(['{', '}']) || template.len() > MAX_TEMPLATE {
        return Ok(template.to_owned());
    }
    // With `generateName`, the pod has no name yet, so the policy checks a stand-in of the same shape.
    let generated = || format!("{:.58}xxxxx", pod.metadata.generate_name.as_deref().unwrap_or_default());
    let name = pod
        .metadata
        .name
        .as_ref()
        .filter(|name| !name.is_empty())
        .map_or_else(generated, |name| format!("{name:.253}"));
    // As the kubelet does, cut a long pod name down to a hostname.
    let from_name = || format!("{name:.63}").trim_end_matches(['-', '.']).to_owned();
    let hostname = pod
        .spec
        .hostname
        .as_ref()
        .filter(|hostname| !hostname.is_empty())
        .map_or_else(from_name, |hostname| format!("{hostname:.253}"));
    let values = [
        ("{podName}", &*name),
        ("{hostname}", &hostname),
        ("{namespace}", namespace),
        ("{serviceAccount}", pod.service_account()),
    ];
    // The API server refuses longer values, but only after admission.
    let text = values.into_iter().fold(template.to_owned(), |text, (placeholder, value)| {
        text.replace(placeholder, &format!("{value:.253}").replace(['{', '}'], ""))
    });
    if text.contains(['{', '}']) {
        return Err(BadValue::Placeholder);
    }
    Ok(text)
}
