use std::{cell::Cell, collections::BTreeSet};

use grainery::{Result, observe::Event};
use grainery_sim::{self as sim, Mishap, Run, Seed, Sim, What};

use crate::fixtures::*;

#[sim::test(seeds = 100)]
async fn no_acknowledged_write_is_lost(sim: Sim) -> Result<()> {
    climb_under_chaos(sim).await
}

fn kinds_in(run: &Run) -> impl Iterator<Item = String> {
    run.trace.entries().filter_map(|entry| match &entry.what {
        What::Note(text) => Some(text.split_once(": ")?.1.to_owned()),
        _ => None,
    })
}

#[test]
fn every_usual_kind_of_fault_gets_picked() {
    let runs: Vec<_> = (0..20).map(|seed| sim::run(seed, climb_under_chaos)).collect();
    let kinds: BTreeSet<_> = runs.iter().flat_map(kinds_in).collect();
    assert_eq!(kinds.len(), 22, "{kinds:?}");
}

#[test]
fn the_kinds_can_be_chosen() {
    let run = sim::run(1, async |sim: Sim| {
        counter_at_five(&sim).await?;
        let chaos = sim.chaos().faults(30).only([Mishap::Kill, Mishap::Skew]);
        chaos.with([Mishap::DuplicateGrain]).without([Mishap::Kill]).run().await
    });
    assert_eq!(run.outcome, Ok(()));
    assert_eq!(
        BTreeSet::from_iter(kinds_in(&run)),
        ["DuplicateGrain", "Skew"].map(Into::into).into()
    );
}

#[test]
fn chaos_restarts_the_silos_that_it_gets_declared_dead() {
    let test = async |sim: Sim| {
        let cluster = counters(&sim, 3).await?;
        sim.chaos().only([Mishap::Pause, Mishap::Partition]).over(2 * MINUTE).run().await?;
        sim.advance(2 * MINUTE).await;
        assert_eq!(cluster.silos().len(), 3);
        Result::<()>::Ok(())
    };
    let runs: Vec<_> = (0..20).map(|seed| sim::run(seed, test)).collect();
    runs.iter().for_each(|run| assert_eq!(run.outcome, Ok(()), "seed {}", run.seed));
    let mut entries = runs.iter().flat_map(|run| run.trace.entries());
    assert!(entries.any(|entry| entry.what == What::Runtime(Event::Evicted)));
}

/// Fails only if a fuse is lit after it was laid, whatever else happens.
async fn needs_two_faults(sim: Sim) -> Result<()> {
    counters(&sim, 2).await?;
    let (laid, blown) = (Cell::new(false), Cell::new(false));
    let chaos = sim.chaos().faults(40).over(10 * SECOND);
    let chaos = chaos.fault("lay", async |_| laid.set(true));
    chaos.fault("light", async |_| blown.set(blown.get() || laid.get())).run().await?;
    assert!(!blown.get());
    Ok(())
}

#[test]
fn a_failure_shrinks_to_the_faults_that_matter_and_replays_from_its_text() {
    let found = sim::search(0..50, needs_two_faults).unwrap();
    assert_eq!(kinds_in(&found).collect::<Vec<_>>(), ["lay", "light"]);
    let again = sim::run(found.seed.to_string().parse::<Seed>().unwrap(), needs_two_faults);
    assert_eq!((again.hash(), again.outcome), (found.hash(), found.outcome));
}

#[test]
fn shrinking_does_not_trade_one_failure_for_another() {
    let found = sim::search(0..1, async |sim: Sim| {
        let struck = Cell::new(0);
        let chaos = sim.chaos().only([]).fault("count", async |_| struck.set(struck.get() + 1));
        chaos.run().await.unwrap();
        assert!(struck.get() > 0, "chaos did nothing");
        assert!(struck.get() < 3, "the real failure");
    });
    assert_eq!(found.unwrap().seed.faults.unwrap().len(), 3);
}
