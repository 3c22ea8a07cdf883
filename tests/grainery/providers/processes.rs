//! Three silo processes on PostgreSQL and TLS, with default settings. A client calls their grains,
//! and writes to trees that they share with a second site.

use std::{
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::SeqCst},
    },
    time::Duration,
};

use futures::future::try_join_all;
use grainery::{
    Error, GrainId, Silo,
    replication::{Phase, Replicator, grains},
};
use tempfile::{TempDir, tempdir};
use tokio::{task::JoinSet, time::sleep};

use super::support::{
    database::Database,
    load::{Archive, Load, Writer},
    plan::{self, Ledger, Plan, RECORDS},
    site::{Site, until},
};

const LEDGERS: u64 = 24;

/// A caller for each ledger, which checks every reply against those before it.
struct Ledgers {
    callers: JoinSet<()>,
    acknowledged: Arc<Vec<AtomicU64>>,
    failed: Arc<AtomicU64>,
}

impl Ledgers {
    fn start(client: &Silo) -> Self {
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
                    sleep(Duration::from_millis(20)).await;
                }
            }
        };
        Self { callers: (0..LEDGERS).map(caller).collect(), acknowledged, failed }
    }

    /// Waits until every ledger has taken more entries, and says how long that took.
    async fn progress(&mut self) -> Duration {
        let counts = || self.acknowledged.iter().map(|count| count.load(SeqCst));
        let before: Vec<_> = counts().collect();
        until("every ledger to answer", async || {
            self.callers.try_join_next().transpose().unwrap();
            counts().zip(&before).all(|(now, before)| now >= before + 2)
        })
        .await
    }
}

struct Deployment {
    ledgers: Ledgers,
    load: Load,
    client: Silo,
    cluster: Site,
    _peer: (Site, TempDir),
    database: Database,
}

impl Deployment {
    async fn start() -> Self {
        plan::serve_if_child().await;
        let (database, directory, [a, b]) = (Database::start(), tempdir().unwrap(), Plan::pair());
        let (cluster, client) = Site::on_postgres(a, &database).await;
        let peer = Site::on_disk(b, directory.path().into()).await;
        let load = Load::start([&cluster, &peer], &Writer::small(20)).await;

        let ledgers: Vec<_> = (0..LEDGERS).map(|key| client.grain::<Ledger>(key)).collect();
        let hosts = try_join_all(ledgers.iter().map(|ledger| ledger.location())).await.unwrap();
        assert!(hosts.iter().any(|host| *host != hosts[0]), "the ledgers are spread out");
        let ledgers = Ledgers::start(&client);
        Self { ledgers, load, client, cluster, _peer: (peer, directory), database }
    }

    /// Puts a ledger and the log of the records on one silo, and returns its number.
    async fn victim(&mut self) -> usize {
        let host = self.client.grain::<Ledger>(0_u64).location().await.unwrap();
        let log = GrainId { kind: "tree.wal".into(), key: RECORDS.into() };
        self.client.move_grain(&log, &host).await.unwrap();
        self.goes_on(None).await;
        self.cluster.silo_at(&host)
    }

    async fn goes_on(&mut self, after: Option<&str>) {
        let (grains, trees) = tokio::join!(self.ledgers.progress(), self.load.progresses());
        if let Some(event) = after {
            println!("after {event}, grains answered in {grains:.2?} and trees in {trees:.2?}");
        }
    }

    async fn ends_well(mut self) {
        self.goes_on(None).await;
        self.load.converges().await;
    }
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "starts PostgreSQL"]
async fn postgres_cluster_survives_a_kill() {
    let mut it = Deployment::start().await;
    for _ in 0..3 {
        let victim = it.victim().await;
        it.cluster.silo(victim).kill();
        it.goes_on(Some("a kill")).await;
        it.cluster.restart(victim).await;
    }
    it.ends_well().await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "starts PostgreSQL"]
async fn postgres_cluster_survives_a_frozen_silo_that_wakes() {
    let mut it = Deployment::start().await;
    let victim = it.victim().await;
    it.cluster.silo(victim).signal("STOP");
    it.goes_on(Some("a freeze")).await;
    assert_eq!(it.client.members().len(), 2);

    it.cluster.silo(victim).signal("CONT");
    assert_eq!(it.cluster.silo(victim).heard().await.unwrap(), "Evicted");
    it.goes_on(None).await;
    it.cluster.restart(victim).await;
    it.ends_well().await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "starts PostgreSQL"]
async fn postgres_cluster_fails_no_call_in_a_rolling_restart() {
    let mut it = Deployment::start().await;
    for silo in (0..3).cycle().take(6) {
        it.cluster.stop(silo).await;
        it.cluster.restart(silo).await;
        it.goes_on(None).await;
    }
    assert_eq!((it.ledgers.failed.load(SeqCst), it.load.errors()), (0, [].into()));
    it.ends_well().await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "starts PostgreSQL"]
async fn postgres_cluster_survives_a_crash_of_the_database() {
    let mut it = Deployment::start().await;
    let members = it.client.members();
    // The second outage outlasts the silos' leases.
    for outage in [0, 7] {
        it.database.crash();
        sleep(Duration::from_secs(outage)).await;
        it.database.resume();
        it.goes_on(Some("PostgreSQL's return")).await;
    }
    assert_eq!(it.client.members(), members);
    it.ends_well().await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "starts PostgreSQL"]
async fn postgres_cluster_finishes_a_bootstrap_whose_coordinator_is_killed() {
    plan::serve_if_child().await;
    let (database, directory, [a, mut b]) = (Database::start(), tempdir().unwrap(), Plan::pair());
    b.snapshot_bytes_per_second = (1 << 20).try_into().ok();
    let mut source = Site::on_disk(b, directory.path().into()).await;
    let archive = Archive::write(&source.connect().await, 20_000).await;
    source.stop(0).await;

    let (mut cluster, client) = Site::on_postgres(a, &database).await;
    let (host, replicator) = (client.members().remove(0), Replicator::new(&client).unwrap());
    client.move_grain(&grains::coordinator(RECORDS), &host).await.unwrap();
    source.restart(0).await;
    let status = async || replicator.bootstrap_status(RECORDS).await.unwrap();
    until("the drain to begin", async || status().await.progress.rows > 0).await;
    let victim = cluster.silo_at(&host);
    cluster.silo(victim).kill();

    // Asking the coordinator would revive it, which the cluster must do by itself.
    let connection = cluster.connect().await;
    let took = until("the records", async || archive.is_on(&connection).await).await;
    let status = replicator.wait_for_bootstrap(RECORDS).await.unwrap();
    println!("it finished {took:.2?} after the kill, from row {:?}", status.resumed_at_row);
    assert_eq!(status.phase, Phase::LiveIncremental);
    assert!(status.resumed_at_row.is_some_and(|row| row > 0));
}
