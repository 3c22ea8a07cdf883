//! Storage faults, and the operations to which they apply.

use std::{fmt, sync::Arc, time::Duration};

use bytes::Bytes;
use grainery_runtime::{GrainId, Result};

use super::{Drive, is_membership};
use crate::{SiloId, What};

/// Breaks a cluster's storage: all of it, or the part that the `of_` and `under` methods leave.
///
/// A fault lasts until [`heal`](Self::heal). Only [`disconnect`](Self::disconnect), and faults
/// narrowed by [`under`](Self::under), touch the membership table.
#[derive(Clone)]
#[must_use = "a disk does nothing until it is given a fault"]
pub struct Disk {
    drive: Arc<Drive>,
    scope: Scope,
}

#[derive(Clone, Default)]
struct Scope {
    silo: Option<SiloId>,
    grain: Option<GrainId>,
    kind: Option<String>,
    prefix: Option<Bytes>,
}

#[derive(Clone, Copy)]
pub(crate) enum Defect {
    FailNextWrite,
    LoseNextReply,
    FailWrites(f64),
    LoseReplies(f64),
    FailReads(f64),
    Slow(Duration),
    Full,
    Stall,
    Disconnect,
}

pub(super) struct Rule {
    id: u64,
    scope: Scope,
    pub(super) defect: Defect,
}

impl Disk {
    pub(crate) fn new(drive: Arc<Drive>) -> Self {
        Self { drive, scope: Scope::default() }
    }

    /// Narrows this to what one silo reads and writes.
    pub fn of_silo(mut self, silo: SiloId) -> Self {
        self.scope.silo = Some(silo);
        self
    }

    /// Narrows this to what one grain writes.
    pub fn of_grain(mut self, grain: impl Into<GrainId>) -> Self {
        self.scope.grain = Some(grain.into());
        self
    }

    /// Narrows this to what grains of the type with this name write.
    pub fn of_kind(mut self, kind: &str) -> Self {
        self.scope.kind = Some(kind.to_owned());
        self
    }

    /// Narrows this to reads and writes of a key that starts with `prefix`.
    pub fn under(mut self, prefix: impl AsRef<[u8]>) -> Self {
        self.scope.prefix = Some(Bytes::copy_from_slice(prefix.as_ref()));
        self
    }

    /// Fails the next write by a grain, which stores nothing.
    pub fn fail_next_write(&self) -> &Self {
        self.with(Defect::FailNextWrite)
    }

    /// Stores the next write by a grain, but tells the grain that it failed.
    pub fn lose_next_reply(&self) -> &Self {
        self.with(Defect::LoseNextReply)
    }

    /// Fails each write with this probability, storing nothing.
    pub fn fail_writes(&self, probability: f64) -> &Self {
        self.with(Defect::FailWrites(probability))
    }

    /// With this probability, stores a write but reports that it failed.
    pub fn lose_replies(&self, probability: f64) -> &Self {
        self.with(Defect::LoseReplies(probability))
    }

    /// Fails each read and scan with this probability.
    pub fn fail_reads(&self, probability: f64) -> &Self {
        self.with(Defect::FailReads(probability))
    }

    /// Makes every write take this much longer, in place of any earlier slowness.
    pub fn slow(&self, by: Duration) -> &Self {
        self.with(Defect::Slow(by))
    }

    /// Fails every write that stores something, as a full disk does. Deletes still work.
    pub fn fill(&self) -> &Self {
        self.with(Defect::Full)
    }

    /// Leaves every write waiting for its sync. Healing completes those writes, and killing their
    /// silo loses them.
    pub fn stall(&self) -> &Self {
        self.with(Defect::Stall)
    }

    /// Fails every read and write, of the membership table too.
    pub fn disconnect(&self) -> &Self {
        self.with(Defect::Disconnect)
    }

