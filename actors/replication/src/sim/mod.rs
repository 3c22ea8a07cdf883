//! Linked sites in the seeded test cluster.
//!
//! ```
//! # use std::time::Duration;
//! # use grainery_replication::{Result, sim::Sites};
//! # use grainery_sim::Sim;
//! # use grainery_tree::TreeOptions;
//! async fn a_write_outlasts_a_partition(sim: Sim) -> Result<()> {
//!     let sites = Sites::builder(&sim, ["a", "b"]).tree("t", TreeOptions::default()).start().await?;
//!     sim.partition(&sites.cluster("a"), &sites.cluster("b"));
//!     sites.tree("a", "t").put("key", "value").await?;
//!     sim.heal();
//!     sites.converge(Duration::from_secs(120)).await?;
//!     assert_eq!(sites.tree("b", "t").get("key").await?.unwrap(), "value");
//!     Ok(())
//! }
//! # grainery_sim::run(1, a_write_outlasts_a_partition).outcome.unwrap();
//! ```

mod link;

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use grainery_sim::{Cluster, Sim};
use grainery_tree::{Tree, TreeOptions, Trees};
use parking_lot::Mutex;
use tokio::time::{Instant, sleep};

pub use self::link::Link;
use crate::{
    Replication, ReplicationBuilder, ReplicationError, ReplicationOptions, Replicator, Result,
    TreeStatus,
};

type TreesStep = Box<dyn Fn(&str, Trees) -> Trees + Send + Sync>;
type Step = Box<dyn Fn(&str, Link, ReplicationBuilder) -> ReplicationBuilder + Send + Sync>;

/// Builds [`Sites`]. Its closures run at every start of every node.
#[must_use]
pub struct SitesBuilder {
    sim: Sim,
    names: Vec<String>,
    plan: Plan,
}

struct Plan {
    silos: usize,
    trees_steps: Vec<TreesStep>,
    steps: Vec<Step>,
    members: Mutex<Vec<String>>,
}

impl Plan {
    fn replication(&self, site: &str, link: Link) -> Result<Replication> {
        let trees = self.trees_steps.iter().fold(Trees::new(site), |trees, step| step(site, trees));
        let peers = self.members.lock().clone().into_iter().filter(|member| member != site);
        let builder = Replication::builder(trees).peers(peers).transport(link.clone());
        self.steps.iter().fold(builder, |builder, step| step(site, link.clone(), builder)).build()
    }
}

impl SitesBuilder {
    /// How many silos each site has. The default is 1.
    pub fn silos(mut self, silos: usize) -> Self {
        self.plan.silos = silos;
        self
    }

    /// Enrols a tree on every site.
    pub fn tree(self, name: &str, options: TreeOptions) -> Self {
        let (listed, enrolled) = (name.to_owned(), name.to_owned());
        self.trees(move |_, trees| trees.tree(&listed, options.clone()))
            .configure(move |_, builder| builder.enrol(&enrolled))
    }

    /// Changes a site's trees.
    pub fn trees(mut self, step: impl Fn(&str, Trees) -> Trees + Send + Sync + 'static) -> Self {
        self.plan.trees_steps.push(Box::new(step));
        self
    }

    /// Changes the options of every tree on every site.
    pub fn options(self, tune: impl Fn(&mut ReplicationOptions) + Send + Sync + 'static) -> Self {
        self.configure(move |_, builder| builder.options(&tune))
    }

    /// Changes a site's replication.
    pub fn configure(
        self,
        step: impl Fn(&str, ReplicationBuilder) -> ReplicationBuilder + Send + Sync + 'static,
    ) -> Self {
        self.configure_with_link(move |site, _, builder| step(site, builder))
    }

    /// The same, given the node's link, for a transport that wraps it.
    pub fn configure_with_link(
        mut self,
        step: impl Fn(&str, Link, ReplicationBuilder) -> ReplicationBuilder + Send + Sync + 'static,
    ) -> Self {
        self.plan.steps.push(Box::new(step));
        self
    }

    /// Starts a cluster for each site, with every other as its peer.
    ///
    /// # Panics
    /// If a site's set-up is invalid.
    pub async fn start(self) -> Result<Sites> {
        self.plan.members.lock().clone_from(&self.names);
        let sites = Sites { sim: self.sim, plan: Arc::new(self.plan), clusters: Arc::default() };
        for name in &self.names {
            sites.launch(name).await?;
        }
        Ok(sites)
    }
}

