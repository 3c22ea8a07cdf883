//! Setting a site up.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use backon::BackoffBuilder;
use grainery_runtime::{Client, SiloBuilder};
use grainery_tree::{Trees, limits::MAX_NAME_BYTES};

use crate::{
    Applier, FaultClassifier, FlowControlPolicy, InProcess, PushTransport, RemoteSnapshots,
    ReplicationError, ReplicationOptions, Result, RetryOptions, SaturationPolicy, SnapshotProvider,
    SnapshotTransport, TreeSnapshots,
    bootstrap::Coordinator,
    hwm::HwmStore,
    receive::TreeApplier,
    ship::Shipper,
    site::{Config, Reach, Site},
    snapshot::with_ranges,
    wire::named,
};

/// A site's replication, ready to install on each of its silos and clients.
///
/// ```
/// # use grainery_replication::{InProcess, Replication};
/// # use grainery_runtime::Silo;
/// # use grainery_tree::Trees;
/// let network = InProcess::default();
/// let replication = Replication::builder(Trees::new("london"))
///     .peer("tokyo")
///     .enrol_with("orders", |options| options.ship_max_in_flight = 8)
///     .in_process(&network)
///     .build()?;
/// let silo = replication.install(Silo::builder());
/// # Ok::<(), grainery_replication::ReplicationError>(())
/// ```
#[derive(Clone)]
pub struct Replication {
    config: Arc<Config>,
    network: Option<InProcess>,
}

impl Replication {
    /// Starts from the site's trees, which give its id and each tree's merge mode.
    pub fn builder(trees: Trees) -> ReplicationBuilder {
        ReplicationBuilder {
            trees,
            peers: BTreeSet::new(),
            options: ReplicationOptions::default(),
            enrolled: BTreeMap::new(),
            pushes: None,
            snapshots: None,
            network: None,
            provider: Arc::new(TreeSnapshots),
            source: None,
            applier: Arc::new(TreeApplier),
            classifier: Arc::new(ReplicationError::is_transient),
            policy: None,
            insists_on_saturation: false,
        }
    }

    /// Adds the grains of trees and replication. Shipping begins when the silo has started.
    pub fn install(&self, silo: SiloBuilder) -> SiloBuilder {
        let (config, replication) = (self.config.clone(), self.clone());
        self.config
            .trees
            .install(silo)
            .grain::<HwmStore>()
            .grain::<Shipper>()
            .grain::<Coordinator>()
            .service_with(move |metrics| Arc::new(Site::new(config.clone(), metrics)))
            .on_start(move |node| {
                replication.start(&node);
                async { Ok(()) }
            })
    }

    fn start(&self, node: &Client) {
        if let Some(network) = &self.network {
            network.serve(&self.config.name, node);
        }
        for tree in self.config.enrolled.keys() {
            let (tree, store) = (tree.clone(), node.grain::<HwmStore>(tree));
            let delays = RetryOptions::default().delays(node.random()).build();
            // Once this has succeeded anywhere, reminders keep the tree shipping.
            node.spawn(async move {
                for delay in delays {
                    let Err(error) = store.start().await else { break };
                    tracing::warn!(tree, %error, "replication has not started yet");
                    tokio::time::sleep(delay).await;
                }
            });
        }
    }
}

type Tuning = Box<dyn FnOnce(&mut ReplicationOptions) + Send>;

/// Builds a [`Replication`]. Apart from calls to the same method, their order does not matter.
#[must_use]
pub struct ReplicationBuilder {
    trees: Trees,
    peers: BTreeSet<String>,
    options: ReplicationOptions,
    enrolled: BTreeMap<String, Vec<Tuning>>,
    pushes: Option<Arc<dyn PushTransport>>,
    snapshots: Option<Arc<dyn SnapshotTransport>>,
    network: Option<InProcess>,
    provider: Arc<dyn SnapshotProvider>,
    source: Option<Arc<dyn SnapshotProvider>>,
    applier: Arc<dyn Applier>,
    classifier: Arc<dyn FaultClassifier>,
    policy: Option<Arc<dyn FlowControlPolicy>>,
    insists_on_saturation: bool,
}

impl ReplicationBuilder {
    /// Adds a site to ship to, to accept pushes from, and to wait for before reaping.
    pub fn peer(self, site: &str) -> Self {
        self.peers([site])
    }

    /// Adds several.
    pub fn peers(mut self, sites: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.peers.extend(sites.into_iter().map(Into::into));
        self
    }

    /// Replicates a tree. Any other stays local: no peer can read it or push to it.
    pub fn enrol(self, tree: &str) -> Self {
        self.enrol_with(tree, |_| {})
    }

    /// Replicates a tree, with changes of its own to the site's [`options`](Self::options).
    pub fn enrol_with(
        mut self,
        tree: &str,
        tune: impl FnOnce(&mut ReplicationOptions) + Send + 'static,
    ) -> Self {
        self.enrolled.entry(tree.into()).or_default().push(Box::new(tune));
        self
    }

