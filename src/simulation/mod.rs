//! Runs the decisions of [`crate::ca`] in a seeded world with a virtual clock.
//!
//! ```text
//! faults ─▶ sources ─▶ two replicas ─▶ the Secret ─▶ consumers ─▶ checks
//! ```
//!
//! The world stands in for [`crate::rotation`] and for the cluster. The CAs in it are real, and a leaf is only its root
//! and its expiry. `SEEDS=from..to` picks the seeds, and a run of one seed prints its history.

mod checks;
mod consumers;
mod faults;
mod replicas;
mod sources;
mod world;

use std::{collections::BTreeMap, ops::Range, time::Duration};

use fastrand::Rng;

use self::world::World;

const SECOND: Duration = Duration::from_secs(1);
const MINUTE: Duration = Duration::from_mins(1);

/// The promise that was broken.
type CheckResult = Result<(), &'static str>;

/// Draws whole seconds, with every order of magnitude equally likely.
fn between(rng: &mut Rng, least: Duration, most: Duration) -> Duration {
    let drawn = least.mul_f64(most.div_duration_f64(least).powf(rng.f64()));
    Duration::from_secs(drawn.as_secs())
}

fn seeds() -> Range<u64> {
    let chosen = std::env::var("SEEDS").unwrap_or_else(|_| "0..2000".into());
    let (from, to) = chosen.split_once("..").expect("write SEEDS as FROM..TO");
    from.parse().unwrap()..to.parse().unwrap()
}

#[test]
fn the_ca_keeps_its_promises_in_every_world() {
    let (seeds, threads) = (seeds(), std::thread::available_parallelism().unwrap().get());
    let run = |share| {
        let failure = |seed| {
            let mut world = World::new(seed, seeds.end - seeds.start == 1);
            let broken = world.run().err()?;
            world.note(format_args!("{broken}"));
            Some((broken, seed))
        };
        seeds.clone().skip(share).step_by(threads).filter_map(failure).collect::<Vec<_>>()
    };
    let mut failures = BTreeMap::<_, Vec<_>>::new();
    std::thread::scope(|scope| {
        let shares: Vec<_> = (0..threads).map(|share| scope.spawn(move || run(share))).collect();
        for (broken, seed) in shares.into_iter().flat_map(|share| share.join().unwrap()) {
            failures.entry(broken).or_default().push(seed);
        }
    });
    for (broken, seeds) in &failures {
        let first = seeds.iter().min().unwrap();
        println!("{broken}: {} seeds; see `make simulate SEEDS={first}..{}`", seeds.len(), first + 1);
    }
    assert!(failures.is_empty());
}
