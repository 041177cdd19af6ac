//! Copies of an injected pod. `kubectl debug --copy-to` keeps the agent and drops the annotations, without
//! which the agent would get no certificate. So the agent's container carries them too.

use std::collections::BTreeMap;

use super::{AgentKind, Pod, object::Restored};
use crate::{
    wellknown::env,
    workload::annotations::{
        CONTAINERS, DURATION, MOUNT_PATH, NAME, SANS, SPIFFE, STATUS, TRUST_ONLY, VOLUME,
    },
};

/// The annotations that are read again after the first injection.
const CARRIED: [&str; 7] = [NAME, TRUST_ONLY, SANS, DURATION, SPIFFE, MOUNT_PATH, CONTAINERS];

impl Pod {
    /// The value of [`env::REQUEST`], or `None` if it would hold only the common name, which the agent has anyway.
    pub fn carried_annotations(&self, common_name: &str) -> Option<String> {
        let carried: BTreeMap<_, _> =
            CARRIED.into_iter().filter_map(|key| Some((key, self.annotation(key)?))).collect();
        (carried != [(NAME, common_name)].into()).then(|| serde_json::json!(carried).to_string())
    }

    /// Gives a copy its annotations back, and notes them for the patch.
    pub fn restore_annotations(&mut self) {
        let agent = self.init_agents().find(|agent| agent.kind == AgentKind::Gatehouse);
        let Some(agent) = agent.filter(|_| !self.asks_for_files()) else { return };
        let variable = |name| agent.container.variable(name).map(|(_, value)| value.replace("$$", "$"));
        let carried = variable(env::REQUEST).filter(|json| json.len() <= 256 << 10);
        let mut restored: BTreeMap<String, String> =
            carried.and_then(|json| serde_json::from_str(&json).ok()).unwrap_or_default();
        restored.retain(|key, _| CARRIED.contains(&key.as_str()));
        restored.entry(NAME.into()).or_insert_with(|| variable(env::COMMON_NAME).unwrap_or_default());
        restored.extend([(STATUS.into(), "injected".into()), (VOLUME.into(), agent.volume.into())]);

        let had_annotations = self.metadata.annotations.is_some();
        self.metadata.annotations.get_or_insert_default().extend(restored.clone());
        self.restored = Some(Restored { annotations: restored, had_annotations });
    }
}
