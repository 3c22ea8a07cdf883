//! How a run learns that it has failed, from wherever that happens.

use std::{
    cell::RefCell,
    panic,
    sync::{Arc, Once},
    task::Waker,
    time::Duration,
};

use futures::task::AtomicWaker;
use grainery_runtime::GrainId;
use parking_lot::Mutex;
use tokio::time::Instant;

use super::Failure;

/// Longer than any test runs, yet safe to add to an instant.
const FOREVER: Duration = Duration::from_secs(1 << 32);

thread_local! {
    /// The alarm of the run that this thread belongs to.
    static CURRENT: RefCell<Option<Arc<Alarm>>> = const { RefCell::new(None) };
}

pub(crate) struct Alarm {
    /// Keeps panic messages off the terminal, for the many runs of a shrink.
    quiet: bool,
    state: Mutex<State>,
    test: AtomicWaker,
}

#[derive(Default)]
struct State {
    failure: Option<Failure>,
    latest_panic: Option<Failure>,
    panics_allowed: bool,
    deadlocks_allowed: bool,
    patience: Duration,
    /// The test asked to wait until then.
    excused: Option<Instant>,
}

impl Alarm {
    pub(super) fn new(quiet: bool, patience: Duration) -> Arc<Self> {
        let state = State { patience, ..State::default() };
        Arc::new(Self { quiet, state: state.into(), test: AtomicWaker::new() })
    }

    /// Sends this thread's panics to `alarm`. tokio and the runtime both catch panics, so only a
    /// hook sees them all. It passes each on to the hook that was there before.
    pub(super) fn listen(alarm: Option<Arc<Self>>) {
        static HOOK: Once = Once::new();
        HOOK.call_once(|| {
            let previous = panic::take_hook();
            panic::set_hook(Box::new(move |panic| {
                let alarm = CURRENT.try_with(|current| current.borrow().clone()).ok().flatten();
                alarm.iter().for_each(|alarm| alarm.panicked(panic));
                if !alarm.is_some_and(|alarm| alarm.quiet) {
                    previous(panic);
                }
            }));
        });
        CURRENT.set(alarm);
    }

    fn panicked(&self, panic: &panic::PanicHookInfo<'_>) {
        let place = panic.location().map(ToString::to_string).unwrap_or_default();
        let message = panic.payload_as_str().unwrap_or("(no message)").to_owned();
        let failure = Failure::Panic { grain: None, place, message };
        self.state.lock().latest_panic = Some(failure.clone());
        self.raise(failure);
    }

    /// Fails the run, unless it has already failed or the test allows this.
    pub(crate) fn raise(&self, failure: Failure) {
        let mut state = self.state.lock();
        let allowed = match failure {
            Failure::Panic { .. } => state.panics_allowed,
            Failure::Deadlock(_) => state.deadlocks_allowed,
            _ => false,
        };
        if !allowed {
            state.failure.get_or_insert(failure);
            self.test.wake();
        }
    }

    /// Names the grain behind the panic that has just been heard.
    pub(crate) fn blame(&self, culprit: &GrainId) {
        if let Some(Failure::Panic { grain, .. }) = &mut self.state.lock().failure {
            grain.get_or_insert_with(|| culprit.clone());
        }
    }

    pub(crate) fn allow_panics(&self) {
        self.state.lock().panics_allowed = true;
    }

    pub(crate) fn allow_deadlocks(&self) {
        self.state.lock().deadlocks_allowed = true;
    }

    pub(crate) fn set_patience(&self, limit: Duration) {
        self.state.lock().patience = limit.min(FOREVER);
    }

    /// Notes that the test means to wait this long.
    pub(crate) fn excuse(&self, wait: Duration) {
        let mut state = self.state.lock();
        state.excused = state.excused.max(Some(Instant::now() + wait.min(FOREVER)));
    }

    /// When a test that begins to wait now will count as stuck.
    pub(super) fn deadline(&self) -> Instant {
        let state = self.state.lock();
        let now = Instant::now();
        state.excused.map_or(now, |end| end.max(now)) + state.patience + Duration::from_millis(1)
    }

    pub(super) fn wake_on_failure(&self, test: &Waker) {
        self.test.register(test);
    }

    pub(super) fn failure(&self) -> Option<Failure> {
        self.state.lock().failure.clone()
    }

    /// The test's own panic, which fails it even where others are allowed.
    pub(super) fn latest_panic(&self) -> Failure {
        let unheard = || Failure::Error("a panic that another panic hook took".to_owned());
        self.state.lock().latest_panic.clone().unwrap_or_else(unheard)
    }
}
