//! The local steps that replication is built from. None of them knows of a peer or a network.

mod digest;
mod export;
mod reap;

use std::{fmt, sync::Arc};

use bytes::Bytes;
pub use digest::{Digests, RangeDigest};
pub(crate) use export::Exporter;
use futures::{StreamExt, TryFutureExt, stream::BoxStream};
use grainery::Client;
use grainery_model::{Export, ExportId, KeyRange, Origin, SiteId, Vector};

use crate::{
    Applied, ExportRequest, LogBatch, LogQuery, Result, Staged, Stats, WalState,
    link::{Link, Retry},
    staging::{Area, Slot},
};

/// One site's copy of a tree, as replication sees it. Every call is safe to repeat.
#[derive(Clone)]
pub struct Replica(pub(crate) Arc<Link>);

impl Replica {
    /// A handle to the tree with this name, or to the one that the name stands for.
    pub fn open(client: &Client, name: &str) -> Result<Self> {
        Link::open(client, name).map(Self)
    }

    /// The tree's size, its log's state, and which records it holds durably.
    pub async fn stats(&self) -> Result<Stats> {
        self.0.run(Retry::Faults, |link| async move { link.wal.stats().await }).await
    }

    /// The pressure on the tree's log.
    pub async fn wal_state(&self) -> Result<WalState> {
        self.0.run(Retry::Faults, |link| async move { link.wal.pressure().await }).await
    }

    /// The next durable records that a vector does not cover, waiting for some if asked to.
    pub async fn read_log(&self, query: LogQuery) -> Result<LogBatch> {
        let query = &query;
        self.0
            .run(Retry::Faults, |link| async move { link.wal.read_log(query.clone()).await })
            .await
    }

    /// Keeps the records that `acked` does not cover for a peer, within the log's byte limit.
    pub async fn retain(&self, peer: &str, acked: Vector) -> Result<()> {
        self.hold(peer, Some(acked)).await
    }

    /// Stops keeping records for a peer.
    pub async fn release(&self, peer: &str) -> Result<()> {
        self.hold(peer, None).await
    }

    async fn hold(&self, peer: &str, acked: Option<Vector>) -> Result<()> {
        let acked = &acked;
        let hold =
            |link: Arc<Link>| async move { link.wal.retain(peer.into(), acked.clone()).await };
        self.0.run(Retry::Faults, hold).await
    }

    /// Puts another site's records through the admission and sequence gates, and returns once
    /// those that passed are durable. Concurrent calls are taken in order and share commits.
    pub async fn apply(&self, records: Bytes) -> Result<Applied> {
        let records = &records;
        self.0.run(Retry::Faults, |link| async move { link.wal.apply(records.clone()).await }).await
    }

    /// Removes deleted and expired keys that every site is known to have seen, and aborts stale
    /// prepares of sites that are no longer members. Returns how many keys it removed.
    ///
    /// `reports` holds a vector from each other member. Nothing is done until this site has all
    /// that they cover, since a write that it lacks could need the tombstone to lose against.
    pub async fn reap(&self, reports: Vec<(SiteId, Vector)>) -> Result<u64> {
        reap::reap(&self.0, reports).await
    }

    /// Starts a new origin for this site's later writes.
    pub async fn renew_origin(&self) -> Result<Origin> {
        self.0.run(Retry::Faults, |link| async move { link.wal.renew_origin().await }).await
    }

    /// Takes a snapshot under a durable lease, which also holds the log from there on.
    pub async fn open_export(&self, request: ExportRequest) -> Result<Export> {
        let request = &request;
        let open = |link: Arc<Link>| async move { link.wal.open_export(request.clone()).await };
        self.0.run(Retry::Faults, open).await
    }

    /// The export's chunks from a cursor, or from the start if that is empty. The last one holds
    /// the trailer.
    pub fn export(
        &self,
        id: ExportId,
        cursor: Bytes,
        chunk_bytes: usize,
    ) -> BoxStream<'static, Result<Bytes>> {
        let link = self.0.clone();
        let resume =
            async move { Exporter::resume(link.resolve().await?, id, cursor, chunk_bytes).await };
        resume.map_ok(Exporter::into_stream).try_flatten_stream().boxed()
    }

    /// Ends an export's lease now, rather than when it lapses.
    pub async fn close_export(&self, id: ExportId) -> Result<()> {
        self.0.run(Retry::Faults, |link| async move { link.wal.close_export(id).await }).await
    }

    /// Makes reads fail with [`Bootstrapping`](crate::TreeError::Bootstrapping) until a handoff,
    /// or lifts that. It does nothing to a tree that already holds something from another site.
    pub async fn set_bootstrapping(&self, on: bool) -> Result<()> {
        self.0.run(Retry::Faults, |link| async move { link.wal.set_bootstrapping(on).await }).await
    }

    /// Makes ready to stage an export. What is staged of it already is kept, and any other dropped.
    pub async fn begin_staging(&self, export: Export) -> Result<Staged> {
        self.area().await?.begin(export).await
    }

    /// Stores the next chunk and the cursor after it, in one commit.
    pub async fn stage(&self, chunk: Bytes) -> Result<Staged> {
        self.stage_all(vec![chunk]).await
    }

    /// Stores the next few chunks and the cursor after them, in one commit.
    pub async fn stage_all(&self, chunks: Vec<Bytes>) -> Result<Staged> {
        self.area().await?.stage(&chunks, None).await
    }

    /// What is staged, until it has been handed off or discarded.
    pub async fn staged(&self) -> Result<Option<Staged>> {
        self.area().await?.staged().await
    }

    /// Drops what is staged. A handoff is atomic, so this never leaves one half done.
    pub async fn discard_staging(&self) -> Result<()> {
        self.area().await?.discard(None).await
    }

    /// Merges a complete export into the tree, pins its vector, applies its tail, and returns the
    /// tree's vector. Pushes and commits of transactions wait meanwhile; other work goes on.
    ///
    /// An export of ranges is a repair: it pins nothing, and its rows replace this site's, except
    /// for keys written since its cut. That is [`Busy`](crate::TreeError::Busy) until this site has
    /// every record that the export reflects.
    pub async fn handoff(&self, id: ExportId) -> Result<Vector> {
        self.area().await?.hand_off(id).await?;
        Ok(self.stats().await?.vector)
    }

    /// Cuts a range into about `parts` ranges of equal numbers of rows, and hashes each.
    pub async fn digests(&self, range: KeyRange, parts: usize) -> Result<Digests> {
        digest::digests(&self.0, vec![range], parts).await
    }

    /// Hashes each range. Sites with equal vectors get equal hashes, unless one is damaged.
    pub async fn digests_of(&self, ranges: Vec<KeyRange>) -> Result<Digests> {
        digest::digests(&self.0, ranges, 1).await
    }

    async fn area(&self) -> Result<Area> {
        Ok(Area::new(self.0.resolve().await?, Slot::Export))
    }
}

impl fmt::Debug for Replica {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Replica").field(&self.0.shelf.tree).finish()
    }
}
