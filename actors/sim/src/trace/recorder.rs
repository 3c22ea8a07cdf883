//! Collects a run's entries. It stores them as they come, and leaves all wording for later.

use std::{
    collections::VecDeque,
    hash::{Hash, Hasher},
    mem::discriminant,
    sync::Arc,
    time::Duration,
};

use grainery_runtime::observe::{Event, Outcome};
use parking_lot::{MappedMutexGuard, Mutex, MutexGuard};
use tokio::time::Instant;
use xxhash_rust::xxh3::Xxh3Default;

use super::{Entry, Trace, What, activity::Activity};
use crate::{Failure, SiloId, hosts::Names, run::Alarm};

const KEPT_ENTRIES: usize = 200_000;

/// This many entries at one instant are taken for a loop that will never let time pass.
const ENTRIES_AT_ONE_INSTANT: u32 = 2_000_000;

type Watcher = Box<dyn FnMut(&Entry) + Send>;

pub(crate) struct Recorder {
    began: Instant,
    alarm: Arc<Alarm>,
    log: Mutex<Log>,
}

#[derive(Default)]
struct Log {
    entries: VecDeque<Entry>,
    forgotten: u64,
    at_this_instant: u32,
    hasher: Xxh3Default,
    names: Names,
    activity: Activity,
    watchers: Vec<Watcher>,
    finished: bool,
}

impl Recorder {
    pub(crate) fn new(alarm: Arc<Alarm>) -> Self {
        Self { began: Instant::now(), alarm, log: Mutex::default() }
    }

    pub(crate) fn elapsed(&self) -> Duration {
        self.began.elapsed()
    }

    pub(crate) fn record(&self, host: impl Into<Option<SiloId>>, what: What) {
        let mut log = self.log.lock();
        if log.finished {
            return;
        }
        let entry = Entry { at: self.elapsed(), host: host.into(), what };
        digest(&entry, &mut log.hasher);
        let same_instant = log.entries.back().is_some_and(|last| last.at == entry.at);
        log.at_this_instant = if same_instant { log.at_this_instant.saturating_add(1) } else { 1 };
        if log.at_this_instant == ENTRIES_AT_ONE_INSTANT {
            self.alarm.raise(Failure::Spinning);
        }
        if let Some(deadlock) = log.activity.follow(&entry) {
            self.alarm.raise(Failure::Deadlock(deadlock));
        }
        if let What::Runtime(Event::Panicked { grain, .. }) = &entry.what {
            self.alarm.blame(grain);
        }
        log.watchers.iter_mut().for_each(|watcher| watcher(&entry));
        if log.entries.len() == KEPT_ENTRIES {
            log.entries.pop_front();
            log.forgotten += 1;
        }
        log.entries.push_back(entry);
    }

    pub(crate) fn watch(&self, watcher: Watcher) {
        self.log.lock().watchers.push(watcher);
    }

    pub(crate) fn names(&self) -> MappedMutexGuard<'_, Names> {
        MutexGuard::map(self.log.lock(), |log| &mut log.names)
    }

    pub(crate) fn activity(&self) -> MappedMutexGuard<'_, Activity> {
        MutexGuard::map(self.log.lock(), |log| &mut log.activity)
    }

    /// How many entries there have been.
    pub(crate) fn count(&self) -> u64 {
        let log = self.log.lock();
        log.forgotten + log.entries.len() as u64
    }

    pub(crate) fn snapshot(&self) -> Trace {
        let log = self.log.lock();
        log.trace(log.entries.clone())
    }

    /// Takes the trace. What happens while the run is torn down is not part of it.
    pub(crate) fn finish(&self) -> Trace {
        let mut log = self.log.lock();
        log.finished = true;
        log.watchers.clear();
        let entries = std::mem::take(&mut log.entries);
        log.trace(entries)
    }
}

impl Log {
    fn trace(&self, entries: VecDeque<Entry>) -> Trace {
        let (forgotten, names) = (self.forgotten, self.names.clone());
        Trace { entries, forgotten, hash: self.hasher.digest(), names }
    }
}

/// Hashes the common entries field by field, and the rare ones through their debug text.
fn digest(entry: &Entry, hasher: &mut impl Hasher) {
    (entry.at, entry.host).hash(hasher);
    discriminant(&entry.what).hash(hasher);
    let event = match &entry.what {
        What::Runtime(event) => event,
        What::Lost(to) => return to.hash(hasher),
        What::Linked { to, sent, reply } => return (to, sent, reply).hash(hasher),
        What::Fault(text) | What::Mended(text) | What::Note(text) => return text.hash(hasher),
        What::Ended(how) => return how.hash(hasher),
        What::Started => return,
    };
    discriminant(event).hash(hasher);
    match event {
        Event::Called { call, caller, grain, method } => (call, caller, grain, method).hash(hasher),
        Event::Returned { call, outcome: Some(Outcome::Ok) } => call.hash(hasher),
        Event::TurnStarted { grain, method } | Event::TurnEnded { grain, method } => {
            (grain, method).hash(hasher);
        }
        Event::Activated { grain } => grain.hash(hasher),
        Event::Wrote { grain, keys, result: Ok(()) } => (grain, keys).hash(hasher),
        Event::ViewChanged { version, active } => (version, active).hash(hasher),
        rare => format!("{rare:?}").hash(hasher),
    }
}
