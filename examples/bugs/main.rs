//! Three grains with a planted bug each. Every one passes its test on a healthy cluster. The seed
//! search finds a schedule of faults that exposes it, shrinks that, and replays it.
//!
//! Run it with `cargo run --example bugs`.

mod double_charge;
mod stale_write;
mod unsaved_change;

use std::ops::Range;

use grainery::{
    Result,
    sim::{self, Seed, Sim, What},
};

const SEEDS: Range<u64> = 0..100;

/// Which version of a grain a test uses.
#[derive(Clone, Copy, PartialEq)]
enum Version {
    Buggy,
    Fixed,
}

/// `symptom` is the message of the assertion that the bug must trip.
fn hunt(symptom: &str, test: impl AsyncFn(Sim, Version) -> Result<()>) {
    let buggy = async |sim| test(sim, Version::Buggy).await;
    let found = sim::search(SEEDS, buggy).expect("the search finds the bug");
    let failure = found.outcome.clone().expect_err("a run that was found has failed");
    assert!(failure.to_string().contains(symptom), "{failure}");
    println!("\nSeed {} shows that {symptom}. It takes:", found.seed);
    for entry in found.trace.entries() {
        if let What::Fault(text) | What::Note(text) = &entry.what {
            println!("  {:>7.3}s {text}", entry.at.as_secs_f64());
        }
    }

    let replay = sim::run(found.seed.clone(), buggy);
    assert_eq!((replay.hash(), replay.outcome), (found.hash(), Err(failure)));
    println!("The seed replays it exactly.");

    let without_faults = Seed { faults: Some(Vec::new()), ..found.seed };
    assert_eq!(sim::run(without_faults, buggy).outcome, Ok(()));

    if let Some(run) = sim::search(SEEDS, async |sim| test(sim, Version::Fixed).await) {
        panic!("the fixed grain fails too: {run:?}\n{}", run.trace.tail(100));
    }
    println!("The fixed grain passes seeds {SEEDS:?}.\n");
}

fn main() {
    hunt(unsaved_change::SYMPTOM, unsaved_change::test);
    hunt(double_charge::SYMPTOM, double_charge::test);
    hunt(stale_write::SYMPTOM, stale_write::test);
}

#[test]
fn each_bug_is_found_and_replayed() {
    main();
}
