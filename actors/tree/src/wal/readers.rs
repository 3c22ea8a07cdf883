//! Taking snapshots, and finding them again.

use grainery_model::{Export, ExportId, KeyRange, Prepared};

use super::{
    ExportRequest,
    engine::{Core, Engine},
    pins::{Lease, Pinned},
    view::View,
};
use crate::{
    Result, TreeError,
    limits::{self, MAX_RANGES},
    snapshot::{Opened, Snapshot, Walk},
};

impl Core {
    fn pin(&mut self) -> Result<(Snapshot, Pinned)> {
        let (checkpoint, position) = (self.view.checkpoint.number, self.view.position);
        let snapshot = Snapshot { checkpoint, position, pin: self.client.random() };
        let pinned = Pinned { view: self.view.clone(), ledger: self.durable.clone() };
        self.pins.insert(snapshot, pinned.clone()).map(|()| (snapshot, pinned))
    }

    pub fn close_export(&mut self, id: ExportId) -> Result<()> {
        let Some(lease) = self.pins.leases.get(&id) else { return self.by_name().map(drop) };
        self.pins.remove(lease.snapshot);
        self.group.saves_state = true;
        Ok(())
    }

    pub fn lease(&self, id: ExportId) -> Result<Lease> {
        self.pins.leases.get(&id).cloned().ok_or(TreeError::ExportGone)
    }
}

impl Engine {
    pub async fn open_snapshot(&self, range: KeyRange) -> Result<Opened> {
        let (snapshot, Pinned { view, ledger }) = self.with(|core| core.readable()?.pin())?;
        let pieces =
            view.stride(&self.shelf, range, Walk::FIRST_STRIDE, self.options.leaf_bytes).await;
        let pieces = pieces.inspect_err(|_| self.with(|core| core.pins.remove(snapshot)))?;
        Ok(Opened { snapshot, vector: ledger.vector.clone(), dead_from: view.dead_from(), pieces })
    }

    /// Pins a snapshot for an export, which is yet to be leased.
    pub fn describe_export(&self, request: &ExportRequest) -> Result<Lease> {
        limits::within("the number of ranges", request.ranges.len(), MAX_RANGES)?;
        // Two new sites may seed each other, but nobody else should take this for the tree.
        let may_be_partial = request.peer.is_some();
        let pin = |core: &mut Core| {
            if may_be_partial { core.by_name()?.pin() } else { core.readable()?.pin() }
        };
        let (snapshot, Pinned { view, ledger }) = self.with(pin)?;
        let mut export = Export {
            id: ExportId(snapshot.pin),
            mode: self.options.mode,
            vector: ledger.vector.clone(),
            hlc: ledger.hlc,
            as_of: request.as_of,
            ranges: request.ranges.clone(),
            bytes: 0,
            rows: 0,
        };
        for (rows, bytes) in export.stored_ranges().iter().map(|range| view.measure(range)) {
            (export.rows, export.bytes) = (export.rows + rows, export.bytes + bytes);
        }
        Ok(Lease { export, snapshot, prepares: ledger.prepared.values().flatten().count() as u64 })
    }

    /// Renews a snapshot's pin. One that is no longer in memory is rebuilt from the log.
    pub async fn pinned(&self, snapshot: Snapshot) -> Result<Pinned> {
        if let Some(pinned) = self.core.lock().pins.touch(snapshot) {
            return Ok(pinned);
        }
        let checkpoint_of = |core: &Core| {
            let mut all = core.live_checkpoints().into_iter();
            let found = all.find(|checkpoint| checkpoint.number == snapshot.checkpoint);
            let is_logged =
                |from: u64| from == snapshot.position || from >= core.log.start.position;
            let found = found.filter(|found| {
                is_logged(found.end.position) && snapshot.position <= core.view.position
            });
            found.ok_or(TreeError::SnapshotExpired)
        };
        let (checkpoint, bases) =
            self.with(|core| Result::<_>::Ok((checkpoint_of(core)?, core.log.bases.clone())))?;
        let replayed = self
            .shelf
            .replay(self.options.mode, &bases, &checkpoint, snapshot.position, |_, _| {})
            .await;
        self.with(|core| {
            checkpoint_of(core)?;
            let (changes, ledger) = replayed?;
            let pinned = Pinned {
                view: View::new(checkpoint, changes, snapshot.position),
                ledger: ledger.into(),
            };
            core.pins.insert(snapshot, pinned.clone()).map(|()| pinned)
        })
    }

    /// The next of an export's prepares, when `left` are still to be sent.
    pub async fn leased_prepares(
        &self,
        id: ExportId,
        left: u64,
        bytes: usize,
    ) -> Result<Vec<Prepared>> {
        let lease = self.core.lock().lease(id)?;
        let ledger = self.pinned(lease.snapshot).await?.ledger;
        let rest =
            ledger.prepared.values().flatten().skip(lease.prepares.saturating_sub(left) as usize);
        let mut taken = 0;
        let fits = |prepared: &&Prepared| {
            let before = taken;
            taken += prepared.ops.len() + size_of::<Prepared>();
            before < bytes.max(1)
        };
        Ok(rest.take_while(fits).cloned().collect())
    }
}
