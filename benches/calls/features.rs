//! The grain features that have no peer here: state, nested calls, timers, reminders and streams.

use std::{
    path::Path,
    sync::Arc,
    time::{Duration, Instant, SystemTime},
};

use futures::{StreamExt, future::try_join_all, stream};
use grainery::{
    Client, Clock, Context, Grain, Persistent, Result, Schedule, Silo, Streaming, storage::Sled,
};
use tokio::sync::Semaphore;

use crate::support::{is_selected, percentile, rate, resident_bytes, short};

const DAY: Duration = Duration::from_secs(24 * 3600);

#[derive(Grain)]
#[grain(name = "worker", key = u64)]
struct Worker {
    ctx: Context<Self>,
    saved: Persistent<u64>,
    /// Gains a permit for each tick.
    #[inject]
    ticks: Arc<Semaphore>,
}

#[grainery::methods]
impl Worker {
    pub async fn save(&mut self, n: u64) -> Result<u64> {
        self.saved.update(|saved| *saved += n).await?;
        Ok(*self.saved)
    }

    pub async fn relay(&self, hops: u64) -> Result<u64> {
        match hops {
            0 => Ok(0),
            _ => Ok(1 + self.ctx.grain::<Worker>(self.ctx.key() + 1).relay(hops - 1).await?),
        }
    }

    pub fn count_to(&self, end: u64) -> Streaming<u64> {
        Streaming::new(stream::iter(0..end).map(Ok))
    }

    pub fn start_timer(&self) {
        self.ctx.timer(Schedule::every(Duration::from_millis(1)), Self::tick);
    }

    pub async fn set_reminder(&self) -> Result<()> {
        self.ctx.remind("tick", Schedule::every(DAY)).await
    }

    #[reminder]
    async fn tick(&mut self) -> Result<()> {
        self.ticks.add_permits(1);
        Ok(())
    }
}

struct Ahead(Duration);

impl Clock for Ahead {
    fn now(&self) -> SystemTime {
        SystemTime::now() + self.0
    }
}

async fn silo(directory: &Path, clock_ahead: Duration) -> Silo {
    let storage = Arc::new(Sled::open(directory).expect("the store opens"));
    let builder = Silo::builder().storage(storage).clock(Arc::new(Ahead(clock_ahead)));
    let builder = builder.service(Arc::new(Semaphore::new(0))).grain::<Worker>();
    builder.start().await.expect("the silo starts")
}

async fn ticks(silo: &Silo, count: u64) {
    let ticks = silo.service::<Arc<Semaphore>>().expect("the silo runs");
    ticks.acquire_many(count as u32).await.expect("it is never closed").forget();
}

/// Makes `count` calls from `callers` tasks, and prints their rate and p99.
async fn time_calls<F: Future<Output = ()> + Send + 'static>(
    name: &str,
    silo: &Silo,
    (callers, count): (u64, u64),
    call: fn(Client, u64) -> F,
) {
    let began = Instant::now();
    let tasks = (0..callers).map(|first| {
        let client = silo.client();
        tokio::spawn(async move {
            let mut times = Vec::new();
            for index in (first..count).step_by(callers as usize) {
                let began = Instant::now();
                call(client.clone(), index).await;
                times.push(began.elapsed().as_secs_f32());
            }
            times
        })
    });
    let mut times = try_join_all(tasks).await.expect("the callers finish").concat();
    let rate = count as f64 / began.elapsed().as_secs_f64();
    let p99 = Duration::from_secs_f64(percentile(&mut times, 99));
    println!("{name}: {}/s, p99 {p99:.1?}", short(rate));
}

async fn state(name: &str, silo: &Silo, callers: u64, count: u64) {
    time_calls(name, silo, (callers, count), |client, index| async move {
        client.grain::<Worker>(index % 1024).save(1).await.expect("the write succeeds");
    })
    .await;
    let totals = (0..1024).map(async |key| silo.grain::<Worker>(key).save(0).await);
    assert_eq!(try_join_all(totals).await.expect("the reads succeed").iter().sum::<u64>(), count);
}

async fn nested_calls(name: &str, silo: &Silo) {
    time_calls(name, silo, (1, 500_000), |client, _| async move {
        assert_eq!(client.grain::<Worker>(0).relay(3).await, Ok(3));
    })
    .await;
}

async fn streamed_items(name: &str, silo: &Silo) {
    const ITEMS: u64 = 5_000_000;
    let items = silo.grain::<Worker>(0).count_to(ITEMS).await.expect("the stream opens");
    let rate = rate(ITEMS, async {
        let sum = items.fold(0, async |sum, item| sum + item.expect("the stream goes on")).await;
        assert_eq!(sum, ITEMS * (ITEMS - 1) / 2);
    });
    println!("{name}: {}/s", short(rate.await));
}

async fn timer_ticks(name: &str, silo: &Silo) {
    const TICKS: u64 = 1_000_000;
    for key in 0..10_000 {
        silo.grain::<Worker>(key).start_timer().await.expect("the call succeeds");
    }
    silo.service::<Arc<Semaphore>>().expect("the silo runs").forget_permits(usize::MAX);
    println!("{name}: {}/s", short(rate(TICKS, ticks(silo, TICKS)).await));
}

/// Sets a reminder on each grain, and restarts the silo a day later, when all are due.
async fn reminders(name: &str, directory: &Path, count: u64) {
    let first = silo(directory, Duration::ZERO).await;
    time_calls(&format!("{name}, set"), &first, (1024, count), |client, key| async move {
        client.grain::<Worker>(key).set_reminder().await.expect("the reminder is stored");
    })
    .await;
    first.stop().await;
    let rate = rate(count, async {
        let second = silo(directory, DAY).await;
        ticks(&second, count).await;
        assert_eq!(second.activations().len() as u64, count);
        resident_bytes().inspect(|bytes| println!("{name}, resident: {} MiB", bytes >> 20));
    });
    println!("{name}, ticked after a restart: {}/s", short(rate.await));
}

async fn in_directory(name: &str, row: impl AsyncFnOnce(&str, &Path)) {
    if is_selected(name) {
        row(name, tempfile::tempdir().expect("a directory is made").path()).await;
    }
}

async fn on_silo(name: &str, row: impl AsyncFnOnce(&str, &Silo)) {
    in_directory(name, async |name, path| row(name, &silo(path, Duration::ZERO).await).await).await;
}

pub async fn run() {
    on_silo("state on sled, 1 caller", async |name, silo| state(name, silo, 1, 5_000).await).await;
    on_silo("state on sled, 64 callers", async |name, silo| state(name, silo, 64, 100_000).await)
        .await;
    on_silo("nested calls through 4 grains", nested_calls).await;
    on_silo("streamed items", streamed_items).await;
    on_silo("ticks of 10,000 timers", timer_ticks).await;
    for (name, count) in [("100,000 reminders", 100_000), ("a million reminders", 1_000_000)] {
        in_directory(name, async |name, path| reminders(name, path, count).await).await;
    }
}
