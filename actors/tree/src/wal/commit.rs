//! Group commit. One task stores all that has been accepted since its last commit, in one batch.

use std::{mem, sync::Arc};

use bytes::Bytes;
use grainery::{
    Error, Fault, Promise,
    storage::{Batch, StorageError},
};
use grainery_model::{Base, Frame, Ledger, Mode, Origin, Records};
use tokio::{sync::oneshot, time::Instant};

use super::{
    engine::{Core, Engine},
    fence::Fence,
    stored::{Checkpoint, Head, State},
    view::View,
};
use crate::{
    Change, Result, TreeError,
    shelf::{self, Kind},
};

/// Keeps a commit that trims about as quick as one that does not.
const TRIMMED_BYTES_PER_COMMIT: u64 = 4 << 20;
const TRIMMED_ROWS_PER_COMMIT: u64 = 1024;
/// The changes that old snapshots may keep in memory, at the least.
const PINNED_BYTES: usize = 64 << 20;

const MOST_YIELDS: usize = 8;
const GATHERED_BYTES: usize = 64 << 10;

type Failure = Error<TreeError>;
type Reply = Box<dyn FnOnce(Result<(), Failure>) + Send>;

#[derive(Default)]
pub(super) struct Group {
    pub frames: Vec<Frame>,
    /// This site's latest frame and its body so far, while more records can join it.
    pub open: Option<(Frame, Vec<Bytes>)>,
    /// An upper bound on the size of its row.
    pub bytes: usize,
    pub changes: Vec<Change>,
    pub saves_state: bool,
    /// Other rows to write in the same batch.
    pub extra: Vec<Batch>,
    pub switch: Option<Switch>,
    replies: Vec<Reply>,
}

/// A change of checkpoint.
pub(super) struct Switch {
    pub checkpoint: Arc<Checkpoint>,
    /// The weight of the changes that it has taken.
    pub weight: usize,
    /// What a handoff or a restore brings besides rows.
    pub brought: Option<Ledger>,
}

pub(super) struct Flight {
    bytes: usize,
    pub switches: bool,
    replies: Vec<Reply>,
}

/// A group on its way to storage.
struct Sealed {
    group: Group,
    position: u64,
    base: Base,
    origin: Origin,
    ledger: Ledger,
    weight: usize,
    state: Option<State>,
    trimmed: std::ops::RangeInclusive<u64>,
}

impl Group {
    pub fn close_frame(&mut self) {
        if let Some((frame, mut parts)) = self.open.take() {
            let body = if parts.len() == 1 { parts.remove(0) } else { parts.concat().into() };
            self.frames.push(Frame { body, ..frame });
        }
    }

    fn is_empty(&self) -> bool {
        self.bytes == 0 && !self.saves_state && self.extra.is_empty() && self.switch.is_none()
    }
}

impl Core {
    pub fn accepted_bytes(&self) -> usize {
        self.group.bytes + self.flight.as_ref().map_or(0, |flight| flight.bytes)
    }

    pub fn has_a_commit(&self) -> bool {
        !self.group.is_empty() || self.can_trim()
    }

