//! Rows laid out in one sled tree.

use std::{collections::BTreeMap, fs::File, ops::Range};

use bytes::{Buf, Bytes};
use sled::IVec;

use super::{
    directory::Directory,
    from_io, from_sled,
    head::{self, Body, Head, PIECE_BYTES, Split, damaged},
};
use crate::storage::{Batch, ETag, Row, StorageError};

type Result<T> = std::result::Result<T, StorageError>;

// The first byte of a key in sled.
const GARBAGE: u8 = 0;
const HEAD: u8 = 1;
const PIECE: u8 = 2;

/// Larger values go into pieces, so that they never share a sled node with a small, hot row.
const INLINE_BYTES: usize = 16 << 10;

/// sled splits a node at 17 keys, whatever their size, and writes both halves out again. Giving
/// each piece half a node of keys, laid before it is written, writes it once and not three times.
const KEYS_PER_PIECE: u8 = 8;
const PIECES_LAID_AHEAD: u64 = 2;

/// sled's recovery trusts whatever lies a whole segment behind the newest one on disk, so far less
/// than a segment of pieces may be unsynced.
const UNSYNCED_BYTES: usize = 4 << 20;

const SLICE_ROWS: usize = 256;
const SLICE_BYTES: usize = 1 << 20;

/// The reading side.
#[derive(Clone)]
pub(super) struct Table(sled::Db);

/// The start of a scan, and the key to go on from if there may be more.
pub(super) struct Slice {
    pub rows: Vec<(Bytes, Row)>,
    pub resume: Option<Vec<u8>>,
}

impl Table {
    pub fn read(&self, key: &[u8]) -> Result<Option<Row>> {
        self.stored(key)?.map(|stored| self.row(key, stored)).transpose()
    }

    pub fn slice(&self, from: &[u8], to: &[u8], limit: usize) -> Result<Slice> {
        let (mut rows, mut bytes) = (Vec::new(), 0);
        for entry in self.0.range(head_key(from)..head_key(to)) {
            let (key, stored) = entry.map_err(from_sled)?;
            let key = Bytes::copy_from_slice(&key[1..]);
            let row = self.row(&key, stored)?;
            bytes += row.value.len();
            rows.push((key.clone(), row));
            if rows.len() >= limit.min(SLICE_ROWS) || bytes >= SLICE_BYTES {
                return Ok(Slice { rows, resume: Some([&key[..], &[0]].concat()) });
            }
        }
        Ok(Slice { rows, resume: None })
    }

    fn stored(&self, key: &[u8]) -> Result<Option<IVec>> {
        self.0.get(head_key(key)).map_err(|error| blame(key, error))
    }

    fn row(&self, key: &[u8], stored: IVec) -> Result<Row> {
        let Head { etag, body } = Head::decode(key, stored)?;
        let value = match body {
            Body::Inline(value) => value,
            Body::Split(split) => self.join(key, split)?,
        };
        Ok(Row { etag, value })
    }

    fn join(&self, key: &[u8], split: Split) -> Result<Bytes> {
        let piece = |id| match self.0.get(piece_key(id, 0)) {
            Ok(piece) => piece.ok_or_else(|| damaged(key)),
            Err(error) => Err(blame(key, error)),
        };
        let len = split.len as usize;
        let value = if len <= PIECE_BYTES {
            Bytes::from_owner(piece(split.first)?)
        } else {
            let mut value = Vec::with_capacity(len);
            for id in split.pieces() {
                value.extend_from_slice(&piece(id)?);
            }
            value.into()
        };
        (crc32fast::hash(&value) == split.checksum).then_some(value).ok_or_else(|| damaged(key))
    }
}

/// What a group of batches does to each row that it writes.
#[derive(Default)]
pub(super) struct Changes(BTreeMap<Bytes, Change>);

struct Change {
    old: Option<IVec>,
    new: Option<Row>,
}

impl Changes {
    /// Adds the batch if its checks hold after those already added.
    pub fn add(&mut self, table: &Table, batch: Batch) -> Result<()> {
        batch.verify(|key| self.etag(table, key))?;
        let old = batch.writes.iter().map(|(key, _)| table.stored(key));
        let old = old.collect::<Result<Vec<_>>>()?;
        for ((key, value), old) in batch.writes.into_iter().zip(old) {
            let new = value.map(|value| Row { etag: batch.etag, value });
            self.0.insert(key, Change { old, new });
        }
        Ok(())
    }

    /// The changed keys, in order.
    pub fn keys(&self) -> Vec<Bytes> {
        self.0.keys().cloned().collect()
    }

    fn etag(&self, table: &Table, key: &Bytes) -> Result<Option<ETag>> {
        match self.0.get(key) {
            Some(change) => Ok(change.new.as_ref().map(|row| row.etag)),
            None => {
                table.stored(key)?.map(|stored| Ok(Head::decode(key, stored)?.etag)).transpose()
            }
        }
    }
}

/// The writing side, of which there is one.
pub(super) struct Writer {
    pub table: Table,
    /// The sum of every head's checksum.
    pub digest: u64,
    file: File,
    next_piece: u64,
    unsynced: usize,
}

impl Writer {
    pub fn open(directory: &Directory) -> Result<Self> {
        let (db, file) = directory.open_sled()?;
        let mut writer = Self { table: Table(db), digest: 0, file, next_piece: 0, unsynced: 0 };
        for entry in writer.table.0.scan_prefix([HEAD]) {
            let (key, stored) = entry.map_err(from_sled)?;
            writer.digest = writer.digest.wrapping_add(head::digest(&stored));
            writer.next_piece = writer.next_piece.max(pieces_of(&key[1..], stored).end);
        }
        writer.tidy()?;
        writer.sync()?;
        Ok(writer)
    }

