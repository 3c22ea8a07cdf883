//! Rules for one caller at a time.

use std::sync::Arc;

use bytes::Bytes;
use grainery_runtime::storage::{
    Batch, ETag, MAX_KEY_BYTES, MAX_VALUE_BYTES, Row, Storage, StorageError,
};
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

use super::{Verdict, require};

/// A provider, seen through a key prefix of one rule's own.
#[derive(Clone)]
pub(super) struct Rows {
    pub storage: Arc<dyn Storage>,
    rule: &'static str,
}

impl Rows {
    pub fn new(storage: Arc<dyn Storage>, rule: &'static str) -> Self {
        Self { storage, rule }
    }

    pub fn key(&self, name: impl AsRef<[u8]>) -> Bytes {
        [self.rule.as_bytes(), b"/", name.as_ref()].concat().into()
    }

    pub async fn read(&self, name: impl AsRef<[u8]>) -> Result<Option<Row>, StorageError> {
        self.storage.read(&self.key(name)).await
    }

    pub async fn commit(
        &self,
        etag: u64,
        fill: impl FnOnce(&mut Batch) -> &mut Batch,
    ) -> Result<(), StorageError> {
        let mut batch = Batch::new(ETag(etag));
        fill(&mut batch);
        self.storage.commit(batch).await
    }

    async fn put(&self, name: impl AsRef<[u8]>, etag: u64, value: impl Into<Bytes>) -> Verdict {
        Ok(self.commit(etag, |batch| batch.put(self.key(name), value)).await?)
    }

    async fn expect(&self, name: impl AsRef<[u8]>, expected: Option<(u64, &[u8])>) -> Verdict {
        let row = self.read(name.as_ref()).await?;
        let found = row.as_ref().map(|row| (row.etag.0, &row.value[..]));
        let describe = |row: Option<(u64, &[u8])>| match row {
            Some((etag, value)) => {
                let start = value[..value.len().min(16)].escape_ascii();
                format!("{} bytes starting `{start}` with tag {etag}", value.len())
            }
            None => "no row".into(),
        };
        let (name, seen, due) = (name.as_ref().escape_ascii(), describe(found), describe(expected));
        require(found == expected, format_args!("reading `{name}` gave {seen}, not {due}"))
    }
}

/// Whether the commit went through, where a conflict is the only acceptable failure.
pub(super) fn won(result: Result<(), StorageError>) -> Verdict<bool> {
    match result {
        Err(StorageError::Conflict(_)) => Ok(false),
        other => Ok(other.map(|()| true)?),
    }
}

/// Bytes that neither compress nor repeat at any power of two.
pub(super) fn noise(seed: u64, len: usize) -> Bytes {
    let mut block = vec![0; len.min(4099)];
    ChaCha8Rng::seed_from_u64(seed).fill_bytes(&mut block);
    Bytes::from(block.repeat(len.div_ceil(4099))).slice(..len)
}

pub(super) async fn rows_read_back_as_written(rows: Rows) -> Verdict {
    rows.commit(1, |batch| batch).await?;
    for name in [&b"plain"[..], b"\0\xff'\"\\%_", b"PLAIN"] {
        rows.expect(name, None).await?;
        for (etag, value) in [(0, &b"first"[..]), (u64::MAX, b""), (7, b"\0\xff'"), (8, b"\0\xff'")]
        {
            rows.put(name, etag, value).await?;
            rows.expect(name, Some((etag, value))).await?;
        }
    }
    for _ in 0..2 {
        rows.commit(9, |batch| batch.delete(rows.key("plain"))).await?;
        rows.expect("plain", None).await?;
    }
    rows.commit(10, |batch| batch.put("", "value")).await?;
    require(rows.storage.read(b"").await?.is_some(), "the row with an empty key is missing")
}

pub(super) async fn the_last_write_of_a_key_wins(rows: Rows) -> Verdict {
    let [a, b, c] = ["a", "b", "c"].map(|name| rows.key(name));
    rows.commit(1, |batch| {
        batch.put(a.clone(), "early").put(b.clone(), "early").delete(c.clone());
        batch.put(a, "late").delete(b).put(c, "late")
    })
    .await?;
    rows.expect("a", Some((1, b"late"))).await?;
    rows.expect("b", None).await?;
    rows.expect("c", Some((1, b"late"))).await
}

