//! Everyone who holds a certificate or trusts the roots.
//!
//! Any of them may start at any moment, so only the worst of each kind is kept: the last certificate to expire under each
//! root, and the last app to keep each set of roots.

use std::{collections::VecDeque, rc::Rc, time::Duration};

use jiff::Timestamp;

use crate::pki::Cert;

/// The longest that the kubelet takes to bring a changed bundle to a pod.
pub const KUBELET_DELAY: Duration = Duration::from_secs(90);

pub type SharedRoots = Rc<Vec<Cert>>;

#[derive(Default)]
pub struct SimulatedConsumers {
    /// What `caBundle` fields hold, and Secrets whose apps reload them.
    pub published: SharedRoots,
    /// What pods with a renewer hold, and those whose key the kubelet has.
    pub delivered: SharedRoots,
    pub on_the_way: VecDeque<(Timestamp, SharedRoots)>,
    /// `bootstrapper-only` pods, and apps that read a Secret once. They keep their roots until their certificate expires.
    pub read_once: Vec<Held<SharedRoots>>,
    /// The root of each certificate.
    pub certificates: Vec<Held<Cert>>,
    /// When the certificate expires that is in a Service's Secret now.
    pub secret: Option<Timestamp>,
}

pub struct Held<T> {
    pub what: T,
    pub until: Timestamp,
    /// Whether the admin has cut it off.
    pub is_cut_off: bool,
}

impl SimulatedConsumers {
    pub fn publish(&mut self, roots: Vec<Cert>, now: Timestamp) {
        if !roots.is_empty() && roots != *self.published {
            self.published = roots.into();
            self.on_the_way.push_back((now + KUBELET_DELAY, self.published.clone()));
        }
    }

    pub fn advance(&mut self, now: Timestamp) {
        while let Some((_, roots)) = self.on_the_way.pop_front_if(|(at, _)| *at <= now) {
            self.delivered = roots;
        }
        self.read_once.retain(|app| app.until > now);
        self.certificates.retain(|certificate| certificate.until > now);
    }

    /// Starts an app that keeps the certificate, and `roots`, for as long as it can.
    pub fn start(
        &mut self,
        root: &Cert,
        roots: &SharedRoots,
        until: Timestamp,
        is_cut_off: bool,
        is_restarted: bool,
    ) {
        hold(&mut self.certificates, root, until, is_cut_off);
        hold(&mut self.read_once, roots, until, is_cut_off || is_restarted);
    }

    pub fn cut_off(&mut self) {
        self.read_once.iter_mut().for_each(|app| app.is_cut_off = true);
        self.certificates.iter_mut().for_each(|certificate| certificate.is_cut_off = true);
    }
}

fn hold<T: Clone + PartialEq>(all: &mut Vec<Held<T>>, what: &T, until: Timestamp, is_cut_off: bool) {
    match all.iter_mut().find(|held| held.is_cut_off == is_cut_off && held.what == *what) {
        Some(held) => held.until = held.until.max(until),
        None => all.push(Held { what: what.clone(), until, is_cut_off }),
    }
}
