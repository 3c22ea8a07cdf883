//! Grains and helpers that several tests share.

use std::{sync::Arc, time::Duration};

use grainery::{Context, DeactivationReason, Error, Fault, Grain, Persistent, Result};
use grainery_sim::{Cluster, ClusterBuilder, SiloId, Sim};
use parking_lot::Mutex;

pub const SECOND: Duration = Duration::from_secs(1);
pub const MINUTE: Duration = Duration::from_secs(60);
pub const HOUR: Duration = Duration::from_secs(3600);

/// What grains did, kept outside the cluster so that it survives any fault.
#[derive(Clone, Default)]
pub struct Log(Arc<Mutex<Vec<String>>>);

impl Log {
    pub fn add(&self, line: impl Into<String>) {
        self.0.lock().push(line.into());
    }

    pub fn lines(&self) -> Vec<String> {
        self.0.lock().clone()
    }

    pub fn count(&self, line: &str) -> usize {
        self.0.lock().iter().filter(|own| *own == line).count()
    }
}

#[derive(Grain)]
#[grain(name = "counter", key = String)]
pub struct Counter {
    ctx: Context<Self>,
    count: Persistent<u64>,
    #[inject]
    log: Log,
}

#[grainery::methods]
impl Counter {
    pub async fn add(&mut self, n: u64) -> Result<u64> {
        self.count.update(|count| *count += n).await?;
        Ok(*self.count)
    }

    pub fn get(&self) -> u64 {
        *self.count
    }

    pub async fn add_and_leave(&mut self) -> Result<u64> {
        self.ctx.deactivate();
        self.add(1).await
    }

    /// Logs the start and the end of a turn that takes this long.
    pub async fn work(&mut self, name: String, time: Duration) {
        self.log.add(format!("{name} began"));
        tokio::time::sleep(time).await;
        self.log.add(format!("{name} ended"));
    }

    pub fn note(&mut self, line: String) {
        self.log.add(line);
    }

    #[one_way]
    pub fn post(&mut self, line: String) {
        self.log.add(line);
    }

    pub fn stay(&mut self, time: Duration) {
        self.ctx.stay_active(time);
    }

    pub fn weigh(&mut self, bytes: usize) {
        self.ctx.set_weight(bytes);
    }

    #[on_deactivate]
    fn closing(&mut self, reason: DeactivationReason) {
        self.log.add(format!("{} left: {reason:?}", self.ctx.key()));
    }
}

pub fn builder(sim: &Sim, silos: usize, log: &Log) -> ClusterBuilder {
    sim.cluster().silos(silos).service(log.clone()).grain::<Counter>()
}

pub async fn counters(sim: &Sim, silos: usize) -> Result<(Cluster, Log)> {
    let log = Log::default();
    Ok((builder(sim, silos, &log).start().await?, log))
}

/// A counter that is active, its silo, and a reference to it from there.
pub async fn hosted(cluster: &Cluster, key: &str) -> Result<(SiloId, CounterRef)> {
    let counter = cluster.grain::<Counter>(key);
    counter.get().await?;
    let silo = cluster.silo_of(&counter).expect("it was just called");
    Ok((silo, cluster.on(silo).grain::<Counter>(key)))
}

pub fn others(cluster: &Cluster, silo: SiloId) -> Vec<SiloId> {
    cluster.silos().into_iter().filter(|other| *other != silo).collect()
}

pub fn not_run<T>(fault: Fault) -> Result<T> {
    Err(Error::NotRun(fault))
}

pub fn maybe_ran<T>(fault: Fault) -> Result<T> {
    Err(Error::MaybeRan(fault))
}
