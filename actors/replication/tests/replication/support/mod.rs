mod logs;
mod policy;
mod tap;

pub use std::time::Duration;

use bytes::Bytes;
use futures::TryStreamExt;
pub use grainery_replication::{sim::*, *};
pub use grainery_sim::{self as sim, Sim};
use grainery_tree::model::Chunk;
pub use grainery_tree::{KeyRange, Mode, Tree, TreeError, TreeOptions, Value, WalState, Write};

pub use self::{
    logs::Logs,
    policy::{Mood, ScriptedPolicy},
    tap::{Call, Fate, Tap},
};

pub type Outcome<T = ()> = std::result::Result<T, Box<dyn std::error::Error>>;

/// The tree that most tests use.
pub const T: &str = "t";
pub const MS: Duration = Duration::from_millis(1);
pub const SECOND: Duration = Duration::from_secs(1);
pub const MINUTE: Duration = Duration::from_secs(60);
pub const HOUR: Duration = Duration::from_secs(3600);
pub const MODES: [Mode; 3] = [Mode::Lww, Mode::OrSet, Mode::PnCounter];

/// Small leaves, so that a few keys make many chunks.
pub fn small(mode: Mode) -> TreeOptions {
    TreeOptions { leaf_bytes: 256, ..TreeOptions::new(mode) }
}

/// A small log too, so that a peer soon falls off it.
pub fn forgetful(mode: Mode) -> TreeOptions {
    TreeOptions { wal_max_bytes: 4096, ..small(mode) }
}

pub fn linked<const N: usize>(sim: &Sim, names: [&str; N], tree: TreeOptions) -> SitesBuilder {
    Sites::builder(sim, names).tree(T, tree).options(|options| options.snapshot_chunk_bytes = 512)
}

pub fn pair(sim: &Sim) -> SitesBuilder {
    linked(sim, ["a", "b"], small(Mode::Lww))
}

/// Sites whose pushes all fail, so that only bootstraps move data, until the tap is told otherwise.
pub async fn unshipped(sites: SitesBuilder) -> Outcome<(Sites, Tap)> {
    let tap = Tap::default();
    tap.on_push(|_| Fate::Fail);
    Ok((sites.configure_with_link(tap.everywhere()).start().await?, tap))
}

pub fn trio(sim: &Sim, tree: TreeOptions) -> SitesBuilder {
    linked(sim, ["a", "b", "c"], tree)
}

/// Unshipped sites that notice at once when [`Tap::carry`] opens a route.
pub async fn staged(sites: SitesBuilder) -> Outcome<(Sites, Tap)> {
    unshipped(sites.options(|options| options.ship_backoff_max = SECOND)).await
}

/// Site b, empty, has staged three chunks of site a's 200 keys.
pub async fn mid_drain(sim: &Sim, sites: SitesBuilder) -> Outcome<(Sites, Tap)> {
    let (sites, tap) = unshipped(sites).await?;
    load(&sites.t("a"), 0..200).await?;
    tap.allow_chunks(3);
    sites.replicator("b").bootstrap(T, "a").await?;
    sim.advance(SECOND).await;
    Ok((sites, tap))
}

/// Lets a held bootstrap of site b run to its end.
pub async fn finish(sites: &Sites, tap: &Tap) -> Result<BootstrapStatus> {
    tap.allow_all_chunks();
    sites.replicator("b").wait_for_bootstrap(T).await
}

/// The write that makes a key present, in any mode.
pub fn insert(mode: Mode, key: &str) -> Write {
    match mode {
        Mode::Lww => Write::put(key, "x"),
        Mode::OrSet => Write::add(key, "x"),
        Mode::PnCounter => Write::increment(key, 1),
    }
}

/// The keys that a reader sees, without [`outrun_log`]'s padding.
pub async fn keys_of(tree: &Tree) -> Outcome<Vec<String>> {
    let keys = contents(tree).await?.into_iter().map(|(key, _)| key);
    let keys = keys.map(|key| String::from_utf8_lossy(&key).into_owned());
    Ok(keys.filter(|key| !key.starts_with('~')).collect())
}

