//! Rows in memory.

use std::{collections::BTreeMap, fmt, ops::Bound, sync::Arc};

use async_trait::async_trait;
use bytes::Bytes;
use parking_lot::RwLock;

use super::{Batch, Row, Storage, StorageError};

/// Rows in memory, for tests and simulations. It starts no thread and never waits.
///
/// Clones share their rows, as the silos of a cluster share a database.
#[derive(Clone, Default)]
pub struct Memory {
    rows: Arc<RwLock<BTreeMap<Bytes, Row>>>,
}

impl Memory {
    /// An independent copy of the rows as they are now.
    pub fn fork(&self) -> Self {
        Self { rows: Arc::new(RwLock::new(self.rows.read().clone())) }
    }

    /// Every row, in byte order of key.
    pub fn rows(&self) -> Vec<(Bytes, Row)> {
        self.rows.read().iter().map(|(key, row)| (key.clone(), row.clone())).collect()
    }
}

impl fmt::Debug for Memory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Memory").field("rows", &self.rows.read().len()).finish()
    }
}

#[async_trait]
impl Storage for Memory {
    async fn read(&self, key: &[u8]) -> Result<Option<Row>, StorageError> {
        Ok(self.rows.read().get(key).cloned())
    }

    async fn scan(
        &self,
        from: &[u8],
        to: &[u8],
        limit: usize,
    ) -> Result<Vec<(Bytes, Row)>, StorageError> {
        if from >= to {
            return Ok(Vec::new());
        }
        let rows = self.rows.read();
        let range = rows.range::<[u8], _>((Bound::Included(from), Bound::Excluded(to)));
        Ok(range.take(limit).map(|(key, row)| (key.clone(), row.clone())).collect())
    }

    async fn commit(&self, batch: Batch) -> Result<(), StorageError> {
        batch.validate()?;
        let mut rows = self.rows.write();
        batch.verify(|key| Ok(rows.get(key).map(|row| row.etag)))?;
        for (key, value) in batch.writes {
            match value {
                Some(value) => rows.insert(key, Row { etag: batch.etag, value }),
                None => rows.remove(&key),
            };
        }
        Ok(())
    }
}
