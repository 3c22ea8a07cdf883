//! What every grain and handler on one node shares.

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::Deref,
    sync::Arc,
};

use grainery_runtime::{Client, Fault, Metrics};
use grainery_tree::{Mode, Trees, model::Vector};
use parking_lot::Mutex;
use tokio::sync::Semaphore;

use crate::{
    Applier, FaultClassifier, FlowControlPolicy, PushTransport, ReplicationError,
    ReplicationOptions, Result, SnapshotProvider, SnapshotTransport, bootstrap::ReseedLimiter,
    metrics::ReplicationMetrics, receive::Claims, wire::named,
};

/// The most that a node holds of batches that arrived early.
const EARLY_BYTES: usize = 64 << 20;

/// A site's checked set-up, the same on each of its nodes.
pub(crate) struct Config {
    pub(crate) name: String,
    pub(crate) trees: Trees,
    pub(crate) peers: BTreeSet<String>,
    pub(crate) enrolled: BTreeMap<String, ReplicationOptions>,
    pub(crate) pushes: Option<Arc<dyn PushTransport>>,
    pub(crate) snapshots: Option<Arc<dyn SnapshotTransport>>,
    pub(crate) provider: Arc<dyn SnapshotProvider>,
    pub(crate) source: Arc<dyn SnapshotProvider>,
    pub(crate) reach: Reach,
    pub(crate) applier: Arc<dyn Applier>,
    pub(crate) classifier: Arc<dyn FaultClassifier>,
    pub(crate) policy: Arc<dyn FlowControlPolicy>,
}

/// Which sites the bootstrap source can speak for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Reach {
    ThisSite,
    Peers,
    Any,
}

impl Config {
    pub(crate) fn options(&self, tree: &str) -> Result<&ReplicationOptions> {
        named("tree name", tree)?;
        let refusal =
            || ReplicationError::NotEnrolled { site: self.name.clone(), tree: tree.into() };
        self.enrolled.get(tree).ok_or_else(refusal)
    }

    pub(crate) fn require_peer(&self, peer: &str) -> Result<()> {
        named("site id", peer)?;
        match self.peers.contains(peer) {
            true => Ok(()),
            false => {
                Err(ReplicationError::UnknownPeer { site: self.name.clone(), peer: peer.into() })
            }
        }
    }

    pub(crate) fn require_source(&self, source: &str) -> Result<()> {
        named("site id", source)?;
        match self.reach {
            Reach::Peers => self.require_peer(source),
            // Copying this site's own tree would report a success that fetched nothing.
            Reach::ThisSite if source != self.name => Err(no_snapshot_transport(source)),
            Reach::ThisSite | Reach::Any => Ok(()),
        }
    }

    /// Whether a tree has nothing from other sites, and little of its own beside what a peer has.
    pub(crate) fn is_newcomer(&self, tree: &str, local: &Vector, peer: &Vector) -> Result<bool> {
        let own = local.ahead_of(&Vector::default());
        let is_little = own <= self.options(tree)?.seed_threshold && own < peer.ahead_of(local);
        Ok(is_little && local.only(self.trees.site_id()) == *local)
    }

    pub(crate) fn require_mode(&self, tree: &str, sender: Mode) -> Result<()> {
        let receiver = self.trees.options(tree).mode;
        match sender == receiver {
            true => Ok(()),
            false => Err(ReplicationError::ModeMismatch { sender, receiver }),
        }
    }
}

pub(crate) fn no_snapshot_transport(peer: &str) -> ReplicationError {
    ReplicationError::Invalid(format!("there is no snapshot transport to reach site `{peer}` by"))
}

/// The set-up, with one node's own memory. A restart clears it.
pub(crate) struct Site {
    config: Arc<Config>,
    pub(crate) metrics: ReplicationMetrics,
    pub(crate) reseeds: Mutex<ReseedLimiter>,
    pub(crate) claims: Mutex<Claims>,
    pub(crate) early_bytes: Semaphore,
}

impl Site {
    pub(crate) fn new(config: Arc<Config>, metrics: &Metrics) -> Self {
        Self {
            config,
            metrics: ReplicationMetrics::register(metrics),
            reseeds: Mutex::default(),
            claims: Mutex::default(),
            early_bytes: Semaphore::new(EARLY_BYTES),
        }
    }

    pub(crate) fn of(node: &Client) -> Result<Arc<Self>> {
        node.service().ok_or_else(|| match node.has_stopped() {
            true => Fault::Stopped.into(),
            false => ReplicationError::NotSetUp,
        })
    }
}

impl Deref for Site {
    type Target = Config;

    fn deref(&self) -> &Config {
        &self.config
    }
}