/// What a tree stores, whether or not readers see it.
#[derive(Debug, Default, PartialEq)]
pub struct Stored {
    pub rows: usize,
    pub prepares: usize,
}

pub async fn stored(tree: &Tree) -> Outcome<Stored> {
    let (replica, mut stored) = (tree.replica(), Stored::default());
    let export = replica.open_export(Default::default()).await?;
    let mut chunks = replica.export(export.id, Bytes::new(), 1 << 20);
    while let Some(chunk) = chunks.try_next().await? {
        let chunk = Chunk::decode(&chunk)?;
        stored.rows += chunk.rows().count();
        stored.prepares += chunk.prepared.len();
    }
    replica.close_export(export.id).await?;
    Ok(stored)
}

pub fn key(n: usize) -> String {
    format!("key {n:05}")
}

pub async fn load(tree: &Tree, keys: std::ops::Range<usize>) -> Outcome {
    Ok(tree.put_many(keys.map(|n| (key(n), format!("value {n}")))).await?)
}

pub async fn text(tree: &Tree, key: &str) -> Outcome<Option<String>> {
    Ok(tree.get(key).await?.map(|value| String::from_utf8_lossy(&value).into_owned()))
}

pub async fn contents(tree: &Tree) -> Outcome<Vec<(Bytes, Value)>> {
    Ok(tree.scan(..).map_ok(|entry| (entry.key, entry.value)).try_collect().await?)
}

/// Writes until a forgetful tree's log has lost all that it holds now.
pub async fn outrun_log(tree: &Tree) -> Outcome {
    let now = tree.stats().await?.vector;
    let padding = format!("~{:200}", "");
    while !tree.stats().await?.floor.covers(&now) {
        tree.write(vec![insert(tree.mode(), &padding); 10]).await?;
        tree.checkpoint().await?;
    }
    Ok(())
}

pub trait Scenario {
    fn t(&self, site: &str) -> Tree;
    fn cut(&self, sim: &Sim, one: &str, other: &str);
    async fn status(&self, site: &str) -> Outcome<TreeStatus>;
    async fn peer(&self, site: &str, peer: &str) -> Outcome<PeerStatus>;
    async fn seed(&self, site: &str, from: &str) -> Result<BootstrapStatus>;
    async fn agree(&self) -> Outcome<Vec<(Bytes, Value)>>;
    fn metric(&self, site: &str, name: &str) -> f64;
}

impl Scenario for Sites {
    fn t(&self, site: &str) -> Tree {
        self.tree(site, T)
    }

    fn cut(&self, sim: &Sim, one: &str, other: &str) {
        sim.partition(&self.cluster(one), &self.cluster(other));
    }

    async fn status(&self, site: &str) -> Outcome<TreeStatus> {
        Ok(self.replicator(site).status(T).await?)
    }

    async fn peer(&self, site: &str, peer: &str) -> Outcome<PeerStatus> {
        let peers = self.status(site).await?.peers;
        Ok(peers.into_iter().find(|status| status.site == peer).ok_or("no such peer")?)
    }

    /// Bootstraps, and waits for the end.
    async fn seed(&self, site: &str, from: &str) -> Result<BootstrapStatus> {
        self.replicator(site).bootstrap(T, from).await?;
        self.replicator(site).wait_for_bootstrap(T).await
    }

    /// Waits for convergence, and returns what every site then reads.
    async fn agree(&self) -> Outcome<Vec<(Bytes, Value)>> {
        self.converge(10 * MINUTE).await?;
        let names = self.names();
        let first = contents(&self.t(&names[0])).await?;
        for site in &names[1..] {
            assert_eq!(contents(&self.t(site)).await?, first, "site {site} differs");
        }
        Ok(first)
    }

    /// The sum of a metric's series over a site's silos.
    fn metric(&self, site: &str, name: &str) -> f64 {
        let cluster = self.cluster(site);
        let series = format!("orleans_lattice_replication_{name}{{");
        let pages: String =
            cluster.silos().into_iter().map(|silo| cluster.on(silo).metrics().encode()).collect();
        let lines = pages.lines().filter(|line| line.starts_with(&series));
        lines.map(|line| line.rsplit(' ').next().unwrap().parse::<f64>().unwrap()).sum()
    }
}
