//! What to do about a webhook configuration, given what it is and what it should be.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelectorRequirement;

use super::{
    value_of,
    webhooks::{Configuration, ConfigurationId},
};

/// The operator doesn't repair a configuration that has this annotation set to `true`.
pub const PAUSE_ANNOTATION: &str = "gatehouse.dev/pause-repair";
/// The ReplicaSet that last registered.
pub const ROLLOUT_ANNOTATION: &str = "gatehouse.dev/rollout";

#[derive(Debug, PartialEq)]
pub enum RegistrationAction {
    Create(Configuration),
    Replace(Configuration),
    Delete,
}

/// Where a replica stands in the rollouts of its Deployment.
#[derive(Clone, Debug)]
pub struct Rollout {
    pub replica_set: String,
    pub is_current: bool,
}

/// A replica of an older rollout stays in charge until a newer one has registered, since a rollout can stall.
/// A replica outside a Deployment is always in charge.
pub fn is_in_charge(rollout: Option<&Rollout>, mutating: Option<&Configuration>) -> bool {
    let stamp = mutating.and_then(|live| value_of(live.metadata.annotations.as_ref(), ROLLOUT_ANNOTATION));
    rollout.is_none_or(|rollout| rollout.is_current || stamp == Some(&rollout.replica_set))
}

pub fn is_paused(live: &Configuration) -> bool {
    value_of(live.metadata.annotations.as_ref(), PAUSE_ANNOTATION)
        .is_some_and(|value| value.eq_ignore_ascii_case("true"))
}

pub fn decide(
    id: ConfigurationId,
    desired: Option<Configuration>,
    live: Option<&Configuration>,
    in_charge: bool,
    keep_selector_keys: &[String],
) -> Option<RegistrationAction> {
    match (desired, live) {
        (_, Some(_)) if !in_charge => None,
        (desired, Some(live)) if is_paused(live) => restamp(&desired?, live).map(RegistrationAction::Replace),
        (None, None) => None,
        (None, Some(_)) => Some(RegistrationAction::Delete),
        // The newer rollout may have deleted this configuration on purpose. The other two always exist.
        (Some(_), None) if !in_charge && id == ConfigurationId::NamespaceProtection => None,
        (Some(desired), None) => Some(RegistrationAction::Create(desired)),
        (Some(desired), Some(live)) => Some(merge(desired, live, keep_selector_keys))
            .filter(|merged| merged != live)
            .map(RegistrationAction::Replace),
    }
}

/// Even a paused configuration says which rollout is in charge, or two would fight over the others.
fn restamp(desired: &Configuration, live: &Configuration) -> Option<Configuration> {
    let stamp = value_of(desired.metadata.annotations.as_ref(), ROLLOUT_ANNOTATION)?;
    let mut stamped = live.clone();
    stamped.metadata.annotations.get_or_insert_default().insert(ROLLOUT_ANNOTATION.into(), stamp.into());
    (stamped != *live).then_some(stamped)
}

/// Combines our hooks and metadata with the additions that other parties are allowed to make.
fn merge(desired: Configuration, live: &Configuration, keep_selector_keys: &[String]) -> Configuration {
    let mut metadata = live.metadata.clone();
    metadata.labels.get_or_insert_default().extend(desired.metadata.labels.into_iter().flatten());
    metadata.annotations.get_or_insert_default().extend(desired.metadata.annotations.into_iter().flatten());
    // An owner that lingered from another installation would keep the hooks alive past an uninstall.
    metadata.owner_references = desired.metadata.owner_references.or(metadata.owner_references);

    let mut webhooks = desired.webhooks;
    for hook in &mut webhooks {
        let Some(selector) = &mut hook.namespace_selector else { continue };
        let live_selector = live
            .webhooks
            .iter()
            .find(|live| live.name == hook.name)
            .and_then(|live| live.namespace_selector.as_ref());
        let ours = selector.match_expressions.clone().unwrap_or_default();
        for expression in live_selector.iter().flat_map(|live| live.match_expressions.iter().flatten()) {
            let is_listed = keep_selector_keys.contains(&expression.key);
            let extended = ours.iter().position(|own| is_exclusion(own) && is_exclusion(expression));
            let own_values = extended.and_then(|index| ours[index].values.as_deref()).unwrap_or_default();
            let values = expression.values.as_deref().unwrap_or_default();
            let is_extension = is_exclusion(expression)
                && own_values.iter().all(|name| values.contains(name))
                && values
                    .iter()
                    .all(|name| is_listed || own_values.contains(name) || is_platform_namespace(name));
            let expressions = &mut selector.match_expressions;
            match extended.and_then(|index| expressions.as_mut()?.get_mut(index)) {
                Some(own) if is_extension => *own = expression.clone(),
                _ if (is_listed || is_extension) && !ours.contains(expression) => {
                    expressions.get_or_insert_default().push(expression.clone());
                }
                _ => {}
            }
        }
    }
    Configuration { metadata, webhooks, ..desired }
}

/// GKE Autopilot adds its own namespaces to this expression in each hook, or adds the expression.
fn is_exclusion(expression: &LabelSelectorRequirement) -> bool {
    expression.key == "kubernetes.io/metadata.name" && expression.operator == "NotIn"
}

fn is_platform_namespace(name: &str) -> bool {
    ["kube-", "gke-", "gmp-"].iter().any(|prefix| name.starts_with(prefix))
}

#[cfg(test)]
mod tests;
