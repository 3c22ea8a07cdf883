//! Replication of Grainery's trees between sites.
//!
//! Every site accepts writes. A *shipper* grain for each tree and peer pushes the tree's log, at
//! the pace that the peer's acks ask for. When a peer's log can no longer catch a site up, the
//! tree's *bootstrap coordinator* fetches a snapshot instead. The *HWM store* remembers what each
//! peer has, which decides what the log keeps and which tombstones can go.
//!
//! Set a site up with [`Replication::builder`], and operate it through a [`Replicator`]. To carry
//! replication over a network of your own, implement [`PushTransport`] and [`SnapshotTransport`],
//! pass what arrives to a [`Handler`], and check the result with [`contract`].

extern crate grainery_runtime as grainery;

mod bootstrap;
pub mod contract;
mod error;
pub mod flow;
mod handler;
mod hwm;
mod metrics;
mod options;
mod receive;
mod replicator;
mod setup;
mod ship;
#[cfg(feature = "sim")]
pub mod sim;
mod site;
mod snapshot;
mod status;
mod transport;
mod verify;
pub mod wire;

pub use bootstrap::{FaultClassifier, ReseedDecision};
pub use error::{ReplicationError, Result};
pub use flow::policy::{
    FlowContext, FlowControlPolicy, Hints, NoOpPolicy, PolicyError, SaturationOptions,
    SaturationPolicy,
};
pub use handler::Handler;
pub use options::{ReplicationOptions, RetryOptions};
pub use receive::Applier;
pub use replicator::Replicator;
pub use setup::{Replication, ReplicationBuilder};
pub use snapshot::{RemoteSnapshots, SnapshotProvider, TreeSnapshots};
pub use status::{
    BootstrapStatus, Cause, DeadLetter, PeerStatus, Phase, Progress, Reason, TreeStatus,
};
pub use transport::{Chunks, InProcess, PushTransport, SnapshotTransport};
pub use verify::Verification;
pub use wire::{Ack, Push, Refusal, Route, SnapshotMetadata, SnapshotRequest, StreamRequest};

/// The ids of replication's grains, for finding, moving or deactivating them in a test.
pub mod grains {
    use grainery_runtime::{Grain, GrainId, IntoKey, Key};

    use crate::{bootstrap::Coordinator, hwm::HwmStore, ship::Shipper};

    fn id<G: Grain>(key: impl IntoKey<G::Key>) -> GrainId {
        GrainId { kind: G::NAME.into(), key: key.into_key().to_text() }
    }

    /// The grain that ships `tree` to `peer`.
    pub fn shipper(tree: &str, peer: &str) -> GrainId {
        id::<Shipper>((tree, peer))
    }

    /// The grain that bootstraps `tree`.
    pub fn coordinator(tree: &str) -> GrainId {
        id::<Coordinator>(tree)
    }

    /// The grain that stores the peers' high-water marks for `tree`.
    pub fn hwm_store(tree: &str) -> GrainId {
        id::<HwmStore>(tree)
    }
}
