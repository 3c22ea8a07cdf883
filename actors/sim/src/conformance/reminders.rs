//! Rules for reminders, as a silo on the provider shows them. Days pass by starting a silo with a
//! later clock.

use std::{
    sync::Arc,
    time::{Duration, SystemTime},
};

use futures::future::try_join_all;
use grainery_runtime::{Clock, Context, Grain, Result, Schedule, Silo, Tick, storage::Storage};
use parking_lot::Mutex;
use tokio::time::{Instant, sleep};

use super::{Verdict, require};

const DAY: Duration = Duration::from_secs(24 * 60 * 60);

/// How long a reminder that is due may take to fire.
const LATENESS: Duration = Duration::from_secs(30);

/// More than the runtime reads in one scan.
const GRAINS: usize = 1100;

#[derive(Clone, Default)]
struct Ticks(Arc<Mutex<Vec<(String, u64)>>>);

#[derive(Grain)]
#[grain(name = "conformance-alarm", key = String)]
struct Alarm {
    ctx: Context<Self>,
    #[inject]
    ticks: Ticks,
}

#[grainery::methods]
impl Alarm {
    pub(super) async fn set(&self, name: String, days: u32, repeats: bool) -> Result<()> {
        let schedule = if repeats { Schedule::every } else { Schedule::once };
        self.ctx.remind(&format!("ring/{name}"), schedule(DAY * days)).await
    }

    pub(super) async fn unset(&self, name: String) -> Result<()> {
        self.ctx.forget(&format!("ring/{name}")).await
    }

    pub(super) async fn list(&self) -> Result<Vec<String>> {
        self.ctx.reminders().await
    }

    #[reminder]
    async fn ring(&mut self, tick: Tick) -> Result<()> {
        self.ticks.0.lock().push((format!("{} {}", self.ctx.key(), tick.name), tick.missed));
        Ok(())
    }
}

struct StoppedClock(SystemTime);

impl Clock for StoppedClock {
    fn now(&self) -> SystemTime {
        self.0
    }
}

/// A silo on a given day.
struct Day {
    silo: Silo,
    ticks: Ticks,
}

impl Day {
    async fn start(storage: &Arc<dyn Storage>, day: u32) -> Verdict<Self> {
        let (ticks, now) = (Ticks::default(), SystemTime::UNIX_EPOCH + DAY * day);
        let builder = Silo::builder().storage(storage.clone()).clock(Arc::new(StoppedClock(now)));
        Ok(Self { silo: builder.grain::<Alarm>().service(ticks.clone()).start().await?, ticks })
    }

    fn alarm(&self, key: &str) -> AlarmRef {
        self.silo.grain::<Alarm>(key)
    }

    /// Waits for these ticks, stops the silo, and requires that there were no others.
    async fn ends_with(self, mut expected: Vec<(String, u64)>) -> Verdict {
        let deadline = Instant::now() + LATENESS;
        while self.ticks.0.lock().len() < expected.len() && Instant::now() < deadline {
            sleep(Duration::from_millis(5)).await;
        }
        self.silo.stop().await;
        let mut ticks = self.ticks.0.lock();
        ticks.sort();
        expected.sort();
        let first = ticks.iter().zip(&expected).find(|(tick, due)| tick != due);
        let (count, due) = (ticks.len(), expected.len());
        require(*ticks == expected, format_args!("{count} ticks came for {due} due: {first:?}"))
    }
}

pub(super) async fn reminders_belong_to_one_grain(storage: Arc<dyn Storage>) -> Verdict {
    let today = Day::start(&storage, 0).await?;
    let keys = ["a", "A", "ab", "a/b", "a%", "a\0", "ä"];
    for key in keys {
        today.alarm(key).set(key.into(), 1, true).await?;
    }
    for key in keys {
        let names = today.alarm(key).list().await?;
        require(names == [format!("ring/{key}")], format_args!("{key:?} listed {names:?}"))?;
        today.alarm(key).unset(key.into()).await?;
        require(today.alarm(key).list().await?.is_empty(), "a removed reminder was still listed")?;
    }
    today.ends_with(Vec::new()).await
}

pub(super) async fn every_reminder_outlives_a_crash(storage: Arc<dyn Storage>) -> Verdict {
    let today = Day::start(&storage, 0).await?;
    let alarms: Vec<_> = (0..GRAINS).map(|n| today.alarm(&n.to_string())).collect();
    try_join_all(alarms.iter().map(|alarm| alarm.set("once".into(), 1, false))).await?;
    today.silo.kill();

    let ticks = (0..GRAINS).map(|n| (format!("{n} ring/once"), 0));
    Day::start(&storage, 1).await?.ends_with(ticks.collect()).await
}

pub(super) async fn only_the_latest_schedule_holds(storage: Arc<dyn Storage>) -> Verdict {
    let today = Day::start(&storage, 0).await?;
    let alarm = today.alarm("edits");
    for name in ["daily", "postponed", "removed"] {
        alarm.set(name.into(), 1, true).await?;
    }
    alarm.set("postponed".into(), 5, false).await?;
    alarm.unset("removed".into()).await?;
    today.silo.kill();

    let tick = |name, missed| (format!("edits ring/{name}"), missed);
    Day::start(&storage, 3).await?.ends_with(vec![tick("daily", 2)]).await?;
    Day::start(&storage, 5).await?.ends_with(vec![tick("daily", 1), tick("postponed", 0)]).await?;
    Day::start(&storage, 6).await?.ends_with(vec![tick("daily", 0)]).await
}
