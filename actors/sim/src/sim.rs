//! The world of one run: its clock, its network and its clusters.

use std::{
    fmt,
    panic::Location,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use futures::future::join_all;
use grainery_runtime::{Error, Result};
use parking_lot::Mutex;
use tokio::{
    task::yield_now,
    time::{Instant, sleep, timeout},
};

use crate::{
    Chaos, Cluster, ClusterBuilder, Dice, Entry, Hosts, Route, Seed, SiloId, Trace, What,
    net::Network, run::Alarm, trace::Recorder,
};

/// Virtual time begins on 1 January 2030.
const EPOCH: Duration = Duration::from_secs(1_893_456_000);

/// How long nothing must happen for a simulation to count as settled.
const QUIET: Duration = Duration::from_millis(100);

/// How long settling may take.
const SETTLING_LIMIT: Duration = Duration::from_secs(600);

/// How many scheduler rounds `advance` gives the work that falls due as it ends.
const LAST_ROUNDS: usize = 100;

/// The world that a test runs in. Every choice in it follows from the seed.
#[derive(Clone)]
pub struct Sim(Arc<World>);

struct World {
    seed: Seed,
    real_time: bool,
    epoch: SystemTime,
    dice: Mutex<Dice>,
    alarm: Arc<Alarm>,
    recorder: Arc<Recorder>,
    network: Arc<Network>,
    clusters: Mutex<Vec<Cluster>>,
    /// How many faults all of this run's chaos has scheduled.
    scheduled: AtomicUsize,
}

impl Sim {
    pub(crate) fn new(seed: Seed, real_time: bool, alarm: Arc<Alarm>) -> Self {
        let mut dice = Dice::new(seed.number);
        let recorder = Arc::new(Recorder::new(alarm.clone()));
        #[allow(clippy::disallowed_methods, reason = "a run on real time does not replay")]
        let epoch = if real_time { SystemTime::now() } else { UNIX_EPOCH + EPOCH };
        Self(Arc::new(World {
            network: Network::start(recorder.clone(), dice.fork()),
            dice: dice.into(),
            clusters: Mutex::default(),
            scheduled: AtomicUsize::new(0),
            seed,
            real_time,
            epoch,
            alarm,
            recorder,
        }))
    }

    /// The seed of this run.
    pub fn seed(&self) -> u64 {
        self.0.seed.number
    }

    /// A new random generator for the test's own choices.
    pub fn dice(&self) -> Dice {
        self.0.dice.lock().fork()
    }

    /// Begins to describe a cluster.
    pub fn cluster(&self) -> ClusterBuilder {
        ClusterBuilder::new(self.clone())
    }

    /// Begins to describe a seeded schedule of faults.
    pub fn chaos(&self) -> Chaos<'_> {
        Chaos::new(self)
    }

    /// The time since the run began.
    pub fn elapsed(&self) -> Duration {
        self.0.recorder.elapsed()
    }

    /// The true time, which a silo's clock shows unless it is skewed.
    pub fn now(&self) -> SystemTime {
        self.0.epoch + self.elapsed()
    }

    /// Moves time on, running every timer, reminder, timeout and probe that falls due, in order.
    pub async fn advance(&self, by: Duration) {
        self.0.alarm.excuse(by);
        sleep(by).await;
        for _ in 0..LAST_ROUNDS {
            let before = self.0.recorder.count();
            yield_now().await;
            if self.0.recorder.count() == before {
                break;
            }
        }
    }

    /// Runs until no turn, message or storage operation is under way, and 100 ms have passed in
    /// which nothing happened. Work that the test itself is holding up does not count.
    ///
    /// # Panics
    /// If that takes more than ten minutes, as it will beside a timer that ticks every 50 ms.
    pub async fn settle(&self) {
        let limit = Instant::now() + SETTLING_LIMIT;
        loop {
            let before = self.0.recorder.count();
            sleep(QUIET).await;
            if self.0.recorder.count() == before && !self.is_busy() {
                return;
            }
            let waits = || self.0.recorder.activity().waits();
            assert!(Instant::now() < limit, "still busy after {SETTLING_LIMIT:?}{}", waits());
        }
    }

    fn is_busy(&self) -> bool {
        let clusters = self.clusters();
        let held_up = self.0.network.is_holding() || clusters.iter().any(Cluster::is_held_up);
        let working =
            self.0.recorder.activity().has_turns() || clusters.iter().any(Cluster::has_disk_work);
        self.0.network.is_carrying() || working && !held_up
    }

    /// Runs until `condition` holds, or fails once `within` has passed.
    #[track_caller]
    pub fn until(
        &self,
        within: Duration,
        condition: impl AsyncFnMut() -> bool,
    ) -> impl Future<Output = Result<()>> {
        let place = Location::caller();
        async move {
            self.0.alarm.excuse(within);
            poll_until(within, condition).await.then_some(()).ok_or_else(|| {
                Error::failed(format!("the condition at {place} did not hold within {within:?}"))
            })
        }
    }

    /// The way between two groups of hosts, in both directions.
    pub fn between(&self, a: impl Into<Hosts>, b: impl Into<Hosts>) -> Route {
        Route::new(self.0.network.clone(), a.into(), b.into(), true)
    }

    /// The way from one group of hosts to another, but not back.
    pub fn one_way(&self, from: impl Into<Hosts>, to: impl Into<Hosts>) -> Route {
        Route::new(self.0.network.clone(), from.into(), to.into(), false)
    }

    /// Loses every message between two groups of hosts.
    pub fn partition(&self, a: impl Into<Hosts>, b: impl Into<Hosts>) {
        self.between(a, b).partition();
    }

    /// Ends every network fault.
    pub fn heal(&self) {
        self.0.network.heal();
    }

    /// Ends every fault: heals the network and the disks, resumes silos, and puts clocks right.
    /// Then restarts the silos that were killed or declared dead, until every silo agrees on the
    /// members and no verdict can still be on its way.
    pub async fn recover(&self) -> Result<()> {
        self.heal();
        let clusters = self.clusters();
        clusters.iter().for_each(Cluster::mend);
        join_all(clusters.iter().map(Cluster::regroup)).await.into_iter().collect()
    }

    /// Adds a line to the trace.
    pub fn note(&self, text: impl fmt::Display) {
        self.record(None, What::Note(text.to_string()));
    }

    /// What has happened so far.
    pub fn trace(&self) -> Trace {
        self.0.recorder.snapshot()
    }

    /// Shows `watcher` every later entry of the trace as it happens. It may panic to fail the
    /// test, but must not call the simulator or a grain.
    pub fn watch(&self, watcher: impl FnMut(&Entry) + Send + 'static) {
        self.0.recorder.watch(Box::new(watcher));
    }

    /// Keeps a panic in a grain or a task from failing the test.
    pub fn allow_panics(&self) {
        self.0.alarm.allow_panics();
    }

    /// Keeps grains that wait for each other until a call times out from failing the test.
    pub fn allow_deadlocks(&self) {
        self.0.alarm.allow_deadlocks();
    }

    /// Sets how long the test may wait for one thing, outside [`advance`](Self::advance), before
    /// it counts as stuck. The default is an hour of virtual time, or a minute of real time.
    pub fn patience(&self, limit: Duration) {
        self.0.alarm.set_patience(limit);
    }

    pub(crate) fn is_real_time(&self) -> bool {
        self.0.real_time
    }

    pub(crate) fn network(&self) -> &Arc<Network> {
        &self.0.network
    }

    pub(crate) fn recorder(&self) -> &Arc<Recorder> {
        &self.0.recorder
    }

    pub(crate) fn record(&self, host: impl Into<Option<SiloId>>, what: What) {
        self.0.recorder.record(host, what);
    }

    pub(crate) fn adopt(&self, cluster: Cluster) {
        self.0.clusters.lock().push(cluster);
    }

    pub(crate) fn clusters(&self) -> Vec<Cluster> {
        self.0.clusters.lock().clone()
    }

    /// Numbers one more chaos fault, and gives the number unless shrinking has removed that fault.
    pub(crate) fn schedule_fault(&self) -> Option<usize> {
        Some(self.0.scheduled.fetch_add(1, Ordering::Relaxed) + 1).filter(|n| self.injects(*n))
    }

    /// The numbers of the chaos faults in this run.
    pub(crate) fn faults(&self) -> Vec<usize> {
        (1..=self.0.scheduled.load(Ordering::Relaxed)).filter(|n| self.injects(*n)).collect()
    }

    fn injects(&self, fault: usize) -> bool {
        self.0.seed.faults.as_ref().is_none_or(|kept| kept.contains(&fault))
    }

    pub(crate) fn dismantle(&self) {
        self.0.network.close();
        let clusters = std::mem::take(&mut *self.0.clusters.lock());
        clusters.iter().for_each(Cluster::dismantle);
    }
}

/// A condition is looked at about this often, however long the wait.
const POLLS: u32 = 1000;

/// Looks often at first, and then ever more rarely, so that it overshoots by an eighth at most.
async fn poll_until(within: Duration, mut condition: impl AsyncFnMut() -> bool) -> bool {
    let began = Instant::now();
    let polling = async {
        while !condition().await {
            let step = (began.elapsed() / 8).min(within / POLLS).max(Duration::from_millis(1));
            // The last look falls on the deadline, where `timeout` polls this first.
            let left = within.checked_sub(began.elapsed()).filter(|left| !left.is_zero());
            sleep(step.min(left.unwrap_or(step))).await;
        }
    };
    timeout(within, polling).await.is_ok()
}
