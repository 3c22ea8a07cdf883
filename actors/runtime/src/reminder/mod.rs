//! Durable reminders.
//!
//! A reminder's row is the only truth, and it is read inside the grain's turn. The silos' agendas
//! merely say when to look. So a stale or repeated look can never fire a reminder that was
//! removed, or fire one tick twice once it is recorded.

mod agenda;

use std::{
    sync::Arc,
    time::{Duration, SystemTime},
};

pub(crate) use agenda::{Agenda, schedule};
use bytes::Bytes;
use serde::{Deserialize, Serialize};
use tokio::sync::OwnedMutexGuard;

use crate::{
    Deferred, Error, Fault, GrainId, Method, Never, Result, Schedule, Turn,
    activation::Life,
    key::{escape, unescape},
    node::Node,
    storage::{ETag, StorageError, Store, format},
};

const PREFIX: &str = "$r/";
const PAGE_ROWS: usize = 1024;

/// One tick of a reminder.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Tick {
    /// The name that it was set with.
    pub name: String,
    /// The latest scheduled time that has passed.
    pub due: SystemTime,
    /// How many earlier ticks this one stands in for, after downtime.
    pub missed: u64,
}

/// Times are since the Unix epoch.
#[derive(Clone, Copy, Serialize, Deserialize)]
struct Reminder {
    due: Duration,
    period: Option<Duration>,
}

impl Reminder {
    async fn read(store: &Store, key: &[u8]) -> Result<Option<(Self, ETag)>> {
        let Some(row) = store.read(key).await? else { return Ok(None) };
        Ok(Some((Self::decode(key, &row.value)?, row.etag)))
    }

    fn decode(key: &[u8], value: &[u8]) -> std::result::Result<Self, StorageError> {
        format::decode(&format!("the reminder {}", key.escape_ascii()), value)
    }

    /// The last tick that is due by `now`, and how many came before it.
    fn latest_tick(self, now: Duration) -> (Duration, u64) {
        let Some(period) = self.period.map(|period| period.as_nanos().max(1)) else {
            return (self.due, 0);
        };
        let late = now.saturating_sub(self.due).as_nanos();
        let since_last = Duration::from_nanos_u128(late % period);
        (now - since_last, (late / period).try_into().unwrap_or(u64::MAX))
    }
}

fn wall_time(node: &Node) -> Duration {
    node.clock.now().duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default()
}

fn row_key(life: &Life, name: &str) -> Bytes {
    format!("{PREFIX}{}/{}/{name}", escape(&life.slot.kind.name), escape(&life.slot.key)).into()
}

fn parse_row_key(key: &[u8]) -> Option<(GrainId, &str)> {
    let (kind, rest) = str::from_utf8(key).ok()?.strip_prefix(PREFIX)?.split_once('/')?;
    let (key, name) = rest.split_once('/')?;
    Some((GrainId { kind: unescape(kind).into(), key: unescape(key) }, name))
}

/// Visits every row whose key starts with `prefix`, which is text.
async fn scan(
    store: &Store,
    prefix: &[u8],
    mut visit: impl FnMut(Bytes, Bytes),
) -> std::result::Result<(), StorageError> {
    let (mut from, to) = (prefix.to_vec(), [prefix, &[u8::MAX]].concat());
    loop {
        let rows = store.scan(&from, &to, PAGE_ROWS).await?;
        let next = rows.get(PAGE_ROWS - 1).map(|(last, _)| [last, &[0][..]].concat());
        rows.into_iter().for_each(|(key, row)| visit(key, row.value));
        let Some(next) = next else { return Ok(()) };
        from = next;
        tokio::task::yield_now().await;
    }
}

/// The `#[reminder]` method that serves this name.
fn method_for(life: &Life, name: &str) -> Result<&'static str> {
    let wanted = name.split_once('/').map_or(name, |(method, _)| method);
    let methods = life.slot.kind.code.map_or(&[][..], |code| code.reminders);
    let method = methods.iter().find(|method| **method == wanted);
    method.copied().ok_or_else(|| Error::NotRun(Fault::UnknownMethod(wanted.into())))
}

