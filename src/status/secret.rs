//! Why a Secret has or lacks its certificate.

use kube::{Client, core::ObjectMeta};

use super::{
    CheckError, Outcome, Report,
    certificates::{Holder, ListedDelivery, Row, SecretRecord, of_pair, trusted_roots},
    pod::{certificate, check_namespace},
};
use crate::{
    cluster::{installed::Installed, namespaces, secrets},
    workload::state::State,
};

/// Returns the Service and its Secret, given either. One of the two may be missing.
pub async fn find(
    client: &Client,
    namespace: &str,
    holder: &Holder,
) -> Result<(Option<ObjectMeta>, Option<ObjectMeta>), CheckError> {
    let is_named = |object: &Option<ObjectMeta>, name: &String| {
        object.as_ref().is_some_and(|it| it.name.as_ref() == Some(name))
    };
    let mut all = secrets::list(client, Some(namespace)).await?;
    all.extend(
        secrets::delivered(client, Some(namespace)).await?.into_iter().map(|secret| (None, Some(secret))),
    );
    let found = all.into_iter().find(|(service, secret)| match holder {
        Holder::Service(name) => is_named(service, name),
        Holder::Secret(name) => is_named(secret, name),
        Holder::Pod(_) => false,
    });
    found.ok_or_else(|| CheckError::NoHolder { namespace: namespace.into(), holder: holder.to_string() })
}

pub async fn explain(installed: &Installed, namespace: &str, holder: &Holder) -> Result<Report, CheckError> {
    let (client, mut report) = (&installed.client, Report::default());
    let own = &installed.installation.namespace;
    let pair = find(client, namespace, holder).await?;
    report.add(
        "namespace",
        check_namespace(namespace, namespaces::check_open_to_secrets(client, namespace, own).await),
    );
    let roots = trusted_roots(client, namespace).await.unwrap_or_else(|error| {
        report.add("trust bundle", Err(error.into()));
        None
    });
    if let Some(SecretRecord { holder, record, delivery, .. }) = of_pair(client, pair).await {
        let row = Row::new(namespace, holder, record, &delivery, roots.as_deref());
        let finding = match row.state {
            State::Unknown if delivery != ListedDelivery::Takeover => Outcome::Failed.with(&row.detail),
            State::Valid if !row.detail.is_empty() => Outcome::Warning.with(&row.detail),
            _ => certificate(&row),
        };
        report.add("certificate", finding);
    }
    Ok(report)
}
