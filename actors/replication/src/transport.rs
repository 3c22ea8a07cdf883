//! How one site reaches another.

use std::{collections::BTreeMap, sync::Arc};

use async_trait::async_trait;
use bytes::Bytes;
use futures::stream::BoxStream;
use grainery_runtime::{Client, transport::NodeId};
use grainery_tree::{Digests, ExportId, KeyRange};
use parking_lot::Mutex;

use crate::{
    Ack, Handler, Push, ReplicationError, Result, Route, SnapshotMetadata, SnapshotRequest,
    StreamRequest,
};

/// An export's encoded chunks. The last holds the trailer. Dropping the stream cancels it.
pub type Chunks = BoxStream<'static, Result<Bytes>>;

/// Carries pushes to the [`Handler`] of the site that their route names.
///
/// It may lose, repeat or reorder them, and needs no timeout of its own. It must accept concurrent
/// calls, and pass the handler's errors back unchanged.
#[async_trait]
pub trait PushTransport: Send + Sync + 'static {
    /// Delivers a batch or heartbeat, and returns its ack.
    async fn push(&self, push: Push) -> Result<Ack>;
}

/// Carries snapshot and digest calls to the [`Handler`] of the site that their route names.
#[async_trait]
pub trait SnapshotTransport: Send + Sync + 'static {
    /// Opens an export.
    async fn metadata(&self, request: SnapshotRequest) -> Result<SnapshotMetadata>;

    /// Reads an export's chunks, in order and unchanged. An error may come from the call or as an
    /// item.
    async fn stream(&self, request: StreamRequest) -> Result<Chunks>;

    /// Ends an export's lease early.
    async fn release(&self, route: Route, export: ExportId) -> Result<()>;

    /// Hashes the rows in each range.
    async fn digests(&self, route: Route, ranges: Vec<KeyRange>) -> Result<Digests>;
}

/// Links sites that run in one process. Give the same one to each site's
/// [`in_process`](crate::ReplicationBuilder::in_process).
#[derive(Clone, Default)]
pub struct InProcess {
    sites: Arc<Mutex<BTreeMap<String, BTreeMap<NodeId, Handler>>>>,
}

impl InProcess {
    /// Passes the calls for `site` to this node, for as long as it runs.
    pub fn serve(&self, site: &str, node: &Client) {
        let mut sites = self.sites.lock();
        sites.entry(site.into()).or_default().insert(node.id(), Handler::new(node));
        drop(sites);
        let serving = Serving { network: self.clone(), site: site.into(), node: node.id() };
        node.spawn(async move {
            let _until_the_node_ends = serving;
            std::future::pending::<()>().await;
        });
    }

    fn reach(&self, route: &Route) -> Result<Handler> {
        route.validate()?;
        let sites = self.sites.lock();
        let handler = sites.get(&route.to).and_then(|nodes| nodes.values().next());
        let down = || ReplicationError::Unavailable(format!("site `{}` is not running", route.to));
        handler.cloned().ok_or_else(down)
    }
}

struct Serving {
    network: InProcess,
    site: String,
    node: NodeId,
}

impl Drop for Serving {
    fn drop(&mut self) {
        let mut sites = self.network.sites.lock();
        let handler = sites.get_mut(&self.site).and_then(|nodes| nodes.remove(&self.node));
        // The handler may hold the last reference to its node, which must not end under the lock.
        drop(sites);
        drop(handler);
    }
}

#[async_trait]
impl PushTransport for InProcess {
    async fn push(&self, push: Push) -> Result<Ack> {
        self.reach(&push.route)?.push(push).await
    }
}

#[async_trait]
impl SnapshotTransport for InProcess {
    async fn metadata(&self, request: SnapshotRequest) -> Result<SnapshotMetadata> {
        self.reach(&request.route)?.metadata(request).await
    }

    async fn stream(&self, request: StreamRequest) -> Result<Chunks> {
        self.reach(&request.snapshot.route)?.stream(request).await
    }

    async fn release(&self, route: Route, export: ExportId) -> Result<()> {
        self.reach(&route)?.release(route, export).await
    }

    async fn digests(&self, route: Route, ranges: Vec<KeyRange>) -> Result<Digests> {
        self.reach(&route)?.digests(route, ranges).await
    }
}
