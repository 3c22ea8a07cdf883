//! The handle that users read and write a tree through.

use std::{
    fmt,
    sync::Arc,
    time::{Duration, SystemTime},
};

use bytes::Bytes;
use futures::{Stream, StreamExt, TryStreamExt, stream::BoxStream};
use grainery::Client;
use grainery_model::{Hlc, KeyRange, Mode, Origin, Row, TxId, Version, member_key};
use serde::{Serialize, de::DeserializeOwned};

use crate::{
    Replica, Result, Scan, Stats, Transaction, TxStatus, Typed, Value, Write, backup,
    limits::{self, MAX_BATCH_BYTES, MAX_TRANSACTION_OPS},
    link::{Link, Retry},
    registry::Registry,
    router::Router,
    shelf,
    write::{Plan, Shape, Verb},
};

const DELETES_PER_BATCH: usize = 4096;

/// A sorted, durable map. It is cheap to clone, and works from any node of the site.
///
/// A write is on disk when it returns. Within a site each key is linearizable, and every read of
/// several keys sees one moment. Operations wait out a silo's failure, except that a write whose
/// fate is unknown returns [`MaybeWritten`](crate::TreeError::MaybeWritten).
#[derive(Clone)]
pub struct Tree(Arc<Link>);

/// A value and the write that made it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Versioned {
    /// The value.
    pub value: Bytes,
    /// The write's clock reading, which is the same on every site.
    pub hlc: Hlc,
    /// Who wrote it.
    pub origin: Origin,
    /// The write's number among that origin's.
    pub seq: u64,
    /// When the value expires.
    pub expires_at: Option<SystemTime>,
}

impl Tree {
    /// A handle to the tree with this name. Nothing is stored until the first write.
    pub fn open(client: &Client, name: &str) -> Result<Self> {
        Link::open(client, name).map(Self)
    }

    /// The names of the site's trees and aliases, in order.
    pub async fn list(client: &Client) -> Result<Vec<String>> {
        let store = client.store();
        Retry::Faults.run(|| shelf::tree_names(&store)).await
    }

    /// The name that it was opened by.
    pub fn name(&self) -> &str {
        &self.0.shelf.tree
    }

    /// What its values are.
    pub fn mode(&self) -> Mode {
        self.0.mode()
    }

    /// The key's value.
    pub async fn get(&self, key: impl AsRef<[u8]>) -> Result<Option<Bytes>> {
        let row = self.row(Mode::Lww, Bytes::copy_from_slice(key.as_ref())).await?;
        Ok(row.into_live(|| self.0.now()).and_then(|winner| winner.value))
    }

    /// The key's value, and the write that made it.
    pub async fn get_versioned(&self, key: impl AsRef<[u8]>) -> Result<Option<Versioned>> {
        let row = self.row(Mode::Lww, Bytes::copy_from_slice(key.as_ref())).await?;
        Ok(row.into_live(|| self.0.now()).and_then(
            |Version { origin, seq, hlc, expires, value }| {
                Some(Versioned { value: value?, hlc, origin, seq, expires_at: expires.time() })
            },
        ))
    }

    /// Each key's value, all as of one moment.
    pub async fn get_many(
        &self,
        keys: impl IntoIterator<Item = impl AsRef<[u8]>>,
    ) -> Result<Vec<Option<Bytes>>> {
        self.0.require(Mode::Lww)?;
        let keys = keys.into_iter().take(MAX_TRANSACTION_OPS + 1);
        let keys: &Vec<_> = &keys.map(|key| Bytes::copy_from_slice(key.as_ref())).collect();
        limits::within("the number of keys to read", keys.len(), MAX_TRANSACTION_OPS)?;
        let read = |link: Arc<Link>| async move {
            let located = link.wal.locate_many(keys.clone()).await?;
            link.rows_at(keys.clone(), located).await
        };
        let (rows, now) = (self.0.run(Retry::Afresh, read).await?, self.0.now());
        Ok(rows.into_iter().map(|row| row.into_live(|| now)?.value).collect())
    }

    /// Stores a value.
    pub async fn put(&self, key: impl AsRef<[u8]>, value: impl AsRef<[u8]>) -> Result<()> {
        self.each([Write::new(key, Verb::Put(value))]).await.map(drop)
    }

