//! What a site does with its peers' calls, whichever transport brought them.

use std::sync::Arc;

use async_trait::async_trait;
use futures::{StreamExt, TryStreamExt};
use grainery_runtime::Client;
use grainery_tree::{Digests, ExportId, KeyRange, Replica};

use crate::{
    Ack, Chunks, Push, PushTransport, ReplicationError, Result, Route, SnapshotMetadata,
    SnapshotRequest, SnapshotTransport, StreamRequest, receive, site::Site, snapshot,
};

/// The serving end of both transports. A binding decodes a call, makes it here, and encodes the
/// answer.
///
/// Before it reads anything, it refuses a call that is meant for another site or names a tree that
/// is not enrolled. It keeps nothing about an export, so any node of a site can take any call.
#[derive(Clone)]
pub struct Handler {
    node: Client,
}

impl Handler {
    /// The most key ranges in one request.
    pub const MAX_RANGES: usize = 4096;

    /// Answers for the site that `node` belongs to.
    pub fn new(node: &Client) -> Self {
        Self { node: node.clone() }
    }

    fn admit(&self, route: &Route, ranges: &[KeyRange]) -> Result<Arc<Site>> {
        route.validate()?;
        let site = Site::of(&self.node)?;
        if route.from == site.name {
            return Err(ReplicationError::DuplicateSite(route.from.clone()));
        }
        if route.to != site.name {
            let (expected, found) = (route.to.clone(), site.name.clone());
            return Err(ReplicationError::WrongSite { expected, found });
        }
        if ranges.len() > Self::MAX_RANGES {
            let why = format!("a request can have at most {} key ranges", Self::MAX_RANGES);
            return Err(ReplicationError::Invalid(why));
        }
        site.options(&route.tree)?;
        Ok(site)
    }
}

#[async_trait]
impl PushTransport for Handler {
    async fn push(&self, push: Push) -> Result<Ack> {
        let site = self.admit(&push.route, &[])?;
        receive::receive(&self.node, &site, &push).await
    }
}

#[async_trait]
impl SnapshotTransport for Handler {
    async fn metadata(&self, request: SnapshotRequest) -> Result<SnapshotMetadata> {
        let site = self.admit(&request.route, &request.ranges)?;
        let tree = request.route.tree.clone();
        let export = site.provider.open(&self.node, request).await?;
        Ok(SnapshotMetadata { tree, source: site.name.clone(), export })
    }

    async fn stream(&self, mut request: StreamRequest) -> Result<Chunks> {
        let site = self.admit(&request.snapshot.route, &request.snapshot.ranges)?;
        let options = site.options(&request.snapshot.route.tree)?;
        let replica = Replica::open(&self.node, &request.snapshot.route.tree)?;
        request.chunk_bytes = options.chunk_bytes(request.chunk_bytes);
        let saturation = options.saturation;
        // The export gives way to this site's own writers.
        let chunks = site.provider.stream(&self.node, request).await?.and_then(move |chunk| {
            let replica = replica.clone();
            async move {
                if let Some(pause) = saturation.pause(replica.wal_state().await?) {
                    tokio::time::sleep(pause).await;
                }
                Ok(chunk)
            }
        });
        Ok(snapshot::limited(chunks.boxed(), options))
    }

    async fn release(&self, route: Route, export: ExportId) -> Result<()> {
        self.admit(&route, &[])?.provider.release(&self.node, route, export).await
    }

    async fn digests(&self, route: Route, ranges: Vec<KeyRange>) -> Result<Digests> {
        self.admit(&route, &ranges)?;
        Ok(Replica::open(&self.node, &route.tree)?.digests_of(ranges).await?)
    }
}
