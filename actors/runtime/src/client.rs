//! A handle for calling grains through one node.

use std::{any::TypeId, fmt, sync::Arc, time::SystemTime};

use uuid::Uuid;

use crate::{
    Grain, GrainId, GrainRef, IntoKey, Key, Metrics, Result,
    activation::{Deactivate, move_to},
    call::call_encoded,
    node::Node,
    storage::Store,
    transport::NodeId,
};

/// Calls grains through one silo or client node. It is cheap to clone, and does not keep the node
/// running.
#[derive(Clone)]
pub struct Client {
    pub(crate) node: Arc<Node>,
}

impl Client {
    /// Refers to a grain. It always exists, and its first call activates it.
    pub fn grain<G: Grain>(&self, key: impl IntoKey<G::Key>) -> G::Ref {
        GrainRef::new(self.node.slot::<G>(&key.into_key().to_text())).into()
    }

    /// Like [`GrainRef::deactivate`], for a type that this node has registered or called.
    pub async fn deactivate(&self, grain: &GrainId) -> Result<()> {
        call_encoded::<Deactivate>(&self.node.known_slot(grain)?, ()).await
    }

    /// Like [`GrainRef::move_to`], for a type that this node has registered or called.
    pub async fn move_grain(&self, grain: &GrainId, silo: &NodeId) -> Result<()> {
        move_to(&self.node.known_slot(grain)?, silo).await
    }

    /// The service of this type, if one was registered and the node is running.
    pub fn service<T: Clone + 'static>(&self) -> Option<T> {
        self.node.services.read().get(&TypeId::of::<T>())?.downcast_ref().cloned()
    }

    /// Whether the node has stopped, been killed, or been declared dead.
    pub fn has_stopped(&self) -> bool {
        self.node.has_ended()
    }

    /// The default provider's rows, for as long as the node runs.
    pub fn store(&self) -> Store {
        Store::new(self.node.clone(), 0, None)
    }

    /// The node's wall clock.
    pub fn now(&self) -> SystemTime {
        self.node.clock.now()
    }

    /// A random number, which replays from the node's seed.
    pub fn random(&self) -> u64 {
        self.node.random()
    }

    /// A random UUID, which replays from the node's seed.
    pub fn uuid(&self) -> Uuid {
        let bits = u128::from(self.random()) << 64 | u128::from(self.random());
        uuid::Builder::from_random_bytes(bits.to_le_bytes()).into_uuid()
    }

    /// Runs a task until it finishes or the node ends.
    pub fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        self.node.tasks.spawn(task);
    }

    /// This node.
    pub fn id(&self) -> NodeId {
        self.node.id.clone()
    }

    /// The silos that take new grains, as this node last saw them.
    pub fn members(&self) -> Vec<NodeId> {
        self.node.directory().view.active().map(|member| member.id.clone()).collect()
    }

    /// This node's metrics.
    pub fn metrics(&self) -> &Metrics {
        &self.node.metrics
    }
}

impl fmt::Debug for Client {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Client").field(&self.node.id.address).finish()
    }
}