    /// Stores a value that expires, at the same moment on every site.
    pub async fn put_with_ttl(
        &self,
        key: impl AsRef<[u8]>,
        value: impl AsRef<[u8]>,
        ttl: Duration,
    ) -> Result<()> {
        self.each([Write::new(key, Verb::Put(value)).ttl(ttl)]).await.map(drop)
    }

    /// Stores many values, as [`write`](Self::write) does.
    pub async fn put_many(
        &self,
        entries: impl IntoIterator<Item = (impl AsRef<[u8]>, impl AsRef<[u8]>)>,
    ) -> Result<()> {
        let puts = entries.into_iter().map(|(key, value)| Write::new(key, Verb::Put(value)));
        self.each(puts).await.map(drop)
    }

    /// The same tree with values of a serde type.
    pub fn typed<T: Serialize + DeserializeOwned>(&self) -> Typed<T> {
        Typed::new(self.clone())
    }

    /// A counter's value.
    pub async fn counter(&self, key: impl AsRef<[u8]>) -> Result<Option<i64>> {
        let row = self.row(Mode::PnCounter, Bytes::copy_from_slice(key.as_ref())).await?;
        Ok(row.counter(self.0.now()))
    }

    /// Adds to a counter and returns its value on this site. One that is missing, deleted or
    /// expired starts from zero. The counter no longer expires.
    pub async fn increment(&self, key: impl AsRef<[u8]>, amount: i64) -> Result<i64> {
        self.each([Write::increment(key, amount)]).await
    }

    /// Adds to a counter, and makes the whole counter expire after `ttl`.
    pub async fn increment_with_ttl(
        &self,
        key: impl AsRef<[u8]>,
        amount: i64,
        ttl: Duration,
    ) -> Result<i64> {
        self.each([Write::increment(key, amount).ttl(ttl)]).await
    }

    /// Adds a member to a set.
    pub async fn add(&self, key: impl AsRef<[u8]>, member: impl AsRef<[u8]>) -> Result<()> {
        self.each([Write::new(key, Verb::Add(member))]).await.map(drop)
    }

    /// Adds a member that expires.
    pub async fn add_with_ttl(
        &self,
        key: impl AsRef<[u8]>,
        member: impl AsRef<[u8]>,
        ttl: Duration,
    ) -> Result<()> {
        self.each([Write::new(key, Verb::Add(member)).ttl(ttl)]).await.map(drop)
    }

    /// Removes a member. An addition that this site has yet to hear of survives.
    pub async fn remove(&self, key: impl AsRef<[u8]>, member: impl AsRef<[u8]>) -> Result<()> {
        self.each([Write::new(key, Verb::Remove(member))]).await.map(drop)
    }

    /// Whether the set has the member.
    pub async fn contains(&self, key: impl AsRef<[u8]>, member: impl AsRef<[u8]>) -> Result<bool> {
        let row = self.row(Mode::OrSet, member_key(key.as_ref(), member.as_ref()).into()).await?;
        Ok(row.into_live(|| self.0.now()).is_some())
    }