    pub fn when_durable<T: Send + 'static>(&mut self, promise: Promise<T, TreeError>, value: T) {
        self.after_commit(Box::new(move |result| promise.resolve(result.map(|()| value))));
    }

    /// Resolves once all that has been accepted so far is durable.
    pub fn flush(&mut self) -> impl Future<Output = Result<()>> + use<> {
        let (done, flushed) = oneshot::channel();
        self.after_commit(Box::new(move |result| drop(done.send(result))));
        async { Ok(flushed.await.unwrap_or(Err(Error::MaybeRan(Fault::Aborted)))?) }
    }

    fn after_commit(&mut self, reply: Reply) {
        match &mut self.flight {
            _ if self.has_failed => reply(Err(Error::MaybeRan(Fault::Aborted))),
            _ if !self.group.is_empty() => self.group.replies.push(reply),
            Some(flight) => flight.replies.push(reply),
            None => reply(Ok(())),
        }
    }

    /// Whether the oldest segment is in the checkpoint, and no peer or reader needs it.
    fn can_trim(&self) -> bool {
        self.log.oldest().is_some_and(|oldest| {
            let is_read = |older: &Arc<Checkpoint>| older.end.position < oldest.position;
            let is_unwanted = || {
                self.settings.holds.values().all(|acked| acked.covers(&oldest.vector))
                    && !self.kept.values().any(is_read)
            };
            oldest.position <= self.view.checkpoint.end.position
                && (self.log.start.position < self.condemned
                    || self.is_over_its_limit()
                    || is_unwanted())
        })
    }

    /// Has the next commit trim the log, if there is anything to trim.
    pub fn trim_now(&mut self) -> Option<impl Future<Output = Result<()>> + use<>> {
        let can_trim = self.can_trim();
        self.group.saves_state |= can_trim;
        can_trim.then(|| self.flush())
    }

    fn is_over_its_limit(&self) -> bool {
        self.log.bytes() + self.group.bytes as u64 > self.options.wal_max_bytes
    }

    fn seal(&mut self, is_first: bool) -> Option<Sealed> {
        self.committer_sleeps = !self.has_a_commit();
        if self.committer_sleeps {
            return None;
        }
        let (position, bytes) = (self.log.start.position, self.log.start.bytes);
        while self.can_trim() {
            let is_enough = self.log.start.position - position >= TRIMMED_ROWS_PER_COMMIT
                || self.log.start.bytes - bytes >= TRIMMED_BYTES_PER_COMMIT;
            if is_enough && !self.is_over_its_limit() {
                break;
            }
            self.log.trim();
        }
        let trimmed = position + 1..=self.log.start.position;

        let mut group = mem::take(&mut self.group);
        group.close_frame();
        self.has_written = true;
        self.sealed += u64::from(!group.frames.is_empty());
        let brought = group.switch.as_ref().and_then(|switch| switch.brought.as_ref());
        if let Some(brought) = brought {
            let unlogged = brought
                .vector
                .iter()
                .filter(|(origin, seq)| *seq > self.ledger.vector.get(*origin));
            self.log.floor.join(&unlogged.collect());
            self.ledger.merge(brought);
        }
        let rebases = self.log.bases.renew(self.sealed + 1, &mut self.ledger.vector);
        let saves_state = is_first
            || rebases
            || group.saves_state
            || group.switch.is_some()
            || !trimmed.is_empty();
        let mut state = saves_state.then(|| self.state());
        if let Some((state, switch)) = state.as_mut().zip(group.switch.as_ref()) {
            state.kept.push(mem::replace(&mut state.checkpoint, switch.checkpoint.number));
            state.settings.bootstrapping &= brought.is_none();
        }
        let (switches, replies) = (group.switch.is_some(), mem::take(&mut group.replies));
        self.flight = Some(Flight { bytes: group.bytes, switches, replies });
        self.gate.pressure.commit_began(Instant::now());
        let (position, origin, ledger, weight) =
            (self.sealed, self.origin, self.ledger.clone(), self.weight);
        Some(Sealed {
            group,
            position,
            base: self.log.bases.at(position),
            origin,
            ledger,
            weight,
            state,
            trimmed,
        })
    }

    /// Shows readers a group that is now durable. Returns the view that a checkpoint replaced.
    fn publish(&mut self, sealed: Sealed, row_bytes: usize) -> Option<View> {
        let Sealed { group, position, ledger, weight, .. } = sealed;
        if !group.frames.is_empty() {
            self.log.push(group.frames, row_bytes, &ledger.vector);
        }
        (self.view.position, self.durable, self.durable_weight) =
            (position, Arc::new(ledger), weight);
        self.share.set(weight - group.switch.as_ref().map_or(0, |switch| switch.weight));
        self.gate.pressure.commit_ended(Instant::now());

        let Switch { checkpoint, weight, brought } = group.switch?;
        let changes = match weight {
            0 => self.view.changes.clone(),
            _ => Arc::new(self.view.changes.read().after(checkpoint.end.position, weight).into()),
        };
        let old = mem::replace(&mut self.view, View { checkpoint, changes, position });
        self.kept.insert(old.checkpoint.number, old.checkpoint.clone());
        self.weight -= weight;
        self.durable_weight -= weight;
        self.settings.bootstrapping &= brought.is_none();
        self.pins.shed(self.options.checkpoint_bytes.max(PINNED_BYTES));
        Some(old)
    }

    /// Answers every write after a failed commit. Only that commit's may have been stored.
    fn fail(&mut self, error: StorageError) {
        let is_certain = matches!(error, StorageError::Conflict(_) | StorageError::Fenced);
        let unwritten = TreeError::Unavailable(error.clone().into());
        let failure = if is_certain { Error::Grain(unwritten.clone()) } else { error.into() };
        for reply in self.flight.take().into_iter().flat_map(|flight| flight.replies) {
            reply(Err(failure.clone()));
        }
        for reply in mem::take(&mut self.group).replies {
            reply(Err(unwritten.clone().into()));
        }
        self.gate.refuse_all(&unwritten);
        (self.ended, self.has_failed) = (Some(unwritten), true);
    }
}

