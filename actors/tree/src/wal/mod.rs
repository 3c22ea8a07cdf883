//! The WAL grain: it puts a tree's writes in order, commits them in groups, and holds them in
//! memory until a checkpoint folds them into the leaves.
//!
//! No turn waits for a commit. A write takes its place under a lock and is answered later, so
//! reads go on while the disk is slow.

mod changes;
mod chores;
mod commit;
mod engine;
mod fence;
mod fold;
mod gate;
mod install;
mod log;
mod messages;
mod origins;
mod overlay;
mod pins;
mod plan;
mod pressure;
mod readers;
mod replay;
mod sequence;
mod share;
mod stored;
mod tail;
mod view;
mod watch;
mod zip;

use std::sync::Arc;

use bytes::Bytes;
use chores::Chore;
use engine::{Core, Engine, Pending};
use grainery::{Context, Deferred, Error, Grain};
use grainery_model::{
    Export, ExportId, KeyRange, Mode, Origin, Prepared, Records, Row, SiteId, TxId, Vector,
};
pub use messages::{Applied, ExportRequest, LogBatch, LogQuery, Stats, WalState};
pub(crate) use messages::{Count, Located};
pub(crate) use origins::Origins;
use pins::Lease;
pub(crate) use share::Unfolded;

use crate::{
    Result, TreeError,
    limits::{self, MAX_MESSAGE_BYTES},
    pages::PageId,
    registry::Outcome,
    snapshot::{Opened, Piece, Snapshot},
    staging::Slot,
    write::Shape,
};

/// What a counter's operation takes in the log besides its key.
const COUNT_BYTES: usize = 32;

/// Its key is the tree's name.
#[derive(Grain)]
#[grain(name = "tree.wal", key = String)]
pub(crate) struct Wal {
    ctx: Context<Self>,
    started: Option<Result<Arc<Engine>>>,
}

#[grainery::methods]
impl Wal {
    /// A failure is kept for the callers, so that they get it as a tree's error.
    #[on_activate]
    async fn start(&mut self) {
        self.started = Some(Engine::start(self.ctx.clone()).await);
    }

    #[on_deactivate]
    async fn stop(&mut self) -> grainery::Result<()> {
        match &self.started {
            Some(Ok(engine)) => engine.close().await.map_err(Error::failed),
            _ => Ok(()),
        }
    }

    fn engine(&self) -> Result<&Arc<Engine>> {
        let started = self.started.as_ref().expect("the activation hook has run");
        started.as_ref().map_err(|error| {
            self.ctx.deactivate();
            error.clone()
        })
    }

    fn defer<T>(&self, call: impl FnOnce(&Arc<Engine>) -> Result<Pending<T>>) -> Pending<T> {
        self.engine().and_then(call).unwrap_or_else(|error| Deferred::ready(Err(error.into())))
    }

    #[reentrant]
    pub(crate) fn locate(&self, key: Bytes) -> Result<Located> {
        let mut core = self.engine()?.core.lock();
        let Core { view, client, .. } = core.readable()?;
        Ok(view.locate(client, &key))
    }

    /// Locates the keys as of one moment.
    #[reentrant]
    pub(crate) fn locate_many(&self, keys: Vec<Bytes>) -> Result<Vec<Located>> {
        let mut core = self.engine()?.core.lock();
        let Core { view, client, .. } = core.readable()?;
        Ok(keys.iter().map(|key| view.locate(client, key)).collect())
    }

    /// Locates the keys in the checkpoint alone, and gives its number.
    #[reentrant]
    pub(crate) fn locate_stored(&self, keys: Vec<Bytes>) -> Result<(u64, Vec<Located>)> {
        let (view, client) =
            (self.engine()?.core.lock().by_name()?.view.clone(), &self.ctx.client());
        Ok((
            view.checkpoint.number,
            keys.iter().map(|key| view.locate_stored(client, key)).collect(),
        ))
    }

    /// Whether the page belongs to a checkpoint that is still kept.
    #[reentrant]
    pub(crate) fn lists(&self, page: PageId) -> Result<bool> {
        let live = self.engine()?.core.lock().live_checkpoints();
        Ok(live.iter().flat_map(|checkpoint| checkpoint.all_pages()).any(|held| held.id == page))
    }

