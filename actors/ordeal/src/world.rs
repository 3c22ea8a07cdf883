//! The sites of a scenario, running, with taps on their disks and links.

use std::{sync::Arc, time::Duration};

use futures::future::try_join_all;
use grainery_replication::{Replication, Replicator, sim::Link};
use grainery_runtime::{Client, Result, SiloBuilder};
use grainery_sim::{Cluster, SiloId, Sim};
use grainery_tree::{Tree, Trees};

use crate::{
    evidence::{Evidence, Place, Platter, Wiretap},
    scenario::{SITE_NAMES, Scenario},
};

pub(crate) struct World {
    pub sim: Sim,
    pub scenario: Arc<Scenario>,
    pub evidence: Evidence,
    /// By site, as the platters are.
    pub clusters: Vec<Cluster>,
    pub platters: Arc<[Arc<Platter>]>,
}

impl World {
    pub async fn start(sim: Sim, scenario: Arc<Scenario>, evidence: Evidence) -> Result<Self> {
        let sites = 0..scenario.silos.len();
        let platter = |site| Arc::new(Platter::new(site, scenario.clone(), evidence.clone()));
        let platters = sites.clone().map(platter).collect();
        let mut world = Self { sim, scenario, evidence, clusters: Vec::new(), platters };
        world.clusters = try_join_all(sites.map(|site| world.launch(site))).await?;
        for (site, cluster) in world.clusters.iter().enumerate() {
            for earlier in &world.clusters[..site] {
                world.sim.between(cluster, earlier).round_trip(world.scenario.round_trip);
            }
        }
        Ok(world)
    }

    pub fn sites(&self) -> std::ops::Range<usize> {
        0..self.clusters.len()
    }

    /// Every site's copy of every tree.
    pub fn places(&self) -> impl Iterator<Item = Place> + use<> {
        let trees = self.scenario.trees.len();
        self.sites().flat_map(move |site| (0..trees).map(move |tree| Place { site, tree }))
    }

    /// The way to a tree through its site's client, which no fault kills or skews.
    pub fn door(&self, place: Place) -> Door<'_> {
        self.door_from(None, place)
    }

    /// The same, or the way from a running silo.
    pub fn door_from(&self, silo: Option<SiloId>, place: Place) -> Door<'_> {
        let cluster = &self.clusters[place.site];
        let (node, skew) = match silo {
            Some(silo) => (cluster.on(silo), self.scenario.faults.skew()),
            None => (cluster.client(), Duration::ZERO),
        };
        let tree = Tree::open(&node, &self.scenario.trees[place.tree].name);
        Door { world: self, place, tree: tree.expect("the node has trees"), node, skew }
    }

    async fn launch(&self, site: usize) -> Result<Cluster> {
        let (scenario, evidence) = (self.scenario.clone(), self.evidence.clone());
        let platters = self.platters.clone();
        let cluster = self.sim.cluster().name(SITE_NAMES[site]).silos(scenario.silos[site]);
        cluster
            .options(|options| options.clone_from(&scenario.silo))
            .storage(platters[site].clone())
            .serve(Link::serve)
            .each_node(move |silo, node| {
                let link = Link(node.links());
                let tap = Wiretap::new(link, scenario.clone(), evidence.clone(), platters.clone());
                install(&scenario, site, tap, silo)
            })
            .start()
            .await
    }
}

/// Trees that are not listed are copies made from backups. Their names begin as the original's.
fn install(scenario: &Arc<Scenario>, site: usize, tap: Wiretap, silo: SiloBuilder) -> SiloBuilder {
    let originals = scenario.clone();
    let mode_of = move |name: &str| {
        Some(originals.trees.iter().find(|tree| name.starts_with(&tree.name))?.options.mode)
    };
    let mut trees = Trees::new(SITE_NAMES[site]).resolver(Arc::new(mode_of));
    for tree in &scenario.trees {
        trees = trees.tree(&tree.name, tree.options.clone());
    }
    let peers = (0..scenario.silos.len()).filter(|peer| *peer != site).map(|peer| SITE_NAMES[peer]);
    let mut replication = Replication::builder(trees)
        .peers(peers)
        .transport(tap)
        .options(|options| options.clone_from(&scenario.replication));
    for tree in scenario.trees.iter().filter(|tree| tree.is_replicated) {
        replication = replication.enrol(&tree.name);
    }
    replication.build().expect("the scenario's options are valid").install(silo)
}

/// One tree, as reached from one node.
pub(crate) struct Door<'a> {
    pub world: &'a World,
    pub place: Place,
    pub node: Client,
    pub tree: Tree,
    /// How far off the node's clock can be.
    pub skew: Duration,
}

impl Door<'_> {
    pub fn plan(&self) -> &crate::scenario::TreePlan {
        &self.world.scenario.trees[self.place.tree]
    }

    pub fn replicator(&self) -> grainery_replication::Result<Replicator> {
        Replicator::new(&self.node)
    }
}
