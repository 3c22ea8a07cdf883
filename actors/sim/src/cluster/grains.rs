//! Driving grains: finding, deactivating, moving and holding them.

use std::{collections::BTreeMap, sync::Arc};

use futures::future::join_all;
use grainery_runtime::{Error, Fault, Grain, GrainId, IntoKey, Result, Silo, observe::Point};
use parking_lot::Mutex;
use tokio::sync::{mpsc, oneshot};

use super::Cluster;
use crate::{SiloId, What};

/// What a cluster knows of its grains, across restarts.
#[derive(Default)]
pub(super) struct Grains {
    activations: Mutex<BTreeMap<GrainId, u64>>,
    traps: Mutex<Vec<Trap>>,
    /// Each grain that is being held has a clone.
    holding: Arc<()>,
}

struct Trap {
    grain: GrainId,
    point: Point,
    reached: oneshot::Sender<SiloId>,
    gate: mpsc::Sender<()>,
}

/// Holds a grain at a point in its life until this is released or dropped.
#[must_use = "dropping a hold releases the grain"]
pub struct Hold {
    reached: futures::future::Shared<oneshot::Receiver<SiloId>>,
    _gate: mpsc::Receiver<()>,
}

impl Hold {
    /// Waits until the grain is being held, and says on which silo.
    pub async fn reached(&self) -> SiloId {
        self.reached.clone().await.expect("a hold's trap lasts as long as its cluster")
    }

    /// Lets the grain go on.
    pub fn release(self) {}
}

impl Grains {
    pub(super) fn count_activation(&self, grain: &GrainId) {
        *self.activations.lock().entry(grain.clone()).or_default() += 1;
    }

    /// If a hold awaits this grain here, gives the wait for its release.
    pub(super) fn arrive(
        &self,
        silo: SiloId,
        grain: &GrainId,
        point: Point,
    ) -> Option<impl Future<Output = ()> + use<>> {
        let mut traps = self.traps.lock();
        traps.retain(|trap| !trap.gate.is_closed());
        let index = traps.iter().position(|trap| trap.point == point && trap.grain == *grain)?;
        let Trap { reached, gate, .. } = traps.remove(index);
        reached.send(silo).ok()?;
        let holding = self.holding.clone();
        Some(async move {
            gate.closed().await;
            drop(holding);
        })
    }

    pub(super) fn any_held(&self) -> bool {
        Arc::strong_count(&self.holding) > 1
    }
}

impl Cluster {
    /// A reference to a grain, through the cluster's client.
    pub fn grain<G: Grain>(&self, key: impl IntoKey<G::Key>) -> G::Ref {
        self.client().grain::<G>(key)
    }

    /// The silo on which a grain is active. Asking does not activate it.
    pub fn silo_of(&self, grain: impl Into<GrainId>) -> Option<SiloId> {
        self.silos_of(grain).first().copied()
    }

    /// Every silo on which a grain is active: several for a stateless worker or a duplicate.
    pub fn silos_of(&self, grain: impl Into<GrainId>) -> Vec<SiloId> {
        let grain = grain.into();
        let hosts = self.all_running().into_iter().filter(|(_, silo)| silo.hosts(&grain));
        hosts.map(|(id, _)| id).collect()
    }

    /// How often a grain has been activated.
    pub fn activations(&self, grain: impl Into<GrainId>) -> u64 {
        self.0.grains.activations.lock().get(&grain.into()).copied().unwrap_or_default()
    }

    /// The grains that are active now, in order.
    pub fn active(&self) -> Vec<GrainId> {
        let silos = self.all_running();
        let mut grains: Vec<_> = silos.iter().flat_map(|(_, silo)| silo.activations()).collect();
        grains.sort();
        grains
    }

    /// Deactivates a grain, and waits until its hook has run.
    pub async fn deactivate(&self, grain: impl Into<GrainId>) -> Result<()> {
        self.client().deactivate(&grain.into()).await
    }

    /// Deactivates every grain, and waits until their hooks have run.
    pub async fn deactivate_all(&self) {
        join_all(self.all_running().iter().map(|(_, silo)| silo.deactivate_all())).await;
    }

    /// Moves a grain to a silo.
    pub async fn move_to(&self, grain: impl Into<GrainId>, silo: SiloId) -> Result<()> {
        let node = self.needed(silo)?.id();
        self.client().move_grain(&grain.into(), &node).await
    }

    /// Activates a grain on `silo` as well, behind the directory's back. Calls made
    /// [`on`](Self::on) that silo reach the duplicate.
    pub async fn duplicate(&self, grain: impl Into<GrainId>, silo: SiloId) -> Result<()> {
        let grain = grain.into();
        self.record(silo, What::Fault(format!("{grain} gets a duplicate activation")));
        self.needed(silo)?.force_activation(&grain).await
    }

    /// Holds a grain the next time it reaches `point`, so that a test can stage a race.
    pub fn hold(&self, grain: impl Into<GrainId>, point: Point) -> Hold {
        let (reached, arrival) = oneshot::channel();
        let (gate, _gate) = mpsc::channel(1);
        self.0.grains.traps.lock().push(Trap { grain: grain.into(), point, reached, gate });
        Hold { reached: futures::FutureExt::shared(arrival), _gate }
    }

    fn needed(&self, silo: SiloId) -> Result<Arc<Silo>> {
        self.running(silo).ok_or(Error::NotRun(Fault::Unreachable))
    }
}
