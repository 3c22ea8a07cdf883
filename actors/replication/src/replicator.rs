//! Operating a site's replication.

use std::sync::Arc;

use futures::future::try_join_all;
use grainery_runtime::Client;
use grainery_tree::{KeyRange, Replica};
use tokio::time::{Instant, sleep};

use crate::{
    BootstrapStatus, Handler, Phase, ReplicationError, ReseedDecision, Result, RetryOptions, Route,
    TreeStatus, Verification,
    bootstrap::{Attempts, Coordinator, CoordinatorRef},
    hwm::HwmStore,
    ship::Shipper,
    site::{Site, no_snapshot_transport},
    verify,
};

/// Starts bootstraps, reports status, and verifies and repairs trees, from any node of a site.
#[derive(Clone)]
pub struct Replicator {
    node: Client,
    site: Arc<Site>,
}

impl Replicator {
    /// Fails if [`Replication`](crate::Replication) is not installed on the node.
    pub fn new(node: &Client) -> Result<Self> {
        Ok(Self { node: node.clone(), site: Site::of(node)? })
    }

    /// This site's id.
    pub fn site(&self) -> &str {
        &self.site.name
    }

    /// The enrolled trees.
    pub fn trees(&self) -> Vec<String> {
        self.site.enrolled.keys().cloned().collect()
    }

    /// The other sites.
    pub fn peers(&self) -> Vec<String> {
        self.site.peers.iter().cloned().collect()
    }

    /// Stores the intent to bootstrap a tree from `source`, and returns without waiting for it.
    ///
    /// While one is running, asking for the same source does nothing, and asking for another is a
    /// [`Conflict`](ReplicationError::Conflict).
    pub async fn bootstrap(&self, tree: &str, source: &str) -> Result<()> {
        self.start(tree, source, Vec::new()).await
    }

    /// A [`bootstrap`](Self::bootstrap), unless this node honoured a request for the same tree and
    /// source within [`operator_reseed_min_interval`](crate::ReplicationOptions).
    pub async fn reseed(&self, tree: &str, source: &str) -> Result<ReseedDecision> {
        let interval = self.site.options(tree)?.operator_reseed_min_interval;
        let refusal = self.site.reseeds.lock().refusal(tree, source, interval, Instant::now());
        match refusal {
            Some(refusal) => Ok(refusal),
            None => self.honour(tree, source).await,
        }
    }

    /// A [`reseed`](Self::reseed) that skips the limit and is logged. It does not pre-empt a running
    /// bootstrap.
    pub async fn force_reseed(&self, tree: &str, source: &str) -> Result<ReseedDecision> {
        tracing::info!(tree, source, "FORCE: a re-seed is skipping its rate limit");
        self.honour(tree, source).await
    }

    /// The phase of the tree's running or last bootstrap.
    pub async fn phase(&self, tree: &str) -> Result<Phase> {
        Ok(self.coordinator(tree)?.status().await?.phase)
    }

    /// The phase, with the source, cause and progress.
    pub async fn bootstrap_status(&self, tree: &str) -> Result<BootstrapStatus> {
        let mut status = self.coordinator(tree)?.status().await?;
        if status.phase == Phase::ApplyingSnapshot {
            match Replica::open(&self.node, tree)?.staged().await? {
                Some(staged) => status.progress = (&staged).into(),
                None => status = self.coordinator(tree)?.status().await?,
            }
        }
        Ok(status)
    }

    /// Waits until no bootstrap of the tree is running. If the last one failed, returns its error.
    pub async fn wait_for_bootstrap(&self, tree: &str) -> Result<BootstrapStatus> {
        let coordinator = self.coordinator(tree)?;
        // Enough to outlast the death of the coordinator's silo.
        let patience = RetryOptions { max_attempts: 8, ..RetryOptions::default() };
        let mut attempts = Attempts::new(patience, 0);
        loop {
            match coordinator.next_status().await.map_err(ReplicationError::from) {
                Ok(status) if status.phase.is_running() => attempts.progressed(),
                Ok(BootstrapStatus { phase: Phase::Failed, last_error: Some(error), .. }) => {
                    return Err(error);
                }
                Ok(status) => return Ok(status),
                Err(error) => sleep(attempts.after(&error).ok_or(error)?).await,
            }
        }
    }

    /// Waits until every peer has acknowledged all that this site holds now. After 30 s it gives up,
    /// with the reason that shipping is held up if there is one.
    pub async fn sync(&self, tree: &str) -> Result<()> {
        self.site.options(tree)?;
        let vector = &Replica::open(&self.node, tree)?.stats().await?.vector;
        try_join_all(self.site.peers.iter().map(|peer| async move {
            let shipper = self.node.grain::<Shipper>((tree, peer));
            let Err(error) = shipper.acknowledged(vector.clone()).await else { return Ok(()) };
            Err(shipper.status().await?.problem.unwrap_or(ReplicationError::from(error)))
        }))
        .await?;
        Ok(())
    }

    /// Everything that this site knows about the tree's replication.
    pub async fn status(&self, tree: &str) -> Result<TreeStatus> {
        let bootstrap = self.bootstrap_status(tree).await?;
        let mut peers = Vec::new();
        for peer in &self.site.peers {
            peers.push(self.node.grain::<Shipper>((tree, peer)).status().await?);
        }
        let stats = Replica::open(&self.node, tree)?.stats().await?;
        peers.iter_mut().for_each(|peer| peer.compare_with(&stats.vector));
        let store = self.node.grain::<HwmStore>(tree);
        let dead_letters = store.dead_letters(stats.vector.clone()).await?;
        Ok(TreeStatus { tree: tree.into(), stats, bootstrap, peers, dead_letters })
    }

    /// Compares the tree with a peer's by range digests, and narrows down where they differ.
    pub async fn verify(&self, tree: &str, peer: &str) -> Result<Verification> {
        let options = self.site.options(tree)?;
        self.site.require_peer(peer)?;
        let transport = self.site.snapshots.as_ref().ok_or_else(|| no_snapshot_transport(peer))?;
        let (replica, route) =
            (Replica::open(&self.node, tree)?, Route::new(tree, self.site(), peer));
        verify::compare(&replica, &**transport, &route, options).await
    }

    /// Replaces this site's rows in `ranges` with the peer's, apart from keys written meanwhile, and
    /// waits until that is done. Run it on the site that is damaged.
    pub async fn repair(&self, tree: &str, peer: &str, ranges: Vec<KeyRange>) -> Result<()> {
        for ranges in ranges.chunks(Handler::MAX_RANGES) {
            self.start(tree, peer, ranges.to_vec()).await?;
            self.wait_for_bootstrap(tree).await?;
        }
        Ok(())
    }

    async fn start(&self, tree: &str, source: &str, ranges: Vec<KeyRange>) -> Result<()> {
        let coordinator = self.coordinator(tree)?;
        self.site.require_source(source)?;
        Ok(coordinator.start(source.into(), ranges).await?)
    }

    async fn honour(&self, tree: &str, source: &str) -> Result<ReseedDecision> {
        self.bootstrap(tree, source).await?;
        Ok(self.site.reseeds.lock().honour(tree, source, Instant::now(), self.node.now()))
    }

    fn coordinator(&self, tree: &str) -> Result<CoordinatorRef> {
        self.site.options(tree)?;
        Ok(self.node.grain::<Coordinator>(tree))
    }
}
