//! Describes a cluster, and starts it.

use std::sync::Arc;

use bytes::Bytes;
use futures::FutureExt;
use grainery_runtime::{
    Client, Error, Grain, GrainOptions, Result, Silo, SiloBuilder, SiloOptions, storage::Storage,
};

use super::Cluster;
use crate::{Links, SiloId, Sim, net::Handler};

type NodeSetup = Box<dyn Fn(SiloBuilder, &Node) -> SiloBuilder + Send + Sync>;

/// Describes a [`Cluster`]. It begins with one silo, and storage in memory.
#[must_use = "a cluster does nothing until it is started"]
pub struct ClusterBuilder {
    sim: Sim,
    name: Option<String>,
    silos: usize,
    storage: Option<Arc<dyn Storage>>,
    blueprint: Blueprint,
}

/// What every node of a cluster is built from.
pub(super) struct Blueprint {
    pub(super) silo: SiloBuilder,
    pub(super) setups: Vec<NodeSetup>,
    pub(super) named_storage: Vec<String>,
    pub(super) handler: Option<Handler>,
}

/// The silo or client that [`ClusterBuilder::each_node`] is setting up.
pub struct Node {
    pub(super) silo: SiloId,
    pub(super) links: Links,
}

impl Node {
    /// Which one it is.
    pub fn silo(&self) -> SiloId {
        self.silo
    }

    /// Whether it is the cluster's client, which hosts no grains.
    pub fn is_client(&self) -> bool {
        self.silo.is_client()
    }

    /// Its way to other clusters.
    pub fn links(&self) -> Links {
        self.links.clone()
    }
}

impl ClusterBuilder {
    pub(crate) fn new(sim: Sim) -> Self {
        let blueprint = Blueprint {
            silo: Silo::builder(),
            setups: Vec::new(),
            named_storage: Vec::new(),
            handler: None,
        };
        Self { sim, name: None, silos: 1, storage: None, blueprint }
    }

    /// Names the cluster, for traces and for [`Links`]. Otherwise the first is `cluster-1`.
    pub fn name(mut self, name: impl Into<String>) -> Self {
        self.name = Some(name.into());
        self
    }

    /// Sets how many silos it starts with.
    pub fn silos(mut self, count: usize) -> Self {
        self.silos = count;
        self
    }

    /// Hosts a grain type. A later type with the same name replaces it, which is how to fake one.
    pub fn grain<G: Grain>(self) -> Self {
        self.with(SiloBuilder::grain::<G>)
    }

    /// Hosts a grain type with changed options.
    pub fn grain_with<G: Grain>(self, tune: impl FnOnce(&mut GrainOptions)) -> Self {
        self.with(|silo| silo.grain_with::<G>(tune))
    }

    /// Gives grains a dependency to `#[inject]`. Every silo gets a clone.
    pub fn service<T: Clone + Send + Sync + 'static>(self, service: T) -> Self {
        self.with(|silo| silo.service(service))
    }

    /// Changes the options of every silo.
    pub fn options(self, tune: impl FnOnce(&mut SiloOptions)) -> Self {
        self.with(|silo| silo.options(tune))
    }

    /// Applies the set-up that production uses, or any other. The simulator then puts in its own
    /// storage, transport, clock, seed and observer.
    pub fn with(mut self, setup: impl FnOnce(SiloBuilder) -> SiloBuilder) -> Self {
        self.blueprint.silo = setup(self.blueprint.silo);
        self
    }

    /// Applies a set-up anew at every start of a silo, and to the client.
    pub fn each_node(
        mut self,
        setup: impl Fn(SiloBuilder, &Node) -> SiloBuilder + Send + Sync + 'static,
    ) -> Self {
        self.blueprint.setups.push(Box::new(setup));
        self
    }

    /// Answers the requests that other clusters send over their [`Links`]. The handler gets the
    /// client of the silo that it runs on, the sending cluster's name and the request.
    pub fn serve<F: Future<Output = Bytes> + Send + 'static>(
        mut self,
        handler: impl Fn(Client, String, Bytes) -> F + Send + Sync + 'static,
    ) -> Self {
        let boxed = move |client, from, request| handler(client, from, request).boxed();
        self.blueprint.handler = Some(Arc::new(boxed));
        self
    }

    /// Adds a named storage provider, which shares the default one's faults.
    pub fn named_storage(mut self, name: impl Into<String>) -> Self {
        self.blueprint.named_storage.push(name.into());
        self
    }

    /// Puts a provider of your own behind the simulated faults. One that uses threads or sockets
    /// needs a test on real time.
    pub fn storage(mut self, provider: Arc<dyn Storage>) -> Self {
        self.storage = Some(provider);
        self
    }

    /// Starts the silos and the client, and waits until they all know each other.
    pub async fn start(self) -> Result<Cluster> {
        let (index, name) = self.sim.recorder().names().add(self.name).map_err(Error::failed)?;
        let cluster = Cluster::new(self.sim, index, name, self.storage, self.blueprint)?;
        cluster.boot(self.silos).await?;
        Ok(cluster)
    }
}