pub(super) async fn checks_guard_the_whole_batch(rows: Rows) -> Verdict {
    let attempt = async |name: &str, expected: Option<u64>| {
        let result = rows.commit(2, |batch| {
            batch.check(rows.key("held"), Some(ETag(1))).check(rows.key(name), expected.map(ETag));
            batch.put(rows.key("new"), "new").delete(rows.key("held"))
        });
        won(result.await)
    };
    rows.put("held", 1, "held").await?;
    for (name, expected) in [("held", None), ("held", Some(2)), ("new", Some(2)), ("no", Some(0))] {
        let passed = attempt(name, expected).await?;
        require(!passed, format_args!("a false check of `{name}` for {expected:?} passed"))?;
        rows.expect("new", None).await?;
        rows.expect("held", Some((1, b"held"))).await?;
    }
    let bare = rows.commit(3, |batch| batch.check(rows.key("held"), None)).await;
    require(!won(bare)?, "a false check passed in a batch with no writes")?;
    require(attempt("new", None).await?, "true checks failed")?;
    rows.expect("new", Some((2, b"new"))).await?;
    rows.expect("held", None).await
}

pub(super) async fn scans_are_ordered_and_bounded(rows: Rows) -> Verdict {
    let odd = [&b""[..], b"\0", b"\0\0", b"B", b"a", b"a\0", b"ab", b"b", b"\x80", b"\xff"];
    let numbered = (0..1500).map(|n| rows.key(format!("n{n}")));
    let mut keys: Vec<_> = numbered.chain(odd.map(|name| rows.key(name))).collect();
    rows.commit(1, |batch| {
        keys.iter().fold(batch, |batch, key| batch.put(key.clone(), key.clone()))
    })
    .await?;
    rows.commit(2, |batch| batch.delete(keys.remove(7))).await?;
    keys.sort();

    let ranges =
        [(&b""[..], &b"\xff\xff"[..]), (b"a", b"b"), (b"aa", b"\xff"), (b"a", b"a"), (b"b", b"a")];
    for (from, to) in ranges.map(|(from, to)| (rows.key(from), rows.key(to))) {
        for limit in [0, 1, 1024, usize::MAX] {
            let expected = keys.iter().filter(|&key| from <= key && key < &to).take(limit);
            let expected =
                expected.map(|key| (key.clone(), Row { etag: ETag(1), value: key.clone() }));
            let found = rows.storage.scan(&from, &to, limit).await?;
            let wrong = format!("scanning {from:?}..{to:?} for {limit} rows gave the wrong ones");
            require(found.into_iter().eq(expected), wrong)?;
        }
    }
    Ok(())
}

pub(super) async fn values_of_every_size_fit(rows: Rows) -> Verdict {
    let name = noise(0, MAX_KEY_BYTES - rows.key("").len());
    let edges = [4 << 10, 16 << 10, 64 << 10, 1 << 20].map(|size| [size + 1, size, size - 1]);
    for (etag, size) in (1..).zip(edges.into_iter().flatten().chain([MAX_VALUE_BYTES, 1])) {
        let value = noise(etag, size);
        rows.put(&name, etag, value.clone()).await?;
        rows.expect(&name, Some((etag, &value))).await?;
    }
    Ok(())
}

pub(super) async fn oversized_batches_are_refused(rows: Rows) -> Verdict {
    for (key, value) in [(MAX_KEY_BYTES + 1, 1), (1, MAX_VALUE_BYTES + 1)] {
        let result = rows
            .commit(1, |batch| batch.put(rows.key("small"), "v").put(vec![0; key], vec![0; value]))
            .await;
        let refused = matches!(result, Err(StorageError::TooLarge { .. }));
        require(
            refused,
            format_args!("a key of {key} and a value of {value} bytes gave {result:?}"),
        )?;
        rows.expect("small", None).await?;
    }
    Ok(())
}

pub(super) async fn commits_outlive_the_provider(open: impl AsyncFn() -> Rows) -> Verdict {
    let large = noise(1, 300_000);
    let rows = open().await;
    rows.put("deleted", 1, large.clone()).await?;
    rows.put("large", 2, large.clone()).await?;
    rows.commit(3, |batch| batch.delete(rows.key("deleted")).put(rows.key("small"), "v")).await?;
    drop(rows);

    let rows = open().await;
    rows.put("later", 4, noise(2, 900_000)).await?;
    rows.expect("deleted", None).await?;
    rows.expect("large", Some((2, &large))).await?;
    rows.expect("small", Some((3, b"v"))).await
}
