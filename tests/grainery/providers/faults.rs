//! A site on sled that is killed, loses power or fills its disk, while it and its peer take writes.

use std::{collections::BTreeMap, fs, time::Duration};

use grainery::{grpc::Connection, tree::limits::MAX_VALUE_BYTES};
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;
use tempfile::tempdir;
use tokio::time::{Instant, timeout};

use super::support::{
    disk::Disk,
    load::{Archive, Load, Shape, Writer},
    plan::{self, Home, Moment, Plan, RECORDS},
    rounds,
    site::{Site, until},
};

const SMALL: &[Writer] = &Writer::small(10);
const LARGEST: &[Writer] =
    &[SMALL[0], SMALL[1], Writer::new(Shape::Atomic, MAX_VALUE_BYTES, 2, 500)];

/// The log holds what is written during a bootstrap, or one would follow another with no pause.
fn plans() -> [Plan; 2] {
    Plan::pair().map(|mut plan| {
        plan.log_bytes = Some(128 << 20);
        plan
    })
}

/// Kills a site at a random point within a chosen moment.
struct Marksman {
    random: ChaCha8Rng,
    /// How long each moment was last seen to take.
    spans: BTreeMap<Moment, Duration>,
}

impl Marksman {
    /// Returns the moment that it hit, since the one aimed at can end just before.
    async fn kill(&mut self, site: &mut Site, connection: &Connection, aim: Moment) -> Moment {
        let parse = |line: String| serde_json::from_str(&line).unwrap();
        let victim = site.silo(0);
        let mut now = None;
        while let Some(line) = victim.has_said() {
            now = Some(parse(line));
        }
        until(&format!("a chance at {aim:?}"), async || {
            if aim >= Moment::Drain && now != Some(aim) {
                _ = connection.tree(RECORDS).reseed("a", true, false).await;
            }
            while now != Some(aim) {
                now = Some(parse(victim.heard().await.expect("the site ended by itself")));
                if now == Some(Moment::Checkpoint) && aim != Moment::Checkpoint {
                    return false;
                }
            }
            let span = self.spans.entry(aim).or_insert(Duration::from_secs(5));
            let began = Instant::now();
            let Ok(next) = timeout(span.mul_f64(self.random.random()), victim.heard()).await else {
                *span = span.mul_f64(1.2);
                return true;
            };
            (now, *span) = (next.map(parse), began.elapsed());
            false
        })
        .await;
        victim.kill();
        let mut hit = aim;
        while let Some(line) = victim.heard().await {
            hit = parse(line);
        }
        hit
    }
}

/// Each round goes on from what the one before left. With a disk, each kill is a power cut.
async fn survive(writers: &[Writer], count: u64, disk: impl FnOnce() -> Option<Disk>) {
    plan::serve_if_child().await;
    let (directory, mut disk, [a, mut b]) = (tempdir().unwrap(), disk(), plans());
    b.narrate = true;
    let steady = Site::on_disk(a, directory.path().join("a")).await;
    let store = disk.as_ref().map_or(directory.path().join("b"), Disk::store);
    let mut victim = Site::on_disk(b, store).await;
    let connection = victim.connect().await;
    let archive = Archive::write(&connection, 5000).await;
    let mut load = Load::start([&steady, &victim], writers).await;

    let mut marksman = Marksman { random: ChaCha8Rng::seed_from_u64(count), spans: [].into() };
    let aims = [Moment::Writes, Moment::Checkpoint, Moment::Drain, Moment::Merge];
    let mut hits = BTreeMap::from(aims.map(|aim| (aim, 0)));
    for round in 0..rounds(count) {
        let rarest = *hits.iter().min_by_key(|(_, hits)| **hits).unwrap().0;
        *hits.entry(marksman.kill(&mut victim, &connection, rarest).await).or_default() += 1;
        if let Some(disk) = &mut disk {
            *disk = disk.copy();
            victim.home = Home::Directory(disk.store());
        }
        victim.restart(0).await;
        load.progresses().await;
        assert!(archive.is_on(&connection).await, "round {round} lost old records");
    }
    println!("struck during {hits:?}");
    assert!(hits.values().all(|&hits| hits > 0));
    load.converges().await;
    assert!(archive.is_on(&steady.connect().await).await);
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "takes minutes"]
async fn kills_with_small_values() {
    survive(SMALL, 160, || None).await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "takes minutes"]
async fn kills_with_the_largest_values() {
    survive(LARGEST, 40, || None).await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "mounts a loop image, as root"]
async fn power_cuts_with_small_values() {
    survive(SMALL, 32, || Some(Disk::format("1G"))).await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "mounts a loop image, as root"]
async fn power_cuts_with_the_largest_values() {
    survive(LARGEST, 20, || Some(Disk::format("2G"))).await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "mounts a loop image, as root"]
async fn a_full_disk_refuses_writes_until_space_returns() {
    plan::serve_if_child().await;
    let (directory, disk, [a, b]) = (tempdir().unwrap(), Disk::format("300M"), plans());
    let steady = Site::on_disk(a, directory.path().into()).await;
    let victim = Site::on_disk(b, disk.store()).await;
    let connection = victim.connect().await;
    let archive = Archive::write(&connection, 5000).await;
    let mut load = Load::start([&steady, &victim], SMALL).await;

    let refusals = |load: &Load| -> u64 {
        load.errors().iter().filter(|(error, _)| error.contains("full")).map(|(_, n)| n).sum()
    };
    for _ in 0..3 {
        let (before, ballast) = (refusals(&load), disk.fill());
        until("writes to be refused", async || refusals(&load) >= before + 8).await;
        fs::remove_file(ballast).unwrap();
        println!("writes went on {:.2?} after space returned", load.progresses().await);
        assert!(archive.is_on(&connection).await);
    }
    load.converges().await;
}
