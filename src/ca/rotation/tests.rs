use super::*;
use crate::ca::{HeldKey, SignerSource};

const START: Timestamp = Timestamp::constant(1_800_000_000, 0);
const HOUR: Duration = Duration::from_hours(1);

/// Runs hour by hour, and returns the hour of each step.
fn run(longest: &str, published: bool, hours: impl Iterator<Item = u32>) -> Vec<(u32, RotationStep)> {
    let config =
        format!("{{maxCertLifetime: {longest}, ca: {{rootLifetime: 90h, intermediateLifetime: 60h}}}}");
    let schedule = Schedule::workload(&Config::parse(config.as_bytes()).unwrap());
    let (mut ca, mut steps) = (schedule.create(START).unwrap(), Vec::new());
    for hour in hours {
        let now = START + hour * HOUR + Duration::from_secs(1);
        while let Some(step) = schedule.due(
            &ca,
            RotationProgress { is_published: published, ..RotationProgress::default() },
            now,
        ) {
            ca = schedule.take(step, &ca, now).unwrap().unwrap();
            steps.push((hour, step));
        }
        assert!(ca.signer.local().unwrap().unwrap().not_after() > now, "can't sign in hour {hour}");
    }
    steps
}

#[test]
fn publishes_waits_switches_waits_and_retires() {
    let expected = [
        (40, RotationStep::RenewIntermediate),
        (60, RotationStep::Begin),
        (60, RotationStep::Schedule),
        (63, RotationStep::Switch),
        (66, RotationStep::Retire),
    ];
    assert_eq!(run("2h", true, 0..100), expected);
}

#[test]
fn switches_to_an_unpublished_root_only_just_before_the_old_one_expires() {
    assert!(run("2h", false, 0..100).contains(&(86, RotationStep::Switch)));
}

#[test]
fn keeps_signing_when_leaves_may_live_as_long_as_the_root() {
    assert!(run("90h", true, 0..400).contains(&(90, RotationStep::Retire)));
}

#[test]
fn recovers_after_every_root_has_expired() {
    assert_eq!(run("2h", false, [60, 1000].into_iter()).last(), Some(&(1000, RotationStep::Retire)));
}

fn schedule(config: &str) -> Schedule {
    Schedule::workload(&Config::parse(format!("{{maxCertLifetime: 2h, {config}}}").as_bytes()).unwrap())
}

fn root() -> CaKeyPair {
    CaKeyPair::new_ca("Root", None, 10_000 * HOUR, START).unwrap()
}

fn under(root: &CaKeyPair) -> CaSigner {
    let CaKeyPair { cert, key } = CaKeyPair::new_ca("Issuing", Some(root), 10_000 * HOUR, START).unwrap();
    CaSigner::Key(HeldKey {
        source: SignerSource::Imported,
        key,
        chain: vec![cert],
        roots: vec![root.cert.clone()],
        warnings: Vec::new(),
    })
}

#[test]
fn a_signer_that_cannot_sign_is_waited_for_only_until_pods_have_the_new_root() {
    let schedule = schedule("ca: {imported: true}");
    let proposed = schedule
        .propose(&Ca::new(CaSigner::Absent { roots: vec![root().cert] }), under(&root()), START)
        .unwrap();
    let unable = |minutes| RotationProgress {
        unable_for: Some(Duration::from_mins(minutes)),
        ..RotationProgress::default()
    };
    assert_eq!(schedule.due(&proposed, unable(60), START), None);
    let published = schedule.take(RotationStep::Schedule, &proposed, START).unwrap().unwrap();
    assert_eq!(
        [1, 2].map(|minutes| schedule.due(&published, unable(minutes), START)),
        [None, Some(RotationStep::Switch)]
    );
}

#[test]
fn a_root_that_the_user_lists_beside_the_old_one_has_the_overlap_too() {
    let (schedule, [old, new]) = (schedule("ca: {imported: true}"), [root(), root()]);
    let listing = |signing: &CaKeyPair, other: &CaKeyPair| match under(signing) {
        CaSigner::Key(held) => {
            CaSigner::Key(HeldKey { roots: vec![signing.cert.clone(), other.cert.clone()], ..held })
        }
        other => other,
    };
    let added = schedule.propose(&Ca::new(under(&old)), listing(&old, &new), START).unwrap();
    let swapped = schedule.propose(&added, listing(&new, &old), START).unwrap();
    assert_eq!(swapped.roots(), [old.cert.clone(), new.cert.clone()]);
    let removed = schedule.propose(&Ca::new(listing(&new, &old)), under(&new), START).unwrap();
    assert_eq!(removed.retiring.map(|it| it.roots), Some(vec![old.cert]));
}

#[test]
fn a_signer_near_its_end_still_waits_until_pods_have_the_new_root() {
    let (schedule, late) = (schedule("ca: {imported: true}"), START + 10_000 * HOUR - HOUR / 2);
    let proposed = schedule.propose(&Ca::new(under(&root())), under(&root()), late).unwrap();
    assert_eq!(schedule.due(&proposed, RotationProgress::default(), late), None);
    let published = schedule.take(RotationStep::Schedule, &proposed, late).unwrap().unwrap();
    assert_eq!(published.next.unwrap().switch_at, Some(late + PROPAGATION));
}