/// Simulated clusters that replicate to one another. Inject faults through the [`Sim`] and each
/// site's [`Cluster`].
///
/// Methods that take a site's name panic if there is no such site.
#[derive(Clone)]
pub struct Sites {
    sim: Sim,
    plan: Arc<Plan>,
    clusters: Arc<Mutex<BTreeMap<String, Cluster>>>,
}

impl Sites {
    /// Sites with these ids.
    pub fn builder(sim: &Sim, names: impl IntoIterator<Item = impl Into<String>>) -> SitesBuilder {
        let plan = Plan {
            silos: 1,
            trees_steps: Vec::new(),
            steps: Vec::new(),
            members: Mutex::default(),
        };
        SitesBuilder { sim: sim.clone(), names: names.into_iter().map(Into::into).collect(), plan }
    }

    /// The sites that are members now.
    pub fn names(&self) -> Vec<String> {
        self.plan.members.lock().clone()
    }

    /// A site's cluster.
    pub fn cluster(&self, site: &str) -> Cluster {
        self.clusters
            .lock()
            .get(site)
            .unwrap_or_else(|| panic!("no site is named `{site}`"))
            .clone()
    }

    /// A tree, through a client that outlives the site's silos.
    pub fn tree(&self, site: &str, tree: &str) -> Tree {
        Tree::open(&self.cluster(site).client(), tree).expect("the tree's name is valid")
    }

    /// A site's operations, through the same client. Once sites have been added or removed it goes
    /// through a silo, since only silos have restarted with the new peers.
    pub fn replicator(&self, site: &str) -> Replicator {
        let cluster = self.cluster(site);
        let on = |node| Replicator::new(&node).expect("every node has replication");
        let client = on(cluster.client());
        let silo = cluster.silos().first().map(|silo| on(cluster.on(*silo)));
        silo.filter(|silo| silo.peers() != client.peers()).unwrap_or(client)
    }

    /// Waits until, for every tree, all members have applied the same records and say that they have
    /// converged. The error shows what stood in the way.
    pub async fn converge(&self, within: Duration) -> Result<()> {
        let (deadline, mut pause) = (Instant::now() + within, Duration::from_millis(50));
        while let Err(why) = self.check_converged().await {
            if Instant::now() >= deadline {
                return Err(ReplicationError::Other(format!(
                    "no convergence in {within:?}: {why}"
                )));
            }
            sleep(pause).await;
            pause = (pause * 2).min(Duration::from_secs(5));
        }
        Ok(())
    }

    /// Restarts the other sites with this one as a peer. Unless it was removed before, it starts empty.
    pub async fn add(&self, site: &str) -> Result<()> {
        let others = self.names();
        self.plan.members.lock().push(site.into());
        self.restart(&others).await?;
        let is_running = self.clusters.lock().contains_key(site);
        if is_running { self.restart(&[site.into()]).await } else { self.launch(site).await }
    }

    /// Restarts the other sites without this one as a peer. It goes on running.
    pub async fn remove(&self, site: &str) -> Result<()> {
        self.plan.members.lock().retain(|member| member != site);
        self.restart(&self.names()).await
    }

    async fn launch(&self, site: &str) -> Result<()> {
        let (plan, name) = (self.plan.clone(), site.to_owned());
        let cluster = self.sim.cluster().name(site).silos(self.plan.silos).serve(Link::serve);
        let cluster = cluster.each_node(move |silo, node| {
            let replication = plan.replication(&name, Link(node.links()));
            replication.expect("the site's set-up is valid").install(silo)
        });
        let cluster = cluster.start().await?;
        self.clusters.lock().insert(site.into(), cluster);
        Ok(())
    }

    async fn restart(&self, sites: &[String]) -> Result<()> {
        for site in sites {
            self.cluster(site).restart_all().await?;
        }
        Ok(())
    }

    async fn check_converged(&self) -> Result<(), String> {
        let mut first = BTreeMap::<String, TreeStatus>::new();
        for site in self.names() {
            let replicator = self.replicator(&site);
            for tree in replicator.trees() {
                let status = replicator.status(&tree).await;
                let status = status.map_err(|error| format!("site `{site}` says {error}"))?;
                let first = first.entry(tree).or_insert_with(|| status.clone());
                if !status.is_converged() || status.stats.vector != first.stats.vector {
                    return Err(format!("site `{site}` has {status:?}"));
                }
            }
        }
        Ok(())
    }
}
