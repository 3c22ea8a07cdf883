use std::time::Duration;

use grainery::{Context, Error, Grain, Result, Schedule, Timer};
use grainery_sim::{self as sim, Cluster, Sim};
use tokio::time::Instant;

use crate::support::*;

#[derive(Grain)]
#[grain(name = "metronome", key = String)]
struct Metronome {
    ctx: Context<Self>,
    timer: Option<(Timer, Instant)>,
    ticks: u32,
    #[inject]
    log: Log,
}

#[grainery::methods]
impl Metronome {
    pub fn start(&mut self, period: Duration) {
        let timer = self.ctx.timer(Schedule::every(period), Self::tick);
        let timer = if self.ctx.key() == "keeps alive" { timer.keep_alive() } else { timer };
        self.timer = Some((timer, Instant::now()));
    }

    pub fn start_once(&mut self) {
        self.timer = Some((self.ctx.timer(Schedule::once(SECOND), Self::tick), Instant::now()));
    }

    pub fn again_in(&mut self, delay: Duration) {
        self.timer.iter().for_each(|(timer, _)| timer.change(Schedule::once(delay)));
    }

    pub async fn work_then_cancel(&mut self, time: Duration) {
        tokio::time::sleep(time).await;
        self.timer.iter().for_each(|(timer, _)| timer.cancel());
    }

    async fn tick(&mut self) -> Result<()> {
        let (timer, began) = self.timer.as_ref().expect("it was started");
        self.log.add(began.elapsed().as_secs().to_string());
        self.ticks += 1;
        match (self.ctx.key().as_str(), self.ticks) {
            ("slow", _) => tokio::time::sleep(25 * SECOND).await,
            ("failing", _) => return Err(Error::failed("out of tune")),
            ("changing", 1) => timer.change(Schedule::every(SECOND).starting_in(5 * SECOND)),
            ("changing", 3) => timer.cancel(),
            _ => {}
        }
        Ok(())
    }
}

async fn metronome(sim: &Sim, key: &str) -> Result<(Cluster, MetronomeRef, Log)> {
    let log = Log::default();
    let cluster = builder(sim, 1, &log).grain::<Metronome>().start().await?;
    let metronome = cluster.grain::<Metronome>(key);
    Ok((cluster, metronome, log))
}

async fn ticks_in(sim: &Sim, key: &str, seconds: u32) -> Result<Vec<String>> {
    let (_, metronome, log) = metronome(sim, key).await?;
    metronome.start(10 * SECOND).await?;
    sim.advance(seconds * SECOND).await;
    Ok(log.lines())
}

#[sim::test(seeds = 2)]
async fn the_period_runs_from_the_end_of_a_tick(sim: Sim) -> Result<()> {
    assert_eq!(ticks_in(&sim, "slow", 100).await?, ["10", "45", "80"]);
    Ok(())
}

#[sim::test(seeds = 2)]
async fn a_timer_goes_on_after_an_error(sim: Sim) -> Result<()> {
    assert_eq!(ticks_in(&sim, "failing", 35).await?, ["10", "20", "30"]);
    Ok(())
}

#[sim::test(seeds = 2)]
async fn a_tick_can_change_and_cancel_its_timer(sim: Sim) -> Result<()> {
    assert_eq!(ticks_in(&sim, "changing", 100).await?, ["10", "15", "16"]);
    Ok(())
}

#[sim::test(seeds = 2)]
async fn a_tick_waits_for_the_running_turn_and_is_dropped_if_that_cancels_it(
    sim: Sim,
) -> Result<()> {
    let (_, metronome, log) = metronome(&sim, "plain").await?;
    metronome.start(SECOND).await?;
    metronome.work_then_cancel(10 * SECOND).await?;
    sim.advance(MINUTE).await;
    assert!(log.lines().is_empty());
    Ok(())
}

#[sim::test(seeds = 2)]
async fn a_spent_timer_can_be_set_again(sim: Sim) -> Result<()> {
    let (_, metronome, log) = metronome(&sim, "plain").await?;
    metronome.start_once().await?;
    sim.advance(10 * SECOND).await;
    metronome.again_in(5 * SECOND).await?;
    sim.advance(MINUTE).await;
    assert_eq!(log.lines(), ["1", "15"]);
    Ok(())
}

#[sim::test(seeds = 2)]
async fn a_timer_dies_with_its_activation_and_keeps_it_only_if_asked(sim: Sim) -> Result<()> {
    let (cluster, slow, log) = metronome(&sim, "slow").await?;
    slow.start(Duration::from_millis(1)).await?;
    sim.advance(17 * MINUTE).await;
    let ticks = log.lines().len();
    sim.advance(MINUTE).await;
    assert_eq!((cluster.silo_of(&slow), log.lines().len()), (None, ticks));

    let keeper = cluster.grain::<Metronome>("keeps alive");
    keeper.start(MINUTE).await?;
    sim.advance(HOUR).await;
    assert!(cluster.silo_of(&keeper).is_some());
    Ok(())
}

#[sim::test(seeds = 1)]
async fn a_spent_timer_is_freed_with_its_last_handle(sim: Sim) -> Result<()> {
    let (_, metronome, log) = metronome(&sim, "plain").await?;
    let tasks = || tokio::runtime::Handle::current().metrics().num_alive_tasks();
    let before = tasks();
    for _ in 0..100 {
        metronome.start_once().await?;
        sim.advance(2 * SECOND).await;
    }
    assert_eq!(log.lines().len(), 100);
    assert!(tasks() < before + 10, "{before} tasks became {}", tasks());
    Ok(())
}
