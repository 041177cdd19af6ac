//! Who must trust each of the two CAs.

use std::rc::Rc;

use crate::{
    ca::{
        Ca,
        holdup::{Holdup, LastingSecret},
    },
    cluster::{ClusterError, consumers::Consumers, survey::Survey},
    controller::{registration::Registrar, trust_bundle::Publisher},
    live::discovery::LiveApis,
    rotation::Audience,
};

pub struct Workloads {
    pub bundles: Rc<Publisher>,
    pub consumers: Consumers,
    pub survey: Survey,
    pub apis: LiveApis,
}

/// This is `None` if the webhooks are registered by hand.
pub struct ApiServer(pub Option<Rc<Registrar>>);

impl Audience for Workloads {
    async fn awaited(&self, ca: &Ca) -> Result<Vec<Holdup>, ClusterError> {
        let roots = &ca.roots();
        let apis = self.apis.borrow().clone();
        Ok([self.consumers.behind(&apis, roots, &ca.signing_roots()).await?, self.bundles.awaited(roots)]
            .concat())
    }

    async fn lasting_secret(&self, ca: &Ca) -> Result<Option<LastingSecret>, ClusterError> {
        self.consumers.lasting_secret(ca).await
    }

    fn survey(&self) -> Option<&Survey> {
        Some(&self.survey)
    }
}

impl Audience for ApiServer {
    /// We can't tell when configurations that are applied by hand get a new root, so the old one serves as
    /// long as it can.
    async fn awaited(&self, ca: &Ca) -> Result<Vec<Holdup>, ClusterError> {
        let roots = &ca.roots();
        Ok(match &self.0 {
            Some(registrar) if registrar.has_published(roots).await? => Vec::new(),
            _ => vec![Holdup::WebhookConfigurations],
        })
    }

    async fn lasting_secret(&self, _: &Ca) -> Result<Option<LastingSecret>, ClusterError> {
        Ok(None)
    }

    fn survey(&self) -> Option<&Survey> {
        None
    }
}
