//! Working out from the log what this site has done since an export's cut.

use bytes::Bytes;
use grainery_model::{Frame, Ledger, Ops, Prepared, Record, Stamp};

use super::{changes::Changes, engine::Engine, tail::Tail};
use crate::{Result, link::Retry};

const MOST_REPLAYED_BYTES: usize = 64 << 20;

/// The effect of the records that an export lacks.
pub(super) struct Replay {
    pub changes: Changes,
    /// Whether each commit found all its prepares. An export of ranges has only those that touch
    /// them, and a source may have given up others as orphans.
    pub is_exact: bool,
}

impl Engine {
    /// `None` if the log no longer has all that `to` covers and `from` does not, or if that would
    /// take too much memory.
    pub async fn replay_between(&self, from: &Ledger, to: &Ledger) -> Result<Option<Replay>> {
        let mut replay = Replay { changes: Changes::new(self.options.mode), is_exact: true };
        let mut ledger = from.clone();
        while !ledger.vector.covers(&to.vector) {
            let read = || async {
                let mut tail = Tail::new(ledger.vector.clone(), None, usize::MAX, usize::MAX);
                self.read(&mut tail).await.map(|()| tail)
            };
            let tail = Retry::Faults.run(read).await?;
            let most = self.options.checkpoint_bytes.max(MOST_REPLAYED_BYTES);
            if tail.frames.is_empty() || replay.changes.weight > most {
                return Ok(None);
            }
            for frame in &tail.frames {
                if frame.last_seq() <= to.vector.get(frame.origin) {
                    replay.add(&mut ledger, frame);
                }
            }
            ledger.vector = tail.through;
        }
        Ok(Some(replay))
    }
}

impl Replay {
    fn add(&mut self, ledger: &mut Ledger, frame: &Frame) {
        for (record, stamp) in frame.records() {
            let Stamp { origin, seq, hlc, .. } = stamp;
            let mut run = |ops: &Bytes| {
                for op in Ops(ops).iter() {
                    self.changes.record(0, op.share(ops), &stamp, |_, _| false);
                }
            };
            let ops = frame.body.slice_ref(record.ops().0);
            match record {
                Record::Write(_) => run(&ops),
                Record::Prepare(tx, _) => ledger.hold(Prepared { tx, origin, seq, hlc, ops }),
                Record::Commit(tx, count) => {
                    self.is_exact &= ledger.prepares_of(tx) == count;
                    ledger.prepared.remove(&tx).iter().flatten().for_each(|held| run(&held.ops));
                }
                Record::Abort(tx) => drop(ledger.prepared.remove(&tx)),
            }
        }
    }
}
