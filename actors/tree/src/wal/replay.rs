//! Working out from the log what this site has done since an export's cut.

use grainery_model::{Frame, Ledger};

use super::{changes::Changes, engine::Engine, tail::Tail};
use crate::{Result, link::Retry};

const MOST_REPLAYED_BYTES: usize = 64 << 20;

impl Engine {
    /// The effect of the records that `to` covers and `from` does not. It is `None` if the log no
    /// longer has them all, if they would take too much memory, or if they commit a transaction that
    /// `from` has given up.
    pub async fn replay_between(&self, from: &Ledger, to: &Ledger) -> Result<Option<Changes>> {
        let mut changes = Changes::new(self.options.mode);
        let mut ledger = from.clone();
        while !ledger.vector.covers(&to.vector) {
            let read = || async {
                let mut tail = Tail::new(ledger.vector.clone(), None, usize::MAX, usize::MAX);
                self.read(&mut tail).await.map(|()| tail)
            };
            let tail = Retry::Faults.run(read).await?;
            let most = self.options.checkpoint_bytes.max(MOST_REPLAYED_BYTES);
            let is_wanted = |frame: &&Frame| frame.last_seq() <= to.vector.get(frame.origin);
            let mut wanted = tail.frames.iter().filter(is_wanted);
            if tail.frames.is_empty()
                || changes.weight > most
                || !wanted.all(|frame| replay(frame, &mut ledger, &mut changes))
            {
                return Ok(None);
            }
            ledger.vector = tail.through;
        }
        Ok(Some(changes))
    }
}

/// Returns whether every commit found all its prepares.
fn replay(frame: &Frame, ledger: &mut Ledger, changes: &mut Changes) -> bool {
    ledger.apply(frame, |op, stamp| changes.record(0, op, stamp, |_, _| false)) == frame.count
}
