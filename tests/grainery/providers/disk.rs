//! sled on a real file system that loses power or fills up. These mount loop images, as root.

use std::{collections::BTreeMap, fs, process::Command, time::Duration};

use bytes::Bytes;
use futures::future::join_all;
use grainery::storage::{Batch, ETag, MAX_VALUE_BYTES, Sled, Storage, StorageError};
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;
use tempfile::tempdir;
use tokio::time::sleep;

use super::support::{
    child::{self, Child},
    disk::Disk,
    filler, get, put, rounds, run,
};

/// Each writer appends a row and drops an old one; most also replace a second row in that batch.
#[derive(Clone, Copy)]
struct Writer {
    size: usize,
    window: u64,
    single_rows: bool,
}

const fn writer(size: usize, window: u64) -> Writer {
    Writer { size, window, single_rows: false }
}

impl Writer {
    fn key(self, version: u64) -> String {
        format!(
            "{}/{:08}",
            self.size,
            if self.single_rows { version % self.window } else { version }
        )
    }

    fn batch(self, version: u64) -> Batch {
        let mut batch = Batch::new(ETag(version));
        batch.put(self.key(version), filler(version, self.size));
        if !self.single_rows {
            batch.put(format!("latest/{}", self.size), filler(version, self.size.min(30_000)));
            batch.delete(self.key(version.saturating_sub(self.window)));
        }
        batch
    }

    /// The last version stored, after checking that the rows are exactly as it left them.
    async fn recover(self, sled: &Sled) -> u64 {
        let [from, to] = ['/', '0'].map(|end| format!("{}{end}", self.size));
        let rows = sled.scan(from.as_bytes(), to.as_bytes(), usize::MAX).await.unwrap();
        let last = rows.iter().map(|(_, row)| row.etag.0).max().unwrap_or(0);
        let expected: BTreeMap<Bytes, _> = (last.saturating_sub(self.window) + 1..=last)
            .map(|version| (self.key(version).into(), (version, filler(version, self.size))))
            .collect();
        let found = rows.into_iter().map(|(key, row)| (key, (row.etag.0, row.value)));
        assert!(found.eq(expected), "the rows of {} bytes are not those of one moment", self.size);
        if !self.single_rows {
            let latest = sled.read(format!("latest/{}", self.size).as_bytes()).await.unwrap();
            assert_eq!(latest.map_or(0, |row| row.etag.0), last, "a batch was torn");
        }
        last
    }

    /// Reports each version that it commits, and each that a concurrent reader gets to see.
    async fn run(self, sled: &Sled) {
        for version in self.recover(sled).await + 1.. {
            let key = self.key(version);
            let watch = async {
                sleep(Duration::from_millis(1)).await;
                if let Some(row) = sled.read(key.as_bytes()).await.unwrap() {
                    child::say(format_args!("{} {}", self.size, row.etag.0));
                }
            };
            tokio::select! {
                biased;
                committed = sled.commit(self.batch(version)) => committed.unwrap(),
                () = async { watch.await; std::future::pending().await } => {}
            }
            child::say(format_args!("{} {version}", self.size));
        }
    }
}

/// Each round goes on from what the one before left.
async fn survive(writers: &[Writer], count: u64, power_cut: bool) {
    if let Some(store) = child::part() {
        let sled = Sled::open(store).unwrap();
        join_all(writers.iter().map(|writer| writer.run(&sled))).await;
    }
    let mut disk = Disk::format("1G");
    for round in 0..rounds(count) {
        let mut process = Child::start(disk.store().to_str().unwrap());
        let mut said = vec![process.heard().await.expect("the writer failed")];
        let longest = writers.iter().map(|writer| 150 + writer.size as u64 / 40_000).max().unwrap();
        sleep(Duration::from_millis(ChaCha8Rng::seed_from_u64(round).random_range(0..longest)))
            .await;
        if power_cut {
            process.signal("STOP");
            // A write that is already in the kernel must land first, or the copy would be of no
            // one moment.
            sleep(Duration::from_millis(300)).await;
            disk = disk.copy();
        }
        process.kill();
        while let Some(line) = process.heard().await {
            said.push(line);
        }

        // Checking would leave the store closed cleanly, so it is done on a copy.
        let checked = tempdir().unwrap();
        run(Command::new("cp").arg("-rT").arg(disk.store()).arg(checked.path()));
        let sled = Sled::open(&checked).unwrap();
        for writer in writers {
            let prefix = format!("{} ", writer.size);
            let seen = said.iter().filter_map(|line| line.strip_prefix(&prefix)?.parse().ok());
            let (seen, stored) = (seen.max().unwrap_or(0), writer.recover(&sled).await);
            assert!(
                stored >= seen,
                "round {round}: version {seen} was seen, but {stored} is stored"
            );
        }
    }
}

