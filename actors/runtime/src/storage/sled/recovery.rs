//! Reading a store back, whether it was closed or cut off, and checking that nothing is missing.

use std::fs::{self, File};

use super::{
    Result,
    directory::Directory,
    from_io,
    index::Index,
    journal::{Changes, Journal, Mark},
    space::Space,
    table::Table,
};
use crate::storage::{MAX_KEY_BYTES, StorageError};

pub(super) fn recover(directory: &Directory) -> Result<(Table, Journal, Space)> {
    let index = Index::open(&directory.path)?;
    let is_unused = || fs::metadata(directory.journal()).map_or(true, |file| file.len() == 0);
    let mark = match index.mark()? {
        Some(mark) => mark,
        None if index.is_empty() && is_unused() => create(directory, &index)?,
        None => return Err(StorageError::Corrupt("its index has lost its mark".into())),
    };
    if let Some(file) = [directory.journal(), directory.values()].iter().find(|it| !it.exists()) {
        return Err(StorageError::Corrupt(format!("{} is missing", file.display())));
    }
    let (mut journal, replay) = Journal::open(&directory.journal(), mark)?;
    let values = File::open(directory.values()).map_err(from_io)?;
    let table = Table { index: Ok(index), recent: replay.changes, values };

    let (mut digest, mut used) = (0_u64, Vec::new());
    for entry in table.heads(&[], &[u8::MAX; MAX_KEY_BYTES + 1])? {
        let (key, head) = entry?;
        digest = digest.wrapping_add(head.digest(&key));
        used.extend(head.extent().map(|extent| extent.blocks()));
    }
    // sled takes damage in its log for the torn end that a crash leaves, and opens an older state.
    let is_whole = !replay.has_a_gap && digest == journal.mark.digest;
    if !is_whole && !directory.is_to_be_salvaged() {
        return Err(StorageError::Corrupt("it has lost rows that it had stored".into()));
    }
    journal.mark.digest = digest;
    Ok((table, journal, Space::around(used)))
}

#[expect(clippy::disallowed_methods, reason = "sled is never part of a seeded run")]
fn create(directory: &Directory, index: &Index) -> Result<Mark> {
    directory.create_files().map_err(from_io)?;
    let mark = Mark { salt: rand::random(), groups: 0, digest: 0 };
    index.advance(&Changes::new(), mark).map(|()| mark)
}
