//! What a node gets as its storage: one of the drive's providers, seen through the faults.

use std::{
    cell::Cell,
    sync::{Arc, atomic::Ordering},
    time::Duration,
};

use async_trait::async_trait;
use bytes::Bytes;
use grainery_runtime::{
    GrainId,
    storage::{Batch, Row, Storage, StorageError},
};

use super::{Defect, Drive, State, is_membership};
use crate::{SiloId, cluster::Life};

thread_local! {
    static WRITER: Cell<Option<GrainId>> = const { Cell::new(None) };
}

/// Names the grain behind the commit that this thread is about to begin, which the storage trait
/// does not pass on.
pub(crate) fn announce_writer(grain: Option<GrainId>) {
    WRITER.set(grain);
}

pub(crate) struct Mount {
    pub(crate) drive: Arc<Drive>,
    pub(crate) provider: Arc<dyn Storage>,
    pub(crate) life: Arc<Life>,
}

/// What becomes of one operation.
#[derive(Default)]
struct Fate {
    /// The time until it takes effect, and then until its caller hears.
    there: Duration,
    back: Duration,
    refusal: Option<StorageError>,
    reply_lost: bool,
}

impl State {
    fn usual_fate(&mut self) -> Fate {
        Fate { there: self.dice.millis(0..2), back: self.dice.millis(0..2), ..Fate::default() }
    }

    fn fate_of_read(&mut self, silo: SiloId, key: &[u8]) -> Fate {
        let mut fate = self.usual_fate();
        if is_membership(key) {
            // An idle cluster does little else, and each delay costs it a timer.
            fate.there = Duration::ZERO;
        }
        for rule in self.rules.iter().filter(|rule| rule.covers(silo, None, [key].into_iter())) {
            match rule.defect {
                Defect::FailReads(chance) if self.dice.chance(chance) => fate.refuse("the read"),
                Defect::Disconnect => fate.refuse("the connection"),
                _ => {}
            }
        }
        fate
    }

    fn fate_of_write(&mut self, silo: SiloId, writer: Option<&GrainId>, batch: &Batch) -> Fate {
        let mut fate = self.usual_fate();
        let (mut slowness, mut spent) = (Duration::ZERO, None);
        for (index, rule) in self.rules.iter().enumerate() {
            if !rule.covers(silo, writer, keys_of(batch)) {
                continue;
            }
            match rule.defect {
                Defect::FailNextWrite | Defect::LoseNextReply => spent = spent.or(Some(index)),
                Defect::FailWrites(chance) if self.dice.chance(chance) => fate.refuse("the write"),
                Defect::LoseReplies(chance) if self.dice.chance(chance) => fate.reply_lost = true,
                Defect::Slow(by) => slowness = by,
                Defect::Full if batch.writes.iter().any(|(_, value)| value.is_some()) => {
                    fate.refusal = Some(StorageError::Full);
                }
                Defect::Disconnect => fate.refuse("the connection"),
                _ => {}
            }
        }
        match spent.map(|index| self.rules.remove(index).defect) {
            Some(Defect::FailNextWrite) => fate.refuse("the write"),
            Some(_) => fate.reply_lost = true,
            None => {}
        }
        fate.there += slowness + Duration::from_millis(1);
        fate
    }
}

fn keys_of(batch: &Batch) -> impl Iterator<Item = &[u8]> {
    batch.writes.iter().map(|(key, _)| &key[..])
}

impl Fate {
    fn refuse(&mut self, what: &str) {
        self.refusal = Some(StorageError::Unavailable(format!("a simulated fault hit {what}")));
        // A failure takes time, or a caller that retries at once would stop the clock.
        self.there = self.there.max(Duration::from_millis(1));
    }
}

impl Mount {
    async fn undergo<T>(
        &self,
        fate: Fate,
        operation: impl Future<Output = Result<T, StorageError>>,
    ) -> Result<T, StorageError> {
        let _busy = Busy::new(&self.drive);
        wait(fate.there).await;
        fate.refusal.map_or(Ok(()), Err)?;
        let result = operation.await;
        wait(fate.back).await;
        match fate.reply_lost {
            true => Err(StorageError::unavailable("a simulated fault lost the reply")),
            false => result,
        }
    }

    async fn until_synced(&self, writer: Option<&GrainId>, batch: &Batch) {
        loop {
            let mended = self.drive.mended.notified();
            let stalled = self.drive.state.lock().rules.iter().any(|rule| {
                matches!(rule.defect, Defect::Stall)
                    && rule.covers(self.life.silo, writer, keys_of(batch))
            });
            if !stalled {
                return;
            }
            mended.await;
        }
    }
}

#[async_trait]
impl Storage for Mount {
    async fn read(&self, key: &[u8]) -> Result<Option<Row>, StorageError> {
        let fate = self.drive.state.lock().fate_of_read(self.life.silo, key);
        self.undergo(fate, self.provider.read(key)).await
    }

    async fn scan(
        &self,
        from: &[u8],
        to: &[u8],
        limit: usize,
    ) -> Result<Vec<(Bytes, Row)>, StorageError> {
        let fate = self.drive.state.lock().fate_of_read(self.life.silo, from);
        self.undergo(fate, self.provider.scan(from, to, limit)).await
    }

    async fn commit(&self, batch: Batch) -> Result<(), StorageError> {
        let writer = WRITER.take().filter(|_| !keys_of(&batch).any(is_membership));
        let fate = self.drive.state.lock().fate_of_write(self.life.silo, writer.as_ref(), &batch);
        let write = async {
            self.until_synced(writer.as_ref(), &batch).await;
            match self.life.is_over() {
                true => Err(StorageError::Fenced),
                false => self.provider.commit(batch).await,
            }
        };
        self.undergo(fate, write).await
    }
}

async fn wait(time: Duration) {
    if !time.is_zero() {
        tokio::time::sleep(time).await;
    }
}

/// Counts an operation as under way until it ends or is dropped.
struct Busy<'a>(&'a Drive);

impl<'a> Busy<'a> {
    fn new(drive: &'a Drive) -> Self {
        drive.operations.fetch_add(1, Ordering::Relaxed);
        Self(drive)
    }
}

impl Drop for Busy<'_> {
    fn drop(&mut self) {
        self.0.operations.fetch_sub(1, Ordering::Relaxed);
    }
}
