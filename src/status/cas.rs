//! Who signs, for how long yet, and how far a change of root has come.

use jiff::Timestamp;

use super::{CheckError, Finding, Outcome, Report};
use crate::{
    ca::{CaSigner, Stored, notes::Note, rotation},
    cluster::installed::Installed,
    issuer::store::{CaStore, StoreError},
    pki::Cert,
};

/// Returns the root that signs.
pub async fn check_serving(installed: &Installed, report: &mut Report) -> Option<Cert> {
    let store = CaStore::serving(&installed.client, &installed.installation);
    let loaded = load(&store).await;
    if let Err(CheckError::Ca(StoreError::Damaged { secret, source })) = loaded {
        let why = format!("{secret} is damaged: {source}. It needs no backup: the operator writes it again");
        report.add("serving CA", Outcome::Failed.with(why));
        return None;
    }
    check("serving CA", &store, loaded, report)?.ca.signer.roots().first().cloned()
}

pub async fn check_workload(installed: &Installed, report: &mut Report) -> Option<Stored> {
    let store = CaStore::workload(&installed.client, &installed.installation);
    check("workload CA", &store, load(&store).await, report)
}

async fn load(store: &CaStore) -> Result<Stored, CheckError> {
    store.load().await?.ok_or_else(|| CheckError::NoSecret(store.to_string()))
}

fn check(
    name: &str,
    store: &CaStore,
    loaded: Result<Stored, CheckError>,
    report: &mut Report,
) -> Option<Stored> {
    let (stored, now) = (loaded.map_err(|error| report.add(name, Err(error))).ok()?, Timestamp::now());
    let (long_wait, Stored { ca, notes, .. }) = (stored.long_wait(now), &stored);
    report.add(name, describe(&stored));
    check_hurry(&stored, report);
    if let Some(problem) = notes.get(Note::Problem) {
        report.add("CA source", Outcome::Failed.with(problem));
    }
    for warning in ca.newest().warnings() {
        report.add("CA files", Outcome::Warning.with(warning));
    }
    if notes.names_root_of(Note::InDoubt, ca) {
        report.add("CA in use", Outcome::Warning.with(store.explain_doubt(ca)));
    }
    if notes.get(Note::SetAside).is_some() {
        let why = format!(
            "the annotation {} on {store} has not taken effect; it needs the fingerprint of the root that signs, and a change to another issuer under way",
            Note::SetAside.key()
        );
        report.add("CA in use", Outcome::Warning.with(why));
    }
    if let Some(error) = notes.get(Note::Stalled) {
        report.add("rotation", Outcome::Failed.with(format!("the next step for the {name} fails: {error}")));
    }
    if let Some(next) = ca.next.as_ref().filter(|next| rotation::awaits_signer(next, now)) {
        let why =
            format!("it waits for {} to work, or to be renewed if that is about to expire", next.signer);
        report.add("rotation", Outcome::Warning.with(why));
    }
    if let Some(end) = long_wait {
        let held = match notes.get(Note::WaitsFor) {
            Some(name) => format!("the certificate that Secret {name} held when the wait began"),
            None => "a long-lived certificate that was issued earlier".into(),
        };
        report.add(
            "rotation",
            Outcome::Ok.with(format!("it waits until {end:.0}, because an app may still use {held}")),
        );
    }
    if let Some(until) = notes.time(Note::CutShort).filter(|until| *until > now) {
        let why = format!(
            "the new root began to sign early, so until {until:.0} an app that reads its roots only once may reject its peers; restart such apps"
        );
        report.add("rotation", Outcome::Warning.with(why));
    }
    Some(stored)
}

fn check_hurry(stored: &Stored, report: &mut Report) {
    if let Some(deadline) = stored.deadline.filter(|it| it.at < Timestamp::now() && stored.ca.is_changing()) {
        let why = format!("its deadline passed at {}; the other checks say what holds it up", deadline.at);
        report.add("rotation", Outcome::Failed.with(why));
    }
    if stored.has_revoked_signer() {
        let why = "Vault has revoked it, so nothing is issued until Vault gives another";
        report.add("intermediate", Outcome::Failed.with(why));
    } else if stored.is_withdrawn(&stored.ca.signer) {
        let why = "`gatehouse ca rotate --intermediate` has withdrawn it, and it signs until its source gives one with a new key";
        report.add("intermediate", Outcome::Warning.with(why));
    }
}

fn describe(stored @ Stored { ca, .. }: &Stored) -> Finding {
    let (signer, stage) = (&ca.signer, rotation::describe(stored));
    let detail = match (signer, signer.local().ok().flatten(), signer.roots().first()) {
        (CaSigner::StepCa(_), ..) => format!("{signer}; the operator's Events say whether it answers"),
        (_, Some(local), _) if local.not_after() <= Timestamp::now() => {
            return Outcome::Failed
                .with(format!("{signer} expired at {}, and has to be renewed; {stage}", local.not_after()));
        }
        (_, Some(local), Some(root)) => {
            format!("{signer}: root expires {}, intermediate {}", root.not_after, local.not_after())
        }
        (.., None) => return Outcome::Failed.with("there is no CA yet, so no pod gets a certificate"),
        (_, None, _) => {
            return Outcome::Failed.with(format!("the old issuer can't sign, so a new one takes over within two minutes of its root being published; {stage}"));
        }
    };
    let is_stuck = ca.next.as_ref().is_some_and(|next| next.switch_at.is_none());
    Ok((if is_stuck { Outcome::Warning } else { Outcome::Ok }, format!("{detail}; {stage}")))
}
