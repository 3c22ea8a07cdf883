//! The operator's API: status, re-seeding, verification and backups.

use std::{collections::BTreeSet, io};

use async_trait::async_trait;
use futures::{StreamExt, TryStreamExt, stream};
use grainery_replication::{PeerStatus, Phase, TreeStatus};
use grainery_tree::{Stats, Tree};
use tonic::{Request, Response, Status, Streaming};

use super::{Items, Reply, Services};
use crate::grpc::{
    convert::{each, millis, pieces, unix_millis},
    proto::{self, Written, admin_server::Admin},
    status::{of_replication, of_tree},
};

const CONCURRENT_STATUSES: usize = 16;

pub(super) struct AdminService(pub Services);

impl AdminService {
    async fn all_trees(&self) -> Result<BTreeSet<String>, Status> {
        let written = Tree::list(&self.0.client).await.map_err(of_tree)?;
        Ok(written.into_iter().chain(self.0.replicator.trees()).collect())
    }

    async fn status_of(&self, tree: String) -> Result<proto::TreeStatus, Status> {
        if self.0.replicates(&tree) {
            return Ok(self.0.replicator.status(&tree).await.map_err(of_replication)?.into());
        }
        let stats = self.0.tree(&tree).map_err(of_tree)?.stats().await.map_err(of_tree)?;
        Ok(local_status(tree, &stats))
    }

    /// One tree that cannot be read must not hide the others.
    async fn status_or_failure(&self, tree: String) -> proto::TreeStatus {
        self.status_of(tree.clone()).await.unwrap_or_else(|failure| proto::TreeStatus {
            mode: self.0.tree(&tree).map(|tree| tree.mode().to_string()).unwrap_or_default(),
            replicated: self.0.replicates(&tree),
            error: Some(failure.message().into()),
            tree,
            ..Default::default()
        })
    }

    /// A misspelt name would otherwise pass for an empty tree.
    async fn require_known(&self, tree: &str) -> Result<(), Status> {
        if self.0.replicates(tree) || self.all_trees().await?.contains(tree) {
            return Ok(());
        }
        Err(Status::not_found(format!("this site has no tree `{tree:.200}`")))
    }
}

#[async_trait]
impl Admin for AdminService {
    type BackupStream = Items<proto::BackupPart>;

    async fn status(&self, request: Request<proto::StatusRequest>) -> Reply<proto::SiteStatus> {
        let trees = match request.into_inner().tree {
            tree if tree.is_empty() => {
                let each =
                    stream::iter(self.all_trees().await?).map(|tree| self.status_or_failure(tree));
                each.buffered(CONCURRENT_STATUSES).collect().await
            }
            tree => {
                self.require_known(&tree).await?;
                vec![self.status_of(tree).await?]
            }
        };
        Ok(Response::new(proto::SiteStatus {
            site: self.0.replicator.site().into(),
            silos: self.0.client.members().iter().map(|silo| silo.address.to_string()).collect(),
            trees,
        }))
    }

    async fn reseed(&self, request: Request<proto::ReseedRequest>) -> Reply<proto::ReseedResponse> {
        let proto::ReseedRequest { tree, source, force, wait } = request.into_inner();
        let replicator = &self.0.replicator;
        let decision = match force {
            true => replicator.force_reseed(&tree, &source).await,
            false => replicator.reseed(&tree, &source).await,
        };
        let decision = decision.map_err(of_replication)?;
        if wait && decision.triggered {
            replicator.wait_for_bootstrap(&tree).await.map_err(of_replication)?;
        }
        Ok(Response::new(proto::ReseedResponse {
            triggered: decision.triggered,
            last_requested_ms: unix_millis(decision.last_requested_at),
            retry_after_ms: decision.retry_after.map(millis),
        }))
    }

    async fn verify(&self, request: Request<proto::VerifyRequest>) -> Reply<proto::Verification> {
        let proto::VerifyRequest { tree, peer } = request.into_inner();
        let found = self.0.replicator.verify(&tree, &peer).await.map_err(of_replication)?;
        Ok(Response::new(proto::Verification {
            differing: each(found.differing),
            rows: found.rows,
            conclusive: found.conclusive,
        }))
    }

    async fn repair(&self, request: Request<proto::RepairRequest>) -> Reply<Written> {
        let proto::RepairRequest { tree, peer, ranges } = request.into_inner();
        self.0.replicator.repair(&tree, &peer, each(ranges)).await.map_err(of_replication)?;
        Ok(Response::new(Written {}))
    }

    async fn backup(&self, request: Request<proto::BackupRequest>) -> Reply<Self::BackupStream> {
        let tree = self.0.tree(&request.into_inner().tree).map_err(of_tree)?;
        self.require_known(tree.name()).await?;
        let turn = self.0.exports.turn().await?;
        let file = tree.backup().map_err(of_tree).map_ok(|data| pieces(data).map(Ok));
        let parts = file.try_flatten().map_ok(|data| proto::BackupPart { data });
        Ok(Response::new(turn.spend_on(parts)))
    }

    async fn restore(&self, request: Request<Streaming<proto::RestorePart>>) -> Reply<Written> {
        let mut parts = request.into_inner();
        let first = parts.message().await?.unwrap_or_default();
        let tree = self.0.tree(&first.tree).map_err(of_tree)?;
        let parts = stream::iter([Ok(first)]).chain(parts);
        let file = parts.map_ok(|part| part.data).map_err(io::Error::other);
        tree.restore(file.boxed()).await.map_err(of_tree)?;
        Ok(Response::new(Written {}))
    }
}

fn local_status(tree: String, stats: &Stats) -> proto::TreeStatus {
    proto::TreeStatus {
        tree,
        mode: stats.mode.to_string(),
        phase: Phase::Idle.to_string(),
        wal_bytes: stats.wal_bytes,
        wal_state: format!("{:?}", stats.wal_state),
        leaf_bytes: stats.leaf_bytes,
        converged: true,
        ..Default::default()
    }
}

impl From<TreeStatus> for proto::TreeStatus {
    fn from(status: TreeStatus) -> Self {
        let converged = status.is_converged();
        let TreeStatus { tree, stats, bootstrap, peers, dead_letters, .. } = status;
        Self {
            replicated: true,
            phase: bootstrap.phase.to_string(),
            source: bootstrap.source,
            cause: bootstrap.cause.map(|cause| cause.to_string()),
            error: bootstrap.last_error.map(|error| error.to_string()),
            seeded_rows: bootstrap.progress.rows,
            seeded_bytes: bootstrap.progress.bytes,
            expected_rows: bootstrap.progress.expected_rows,
            expected_bytes: bootstrap.progress.expected_bytes,
            peers: each(peers),
            dead_letters: dead_letters.iter().map(ToString::to_string).collect(),
            converged,
            ..local_status(tree, &stats)
        }
    }
}

impl From<PeerStatus> for proto::PeerStatus {
    fn from(peer: PeerStatus) -> Self {
        Self {
            site: peer.site,
            lag: peer.lag,
            behind: peer.behind,
            in_flight: peer.in_flight as u64,
            batch_size: peer.batch_size as u64,
            suggested_batch_size: peer.hints.suggested_batch_size,
            pause_for_ms: peer.hints.pause_for_ms,
            last_ack_ms: peer.last_ack.map(unix_millis),
            problem: peer.problem.map(|problem| problem.to_string()),
        }
    }
}
