//! The name of a pod, a Service or a Secret, as `gatehouse list` prints it, with or without its namespace.

use std::str::FromStr;

use kube::Client;

use crate::{
    cluster::pods,
    config::InvalidValue,
    status::certificates::Holder,
    wellknown::{is_dns_label, is_object_name},
};

#[derive(Clone, Debug, PartialEq)]
pub struct HolderName {
    namespace: Option<String>,
    holder: Holder,
}

impl FromStr for HolderName {
    type Err = InvalidValue;

    fn from_str(text: &str) -> Result<Self, InvalidValue> {
        let holder = |kind, name: &str| match kind {
            "pod" => Some(Holder::Pod(name.into())),
            "service" => Some(Holder::Service(name.into())),
            "secret" => Some(Holder::Secret(name.into())),
            _ => None,
        };
        let parts: Vec<_> = text.split('/').collect();
        let (namespace, holder) = match parts[..] {
            [name] => (None, holder("pod", name)),
            [kind @ ("service" | "secret"), name] => (None, holder(kind, name)),
            [namespace, name] => (Some(namespace), holder("pod", name)),
            [namespace, kind, name] => (Some(namespace), holder(kind, name)),
            _ => (None, None),
        };
        let is_valid = namespace.is_none_or(is_dns_label) && parts.iter().all(|part| is_object_name(part));
        holder.filter(|_| is_valid).map(|holder| Self { namespace: namespace.map(String::from), holder }).ok_or(
            InvalidValue("write NAMESPACE/POD, such as shop/db-0, or a name from `gatehouse list`, such as service/web"),
        )
    }
}

impl HolderName {
    /// Returns the namespace and the holder. `flag` is the value of `--namespace`, and is taken if that is the holder's.
    pub async fn resolve(self, client: &Client, flag: &mut Option<String>) -> (String, Holder) {
        if let Some(namespace) = self.namespace {
            return (namespace, self.holder);
        }
        // A namespace can be called `service` or `secret` too.
        if let Some((namespace, name)) = self.holder.to_string().split_once('/')
            && matches!(pods::get(client, namespace, name).await, Ok(Some(_)))
        {
            return (namespace.into(), Holder::Pod(name.into()));
        }
        (flag.take().unwrap_or_else(|| client.default_namespace().into()), self.holder)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_each_form_that_list_prints() {
        let name = |namespace: Option<&str>, holder| {
            Some(HolderName { namespace: namespace.map(String::from), holder })
        };
        assert_eq!("db-0".parse().ok(), name(None, Holder::Pod("db-0".into())));
        assert_eq!("shop/db-0".parse().ok(), name(Some("shop"), Holder::Pod("db-0".into())));
        assert_eq!("service/web".parse().ok(), name(None, Holder::Service("web".into())));
        assert_eq!("shop/secret/web.tls".parse().ok(), name(Some("shop"), Holder::Secret("web.tls".into())));
        for text in ["", "shop/", "a.b/c", "shop/job/x", "a/service/b/c", "service/../x", "shop/db?x"] {
            assert!(text.parse::<HolderName>().unwrap_err().to_string().contains("NAMESPACE/POD"), "{text}");
        }
    }
}
