//! A cluster of silos in one process.

mod builder;
mod grains;
mod life;
mod recovery;
mod silos;

use std::{fmt, sync::Arc};

use futures::future::AbortHandle;
use grainery_runtime::{Client, Ending, Result, Silo, storage::Storage};
use parking_lot::{MappedMutexGuard, Mutex, MutexGuard};

pub(crate) use self::life::Life;
use self::{builder::Blueprint, grains::Grains, life::Skew};
pub use self::{
    builder::{ClusterBuilder, Node},
    grains::Hold,
};
use crate::{
    Backup, Dice, Disk, Hosts, Links, SiloId, Sim, What,
    disk::Drive,
    net::{Handler, Lan},
};

/// Silos that share a network and storage, and a client that outlives them all.
///
/// A cluster runs until its test ends. Methods that take a grain accept a typed reference, as in
/// `&counter`, or a [`GrainId`](grainery_runtime::GrainId). Methods that take a [`SiloId`] panic
/// if it belongs to another cluster.
#[derive(Clone)]
pub struct Cluster(Arc<Shared>);

struct Shared {
    sim: Sim,
    index: usize,
    name: String,
    lan: Arc<Lan>,
    drive: Arc<Drive>,
    grains: Arc<Grains>,
    dice: Mutex<Dice>,
    /// Taken when the run ends, since a user's closures in it may hold the cluster.
    blueprint: Mutex<Option<Arc<Blueprint>>>,
    /// By number, so the client's comes first.
    machines: Mutex<Vec<Machine>>,
}

/// What outlasts the restarts of a silo.
#[derive(Default)]
struct Machine {
    /// The latest run that finished starting.
    silo: Option<Arc<Silo>>,
    /// The latest run that began to start.
    life: Option<Arc<Life>>,
    starting: Option<AbortHandle>,
    intent: Intent,
    paused: bool,
    skew: Skew,
}

/// What the test last asked of a silo.
#[derive(Clone, Copy, Default, PartialEq)]
enum Intent {
    #[default]
    Run,
    Die,
    Retire,
}

impl Machine {
    fn running(&self) -> Option<Arc<Silo>> {
        self.silo.clone().filter(|silo| silo.ending().is_none())
    }
}

impl Cluster {
    fn new(
        sim: Sim,
        index: usize,
        name: String,
        storage: Option<Arc<dyn Storage>>,
        blueprint: Blueprint,
    ) -> Result<Self> {
        let providers = [storage].into_iter().chain(blueprint.named_storage.iter().map(|_| None));
        let cluster = Self(Arc::new(Shared {
            index,
            name,
            lan: Lan::new(sim.network().clone()),
            drive: Drive::open(&sim, Hosts::cluster(index), providers.collect())?,
            grains: Arc::default(),
            dice: sim.dice().into(),
            blueprint: Some(Arc::new(blueprint)).into(),
            machines: vec![Machine::default()].into(),
            sim,
        }));
        cluster.0.sim.adopt(cluster.clone());
        Ok(cluster)
    }

    /// The cluster's name.
    pub fn name(&self) -> &str {
        &self.0.name
    }

    /// The client, which hosts no grains and outlives every silo.
    pub fn client(&self) -> Client {
        self.on(self.client_id())
    }

    /// The client's place on the network, for faults between it and the silos.
    pub fn client_id(&self) -> SiloId {
        SiloId::client_of(self.0.index)
    }

    /// The client's way to other clusters.
    pub fn links(&self) -> Links {
        self.client().service().expect("every node is given its links")
    }

    /// The silos that are running or paused.
    pub fn silos(&self) -> Vec<SiloId> {
        self.all_running().into_iter().map(|(id, _)| id).collect()
    }

    /// The silo's own client, whose calls start from that silo. It ends with that run of the silo.
    pub fn on(&self, silo: SiloId) -> Client {
        let latest = self.machine(silo).silo.clone();
        Client::clone(&latest.unwrap_or_else(|| panic!("{silo} has never started")))
    }

    /// How the silo's latest run ended, if it has.
    pub fn ending(&self, silo: SiloId) -> Option<Ending> {
        self.machine(silo).silo.as_ref()?.ending()
    }

    /// Where storage faults are injected.
    pub fn disk(&self) -> Disk {
        Disk::new(self.0.drive.clone())
    }

    /// The default provider itself, with no faults or delays.
    pub fn storage(&self) -> Arc<dyn Storage> {
        self.0.drive.provider(0)
    }

    /// Copies what the cluster has stored. On virtual time the copy is of one instant.
    pub async fn backup(&self) -> Result<Backup> {
        Ok(self.0.drive.backup().await?)
    }

    /// Kills every silo, puts the backup in place of what was stored, and starts them again.
    pub async fn restore(&self, backup: &Backup) -> Result<()> {
        self.power_cut();
        self.record(None, What::Fault(format!("{} is replaced by {backup:?}", self.disk())));
        self.0.drive.replace(backup.clone());
        self.start_all().await
    }

    /// Kills every silo, and starts them again with nothing stored.
    pub async fn lose_disk(&self) -> Result<()> {
        self.restore(&Backup::default()).await
    }

    pub(crate) fn handler(&self) -> Option<Handler> {
        self.0.blueprint.lock().as_ref()?.handler.clone()
    }

    pub(crate) fn running(&self, silo: SiloId) -> Option<Arc<Silo>> {
        self.machine(silo).running()
    }

    pub(crate) fn has_disk_work(&self) -> bool {
        self.0.drive.is_busy()
    }

    /// Whether the test is keeping some work from finishing.
    pub(crate) fn is_held_up(&self) -> bool {
        let paused = self.0.machines.lock().iter().any(|machine| machine.paused);
        paused || self.0.grains.any_held() || self.0.drive.is_stalled()
    }

    /// Ends every node, and lets go of all that could keep the cluster alive.
    pub(crate) fn dismantle(&self) {
        self.hosts_where(|_| true).into_iter().for_each(|host| _ = self.end(host));
        let _blueprint = self.0.blueprint.lock().take();
        let _machines: Vec<_> = self.0.machines.lock().iter_mut().map(std::mem::take).collect();
    }

    fn all_running(&self) -> Vec<(SiloId, Arc<Silo>)> {
        let machines = self.0.machines.lock();
        let silos = machines.iter().enumerate().skip(1);
        silos.filter_map(|(number, machine)| Some((self.id(number), machine.running()?))).collect()
    }

    /// The client and silos that pass a test.
    fn hosts_where(&self, test: impl Fn(&Machine) -> bool) -> Vec<SiloId> {
        let machines = self.0.machines.lock();
        (0..machines.len()).filter(|&n| test(&machines[n])).map(|n| self.id(n)).collect()
    }

    fn silos_where(&self, test: impl Fn(&Machine) -> bool) -> Vec<SiloId> {
        self.hosts_where(test).into_iter().filter(|host| !host.is_client()).collect()
    }

    fn id(&self, number: usize) -> SiloId {
        SiloId { cluster: self.0.index, number }
    }

    fn machine(&self, silo: SiloId) -> MappedMutexGuard<'_, Machine> {
        assert!(silo.cluster == self.0.index, "{silo:?} is not part of {:?}", self.0.name);
        MutexGuard::map(self.0.machines.lock(), |machines| &mut machines[silo.number])
    }

    fn record(&self, host: impl Into<Option<SiloId>>, what: What) {
        self.0.sim.record(host, what);
    }
}

impl fmt::Debug for Cluster {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Cluster").field("name", &self.0.name).finish_non_exhaustive()
    }
}
