//! Running a test for one seed, or for many.

mod alarm;
mod harness;
mod search;

use std::{
    fmt,
    future::poll_fn,
    panic::{AssertUnwindSafe, catch_unwind},
    pin::pin,
    task::Poll,
    time::Duration,
};

use grainery_runtime::GrainId;
use tokio::{
    runtime::Builder,
    time::{Instant, sleep_until},
};

pub(crate) use self::alarm::Alarm;
pub use self::search::{search, shrink};
use crate::{Seed, Sim, Trace};

const VIRTUAL_PATIENCE: Duration = Duration::from_secs(3600);
const REAL_PATIENCE: Duration = Duration::from_secs(60);
const REAL_TIME_THREADS: usize = 2;

/// What a test can return: nothing, or a `Result`.
pub trait Verdict {
    /// The test's error in words, if it has one.
    fn into_error(self) -> Option<String>;
}

impl Verdict for () {
    fn into_error(self) -> Option<String> {
        None
    }
}

impl<E: fmt::Debug> Verdict for Result<(), E> {
    fn into_error(self) -> Option<String> {
        self.err().map(|error| format!("{error:?}"))
    }
}

/// A finished run of a test.
#[derive(Debug)]
#[must_use = "a run that failed does not panic"]
pub struct Run {
    /// What replays it.
    pub seed: Seed,
    /// Whether it passed.
    pub outcome: Result<(), Failure>,
    /// What happened in it.
    pub trace: Trace,
    /// How long it took by its own clock.
    pub elapsed: Duration,
    /// The numbers of its chaos faults.
    faults: Vec<usize>,
}

impl Run {
    /// The hash of its trace.
    pub fn hash(&self) -> u64 {
        self.trace.hash()
    }
}

/// Why a run failed.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Failure {
    /// The test returned this error.
    #[error("the test returned an error: {0}")]
    Error(String),
    /// The test, a task or a grain panicked.
    #[error("{} panicked at {place}: {message}", grain.as_ref().map_or("the test".into(), GrainId::to_string))]
    Panic {
        /// The grain, if it was one.
        grain: Option<GrainId>,
        /// The file, line and column.
        place: String,
        /// What the panic said.
        message: String,
    },
    /// Grains waited for each other until a call timed out. The text says who waited for whom.
    #[error("deadlock:{0}")]
    Deadlock(String),
    /// The test waited for longer than its [patience](Sim::patience). The text lists what was
    /// under way.
    #[error("the test is stuck, waiting for something that does not come{0}")]
    Stuck(String),
    /// Two million events happened at one instant.
    #[error("virtual time stands still, as it does while any loop runs without sleeping")]
    Spinning,
}

/// Runs a test once, on virtual time and on this thread.
///
/// ```
/// use std::time::Duration;
/// use grainery_sim::{self as sim, Sim};
///
/// let test = async |sim: Sim| {
///     let cluster = sim.cluster().silos(3).start().await?;
///     cluster.kill(cluster.silos()[0]);
///     sim.advance(Duration::from_secs(60)).await;
///     sim.recover().await
/// };
/// let run = sim::run(17, &test);
/// assert_eq!(run.outcome, Ok(()));
/// assert_eq!(run.hash(), sim::run(17, &test).hash());
/// ```
///
/// # Panics
/// If called from within a tokio runtime.
pub fn run<V: Verdict>(seed: impl Into<Seed>, test: impl AsyncFn(Sim) -> V) -> Run {
    execute(seed.into(), Mode::Virtual, test)
}

/// Runs a test once on the real clock, on two threads, with its storage in sled. Such a run does
/// not replay.
///
/// # Panics
/// If called from within a tokio runtime.
pub fn run_real_time<V: Verdict>(test: impl AsyncFn(Sim) -> V) -> Run {
    execute(0.into(), Mode::RealTime, test)
}

#[derive(Clone, Copy, PartialEq)]
enum Mode {
    Virtual,
    /// Virtual, without printing panics.
    Quiet,
    RealTime,
}

fn execute<V: Verdict>(seed: Seed, mode: Mode, test: impl AsyncFn(Sim) -> V) -> Run {
    let real_time = mode == Mode::RealTime;
    let patience = if real_time { REAL_PATIENCE } else { VIRTUAL_PATIENCE };
    let alarm = Alarm::new(mode == Mode::Quiet, patience);
    let runtime = if real_time {
        let alarm = alarm.clone();
        Builder::new_multi_thread()
            .worker_threads(REAL_TIME_THREADS)
            .on_thread_start(move || Alarm::listen(Some(alarm.clone())))
            .enable_all()
            .build()
    } else {
        Builder::new_current_thread().enable_time().start_paused(true).build()
    };
    let runtime = runtime.expect("the system could not start a tokio runtime");
    Alarm::listen(Some(alarm.clone()));
    let run = runtime.block_on(async {
        let sim = Sim::new(seed.clone(), real_time, alarm.clone());
        let mut body = Box::pin(async { test(sim.clone()).await.into_error() });
        let outcome = supervise(&sim, &alarm, &mut body).await;
        let (elapsed, trace) = (sim.elapsed(), sim.recorder().finish());
        drop(body);
        sim.dismantle();
        Run { seed, outcome, trace, elapsed, faults: sim.faults() }
    });
    drop(runtime);
    Alarm::listen(None);
    run
}

/// Drives the test's body until it ends, something fails, or it has waited too long.
async fn supervise(
    sim: &Sim,
    alarm: &Alarm,
    body: impl Future<Output = Option<String>>,
) -> Result<(), Failure> {
    let mut body = pin!(body);
    let mut watchdog = pin!(sleep_until(alarm.deadline()));
    let ending = poll_fn(|cx| {
        alarm.wake_on_failure(cx.waker());
        if let Some(failure) = alarm.failure() {
            return Poll::Ready(Some(failure));
        }
        if Instant::now() >= watchdog.deadline() {
            return Poll::Ready(Some(Failure::Stuck(sim.recorder().activity().waits())));
        }
        match catch_unwind(AssertUnwindSafe(|| body.as_mut().poll(cx))) {
            Err(_) => return Poll::Ready(Some(alarm.latest_panic())),
            Ok(Poll::Ready(error)) => return Poll::Ready(error.map(Failure::Error)),
            Ok(Poll::Pending) => {}
        }
        watchdog.as_mut().reset(alarm.deadline());
        let _just_reset = watchdog.as_mut().poll(cx);
        Poll::Pending
    });
    let ending = ending.await;
    // What the alarm heard came first, and is likely the cause of the rest.
    alarm.failure().or(ending).map_or(Ok(()), Err)
}
