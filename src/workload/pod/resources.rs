//! The agent's requests and limits, fitted so that a pod that is admitted without it is admitted with it,
//! in the same QoS class.

use k8s_openapi::api::core::v1::{LimitRange, LimitRangeItem};

use super::{
    Pod, PodOptions,
    object::{Container, Resources},
};
use crate::object::quantity::{Amounts, Resource, scaled};

/// One item of a namespace's LimitRanges.
#[derive(Clone, Debug, Default)]
pub struct LimitRule {
    is_for_pod: bool,
    min: Amounts,
    max: Amounts,
    default_limit: Amounts,
    /// The ratio is in thousandths.
    ratio: Amounts,
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum NoRoom {
    #[error(
        "the agent needs {needed} of {resource}, but the pod's containers leave it {left} under the `max` for a Pod in the \
         namespace's LimitRange; lower their limits by the difference, or raise that `max`"
    )]
    PodMaximum { resource: &'static str, needed: String, left: String },
    #[error(
        "the namespace's LimitRange makes the agent request {needed} of {resource}, but the pod's containers leave it \
         {left} of `spec.resources.requests`; raise that request by the difference"
    )]
    PodRequest { resource: &'static str, needed: String, left: String },
}

impl LimitRule {
    pub fn all_of(range: &LimitRange) -> Vec<Self> {
        range.spec.iter().flat_map(|spec| &spec.limits).filter_map(Self::of).collect()
    }

    fn of(item: &LimitRangeItem) -> Option<Self> {
        let mut rule = Self { is_for_pod: item.type_ == "Pod", ..Self::default() };
        for resource in Resource::ALL {
            let [min, max, default, ratio] =
                [&item.min, &item.max, &item.default, &item.max_limit_request_ratio]
                    .map(|amounts| Some(amounts.as_ref()?.get(resource.name())?.0.as_str()));
            rule.min.set(resource, min.and_then(|text| resource.parse(text)));
            rule.max.set(resource, max.and_then(|text| resource.parse(text)));
            rule.default_limit.set(resource, default.and_then(|text| resource.parse(text)));
            rule.ratio.set(resource, ratio.and_then(|text| scaled(text, 1000.0)));
        }
        (rule.is_for_pod || item.type_ == "Container").then_some(rule)
    }
}

/// The agent's usual request and limit, and the least limit under which it still starts.
fn usual(resource: Resource) -> (u64, u64, u64) {
    match resource {
        Resource::Cpu => (1, 100, 10),
        Resource::Memory => (8 << 20, 32 << 20, 16 << 20),
        // The kubelet keeps up to 50 MiB of a container's log.
        Resource::Storage => (1 << 20, 100 << 20, 64 << 20),
    }
}

pub fn fit(pod: &Pod, options: &PodOptions<'_>, rules: &[LimitRule]) -> Result<Resources, NoRoom> {
    let mut fitted = Resources::default();
    // Resources that the annotation `agent-resources` sets are left to it.
    for resource in Resource::ALL.into_iter().filter(|it| !options.agent_resources.contains_key(it.name())) {
        let (request, limit) = Fit { pod, options, rules, resource }.choose()?;
        fitted.requests.set(resource, request);
        fitted.limits.set(resource, limit);
    }
    Ok(fitted)
}

struct Fit<'a> {
    pod: &'a Pod,
    options: &'a PodOptions<'a>,
    rules: &'a [LimitRule],
    resource: Resource,
}