const SMALL: &[Writer] = &[Writer { single_rows: true, ..writer(100, 500) }];
const MIXED: &[Writer] =
    &[SMALL[0], writer(101, 500), writer(16 << 10, 50), writer(46_000, 50), writer(1 << 20, 4)];
const LARGEST: &[Writer] = &[SMALL[0], writer(MAX_VALUE_BYTES, 1)];

#[tokio::test]
#[ignore = "mounts a loop image, as root"]
async fn power_cuts_with_small_values() {
    survive(SMALL, 15, true).await;
}

#[tokio::test]
#[ignore = "mounts a loop image, as root"]
async fn power_cuts_with_mixed_values() {
    survive(MIXED, 25, true).await;
}

#[tokio::test]
#[ignore = "mounts a loop image, as root"]
async fn power_cuts_with_the_largest_values() {
    survive(LARGEST, 10, true).await;
}

#[tokio::test]
#[ignore = "mounts a loop image, as root"]
async fn kills_with_mixed_values() {
    survive(MIXED, 200, false).await;
}

#[tokio::test]
#[ignore = "mounts a loop image, as root"]
async fn a_full_disk_refuses_writes_until_space_returns() {
    let disk = Disk::format("200M");
    let ballast = disk.root().join("ballast");
    fs::write(&ballast, vec![1; 100 << 20]).unwrap();
    let sled = Sled::open(disk.store()).unwrap();
    let mut stored = 0;
    let refusal = loop {
        match put(&sled, stored.to_string(), filler(stored, 1 << 20)).await {
            Ok(()) => stored += 1,
            Err(error) => break error,
        }
    };
    assert_eq!(refusal, StorageError::Full);
    assert_eq!(get(&sled, "1").await.unwrap().unwrap(), filler(1, 1 << 20));
    let mut delete = Batch::new(ETag(2));
    delete.delete("0");
    sled.commit(delete).await.unwrap();

    fs::remove_file(ballast).unwrap();
    put(&sled, "0", filler(0, 1 << 20)).await.unwrap();
    for n in 0..stored {
        assert_eq!(get(&sled, &n.to_string()).await.unwrap().unwrap(), filler(n, 1 << 20));
    }
}

#[tokio::test]
#[ignore = "mounts a loop image, as root"]
async fn a_disk_that_fills_in_mid_write_recovers() {
    let disk = Disk::format("400M");
    let sled = Sled::open(disk.store()).unwrap();
    put(&sled, "kept", "value").await.unwrap();
    let fill = async {
        while fs::metadata(disk.store().join("values")).unwrap().len() < 2 << 20 {
            tokio::task::yield_now().await;
        }
        disk.fill()
    };
    let (written, ballast) = tokio::join!(put(&sled, "large", filler(0, MAX_VALUE_BYTES)), fill);
    assert_eq!(written, Err(StorageError::Full));
    assert_eq!(put(&sled, "small", "value").await, Err(StorageError::Full));

    fs::remove_file(ballast).unwrap();
    put(&sled, "small", "value").await.unwrap();
    drop(sled);
    let sled = Sled::open(disk.store()).unwrap();
    assert_eq!(get(&sled, "kept").await.unwrap().unwrap(), "value");
    assert_eq!(get(&sled, "small").await.unwrap().unwrap(), "value");
    assert_eq!(get(&sled, "large").await.unwrap(), None);
}
