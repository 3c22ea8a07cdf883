use std::{fs, os::unix::fs::FileExt, path::Path, process::Command, sync::Arc};

use futures::future::try_join_all;
use grainery::{
    sim::conformance,
    storage::{Batch, ETag, MAX_KEY_BYTES, Memory, Sled, Storage, StorageError},
};
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;
use tempfile::{TempDir, tempdir};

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
    for size in [2 << 10, (2 << 10) + 1, 46_000] {
        let (sled, key) = (Sled::open(&directory).unwrap(), |n: u64| filler(n, MAX_KEY_BYTES));
        try_join_all((0..80).map(|n| put(&sled, key(n), filler(n, size)))).await.unwrap();
        drop(sled);
        // Deleting most rows makes sled merge nodes.
        let mut batch = Batch::new(ETag(2));
        (0..80).filter(|n| n % 5 > 0).for_each(|n| _ = batch.delete(key(n)));
        Sled::open(&directory).unwrap().commit(batch).await.unwrap();
        assert_eq!(fs::read_dir(directory.path().join("blobs")).unwrap().count(), 0);
    }
}

#[tokio::test]
async fn space_is_reused_and_given_back() {
    let directory = tempdir().unwrap();
    let sled = Sled::open(&directory).unwrap();
    let size = || fs::metadata(directory.path().join("values")).unwrap().len();
    for round in 0..40 {
        put(&sled, "row", filler(round, (1 << 20) - 9000 * round as usize)).await.unwrap();
    }
    assert!(size() < 4 << 20, "one row of a mebibyte takes {} bytes", size());

    let (value, mut deletes) = (bytes::Bytes::from(vec![7; 20 << 20]), Batch::new(ETag(2)));
    for n in 0..4 {
        put(&sled, n.to_string(), value.clone()).await.unwrap();
        deletes.delete(n.to_string());
    }
    sled.commit(deletes).await.unwrap();
    assert!(size() < 40 << 20, "{} bytes are kept", size());
}

/// What a kill would leave of an open store.
fn copy_of(directory: impl AsRef<Path>) -> TempDir {
    let copy = tempdir().unwrap();
    run(Command::new("cp").arg("-rT").arg(directory.as_ref()).arg(copy.path()));
    copy
}