impl Fit<'_> {
    fn choose(&self) -> Result<(Option<u64>, Option<u64>), NoRoom> {
        let Self { pod, resource, .. } = *self;
        let (usual_request, usual_limit, least_limit) = usual(resource);
        let (min, max) =
            (self.rule(false, |rule| rule.min).max().unwrap_or(0), self.rule(false, |rule| rule.max).min());
        let ratio = self.rules.iter().filter_map(|rule| rule.ratio.get(resource)).min();
        let (pod_request, pod_limit) =
            (pod.spec.resources.requests.get(resource), pod.spec.resources.limits.get(resource));
        let is_shared = pod_request.or(pod_limit).is_some();
        let is_set =
            |resource| pod.all_containers().any(|it| Self { resource, ..*self }.request(it) > Some(0));
        // Without a limit of its own, the agent would get the LimitRange's default, or break its ratio.
        let must_have_limit = self.rule(false, |rule| rule.default_limit).chain(ratio).next().is_some();
        // A pod stays BestEffort only if no container has a request or a limit.
        let is_best_effort =
            pod.spec.resources == Resources::default() && !Resource::QOS.into_iter().any(is_set);
        let needs_none = if resource == Resource::Storage { !must_have_limit } else { is_best_effort };
        if needs_none {
            return Ok((None, None));
        }

        // If every container has a limit, a ResourceQuota may require one. Otherwise a CPU limit would only
        // slow the start.
        let wants_limit =
            resource == Resource::Memory || pod.all_containers().all(|it| self.limit(it).is_some());
        let is_guaranteed = !is_shared && self.is_guaranteed();
        let mut limit = (must_have_limit || (wants_limit && !is_shared))
            .then(|| [max, pod_limit].into_iter().flatten().fold(usual_limit.max(min), u64::min));

        let mut request = if is_shared { 0 } else { usual_request };
        if let Some(pod_max) = self.rule(true, |rule| rule.max).min().filter(|_| pod_limit.is_none()) {
            let (left, needed) =
                (pod_max.saturating_sub(self.beside_agent(Self::limit)), least_limit.max(min));
            if left >= needed {
                limit = limit.map(|limit| limit.min(left));
            } else if must_have_limit || is_guaranteed {
                let [needed, left] = [needed, left].map(|amount| resource.show(amount));
                return Err(NoRoom::PodMaximum { resource: resource.name(), needed, left });
            } else {
                limit = None;
            }
            request = request.min(pod_max.saturating_sub(self.beside_agent(Self::request)));
        }

        let for_ratio =
            limit.zip(ratio).map_or(0, |(limit, ratio)| limit.saturating_mul(1000).div_ceil(ratio.max(1)));
        request = request.max(min).max(for_ratio).min(limit.unwrap_or(u64::MAX));
        if let Some(left) = pod_request
            .map(|all| all.saturating_sub(self.beside_agent(Self::request)))
            .filter(|left| *left < request)
        {
            let [needed, left] = [request, left].map(|amount| resource.show(amount));
            return Err(NoRoom::PodRequest { resource: resource.name(), needed, left });
        }
        Ok((Some(if is_guaranteed { limit.unwrap_or(request) } else { request }), limit))
    }

    fn rule(&self, is_for_pod: bool, field: fn(&LimitRule) -> Amounts) -> impl Iterator<Item = u64> {
        self.rules
            .iter()
            .filter(move |rule| rule.is_for_pod == is_for_pod)
            .filter_map(move |rule| field(rule).get(self.resource))
    }

    /// A workload's template has not been given its defaults yet.
    fn limit(&self, container: &Container) -> Option<u64> {
        container
            .resources
            .limits
            .get(self.resource)
            .or_else(|| self.rule(false, |rule| rule.default_limit).next())
    }

    fn request(&self, container: &Container) -> Option<u64> {
        container.resources.requests.get(self.resource).or_else(|| self.limit(container))
    }

    fn is_guaranteed(&self) -> bool {
        Resource::QOS.into_iter().all(|resource| {
            let fit = Self { resource, ..*self };
            self.pod.all_containers().all(|it| fit.limit(it) > Some(0) && fit.limit(it) == fit.request(it))
        })
    }

    /// The most that the pod's own containers take while the agent runs.
    fn beside_agent(&self, amount: fn(&Self, &Container) -> Option<u64>) -> u64 {
        let amounts = |containers: &mut dyn Iterator<Item = &Container>| {
            containers.filter_map(|it| amount(self, it)).collect::<Vec<_>>()
        };
        let sum = |amounts: Vec<u64>| amounts.into_iter().fold(0, u64::saturating_add);
        let init = || self.pod.spec.init_containers.iter().flatten();
        let sidecars = sum(amounts(&mut init().filter(|it| it.is_sidecar())));
        let apps = sum(amounts(&mut self.pod.spec.containers.iter()));
        let largest_init = amounts(&mut init().filter(|it| !it.is_sidecar())).into_iter().max().unwrap_or(0);
        sidecars.saturating_add(match self.options {
            PodOptions { bootstrapper_only: true, .. } => 0,
            PodOptions { init_first: true, .. } => apps.max(largest_init),
            _ => apps,
        })
    }
}
