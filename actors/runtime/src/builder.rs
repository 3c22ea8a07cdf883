//! Sets up a silo or a client.

use std::{
    any::{Any, TypeId},
    collections::BTreeMap,
    io,
    sync::Arc,
};

use futures::future::BoxFuture;
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

use crate::{
    Client, Clock, Filter, Grain, GrainOptions, Metrics, Result, Silo, SiloOptions,
    activation::{self, Code, Kind},
    cluster::Mailroom,
    node::Node,
    observe::Observer,
    reminder,
    storage::{Storage, StorageError},
    time::{SystemClock, Uptime},
    transport::{InProcess, Transport},
};

/// The name of the provider that [`SiloBuilder::storage`] sets.
pub const DEFAULT_PROVIDER: &str = "default";

type Service = Box<dyn Any + Send + Sync>;
pub(crate) type Services = BTreeMap<TypeId, Service>;
type MakeService = Arc<dyn Fn(&Metrics) -> Service + Send + Sync>;
type StartTask = Arc<dyn Fn(Client) -> BoxFuture<'static, Result<()>> + Send + Sync>;

/// Why a silo or a client could not start.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum StartError {
    /// No default provider was given.
    #[error("no storage provider was given; call `SiloBuilder::storage`")]
    NoStorage,
    /// A period in [`SiloOptions`] is zero.
    #[error("the option `{0}` must not be zero")]
    ZeroPeriod(&'static str),
    /// The transport could not be bound.
    #[error("the silo's transport could not start: {0}")]
    Transport(#[from] io::Error),
    /// The membership table could not be read or written.
    #[error("the cluster could not be joined: {0}")]
    Membership(#[from] StorageError),
}

/// Describes a node. Silos whose default provider holds the same rows form one cluster.
#[derive(Clone)]
#[must_use = "call `start` or `connect`"]
pub struct SiloBuilder {
    pub(crate) options: SiloOptions,
    pub(crate) providers: Vec<(String, Arc<dyn Storage>)>,
    pub(crate) clock: Arc<dyn Clock>,
    pub(crate) observer: Option<Arc<dyn Observer>>,
    pub(crate) filters: Vec<Arc<dyn Filter>>,
    transport: Option<Arc<dyn Transport>>,
    pub(crate) seed: Option<u64>,
    grains: BTreeMap<&'static str, (Code, GrainOptions)>,
    services: Vec<(TypeId, MakeService)>,
    start_tasks: Vec<StartTask>,
}

impl Default for SiloBuilder {
    fn default() -> Self {
        Self {
            options: SiloOptions::default(),
            providers: Vec::new(),
            clock: Arc::new(SystemClock),
            observer: None,
            filters: Vec::new(),
            transport: None,
            seed: None,
            grains: BTreeMap::new(),
            services: Vec::new(),
            start_tasks: Vec::new(),
        }
    }
}

impl SiloBuilder {
    /// Sets the default provider, which holds membership, reminders and grain state.
    pub fn storage(self, storage: Arc<dyn Storage>) -> Self {
        self.named_storage(DEFAULT_PROVIDER, storage)
    }

    /// Adds a provider that a state can name with `#[state(provider = "...")]`.
    pub fn named_storage(mut self, name: &str, storage: Arc<dyn Storage>) -> Self {
        self.providers.retain(|(own, _)| own != name);
        self.providers.push((name.to_owned(), storage));
        self.providers.sort_by_key(|(own, _)| own != DEFAULT_PROVIDER);
        self
    }

    /// Sets how it reaches other nodes. Without one, it is a cluster on its own.
    pub fn transport(mut self, transport: Arc<dyn Transport>) -> Self {
        self.transport = Some(transport);
        self
    }

    /// Hosts a grain type. It replaces any other of the same name, which is how a fake is set up.
    pub fn grain<G: Grain>(self) -> Self {
        self.grain_with::<G>(|_| {})
    }

    /// Hosts a grain type, with options of its own.
    pub fn grain_with<G: Grain>(mut self, change: impl FnOnce(&mut GrainOptions)) -> Self {
        let mut options = GrainOptions::default();
        G::options(&mut options);
        change(&mut options);
        self.grains.insert(G::NAME, (Code::of::<G>(), options));
        self
    }

    /// Offers a value to every `#[inject]` field of its type.
    pub fn service<T: Clone + Send + Sync + 'static>(self, value: T) -> Self {
        self.service_with(move |_| value.clone())
    }

    /// Like [`service`](Self::service), with a value that is built anew for each node.
    pub fn service_with<T: Clone + Send + Sync + 'static>(
        mut self,
        make: impl Fn(&Metrics) -> T + Send + Sync + 'static,
    ) -> Self {
        self.services.retain(|(own, _)| *own != TypeId::of::<T>());
        self.services.push((TypeId::of::<T>(), Arc::new(move |metrics| Box::new(make(metrics)))));
        self
    }

    /// Runs a task in the background on each silo, once it has joined. An error is logged.
    pub fn on_start<F>(mut self, task: impl Fn(Client) -> F + Send + Sync + 'static) -> Self
    where
        F: Future<Output = Result<()>> + Send + 'static,
    {
        self.start_tasks.push(Arc::new(move |client| Box::pin(task(client))));
        self
    }

    /// Wraps every call in a filter, inside those added before.
    pub fn filter(mut self, filter: impl Filter) -> Self {
        self.filters.push(Arc::new(filter));
        self
    }

    /// Replaces the wall clock.
    pub fn clock(mut self, clock: Arc<dyn Clock>) -> Self {
        self.clock = clock;
        self
    }

    /// Fixes all of the node's randomness. Each start of each node needs a seed of its own.
    pub fn seed(mut self, seed: u64) -> Self {
        self.seed = Some(seed);
        self
    }

    /// Reports what the node does.
    pub fn observer(mut self, observer: Arc<dyn Observer>) -> Self {
        self.observer = Some(observer);
        self
    }

    /// Changes the node's settings.
    pub fn options(mut self, change: impl FnOnce(&mut SiloOptions)) -> Self {
        change(&mut self.options);
        self
    }

    /// Applies a set-up function, such as one that a library of grains provides.
    pub fn with(self, set_up: impl FnOnce(Self) -> Self) -> Self {
        set_up(self)
    }

    /// Starts a silo and joins it to the cluster.
    pub async fn start(self) -> std::result::Result<Silo, StartError> {
        let silo = self.bind(true).await?;
        let node = &silo.node;
        node.join().await?;
        reminder::schedule(node);
        for task in &self.start_tasks {
            let task = task(silo.client());
            node.tasks.spawn(async {
                if let Err(error) = task.await {
                    tracing::error!(%error, "a start-up task failed");
                }
            });
        }
        Ok(silo)
    }

    /// Starts a node that calls grains and hosts none.
    pub async fn connect(self) -> std::result::Result<Silo, StartError> {
        let client = self.bind(false).await?;
        // It has nothing to serve, so nobody could take over from it.
        client.node.extend_lease(Uptime::NEVER);
        client.node.refresh_view().await?;
        Ok(client)
    }

    async fn bind(&self, hosts_grains: bool) -> std::result::Result<Silo, StartError> {
        if self.providers.first().is_none_or(|(name, _)| name != DEFAULT_PROVIDER) {
            return Err(StartError::NoStorage);
        } else if let Some(option) = self.options.zero_period() {
            return Err(StartError::ZeroPeriod(option));
        }
        #[allow(clippy::disallowed_methods, reason = "a simulation gives a seed instead")]
        let mut rng = match self.seed {
            Some(seed) => ChaCha8Rng::seed_from_u64(seed),
            None => ChaCha8Rng::from_rng(&mut rand::rng()),
        };
        let transport = self.transport.clone().unwrap_or_else(|| InProcess::default().at("local"));
        let mailroom = Arc::new(Mailroom::default());
        let endpoint = transport.bind(rng.next_u64(), mailroom.clone()).await?;
        let node = Node::new(self, endpoint, rng);
        mailroom.0.get_or_init(|| Arc::downgrade(&node));

        let services = self.services.iter().map(|(id, make)| (*id, make(&node.metrics))).collect();
        *node.services.write() = services;
        for (name, (code, options)) in &self.grains {
            let code = hosts_grains.then_some(*code);
            node.add_kind(name, || Kind::new(&node, name, options.clone(), code));
        }
        node.tasks.spawn(node.clone().keep_view_fresh());
        activation::collect(&node);
        Ok(Silo::new(node))
    }
}