/// Keeps a background task's edit from landing between a tick's read and its start.
async fn lock(life: &Life) -> Result<OwnedMutexGuard<()>> {
    let lock = life.with(|state| Arc::clone(state.extras().reminder_lock.get_or_insert_default()));
    Ok(lock.ok_or(StorageError::Fenced)?.lock_owned().await)
}

pub(crate) async fn set(life: &Life, name: &str, schedule: Schedule) -> Result<()> {
    method_for(life, name)?;
    let (node, store, key) = (life.slot.node(), Store::of(life, 0), row_key(life, name));
    let due = wall_time(node).saturating_add(schedule.delay);
    let mut batch = store.batch();
    batch.put(key.clone(), format::encode(&Reminder { due, period: schedule.period })?);
    let _editing = lock(life).await?;
    let stored = store.commit(batch).await;
    // Even a failed commit may have been stored.
    node.agenda.add(key, due, node.uptime());
    Ok(stored.map(drop)?)
}

pub(crate) async fn remove(life: &Life, name: &str) -> Result<()> {
    let (store, key) = (Store::of(life, 0), row_key(life, name));
    let mut batch = store.batch();
    batch.delete(key.clone());
    let _editing = lock(life).await?;
    store.commit(batch).await?;
    life.slot.node().agenda.remove(&key);
    Ok(())
}

pub(crate) async fn list(life: &Life) -> Result<Vec<String>> {
    let mut names = Vec::new();
    let collect =
        |key: Bytes, _| names.extend(parse_row_key(&key).map(|(_, name)| name.to_owned()));
    scan(&Store::of(life, 0), &row_key(life, ""), collect).await?;
    Ok(names)
}

/// Runs a reminder if it is due, and says how long it is until the next look.
pub(crate) struct Fire;

impl Method<()> for Fire {
    const NAME: &'static str = "$reminder";
    type Args = String;
    type Ok = Option<Duration>;
    type Err = Never;

    async fn run(turn: Turn<'_, ()>, name: String) -> Deferred<Option<Duration>> {
        Deferred::ready(fire(turn, name).await)
    }
}

async fn fire(mut turn: Turn<'_, ()>, name: String) -> Result<Option<Duration>> {
    let life = Life::current(turn.slot());
    let slot = &life.slot;
    let (node, store, key) = (slot.node(), Store::of(&life, 0), row_key(&life, &name));
    let reading = lock(&life).await?;
    let Some((reminder, etag)) = Reminder::read(&store, &key).await? else { return Ok(None) };
    drop(reading);
    let now = wall_time(node);
    if now < reminder.due {
        return Ok(Some(reminder.due - now));
    }
    let (method, (due, missed)) = (method_for(&life, &name)?, reminder.latest_tick(now));
    node.metrics.reminder_was_late(now - reminder.due);
    let tick = Tick { name, due: SystemTime::UNIX_EPOCH + due, missed };
    if let Some(code) = slot.kind.code
        && let Err(error) = (code.remind)(turn.instance(), (method, tick)).await
    {
        // A periodic reminder gets its next chance anyway. A one-shot has only retries.
        if reminder.period.is_none() {
            return Err(error);
        }
        tracing::warn!(grain = %slot.id(), method, %error, "a reminder's tick failed");
    }

    let next =
        reminder.period.map(|period| Reminder { due: due.saturating_add(period), ..reminder });
    let mut batch = store.batch();
    batch.check(key.clone(), Some(etag));
    batch.writes.push((key, next.as_ref().map(format::encode).transpose()?));
    match store.try_commit(batch).await {
        Ok(_) => Ok(next.map(|next| next.due.saturating_sub(wall_time(node)))),
        // The tick replaced or removed its own reminder. Another look finds out which.
        Err(StorageError::Conflict(_)) => Ok(Some(Duration::ZERO)),
        Err(error) => Err(error.into()),
    }
}
