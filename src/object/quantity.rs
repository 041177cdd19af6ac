//! Amounts of CPU, memory and storage, in millicores and in bytes.

use std::collections::BTreeMap;

use k8s_openapi::apimachinery::pkg::api::resource::Quantity;
use serde::{Deserialize, Deserializer};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Resource {
    Cpu,
    Memory,
    Storage,
}

/// The requests or the limits of a container.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(default)]
pub struct Amounts {
    #[serde(deserialize_with = "cpu")]
    cpu: Option<u64>,
    #[serde(deserialize_with = "bytes")]
    memory: Option<u64>,
    #[serde(rename = "ephemeral-storage", deserialize_with = "bytes")]
    storage: Option<u64>,
}

impl Resource {
    pub const ALL: [Self; 3] = [Self::Cpu, Self::Memory, Self::Storage];
    /// The resources that decide a pod's QoS class.
    pub const QOS: [Self; 2] = [Self::Cpu, Self::Memory];

    pub fn name(self) -> &'static str {
        match self {
            Self::Cpu => "cpu",
            Self::Memory => "memory",
            Self::Storage => "ephemeral-storage",
        }
    }

    pub fn parse(self, text: &str) -> Option<u64> {
        scaled(text, if self == Self::Cpu { 1000.0 } else { 1.0 })
    }

    pub fn show(self, amount: u64) -> String {
        match self {
            _ if amount == 0 => "0".into(),
            Self::Cpu => format!("{amount}m"),
            _ if amount.is_multiple_of(1 << 20) => format!("{}Mi", amount >> 20),
            _ => amount.to_string(),
        }
    }
}

impl Amounts {
    pub fn get(&self, resource: Resource) -> Option<u64> {
        match resource {
            Resource::Cpu => self.cpu,
            Resource::Memory => self.memory,
            Resource::Storage => self.storage,
        }
    }

    pub fn set(&mut self, resource: Resource, amount: Option<u64>) {
        match resource {
            Resource::Cpu => self.cpu = amount,
            Resource::Memory => self.memory = amount,
            Resource::Storage => self.storage = amount,
        }
    }

    /// Returns `None` if no amount is set.
    pub fn to_quantities(self) -> Option<BTreeMap<String, Quantity>> {
        let entry =
            |resource: Resource| Some((resource.name().into(), Quantity(resource.show(self.get(resource)?))));
        (self != Self::default()).then(|| Resource::ALL.into_iter().filter_map(entry).collect())
    }
}

/// A Kubernetes quantity times `factor`, rounded up.
#[expect(clippy::cast_possible_truncation, clippy::cast_sign_loss, reason = "the cast saturates")]
pub fn scaled(text: &str, factor: f64) -> Option<u64> {
    const DECIMAL: [(&str, i32); 9] =
        [("n", -9), ("u", -6), ("m", -3), ("k", 3), ("M", 6), ("G", 9), ("T", 12), ("P", 15), ("E", 18)];
    let binary =
        (1..).zip(["Ki", "Mi", "Gi", "Ti", "Pi", "Ei"]).map(|(power, unit)| (unit, 1024_f64.powi(power)));
    let mut units = binary.chain(DECIMAL.map(|(unit, power)| (unit, 10_f64.powi(power))));
    let (number, unit) =
        units.find_map(|(unit, size)| Some((text.strip_suffix(unit)?, size))).unwrap_or((text, 1.0));
    // The margin keeps 0.1 * 1000 from becoming 101.
    Some((number.parse::<f64>().ok()? * unit * factor - 1e-6).ceil() as u64)
}

fn cpu<'de, D: Deserializer<'de>>(from: D) -> Result<Option<u64>, D::Error> {
    Ok(Option::<Quantity>::deserialize(from)?.and_then(|amount| Resource::Cpu.parse(&amount.0)))
}

fn bytes<'de, D: Deserializer<'de>>(from: D) -> Result<Option<u64>, D::Error> {
    Ok(Option::<Quantity>::deserialize(from)?.and_then(|amount| Resource::Memory.parse(&amount.0)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_every_form_of_a_quantity() {
        let cpu = ["100m", "0.1", "1", "1500u", "1e-1", "x"].map(|text| Resource::Cpu.parse(text));
        assert_eq!(cpu, [Some(100), Some(100), Some(1000), Some(2), Some(100), None]);
        let memory =
            ["1Ki", "1.5Gi", "128M", "12e3", "1500m"].map(|text| Resource::Memory.parse(text).unwrap());
        assert_eq!(memory, [1024, 3 << 29, 128_000_000, 12_000, 2]);
    }
}
