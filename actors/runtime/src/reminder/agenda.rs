//! When this silo should look at each reminder.
//!
//! A grain's home silo learns of its reminders by reading the table, after every change of view
//! and now and then. Until it must have done so, the silo that set a reminder looks after it too.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use bytes::Bytes;
use parking_lot::Mutex;
use tokio::{
    sync::{Notify, Semaphore},
    time::timeout,
};

use super::{Fire, PREFIX, Reminder, parse_row_key, scan, wall_time};
use crate::{Result, call::call_encoded, node::Node, storage::Store, time::Uptime};

const CONCURRENT_TICKS: usize = 1024;

/// The wall clock can jump, so no wait for it is longer than this.
const LONGEST_WAIT: Duration = Duration::from_secs(60);

/// The first pause after a failure. It doubles up to [`LONGEST_WAIT`].
const FIRST_RETRY: Duration = Duration::from_millis(250);

#[derive(Default)]
pub(crate) struct Agenda {
    entries: Mutex<Entries>,
    earlier: Notify,
    stale: Notify,
}

#[derive(Default)]
struct Entries {
    by_key: BTreeMap<Bytes, Entry>,
    by_time: BTreeSet<(Duration, Bytes)>,
}

#[derive(Clone, Copy)]
struct Entry {
    look_at: Duration,
    /// When this silo set the reminder, or last found itself its home.
    claimed: Uptime,
    failures: u32,
}

impl Entries {
    fn remove(&mut self, key: &Bytes) -> Option<Entry> {
        let entry = self.by_key.remove(key)?;
        self.by_time.remove(&(entry.look_at, key.clone()));
        Some(entry)
    }
}

impl Agenda {
    pub(super) fn add(&self, key: Bytes, look_at: Duration, claimed: Uptime) {
        self.merge(key, Entry { look_at, claimed, failures: 0 });
    }

    /// Of two times the earlier is kept, since a look that comes too soon does no harm.
    fn merge(&self, key: Bytes, mut entry: Entry) {
        let mut entries = self.entries.lock();
        if let Some(old) = entries.remove(&key) {
            entry.look_at = entry.look_at.min(old.look_at);
            entry.claimed = entry.claimed.max(old.claimed);
        }
        if entries.by_time.first().is_none_or(|(first, _)| entry.look_at < *first) {
            self.earlier.notify_one();
        }
        entries.by_time.insert((entry.look_at, key.clone()));
        entries.by_key.insert(key, entry);
    }

    pub(super) fn remove(&self, key: &Bytes) {
        self.entries.lock().remove(key);
    }

    pub fn reload_soon(&self) {
        self.stale.notify_one();
    }

    /// The entry that is due, or else how long to wait for one.
    fn take_due(&self, now: Duration) -> std::result::Result<(Bytes, Entry), Duration> {
        let mut entries = self.entries.lock();
        let (look_at, key) = entries.by_time.first().cloned().ok_or(Duration::MAX)?;
        if look_at > now {
            return Err((look_at - now).min(LONGEST_WAIT));
        }
        entries.remove(&key).map(|entry| (key, entry)).ok_or(Duration::ZERO)
    }
}

pub(crate) fn schedule(node: &Arc<Node>) {
    if node.kinds().iter().any(|kind| kind.code.is_some_and(|code| !code.reminders.is_empty())) {
        node.tasks.spawn(reload(node.clone()));
        node.tasks.spawn(dispatch(node.clone()));
    }
}

fn retry_after(failures: u32) -> Duration {
    FIRST_RETRY.saturating_mul(2_u32.saturating_pow(failures)).min(LONGEST_WAIT)
}

fn is_home(node: &Node, key: &[u8]) -> bool {
    let directory = node.directory();
    parse_row_key(key)
        .is_some_and(|(grain, _)| directory.view.home(&grain.kind, &grain.key) == Some(&node.id))
}

async fn reload(node: Arc<Node>) {
    let store = Store::new(node.clone(), 0, None);
    let (mut wait, mut failures) = (node.options.reminder_reload, 0);
    loop {
        let _ = timeout(wait, node.agenda.stale.notified()).await;
        let claim = |key: Bytes, value: Bytes| {
            if is_home(&node, &key) {
                match Reminder::decode(&key, &value) {
                    Ok(reminder) => node.agenda.add(key, reminder.due, node.uptime()),
                    Err(error) => tracing::error!(%error, "a reminder cannot be read"),
                }
            }
        };
        (wait, failures) = match scan(&store, PREFIX.as_bytes(), claim).await {
            Ok(()) => (node.options.reminder_reload, 0),
            Err(error) => {
                tracing::warn!(%error, "the reminder table cannot be read");
                (retry_after(failures), failures + 1)
            }
        };
    }
}

async fn dispatch(node: Arc<Node>) {
    let ticks = Arc::new(Semaphore::new(CONCURRENT_TICKS));
    while let Ok(permit) = ticks.clone().acquire_owned().await {
        match node.agenda.take_due(wall_time(&node)) {
            Err(wait) => drop(timeout(wait, node.agenda.earlier.notified()).await),
            Ok((key, entry)) => {
                let own = node.clone();
                node.tasks.spawn(async move {
                    attend(&own, key, entry).await;
                    drop(permit);
                });
            }
        }
    }
}

async fn attend(node: &Arc<Node>, key: Bytes, entry: Entry) {
    let (wait, failures) = match look(node, &key).await {
        Ok(None) => return,
        Ok(Some(wait)) => (wait, 0),
        Err(error) => {
            tracing::warn!(reminder = %key.escape_ascii(), %error, "a reminder will be tried again");
            (retry_after(entry.failures), entry.failures + 1)
        }
    };
    let home_knows =
        entry.claimed.after(node.options.reminder_reload.saturating_mul(2)) < node.uptime();
    if !home_knows || is_home(node, &key) {
        let look_at = wall_time(node).saturating_add(wait);
        node.agenda.merge(key, Entry { look_at, failures, ..entry });
    }
}

/// Fires the reminder if it is due. Returns the time until the next look, if it still exists.
async fn look(node: &Arc<Node>, key: &[u8]) -> Result<Option<Duration>> {
    let Some((grain, name)) = parse_row_key(key) else { return Ok(None) };
    // Reading first keeps a removed or postponed reminder from activating its grain.
    let stored = Reminder::read(&Store::new(node.clone(), 0, None), key).await?;
    let (Some((reminder, _)), Some(slot)) = (stored, node.hosted_slot(&grain)) else {
        return Ok(None);
    };
    match reminder.due.saturating_sub(wall_time(node)) {
        Duration::ZERO => call_encoded::<Fire>(&slot, name.to_owned()).await,
        wait => Ok(Some(wait)),
    }
}