    /// Makes the whole disk lie: it acknowledges writes from now on, but a
    /// [`power_cut`](crate::Cluster::power_cut) loses them.
    pub async fn stop_syncing(&self) -> Result<()> {
        let synced = self.drive.backup().await?;
        self.drive.state.lock().synced.get_or_insert(synced);
        self.drive.recorder.record(None, What::Fault(format!("{} stops syncing", self.whole())));
        Ok(())
    }

    /// Ends every fault of the cluster's storage, however this handle was narrowed.
    pub fn heal(&self) {
        let mut state = self.drive.state.lock();
        let was_broken = state.synced.take().is_some() | !state.rules.is_empty();
        state.rules.clear();
        drop(state);
        if was_broken {
            self.mended(format!("{} heals", self.whole()));
        }
    }

    /// Injects a fault, and ends only that fault once `length` has passed.
    pub(crate) async fn suffer(&self, defect: Defect, length: Duration) {
        let id = self.begin(defect);
        tokio::time::sleep(length).await;
        self.drive.state.lock().rules.retain(|rule| rule.id != id);
        self.mended(format!("{self} no longer {defect}"));
    }

    fn with(&self, defect: Defect) -> &Self {
        self.begin(defect);
        self
    }

    fn begin(&self, defect: Defect) -> u64 {
        self.drive.recorder.record(self.scope.silo, What::Fault(format!("{self} {defect}")));
        let state = &mut *self.drive.state.lock();
        state.added += 1;
        state.rules.push(Rule { id: state.added, scope: self.scope.clone(), defect });
        state.added
    }

    fn mended(&self, text: String) {
        self.drive.recorder.record(self.scope.silo, What::Mended(text));
        self.drive.mended.notify_waiters();
    }

    fn whole(&self) -> Self {
        Self::new(self.drive.clone())
    }
}

impl Rule {
    /// Whether the rule covers an operation on these keys. `writer` is the grain that writes.
    pub(super) fn covers<'a>(
        &self,
        silo: SiloId,
        writer: Option<&GrainId>,
        mut keys: impl Iterator<Item = &'a [u8]>,
    ) -> bool {
        let Scope { silo: of_silo, grain, kind, prefix } = &self.scope;
        let reached = match (prefix, self.defect) {
            (Some(prefix), _) => keys.any(|key| key.starts_with(prefix)),
            (None, Defect::Disconnect) => true,
            (None, Defect::FailNextWrite | Defect::LoseNextReply) => writer.is_some(),
            (None, _) => !keys.any(is_membership),
        };
        reached
            && of_silo.is_none_or(|only| only == silo)
            && grain.as_ref().is_none_or(|only| writer == Some(only))
            && kind.as_ref().is_none_or(|only| writer.is_some_and(|writer| writer.kind == *only))
    }
}

impl fmt::Display for Disk {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the disk of {}", self.drive.recorder.names().hosts(&self.drive.cluster))?;
        let Scope { grain, kind, prefix, .. } = &self.scope;
        let parts = [
            grain.as_ref().map(|grain| format!("for {grain}")),
            kind.as_ref().map(|kind| format!("for every {kind}")),
            prefix.as_ref().map(|prefix| format!("under {}", prefix.escape_ascii())),
        ];
        parts.into_iter().flatten().try_for_each(|part| write!(f, " {part}"))
    }
}

impl fmt::Display for Defect {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::FailNextWrite => f.write_str("will fail the next write"),
            Self::LoseNextReply => f.write_str("will lose the reply to the next write"),
            Self::FailWrites(chance) => write!(f, "fails {:.0}% of writes", chance * 100.0),
            Self::LoseReplies(chance) => write!(f, "loses {:.0}% of replies", chance * 100.0),
            Self::FailReads(chance) => write!(f, "fails {:.0}% of reads", chance * 100.0),
            Self::Slow(by) => write!(f, "delays writes by {by:?}"),
            Self::Full => f.write_str("lacks space"),
            Self::Stall => f.write_str("stalls"),
            Self::Disconnect => f.write_str("refuses connections"),
        }
    }
}
