//! Why one Service has or lacks its Secret.

use kube::{Client, core::ObjectMeta};

use super::{
    Error, Outcome, Report,
    certificates::{Delivery, Holder, Row, of_pair, trusted_roots},
    pod::{certificate, check_namespace},
};
use crate::{
    cluster::{installed::Installed, service_secrets},
    workload::state::State,
};

/// Returns the Service and its Secret, given either. One of the two may be missing.
pub async fn find(
    client: &Client,
    namespace: &str,
    holder: &Holder,
) -> Result<(Option<ObjectMeta>, Option<ObjectMeta>), Error> {
    let is_named = |object: &Option<ObjectMeta>, name: &String| {
        object.as_ref().is_some_and(|it| it.name.as_ref() == Some(name))
    };
    let found =
        service_secrets::list(client, Some(namespace)).await?.into_iter().find(|(service, secret)| {
            match holder {
                Holder::Service(name) => is_named(service, name),
                Holder::Secret(name) => is_named(secret, name),
                Holder::Pod(_) => false,
            }
        });
    found.ok_or_else(|| Error::NoHolder { namespace: namespace.into(), holder: holder.to_string() })
}

pub async fn explain(installed: &Installed, namespace: &str, holder: &Holder) -> Result<Report, Error> {
    let (client, mut report) = (&installed.client, Report::default());
    let pair = find(client, namespace, holder).await?;
    report.add("namespace", check_namespace(installed, namespace).await);
    let roots = trusted_roots(client, namespace).await.unwrap_or_else(|error| {
        report.add("trust bundle", Err(error.into()));
        None
    });
    if let Some((_, holder, record)) = of_pair(client, pair).await {
        let row = Row::new(namespace, holder, record, Delivery::Secret, roots.as_deref());
        let finding = match row.state {
            State::Unknown => Outcome::Failed.with(&row.detail),
            State::Valid if !row.detail.is_empty() => Outcome::Warning.with(&row.detail),
            _ => certificate(&row),
        };
        report.add("certificate", finding);
    }
    Ok(report)
}
