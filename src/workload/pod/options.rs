//! How a pod wants its certificate delivered: where, in which form, as whom, and who is told.

use std::{
    collections::{BTreeMap, BTreeSet},
    num::NonZeroU16,
};

use k8s_openapi::apimachinery::pkg::api::resource::Quantity;

use super::Pod;
use crate::{
    config::{
        Enrollment, InvalidValue,
        delivery::{self, Format, LoopbackUrl, Signal},
    },
    pki::KeyType,
    text::{quote, summarize},
    wellknown::CERTS_DIR,
    workload::{
        annotations,
        file_options::{self, FileNames, FileOptions},
        metadata::AnnotationReader,
    },
};

#[derive(Debug)]
pub struct PodOptions<'a> {
    pub enrollment: Option<Enrollment>,
    pub init_first: bool,
    pub bootstrapper_only: bool,
    pub owner: Option<FileOwner>,
    pub mode: Option<u32>,
    pub key_type: Option<KeyType>,
    pub files: FileOptions<'a>,
    pub names: FileNames<'a>,
    pub trust_only: bool,
    pub mount_path: &'a str,
    /// The containers that get the mount. An empty set means all of them.
    pub containers: BTreeSet<&'a str>,
    pub reload_process: Option<&'a str>,
    pub reload_signal: Option<Signal>,
    pub reload_url: Option<LoopbackUrl>,
    pub verify_port: Option<NonZeroU16>,
    /// Each amount is both request and limit, which satisfies any LimitRange ratio and keeps a pod Guaranteed.
    pub agent_resources: BTreeMap<String, Quantity>,
}

#[derive(Clone, Copy, Debug)]
pub struct FileOwner {
    pub user: i64,
    pub group: Option<i64>,
}

impl<'a> PodOptions<'a> {
    pub fn read(reader: &mut AnnotationReader<'a>, pod: &Pod) -> Self {
        let resources = reader.list(annotations::AGENT_RESOURCES).map(resource).collect::<Result<_, _>>();
        let options = Self {
            enrollment: reader.parse(annotations::ENROLLMENT, delivery::choose),
            init_first: reader.flag(annotations::INIT_FIRST),
            bootstrapper_only: reader.flag(annotations::BOOTSTRAPPER_ONLY),
            owner: reader.parse(annotations::OWNER, owner),
            mode: reader.parse(annotations::MODE, delivery::parse_mode),
            key_type: file_options::key_type(reader),
            files: FileOptions::read(reader),
            names: FileNames::read(reader),
            trust_only: reader.flag(annotations::TRUST_ONLY),
            mount_path: reader.parse(annotations::MOUNT_PATH, mount_path).unwrap_or(CERTS_DIR),
            containers: reader.list(annotations::CONTAINERS).collect(),
            reload_process: reader.parse(annotations::RELOAD_PROCESS, process),
            reload_signal: reader.parse(annotations::RELOAD_SIGNAL, delivery::choose),
            reload_url: reader.parse(annotations::RELOAD_URL, str::parse),
            verify_port: reader.parse(annotations::VERIFY_PORT, port),
            agent_resources: reader.parse(annotations::AGENT_RESOURCES, |_| resources).unwrap_or_default(),
        };
        options.check_combination(reader, pod);
        options
    }

    pub fn mounts_into(&self, container: &str) -> bool {
        self.containers.is_empty() || self.containers.contains(container)
    }

    fn check_combination(&self, reader: &mut AnnotationReader<'_>, pod: &Pod) {
        if self.trust_only && reader.has(annotations::NAME) {
            let why = format!(
                "it can't be combined with {}, which gives the pod a certificate as well as the roots; remove one of the two",
                annotations::NAME
            );
            reader.reject(annotations::TRUST_ONLY, why);
        }
        if self.trust_only && self.files.formats.contains(&Format::CombinedPem) {
            reader.reject(
                annotations::FORMATS,
                format!(
                    "`combined-pem` holds a key, but a pod with {} has none; remove that format",
                    annotations::TRUST_ONLY
                ),
            );
        }
        if !pod.all_containers().any(|container| self.mounts_into(&container.name))
            && !self.containers.is_empty()
        {
            let names: Vec<_> = pod.all_containers().map(|container| quote(&container.name)).collect();
            reader.reject(
                annotations::CONTAINERS,
                format!("the pod has no such container; choose from {}", summarize(&names, ", ")),
            );
        }
        if self.reload_signal.is_some() && self.reload_process.is_none() {
            reader.reject(
                annotations::RELOAD_SIGNAL,
                format!("name the process in {}", annotations::RELOAD_PROCESS),
            );
        }
        if self.trust_only && self.verify_port.is_some() {
            let why = format!(
                "a pod with {} has no certificate to check; remove one of the two",
                annotations::TRUST_ONLY
            );
            reader.reject(annotations::VERIFY_PORT, why);
        }
        for (key, what) in [
            (annotations::RELOAD_PROCESS, "reloading"),
            (annotations::RELOAD_URL, "reloading"),
            (annotations::VERIFY_PORT, "the check"),
        ] {
            if self.bootstrapper_only && pod.annotation(key).is_some() {
                reader.reject(
                    key,
                    format!(
                        "{what} needs the renewer, so it can't be combined with {}; remove one of the two",
                        annotations::BOOTSTRAPPER_ONLY
                    ),
                );
            }
        }
    }
}

fn owner(text: &str) -> Result<FileOwner, InvalidValue> {
    let id = |text: &str| {
        let id = text.trim().parse::<i32>().ok().filter(|id| *id >= 0);
        id.map(i64::from).ok_or(InvalidValue("write numeric ids as `uid:gid`, such as `1000:1000`"))
    };
    let (user, group) = text.split_once(':').map_or((text, None), |(user, group)| (user, Some(group)));
    Ok(FileOwner { user: id(user)?, group: group.map(id).transpose()? })
}

fn resource(text: &str) -> Result<(String, Quantity), InvalidValue> {
    let (name, amount) =
        text.split_once('=').map(|(name, amount)| (name.trim(), amount.trim())).unwrap_or_default();
    let (number, unit) = amount.split_at(amount.find(char::is_alphabetic).unwrap_or(amount.len()));
    match (name, unit) {
        ("cpu", "" | "m") | ("memory", "M" | "Mi" | "G" | "Gi")
            if amount.len() <= 32 && number.parse().is_ok_and(|number: f64| number > 0.0) =>
        {
            Ok((name.into(), Quantity(amount.into())))
        }
        _ => Err(InvalidValue("write amounts such as `cpu=100m, memory=64Mi`")),
    }
}

fn mount_path(text: &str) -> Result<&str, InvalidValue> {
    let path = text.trim_end_matches('/');
    let plain =
        !path.contains(|c: char| c == ':' || c.is_control()) && !path.split('/').any(|part| part == "..");
    if path.starts_with('/') && path.len() <= 256 && plain {
        Ok(path)
    } else {
        Err(InvalidValue("write an absolute path such as `/etc/tls`"))
    }
}

fn port(text: &str) -> Result<NonZeroU16, InvalidValue> {
    text.parse().map_err(|_| InvalidValue("write one port number from 1 to 65535, such as `6379`"))
}

fn process(text: &str) -> Result<&str, InvalidValue> {
    let plain = text.len() <= 255 && !text.contains(|c: char| c == '/' || c.is_control());
    if plain {
        Ok(text)
    } else {
        Err(InvalidValue("write the program's name without its path, such as `nginx`"))
    }
}