    /// Writes `count` records.
    #[reentrant]
    pub(crate) fn append(
        &self,
        mode: Mode,
        shape: Shape,
        body: Bytes,
        count: u64,
    ) -> Deferred<(), TreeError> {
        self.defer(|engine| {
            Ok(engine.write(body.len(), move |core| core.accept(mode, shape, (body, count))))
        })
    }

    /// Changes counters, given their rows in a checkpoint. Returns the value of the last.
    #[reentrant]
    pub(crate) fn count(
        &self,
        checkpoint: u64,
        shape: Shape,
        counts: Vec<(Count, Row)>,
    ) -> Deferred<i64, TreeError> {
        let bytes = counts.iter().map(|(count, _)| count.key.len() + COUNT_BYTES).sum();
        self.defer(|engine| {
            Ok(engine.write(bytes, move |core| core.count(checkpoint, shape, counts)))
        })
    }

    /// Removes keys that are still dead, given their rows in a checkpoint. Returns how many.
    #[reentrant]
    pub(crate) fn reap(
        &self,
        checkpoint: u64,
        stable: Vector,
        rows: Vec<(Bytes, Row)>,
    ) -> Deferred<u64, TreeError> {
        let bytes = rows.iter().map(|(key, _)| key.len() + 4).sum();
        self.defer(|engine| {
            Ok(engine.write(bytes, move |core| core.reap(checkpoint, &stable, rows)))
        })
    }

    #[reentrant]
    pub(crate) fn apply(&self, records: Bytes) -> Deferred<Applied, TreeError> {
        self.defer(|engine| {
            limits::within("a batch's size in bytes", records.len(), MAX_MESSAGE_BYTES)?;
            let Records { mode, mut frames } = Records::decode(&records)?;
            let stop = sequence::vet(mode, &mut frames);
            Ok(engine.write(records.len(), move |core| core.apply(mode, &frames, stop)))
        })
    }

    /// Ends a transaction that has prepares here, and stores its outcome in the same commit. With
    /// no wish, it has an outcome already and they are only dropped.
    #[reentrant]
    pub(crate) fn settle(
        &self,
        tx: TxId,
        wish: Option<Outcome>,
    ) -> Deferred<Option<Outcome>, TreeError> {
        self.defer(|engine| {
            let shelf = engine.shelf.clone();
            Ok(engine.write(COUNT_BYTES, move |core| {
                let outcome = core.settle(tx, wish.unwrap_or(Outcome::Abort))?;
                core.group.extra.extend(
                    wish.and(outcome)
                        .map(|outcome| shelf.decision(tx, outcome, core.client.now().into())),
                );
                Ok(outcome)
            }))
        })
    }

    /// Aborts the overdue transactions of sites that are not members.
    #[reentrant]
    pub(crate) fn abort_strangers(&self, members: Vec<SiteId>) -> Deferred<(), TreeError> {
        self.defer(|engine| Ok(engine.write(0, move |core| core.abort_strangers(&members))))
    }

    #[reentrant]
    pub(crate) fn read_log(&self, query: LogQuery) -> Deferred<LogBatch, TreeError> {
        self.defer(|engine| {
            let (promise, reply) = Deferred::new();
            self.ctx.spawn(engine.clone().serve(query, promise));
            Ok(reply)
        })
    }

    /// Sets or ends a peer's hold on the log. One that only moves on is stored with the next trim.
    #[reentrant]
    pub(crate) fn retain(&self, peer: String, acked: Option<Vector>) -> Deferred<(), TreeError> {
        self.defer(|engine| {
            Ok(engine.amend(|core| {
                let holds = &mut core.by_name()?.settings.holds;
                core.group.saves_state |= match acked {
                    Some(acked) => holds
                        .insert(peer, acked.clone())
                        .is_none_or(|before| !acked.covers(&before)),
                    None => holds.remove(&peer).is_some(),
                };
                Ok(())
            }))
        })
    }

    #[reentrant]
    pub(crate) async fn open_snapshot(&self, range: KeyRange) -> Result<Opened> {
        self.engine()?.open_snapshot(range).await
    }

