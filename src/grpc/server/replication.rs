//! The answering side of replication. The handler checks which trees a peer may reach.

use async_trait::async_trait;
use futures::TryStreamExt;
use grainery_replication::{
    Handler, PushTransport, Route, SnapshotMetadata, SnapshotRequest, SnapshotTransport,
    StreamRequest, wire,
};
use grainery_tree::model::{ExportId, Hlc};
use tonic::{Extensions, Request, Response, Status};

use super::{Items, Reply, guard::Origin, quota::Quota};
use crate::grpc::{
    convert::each,
    proto::lattice::{
        self, lattice_remote_snapshot_server::LatticeRemoteSnapshot,
        lattice_replication_server::LatticeReplication,
    },
    status::of_replication,
};

#[derive(Clone)]
pub(super) struct ReplicationService {
    handler: Handler,
    exports: Quota,
}

impl ReplicationService {
    pub fn new(handler: Handler, exports: Quota) -> Self {
        Self { handler, exports }
    }
}

/// Refuses a call that speaks for another site than the one it was proved to come from.
fn checked(route: Option<lattice::Route>, proofs: &Extensions) -> Result<Route, Status> {
    let lattice::Route { tree, from, to } = route.unwrap_or_default();
    let route = Route { tree, from, to };
    route.validate().map_err(of_replication)?;
    match proofs.get() {
        Some(Origin(origin)) if *origin != route.from => Err(Status::permission_denied(format!(
            "site `{origin:.200}` cannot speak for site `{:.200}`",
            route.from
        ))),
        _ => Ok(route),
    }
}

fn checked_snapshot(
    lattice::MetadataRequest { route, as_of, ranges }: lattice::MetadataRequest,
    proofs: &Extensions,
) -> Result<SnapshotRequest, Status> {
    Ok(SnapshotRequest { route: checked(route, proofs)?, as_of: Hlc(as_of), ranges: each(ranges) })
}

#[async_trait]
impl LatticeReplication for ReplicationService {
    async fn push(&self, request: Request<lattice::PushRequest>) -> Reply<lattice::Ack> {
        let (_, proofs, mut push) = request.into_parts();
        let route = checked(push.route.take(), &proofs)?;
        let push = push.into_push(route).map_err(of_replication)?;
        Ok(Response::new(self.handler.push(push).await.map_err(of_replication)?.into()))
    }
}

#[async_trait]
impl LatticeRemoteSnapshot for ReplicationService {
    type RequestSnapshotStream = Items<lattice::Chunk>;

    async fn get_metadata(
        &self,
        request: Request<lattice::MetadataRequest>,
    ) -> Reply<lattice::Metadata> {
        let (_, proofs, request) = request.into_parts();
        let request = checked_snapshot(request, &proofs)?;
        let SnapshotMetadata { tree, source, export } =
            self.handler.metadata(request).await.map_err(of_replication)?;
        Ok(Response::new(lattice::Metadata { tree, source, export: export.encode() }))
    }

    async fn request_snapshot(
        &self,
        request: Request<lattice::SnapshotRequest>,
    ) -> Reply<Items<lattice::Chunk>> {
        let (_, proofs, request) = request.into_parts();
        let lattice::SnapshotRequest { route, as_of, ranges, .. } = request;
        let request = StreamRequest {
            snapshot: checked_snapshot(lattice::MetadataRequest { route, as_of, ranges }, &proofs)?,
            export: ExportId(request.export),
            cursor: request.cursor,
            chunk_bytes: request.chunk_bytes as usize,
        };
        let turn = self.exports.turn().await?;
        let chunks = self.handler.stream(request).await.map_err(of_replication)?;
        let chunks = chunks.map_ok(|data| lattice::Chunk { data }).map_err(of_replication);
        Ok(Response::new(turn.spend_on(chunks)))
    }

    async fn release(&self, request: Request<lattice::ReleaseRequest>) -> Reply<lattice::Released> {
        let (_, proofs, request) = request.into_parts();
        let route = checked(request.route, &proofs)?;
        self.handler.release(route, ExportId(request.export)).await.map_err(of_replication)?;
        Ok(Response::new(lattice::Released {}))
    }

    async fn get_digests(
        &self,
        request: Request<lattice::DigestsRequest>,
    ) -> Reply<lattice::Digests> {
        let (_, proofs, request) = request.into_parts();
        let route = checked(request.route, &proofs)?;
        let _turn = self.exports.turn().await?;
        let digests = self.handler.digests(route, each(request.ranges)).await;
        let digests = wire::encode(&digests.map_err(of_replication)?);
        Ok(Response::new(lattice::Digests { digests }))
    }
}
