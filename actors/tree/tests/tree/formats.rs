//! Data that version 1 wrote. Every later build must read it, so it is never written again.

use std::{fs, path::Path, sync::Arc};

use grainery::{
    Silo,
    storage::{Sled, Storage},
};

use crate::support::*;

const DATA: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/data");

fn expected_values() -> Vec<String> {
    let changed = [loaded(0..1, "over"), loaded(1..2, "logged"), loaded(2..3, "committed")];
    [changed.concat(), loaded(4..60, "folded"), vec!["lasting=until 2200".into()]].concat()
}

#[tokio::test]
async fn a_version_1_data_directory_opens_and_takes_writes() -> Outcome {
    let directory = tempfile::tempdir()?;
    for file in fs::read_dir(Path::new(DATA).join("v1"))? {
        let file = file?;
        fs::copy(file.path(), directory.path().join(file.file_name()))?;
    }
    let trees = Trees::new("a").resolver(Arc::new(|tree: &str| tree.parse().ok()));
    let sled = Arc::new(Sled::open(&directory)?);
    assert_eq!(sled.read(b"large").await?.unwrap().value, [7; 3000][..]);
    let silo = trees.install(Silo::builder().storage(sled)).start().await?;
    let open = |name| Tree::open(&silo, name);

    assert_eq!(Tree::list(&silo).await?, ["alias", "lww", "or-set", "pn-counter"]);
    let stats = open("lww")?.stats().await?;
    assert_eq!((stats.overlays, stats.exports, stats.floor), (1, 1, Vector::default()));
    assert_eq!(text(&open("lww")?, &key(0)).await?.unwrap(), "over");
    assert_eq!(contents(&open("alias")?).await?, expected_values());
    assert_eq!(contents(&open("or-set")?).await?, ["s\0=kept"]);
    assert_eq!(open("pn-counter")?.increment("n", 1).await?, -6);
    open("lww")?.checkpoint().await?;
    assert_eq!(contents(&open("lww")?).await?, expected_values());
    Ok(())
}

#[sim::test(seeds = 1)]
async fn a_version_1_backup_is_restored(sim: Sim) -> Outcome {
    let (_cluster, tree) = site(&sim, TreeOptions::default()).await?;
    restore(&tree, &fs::read(Path::new(DATA).join("v1.backup"))?).await?;
    assert_eq!(contents(&tree).await?, expected_values());
    Ok(())
}
