//! Watches a drain, and holds it half-way so that the crash lands there however fast it is.

use std::sync::{Arc, OnceLock};

use async_trait::async_trait;
use bytes::Bytes;
use grainery::{
    Client,
    replication::{self, Applier, Push, ReplicationBuilder, Replicator},
    tree::{Applied, Staged},
};
use indicatif::ProgressBar;
use tokio::sync::SetOnce;

use super::site::TREE;
use crate::cli::{
    Result,
    error::fail,
    output::{self, Unit},
};

/// Even a small tree is sent in at least this many chunks, so that it has a middle.
const MIN_CHUNKS: usize = 32;
const MIN_CHUNK_BYTES: usize = 4 << 10;

#[derive(Clone)]
pub struct Tripwire {
    chunk_bytes: usize,
    /// The rows that had been staged.
    tripped: Arc<SetOnce<u64>>,
    bar: Arc<OnceLock<ProgressBar>>,
}

impl Tripwire {
    pub fn new(tree_bytes: usize) -> Self {
        let chunk_bytes = (tree_bytes / MIN_CHUNKS).max(MIN_CHUNK_BYTES);
        Self { chunk_bytes, tripped: Arc::default(), bar: Arc::default() }
    }

    pub fn arm(&self, replication: ReplicationBuilder) -> ReplicationBuilder {
        replication
            .options(|it| it.snapshot_chunk_bytes = it.snapshot_chunk_bytes.min(self.chunk_bytes))
            .decorate_applier(|inner| Watched { inner, wire: self.clone() })
    }

    pub fn bar(&self) -> &ProgressBar {
        self.bar.get_or_init(|| output::progress("Bootstrapping", Unit::Rows, None))
    }

    /// Waits until the drain is held, and gives the rows that it has staged.
    pub async fn tripped(&self, replicator: &Replicator) -> Result<u64> {
        tokio::select! {
            biased;
            rows = self.tripped.wait() => Ok(*rows),
            ended = replicator.wait_for_bootstrap(TREE) => {
                fail!("the bootstrap reached {} before it could be interrupted", ended?.phase)
            }
        }
    }
}

struct Watched {
    inner: Arc<dyn Applier>,
    wire: Tripwire,
}

#[async_trait]
impl Applier for Watched {
    async fn apply(&self, node: &Client, push: &Push) -> replication::Result<Applied> {
        self.inner.apply(node, push).await
    }

    async fn stage(
        &self,
        node: &Client,
        tree: &str,
        chunks: Vec<Bytes>,
    ) -> replication::Result<Staged> {
        let (mut chunks, Tripwire { tripped, .. }) = (chunks, &self.wire);
        loop {
            // One at a time until then, or a group of them could carry it to the end.
            let at_once = if tripped.initialized() { chunks.len() } else { chunks.len().min(1) };
            let staged = self.inner.stage(node, tree, chunks.drain(..at_once).collect()).await?;
            output::advance(self.wire.bar(), Unit::Rows, staged.rows, staged.export.rows);
            if 2 * staged.rows >= staged.export.rows && tripped.set(staged.rows).is_ok() {
                // Only the death of this silo ends this.
                std::future::pending::<()>().await;
            }
            if chunks.is_empty() {
                return Ok(staged);
            }
        }
    }
}