    /// Writes the pieces, switches every head in one atomic step, and syncs.
    pub fn write(&mut self, changes: Changes) -> Result<()> {
        let mut switch = Vec::with_capacity(changes.0.len());
        let mut garbage = Vec::new();
        for (key, Change { old, new }) in changes.0 {
            let new = new.map(|row| self.head_for(row)).transpose()?.map(|head| head.encode(&key));
            let gained = new.as_deref().map_or(0, head::digest);
            let lost = old.as_deref().map_or(0, head::digest);
            self.digest = self.digest.wrapping_add(gained).wrapping_sub(lost);
            garbage.extend(old.map(|old| pieces_of(&key, old)).filter(|ids| !ids.is_empty()));
            switch.push((head_key(&key), new));
        }
        switch.extend(garbage.iter().map(|ids| (garbage_key(ids), Some(Vec::new()))));
        self.apply(switch).map_err(from_sled)?;
        self.collect(garbage)?;
        self.sync()
    }

    fn apply(&self, mut writes: Vec<(Vec<u8>, Option<Vec<u8>>)>) -> sled::Result<()> {
        let db = &self.table.0;
        // A batch costs sled a second disk write and a process-wide lock.
        if let [(key, value)] = writes.as_mut_slice() {
            return match value.take() {
                Some(value) => db.insert(key, value).map(drop),
                None => db.remove(key).map(drop),
            };
        }
        let mut batch = sled::Batch::default();
        for (key, value) in writes {
            match value {
                Some(value) => batch.insert(key, value),
                None => batch.remove(key),
            }
        }
        db.apply_batch(batch)
    }

    fn head_for(&mut self, Row { etag, value }: Row) -> Result<Head> {
        if value.len() <= INLINE_BYTES {
            return Ok(Head { etag, body: Body::Inline(value) });
        }
        let checksum = crc32fast::hash(&value);
        let split = Split { first: self.next_piece, len: value.len() as u32, checksum };
        for (id, piece) in split.pieces().zip(value.chunks(PIECE_BYTES)) {
            if self.unsynced >= UNSYNCED_BYTES {
                self.sync()?;
            }
            let db = &self.table.0;
            for n in 0..KEYS_PER_PIECE {
                db.insert(piece_key(id + PIECES_LAID_AHEAD, n), &[]).map_err(from_sled)?;
            }
            db.insert(piece_key(id, 0), piece).map_err(from_sled)?;
            self.unsynced += piece.len();
        }
        self.next_piece = split.pieces().end;
        Ok(Head { etag, body: Body::Split(split) })
    }

    /// Removes pieces that no head refers to any more, and then the notes that say so.
    fn collect(&self, mut garbage: Vec<Range<u64>>) -> Result<()> {
        // An emptied node merges leftwards and rewrites its neighbour: so contents go first, and
        // the spacing keys from the right.
        garbage.sort_by_key(|ids| ids.start);
        let ids = || garbage.iter().cloned().flatten();
        ids().try_for_each(|id| self.discard(&piece_key(id, 0)))?;
        for id in ids().rev() {
            (1..KEYS_PER_PIECE).try_for_each(|n| self.discard(&piece_key(id, n)))?;
        }
        garbage.iter().try_for_each(|ids| self.discard(&garbage_key(ids)))
    }

    /// Finishes what a crash interrupted.
    fn tidy(&self) -> Result<()> {
        let db = &self.table.0;
        let mut garbage = Vec::new();
        for key in db.scan_prefix([GARBAGE]).keys() {
            let key = key.map_err(from_sled)?;
            let mut ids = &key[1..];
            garbage.extend(ids.try_get_u64().ok().zip(ids.try_get_u64().ok()).map(|(a, b)| a..b));
        }
        self.collect(garbage)?;
        let mut unclaimed =
            db.range(piece_key(self.next_piece, 0)..).keys().map_while(|key| key.ok());
        unclaimed.try_for_each(|key| self.discard(&key))
    }

    /// A damaged piece cannot be removed, but that must not stop its row from being replaced.
    fn discard(&self, key: &[u8]) -> Result<()> {
        match self.table.0.remove(key) {
            Ok(_) | Err(sled::Error::Corruption { .. }) => Ok(()),
            Err(error) => Err(from_sled(error)),
        }
    }

    /// On Linux sled's `flush` only starts the disk's writes, and syncs no metadata.
    fn sync(&mut self) -> Result<()> {
        self.table.0.flush().map_err(from_sled)?;
        self.unsynced = 0;
        self.file.sync_data().map_err(from_io)
    }
}

fn head_key(key: &[u8]) -> Vec<u8> {
    [&[HEAD], key].concat()
}

fn piece_key(id: u64, n: u8) -> [u8; 10] {
    let mut key = [PIECE; 10];
    key[1..9].copy_from_slice(&id.to_be_bytes());
    key[9] = n;
    key
}

fn garbage_key(ids: &Range<u64>) -> Vec<u8> {
    [&[GARBAGE][..], &ids.start.to_be_bytes(), &ids.end.to_be_bytes()].concat()
}

/// None for an inline value, and none for a damaged head, whose numbers cannot be trusted.
fn pieces_of(key: &[u8], stored: IVec) -> Range<u64> {
    Head::decode(key, stored).ok().and_then(|head| head.split()).map_or(0..0, Split::pieces)
}

fn blame(key: &[u8], error: sled::Error) -> StorageError {
    match error {
        sled::Error::Corruption { .. } => damaged(key),
        other => from_sled(other),
    }
}
