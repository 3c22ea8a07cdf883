//! The file that makes a group of commits durable, with one write and one sync.
//!
//! It is used again from its start once the index has taken its changes. Overwriting needs no
//! update of the file system's own records, so it is quicker than appending.

use std::{
    collections::BTreeMap,
    fs::File,
    io::{self, Read},
    path::Path,
};

use bytes::{Buf, BufMut, Bytes};
use positioned_io::WriteAt;

use super::{
    BLOCK_BYTES, Result, from_io,
    head::{Head, checksum},
};
use crate::storage::StorageError;

/// The index takes the changes once they are this large.
const FULL_BYTES: u64 = 2 << 20;
const HEADER_BYTES: usize = 28;

/// Each row's new head, or `None` if it is deleted.
pub(super) type Changes = BTreeMap<Bytes, Option<Head>>;

/// A point in the store's history.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Mark {
    /// Drawn at random for each store, so that no stored value can pass for a record.
    pub salt: u64,
    /// How many groups have been committed.
    pub groups: u64,
    /// The sum of every row's [`Head::digest`].
    pub digest: u64,
}

pub(super) struct Journal {
    file: File,
    /// Where the next record goes.
    offset: u64,
    pub mark: Mark,
}

/// What a journal holds beyond the index's mark.
pub(super) struct Replay {
    pub changes: Changes,
    /// Whether there are later records than those, which no crash can cause.
    pub has_a_gap: bool,
}

impl Journal {
    pub fn open(path: &Path, mut mark: Mark) -> Result<(Self, Replay)> {
        let mut file = File::options().read(true).write(true).open(path).map_err(from_io)?;
        let mut stored = Vec::new();
        file.read_to_end(&mut stored).map_err(from_io)?;
        let (stored, mut offset, mut changes) = (Bytes::from(stored), 0, Changes::new());
        while let Some((next, length, entries)) = record_after(mark, stored.slice(offset..))
            && next.groups == mark.groups + 1
        {
            read_entries(entries, &mut changes).ok_or_else(|| {
                StorageError::Corrupt(format!("the journal's record {} is garbled", next.groups))
            })?;
            (mark, offset) = (next, offset + length);
        }
        // After a kill or a failed sync, the kernel may show records that the disk lacks.
        file.write_all_at(0, &stored[..offset]).and_then(|()| file.sync_data()).map_err(from_io)?;
        let mut later = (offset..stored.len()).step_by(BLOCK_BYTES);
        let has_a_gap = later.any(|at| record_after(mark, stored.slice(at..)).is_some());
        Ok((Self { file, offset: offset as u64, mark }, Replay { changes, has_a_gap }))
    }

    /// Writes a group, after which the rows have this digest. It counts once it has been synced.
    pub fn write(&mut self, changes: &Changes, digest: u64) -> io::Result<()> {
        let mark = Mark { groups: self.mark.groups + 1, digest, ..self.mark };
        let head_size = |head: &Option<Head>| head.as_ref().map_or(0, Head::size);
        let size: usize = changes.iter().map(|(key, head)| 6 + key.len() + head_size(head)).sum();
        // Whole blocks, so that a torn write cannot touch an earlier record.
        let length = (HEADER_BYTES + size).next_multiple_of(BLOCK_BYTES);
        let mut record = Vec::with_capacity(length);
        record.put_u32(0);
        [mark.groups, digest, size as u64].into_iter().for_each(|number| record.put_u64(number));
        for (key, head) in changes {
            record.put_u16(key.len() as u16);
            record.put_slice(key);
            record.put_u32(head_size(head) as u32);
            head.iter().for_each(|head| head.write(key, &mut record));
        }
        let checksum = checksum(&mark.salt.to_be_bytes(), &record[4..]);
        record[..4].copy_from_slice(&checksum.to_be_bytes());
        record.resize(length, 0);
        self.file.write_all_at(self.offset, &record)?;
        (self.mark, self.offset) = (mark, self.offset + length as u64);
        Ok(())
    }

    pub fn sync(&self) -> io::Result<()> {
        self.file.sync_data()
    }

    pub fn is_full(&self) -> bool {
        self.offset >= FULL_BYTES
    }

    /// Starts again, now that the index durably holds every record.
    pub fn rewind(&mut self) -> io::Result<()> {
        let is_swollen = std::mem::take(&mut self.offset) > 2 * FULL_BYTES;
        if is_swollen { self.file.set_len(FULL_BYTES) } else { Ok(()) }
    }

    /// Forgets every record, including those past a gap.
    pub fn erase(&mut self) -> io::Result<()> {
        let zeros = vec![0; self.file.metadata()?.len() as usize];
        self.file.write_all_at(0, &zeros).and_then(|()| self.sync())
    }
}

/// The whole record that `stored` begins with, if it is later than `mark`: its own mark, its length
/// and its entries.
fn record_after(mark: Mark, stored: Bytes) -> Option<(Mark, usize, Bytes)> {
    let mut header = stored.get(..HEADER_BYTES)?;
    let (expected, groups, digest) = (header.get_u32(), header.get_u64(), header.get_u64());
    let end = usize::try_from(header.get_u64()).ok()?.checked_add(HEADER_BYTES)?;
    let length = end.checked_next_multiple_of(BLOCK_BYTES)?;
    let is_sound = groups > mark.groups
        && length <= stored.len()
        && checksum(&mark.salt.to_be_bytes(), &stored[4..end]) == expected;
    is_sound.then(|| (Mark { groups, digest, ..mark }, length, stored.slice(HEADER_BYTES..end)))
}

fn read_entries(mut entries: Bytes, changes: &mut Changes) -> Option<()> {
    let take =
        |from: &mut Bytes, length: usize| (length <= from.len()).then(|| from.split_to(length));
    while !entries.is_empty() {
        let length = entries.try_get_u16().ok()?;
        let key = take(&mut entries, length.into())?;
        let length = entries.try_get_u32().ok()?;
        let stored = take(&mut entries, length as usize)?;
        let head = (length > 0).then(|| Head::decode(&key, stored)).transpose().ok()?;
        changes.insert(key, head);
    }
    Some(())
}
