use std::sync::atomic::{AtomicU64, Ordering};

use grainery::{Context, Grain, Result};
use grainery_sim::{self as sim, Failure, Mishap, Point, Sim, What};

use crate::fixtures::*;

fn failure_of(test: impl AsyncFn(Sim) -> Result<()>) -> String {
    sim::run(0, test).outcome.unwrap_err().to_string()
}

async fn ignores_a_panic(sim: Sim) -> Result<()> {
    let (_, counter, _) = counter_at_five(&sim).await?;
    let _ = counter.explode().await;
    Ok(())
}

#[test]
fn a_grains_panic_fails_the_test() {
    let failure = failure_of(ignores_a_panic);
    assert!(
        failure.starts_with("counter/visits panicked at ") && failure.ends_with(": boom"),
        "{failure}"
    );
}

#[test]
fn a_tasks_panic_fails_the_test() {
    let run = sim::run(0, async |sim: Sim| {
        tokio::spawn(async { panic!("unheard") });
        sim.advance(MINUTE).await;
    });
    assert!(matches!(run.outcome, Err(Failure::Panic { grain: None, .. })));
}

#[test]
fn allowing_panics_never_excuses_the_test_itself() {
    let failure = failure_of(async |sim: Sim| {
        sim.allow_panics();
        ignores_a_panic(sim).await?;
        panic!("my own");
    });
    assert!(
        failure.starts_with("the test panicked at ") && failure.ends_with(": my own"),
        "{failure}"
    );
}

async fn waits_in_a_ring(sim: Sim) -> Result<()> {
    let cluster = counters(&sim, 3).await?;
    let ask = async |from, to: &str| cluster.grain::<Counter>(from).nap_then_ask(to.into()).await;
    let _ = tokio::join!(ask("a", "b"), ask("b", "c"), ask("c", "a"));
    Ok(())
}

#[test]
fn a_deadlock_says_who_waits_for_whom() {
    let failure = failure_of(waits_in_a_ring);
    for (from, to) in [("a", "b"), ("b", "c"), ("c", "a")] {
        let wait = format!("counter/{from} waits for counter/{to} to answer get");
        assert!(failure.starts_with("deadlock") && failure.contains(&wait), "{failure}");
    }
}

#[sim::test]
async fn a_deadlock_can_be_allowed(sim: Sim) -> Result<()> {
    sim.allow_deadlocks();
    waits_in_a_ring(sim).await
}

#[derive(Grain)]
#[grain(name = "relay", key = u8)]
struct Relay {
    ctx: Context<Self>,
}

#[grainery::methods]
impl Relay {
    #[reentrant]
    pub async fn pass(&self, hops: u8) -> Result<()> {
        if hops == 0 {
            tokio::time::sleep(MINUTE).await;
            return Ok(());
        }
        self.ctx.grain::<Relay>(1 - self.ctx.key()).pass(hops - 1).await
    }
}

#[sim::test]
async fn a_slow_ring_of_reentrant_calls_is_no_deadlock(sim: Sim) -> Result<()> {
    let cluster = sim.cluster().silos(2).grain::<Relay>().start().await?;
    assert!(cluster.grain::<Relay>(0).pass(2).await.is_err());
    sim.settle().await;
    Ok(())
}

#[test]
fn a_stuck_test_says_what_is_under_way() {
    let failure = failure_of(async |sim: Sim| {
        let (cluster, counter, _) = counter_at_five(&sim).await?;
        sim.patience(10 * SECOND);
        let _forgotten = cluster.hold(&counter, Point::BeforeWrite);
        counter.add(1).await.map(drop)
    });
    assert!(failure.contains("stuck") && failure.contains("counter/visits is still running add"));
}

#[test]
fn a_loop_that_stops_the_clock_fails_and_its_trace_stays_bounded() {
    let run = sim::run(0, async |sim: Sim| -> Result<()> {
        let (cluster, _, home) = counter_at_five(&sim).await?;
        let local = cluster.on(home).grain::<Counter>("visits");
        while local.get().await? == 5 {}
        Ok(())
    });
    assert_eq!(run.outcome, Err(Failure::Spinning));
    assert_eq!(run.trace.entries().count(), 200_000);
}

#[test]
fn a_watcher_can_fail_the_test() {
    let failure = failure_of(async |sim: Sim| {
        sim.watch(|entry| assert!(!matches!(entry.what, What::Ended(_)), "a silo ended"));
        let (cluster, _, home) = counter_at_five(&sim).await?;
        cluster.stop(home).await;
        Ok(())
    });
    assert!(failure.ends_with("a silo ended"), "{failure}");
}

#[sim::test]
#[should_panic(expected = "does not replay: event 1 differs")]
async fn a_test_that_does_not_replay_is_reported(sim: Sim) {
    static RUNS: AtomicU64 = AtomicU64::new(0);
    sim.note("the same");
    sim.note(RUNS.fetch_add(1, Ordering::Relaxed));
}

const HOSTILE_KEY: &str = "</script><img src=x onerror=\"document.title='pwned'\">\n\u{1b}[2J";

#[sim::test]
#[ignore = "fails on purpose, for the tests below"]
async fn fails_once_its_grain_was_reactivated(sim: Sim) -> Result<()> {
    let cluster = counters(&sim, 3).await?;
    let counter = cluster.grain::<Counter>(HOSTILE_KEY);
    sim.note(HOSTILE_KEY);
    counter.add(1).await?;
    sim.chaos().only([Mishap::Skew, Mishap::Reorder, Mishap::Kill]).run().await?;
    counter.add(1).await?;
    assert_eq!(cluster.activations(&counter), 1);
    Ok(())
}

const FAILING: &str = "failures::fails_once_its_grain_was_reactivated";

fn after<'a>(label: &str, output: &'a str) -> &'a str {
    output.lines().find_map(|line| line.strip_prefix(label)).expect(output)
}

#[test]
fn a_failure_prints_a_command_that_replays_it_and_writes_a_timeline() {
    let (passed, output) = child(FAILING, &[]);
    assert!(!passed);
    let (seed, command) = after("Replay: GRAINERY_SEED=", &output).split_once(' ').unwrap();
    assert_eq!(command, format!("cargo test -p {} {FAILING} -- --exact", env!("CARGO_PKG_NAME")));
    assert!(after("  chaos fault ", &output).contains("Kill"), "{output}");
    assert!(output.contains("add returned") && !output.contains('\u{1b}'), "{output}");

    let page = std::fs::read_to_string(after("Timeline: ", &output)).unwrap();
    assert!(page.contains("pwned") && !page.contains("<img"));

    let (passed, replayed) = child(FAILING, &[("GRAINERY_SEED", seed)]);
    let report = |output: &str| {
        output.split_once("The trace ends").unwrap().1.split_once("Timeline").unwrap().0.to_owned()
    };
    assert!(!passed);
    assert_eq!(report(&replayed), report(&output));
    assert!(child(FAILING, &[("GRAINERY_SEED", "0:")]).0, "it passes without its faults");
}

#[test]
fn a_bad_setting_is_named_and_runs_nothing() {
    for (name, value) in
        [("GRAINERY_SEED", "x"), ("GRAINERY_SEEDS", "0"), ("GRAINERY_SEEDS", "9..3")]
    {
        let (passed, output) = child(FAILING, &[(name, value)]);
        assert!(!passed && output.contains(&format!("{name}: \"{value}\"")), "{output}");
    }
}
