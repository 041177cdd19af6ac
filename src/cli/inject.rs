//! `gatehouse inject`

use std::{path::PathBuf, process::ExitCode};

use anyhow::{Context, Result};
use serde_json::Value;

use super::{dns_label, input, print};
use crate::{
    config::{BaseUrl, NamePolicy, yaml},
    inject::{AgentImage, AuthorityUrls, BootstrapInputs, Injector, TokenRef},
    operator,
    pki::Name,
    policy::{self, ClosedNamespace, Denial, Rules, names::service_names, pod_certificate::NoKubeletSupport},
    wellknown::Installation,
    workload::{
        self, annotations,
        pod::{Pod, PodTemplate, Workload},
        secret::{Service, request, service},
    },
};

const EXAMPLES: &str = "\
Examples:
  gatehouse inject -f app.yaml --diff
  helm template shop ./chart | gatehouse inject --config gatehouse.yaml -n shop >/dev/null

The output is for review, not for applying: it lacks the token and the root's fingerprint, which exist only in a cluster.
With `enrollment: podCertificate` or `auto`, it assumes a cluster that serves PodCertificateRequests.
If step-ca is the issuer, it assumes a cluster older than 1.37, where such pods get the agent.
The exit code is 1 if a pod would be denied.";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct InjectArgs {
    /// The manifests, or - for standard input
    #[arg(short, long, value_name = "FILE", default_value = "-")]
    filename: PathBuf,
    /// The operator's config file [default: that of a default `helm install`]
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// The namespace for objects that don't specify one
    #[arg(short, long, default_value = "default", value_parser = dns_label)]
    namespace: String,
    /// Show only what changes
    #[arg(long)]
    diff: bool,
    /// The operator's namespace
    #[arg(long, default_value = "gatehouse", value_parser = dns_label)]
    operator_namespace: String,
    /// The name of the operator's Service
    #[arg(long, default_value = "gatehouse", value_parser = dns_label)]
    service_name: String,
    /// The image of the injected containers
    #[arg(long, default_value = operator::DEFAULT_IMAGE)]
    agent_image: String,
}

pub fn run(args: &InjectArgs) -> Result<ExitCode> {
    let webhook = OfflineWebhook::new(args)?;
    let documents = input::read(&args.filename, input::MAX_MANIFESTS, yaml::documents)?;
    // Empty input usually means that an earlier command in a pipe has failed.
    anyhow::ensure!(!documents.is_empty(), "the input holds no objects");
    let (mut output, mut denied) = (Vec::new(), false);
    for original in yaml::objects(documents) {
        let name = original["metadata"]["name"].as_str().or(original["metadata"]["generateName"].as_str());
        let title = format!("{}/{}", original["kind"].as_str().unwrap_or_default(), name.unwrap_or_default());
        let mut object = original.clone();
        match mutate(&webhook, &mut object, args).with_context(|| title.clone())? {
            Ok(warnings) => warnings.iter().for_each(|warning| eprintln!("warning: {title}: {warning}")),
            Err(denial) => {
                eprintln!("denied: {title}: {denial}");
                denied = true;
            }
        }
        let after = yaml::to_string(&object)?;
        output.push(if args.diff {
            let before = yaml::to_string(&original)?;
            similar::TextDiff::from_lines(&before, &after).unified_diff().header(&title, &title).to_string()
        } else {
            after
        });
    }
    print(output.join(if args.diff { "" } else { "---\n" }))?;
    Ok(if denied { ExitCode::FAILURE } else { ExitCode::SUCCESS })
}

/// The parts of the operator's webhook that work offline.
struct OfflineWebhook {
    injector: Injector,
    rules: Rules,
    step_ca: Option<BaseUrl>,
}

impl OfflineWebhook {
    fn new(args: &InjectArgs) -> Result<Self> {
        let config = input::config_or_charts(args.config.as_deref())?;
        if config.name_policy() == NamePolicy::Open {
            eprintln!(
                "warning: with this config almost any name passes; the chart's default is `namePolicy: strict`"
            );
        }
        let own = service_names(&args.service_name, &args.operator_namespace, &config.cluster_domain());
        let image = AgentImage { name: args.agent_image.clone(), pull_policy: None };
        let injector =
            Injector::new(&config, &image).with_context(|| operator::config_name(args.config.as_deref()))?;
        Ok(Self {
            injector,
            rules: Rules::new(&config, own.into()),
            step_ca: config.issuer().remote_url().cloned(),
        })
    }
}

