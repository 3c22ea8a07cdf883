//! Where snapshots come from: the local tree, a peer, or the host's own provider.

use std::sync::Arc;

use async_trait::async_trait;
use futures::{StreamExt, TryStreamExt, stream};
use grainery_runtime::Client;
use grainery_tree::{
    Export, ExportId, ExportRequest, Replica,
    model::{Chunk, Hlc},
};
use tokio::time::{Instant, sleep_until};

use crate::{
    Chunks, ReplicationError, ReplicationOptions, Result, Route, SnapshotRequest,
    SnapshotTransport, StreamRequest, flow::Bandwidth, site::Site,
};

/// Opens and reads exports. One provider serves a site's peers, and one is its bootstraps' source.
///
/// An export's pages and tail together must equal the tree at the vector in its trailer. `node` is
/// the silo or client on which the call is made.
#[async_trait]
pub trait SnapshotProvider: Send + Sync + 'static {
    /// Opens an export, which stays readable until it is released or has long been idle.
    async fn open(&self, node: &Client, request: SnapshotRequest) -> Result<Export>;

    /// Reads it from a cursor. An export that it does not know is [`ReplicationError::ExportGone`].
    async fn stream(&self, node: &Client, request: StreamRequest) -> Result<Chunks>;

    /// The export is no longer needed.
    async fn release(&self, node: &Client, route: Route, export: ExportId) -> Result<()>;

    /// Whether it can export key ranges. If not, it is asked for the whole tree, and its chunks are
    /// filtered.
    fn supports_ranges(&self) -> bool {
        false
    }
}

/// The built-in provider, which exports this site's tree.
#[derive(Clone, Copy, Debug, Default)]
pub struct TreeSnapshots;

#[async_trait]
impl SnapshotProvider for TreeSnapshots {
    async fn open(&self, node: &Client, request: SnapshotRequest) -> Result<Export> {
        let SnapshotRequest { route, as_of, ranges } = request;
        route.validate()?;
        // Only a peer's hold on the log is ever moved on or released.
        let seeds_a_peer = ranges.is_empty() && Site::of(node)?.peers.contains(&route.from);
        let peer = seeds_a_peer.then_some(route.from);
        let replica = Replica::open(node, &route.tree)?;
        Ok(replica.open_export(ExportRequest { peer, as_of, ranges }).await?)
    }

    async fn stream(&self, node: &Client, request: StreamRequest) -> Result<Chunks> {
        let StreamRequest { snapshot, export, cursor, chunk_bytes } = request;
        let replica = Replica::open(node, &snapshot.route.tree)?;
        Ok(replica.export(export, cursor, chunk_bytes).err_into().boxed())
    }

    async fn release(&self, node: &Client, route: Route, export: ExportId) -> Result<()> {
        Ok(Replica::open(node, &route.tree)?.close_export(export).await?)
    }

    fn supports_ranges(&self) -> bool {
        true
    }
}

/// The default source of bootstraps, which fetches exports from the site that a route names.
#[derive(Clone)]
pub struct RemoteSnapshots(pub Arc<dyn SnapshotTransport>);

#[async_trait]
impl SnapshotProvider for RemoteSnapshots {
    async fn open(&self, _: &Client, request: SnapshotRequest) -> Result<Export> {
        request.route.validate()?;
        let expected = request.route.to.clone();
        let metadata = self.0.metadata(request).await?;
        match metadata.source == expected {
            true => Ok(metadata.export),
            false => Err(ReplicationError::WrongSite { expected, found: metadata.source }),
        }
    }

    async fn stream(&self, _: &Client, request: StreamRequest) -> Result<Chunks> {
        self.0.stream(request).await
    }

    async fn release(&self, _: &Client, route: Route, export: ExportId) -> Result<()> {
        self.0.release(route, export).await
    }

    fn supports_ranges(&self) -> bool {
        true
    }
}

/// Gives a provider the range support that it lacks.
pub(crate) fn with_ranges(provider: impl SnapshotProvider) -> Arc<dyn SnapshotProvider> {
    if provider.supports_ranges() { Arc::new(provider) } else { Arc::new(Filtered(provider)) }
}

struct Filtered<P>(P);

#[async_trait]
impl<P: SnapshotProvider> SnapshotProvider for Filtered<P> {
    async fn open(&self, node: &Client, mut request: SnapshotRequest) -> Result<Export> {
        let ranges = std::mem::take(&mut request.ranges);
        Ok(Export { ranges, ..self.0.open(node, request).await? })
    }

    async fn stream(&self, node: &Client, mut request: StreamRequest) -> Result<Chunks> {
        let ranges = std::mem::take(&mut request.snapshot.ranges);
        let chunks = self.0.stream(node, request).await?;
        if ranges.is_empty() {
            return Ok(chunks);
        }
        let filter = move |chunk: Result<_>| {
            let chunk = Chunk::decode(&chunk?)?;
            let mode = chunk.mode;
            Ok(chunk.restrict(mode, &ranges, Hlc::ZERO).encode())
        };
        Ok(chunks.map(filter).boxed())
    }

    async fn release(&self, node: &Client, route: Route, export: ExportId) -> Result<()> {
        self.0.release(node, route, export).await
    }

    fn supports_ranges(&self) -> bool {
        true
    }
}

/// Slows a stream to the tree's bandwidth limit, if it has one.
pub(crate) fn limited(chunks: Chunks, options: &ReplicationOptions) -> Chunks {
    let Some(rate) = options.bootstrap_bytes_per_second else { return chunks };
    let link = Bandwidth::new(rate, Instant::now());
    stream::try_unfold((chunks, link), |(mut chunks, mut link)| async move {
        let asked = Instant::now();
        let Some(chunk) = chunks.try_next().await? else { return Ok(None) };
        sleep_until(link.book(chunk.len(), asked)).await;
        Ok(Some((chunk, (chunks, link))))
    })
    .boxed()
}
