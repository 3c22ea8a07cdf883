//! Half an hour of steady load on two sites, one of which comes and goes.

use std::{fs, os::unix::fs::MetadataExt, path::Path, time::Duration};

use tempfile::tempdir;
use tokio::time::{Instant, sleep};

use super::support::{
    load::{Archive, Load, Shape, Writer},
    plan::{self, Plan, RECORDS},
    rounds,
    site::Site,
};

const ROUND: Duration = Duration::from_secs(120);

/// The peak of each, in MiB.
#[derive(Clone, Copy, Debug, Default)]
struct Usage {
    memory: u64,
    disk: u64,
}

impl Usage {
    fn sample(&mut self, site: &mut Site, directory: &Path) {
        let status = fs::read_to_string(format!("/proc/{}/status", site.silo(0).id()));
        let resident = status.unwrap_or_default().lines().find_map(|line| {
            line.strip_prefix("VmRSS:")?.strip_suffix("kB")?.trim().parse::<u64>().ok()
        });
        let files = fs::read_dir(directory).unwrap().filter_map(|file| file.ok()?.metadata().ok());
        self.memory = self.memory.max(resident.unwrap_or(0) >> 10);
        self.disk = self.disk.max(files.map(|file| file.blocks() * 512).sum::<u64>() >> 20);
    }
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "takes 30 minutes"]
async fn memory_and_disk_level_off() {
    plan::serve_if_child().await;
    let directories = [tempdir().unwrap(), tempdir().unwrap()];
    let [mut a, mut b] = Plan::pair();
    [a.log_bytes, b.log_bytes] = [Some(16 << 20); 2];
    let mut steady = Site::on_disk(a, directories[0].path().into()).await;
    let mut visitor = Site::on_disk(b, directories[1].path().into()).await;
    let archive = Archive::write(&steady.connect().await, 20_000).await;
    let large =
        [Writer::new(Shape::Puts, 40_000, 32, 200), Writer::new(Shape::Atomic, 40_000, 32, 200)];
    let mut load =
        Load::start([&steady, &visitor], &[&Writer::small(100)[..], &large].concat()).await;

    let mut peaks = Vec::new();
    for round in 0..rounds(15) {
        // The longer absence outlasts the log, so the visitor must take a snapshot.
        let absence = Duration::from_secs([10, 60][round as usize % 2]);
        let (began, mut peak, mut is_away) = (Instant::now(), [Usage::default(); 2], true);
        if round % 3 == 0 {
            visitor.stop(0).await
        } else {
            visitor.silo(0).kill()
        }
        while began.elapsed() < ROUND {
            if is_away && began.elapsed() > absence {
                visitor.restart(0).await;
                is_away = false;
            }
            peak[0].sample(&mut steady, directories[0].path());
            peak[1].sample(&mut visitor, directories[1].path());
            sleep(Duration::from_secs(1)).await;
        }
        load.progresses().await;
        let status = visitor.connect().await.status(Some(RECORDS)).await.unwrap();
        println!("round {round}: {peak:?}, last re-seed: {:?}", status.trees[0].cause);
        peaks.push(peak);
    }
    load.converges().await;
    assert!(archive.is_on(&visitor.connect().await).await);

    // Steady growth would put the last third 50% above the middle one.
    let third = peaks.len() / 3;
    for site in 0..2 {
        for measure in [|usage: Usage| usage.memory, |usage: Usage| usage.disk] {
            let most =
                |part: &[[Usage; 2]]| part.iter().map(|peak| measure(peak[site])).max().unwrap();
            let (middle, last) = (most(&peaks[third..2 * third]), most(&peaks[2 * third..]));
            assert!(last <= middle + middle / 5, "site {site} grew from {middle} to {last} MiB");
        }
    }
}
