//! Three silo processes on PostgreSQL and TLS, with default settings, under load from a client.

use std::{
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::SeqCst},
    },
    time::Duration,
};

use futures::future::try_join_all;
use grainery::{Error, Grain, Persistent, Result, Silo, SiloBuilder};
use tokio::{task::JoinSet, time::sleep};

use super::support::site::{self, Site, until};

const LEDGERS: u64 = 24;

#[derive(Grain)]
#[grain(name = "ledger", key = u64)]
struct Ledger {
    entries: Persistent<u64>,
}

#[grainery::methods]
impl Ledger {
    /// Returns how many entries there were before.
    pub async fn record(&mut self) -> Result<u64> {
        self.entries.update(|entries| std::mem::replace(entries, *entries + 1)).await
    }
}

fn install(builder: SiloBuilder) -> SiloBuilder {
    builder.grain::<Ledger>()
}

/// A caller for each ledger, which checks every reply against those before it.
struct Load {
    callers: JoinSet<()>,
    acknowledged: Arc<Vec<AtomicU64>>,
    failed: Arc<AtomicU64>,
}

impl Load {
    async fn start(client: &Silo) -> Self {
        let acknowledged = Arc::new((0..LEDGERS).map(|_| AtomicU64::new(0)).collect::<Vec<_>>());
        let failed = Arc::new(AtomicU64::new(0));
        let caller = |key: u64| {
            let (ledger, acknowledged) = (client.grain::<Ledger>(key), acknowledged.clone());
            let failed = failed.clone();
            async move {
                let (mut least, mut most) = (0, 0);
                loop {
                    match ledger.record().await {
                        Ok(found) => {
                            assert!(found >= least, "ledger {key} lost an entry");
                            assert!(found <= most, "ledger {key} recorded a call twice");
                            (least, most) = (found + 1, found + 1);
                            acknowledged[key as usize].fetch_add(1, SeqCst);
                        }
                        Err(error) => {
                            most += u64::from(matches!(error, Error::MaybeRan(_)));
                            failed.fetch_add(1, SeqCst);
                        }
                    }
                    sleep(Duration::from_millis(2)).await;
                }
            }
        };
        let mut load = Self { callers: (0..LEDGERS).map(caller).collect(), acknowledged, failed };
        load.progresses().await;
        load
    }

    /// Waits until every ledger has taken more entries, and says how long that took.
    async fn progresses(&mut self) -> Duration {
        let counts = || self.acknowledged.iter().map(|count| count.load(SeqCst));
        let before: Vec<_> = counts().collect();
        until("every ledger to answer", async || {
            self.callers.try_join_next().transpose().unwrap();
            counts().zip(&before).all(|(now, before)| now >= before + 3)
        })
        .await
    }
}

async fn start() -> (Site, Silo, Load) {
    site::serve_if_child(async |builder, _| install(builder)).await;
    let site = Site::start("ledgers", 3).await;
    let client = site.client(install).await;
    let load = Load::start(&client).await;
    let ledgers: Vec<_> = (0..LEDGERS).map(|key| client.grain::<Ledger>(key)).collect();
    let hosts = try_join_all(ledgers.iter().map(|ledger| ledger.location())).await.unwrap();
    assert!(hosts.iter().any(|host| *host != hosts[0]), "the ledgers are spread out");
    (site, client, load)
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "starts PostgreSQL"]
async fn postgres_cluster_survives_a_kill() {
    let (mut site, client, mut load) = start().await;
    for _ in 0..3 {
        let victim = site.silo_at(&client.grain::<Ledger>(0_u64).location().await.unwrap());
        site.silo(victim).kill();
        let failover = load.progresses().await;
        println!("a killed silo's grains answered again after {failover:.2?}");
        site.restart(victim).await;
        load.progresses().await;
    }
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "starts PostgreSQL"]
async fn postgres_cluster_survives_a_frozen_silo_that_wakes() {
    let (mut site, client, mut load) = start().await;
    let victim = site.silo_at(&client.grain::<Ledger>(0_u64).location().await.unwrap());
    site.silo(victim).signal("STOP");
    let failover = load.progresses().await;
    println!("a frozen silo's grains answered again after {failover:.2?}");
    assert_eq!(client.members().len(), 2);

    site.silo(victim).signal("CONT");
    assert_eq!(site.silo(victim).heard().await.unwrap(), "Evicted");
    load.progresses().await;
    site.restart(victim).await;
    load.progresses().await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "starts PostgreSQL"]
async fn postgres_cluster_fails_no_call_in_a_rolling_restart() {
    let (mut site, _client, mut load) = start().await;
    for silo in (0..3).cycle().take(6) {
        site.stop(silo).await;
        site.restart(silo).await;
        load.progresses().await;
    }
    assert_eq!(load.failed.load(SeqCst), 0);
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "starts PostgreSQL"]
async fn postgres_cluster_survives_a_crash_of_the_database() {
    let (site, client, mut load) = start().await;
    let members = client.members();
    // The second outage outlasts the silos' leases.
    for outage in [0, 7] {
        site.database.crash();
        sleep(Duration::from_secs(outage)).await;
        site.database.resume();
        let recovery = load.progresses().await;
        println!("grains answered again {recovery:.2?} after PostgreSQL");
    }
    assert_eq!(client.members(), members);
}