    /// The first pieces of a range of a snapshot, to about `stride` bytes.
    #[reentrant]
    pub(crate) async fn pieces(
        &self,
        snapshot: Snapshot,
        range: KeyRange,
        stride: usize,
    ) -> Result<Vec<Piece>> {
        let engine = self.engine()?;
        let view = engine.pinned(snapshot).await?.view;
        let pieces = view.stride(&engine.shelf, range, stride, engine.options.leaf_bytes).await?;
        if pieces.iter().any(|piece| piece.damage.is_some()) {
            // An overlay that went with its snapshot meanwhile is not damage.
            engine.pinned(snapshot).await?;
        }
        Ok(pieces)
    }

    /// About how many rows a range of a snapshot holds.
    #[reentrant]
    pub(crate) async fn rows_in(&self, snapshot: Snapshot, range: KeyRange) -> Result<u64> {
        Ok(self.engine()?.pinned(snapshot).await?.view.measure(&range).0)
    }

    #[reentrant]
    #[one_way]
    pub(crate) fn unpin(&self, snapshot: Snapshot) {
        self.engine().into_iter().for_each(|engine| engine.with(|core| core.pins.remove(snapshot)));
    }

    #[reentrant]
    pub(crate) fn open_export(&self, request: ExportRequest) -> Deferred<Export, TreeError> {
        self.defer(|engine| {
            let lease = engine.describe_export(&request)?;
            Ok(engine.amend(|core| {
                if let Some(peer) = request.peer {
                    core.settings.holds.entry(peer).or_default().join(&lease.export.vector);
                }
                core.pins.lease(lease.clone());
                core.group.saves_state = true;
                Ok(lease.export)
            }))
        })
    }

    #[reentrant]
    pub(crate) fn lease(&self, id: ExportId) -> Result<Lease> {
        self.engine()?.core.lock().lease(id)
    }

    #[reentrant]
    pub(crate) async fn leased_prepares(
        &self,
        id: ExportId,
        left: u64,
        bytes: usize,
    ) -> Result<Vec<Prepared>> {
        self.engine()?.leased_prepares(id, left, bytes).await
    }

    #[reentrant]
    pub(crate) fn close_export(&self, id: ExportId) -> Deferred<(), TreeError> {
        self.defer(|engine| Ok(engine.amend(|core| core.close_export(id))))
    }

    #[reentrant]
    pub(crate) fn checkpoint(&self) -> Deferred<(), TreeError> {
        self.defer(|engine| engine.request(Chore::FoldAll))
    }

    /// Takes in a staged export, unless that has been done.
    #[reentrant]
    pub(crate) fn install(&self, slot: Slot, id: ExportId) -> Deferred<(), TreeError> {
        self.defer(|engine| engine.request(Chore::Install(slot, id)))
    }

    #[reentrant]
    pub(crate) fn set_bootstrapping(&self, on: bool) -> Deferred<(), TreeError> {
        self.defer(|engine| {
            Ok(engine.amend(|core| {
                let is_new = core.by_name()?.has_only_own_writes();
                if core.settings.bootstrapping != on && (is_new || !on) {
                    (core.settings.bootstrapping, core.group.saves_state) = (on, true);
                }
                Ok(())
            }))
        })
    }

    #[reentrant]
    pub(crate) fn set_aliased(&self, aliased: bool) -> Deferred<(), TreeError> {
        self.defer(|engine| {
            let stored = engine.amend(|core| {
                core.group.saves_state |=
                    std::mem::replace(&mut core.settings.aliased, aliased) != aliased;
                Ok(())
            });
            Ok(stored)
        })
    }

    #[reentrant]
    pub(crate) fn renew_origin(&self) -> Result<Origin> {
        let engine = self.engine()?;
        let mut core = engine.core.lock();
        core.origin = core.by_name()?.fresh_origin();
        engine.origins.note(&engine.shelf.tree, core.origin, 0);
        Ok(core.origin)
    }

    #[reentrant]
    pub(crate) fn pressure(&self) -> Result<WalState> {
        Ok(self.engine()?.core.lock().by_name()?.wal_state())
    }

    #[reentrant]
    pub(crate) fn stats(&self) -> Result<Stats> {
        Ok(self.engine()?.core.lock().by_name()?.stats())
    }
}
