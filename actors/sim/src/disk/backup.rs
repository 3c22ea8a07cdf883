//! Copies of a cluster's rows, and going back to one.

use std::{fmt, sync::Arc};

use bytes::Bytes;
use grainery_runtime::storage::{Batch, ETag, MAX_KEY_BYTES, Row, Storage, StorageError};

use super::{Drive, is_membership};

type Rows = Vec<(Bytes, Row)>;

/// A copy of all that a cluster had stored, except its membership table.
///
/// The default is an empty disk.
#[derive(Clone, Default)]
pub struct Backup {
    providers: Arc<[Rows]>,
}

impl fmt::Debug for Backup {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "a backup of {} rows", self.providers.iter().map(Vec::len).sum::<usize>())
    }
}

impl Drive {
    pub(crate) async fn backup(&self) -> Result<Backup, StorageError> {
        let mut providers = Vec::new();
        for provider in &self.providers {
            providers.push(rows_of(&**provider).await?);
        }
        Ok(Backup { providers: providers.into() })
    }

    /// Loses whatever was acknowledged without being synced.
    pub(crate) fn cut_power(&self) {
        let mut state = self.state.lock();
        state.remains = state.synced.clone().or(state.remains.take());
    }

    /// Swaps in a sound disk that holds `backup`.
    pub(crate) fn replace(&self, backup: Backup) {
        let mut state = self.state.lock();
        (state.synced, state.remains) = (None, Some(backup));
    }

    /// Makes the rows what the last power cut or swap left. No silo starts before this.
    pub(crate) async fn spin_up(&self) -> Result<(), StorageError> {
        let _alone = self.mounting.lock().await;
        let Some(backup) = self.state.lock().remains.clone() else { return Ok(()) };
        for (index, provider) in self.providers.iter().enumerate() {
            let mut wipe = Batch::new(ETag(0));
            wipe.writes.extend(rows_of(&**provider).await?.into_iter().map(|(key, _)| (key, None)));
            provider.commit(wipe).await?;
            for (key, row) in backup.providers.get(index).into_iter().flatten() {
                let mut batch = Batch::new(row.etag);
                batch.put(key.clone(), row.value.clone());
                provider.commit(batch).await?;
            }
        }
        self.state.lock().remains = None;
        Ok(())
    }
}

async fn rows_of(provider: &dyn Storage) -> Result<Rows, StorageError> {
    let mut rows = provider.scan(&[], &[u8::MAX; MAX_KEY_BYTES + 1], usize::MAX).await?;
    rows.retain(|(key, _)| !is_membership(key));
    Ok(rows)
}
