use std::{fs, os::unix::fs::FileExt, path::Path, process::Command, sync::Arc};

use futures::future::try_join_all;
use grainery::{
    sim::conformance,
    storage::{Batch, ETag, MAX_KEY_BYTES, Sled, Storage, StorageError},
};
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;
use tempfile::tempdir;

use super::support::{filler, get, put, rounds, run};

#[tokio::test(flavor = "multi_thread")]
async fn sled_conforms() {
    let directory = tempdir().unwrap();
    let open = async || Sled::open(&directory).unwrap();
    conformance::storage(Arc::new(open().await)).await.unwrap();
    conformance::reminders(Arc::new(open().await)).await.unwrap();
    conformance::reopening(open).await.unwrap();
}

#[tokio::test]
async fn the_worst_row_sizes_make_no_blob_files() {
    let directory = tempdir().unwrap();
    let sled = Sled::open(&directory).unwrap();
    for size in [16 << 10, 46_000, 64 << 10, (64 << 10) + 1] {
        let key = |n: u64| filler(n, MAX_KEY_BYTES);
        try_join_all((0..80).map(|n| put(&sled, key(n), filler(n, size)))).await.unwrap();
        // Deleting most rows makes sled merge nodes.
        let mut batch = Batch::new(ETag(2));
        (0..80).filter(|n| n % 5 > 0).for_each(|n| _ = batch.delete(key(n)));
        sled.commit(batch).await.unwrap();
        assert_eq!(fs::read_dir(directory.path().join("blobs")).unwrap().count(), 0);
    }
}

#[tokio::test]
async fn space_is_reused() {
    let directory = tempdir().unwrap();
    let sled = Sled::open(&directory).unwrap();
    for round in 0..250 {
        put(&sled, "row", filler(round, 1 << 20)).await.unwrap();
    }
    let size = fs::metadata(directory.path().join("db")).unwrap().len();
    assert!(size < 120 << 20, "one row of a mebibyte takes {size} bytes");
}

#[tokio::test]
async fn a_directory_is_open_once_and_free_as_soon_as_it_is_closed() {
    let directory = tempdir().unwrap();
    for round in 0..3 {
        let sled = Sled::open(&directory).unwrap();
        let refusal = Sled::open(&directory).unwrap_err().to_string();
        assert!(refusal.contains("is already open"), "{refusal}");
        put(&sled, "round", round.to_string()).await.unwrap();

        sled.close();
        assert!(get(&sled, "round").await.unwrap_err().to_string().contains("closed"));
        assert!(put(&sled, "round", "late").await.unwrap_err().to_string().contains("closed"));
        let reopened = Sled::open(&directory).unwrap();
        assert_eq!(get(&reopened, "round").await.unwrap().unwrap(), round.to_string());
    }
}

#[test]
fn other_formats_are_refused() {
    let directory = tempdir().unwrap();
    let format = directory.path().join("format");
    drop(Sled::open(&directory).unwrap());

    fs::write(&format, "grainery sled 2\n").unwrap();
    let newer = Sled::open(&directory).unwrap_err();
    assert!(matches!(newer, StorageError::NewerFormat { found: 2, known: 1, .. }), "{newer}");
    fs::write(&format, "").unwrap();
    assert!(matches!(Sled::open(&directory), Err(StorageError::Corrupt(_))));
    fs::remove_file(&format).unwrap();
    assert!(Sled::open(&directory).unwrap_err().to_string().contains("other than a Grainery"));
}

/// Flips a bit in every stored copy of `content`.
fn damage(directory: &Path, content: &[u8]) {
    let mut stored = fs::read(directory.join("db")).unwrap();
    let written = stored.len().min(1 << 20);
    let places = (0..written).filter(|&at| stored[at..].starts_with(content));
    let places: Vec<_> = places.collect();
    assert!(!places.is_empty());
    places.into_iter().for_each(|at| stored[at] ^= 1);
    fs::write(directory.join("db"), stored).unwrap();
}

#[tokio::test]
async fn damage_is_not_mistaken_for_an_older_state() {
    let directory = tempdir().unwrap();
    let sled = Sled::open(&directory).unwrap();
    put(&sled, "row", "the old value").await.unwrap();
    put(&sled, "row", "the new value").await.unwrap();
    drop(sled);
    damage(directory.path(), b"the new value");

    for _ in 0..2 {
        let refusal = Sled::open(&directory).unwrap_err();
        assert!(matches!(refusal, StorageError::Corrupt(_)), "{refusal}");
    }
    fs::remove_file(directory.path().join("seal")).unwrap();
    let salvaged = Sled::open(&directory).unwrap();
    assert_eq!(get(&salvaged, "row").await.unwrap().unwrap(), "the old value");
}

#[tokio::test]
async fn a_damaged_page_is_named_and_can_be_replaced() {
    let directory = tempdir().unwrap();
    let sled = Sled::open(&directory).unwrap();
    for n in 0..600 {
        put(&sled, format!("page {n}"), filler(n, 40_000)).await.unwrap();
    }
    drop(sled);
    drop(Sled::open(&directory).unwrap());
    damage(directory.path(), &filler(4, 64));

    let sled = Sled::open(&directory).unwrap();
    let refusal = get(&sled, "page 4").await.unwrap_err();
    assert_eq!(refusal, StorageError::Corrupt("row page 4 fails its checksum".into()));
    assert_eq!(get(&sled, "page 8").await.unwrap().unwrap(), filler(8, 40_000));
    put(&sled, "page 4", "repaired").await.unwrap();
    assert_eq!(get(&sled, "page 4").await.unwrap().unwrap(), "repaired");
}

#[tokio::test]
async fn damage_anywhere_gives_an_error_or_the_right_rows() {
    let original = tempdir().unwrap();
    let value = |n: u64| filler(n, [100, 9000, 150_000][n as usize % 3]);
    for rows in [0..250, 150..400] {
        let sled = Sled::open(&original).unwrap();
        try_join_all(rows.map(|n| put(&sled, n.to_string(), value(n)))).await.unwrap();
    }
    let mut detected = 0;
    for seed in 0..rounds(24) {
        let copy = tempdir().unwrap();
        run(Command::new("cp").arg("-rT").arg(original.path()).arg(copy.path()));
        let file = fs::File::options().write(true).open(copy.path().join("db")).unwrap();
        let at = ChaCha8Rng::seed_from_u64(seed).random_range(0..file.metadata().unwrap().len());
        file.write_all_at(&filler(seed, 512), at).unwrap();

        let check = async {
            let sled = Sled::open(&copy)?;
            for n in 0..400 {
                assert!(get(&sled, &n.to_string()).await? == Some(value(n)), "seed {seed}");
            }
            Ok(())
        };
        match check.await {
            Ok(()) => {}
            Err(StorageError::Corrupt(_)) => detected += 1,
            Err(other) => panic!("seed {seed}: {other}"),
        }
    }
    assert!(detected > 0);
}
