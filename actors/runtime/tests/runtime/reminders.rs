use std::time::{Duration, SystemTime};

use futures::{StreamExt, TryStreamExt, stream};
use grainery::{Context, Error, Fault, Grain, Persistent, Result, Schedule, Tick};
use grainery_sim::{self as sim, Cluster, Mishap, Sim};

use crate::support::*;

const DAY: Duration = Duration::from_secs(24 * 3600);

#[derive(Grain)]
#[grain(name = "alarm", key = String)]
struct Alarm {
    ctx: Context<Self>,
    set_at: Persistent<Option<SystemTime>>,
    #[inject]
    log: Log,
}

#[grainery::methods]
impl Alarm {
    pub async fn set(
        &mut self,
        name: String,
        delay: Duration,
        period: Option<Duration>,
    ) -> Result<()> {
        let now = self.ctx.now();
        self.set_at.update(|set_at| *set_at = Some(now)).await?;
        let schedule = period
            .map_or(Schedule::once(delay), |period| Schedule::every(period).starting_in(delay));
        self.ctx.remind(&name, schedule).await
    }

    pub async fn unset(&mut self, name: String) -> Result<()> {
        self.ctx.forget(&name).await?;
        self.log.add("removed");
        Ok(())
    }

    pub fn unset_in_the_background(&mut self, name: String) {
        let (ctx, log) = (self.ctx.clone(), self.log.clone());
        self.ctx.spawn(async move {
            if ctx.forget(&name).await.is_ok() {
                log.add("removed");
            }
        });
    }

    pub async fn names(&self) -> Result<Vec<String>> {
        self.ctx.reminders().await
    }

    /// Logs the tick's name, its scheduled second and how many it stands in for.
    #[reminder]
    async fn ring(&mut self, tick: Tick) -> Result<()> {
        let due = tick.due.duration_since(self.set_at.expect("it was set")).unwrap().as_secs();
        self.log.add(format!("{} {due} {}", tick.name, tick.missed));
        match tick.name.as_str() {
            "ring/slow" => tokio::time::sleep(25 * SECOND).await,
            "ring/last" => self.ctx.forget(&tick.name).await?,
            "ring/again" if self.log.lines().len() < 3 => self.set(tick.name, MINUTE, None).await?,
            "ring/failing" if self.log.lines().len() < 3 => return Err(Error::failed("stuck")),
            _ => {}
        }
        Ok(())
    }
}

async fn alarm(sim: &Sim) -> Result<(Cluster, AlarmRef, Log)> {
    let log = Log::default();
    let cluster = builder(sim, 3, &log).grain::<Alarm>().start().await?;
    let alarm = cluster.grain::<Alarm>("a/1");
    Ok((cluster, alarm, log))
}

#[sim::test]
async fn a_reminder_outlives_its_activation_its_silo_and_its_cluster(sim: Sim) -> Result<()> {
    let (cluster, alarm, log) = alarm(&sim).await?;
    alarm.set("ring".into(), HOUR, Some(HOUR)).await?;
    alarm.deactivate().await?;
    sim.advance(HOUR + MINUTE).await;
    cluster.kill(cluster.silo_of(&alarm).expect("the tick activated it"));
    sim.advance(HOUR).await;
    cluster.restart_all().await?;
    sim.advance(HOUR).await;
    assert_eq!(log.lines(), ["ring 3600 0", "ring 7200 0", "ring 10800 0"]);
    let silo = cluster.silo_of(&alarm).expect("the tick activated it");
    assert!(
        cluster.on(silo).metrics().encode().contains("grainery_reminder_lateness_seconds_count 1")
    );
    Ok(())
}

#[sim::test(seeds = 2)]
async fn ticks_do_not_drift(sim: Sim) -> Result<()> {
    let (_, alarm, log) = alarm(&sim).await?;
    alarm.set("ring/slow".into(), 10 * SECOND, Some(MINUTE)).await?;
    sim.advance(HOUR).await;
    assert!(log.lines().into_iter().eq((0..60).map(|n| format!("ring/slow {} 0", 10 + 60 * n))));
    Ok(())
}

#[sim::test]
async fn after_downtime_one_tick_tells_how_many_were_missed(sim: Sim) -> Result<()> {
    let (cluster, alarm, log) = alarm(&sim).await?;
    alarm.set("ring".into(), MINUTE, Some(MINUTE)).await?;
    cluster.power_cut();
    sim.advance(5 * MINUTE + 30 * SECOND).await;
    cluster.restart_all().await?;
    sim.advance(MINUTE).await;
    assert_eq!(log.lines(), ["ring 300 4", "ring 360 0"]);
    Ok(())
}

