//! The sled provider beside a bare file on the same disk.
#![expect(clippy::disallowed_methods, reason = "a benchmark reads the real clock")]

use std::{
    error::Error,
    fs::File,
    io::Write,
    time::{Duration, Instant},
};

use bytes::Bytes;
use futures::{StreamExt, TryStreamExt, stream};
use grainery::storage::{Batch, ETag, Sled, Storage};
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

type Result<T = ()> = std::result::Result<T, Box<dyn Error>>;

const APPENDS: u32 = 2000;
const PAGE_BYTES: usize = 48 << 10;
const PAGES_PER_BATCH: usize = 32;
const BATCHES: usize = 74;

#[tokio::main(worker_threads = 2)]
async fn main() -> Result {
    let mut pages = vec![0; PAGE_BYTES * PAGES_PER_BATCH];
    ChaCha8Rng::seed_from_u64(0).fill_bytes(&mut pages);
    let pages = Bytes::from(pages);
    for _ in 0..3 {
        let directory = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR"))?;
        let mut file = File::create(directory.path().join("bare"))?;
        let sled = Sled::open(directory.path().join("store"))?;

        for (rows, size) in [(1, 128), (2, 128), (1, 8 << 10)] {
            let value = pages.slice(..size);
            let started = Instant::now();
            for _ in 0..APPENDS {
                file.write_all(&value)?;
                file.sync_data()?;
            }
            let bare = started.elapsed() / APPENDS;
            let started = Instant::now();
            for n in 0..APPENDS {
                sled.commit(batch(&format!("log/{size}/{rows}/{n:08}"), vec![value.clone(); rows]))
                    .await?;
            }
            report(&format!("commit {rows} x {size} B"), started.elapsed() / APPENDS, bare);
        }

        let started = Instant::now();
        (0..BATCHES).try_for_each(|_| file.write_all(&pages))?;
        file.sync_data()?;
        let bare = started.elapsed();
        for what in ["stage 116 MB of pages", "replace them"] {
            let started = Instant::now();
            stream::iter(0..BATCHES)
                .map(|n| {
                    let values = pages.chunks(PAGE_BYTES).map(|page| pages.slice_ref(page));
                    sled.commit(batch(&format!("page/{n:04}"), values))
                })
                .buffer_unordered(3)
                .try_collect::<()>()
                .await?;
            report(what, started.elapsed(), bare);
        }

        let started = Instant::now();
        let rows = sled.scan(b"page/", b"page0", usize::MAX).await?;
        println!("{:<24}{:>10.1?}\n", "read them", started.elapsed());
        let written = pages.chunks(PAGE_BYTES).cycle().take(BATCHES * PAGES_PER_BATCH);
        assert!(rows.iter().map(|(_, row)| &row.value[..]).eq(written));
    }
    Ok(())
}

fn batch(prefix: &str, values: impl IntoIterator<Item = Bytes>) -> Batch {
    let mut batch = Batch::new(ETag(1));
    for (n, value) in values.into_iter().enumerate() {
        batch.put(format!("{prefix}/{n:04}"), value);
    }
    batch
}

fn report(what: &str, took: Duration, bare: Duration) {
    println!(
        "{what:<24}{took:>10.1?}  {:.1}x a bare file's {bare:.1?}",
        took.div_duration_f64(bare)
    );
}
