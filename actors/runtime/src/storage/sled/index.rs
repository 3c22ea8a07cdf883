//! The heads in sled, as of one mark of the journal.

use std::{
    fs::File,
    panic::{AssertUnwindSafe, catch_unwind},
    time::Duration,
};

use backon::{BlockingRetryable, ConstantBuilder};
use bytes::{Buf, Bytes};

use super::{
    Result,
    directory::{self, Directory},
    from_io,
    head::{Head, damaged},
    journal::{Changes, Mark},
};
use crate::storage::StorageError;

const MARK_KEY: [u8; 1] = [0];
const HEAD: u8 = 1;

/// sled puts a node of over a quarter of a segment in a blob file, which it never syncs.
const SEGMENT_BYTES: usize = 8 << 20;
/// sled's recovery trusts whatever lies a whole segment behind the newest one on disk, so far less
/// than a segment may be unsynced.
const UNSYNCED_BYTES: usize = 4 << 20;
/// A change's share of rewriting the largest of nodes, which sled does at every tenth.
const REWRITTEN_BYTES: usize = 8 << 10;
const CACHE_BYTES: u64 = 32 << 20;

pub(super) struct Index {
    db: sled::Db,
    file: File,
}

impl Index {
    pub fn open(directory: &Directory) -> Result<Self> {
        // sled would take a snapshot that it never finished for its latest.
        directory.remove(|name| name.starts_with("snap.") && name.ends_with(".generating"))?;
        let path = &directory.path;
        // Without sled's periodic flusher, every write to the file is followed by one of our syncs.
        let config = || {
            sled::Config::new()
                .path(path)
                .segment_size(SEGMENT_BYTES)
                .cache_capacity(CACHE_BYTES)
                .flush_every_ms(None)
        };
        // sled's own lock outlives a closed database until its I/O threads let go.
        let patience =
            ConstantBuilder::new().with_delay(Duration::from_millis(2)).with_max_times(5000);
        let db = (|| config().open())
            .retry(patience)
            .sleep(park)
            .when(|error| error.to_string().contains("could not acquire lock"))
            .call()
            .map_err(from_sled)?;
        directory::sync(&path.join("conf"))
            .and_then(|()| directory::sync(path))
            .map_err(from_io)?;
        let file = File::options().write(true).open(path.join("db")).map_err(from_io)?;
        let index = Self { db, file };
        index.sync().map(|()| index)
    }

    pub fn mark(&self) -> Result<Option<Mark>> {
        let stored = self.db.get(MARK_KEY).map_err(from_sled)?;
        Ok(stored.as_deref().filter(|stored| stored.len() == 24).map(|mut stored| Mark {
            salt: stored.get_u64(),
            groups: stored.get_u64(),
            digest: stored.get_u64(),
        }))
    }

    pub fn get(&self, key: &[u8]) -> Result<Option<Head>> {
        match self.db.get(head_key(key)) {
            Ok(stored) => {
                stored.map(|stored| Head::decode(key, Bytes::from_owner(stored))).transpose()
            }
            Err(sled::Error::Corruption { .. }) => Err(damaged(key)),
            Err(other) => Err(from_sled(other)),
        }
    }

    pub fn range(
        &self,
        from: &[u8],
        to: &[u8],
    ) -> impl Iterator<Item = Result<(Bytes, Head)>> + use<> {
        self.db.range(head_key(from)..head_key(to)).map(|entry| {
            let (key, stored) = entry.map_err(from_sled)?;
            let key = Bytes::copy_from_slice(&key[1..]);
            Head::decode(&key, Bytes::from_owner(stored)).map(|head| (key, head))
        })
    }

    /// Takes in the changes that lead up to `mark`, durably. Until it stores the mark, which it does
    /// last, a crash leaves the journal in force.
    pub fn advance(&self, changes: &Changes, mark: Mark) -> Result<()> {
        let mut unsynced = 0;
        for (key, head) in changes {
            unsynced += REWRITTEN_BYTES + 3 * (key.len() + head.as_ref().map_or(0, Head::size));
            if unsynced > UNSYNCED_BYTES {
                self.sync()?;
                unsynced = 0;
            }
            let written = match head {
                Some(head) => {
                    let mut stored = Vec::with_capacity(head.size());
                    head.write(key, &mut stored);
                    self.db.insert(head_key(key), stored)
                }
                None => self.db.remove(head_key(key)),
            };
            written.map_err(from_sled)?;
        }
        self.sync()?;
        let stored = [mark.salt, mark.groups, mark.digest].map(u64::to_be_bytes);
        self.db.insert(MARK_KEY, stored.as_flattened()).map_err(from_sled)?;
        self.sync()
    }

    /// On Linux sled's `flush` only starts the disk's writes, and syncs no metadata.
    fn sync(&self) -> Result<()> {
        self.db.flush().map_err(from_sled)?;
        // Never `Full`, which is recovered from: the kernel may now show what the disk lacks.
        self.file.sync_data().map_err(StorageError::unavailable)
    }
}

/// sled panics on some kinds of damage, such as a node that is missing from its log.
pub(super) fn contain<T>(use_sled: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_unwind(AssertUnwindSafe(use_sled))
        .unwrap_or_else(|_| Err(StorageError::Corrupt("sled's tree is inconsistent".into())))
}

fn head_key(key: &[u8]) -> Vec<u8> {
    [&[HEAD], key].concat()
}

fn from_sled(error: sled::Error) -> StorageError {
    match error {
        sled::Error::Io(error) => from_io(error),
        sled::Error::Corruption { .. } => StorageError::Corrupt("sled's log fails a check".into()),
        other => StorageError::unavailable(other),
    }
}

#[expect(clippy::disallowed_methods, reason = "sled is never part of a seeded run")]
fn park(duration: Duration) {
    std::thread::sleep(duration);
}
