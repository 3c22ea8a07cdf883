use std::ops::Range;
pub use std::time::Duration;

pub use bytes::Bytes;
pub use futures::{StreamExt, TryStreamExt};
pub use grainery::GrainId;
pub use grainery_sim::{self as sim, Cluster, Sim};
pub use grainery_tree::{model::Vector, *};

pub type Outcome<T = ()> = std::result::Result<T, Box<dyn std::error::Error>>;

pub const MS: Duration = Duration::from_millis(1);
pub const SECOND: Duration = Duration::from_secs(1);
pub const MINUTE: Duration = Duration::from_secs(60);
pub const LOG: &str = "tree/rows/t\0l";
pub const PAGES: &str = "tree/page/";

/// Leaves of a few rows, and a checkpoint every hundred writes or so.
pub fn small(mode: Mode) -> TreeOptions {
    TreeOptions { leaf_bytes: 512, checkpoint_bytes: 12 << 10, ..TreeOptions::new(mode) }
}

pub async fn start(sim: &Sim, silos: usize, trees: Trees) -> Outcome<(Cluster, Tree)> {
    let cluster = sim.cluster().name(trees.site()).silos(silos);
    let cluster = cluster.with(|silo| trees.install(silo)).start().await?;
    let tree = Tree::open(&cluster.client(), "t")?;
    Ok((cluster, tree))
}

/// The tree `t` on three silos.
pub async fn site(sim: &Sim, options: TreeOptions) -> Outcome<(Cluster, Tree)> {
    start(sim, 3, Trees::new("a").defaults(options)).await
}

/// The same tree on a site of its own, with nothing to connect the two.
pub async fn other_site(sim: &Sim, options: TreeOptions) -> Outcome<(Cluster, Tree)> {
    start(sim, 1, Trees::new("b").defaults(options)).await
}

pub fn grain(kind: &'static str) -> GrainId {
    GrainId { kind: kind.into(), key: "t".into() }
}

pub fn wal() -> GrainId {
    grain("tree.wal")
}

pub fn leaves(cluster: &Cluster) -> Vec<GrainId> {
    cluster.active().into_iter().filter(|grain| grain.kind == "tree.leaf").collect()
}

pub fn key(n: usize) -> String {
    format!("key {n:05}")
}

pub async fn load(tree: &Tree, keys: Range<usize>, value: &str) -> Result<()> {
    tree.put_many(keys.map(|n| (key(n), value))).await
}

pub async fn text(tree: &Tree, key: &str) -> Result<Option<String>> {
    Ok(tree.get(key).await?.map(|value| utf8(&value)))
}

pub fn utf8(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).into_owned()
}

pub fn line(entry: Entry) -> String {
    match entry.value {
        Value::Bytes(value) | Value::Member(value) => {
            format!("{}={}", utf8(&entry.key), utf8(&value))
        }
        Value::Counter(value) => format!("{}={value}", utf8(&entry.key)),
    }
}

/// Every entry, as `key=value`.
pub async fn contents(tree: &Tree) -> Result<Vec<String>> {
    tree.scan(..).map_ok(line).try_collect().await
}

pub fn loaded(keys: Range<usize>, value: &str) -> Vec<String> {
    keys.map(|n| format!("{}={value}", key(n))).collect()
}

/// The stored rows whose keys start so.
pub async fn stored(cluster: &Cluster, prefix: &str) -> Outcome<Vec<(Bytes, Bytes)>> {
    let range = KeyRange::prefix(prefix);
    let rows = cluster.storage().scan(&range.start, &range.end.unwrap(), usize::MAX).await?;
    Ok(rows.into_iter().map(|(key, row)| (key, row.value)).collect())
}

pub fn query(after: &Vector) -> LogQuery {
    LogQuery {
        after: after.clone(),
        relay: true,
        max_records: 1000,
        max_bytes: 1 << 20,
        wait: Duration::ZERO,
    }
}

/// Applies to one tree all that the other's log has for it.
pub async fn push(from: &Tree, to: &Tree) -> Outcome {
    loop {
        let batch = from.replica().read_log(query(&to.stats().await?.vector)).await?;
        assert!(!batch.fell_off);
        if batch.count == 0 {
            return Ok(());
        }
        assert_eq!(to.replica().apply(batch.records).await?.stop, None);
    }
}

pub async fn stage(from: &Tree, to: &Tree, export: &Export) -> Result<()> {
    let staged = to.replica().begin_staging(export.clone()).await?;
    let mut chunks = from.replica().export(export.id, staged.cursor, 1024);
    while let Some(chunk) = chunks.try_next().await? {
        to.replica().stage(chunk).await?;
    }
    Ok(())
}

/// A bootstrap, or with ranges a repair.
pub async fn seed(from: &Tree, to: &Tree, ranges: Vec<KeyRange>) -> Result<()> {
    let export = from.replica().open_export(ExportRequest { ranges, ..Default::default() }).await?;
    stage(from, to, &export).await?;
    to.replica().handoff(export.id).await?;
    from.replica().close_export(export.id).await
}

pub async fn backup(tree: &Tree) -> Result<Vec<u8>> {
    Ok(tree.backup().try_collect::<Vec<_>>().await?.concat())
}

pub async fn restore(tree: &Tree, file: &[u8]) -> Result<()> {
    let parts: Vec<_> = file.chunks(999).map(|part| Ok(Bytes::copy_from_slice(part))).collect();
    tree.restore(futures::stream::iter(parts)).await
}