#[sim::test(seeds = 3)]
async fn a_daily_reminder_fires_although_its_silo_died_a_second_before(sim: Sim) -> Result<()> {
    let (cluster, alarm, log) = alarm(&sim).await?;
    alarm.set("ring".into(), HOUR, Some(DAY)).await?;
    let silo = cluster.silo_of(&alarm).expect("it was called");
    sim.advance(HOUR - SECOND).await;
    cluster.isolate(silo);
    cluster.kill(silo);
    sim.advance(MINUTE).await;
    assert_eq!(log.lines(), ["ring 3600 0"]);
    Ok(())
}

#[sim::test]
async fn setting_a_name_again_replaces_the_reminder(sim: Sim) -> Result<()> {
    let (cluster, alarm, log) = alarm(&sim).await?;
    alarm.set("ring/a".into(), MINUTE, Some(MINUTE)).await?;
    alarm.set("ring/b".into(), DAY, None).await?;
    cluster.move_to(&alarm, *sim.dice().pick(&cluster.silos())).await?;
    alarm.set("ring/a".into(), 10 * MINUTE, None).await?;
    alarm.set("ring/b".into(), 5 * MINUTE, None).await?;
    assert_eq!(alarm.names().await?, ["ring/a", "ring/b"]);
    sim.advance(HOUR).await;
    assert_eq!(log.lines(), ["ring/b 300 0", "ring/a 599 0"]);
    assert!(alarm.names().await?.is_empty());
    Ok(())
}

#[sim::test]
async fn a_tick_can_remove_or_replace_its_own_reminder(sim: Sim) -> Result<()> {
    let (cluster, alarm, log) = alarm(&sim).await?;
    alarm.set("ring/again".into(), MINUTE, None).await?;
    sim.advance(10 * MINUTE).await;
    alarm.set("ring/last".into(), SECOND, Some(Duration::from_millis(1))).await?;
    sim.advance(MINUTE).await;
    cluster.restart_all().await?;
    sim.advance(HOUR).await;
    assert_eq!((log.count("ring/again 60 0"), log.lines().len()), (3, 4));
    assert!(cluster.silo_of(&alarm).is_none() && alarm.names().await?.is_empty());
    Ok(())
}

#[sim::test(seeds = 2)]
async fn a_one_shot_reminder_is_tried_until_it_succeeds(sim: Sim) -> Result<()> {
    let (_, alarm, log) = alarm(&sim).await?;
    alarm.set("ring/failing".into(), MINUTE, None).await?;
    sim.advance(HOUR).await;
    assert_eq!(log.lines(), ["ring/failing 60 0"; 3]);
    let unknown = alarm.set("chime".into(), MINUTE, None).await;
    assert_eq!(unknown, maybe_ran(Fault::UnknownMethod("chime".into())));
    Ok(())
}

#[sim::test(seeds = 48)]
async fn a_removed_reminder_never_fires_again(sim: Sim) -> Result<()> {
    let (cluster, alarm, log) = alarm(&sim).await?;
    alarm.set("ring".into(), SECOND, Some(SECOND / 50)).await?;
    let remove = async {
        sim.advance(sim.dice().range(1..5000) * SECOND / 1000).await;
        while log.count("removed") == 0 {
            let _ = match sim.seed() % 2 {
                0 => alarm.unset("ring".into()).await,
                _ => alarm.unset_in_the_background("ring".into()).await,
            };
            sim.advance(SECOND).await;
        }
    };
    sim.chaos().faults(6).over(5 * SECOND).without([Mishap::Skew]).during(remove).await?;
    cluster.restart_all().await?;
    sim.advance(30 * MINUTE).await;
    let lines = log.lines();
    assert!(
        lines.iter().skip_while(|line| *line != "removed").all(|line| line == "removed"),
        "{lines:?}"
    );
    Ok(())
}

#[sim::test(seeds = 2)]
async fn thousands_of_reminders_move_to_the_survivors(sim: Sim) -> Result<()> {
    let (cluster, _, log) = alarm(&sim).await?;
    let set = async |n: u32| {
        cluster.grain::<Alarm>(n.to_string()).set("ring".into(), 2 * MINUTE, None).await
    };
    stream::iter(0..2500).map(Ok).try_for_each_concurrent(500, set).await?;
    cluster.kill(cluster.silos()[0]);
    sim.advance(3 * MINUTE).await;
    assert_eq!(log.count("ring 120 0"), 2500);
    Ok(())
}