    /// A set's members in byte order, from one snapshot.
    pub fn members(&self, key: impl AsRef<[u8]>) -> BoxStream<'static, Result<Bytes>> {
        if let Err(error) = self.0.require(Mode::OrSet) {
            return futures::stream::iter([Err(error)]).boxed();
        }
        let members = self.scan(KeyRange::single(key));
        members.map_ok(|entry| entry.value.bytes().cloned().unwrap_or_default()).boxed()
    }

    /// Deletes a value or a counter, or removes a set's members one by one.
    pub async fn delete(&self, key: impl AsRef<[u8]>) -> Result<()> {
        match self.mode() {
            Mode::OrSet => Box::pin(self.delete_range(KeyRange::single(key))).await.map(drop),
            _ => self.each([Write::<_, Bytes>::new(key, Verb::Delete)]).await.map(drop),
        }
    }

    /// Deletes each key that the range holds as the call begins, and returns how many there were.
    /// It is not atomic, and leaves alone what other sites write meanwhile.
    pub async fn delete_range(&self, range: impl Into<KeyRange>) -> Result<u64> {
        let (mut batches, mut keys, mut last) =
            (self.scan(range).chunks(DELETES_PER_BATCH), 0, None);
        while let Some(batch) = batches.next().await {
            let mut deletes = Vec::with_capacity(batch.len());
            for entry in batch {
                let entry = entry?;
                keys += u64::from(last.replace(entry.key.clone()).as_ref() != Some(&entry.key));
                deletes.push(match entry.value {
                    Value::Member(member) => Write::new(entry.key, Verb::Remove(member)),
                    _ => Write::new(entry.key, Verb::Delete),
                });
            }
            self.each(deletes).await?;
        }
        Ok(keys)
    }

    /// The entries of a range in key order. They come from one snapshot, however long the scan
    /// takes and whatever happens to the tree's grains meanwhile.
    pub fn scan(&self, range: impl Into<KeyRange>) -> Scan {
        Scan::new(self.0.clone(), &range.into())
    }

    /// Makes many writes, in order. All are checked before any is made, but they are not atomic:
    /// readers may see the first without the last, and a fault may leave only the first made.
    pub async fn write(&self, writes: impl IntoIterator<Item = Write>) -> Result<()> {
        self.each(writes).await.map(drop)
    }

    /// Makes all the writes or none. No reader on any site sees some without the rest.
    pub async fn atomic(&self, writes: impl IntoIterator<Item = Write>) -> Result<()> {
        self.begin().run(writes).await
    }

    /// Starts an atomic write that is given in parts.
    pub fn begin(&self) -> Transaction {
        Transaction::new(self.0.clone())
    }

    /// What has become of a transaction that began on this site.
    pub async fn transaction_status(&self, tx: TxId) -> Result<TxStatus> {
        let link = self.0.resolve().await?;
        let registry = &link.client.grain::<Registry>(&link.shelf.tree);
        Retry::Afresh.run(|| async move { Ok(registry.status(tx).await?) }).await
    }

    /// Folds the log into the leaves now, and trims it as far as peers and readers allow. The
    /// tree does this by itself when it needs to.
    pub async fn checkpoint(&self) -> Result<()> {
        self.0.run(Retry::Faults, |link| async move { link.wal.checkpoint().await }).await
    }

    /// Its size, its log's state, and which writes it holds.
    pub async fn stats(&self) -> Result<Stats> {
        self.replica().stats().await
    }

    /// Makes this name stand for another tree of the same mode on this site, or with `None` for
    /// its own tree again, which is left as it was. Open handles follow at once.
    pub async fn set_alias(&self, target: Option<&str>) -> Result<()> {
        target.map(limits::check_name).transpose()?;
        let router = &self.0.client.grain::<Router>(());
        let set = || async move {
            Ok(router.set_alias(self.name().into(), target.map(Into::into)).await?)
        };
        Retry::Faults.run(set).await
    }

    /// The tree that this name stands for, if it is an alias.
    pub async fn alias(&self) -> Result<Option<String>> {
        Retry::Faults.run(|| self.0.alias()).await
    }

    /// The bytes of a backup file: one snapshot, checksummed, taken while writes go on.
    pub fn backup(&self) -> BoxStream<'static, Result<Bytes>> {
        backup::write(self.0.clone())
    }

    /// Replaces the tree's contents by a backup's, in one step, once the whole file has been
    /// checked.
    ///
    /// It counts as a new write by this site that overwrites all that the site has seen. Other
    /// sites re-seed from this one, and keep only writes that it had not seen.
    pub async fn restore(&self, file: impl Stream<Item = std::io::Result<Bytes>>) -> Result<()> {
        backup::restore(self.0.resolve().await?, file).await
    }

    /// The steps that replication is built from.
    pub fn replica(&self) -> Replica {
        Replica(self.0.clone())
    }

    async fn row(&self, mode: Mode, key: Bytes) -> Result<Row> {
        self.0.require(mode)?;
        limits::check_stored_key(mode, &key)?;
        // Nearly every read succeeds at once, and then pays nothing for the means to retry.
        if let Ok(row) = self.0.row(key.clone()).await {
            return Ok(row);
        }
        let key = &key;
        Box::pin(self.0.run(Retry::Afresh, |link| async move { link.row(key.clone()).await })).await
    }

    async fn each<K: AsRef<[u8]>, V: AsRef<[u8]>>(
        &self,
        writes: impl IntoIterator<Item = Write<K, V>>,
    ) -> Result<i64> {
        let allow = |plan: &Plan| {
            limits::within("a batch's size in bytes", plan.bytes.max(plan.writes), MAX_BATCH_BYTES)
        };
        Plan::new(&self.0, Shape::Each, writes, allow)?.send(&self.0, Shape::Each).await
    }
}

impl fmt::Debug for Tree {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Tree").field(&self.name()).finish()
    }
}
