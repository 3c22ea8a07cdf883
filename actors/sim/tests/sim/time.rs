use grainery::Result;
use grainery_sim::{self as sim, Sim};

use crate::fixtures::*;

#[sim::test]
async fn one_advance_runs_timers_reminders_and_the_sweep_in_order(sim: Sim) -> Result<()> {
    let (cluster, counter, _) = counter_at_five(&sim).await?;
    counter.arm(6 * MINUTE, 20 * MINUTE).await?;
    sim.advance(21 * MINUTE).await;
    assert_eq!(diary(&cluster), ["tick", "tick", "closed", "ring"]);
    Ok(())
}

#[sim::test]
async fn advance_includes_what_falls_due_at_its_last_instant(sim: Sim) {
    let due = tokio::spawn(tokio::time::sleep(MINUTE));
    sim.advance(MINUTE).await;
    assert!(due.is_finished());
    assert_eq!(sim.elapsed(), MINUTE);
}

#[sim::test(seeds = 1)]
async fn a_long_advance_is_not_taken_for_a_stuck_test(sim: Sim) {
    sim.advance(MINUTE * 60 * 24 * 365).await;
}

#[sim::test]
async fn settling_waits_for_a_turn_that_sleeps(sim: Sim) -> Result<()> {
    let (cluster, counter, _) = counter_at_five(&sim).await?;
    tokio::spawn(async move { counter.nap(20 * SECOND).await });
    sim.settle().await;
    assert_eq!(diary(&cluster), ["woke"]);
    assert!(sim.elapsed() < 22 * SECOND);
    Ok(())
}

#[sim::test(seeds = 1)]
async fn until_ends_with_its_condition_or_at_its_deadline(sim: Sim) -> Result<()> {
    sim.until(MINUTE, async || sim.elapsed() >= 10 * SECOND).await?;
    let met = sim.elapsed();
    assert!(met < 11 * SECOND);
    let error = sim.until(MINUTE, async || false).await.unwrap_err().to_string();
    assert_eq!(sim.elapsed(), met + MINUTE);
    assert!(error.contains("time.rs") && error.contains("within 60s"), "{error}");
    Ok(())
}

#[sim::test(seeds = 1)]
async fn until_keeps_its_deadline_when_the_condition_itself_hangs(sim: Sim) {
    assert!(sim.until(MINUTE, async || std::future::pending().await).await.is_err());
    assert!(sim.elapsed() <= 2 * MINUTE);
}
