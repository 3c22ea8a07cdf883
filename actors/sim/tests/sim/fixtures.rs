use std::{sync::Arc, time::Duration};

use grainery::{Context, Grain, Persistent, Result, Schedule};
use grainery_sim::{Cluster, SiloId, Sim};
use parking_lot::Mutex;

pub const SECOND: Duration = Duration::from_secs(1);
pub const MINUTE: Duration = Duration::from_secs(60);

#[derive(Clone, Default)]
pub struct Diary(Arc<Mutex<Vec<String>>>);

impl Diary {
    pub fn write(&self, line: impl Into<String>) {
        self.0.lock().push(line.into());
    }

    pub fn read(&self) -> Vec<String> {
        self.0.lock().clone()
    }
}

#[derive(Grain)]
#[grain(name = "counter", key = String)]
pub struct Counter {
    ctx: Context<Self>,
    count: Persistent<u64>,
    #[inject]
    diary: Diary,
}

#[grainery::methods]
impl Counter {
    pub async fn add(&mut self, n: u64) -> Result<u64> {
        self.count.update(|count| *count += n).await?;
        Ok(*self.count)
    }

    pub async fn raise_to(&mut self, n: u64) -> Result<()> {
        self.count.update(|count| *count = n.max(*count)).await
    }

    pub fn get(&self) -> u64 {
        *self.count
    }

    pub async fn nap(&mut self, time: Duration) {
        tokio::time::sleep(time).await;
        self.diary.write("woke");
    }

    pub async fn nap_then_ask(&mut self, other: String) -> Result<u64> {
        tokio::time::sleep(SECOND).await;
        self.ctx.grain::<Counter>(other).get().await
    }

    pub fn explode(&mut self) {
        panic!("boom");
    }

    pub async fn arm(&mut self, timer: Duration, reminder: Duration) -> Result<()> {
        self.ctx.timer(Schedule::every(timer), Self::tick);
        self.ctx.remind("ring", Schedule::every(reminder)).await
    }

    async fn tick(&mut self) -> Result<()> {
        self.diary.write("tick");
        Ok(())
    }

    #[reminder]
    async fn ring(&mut self) -> Result<()> {
        self.diary.write("ring");
        Ok(())
    }

    #[on_deactivate]
    async fn closing(&mut self) -> Result<()> {
        self.diary.write("closed");
        Ok(())
    }
}

pub async fn counters(sim: &Sim, silos: usize) -> Result<Cluster> {
    sim.cluster().silos(silos).grain::<Counter>().service(Diary::default()).start().await
}

pub fn diary(cluster: &Cluster) -> Vec<String> {
    cluster.client().service::<Diary>().unwrap().read()
}

/// Three silos, and a counter at 5 with the silo that hosts it.
pub async fn counter_at_five(sim: &Sim) -> Result<(Cluster, CounterRef, SiloId)> {
    let cluster = counters(sim, 3).await?;
    let counter = cluster.grain::<Counter>("visits");
    counter.add(5).await?;
    let home = cluster.silo_of(&counter).unwrap();
    Ok((cluster, counter, home))
}

pub fn other_than(silo: SiloId, cluster: &Cluster) -> SiloId {
    cluster.silos().into_iter().find(|other| *other != silo).unwrap()
}

/// Raises three counters step by step under chaos, and checks that no acknowledged step is lost.
pub async fn climb_under_chaos(sim: Sim) -> Result<()> {
    let cluster = counters(&sim, 3).await?;
    let climb = async |key: &str| {
        let (counter, mut acknowledged) = (cluster.grain::<Counter>(key), 0);
        for step in 1..=10 {
            if counter.raise_to(step).await.is_ok() {
                acknowledged = step;
            }
            sim.advance(2 * SECOND).await;
        }
        (counter, acknowledged)
    };
    let workload = futures::future::join_all(["a", "b", "c"].map(&climb));
    for (counter, acknowledged) in sim.chaos().faults(8).over(30 * SECOND).during(workload).await? {
        assert!(counter.get().await? >= acknowledged);
    }
    Ok(())
}

/// Runs one ignored test of this binary in a process of its own, and gives what it printed.
pub fn child(test: &str, settings: &[(&str, &str)]) -> (bool, String) {
    let output = std::process::Command::new(std::env::current_exe().unwrap())
        .args([test, "--exact", "--ignored", "--nocapture"])
        .env_remove("GRAINERY_SEED")
        .env_remove("GRAINERY_SEEDS")
        .envs(settings.iter().copied())
        .output()
        .unwrap();
    (output.status.success(), String::from_utf8([output.stdout, output.stderr].concat()).unwrap())
}