impl Engine {
    /// A failed commit discards the activation.
    pub async fn commit_forever(self: Arc<Self>, mut fence: Fence) {
        let store = self.ctx.store();
        loop {
            self.gather().await;
            let sealed = self.core.lock().seal(fence.is_new_tree());
            let Some(mut sealed) = sealed else {
                self.wake_committer.notified().await;
                continue;
            };
            let mut batch = store.batch();
            let row_bytes = self.fill(&mut batch, self.options.mode, &mut sealed);
            fence.guard(
                &self.shelf,
                &mut batch,
                Head { mode: self.options.mode, position: sealed.position },
            );
            if let Err(error) = store.commit(batch).await {
                return self.core.lock().fail(error);
            }
            self.origins.note(
                &self.shelf.tree,
                sealed.origin,
                sealed.ledger.vector.get(sealed.origin),
            );
            let changes = mem::take(&mut sealed.group.changes);
            let old_view = self.core.lock().publish(sealed, row_bytes);
            self.committed.notify_waiters();
            self.report(&changes);
            let flight = self.with(|core| {
                let flight = core.flight.take();
                core.open_gate();
                flight
            });
            flight.into_iter().flat_map(|flight| flight.replies).for_each(|reply| reply(Ok(())));
            drop(old_view);
        }
    }

    /// Lets the writers that are ready to run join the group. Those that the last commit answered
    /// would otherwise just miss it, and split into two groups that take turns.
    async fn gather(&self) {
        let mut joined = None;
        for _ in 0..MOST_YIELDS {
            let bytes = self.core.lock().group.bytes;
            if joined.replace(bytes) == Some(bytes) || bytes >= GATHERED_BYTES {
                break;
            }
            tokio::task::yield_now().await;
        }
    }

    /// Returns the size of the log's row.
    fn fill(&self, batch: &mut Batch, mode: Mode, sealed: &mut Sealed) -> usize {
        let (shelf, position) = (&self.shelf, sealed.position);
        if let Some(state) = &sealed.state {
            batch.put(shelf.key(Kind::State, &[]), shelf::note(state));
        }
        batch.writes.extend(sealed.trimmed.clone().map(|row| (shelf.key(Kind::Log, &[row]), None)));
        for extra in sealed.group.extra.drain(..) {
            batch.checks.extend(extra.checks);
            batch.writes.extend(extra.writes);
        }
        if sealed.group.frames.is_empty() {
            return 0;
        }
        let records = Records { mode, frames: mem::take(&mut sealed.group.frames) };
        let row = records.encode_over(Some(&sealed.base));
        sealed.group.frames = records.frames;
        batch.put(shelf.key(Kind::Log, &[position]), row.clone());
        row.len()
    }

    pub fn report(&self, changes: &[Change]) {
        for observer in self.trees.observers() {
            changes.iter().for_each(|change| observer.changed(&self.shelf.tree, change));
        }
    }

    /// Stores what has been accepted and which snapshots are in use, and takes nothing more.
    pub async fn close(&self) -> Result<()> {
        let flushed = self.with(|core| {
            let moved = TreeError::Unavailable(Fault::Aborted);
            core.gate.refuse_all(&moved);
            core.ended = Some(moved);
            let is_stored = core.sealed > 0 || core.view.checkpoint.number > 0;
            core.group.saves_state |=
                core.pins.any_saved || core.has_written || (is_stored && !core.pins.is_empty());
            core.flush()
        });
        flushed.await
    }
}