/// The inner result is the webhook's verdict, with its warnings.
fn mutate(
    OfflineWebhook { injector, rules, step_ca }: &OfflineWebhook,
    object: &mut Value,
    args: &InjectArgs,
) -> Result<Result<Vec<String>, Denial>> {
    anyhow::ensure!(
        object["kind"].is_string() && object["apiVersion"].is_string(),
        "a document has no `kind` or no `apiVersion`"
    );
    let namespace = object["metadata"]["namespace"]
        .as_str()
        .filter(|name| !name.is_empty())
        .unwrap_or(&args.namespace)
        .to_owned();
    if object["kind"] == "Service" && object["apiVersion"] == "v1" {
        return Ok(Ok(yaml::typed::<Service>(object)?.warnings(&namespace, rules)));
    }
    if object["kind"] == "Ingress" {
        return Ok(Ok(Vec::from_iter(service::ingress_warning(&yaml::typed(&object["metadata"])?))));
    }
    if object["kind"] == "Secret" && object["apiVersion"] == "v1" {
        return Ok(Ok(request::warnings(&yaml::typed(&object["metadata"])?, &namespace, rules)));
    }
    let Some(PodTemplate { pointer, pod, misplaced }) = pod_template(object)? else {
        let skipped = || {
            format!(
                "not checked: it has the annotation {}, but no pod template in a usual place",
                annotations::NAME
            )
        };
        return Ok(Ok(asks_for_a_certificate(object).then(skipped).into_iter().collect()));
    };
    let template = object.pointer_mut(pointer).context("the pod template is missing")?;
    // Refuses a wrong type, and a `yes` whose meaning depends on the YAML version.
    yaml::typed::<k8s_openapi::api::core::v1::PodTemplateSpec>(template)?;

    if pod.asks_for_files() && policy::is_exempt(&namespace, &args.operator_namespace) {
        return Ok(Ok(misplaced
            .into_iter()
            .chain([ClosedNamespace::Exempt(namespace).to_string()])
            .collect()));
    }
    let kubelet = if step_ca.is_some() { Err(NoKubeletSupport::NeedsCsr) } else { Ok(()) };
    let decision = match workload::pod::decide(
        &pod,
        &namespace,
        rules,
        &[],
        &injector.profile(kubelet, step_ca.is_some()),
    ) {
        Ok(Some(decision)) => decision,
        Ok(None) => {
            return Ok(Ok(workload::pod::warnings_without_name(&pod).into_iter().chain(misplaced).collect()));
        }
        Err(denial) => return Ok(Err(denial)),
    };
    let token = decision.token_subject().map(|subject| TokenRef::new(subject, ""));
    let own = Installation { namespace: args.operator_namespace.clone(), name: args.service_name.clone() };
    let service = Name::Dns(own.host());
    let authority =
        &AuthorityUrls { by_name: BaseUrl::new(service, operator::DEFAULT_AUTHORITY_PORT), by_address: None };
    let inputs =
        BootstrapInputs { authority, step_ca: step_ca.as_ref(), fingerprint: "", token: token.as_ref() };
    match injector.patch(&decision, &inputs) {
        Ok(Some(patch)) => {
            json_patch::patch(template, &serde_json::from_slice::<json_patch::Patch>(&patch)?)?;
        }
        Ok(None) => {}
        Err(denial) => return Ok(Err(denial)),
    }
    Ok(Ok(decision.warnings().into_iter().chain(misplaced).collect()))
}

/// Returns `None` for an object with no pod template that we can find.
fn pod_template(object: &Value) -> Result<Option<PodTemplate>> {
    const KINDS: [&str; 8] = [
        "Pod",
        "Deployment",
        "StatefulSet",
        "DaemonSet",
        "ReplicaSet",
        "ReplicationController",
        "Job",
        "CronJob",
    ];
    let kind = object["kind"].as_str().unwrap_or_default();
    if let Some(known) = KINDS.iter().find(|known| known.eq_ignore_ascii_case(kind) && **known != kind) {
        anyhow::bail!("there is no kind `{kind}`; write `{known}`");
    }
    let has_pod =
        |pointer: &str| object.pointer(&format!("{pointer}/spec/containers")).is_some_and(Value::is_array);
    Ok(match kind {
        "Pod" => Some(yaml::typed::<Pod>(object)?.into()),
        "PodTemplate" if has_pod("/template") => {
            Some(PodTemplate { pointer: "/template", ..yaml::typed::<Pod>(&object["template"])?.into() })
        }
        // Other projects' kinds, such as a DeploymentConfig or a Rollout, keep their template in the same place.
        _ if KINDS.contains(&kind)
            || has_pod("/spec/template")
            || has_pod("/spec/jobTemplate/spec/template") =>
        {
            yaml::typed::<Workload>(object)?.into_template()
        }
        _ => None,
    })
}

fn asks_for_a_certificate(value: &Value) -> bool {
    match value {
        Value::Object(entries) => {
            entries.contains_key(annotations::NAME) || entries.values().any(asks_for_a_certificate)
        }
        Value::Array(items) => items.iter().any(asks_for_a_certificate),
        _ => false,
    }
}