    /// Changes the options of every tree.
    pub fn options(mut self, tune: impl FnOnce(&mut ReplicationOptions)) -> Self {
        tune(&mut self.options);
        self
    }

    /// Reaches peers through one transport, for both pushes and snapshots.
    pub fn transport(self, transport: impl PushTransport + SnapshotTransport + Clone) -> Self {
        self.push_transport(transport.clone()).snapshot_transport(transport)
    }

    /// Sets the transport for pushes.
    pub fn push_transport(mut self, transport: impl PushTransport) -> Self {
        self.pushes = Some(Arc::new(transport));
        self
    }

    /// Sets the transport for snapshots and digests.
    pub fn snapshot_transport(mut self, transport: impl SnapshotTransport) -> Self {
        self.snapshots = Some(Arc::new(transport));
        self
    }

    /// Reaches, and serves, the other sites in this process that were given `network`.
    pub fn in_process(mut self, network: &InProcess) -> Self {
        self.network = Some(network.clone());
        self.transport(network.clone())
    }

    /// Replaces what this site exports. The default is [`TreeSnapshots`].
    pub fn snapshot_provider(mut self, provider: impl SnapshotProvider) -> Self {
        self.provider = with_ranges(provider);
        self
    }

    /// Replaces where bootstraps read from. The default is [`RemoteSnapshots`] if there is a
    /// snapshot transport, and otherwise this site's own provider.
    pub fn bootstrap_source(mut self, source: impl SnapshotProvider) -> Self {
        self.source = Some(with_ranges(source));
        self
    }

    /// Wraps the applier. The last decorator added is the first to be called.
    pub fn decorate_applier<A: Applier>(
        mut self,
        wrap: impl FnOnce(Arc<dyn Applier>) -> A,
    ) -> Self {
        self.applier = Arc::new(wrap(self.applier));
        self
    }

    /// Replaces the rule for which faults a bootstrap retries.
    pub fn classifier(mut self, classifier: impl FaultClassifier) -> Self {
        self.classifier = Arc::new(classifier);
        self
    }

    /// Replaces the default flow-control policy, [`SaturationPolicy`].
    pub fn flow_policy(mut self, policy: impl FlowControlPolicy) -> Self {
        self.policy = Some(Arc::new(policy));
        self
    }

    /// Uses [`SaturationPolicy`] even if other set-up code, earlier or later, chooses another.
    pub fn saturation_policy(mut self) -> Self {
        self.insists_on_saturation = true;
        self
    }

    /// Checks the set-up.
    pub fn build(self) -> Result<Replication> {
        let name = self.trees.site().to_owned();
        for site in self.peers.iter().chain([&name]) {
            check_name("site id", site)?;
        }
        if self.peers.contains(&name) {
            return Err(ReplicationError::DuplicateSite(name));
        }
        if !self.peers.is_empty() && self.pushes.is_none() {
            return Err(ReplicationError::Invalid("a site with peers needs a transport".into()));
        }
        self.options.validate()?;
        let mut enrolled = BTreeMap::new();
        for (tree, tunings) in self.enrolled {
            check_name("tree name", &tree)?;
            if tree.starts_with("sys-") {
                let why = format!("`{tree}` cannot be replicated: `sys-` trees stay on their site");
                return Err(ReplicationError::Invalid(why));
            }
            let mut options = self.options.clone();
            tunings.into_iter().for_each(|tune| tune(&mut options));
            options.validate().map_err(|why| {
                ReplicationError::Invalid(format!("for the tree `{tree}`, {why}"))
            })?;
            enrolled.insert(tree, options);
        }
        let (source, reach): (Arc<dyn SnapshotProvider>, _) = match (self.source, &self.snapshots) {
            (Some(source), _) => (source, Reach::Any),
            (None, Some(transport)) => (Arc::new(RemoteSnapshots(transport.clone())), Reach::Peers),
            (None, None) => (self.provider.clone(), Reach::ThisSite),
        };
        let chosen_policy = self.policy.filter(|_| !self.insists_on_saturation);
        let config = Config {
            name,
            trees: self.trees,
            peers: self.peers,
            enrolled,
            pushes: self.pushes,
            snapshots: self.snapshots,
            provider: self.provider,
            source,
            reach,
            applier: self.applier,
            classifier: self.classifier,
            policy: chosen_policy.unwrap_or_else(|| Arc::new(SaturationPolicy)),
        };
        Ok(Replication { config: Arc::new(config), network: self.network })
    }
}

fn check_name(what: &str, name: &str) -> Result<()> {
    if name.len() > MAX_NAME_BYTES {
        let why = format!("a {what} can be at most {MAX_NAME_BYTES} bytes long");
        return Err(ReplicationError::Invalid(why));
    }
    named(what, name)?;
    if name.contains(char::is_control) {
        let why = format!("the {what} {name:?} must not hold control characters");
        return Err(ReplicationError::Invalid(why));
    }
    Ok(())
}