#[tokio::test]
async fn rows_of_every_size_read_as_they_do_from_memory_across_kills() {
    let (mut directory, memory) = (tempdir().unwrap(), Memory::default());
    let (mut sled, mut dice) = (Sled::open(&directory).unwrap(), ChaCha8Rng::seed_from_u64(1));
    for round in 0..400 {
        let mut batch = Batch::new(ETag(round));
        for _ in 0..dice.random_range(1..4) {
            let key = dice.random_range(0..60).to_string();
            match [0, 30, 2048, 2049, 4096, 20_000, 300_000].get(dice.random_range(0..9)) {
                Some(size) => batch.put(key, filler(round, *size)),
                None => batch.delete(key),
            };
        }
        // A refused batch must give its blocks back, and no others.
        if dice.random_bool(0.1) {
            batch.check("absent", Some(ETag(0)));
        }
        assert_eq!(sled.commit(batch.clone()).await, memory.commit(batch).await);
        if round % 70 == 69 {
            let copy = copy_of(&directory);
            (sled, directory) = (Sled::open(&copy).unwrap(), copy);
        }
        if round % 10 == 9 {
            let all = async |store: &dyn Storage| store.scan(b"", b"9", usize::MAX).await.unwrap();
            assert!(all(&sled).await == all(&memory).await, "round {round}");
        }
    }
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

#[tokio::test]
async fn other_formats_are_refused() {
    let directory = tempdir().unwrap();
    let format = directory.path().join("format");
    write_in_turn(&directory, &["the first"]).await;

    fs::write(&format, "grainery sled 2\n").unwrap();
    let newer = Sled::open(&directory).unwrap_err();
    assert!(matches!(newer, StorageError::NewerFormat { found: 2, known: 1, .. }), "{newer}");
    fs::write(&format, "").unwrap();
    assert!(matches!(Sled::open(&directory), Err(StorageError::Corrupt(_))));
    fs::remove_file(&format).unwrap();
    assert!(Sled::open(&directory).unwrap_err().to_string().contains("other than a Grainery"));
}

#[test]
fn files_that_are_not_a_stores_are_left_alone() {
    for name in ["conf", "db", "journal", "values"] {
        let directory = tempdir().unwrap();
        fs::write(directory.path().join(name), "").unwrap();
        assert!(Sled::open(&directory).unwrap_err().to_string().contains("other than a Grainery"));
        assert_eq!(fs::read_dir(&directory).unwrap().count(), 1);
    }
}

#[tokio::test]
async fn an_opening_that_was_cut_short_does_not_stop_the_next() {
    let directory = tempdir().unwrap();
    let leave = |name, text| fs::write(directory.path().join(name), text).unwrap();
    leave("format", "");
    leave("conf", "segment_size: 8388608\nuse_compression: false\nversion: 0.34\n");
    write_in_turn(&directory, &["the first"]).await;
    leave("snap.0000000000000400.generating", "half of a snapshot");
    assert_eq!(row_in(&directory).await.unwrap(), "the first");
}

/// Flips a bit in every copy of `content` that a file has.
fn damage(directory: &TempDir, file: &str, content: &[u8]) {
    let path = directory.path().join(file);
    let mut stored = fs::read(&path).unwrap();
    let written = stored.len().min(1 << 20);
    let places = (0..written).filter(|&at| stored[at..].starts_with(content));
    let places: Vec<_> = places.collect();
    assert!(!places.is_empty());
    places.into_iter().for_each(|at| stored[at] ^= 1);
    fs::write(path, stored).unwrap();
}

async fn write_in_turn(directory: &TempDir, values: &[&'static str]) -> Sled {
    let sled = Sled::open(directory).unwrap();
    for value in values {
        put(&sled, "row", *value).await.unwrap();
    }
    sled
}

async fn row_in(directory: &TempDir) -> Result<bytes::Bytes, StorageError> {
    Ok(get(&Sled::open(directory)?, "row").await?.unwrap())
}

#[tokio::test]
async fn after_a_kill_only_damage_to_the_last_commit_passes_for_a_torn_write() {
    let original = tempdir().unwrap();
    let _open = write_in_turn(&original, &["the first", "the second", "the third"]).await;

    let torn = copy_of(&original);
    damage(&torn, "journal", b"the third");
    assert_eq!(row_in(&torn).await.unwrap(), "the second");

    let damaged = copy_of(&original);
    damage(&damaged, "journal", b"the second");
    for _ in 0..2 {
        assert!(matches!(row_in(&damaged).await, Err(StorageError::Corrupt(_))));
    }
    fs::write(damaged.path().join("salvage"), "").unwrap();
    for _ in 0..2 {
        assert_eq!(row_in(&damaged).await.unwrap(), "the first");
        assert!(!damaged.path().join("salvage").exists());
    }
}

#[tokio::test]
async fn a_salvage_drops_rows_whose_blocks_have_gone_to_others() {
    let original = tempdir().unwrap();
    let sled = Sled::open(&original).unwrap();
    put(&sled, "row", filler(1, 300_000)).await.unwrap();
    put(&sled, "row", "the second").await.unwrap();
    put(&sled, "heir", filler(2, 300_000)).await.unwrap();
    let damaged = copy_of(&original);
    damage(&damaged, "journal", b"the second");
    fs::write(damaged.path().join("salvage"), "").unwrap();
    assert_eq!(get(&Sled::open(&damaged).unwrap(), "row").await, Ok(None));
}

#[tokio::test]
async fn damage_to_the_index_is_mended_or_refused_and_never_gives_an_older_state() {
    let original = tempdir().unwrap();
    write_in_turn(&original, &["the first"]).await;
    write_in_turn(&original, &["the second"]).await;

    let closed = copy_of(&original);
    damage(&closed, "db", b"the second");
    assert_eq!(row_in(&closed).await.unwrap(), "the second");

    let sled = Sled::open(&original).unwrap();
    put(&sled, "another row", "takes its place in the journal").await.unwrap();
    let killed = copy_of(&original);
    damage(&killed, "db", b"the second");
    assert!(matches!(row_in(&killed).await, Err(StorageError::Corrupt(_))));
}

#[tokio::test]
async fn a_missing_file_is_not_taken_for_an_empty_one() {
    let original = tempdir().unwrap();
    let _open = write_in_turn(&original, &["the first"]).await;
    for file in ["journal", "values", "db"] {
        let copy = copy_of(&original);
        fs::remove_file(copy.path().join(file)).unwrap();
        assert!(matches!(row_in(&copy).await, Err(StorageError::Corrupt(_))), "{file}");
    }
}

#[tokio::test]
async fn a_damaged_page_is_named_and_can_be_replaced() {
    let directory = tempdir().unwrap();
    let sled = Sled::open(&directory).unwrap();
    for n in 0..20 {
        put(&sled, format!("page {n}"), filler(n, 40_000)).await.unwrap();
    }
    drop(sled);
    damage(&directory, "values", &filler(4, 64));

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
        let (copy, name) = (copy_of(&original), ["db", "journal", "values"][seed as usize % 3]);
        let file = fs::File::options().write(true).open(copy.path().join(name)).unwrap();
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
