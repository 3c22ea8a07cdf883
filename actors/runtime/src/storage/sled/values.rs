//! The file of large values. Each is written once, into free blocks, and read from where it lies.

use std::{
    fs::File,
    io::{self, BufWriter, Seek, SeekFrom, Write},
    path::Path,
    sync::Arc,
};

use bytes::Bytes;
use parking_lot::Mutex;
use positioned_io::ReadAt;

use super::{
    BLOCK_BYTES, Result, from_io,
    head::{Body, Extent, Head, damaged},
    space::Space,
};

const BUFFER_BYTES: usize = 256 << 10;
/// This much of the file's free end is kept, because overwriting is quicker than growing.
const SPARE_BYTES: u64 = 32 << 20;

pub(super) fn read(file: &File, key: &[u8], extent: Extent) -> Result<Bytes> {
    let mut value = vec![0; extent.len as usize];
    match file.read_exact_at(extent.offset(), &mut value) {
        Err(error) if error.kind() != io::ErrorKind::UnexpectedEof => Err(from_io(error)),
        Ok(()) if crc32fast::hash(&value) == extent.checksum => Ok(value.into()),
        _ => Err(damaged(key)),
    }
}

/// Each thread opens the file for itself, so that a failed sync is reported to all of them.
pub(super) struct Values {
    file: File,
    space: Arc<Mutex<Space>>,
}

impl Values {
    pub fn open(path: &Path, space: Arc<Mutex<Space>>) -> Result<Self> {
        Ok(Self { file: File::options().write(true).open(path).map_err(from_io)?, space })
    }

    /// Moves the heads' large values into the file, durably. After a failure the heads are useless.
    pub fn store<'a>(&self, heads: impl Iterator<Item = &'a mut Head>) -> Result<()> {
        let mut taken = Vec::new();
        let written = self.write(heads, &mut taken);
        written.inspect_err(|_| self.release(taken)).map_err(from_io)
    }

    fn write<'a>(
        &self,
        heads: impl Iterator<Item = &'a mut Head>,
        taken: &mut Vec<Extent>,
    ) -> io::Result<()> {
        let (mut out, mut next) = (BufWriter::with_capacity(BUFFER_BYTES, &self.file), None);
        for head in heads {
            let Some(value) = head.large_value() else { continue };
            let blocks = value.len().div_ceil(BLOCK_BYTES);
            let block = self.space.lock().take(blocks as u32).ok_or(io::ErrorKind::StorageFull)?;
            let extent =
                Extent { block, len: value.len() as u32, checksum: crc32fast::hash(value) };
            taken.push(extent);
            if next.replace(extent.blocks().end) != Some(block) {
                out.seek(SeekFrom::Start(extent.offset()))?;
            }
            out.write_all(value)?;
            // To write part of a block, the kernel would first read the rest from the disk.
            out.write_all(&[0; BLOCK_BYTES][..blocks * BLOCK_BYTES - value.len()])?;
            head.body = Body::Apart(extent);
        }
        out.flush()?;
        if taken.is_empty() { Ok(()) } else { self.file.sync_data() }
    }

    /// Frees blocks that no reader, and no recovery from a crash, can need any more.
    pub fn release(&self, extents: Vec<Extent>) {
        if extents.is_empty() {
            return;
        }
        let mut space = self.space.lock();
        let before = space.end;
        extents.into_iter().for_each(|extent| space.give_back(extent.blocks()));
        let wanted = u64::from(space.end) * BLOCK_BYTES as u64 + SPARE_BYTES;
        let is_too_long = |file: std::fs::Metadata| file.len() > wanted + SPARE_BYTES;
        if space.end < before
            && self.file.metadata().is_ok_and(is_too_long)
            && let Err(error) = self.file.set_len(wanted)
        {
            tracing::warn!(%error, "could not shorten the file of values");
        }
    }
}
