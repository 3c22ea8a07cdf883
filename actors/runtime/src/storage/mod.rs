//! Durable rows. Grain state, reminders, membership and trees all rest on the one [`Storage`] trait.

pub(crate) mod format;
mod memory;
mod sled;
mod store;

use std::fmt;

use async_trait::async_trait;
use bytes::Bytes;
use serde::{Deserialize, Serialize};

pub use self::{memory::Memory, sled::Sled, store::Store};

/// The key of the membership table, in the default provider.
pub const MEMBERSHIP_KEY: &[u8] = b"$members";

/// The longest key that every provider stores.
pub const MAX_KEY_BYTES: usize = 2048;

/// The largest value that every provider stores.
pub const MAX_VALUE_BYTES: usize = 64 << 20;

/// A sorted table of rows with atomic, conditional, durable commits.
///
/// Check a provider of your own with the conformance suite in `grainery::sim`.
#[async_trait]
pub trait Storage: Send + Sync + 'static {
    /// Reads one row. It sees every commit acknowledged before the call, and nothing that a power
    /// cut could still take back.
    async fn read(&self, key: &[u8]) -> Result<Option<Row>, StorageError>;

    /// Reads the first `limit` rows with `from <= key < to`, in byte order of key. Each row is as
    /// fresh as a [`read`](Self::read), but the rows together are not a snapshot.
    async fn scan(
        &self,
        from: &[u8],
        to: &[u8],
        limit: usize,
    ) -> Result<Vec<(Bytes, Row)>, StorageError>;

    /// Applies all of the batch's writes if all of its checks hold, and returns once they are
    /// durable. If the future is dropped, the batch is applied whole or not at all.
    async fn commit(&self, batch: Batch) -> Result<(), StorageError>;
}

/// Names one write of a row. The writer draws it at random, so a tag never recurs, even after the
/// row is deleted and written again.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct ETag(pub u64);

/// A stored value and the tag of the batch that wrote it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Row {
    /// The tag of the batch that last wrote the row.
    pub etag: ETag,
    /// The stored bytes.
    pub value: Bytes,
}

/// Writes that take effect together, and the conditions they depend on.
///
/// ```
/// use grainery_runtime::storage::{Batch, ETag};
///
/// let mut batch = Batch::new(ETag(7));
/// batch.check("name", None).put("name", "first");
/// assert_eq!(batch.writes.len(), 1);
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Batch {
    /// The tag that every written row gets.
    pub etag: ETag,
    /// Each key must have this tag before the batch, or be absent for `None`.
    pub checks: Vec<(Bytes, Option<ETag>)>,
    /// Values to store, or `None` to delete. Where a key repeats, the last write wins.
    pub writes: Vec<(Bytes, Option<Bytes>)>,
}

impl Batch {
    /// An empty batch whose rows will carry `etag`.
    pub fn new(etag: ETag) -> Self {
        Self { etag, checks: Vec::new(), writes: Vec::new() }
    }

    /// Requires the row to have this tag, or to be absent for `None`.
    pub fn check(&mut self, key: impl Into<Bytes>, expected: Option<ETag>) -> &mut Self {
        self.checks.push((key.into(), expected));
        self
    }

    /// Stores a value.
    pub fn put(&mut self, key: impl Into<Bytes>, value: impl Into<Bytes>) -> &mut Self {
        self.writes.push((key.into(), Some(value.into())));
        self
    }

    /// Removes a row, if it is there.
    pub fn delete(&mut self, key: impl Into<Bytes>) -> &mut Self {
        self.writes.push((key.into(), None));
        self
    }

    /// Refuses a key over [`MAX_KEY_BYTES`] or a value over [`MAX_VALUE_BYTES`]. Providers call
    /// this before anything else.
    pub fn validate(&self) -> Result<(), StorageError> {
        let within = |what: &str, size: usize, limit: usize| match size <= limit {
            true => Ok(()),
            false => Err(StorageError::TooLarge { what: what.into(), size, limit }),
        };
        for (key, _) in &self.checks {
            within("key", key.len(), MAX_KEY_BYTES)?;
        }
        for (key, value) in &self.writes {
            within("key", key.len(), MAX_KEY_BYTES)?;
            within("value", value.as_ref().map_or(0, Bytes::len), MAX_VALUE_BYTES)?;
        }
        Ok(())
    }

    /// Fails with the first check that does not hold, given a way to find a row's current tag.
    pub fn verify(
        &self,
        mut current: impl FnMut(&Bytes) -> Result<Option<ETag>, StorageError>,
    ) -> Result<(), StorageError> {
        self.checks.iter().try_for_each(|(key, expected)| match current(key)? == *expected {
            true => Ok(()),
            false => Err(StorageError::conflict(key)),
        })
    }

    /// The bytes in the batch's keys and values.
    pub fn size(&self) -> usize {
        let checks = self.checks.iter().map(|(key, _)| key.len());
        let writes = self.writes.iter();
        checks
            .chain(writes.map(|(key, value)| key.len() + value.as_ref().map_or(0, Bytes::len)))
            .sum()
    }
}

/// Why a storage operation failed.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error, Serialize, Deserialize)]
#[non_exhaustive]
pub enum StorageError {
    /// A check did not hold. Nothing was written.
    #[error("row {0} was changed by another writer")]
    Conflict(String),
    /// A key or value is over its limit. Nothing was written.
    #[error("a {what} of {size} bytes is over the limit of {limit}")]
    TooLarge {
        /// `key` or `value`.
        what: String,
        /// Its size in bytes.
        size: usize,
        /// The most that is allowed.
        limit: usize,
    },
    /// The writer's silo or activation has ended. Nothing was written.
    #[error("this activation has ended and can no longer use storage")]
    Fenced,
    /// There is no room left. The batch may or may not have been written.
    #[error("storage is full; free some space")]
    Full,
    /// The provider failed or could not be reached. The batch may or may not have been written.
    #[error("storage is unavailable: {0}")]
    Unavailable(String),
    /// Stored bytes fail their checksum or cannot be decoded.
    #[error("stored data is damaged: {0}")]
    Corrupt(String),
    /// A later release wrote the data.
    #[error("{what} has format version {found}, but this build reads up to {known}; upgrade it")]
    NewerFormat {
        /// What was being read.
        what: String,
        /// The stored version.
        found: u32,
        /// The newest version that this build knows.
        known: u32,
    },
}

impl StorageError {
    /// A failed check on `key`.
    pub fn conflict(key: &[u8]) -> Self {
        Self::Conflict(key.escape_ascii().to_string())
    }

    /// A provider's own failure.
    pub fn unavailable(cause: impl fmt::Display) -> Self {
        Self::Unavailable(cause.to_string())
    }
}
